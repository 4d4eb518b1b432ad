import pytest
from torchvision.datasets import ImageFolder

from secateur.data.images import open_files, open_splits
from secateur.errors import SecateurError

LITTER = (".DS_Store", "cat/._a.png", "__MACOSX/cat/a.png", "cat/.ipynb_checkpoints/a.png", "cat/Thumbs.db")


def test_class_folders_with_odd_names_and_litter(tree, contents):
    splits = open_splits(tree("cat/a.PNG", "cat/more/my b.JPEG", "собака/犬.png", *LITTER))
    assert contents(splits["all"]) == [(0, "cat"), (10, "cat"), (20, "собака")]
    assert splits["all"].class_names == ["cat", "собака"]


def test_classes_are_numbered_as_torchvision_numbers_them(tree):
    folder = tree("b/1.png", "Z/1.png", "10/1.png", "2/1.png")
    assert open_splits(folder)["all"].class_names == ImageFolder(folder).classes


@pytest.mark.parametrize("inside", ["", "images/", "unknown/"])
def test_a_flat_folder_has_no_labels(tree, contents, inside):
    assert contents(open_splits(tree(f"{inside}a.png", f"{inside}b.png"))["all"]) == [0, 10]


@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "val"), ("Training", "VALID"), ("pets/train", "pets/val"), ("train/train", "val/val")],
)
def test_a_split_that_lacks_a_class_keeps_the_numbers(tree, train, val):
    splits = open_splits(
        tree(f"{train}/cat/1.png", f"{train}/dog/1.png", f"{val}/Dog/1.png", "__MACOSX/a.png")
    )
    assert {split: images.labels.tolist() for split, images in splits.items()} == {
        "train": [0, 1],
        "val": [1],
    }
    assert splits["val"].class_names == ["cat", "dog"]


def test_splits_that_each_lack_a_class(tree):
    splits = open_splits(tree("train/a/1.png", "train/c/1.png", "val/b/1.png", "val/c/1.png"))
    assert [images.labels.tolist() for images in splits.values()] == [[0, 2], [1, 2]]


def test_an_unlabelled_test_split_adds_no_class(tree):
    splits = open_splits(tree("train/cat/1.png", "train/dog/1.png", "test/unknown/1.png"))
    assert splits["train"].class_names == ["cat", "dog"]
    assert splits["test"].labels is None


def test_the_folder_around_an_unpacked_archive_is_not_a_class(tree):
    assert open_splits(tree("pets/cat/1.png", "pets/dog/1.png"))["all"].class_names == ["cat", "dog"]


def test_a_class_may_be_called_train(tree):
    assert open_splits(tree("bus/1.png", "train/1.png"))["all"].class_names == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        (["cat/1.png", "stray.png"], "", "stray.png.*beside the class folders"),
        (["val/a/1.png", "valid/a/1.png"], "", "valid.*could be the val split"),
        (["notes.txt"], "", "no images found"),
        (["notes.txt"], "notes.txt", "notes.txt: expected a folder"),
        ([], "typo", "typo: no such file"),
    ],
)
def test_refusals(tree, names, path, message):
    with pytest.raises(SecateurError, match=message):
        open_splits(tree(*names) / path)


def test_open_files_mixes_files_and_folders(tree, contents):
    folder = tree("a.png", "more/b.png", "more/deep/c.png")
    assert contents(open_files([folder / "more", folder / "a.png"])) == [10, 20, 0]


def test_the_fingerprint_follows_the_files(tree):
    folder = tree("a/1.png", "b/1.png")
    before = open_splits(folder)["all"].fingerprint()
    assert open_splits(folder)["all"].fingerprint() == before
    (folder / "b/1.png").write_bytes(b"other")
    assert open_splits(folder)["all"].fingerprint() != before


@pytest.mark.parametrize("empty", ["New folder", "pets/a", "pets/a/deep", "pets/test"])
def test_a_folder_without_images_is_no_class(tree, empty):
    root = tree("pets/cat/1.png", "pets/dog/1.png", f"{empty}/notes.txt")
    images = open_splits(root)["all"]
    assert (images.class_names, images.labels.tolist()) == (["cat", "dog"], [0, 1])


@pytest.mark.parametrize(
    "links",
    [
        {"set/cat/loop": "set"},
        {"set/cat/loop": "set/cat"},
        {"set/again": "set"},
        {"set/cat/up": ""},
        {"set/cat/twin": "set/cat/more"},
        {"far/back": "set/dog"},
        {"set/dog/second": "far"},
    ],
)
def test_links_repeat_nothing(tree, contents, links):
    root = tree("set/cat/more/1.png", "set/dog/1.png", "far/1.png", "other/1.png")
    for link, target in {"set/dog/first": "far", **links}.items():
        (root / link).symlink_to(root / target)
    assert contents(open_splits(root / "set")["all"]) == [(0, "cat"), (10, "dog"), (20, "dog")]
    assert contents(open_files([root / "set"])) == [0, 10, 20]


@pytest.mark.parametrize(("link", "target"), [("train/kitten", "train/cat"), ("val", "train")])
def test_one_folder_cannot_be_two_classes_or_splits(tree, link, target):
    root = tree("train/cat/1.png", "train/dog/1.png")
    (root / link).symlink_to(root / target)
    with pytest.raises(SecateurError, match=r"a link puts these images under .*train/cat too"):
        open_splits(root)
