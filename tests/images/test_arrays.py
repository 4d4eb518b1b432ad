import gzip
import os
import pickle
import struct

import numpy as np
import pytest

from secateur.data.images import from_arrays, open_splits
from secateur.errors import SecateurError

GREY = np.array([0, 51, 255], np.uint8).repeat(30).reshape(3, 5, 6)
RGB = np.stack([GREY] * 3, -1)
LABELS = np.array([2, 0, 1])
EXPECTED = [(0, 2), (51, 0), (255, 1)]


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        return open_splits(tmp_path / "set.npz")

    return write


@pytest.mark.parametrize(
    "pixels",
    [GREY, GREY[:, None], RGB, RGB.transpose(0, 3, 1, 2), RGB / 255, RGB.astype(int), GREY * np.uint16(257)],
)
def test_layouts_and_ranges(contents, pixels):
    images = from_arrays(pixels, LABELS)
    assert contents(images) == EXPECTED
    assert images.read([0])[0].size == (6, 5)


@pytest.mark.parametrize(
    "arrays",
    [
        {"arr_0": RGB, "arr_1": LABELS},
        {"X": RGB, "y": LABELS[:, None].astype(float)},
        {"data": RGB, "target": np.eye(3)[LABELS]},
        {"images": RGB, "labels": LABELS, "image_ids": np.array(["a", "b", None])},
    ],
)
def test_npz(npz, contents, arrays):
    assert contents(npz(**arrays)["all"]) == EXPECTED


def test_npz_with_splits_and_class_names(npz, contents):
    splits = npz(x_train=RGB[:1], y_train=[1], test_images=RGB[1:], classes=["cat", "dog"])
    assert {k: contents(v) for k, v in splits.items()} == {"train": [(0, "dog")], "test": [51, 255]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"faces": RGB}, "no array called images.* among faces"),
        ({"x": RGB, "images": RGB}, "several arrays"),
        ({"x": RGB.reshape(3, -1)}, r"not of shape \(3, 90\)"),
        ({"x": RGB * np.nan}, "hold NaN"),
        ({"x": RGB / 255 - 0.5}, "from -0.5 to 0.5"),
        ({"x": RGB, "y": LABELS[:2]}, "3 images, but labels"),
        ({"x_train": RGB, "y": LABELS}, "have no images"),
        ({"x": np.array([None])}, "plain arrays"),
    ],
)
def test_npz_refusals(npz, arrays, message):
    with pytest.raises(SecateurError, match=f"set.npz.*{message}"):
        npz(**arrays)


@pytest.mark.parametrize(
    ("home", "meta", "files", "label"),
    [
        (
            "cifar-10-batches-py",
            "batches.meta",
            [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
            "label",
        ),
        ("cifar-100-python", "meta", ["train", "test"], "fine_label"),
    ],
)
def test_cifar(tmp_path, home, meta, files, label):
    planes = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
    batch = {"data": planes.reshape(2, -1), f"{label}s": [1, 0]}
    (tmp_path / home).mkdir()
    for name, content in {meta: {f"{label}_names": ["cat", "dog"]}, **dict.fromkeys(files, batch)}.items():
        (tmp_path / home / name).write_bytes(pickle.dumps(content, 2))
    for path in (tmp_path, tmp_path / home):
        train, test = open_splits(path).values()
        assert (len(train), test.labels.tolist(), test.class_names) == (
            2 * len(files) - 2,
            [1, 0],
            ["cat", "dog"],
        )
        assert np.array_equal(test.read([1])[0], planes[1].transpose(1, 2, 0))


def test_a_cifar_batch_cannot_run_code(tmp_path):
    (tmp_path / "batches.meta").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(SecateurError, match=r"batches\.meta.*would run \w+\.getcwd"):
        open_splits(tmp_path)


def write_mnist(home, zipped=False):
    home.mkdir(parents=True)
    for prefix in ("train", "t10k"):
        for kind, array in (("images-idx3", GREY), ("labels-idx1", LABELS.astype(np.uint8))):
            raw = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            (home / f"{prefix}-{kind}-ubyte{'.gz' * zipped}").write_bytes(
                gzip.compress(raw) if zipped else raw
            )


@pytest.mark.parametrize("zipped", [False, True])
def test_mnist_and_its_twin(tmp_path, contents, zipped):
    write_mnist(tmp_path / "MNIST/raw", zipped)
    assert contents(open_splits(tmp_path)["test"]) == EXPECTED
    write_mnist(tmp_path / "FashionMNIST/raw", zipped)
    assert contents(open_splits(tmp_path / "FashionMNIST")["train"])[0] == (0, "Pullover")
    with pytest.raises(SecateurError, match="several data sets"):
        open_splits(tmp_path)


def test_a_truncated_idx_file_is_named(tmp_path):
    write_mnist(tmp_path / "raw")
    os.truncate(tmp_path / "raw/t10k-images-idx3-ubyte", 40)
    with pytest.raises(SecateurError, match="t10k-images-idx3-ubyte: damaged"):
        open_splits(tmp_path)
