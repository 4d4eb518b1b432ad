import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform
from torch.utils.data import DataLoader
from torchvision.models import ResNet50_Weights

from secateur.data.images import ImageDataset, Preprocessing, dataset, from_arrays, mean_and_std, open_splits
from secateur.errors import SecateurError

TINY = Preprocessing((4, 4))
TORCHVISION_NAMES = ResNet50_Weights.DEFAULT.meta["categories"]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def matched(labels, *model):
    return ImageDataset(from_arrays(noise(len(labels), 4, 4), labels), TINY, *model).labels.tolist()


@pytest.mark.parametrize(
    ("labels", "model", "expected"),
    [
        (["cat", "dog"], (["dog", "bird", "cat"],), [2, 0]),
        (["Sea_Lion", "cafe\u0301"], (["café", "x", "sea lion"],), [2, 0]),
        (["a", "A"], (["a", "b", "A"],), [0, 2]),
        (["10", "2"], (None, 12), [10, 2]),
        (["b", "a"], (None, 2), [1, 0]),
        ([2, 0], (["a", "b", "c"],), [2, 0]),
    ],
)
def test_labels_match_by_name(labels, model, expected):
    assert matched(labels, *model) == expected


@pytest.mark.parametrize("names", [None, TORCHVISION_NAMES, ImageNetInfo().label_descriptions()])
def test_a_subset_of_imagenet_keeps_its_indices(names):
    assert matched(["n01440764", "n02102040", "n03888257"], names, 1000) == [0, 217, 701]
    assert matched(["tench", "English_springer", "n03888257 parachute"], names, 1000) == [0, 217, 701]


def test_wholly_other_classes_are_taken_in_order_with_a_warning(caplog):
    assert matched(["shirt", "bag"], ["cat", "dog"]) == [1, 0]
    assert "taken in order" in caplog.text


@pytest.mark.parametrize(
    ("labels", "model", "message"),
    [
        (["cat", "dogs"], (["cat", "dog"],), "no class 'dogs'; did you mean 'dog'"),
        (["a", "A"], (["a", "b", "c"],), "no class 'A'"),
        (["cat", "dog"], (None, 3), "2 classes, but the model has 3 outputs and no class names"),
        (["crane"], (["crane", "x", "crane"],), r"any of the model's classes \[0, 2\]"),
        ([0, 2], (None, 2), "image 1: label 2, but the model has 2 classes"),
    ],
)
def test_labels_that_cannot_be_placed(labels, model, message):
    with pytest.raises(SecateurError, match=message):
        matched(labels, *model)


@pytest.mark.parametrize("shape", [(375, 500), (333, 250), (40, 61)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Preprocessing((224, 224), 224 / 232), ResNet50_Weights.IMAGENET1K_V2.transforms()),
        (
            Preprocessing((64, 64), 0.95, "bicubic"),
            create_transform(64, crop_pct=0.95, interpolation="bicubic"),
        ),
        (Preprocessing((64, 64), 0.9, squash=True), create_transform(64, crop_pct=0.9, crop_mode="squash")),
        (Preprocessing((64, 64), pad=True), create_transform(64, crop_pct=1, crop_mode="border")),
        (Preprocessing((64, 64), 0.9, pad=True), create_transform(64, crop_pct=0.9, crop_mode="border")),
        (Preprocessing((48, 64), 0.9), create_transform((3, 48, 64), crop_pct=0.9)),
    ],
)
def test_preprocessing_equals_the_libraries(shape, ours, theirs):
    image = Image.fromarray(noise(*shape, 3))
    torch.testing.assert_close(ours.normalise(ours.pixels(image)), theirs(image))


def test_a_sliver_is_not_enlarged_whole():
    pixels = Preprocessing((224, 224)).pixels(Image.new("L", (1_000_000, 1), 7))
    assert torch.equal(pixels, torch.full((3, 224, 224), 7, dtype=torch.uint8))


def test_preprocessing_survives_json():
    assert Preprocessing.from_json(json.loads(json.dumps(TINY.to_json()))) == TINY


@pytest.mark.parametrize(
    "change", [{"size": [5000, 8]}, {"size": 8}, {"crop": 0}, {"std": [1, 0, 1]}, {"mean": [0]}, {"other": 1}]
)
def test_bad_preprocessing_is_refused(change):
    with pytest.raises(SecateurError, match="preprocessing: "):
        Preprocessing.from_json(TINY.to_json() | change)


def test_mixed_sizes_make_one_batch(tree):
    images = open_splits(tree("a/1.png", "a/2.png", "b/1.png"))["all"]
    ((inputs, labels),) = DataLoader(ImageDataset(images, TINY), 3)
    assert (inputs.shape, labels.tolist()) == ((3, 3, 4, 4), [0, 0, 1])


@pytest.mark.parametrize("room", [0, 100, 10_000])
def test_the_cache_changes_nothing(monkeypatch, room):
    monkeypatch.setattr(dataset, "CACHE_BYTES", room)
    pixels = noise(6, 3, 4, 4).transpose(0, 2, 3, 1)
    data = ImageDataset(from_arrays(pixels), TINY)
    for batch in ([5, 0, 5], [0, 1, 2, 3], [3, 5]):
        assert np.array_equal(data.pixels(batch).permute(0, 2, 3, 1), pixels[batch])
        data.pixels(batch).zero_()


def test_memory_is_flat_as_the_set_grows(monkeypatch):
    monkeypatch.setattr(dataset, "CACHE_BYTES", 100_000)

    def peak(count):
        data = ImageDataset(from_arrays(noise(count, 4, 4)), Preprocessing((64, 64)))
        tracemalloc.start()
        for start in range(0, count, 8):
            data.pixels(range(start, start + 8))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(320) < 1.5 * peak(32)


def test_mean_and_std():
    pixels = noise(5, 4, 4, 3)
    expected = pixels.mean((0, 1, 2)) / 255, pixels.std((0, 1, 2)) / 255
    np.testing.assert_allclose(mean_and_std(from_arrays(pixels), TINY), expected)


@pytest.mark.parametrize(
    ("count", "held_out"),
    [(0, []), (3, [6, 7, 11]), (6, [4, 5, 6, 7, 10, 11]), (10, [*range(1, 8), 9, 10, 11])],
)
def test_each_class_holds_out_its_last_images(count, held_out):
    kept, others = from_arrays(noise(13, 4, 4), [0] * 8 + [1] * 4 + [3]).hold_out(count)
    assert (others.tolist(), sorted([*kept, *others])) == (held_out, list(range(13)))


def test_no_class_is_held_out_whole():
    with pytest.raises(SecateurError, match="from 0 to 1,"):
        from_arrays(noise(3, 4, 4), [0, 0, 1]).hold_out(2)
