"""Images that are files of their own: class folders, flat folders, lists."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from secateur.data.images.imageset import EncodedImages, ImageSet, Labels, Names, stamp
from secateur.data.images.layout import entries, images_under, is_image, split_named, subfolders, unwrapped
from secateur.errors import SecateurError

# People wrap unlabelled images in one such folder, because ImageFolder insists on a class.
_NOT_CLASSES = ("images", "imgs", "data", "unknown", "unlabeled", "unlabelled", "test")


class FileImages(EncodedImages):
    def __init__(
        self, source: str, paths: Iterable[Path], labels: Labels = None, class_names: Names = None
    ) -> None:
        self._paths = [str(path) for path in paths]  # a fraction of the memory that Path objects take
        if not self._paths:
            raise SecateurError(f"{source}: no images found")
        super().__init__(source, labels, class_names)

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, index: int) -> str:
        return self._paths[index]

    def _encoded(self, indices: list[int]) -> Iterator[tuple[int, Path]]:
        return ((index, Path(self._paths[index])) for index in indices)

    def _identity(self) -> Iterable[bytes]:
        return (stamp(Path(path)) for path in self._paths)


def open_files(paths: Iterable[str | Path]) -> ImageSet:
    """These files, and every image under these folders, without labels."""
    given = [Path(path) for path in paths]
    files: list[Path] = []
    owners: dict[Path, Path] = {}
    for path in given:
        if not path.exists():
            raise SecateurError(f"{path}: no such file or folder")
        files += images_under(path, owners, given[0]) if path.is_dir() else [path]
    return FileImages(", ".join(map(str, given)), files)


def open_folder(folder: Path, owners: dict[Path, Path]) -> ImageSet:
    """Class folders, numbered as torchvision's ImageFolder numbers them, or a flat unlabelled folder."""
    folder = unwrapped(folder)
    classes = subfolders(folder)
    loose = [path for path in entries(folder) if is_image(path.name) and not path.is_dir()]
    members = [(path, label) for label, inner in enumerate(classes) for path in images_under(inner, owners)]
    if not members:
        return FileImages(str(folder), loose)
    if loose:
        raise SecateurError(f"{loose[0]}: this image lies beside the class folders; move it into one, or out")
    paths, labels = zip(*members, strict=True)
    if len(classes) == 1 and classes[0].name.lower() in _NOT_CLASSES:
        return FileImages(str(folder), paths)
    return FileImages(str(folder), paths, labels, [inner.name for inner in classes])


def split_folders(folder: Path) -> list[tuple[str, Path]]:
    """The train, val and test folders in `folder`."""
    inner = subfolders(folder)
    splits = [(split, path) for path in inner if (split := split_named(path.name))]
    if len(splits) == 1 < len(inner) and not subfolders(splits[0][1]):
        return []  # a class that happens to be called "train"
    return splits
