import pytest

from secateur.data.images import open_splits
from secateur.errors import SecateurError


@pytest.fixture
def table(tree):
    def write(text, encoding="utf-8"):
        path = tree("a.png", "im/é b.png") / "list.csv"
        path.write_bytes(text.encode(encoding))
        return open_splits(path)

    return write


@pytest.mark.parametrize(
    "text",
    [
        *(f"path{mark}label\na.png{mark}cat\nim/é b.png{mark}dog\n" for mark in ",;\t|"),
        "\ufeffPath,Label\r\n\r\na.png,cat\r\n,\r\nim\\é b.png,dog",
        "a.png,cat\rim/é b.png,dog\r",
        'My pets\n"class", "file",\n"cat", "a.png",\n dog , im/é b.png ,\n',
        "mask,image,class_id,class_name,fold\nx.png,a.png,7,cat,0\nx.png,im/é b.png,3,dog,1",
        "cat,a.png\ndog,im/é b.png",
        "sep=;\nfile;score;label\na.png;0,5;cat\nim/é b.png;1,5;dog\n",
        ",file,Class Name\n0,a.png,cat\n1,im/e\u0301 b.png,dog\n",
    ],
)
def test_tables_as_people_save_them(table, contents, text):
    assert contents(table(text)["all"]) == [(0, "cat"), (10, "dog")]


@pytest.mark.parametrize("twelve", ["12", "12.0", "1.200e+01"])
def test_numbers_are_class_numbers(table, contents, twelve):
    assert contents(table(f"a.png,{twelve}\nim/é b.png,2")["all"]) == [(0, 12), (10, 2)]


@pytest.mark.parametrize("heading", ["", "id", "image_id"])
def test_row_numbers_are_not_labels(table, contents, heading):
    assert contents(table(f"{heading},path\n0,a.png\n1,im/é b.png")["all"]) == [0, 10]


def test_composed_and_decomposed_accents_are_one_class(table):
    assert table("a.png,café\na.png,cafe\u0301")["all"].class_names == ["café"]


def test_a_class_number_is_no_row_number(table, contents):
    assert contents(table("file,class_id,fold\na.png,7,0\nim/é b.png,3,1")["all"]) == [(0, 7), (10, 3)]


@pytest.mark.parametrize("header", ["", "path,x\n"])
def test_splits_are_no_labels(table, contents, header):
    splits = table(header + "a.png,train\nim/é b.png,test")
    assert {split: contents(images) for split, images in splits.items()} == {"train": [0], "test": [10]}


def test_a_class_may_be_called_train(table, contents):
    assert contents(table("path,class\na.png,train")["all"]) == [(0, "train")]


@pytest.mark.parametrize("header", ["path,label,split", "file,label,set", "file,class,fold", ""])
def test_a_split_column(table, header):
    splits = table(f"{header}\na.png,cat,train\na.png,dog,train\na.png,dog,Validation")
    assert {split: images.labels.tolist() for split, images in splits.items()} == {
        "train": [0, 1],
        "val": [1],
    }


def test_a_table_for_each_split(tree, contents):
    folder = tree("a.png", "b.png")
    (folder / "train.csv").write_text("a.png,cat")
    (folder / "test.csv").write_text("b.png")
    assert {k: contents(v) for k, v in open_splits(folder).items()} == {"train": [(0, "cat")], "test": [10]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column holds image file names"),
        ("a.png,cat\ngone.png,dog", "line 2: there is no file .*gone.png"),
        *((f"a.png,1\na.png,{gap}", "a.png has no label") for gap in ("", "NaN", "n/a", "#DIV/0!")),
        ("a.png,0.5", "0.5 is not a class"),
        ("a.png,cat\na.png,CAT", "'cat' and 'CAT' look like one class"),
        *((f"path,{other}\na.png,1", "no column is headed 'label'") for other in ("fold", "age", "camera")),
        ("path,breed_id,fold\na.png,1,2", "no column is headed 'label'"),
        ("a.png,1,2", "no column is headed 'label'"),
        ("0,a.png\n1,a.png\n2,a.png", "no column is headed 'label'"),
        ("path,category,class\na.png,pet,cat\na.png,pet,dog", "several columns could hold the labels"),
        ("left,right,label\na.png,a.png,1", "several columns name images"),
        ("path,label,is_valid\na.png,1,True\na.png,1,False", "'False' may hold the splits"),
        ("path,label,set\na.png,1,0\na.png,1,1", "'0' may hold the splits"),
        ("path,label,x\na.png,1,train\na.png,1,dev", "'dev' may hold the splits"),
        ("path,label,x\na.png,1,train2017\na.png,1,val2017", "'train2017' may hold the splits"),
        ("path,label,x,y\na.png,1,train,test", "several columns could hold the splits"),
        ("path,label\na.png,cat,tabby", "line 2: more cells than columns"),
        ("path,split\na.png,dev", "line 2: .* not 'dev'"),
        pytest.param('a.png,"' + "cat\n" * 50_000, "quote left open", id="open quote"),
    ],
)
def test_refusals(table, text, message):
    with pytest.raises(SecateurError, match=message):
        table(text)


def test_another_encoding_is_refused(table):
    with pytest.raises(SecateurError, match=r"list\.csv: not UTF-8"):
        table("im/é b.png,dog", "cp1252")
