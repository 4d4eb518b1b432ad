from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset
from train import toy

from secateur.data import as_samples
from secateur.tasks import Classification
from secateur.train import Training
from secateur.train.augmentation import Augmentation, crop_and_flip, distorted

IMAGES, LABELS = toy.tinted(6)


class OwnDataset(Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index], LABELS[index]


@pytest.mark.parametrize(
    ("data", "changes", "distilling", "expected"),
    [
        ((IMAGES, LABELS), {}, False, Augmentation(crop=True, flip=True)),
        ((IMAGES, LABELS), {"flip": False}, False, Augmentation(crop=True)),
        ((IMAGES, LABELS), {"augment": False}, True, Augmentation()),
        ((IMAGES[:, :1], LABELS), {}, False, Augmentation(crop=True)),
        ((IMAGES, IMAGES[:, 0].long()), {}, False, Augmentation()),
        ((IMAGES, torch.rand(6, 4)), {}, False, Augmentation()),
        (IMAGES, {}, True, Augmentation(flip=True, distort=True, drop_targets=True)),
        (torch.zeros(10_000, 3, 2, 2), {}, True, Augmentation(crop=True, flip=True)),
        (IMAGES.flatten(2), {}, True, Augmentation()),
        (OwnDataset(), {}, False, Augmentation()),
        (OwnDataset(), {}, True, Augmentation(flip=True, distort=True, drop_targets=True)),
    ],
)
def test_only_what_is_safe_is_chosen(data, changes, distilling, expected):
    samples = as_samples(data, toy.network())
    assert (
        Augmentation.choose(samples, Training(**changes), Classification(), teacher_suffices=distilling)
        == expected
    )


@pytest.mark.parametrize("flip", [False, True])
def test_small_images_move_by_whole_pixels(flip):
    image = torch.rand(1, 1, 8, 16)
    padded = F.pad(image, (2, 2, 1, 1))
    shifts = [padded[..., y : y + 8, x : x + 16] for y, x in product(range(3), range(5))]
    candidates = torch.cat(shifts + [shifted.flip(3) for shifted in shifts])
    results = crop_and_flip(image.expand(600, -1, -1, -1), flip)
    distance, nearest = (results - candidates[:, 0])[..., 1:-1, 2:-2].abs().amax((2, 3)).min(1)
    assert distance.max() < 1e-4
    assert nearest.unique().tolist() == list(range(30 if flip else 15))


def test_crops_of_large_images_stay_inside_them():
    ramp = torch.linspace(0, 1, 96).expand(100, 1, 96, 96)
    rows = crop_and_flip(ramp, flip=False, zoom=True)[:, 0, 0]
    assert (rows.diff() > -1e-6).all()
    spans = rows[:, -1] - rows[:, 0]
    assert 0.4 < spans.min() < 0.6
    assert spans.max() > 0.9


@pytest.mark.parametrize("unit", [1, 255])
def test_half_of_a_batch_is_distorted_whatever_its_units(unit):
    ramp = torch.linspace(-1, 1, 64).expand(100, 1, 64, 64)
    centres = distorted(ramp * unit, flip=False)[:, 0, 24:40, 24:40] / unit
    slopes, tilts = (centres.diff(dim=dim).mean((1, 2)) * 63 / 2 for dim in (2, 1))
    assert torch.allclose(slopes[50:], torch.ones(50), atol=1e-3)
    assert 0.45 < slopes[:50].min() < 0.8 < 1.25 < slopes[:50].max() < 2.2
    assert tilts[50:].abs().max() < 1e-3 < tilts[:50].abs().median()


def test_a_lone_image_can_be_distorted():
    assert distorted(IMAGES[:1], flip=True).shape == IMAGES[:1].shape
