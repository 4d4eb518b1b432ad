import json
import pickle
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from secateur.data.images import ImageDataset, Preprocessing, open_splits, parquet
from secateur.errors import SecateurError


def png(grey):
    Image.new("L", (4, 4), grey).save(file := BytesIO(), "PNG")
    return file.getvalue()


def write(path, greys, names=("dog", "cat"), **columns):
    columns = {
        "image": [{"bytes": png(g), "path": None} for g in greys],
        "label": [g % 2 for g in greys],
    } | columns
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=50)
    return path


@pytest.fixture
def images(tmp_path):
    write(tmp_path / "0.parquet", range(100))
    write(tmp_path / "1.parquet", range(100, 200))
    return open_splits(tmp_path)["all"]


@pytest.fixture
def scans(monkeypatch):
    groups, scan = [], parquet._RowGroup.images
    monkeypatch.setattr(parquet._RowGroup, "images", lambda group: groups.append(group) or scan(group))
    return groups


def test_shards_and_splits(tmp_path, contents):
    write(tmp_path / "data/train-00000-of-00002.parquet", [0, 1])
    write(tmp_path / "data/train-00001-of-00002.parquet", [2])
    write(tmp_path / "data/validation-00000-of-00001.parquet", [3])
    write(tmp_path / "data/test-00000-of-00001.parquet", [4], label=[-1])
    (tmp_path / "data/._train-00000-of-00002.parquet").write_bytes(b"litter")
    assert {split: contents(images) for split, images in open_splits(tmp_path).items()} == {
        "train": [(0, "dog"), (1, "cat"), (2, "dog")],
        "val": [(3, "cat")],
        "test": [4],
    }


@pytest.mark.parametrize(
    "layout",
    [
        "default/{}/000{}.parquet",
        "{0}/{0}-{1}.parquet",
        "plain_text/{}-0000{}-of-00002-9f3a1c.parquet",
        "data/digits/{}/part-{}-9f3a-c000.snappy.parquet",
    ],
)
@pytest.mark.parametrize("extra", ["extra", "train_extra"])
def test_an_extra_split_is_left_out(tmp_path, contents, layout, extra):
    for grey, place in enumerate([("train", 0), ("train", 1), ("test", 0), (extra, 0)]):
        write(tmp_path / layout.format(*place), [grey], label=[-1])
    (tmp_path / "loop").symlink_to(tmp_path)
    assert {k: contents(v) for k, v in open_splits(tmp_path).items()} == {"train": [0, 1], "test": [2]}


@pytest.mark.parametrize(
    "names",
    [
        ("a/train-0", "b/train-0"),
        ("a/train/0", "b/test/0"),
        ("a/0", "b/0"),
        ("cifar10-train", "cifar100-train"),
        ("a-0-of-1", "b-0-of-1"),
    ],
)
def test_two_configurations_are_not_merged(tmp_path, names):
    for name in names:
        write(tmp_path / f"{name}.parquet", [0])
    with pytest.raises(SecateurError, match=r"several configurations|not shards of one split"):
        open_splits(tmp_path)


def test_a_column_of_splits_is_not_ignored(tmp_path):
    with pytest.raises(SecateurError, match="'part' may hold the splits"):
        open_splits(write(tmp_path / "a.parquet", [0, 1], part=["train", "test"]))


def test_plain_bytes_and_text_labels(tmp_path, contents):
    path = write(tmp_path / "a.parquet", [], None, image=[png(7), png(9)], label=["b", "a"])
    assert contents(open_splits(path)["all"]) == [(7, "b"), (9, "a")]


def test_random_batches_do_not_each_read_a_row_group(images, scans):
    for batch in np.random.default_rng(0).permutation(200).reshape(-1, 8):
        assert [image.getpixel((0, 0)) for image in images.read(batch)] == batch.tolist()
    assert max(map(scans.count, scans)) <= 4


def test_reading_in_order_scans_once_and_unpacks_nothing(images, scans):
    for batch in np.tile(np.arange(200), 4).reshape(-1, 8):
        assert [image.getpixel((0, 0)) for image in images.read(batch)] == batch.tolist()
    assert len(scans) == 4 * len(set(scans))
    assert not images._reader._offsets


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_a_set_in_use_can_go_to_workers(images):
    images.read([60])
    assert pickle.loads(pickle.dumps(images)).read([61])[0].getpixel((0, 0)) == 61
    dataset = ImageDataset(images, Preprocessing((4, 4), mean=[0], std=[1 / 255]), labelled=False)
    order = np.random.default_rng(0).permutation(200).tolist()
    batches = DataLoader(dataset, 8, sampler=order, num_workers=2)
    assert [round(x[0, 0, 0].item()) for batch in batches for x in batch] == order


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": [png(0), b"junk"]}, "row 1: not an image"),
        ({"image": ["a.png", "b.png"]}, "one column of encoded images"),
        ({"label": [0, None]}, "row 1: the label is missing"),
        ({"label": [0, 2]}, "row 1: the label 2 is not a class"),
        ({"label": [[0], [0, 1]]}, "one class number or name"),
        ({"names": ["cat", "dog"]}, "classes differ"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, columns, message):
    write(tmp_path / "a.parquet", [0, 1])
    write(tmp_path / "b.parquet", [0, 1], **columns)
    with pytest.raises(SecateurError, match=f"b.parquet.*{message}"):
        open_splits(tmp_path)["all"].check()


def test_a_truncated_shard_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", [0])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SecateurError, match=r"a\.parquet: unreadable"):
        open_splits(path)
