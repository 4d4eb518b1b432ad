"""From a path to its splits, for a model that is not a classifier."""

import re
from pathlib import Path

from secateur.data.images.annotations import AnnotatedImages, Masks, Pairs
from secateur.data.images.coco import coco_files, open_coco
from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import entries, images_under, split_named, unwrapped
from secateur.data.images.sources import named_errors, one_each, open_splits
from secateur.data.images.yolo import label_file, open_yaml, with_boxes
from secateur.errors import SecateurError

_YAML = (".yaml", ".yml")
_INPUTS = "images image imgs img jpegimages input inputs lr noisy low degraded"
_TARGETS = {
    **dict.fromkeys(("masks", "mask", "annotations", "labels", "segmentationclass"), Masks),
    **dict.fromkeys(("target", "targets", "hr", "clean", "gt", "high"), Pairs),
}
_AFFIX = re.compile(r"([_-](mask|gt|label|lr|hr)|(?<=\d)x[2-8])$", re.I)


def open_annotated(path: str | Path) -> dict[str, ImageSet]:
    """Images with boxes, masks or target images. Failing those, whatever `open_splits` finds."""
    with named_errors(path := Path(path)):
        if path.suffix.lower() in _YAML:
            return open_yaml(path)
        if path.suffix.lower() == ".json":
            return {"all": open_coco(path)}
        return (path.is_dir() and (_open_folder(path) or _open_folder(unwrapped(path)))) or open_splits(path)


def _open_folder(folder: Path) -> dict[str, ImageSet]:
    files = [x for x in entries(folder) if x.suffix.lower() in _YAML and b"names" in x.read_bytes()]
    if len(files) > 1:
        raise SecateurError(f"{folder}: both {files[0].name} and {files[1].name} describe data; name one")
    if files:
        return open_yaml(files[0])
    if parts := coco_files(folder):
        return {split: open_coco(file) for split, file in one_each(parts).items()}
    outer = _splits_in(folder)
    return {
        split if inner == "all" else inner: images
        for split, place in outer.items()
        for inner, images in _side_by_side(place).items()
    }


def _splits_in(folder: Path) -> dict[str, Path]:
    parts = [(split, x) for x in entries(folder) if x.is_dir() and (split := split_named(x.name))]
    return one_each(parts) or {"all": folder}


def _side_by_side(folder: Path) -> dict[str, ImageSet]:
    """A folder of inputs and one of targets, which may each be split."""
    folders = {x.name.lower(): x for x in entries(folder) if x.is_dir()}
    if (inputs := next((folders[name] for name in _INPUTS.split() if name in folders), None)) is None:
        return {}
    name = next((name for name in _TARGETS if name in folders and any(images_under(folders[name], {}))), None)
    found: dict[str, ImageSet] = {}
    for split, place in _splits_in(inputs).items():
        images = list(images_under(place, {}))
        if name is not None:
            targets = _partners(images, place, folders[name] / place.relative_to(inputs))
            found[split] = AnnotatedImages(str(place), images, _TARGETS[name](targets))
        elif "labels" in folders or any(label_file(image).is_file() for image in images):
            found[split] = with_boxes(str(place), images)
    return found


def _partners(images: list[Path], inputs: Path, targets: Path) -> list[Path]:
    def key(path: Path, folder: Path) -> str:
        return _AFFIX.sub("", str(path.relative_to(folder).with_suffix("")))

    known: dict[str, Path] = {}
    for path in images_under(targets, {}):
        if known.setdefault(key(path, targets), path) != path:
            raise SecateurError(f"{path}: both this and {known[key(path, targets)].name} go with one image")
    if lone := next((image for image in images if key(image, inputs) not in known), None):
        raise SecateurError(f"{lone}: has no file of its name in {targets}")
    return [known[key(image, inputs)] for image in images]
