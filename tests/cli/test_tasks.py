from pathlib import Path

import numpy as np
import pytest
import torch
from detecting import squares
from PIL import Image

from secateur.cli import flags
from secateur.cli.tasks import suited
from secateur.data.images import Preprocessing
from secateur.tasks import Detection

DETECTING = Path(__file__).parents[1] / "detecting.py"
PLAIN = ["--mean", "0", "--std", "1"]
FACTORIES = """
import torch
from torch import nn

def network(outputs, weights, *last):
    model = nn.Sequential(nn.Conv2d(3, 24, 1), nn.ReLU(), nn.Conv2d(24, outputs, 1), *last)
    for layer, weight in ((model[0], torch.eye(3).repeat(8, 1)), (model[2], weights.repeat(1, 8) / 8)):
        layer.weight.data, layer.bias.data = weight[..., None, None], torch.zeros(len(weight))
    return model

def brightest():
    return network(3, 9 * torch.eye(3) - 3)

def doubling():
    return network(12, torch.eye(3).repeat_interleave(4, 0), nn.PixelShuffle(2))
"""


@pytest.fixture
def pictures(secateur):
    Path("nets.py").write_text(FACTORIES)
    return np.random.default_rng(0).permuted(np.tile(np.uint8([20, 120, 220]), (32, 12, 16, 1)), axis=3)


def save(folder, images):
    Path(folder).mkdir(parents=True)
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(f"{folder}/{number}.png")


def test_a_segmenter_from_folders_of_masks(secateur, pictures, quickly):
    save("data/images", pictures)
    save("data/masks", masks := pictures.argmax(3).astype(np.uint8))
    model = ["nets.py:brightest", "--size", "16", "--pad", *PLAIN]
    report = secateur(
        "prune", *model, "--data", "data", *quickly, "--thumbnails", "--out", "out", "--json"
    ).json
    assert (report["quality"]["metric"]["name"], report["quality"]["metric"]["after"]) == ("mIoU", 100)
    assert "Before and after" in Path("out/report.html").read_text()

    saved = ["out", "--factory", "nets.py:brightest"]
    assert secateur("eval", *saved, "--data", "data", "--json").json["score"] == 100
    assert secateur("predict", *saved, "data/images/3.png", "--out", "found").status == 0
    assert np.array_equal(Image.open("found/3.png"), masks[3])


@pytest.mark.usefixtures("brief_timing")
def test_super_resolution_from_pairs_to_a_file_for_any_size(secateur, pictures):
    save("data/lr", pictures)
    save("data/hr", (large := pictures.repeat(2, 1).repeat(2, 2)) + 2)
    model = ["nets.py:doubling", "--size", "8", *PLAIN]
    assert secateur("prune", *model, "--data", "data", "--keep-macs", "0.6", "--out", "out").status == 0
    score = secateur("eval", "out/model.onnx", "--data", "data", "--json").json["score"]
    assert score == pytest.approx(20 * np.log10(255 / 2), abs=0.3)
    assert "--out" in secateur("predict", "out/model.onnx", "data/lr").error
    assert secateur("predict", "out/model.onnx", "data/lr/3.png", "--out", "found").status == 0
    assert np.array_equal(Image.open("found/3.png"), large[3])


def test_predicted_boxes_are_in_the_images_own_pixels(secateur, detector):
    torch.save(detector.state_dict(), "weights.pt")
    image, target = next(x for x in squares(50, 1) if x[1]["boxes"][0, 1] >= 4 and x[1]["boxes"][0, 3] <= 28)
    wide = (255 * image[:, 4:28]).byte().permute(1, 2, 0).numpy()
    Image.fromarray(wide.repeat(3, 0).repeat(3, 1)).save("wide.png")
    model = [f"{DETECTING}:Detector", "--weights", "weights.pt", "--size", "32", "--fill", "25", *PLAIN]
    assert "--task" in secateur("predict", *model, "wide.png").error
    (found,) = secateur("predict", *model, "--task", "detection", "wide.png", "--json").json
    wanted = 3 * (target["boxes"][0] - torch.tensor([0, 4, 0, 4]))
    assert found["predictions"][0]["index"] == target["labels"]
    assert found["predictions"][0]["box"] == pytest.approx(wanted.tolist(), abs=6)


def test_labels_of_another_task_are_refused(secateur, pictures):
    save("data/lr", pictures)
    save("data/hr", pictures)
    model = ["nets.py:brightest", "--size", "8", *PLAIN, "--task", "segmentation"]
    assert "its labels are for restoration" in secateur("eval", *model, "--data", "data").error


@pytest.mark.parametrize(("decoder", "flag"), [("detr", "squash"), ("ultralytics", "pad")])
def test_a_detector_sees_the_whole_image_in_the_way_that_suits_it(decoder, flag):
    found = suited(Preprocessing((32, 32)), Detection(decoder), flags.Model("any"))
    assert {name for name in ("squash", "pad") if getattr(found, name)} == {flag}
