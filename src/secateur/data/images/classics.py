"""CIFAR, MNIST and Fashion-MNIST, as torchvision stores them."""

import codecs
import gzip
import pickle
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from secateur.data.images.arrays import ArrayImages
from secateur.data.images.imageset import ImageSet
from secateur.errors import SecateurError

_HOMES = (".", "cifar-10-batches-py", "cifar-100-python", "raw", "MNIST/raw", "FashionMNIST/raw")
_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_IDX_OF_BYTES = b"\0\0\x08"


def open_classic(folder: Path) -> dict[str, ImageSet] | None:
    """The data set in `folder` or in torchvision's place for it under `folder`, if there is one."""
    found = [
        (home, reader)
        for home in (folder / name for name in _HOMES)
        for markers, reader in _READERS.items()
        if any((home / marker).is_file() for marker in markers)
    ]
    if len(found) > 1:
        raise SecateurError(
            f"{folder}: holds several data sets; name {' or '.join(str(h) for h, _ in found)}"
        )
    return next((reader(home) for home, reader in found), None)


def _cifar10(home: Path) -> dict[str, ImageSet]:
    files = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    return _cifar(home, "batches.meta", files, "label")


def _cifar100(home: Path) -> dict[str, ImageSet]:
    return _cifar(home, "meta", {"train": ["train"], "test": ["test"]}, "fine_label")


def _cifar(home: Path, meta: str, files: dict[str, list[str]], label: str) -> dict[str, ImageSet]:
    (class_names,) = _unpickled(home / meta, f"{label}_names")
    splits: dict[str, ImageSet] = {}
    for split, names in files.items():
        rows, labels = zip(*(_unpickled(home / name, "data", f"{label}s") for name in names), strict=True)
        pixels = np.concatenate(rows).reshape(-1, 3, 32, 32)
        splits[split] = ArrayImages(f"{home} ({split})", pixels, np.concatenate(labels), class_names)
    return splits


class _ArrayUnpickler(pickle.Unpickler):
    """Rebuilds NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("._core", ".core"), name:
            case "numpy.core.multiarray", "_reconstruct":
                return np.empty(0).__reduce__()[0]
            case "numpy", "ndarray" | "dtype":
                return getattr(np, name)
            case "_codecs", "encode":  # how Python 3 writes bytes in protocol 2
                return lambda text, _: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpickled(path: Path, *keys: str) -> list[Any]:
    with path.open("rb") as file:
        try:
            batch = _ArrayUnpickler(file, encoding="latin1").load()
            return [batch[key] for key in keys]
        except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError) as error:
            raise SecateurError(f"{path}: not a CIFAR batch ({error})") from error


def _mnist(home: Path) -> dict[str, ImageSet]:
    # The two sets have the same file names and format. Only the folder tells them apart.
    is_fashion = any("fashion" in part.lower() for part in home.resolve().parts[-2:])
    return {
        split: ArrayImages(
            f"{home} ({split})",
            _idx(home / f"{prefix}-images-idx3-ubyte"),
            _idx(home / f"{prefix}-labels-idx1-ubyte"),
            _FASHION if is_fashion else None,
        )
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }


def _idx(path: Path) -> np.ndarray:
    if not path.exists():
        path = path.with_suffix(".gz")
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if not raw.startswith(_IDX_OF_BYTES):
            raise ValueError("wrong magic number")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (ValueError, IndexError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SecateurError(f"{path}: damaged IDX file ({error})") from error


_READERS = {
    ("batches.meta",): _cifar10,
    ("meta",): _cifar100,
    ("t10k-images-idx3-ubyte", "t10k-images-idx3-ubyte.gz"): _mnist,
}
