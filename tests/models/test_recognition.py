import json

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import secateur
from secateur.data import tensors_in

pytestmark = pytest.mark.usefixtures("brief_timing")


def saved(model, folder):
    method = secateur.methods.L1(repair=False)
    result = secateur.prune(model.eval(), torch.randn(8, 3, 32, 32), keep_macs=0.7, method=method, epochs=0)
    result.save(folder)
    return result.model


def with_new_head():
    model = torchvision.models.squeezenet1_1()
    model.classifier[1] = nn.Conv2d(512, 7, 1)
    return model


def from_config():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    "build", [lambda: timm.create_model("test_resnet", num_classes=4), with_new_head, from_config]
)
def test_a_librarys_model_loads_with_no_instance(build, tmp_path):
    small, images = saved(build(), tmp_path / "out"), torch.randn(2, 3, 32, 32)
    assert torch.equal(*(tensors_in(x(images))[0] for x in (small, secateur.load(tmp_path / "out"))))


def test_a_variant_that_only_looks_the_same_is_not_taken_for_it(tmp_path):
    saved(timm.create_model("test_resnet", act_layer=nn.SiLU), tmp_path / "out")
    with pytest.raises(secateur.SecateurError, match="pass a fresh instance"):
        secateur.load(tmp_path / "out")


def test_a_hugging_face_model_keeps_its_config_and_processor(tmp_path):
    from_config().save_pretrained(source := tmp_path / "private")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(source)
    saved(transformers.ResNetForImageClassification.from_pretrained(source), out := tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(out).num_labels == 3
    assert transformers.AutoImageProcessor.from_pretrained(out).size["shortest_edge"] == 32
    assert json.loads((out / "plan.json").read_text())["origin"]["preprocessing"]["size"] == [32, 32]
    assert not any(str(tmp_path) in file.read_text() for file in out.glob("*.json"))
