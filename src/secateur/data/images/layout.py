"""What the names of files and folders say about their contents."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from secateur.errors import SecateurError

_SPELLINGS = {"train": "train training", "val": "val valid validation", "test": "test testing"}
_SPLITS = {name: split for split, names in _SPELLINGS.items() for name in names.split()}
# HEIC and JPEG XL need Pillow plug-ins. They are listed so that they are reported, not passed over.
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|jp2|jxl|png|webp|avif|hei[cf]|bmp|gif|tiff?|p[bgnp]m)$", re.I)


def split_named(name: str) -> str | None:
    return _SPLITS.get(name.lower())


def split_mentioned(name: str) -> str | None:
    """The split in a longer name, such as `data/train-00000.parquet` or `x_test`."""
    return next(filter(None, map(split_named, reversed(re.findall("[A-Za-z]+", name)))), None)


def folded(name: str) -> str:
    """Without the differences that file systems and habits bring: case, separators, composed accents."""
    return re.sub(r"[\s_,./'-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def is_image(name: str) -> bool:
    return _IMAGE_SUFFIX.search(name) is not None


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def entries(folder: Path) -> list[Path]:
    """By name, without litter and without the links that make a loop."""
    with os.scandir(folder) as scan:
        names = [x.name for x in scan if not (is_litter(x.name) or (x.is_symlink() and _leads_back(Path(x))))]
    return [folder / name for name in sorted(names)]


def _leads_back(link: Path) -> bool:
    way_here = Path(os.path.normpath(link.absolute())).parents
    return link.is_dir() and any(above.resolve().is_relative_to(link.resolve()) for above in way_here)


def images_under(folder: Path, owners: dict[Path, Path], owner: Path | None = None) -> Iterator[Path]:
    """`owners` has the class folder under which each real folder was met, so that none is read twice."""
    real, owner = folder.resolve(), owner or folder
    if real in owners:
        if owners[real] != owner and any(images_under(folder, {})):
            raise SecateurError(f"{folder}: a link puts these images under {owners[real]} too; remove it")
        return
    owners[real] = owner
    for path in entries(folder):
        if path.is_dir():
            yield from images_under(path, owners, owner)
        elif is_image(path.name):
            yield path


def subfolders(folder: Path) -> list[Path]:
    """Those that hold an image. The others are neither classes nor splits."""
    return [path for path in entries(folder) if path.is_dir() and any(images_under(path, {}))]


def unwrapped(folder: Path) -> Path:
    """Step into the lone folder that unpacking an archive leaves around the real ones."""
    inner = subfolders(folder)
    if len(inner) != 1 or split_named(inner[0].name) not in (None, split_named(folder.name)):
        return folder
    if any(is_image(path.name) for path in entries(folder)) or not subfolders(inner[0]):
        return folder
    return unwrapped(inner[0])
