import json
import re
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from torch.utils.data import default_collate

from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.errors import SecateurError
from secateur.models import Origin, build, rebuild
from secateur.models.from_timm import Timm
from secateur.models.transforms import first_matching

FACTORY = """
from torch import nn
from factory_settings import WIDTH

def net():
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))

def broken():
    raise KeyError("oops")

def number():
    return 3
"""


@pytest.fixture
def saved(tmp_path):
    def save(model):
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        return tmp_path / "weights.pt"

    return save


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "factory_settings.py").write_text("WIDTH = 4")
    (tmp_path / "my net.py").write_text(FACTORY)
    return tmp_path / "my net.py"


def assert_same(model, reference, channels=3):
    x = torch.randn(2, channels, 32, 32)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model(x), reference.eval()(x))


def assert_rebuilds(model, origin, channels=3):
    again = rebuild(Origin.from_json(json.loads(json.dumps(origin.to_json()))))
    again.load_state_dict(model.state_dict())
    assert_same(again, model, channels)


@pytest.mark.parametrize(("name", "parameters"), [("resnet20", 269_722), ("resnet110", 1_727_962)])
def test_cifar_resnets_have_their_published_size(name, parameters):
    model, _ = build(f"cifar:{name}", pretrained=False)
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["vgg16", "vgg19", "resnet20"])
@pytest.mark.parametrize(("classes", "channels"), [(100, 3), (10, 1)])
def test_a_cifar_variant_is_recognised_from_its_weights(saved, name, classes, channels):
    trained, _ = build(f"cifar:{name}", pretrained=False, classes=classes, width=0.1, channels=channels)
    model, origin = build(f"cifar:{name}", weights=saved(trained))
    assert_same(model, trained, channels)
    assert_rebuilds(model, origin, channels)
    assert (origin.class_names, origin.preprocessing.channels) == (None, channels)


@pytest.mark.parametrize("classes", [1000, 7])
@pytest.mark.parametrize(
    ("spec", "make"),
    [
        ("timm:test_resnet.r160_in1k", lambda **options: timm.create_model("test_resnet", **options)),
        ("torchvision:squeezenet1_1", torchvision.models.squeezenet1_1),
    ],
)
def test_library_models_take_the_classes_of_their_weights(saved, spec, make, classes):
    trained = make(num_classes=classes)
    model, origin = build(spec, weights=saved(trained))
    assert_same(model, trained)
    assert_rebuilds(model, origin)
    assert origin.class_names[0].startswith("tench") if classes == 1000 else origin.class_names is None


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("timm:resnet18.a1_in1k", Preprocessing((224, 224), 0.95, "bicubic")),
        ("torchvision:mobilenet_v2", Preprocessing((224, 224), 224 / 232)),
        ("torchvision:mobilenet_v2.IMAGENET1K_V1", Preprocessing((224, 224), 224 / 256)),
    ],
)
def test_preprocessing_follows_the_release(spec, expected):
    assert build(spec, pretrained=False)[1].preprocessing == expected


def test_timms_border_mode_pads(monkeypatch):
    config = replace(timm.models.get_pretrained_cfg("test_resnet"), crop_mode="border")
    monkeypatch.setattr(timm.models, "get_pretrained_cfg", lambda _: config)
    assert Timm("test_resnet").origin(None).preprocessing.pad


@pytest.mark.parametrize(
    "change",
    [{"crop": 0.9}, {"interpolation": "bicubic"}, {"squash": True}, {"bgr": True}, {"std": (0.25,) * 3}],
)
def test_preprocessing_is_checked_against_the_library(change):
    right = Preprocessing((64, 64), 0.875)
    assert first_matching([replace(right, **change), right], timm.data.create_transform(64)) == right


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/home/me/net.py:Net", "net.py:Net"),
        ("C:\\Users\\me\\net.py:Net", "net.py:Net"),
        ("../../me/net.py:Net", "net.py:Net"),
        ("hf:/home/me/vit/", "hf:vit"),
        ("models/net.py:Net", "models/net.py:Net"),
        ("hf:google/vit", "hf:google/vit"),
    ],
)
def test_an_origin_holds_no_location(given, kept):
    assert Origin(given).to_json()["spec"] == kept


def test_densenet_files_keep_their_old_names(tmp_path):
    trained = torchvision.models.densenet121()
    old = {re.sub(r"(norm|conv)([12])", r"\1.\2", key): t for key, t in trained.state_dict().items()}
    torch.save(old, tmp_path / "densenet.pth")
    assert_same(build("torchvision:densenet121", weights=tmp_path / "densenet.pth")[0], trained)


def test_new_classes_keep_the_body(saved):
    trained, _ = build("cifar:resnet20", pretrained=False)
    model, origin = build("cifar:resnet20", weights=saved(trained), classes=3)
    torch.testing.assert_close(model.layer3.state_dict(), trained.layer3.state_dict())
    assert (model.linear.out_features, origin.options["classes"], origin.class_names) == (3, 3, None)


def test_weights_of_another_depth_are_refused(saved):
    path = saved(build("cifar:resnet20", pretrained=False)[0])
    with pytest.raises(SecateurError, match=r"weights\.pt: .* missing"):
        build("cifar:resnet32", weights=path)


def test_a_factory_takes_the_classes_of_its_weights(factory, saved):
    trained, _ = build(f"{factory}:net", classes=3)
    model, origin = build(f"{factory}:net", weights=saved(trained))
    assert_same(model, trained)
    assert model[-1].out_features == 3
    with pytest.raises(SecateurError, match="never run"):
        rebuild(origin)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("resnet18", {}, "a model is timm:NAME"),
        ("timm:resnet_18", {}, "did you mean resnet18"),
        ("torchvision:resnet18.V9", {}, "has no 'V9'"),
        ("torchvision:resnet18", {"width": 0.5}, "width cannot be set"),
        ("cifar:resnet20", {}, "no published weights"),
        ("cifar:resnet20", {"weights": "gone.pt"}, "gone.pt: no such weights file"),
        ("cifar:resnet20", {"classes": 0}, "at least one class"),
        ("gone.py:net", {}, "gone.py: no such file"),
        ("{}:other", {}, "defines no function or class 'other'"),
        ("{}:broken", {}, "KeyError: 'oops'"),
        ("{}:number", {}, "returned int"),
    ],
)
def test_refusals(factory, spec, options, message):
    with pytest.raises(SecateurError, match=message):
        build(spec.format(factory), **options)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"spec": "timm:resnet18", "options": {"checkpoint_path": "a.pt"}}, "not allowed"),
        ({"spec": "cifar:vgg16", "options": {"width": 1000}}, "not allowed"),
        ({"spec": "timm:local-dir:somewhere"}, "timm has no"),
        ({"options": {}}, "malformed"),
    ],
)
def test_a_saved_origin_is_checked(record, message):
    with pytest.raises(SecateurError, match=message):
        rebuild(Origin.from_json(record))


@pytest.mark.parametrize("checkpoint", ["resnet20-12fca82f.th", "resnet56-4bfd9763.th"])
def test_the_published_cifar_checkpoints(shared_data, checkpoint):
    model, origin = build(f"cifar:{checkpoint[:8]}", weights=shared_data / "checkpoints" / checkpoint)
    data = ImageDataset(
        open_splits(shared_data / "cifar10")["test"], origin.preprocessing, origin.class_names
    )
    inputs, labels = default_collate(data.__getitems__(range(0, len(data), 50)))
    with torch.no_grad():
        assert (model(inputs).argmax(1) == labels).float().mean() > 0.87
