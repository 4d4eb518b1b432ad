"""The detectors and dense models that `dense.py` prunes, with their tasks and data."""

import sys
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import secateur
from secateur.calibration import EngineConfig
from secateur.data import as_samples
from secateur.data.images import ImageDataset, Preprocessing, open_annotated, open_splits
from secateur.methods import Auto
from secateur.models import read_weights
from secateur.models.factory import defined_in
from secateur.models.weights import fill
from secateur.storage import lineage_of
from secateur.tasks import Detection, Restoration, Segmentation, Task
from secateur.train import fit

LETTERBOX = Preprocessing((320, 320), mean=(0, 0, 0), std=(1, 1, 1), pad=True, fill=114)
NOISE = 25 / 255


@dataclass
class Case:
    model: nn.Module
    task: Task
    train: Dataset
    test: Dataset
    method: Auto = field(default_factory=Auto)


def coco(data, preprocessing, class_names=None):
    splits = open_annotated(data / "coco-sample/coco.yaml")
    return [ImageDataset(splits[name], preprocessing, class_names) for name in ("train", "val")]


def yolov5n(arguments):
    file = arguments.data / "checkpoints/yolov5n.py"
    with defined_in(f"{file}:decode") as decode:
        return Case(secateur.build(f"{file}:trained"), Detection(decode), *coco(arguments.data, LETTERBOX))


def detr(arguments):
    origin = lineage_of(model := secateur.build("hf:facebook/detr-resnet-50")).origin
    preprocessing = Preprocessing((256, 256), squash=True)
    two_views = Auto(config=EngineConfig(detector_samples=256))  # eight would take four times as long
    return Case(model, Detection(), *coco(arguments.data, preprocessing, origin.class_names), two_views)


def crops(data, count, side, channels):
    """From the middle of the ImageNet sample's images, at their stored size."""
    settings = Preprocessing((side, side), mean=(0,) * channels, std=(1,) * channels, native=True)
    splits = open_splits(data / "imagenet-sample")
    return [ImageDataset(splits[x], settings).pixels(range(count)) / 255 for x in ("train", "test")]


class Denoiser(nn.Module):
    """DnCNN (Zhang et al. 2017) gives the noise."""

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.ReLU()]
        for _ in range(15):
            layers += [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
        self.dncnn = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, padding=1, bias=False))

    def forward(self, images):
        return images - self.dncnn(images)


def dncnn(arguments):
    fill(
        model := Denoiser(),
        read_weights(arguments.checkouts / "DnCNN-PyTorch/logs/DnCNN-S-25/net.pth"),
        "DnCNN",
    )
    torch.manual_seed(0)
    pairs = (TensorDataset(x + NOISE * torch.randn_like(x), x) for x in crops(arguments.data, 128, 48, 1))
    return Case(model.eval(), Restoration((0, 1)), *pairs)


def imdn(arguments):
    sys.path.insert(0, str(folder := arguments.checkouts / "IMDN"))
    from model.architecture import IMDN

    fill(model := IMDN(upscale=4), read_weights(folder / "checkpoints/IMDN_x4.pth"), "IMDN")
    pairs = (
        TensorDataset(F.interpolate(x, 32, mode="bicubic", antialias=True), x)
        for x in crops(arguments.data, 128, 128, 3)
    )
    return Case(model.eval(), Restoration((0, 1)), *pairs)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

        self.fine = nn.Sequential(unit(3, 16, 2), unit(16, 32, 2), unit(32, 32))
        self.coarse = nn.Sequential(unit(32, 64, 2), unit(64, 64), unit(64, 64))
        self.head = nn.Sequential(unit(96, 32), nn.Conv2d(32, 10, 1))

    def forward(self, images):
        fine = self.fine(images)
        return self.head(torch.cat([fine, F.interpolate(self.coarse(fine), fine.shape[2:])], 1))


def mosaics(images):
    """Four CIFAR-10 images each, rolled a little. A pixel has its image's class."""
    dataset, chance = ImageDataset(images, Preprocessing((32, 32))), torch.Generator().manual_seed(0)
    pixels = dataset.preprocessing.normalise(dataset.pixels(range(len(images))))
    tiles = torch.cat([pixels, dataset.labels.view(-1, 1, 1, 1).expand(-1, 1, 32, 32)], 1)
    joined = tiles.view(-1, 2, 2, 4, 32, 32).permute(0, 3, 1, 4, 2, 5).reshape(-1, 4, 64, 64)
    rolled = torch.stack([x.roll(torch.randint(8, (2,), generator=chance).tolist(), (1, 2)) for x in joined])
    return TensorDataset(rolled[:, :3], rolled[:, 3].long())


def segmenter(arguments):
    splits, model, file = open_splits(arguments.data / "cifar10"), UNet(), arguments.out / "unet.safetensors"
    train, test = (mosaics(splits[name]) for name in ("train", "test"))
    if not file.exists():
        fit(model, as_samples(train, model), secateur.Training(3, from_scratch=True, batch_size=32))
        save_file(model.state_dict(), file)
    model.load_state_dict(load_file(file))
    return Case(model.eval(), Segmentation(), TensorDataset(*train[:512]), test)


CASES = {case.__name__: case for case in (yolov5n, detr, dncnn, imdn, segmenter)}
