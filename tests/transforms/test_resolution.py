"""A smaller input: when it is on offer, when it is chosen, and what follows it."""

import pytest
import torch
import torch.nn.functional as F
from jobs import prepare
from methods.nets import chain, head, labelled, trained
from PIL import Image
from torch import nn

import secateur
from secateur.backends import OnnxModel
from secateur.data import Batch
from secateur.data.images import Preprocessing
from secateur.methods import Auto
from secateur.models import Origin
from secateur.transforms import Resize
from secateur.transforms.resolution import find_sizes


def sizes_of(model, data):
    job = prepare(model.eval(), data, Auto())
    return [resize.size for resize in find_sizes(job.model, job.graph, job.splits.train)]


def smooth(count, seed=0):
    images, labels = labelled(count, seed)
    return F.interpolate(images, 32, mode="bilinear"), labels


def test_sizes_keep_the_shape_of_the_input_and_of_the_outputs():
    assert sizes_of(chain(4), torch.randn(8, 3, 32, 64)) == [(28, 56), (24, 48), (20, 40), (16, 32)]
    x = torch.randn(8, 3, 32, 32)
    assert sizes_of(nn.Sequential(*chain(4)[:-1]), x) == []
    assert sizes_of(nn.Sequential(*chain(4)[:-1], nn.Flatten(), nn.Linear(4096, 3)), x) == []
    assert sizes_of(chain(4), [torch.randn(1, 3, 32 + index, 32) for index in range(8)]) == []


def test_the_input_shrinks_only_if_allowed_and_if_that_harms_less(brief_timing):
    def size(model, x, **options):
        return secateur.prune(
            model, x, keep_macs=0.6, runtime=secateur.Runtime("torch"), **options
        ).input_size

    pointwise = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), *head(8)).eval()
    assert size(pointwise, smooth(64)[0]) == (32, 32)
    assert size(pointwise, smooth(64)[0], allow=["resolution"]) == (24, 24)
    textured = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), *head(16)).eval()
    textured[-1].weight.data[:, 8:] = 0
    assert size(textured, torch.randn(64, 3, 32, 32), allow=["resolution"]) == (32, 32)


@pytest.mark.parametrize("epochs", [0, 1])
def test_all_that_ships_follows_the_size(tmp_path, brief_timing, epochs):
    model, test, seen = trained(chain(4, kernel=1)), smooth(30, seed=1), []

    def evaluate(scored):
        seen.append(scored(test[0]))
        return 1

    result = secateur.prune(
        model, smooth(64), keep_macs=0.3, allow="all", test=test, evaluate=evaluate, epochs=epochs
    )
    small = F.interpolate(test[0], result.input_size, mode="bicubic", antialias=True)
    assert result.input_size < (32, 32)
    assert result.report["macs"]["after"] == secateur.inspect(result.model, small).report["macs"]
    assert not result.model._forward_pre_hooks
    torch.testing.assert_close(seen[-1], result.model(small))
    assert [step["name"] for step in result.report["ladder"]] == ["input", "result"]

    result.save(tmp_path / "out")
    loaded = secateur.load(tmp_path / "out", model=model)
    secateur.export(loaded, test, tmp_path / "again.onnx")
    for file in ("out/model.onnx", "again.onnx"):
        torch.testing.assert_close(OnnxModel(tmp_path / file)(small), result.model(small))
    assert secateur.prune(loaded, smooth(64), keep_macs=1).input_size == result.input_size


def test_the_saved_preprocessing_gives_the_pixels_that_were_scored():
    image = Image.fromarray(torch.randint(64, 192, (32, 32, 3), dtype=torch.uint8).numpy())
    whole = Preprocessing((32, 32))
    small = Origin("net", preprocessing=whole).resized((24, 24)).preprocessing
    (scored,) = Resize((24, 24))(Batch((whole.pixels(image)[None].float(),))).inputs
    assert (small.pixels(image) - scored[0]).abs().max() < 1.5
