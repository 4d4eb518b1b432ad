import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from secateur.errors import SecateurError
from secateur.models import Origin, build, rebuild

transformers = pytest.importorskip("transformers")


def vit(*names):
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
        id2label=dict(enumerate(names)),
    )
    return transformers.ViTForImageClassification(config).eval()


def assert_same(model, reference):
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(x).logits, reference(x).logits)


@pytest.fixture
def published(tmp_path):
    model = vit("dog", "cat")
    model.save_pretrained(tmp_path)
    return model


def test_a_repository_builds_and_rebuilds(tmp_path, published):
    model, origin = build(f"hf:{tmp_path}")
    assert_same(model, published)
    assert (origin.class_names, origin.preprocessing) == (["dog", "cat"], None)
    again = rebuild(Origin.from_json(json.loads(json.dumps(origin.to_json()))))
    again.load_state_dict(model.state_dict())
    assert_same(again, published)


@pytest.mark.parametrize("file", ["model.safetensors", "state.pt"])
def test_fine_tuned_weights(tmp_path, published, file):
    tuned = vit("a", "b", "c")
    tuned.save_pretrained(tmp_path / "tuned")
    torch.save(tuned.state_dict(), tmp_path / "tuned/state.pt")
    assert_same(build(f"hf:{tmp_path}", weights=tmp_path / "tuned" / file)[0], tuned)


@pytest.mark.parametrize("given", [False, True])
def test_a_missing_tensor_is_never_left_random(tmp_path, published, given):
    path = tmp_path / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    del state["classifier.weight"]
    safetensors.torch.save_file(state, path, {"format": "pt"})
    with pytest.raises(SecateurError, match=r"classifier\.weight"):
        build(f"hf:{tmp_path}", weights=path if given else None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("MobileNetV2", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("Levit", {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "image_std": [0.7, 0.8, 0.9]}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True, "include_top": False}),
    ],
)
def test_preprocessing_equals_the_image_processor(tmp_path, published, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    ours = Origin.from_json(build(f"hf:{tmp_path}")[1].to_json()).preprocessing
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    theirs = processor(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(ours.normalise(ours.pixels(image)), theirs, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("ViT", {"do_resize": False}), ("Perceiver", {"size": {"height": 32, "width": 32}})],
)
def test_preprocessing_that_we_cannot_match_is_unknown(tmp_path, published, kind, settings):
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained(tmp_path)
    assert build(f"hf:{tmp_path}")[1].preprocessing is None


def test_a_local_repository_is_not_located(tmp_path, published):
    published.config.trained_on = str(tmp_path / "patients")
    published.save_pretrained(tmp_path)
    origin = build(f"hf:{tmp_path}")[1]
    assert origin.spec == f"hf:{tmp_path.name}"
    assert str(tmp_path.parent) not in json.dumps(origin.to_json())


def test_remote_code_is_never_run():
    config = {"architectures": ["MyNet"], "auto_map": {"AutoModel": "my.MyNet"}}
    with pytest.raises(SecateurError, match="remote code is never run"):
        rebuild(Origin("hf:some/repo", {"config": config}))


def test_settings_that_only_sound_like_downloads_survive():
    config = {"architectures": ["Swinv2Model"], "embed_dim": 4, "depths": [1], "num_heads": [1]}
    model = rebuild(Origin("hf:some/repo", {"config": config | {"pretrained_window_sizes": [12]}}))
    assert list(model.config.pretrained_window_sizes) == [12]
