import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from secateur import SecateurError
from secateur.data.images import ImageDataset, Preprocessing, open_annotated

LETTERBOX = Preprocessing((32, 32), mean=(0, 0, 0), std=(1, 1, 1), pad=True, fill=114)
BOX = [[8, 12, 16, 20]]
"""Where the left and middle of a 64×32 image go."""


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(content).save(path) if isinstance(content, np.ndarray) else path.write_bytes(
        content.encode()
    )


def picture():
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[8:24, 16:32] = 255
    return pixels


def first(path, split, *model, preprocessing=LETTERBOX):
    return ImageDataset(open_annotated(path)[split], preprocessing, *model)[0]


@pytest.mark.parametrize(
    "line",
    [
        "1 0.375 0.5 0.25 0.5",
        "\ufeff1.0\t0.375  0.5 0.25 0.5 \r\n\r\n1 0.375 0.5 0.25 0.5\r\n",
        "1 0.375 0.5 0.25 0.5 0.93",
        "1 0.25 0.25 0.5 0.25 0.5 0.75",
    ],
)
@pytest.mark.parametrize(
    "yaml",
    [
        None,
        "train: ../train/images\nnames: [cat, dog]",
        "path: .\ntrain: [list.txt]\nnames: {1: dog, 0: cat}",
    ],
)
def test_yolo_boxes_land_on_their_object(tmp_path, line, yaml):
    put(tmp_path / "train/images/a.b.png", picture())
    put(tmp_path / "train/images/empty.png", picture())
    put(tmp_path / "train/labels/a.b.txt", line)
    if yaml:
        put(tmp_path / "data.yaml", yaml)
        put(tmp_path / "list.txt", ".\\train\\images\\a.b.png\n")
    image, target = first(tmp_path, "train")
    assert (target["boxes"].tolist(), target["labels"].tolist()) == (BOX, [1])
    assert image[:, 13:19, 9:15].min() == 1
    assert image[0, 0, 0] == pytest.approx(114 / 255)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 24 16 16 16", "shares of the image's sides"),
        ("2 0.5 0.5 0.1 0.1", "2 is not a class"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 0.5 0.5", "expected a class"),
        ("0 nan 0.5 0.1 0.1", "shares"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, message):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "labels/a.txt", f"\n{line}")
    put(tmp_path / "data.yaml", "val: images\nnames: [cat, dog]\ndownload: exit 1")
    with pytest.raises(SecateurError, match=rf"a\.txt, line 2: .*{re.escape(message)}"):
        open_annotated(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    ("file", "folder"),
    [("annotations/instances_val2017.json", "val2017"), ("valid/_annotations.coco.json", "valid")],
)
def test_coco_classes_are_matched_by_name(tmp_path, file, folder):
    fields = {
        "images": [{"id": 7, "file_name": "a.png", "width": 64, "height": 32}],
        "categories": [{"id": 18, "name": "Dog"}, {"id": 3, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 18, "bbox": [16, 8, 16, 16], "iscrowd": 1}],
    }
    put(tmp_path / folder / "a.png", picture())
    put(tmp_path / file, json.dumps(fields))
    assert open_annotated(tmp_path)["val"].annotations.after_background()[18] == "Dog"
    _, target = first(tmp_path, "val", ["N/A", "dog", "cat"], 3)
    assert {key: x.tolist() for key, x in target.items()} == {"boxes": BOX, "labels": [1], "iscrowd": [1]}


@pytest.mark.parametrize(("classes", "value", "expected"), [(5, 3, 3), (2, 255, 1), (5, 255, 255)])
def test_a_mask_follows_its_image(tmp_path, classes, value, expected):
    put(tmp_path / "images/val/a.jpg", picture())
    put(tmp_path / "masks/val/a_mask.png", picture()[..., 0] // 255 * value)
    _, mask = first(tmp_path, "val", None, classes)
    wanted = torch.full((32, 32), 255)
    wanted[8:24], wanted[12:20, 8:16] = 0, expected
    assert torch.equal(mask, wanted)


def test_a_coloured_or_missing_mask_is_named(tmp_path):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "masks/a.png", picture() * np.array([1, 0, 0], np.uint8))
    with pytest.raises(SecateurError, match="not colours"):
        first(tmp_path, "all")
    put(tmp_path / "images/b.png", picture())
    with pytest.raises(SecateurError, match=r"b\.png: has no file of its name"):
        open_annotated(tmp_path)


def test_a_pair_is_cropped_alike_and_never_resampled(tmp_path):
    small = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)
    put(tmp_path / "lr/0001x2.png", small)
    put(tmp_path / "hr/0001.png", small.repeat(2, 0).repeat(2, 1))
    given, wanted = first(tmp_path, "all", preprocessing=Preprocessing((8, 8), native=True))
    assert torch.equal(wanted[:, ::2, 1::2], given)


@pytest.mark.parametrize("names", [None, "[cat, dog]"])
def test_yolo_classes_make_room_for_a_background(tmp_path, names):
    put(tmp_path / "images/a.png", picture())
    put(tmp_path / "labels/a.txt", "1 0.5 0.5 0.1 0.1")
    put(file := tmp_path / "data.yaml", f"val: images\nnames: {names or ''}")
    class_names = open_annotated(file)["val"].annotations.after_background()
    assert first(file, "val", class_names)[1]["labels"].tolist() == [2]


@pytest.mark.parametrize(("left", "width"), [(float("nan"), 64), (float("inf"), 64), (1, 0)])
def test_a_coco_box_that_has_no_place_is_named(tmp_path, left, width):
    put(tmp_path / "a.png", picture())
    fields = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": 32}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [left, 1, 2, 2]}],
    }
    put(tmp_path / "boxes.json", json.dumps(fields))
    with pytest.raises(SecateurError, match=r"a\.png has the box"):
        open_annotated(tmp_path / "boxes.json")


def test_a_fault_in_the_yaml_names_its_line(tmp_path):
    put(tmp_path / "data.yaml", "val: images\nnames:\n\t0: cat")
    with pytest.raises(SecateurError, match="line 3"):
        open_annotated(tmp_path / "data.yaml")
