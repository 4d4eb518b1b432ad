"""From a path to its splits: work out which format it is in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from secateur.data.images.arrays import open_npz
from secateur.data.images.classics import open_classic
from secateur.data.images.folders import open_files, open_folder, split_folders
from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import entries, folded, is_image, split_mentioned, split_named, unwrapped
from secateur.data.images.parquet import ParquetImages, require_one_split
from secateur.data.images.shards import shards_by_split
from secateur.data.images.table import open_table
from secateur.errors import SecateurError

_TABLES = (".csv", ".tsv")


def open_splits(path: str | Path) -> dict[str, ImageSet]:
    """The images at `path`, under "train", "val" and "test", or under "all" if they are not split."""
    with named_errors(path := Path(path)):
        splits = _open_folder(path) if path.is_dir() else _open_file(path)
    _share_class_names(splits.values())
    return splits


def for_pruning(splits: dict[str, ImageSet], path: object) -> dict[str, ImageSet]:
    """Under "data", and "val" and "test" where there are any."""
    first = next((name for name in ("train", "all", "val") if name in splits), None)
    if first is None:
        raise SecateurError(f"{path}: has only a test split, which is kept for the final figure")
    return {"data": splits[first]} | {x: splits[x] for x in splits if x in ("val", "test") and x != first}


def first_split(splits: dict[str, ImageSet], path: object, *wanted: str) -> ImageSet:
    """The first of these that there is."""
    for name in wanted:
        if name in splits:
            return splits[name]
    found = "is not split" if "all" in splits else f"has {' and '.join(splits)}"
    raise SecateurError(f"{path}: has no {wanted[0]} split; it {found}")


def require_there(path: Path) -> None:
    if not path.exists():
        raise SecateurError(f"{path}: no such file or folder")


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    require_there(path)
    try:
        yield
    except OSError as error:
        raise SecateurError(f"{error.filename or path}: {error.strerror or error}") from error


def _open_file(path: Path) -> dict[str, ImageSet]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        if not split_mentioned(path.stem):
            require_one_split([path])
        return {"all": ParquetImages(str(path), [path])}
    if suffix == ".npz":
        return open_npz(path)
    if suffix in _TABLES:
        return open_table(path)
    if is_image(path.name):
        return {"all": open_files([path])}
    raise SecateurError(f"{path}: expected a folder, an image, or a .csv, .tsv, .parquet or .npz file")


def _open_folder(folder: Path) -> dict[str, ImageSet]:
    if splits := open_classic(folder) or _open_shards(folder):
        return splits
    tables = [path for path in entries(folder) if path.suffix.lower() in _TABLES]
    if parts := [(split, path) for path in tables if (split := split_named(path.stem))]:
        return {split: _part_of(path, split) for split, path in one_each(parts).items()}
    owners: dict[Path, Path] = {}
    if parts := split_folders(unwrapped(folder)):
        return {split: open_folder(path, owners) for split, path in one_each(parts).items()}
    return {"all": open_folder(folder, owners)}


def _part_of(table: Path, split: str) -> ImageSet:
    splits = open_table(table)
    if splits.keys() - {"all", split}:
        raise SecateurError(f"{table}: its split column disagrees with its name; name the file itself")
    return splits.popitem()[1]


def _open_shards(folder: Path) -> dict[str, ImageSet]:
    shards = shards_by_split(folder)
    require_one_split(shards.get("all", []))
    return {
        split: ParquetImages(str(folder) if split == "all" else f"{folder} ({split})", paths)
        for split, paths in shards.items()
    }


def one_each(parts: list[tuple[str, Path]]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for split, path in parts:
        if paths.setdefault(split, path) != path:
            raise SecateurError(f"{path}: both this and {paths[split].name} could be the {split} split")
    return paths


def _share_class_names(splits: Iterable[ImageSet]) -> None:
    """A split that lacks a class must still number the others as its siblings do."""
    named = [images for images in splits if images.class_names and images.labels is not None]
    lists = [images.class_names or [] for images in named]
    if all(names == lists[0] for names in lists):
        return
    shared = max(lists, key=len)
    spellings = {folded(name): name for names in (*lists, shared) for name in names}
    lists = [[name if name in shared else spellings[folded(name)] for name in names] for names in lists]
    if others := set().union(*lists).difference(shared):
        shared = sorted([*shared, *others])
    numbers = {name: number for number, name in enumerate(shared)}
    for images, names in zip(named, lists, strict=True):
        images.labels = np.array([numbers[name] for name in names], np.int64)[images.labels]
        images.class_names = shared
