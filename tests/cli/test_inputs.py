"""Files as people keep them, through the commands."""

import argparse
import io
import json
import os
import pickle
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from secateur.storage import read_lineage

NAMES = ["blue", "green", "red"]
UNSCALED = ["--size", 8, "--mean", 0, "--std", 1]


def as_csv(files):
    Path("set.csv").write_text(
        "path;label\n\n" + "".join(f"{x};{x.parent.name}\n" for x in files), encoding="utf-8-sig"
    )
    return "set.csv"


def as_parquet(files):
    Path("shards").mkdir()
    features = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    for shard in range(2):
        rows = [
            {"image": {"bytes": x.read_bytes(), "path": x.name}, "label": NAMES.index(x.parent.name)}
            for x in files[shard::2]
        ]
        table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(features)})
        pq.write_table(table, f"shards/test-0000{shard}.parquet")
    return "shards"


def as_npz(files):
    np.savez(
        "set.npz", images=np.stack([Image.open(x) for x in files]), labels=[x.parent.name for x in files]
    )
    return "set.npz"


def as_littered_folder(files):
    for index, file in enumerate(files):
        (folder := Path("my set", file.parent.name)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"写真 {index}.PNG")
    for litter in (".DS_Store", "red/._a.png", "__MACOSX/red/a.png", ".ipynb_checkpoints/a.png"):
        Path("my set", litter).parent.mkdir(parents=True, exist_ok=True)
        Path("my set", litter).write_text("litter")
    return "my set"


@pytest.mark.parametrize("store", [as_csv, as_parquet, as_npz, as_littered_folder])
def test_each_format_scores_as_the_clean_folder_does(secateur, own, colours, store):
    shutil.copytree(colours / "test", "clean")
    for index in range(3):  # wrong labels, so that the score is one that a mix-up would change
        Path(f"clean/red/0{index}.png").rename(f"clean/blue/red{index}.png")
    files = sorted(Path("clean").glob("*/*"))
    clean, other = (secateur("eval", *own, "--data", x, "--json").json for x in ("clean", store(files)))
    assert (other["accuracy"], other["samples"]) == (clean["accuracy"], clean["samples"]) == (90, 30)


def test_train_gives_a_grey_factory_one_channel(secateur, nets, colours):
    flags = ["--size", 8, "--mean", 0, "--std", 1, "--epochs", 1, "--out", "a", "--json"]
    assert secateur("train", f"{nets}:grey", "--data", colours, *flags).json["preprocessing"]["mean"] == [0]


def test_mnist_files_train_a_grey_model(secateur):
    (raw := Path("root/MNIST/raw")).mkdir(parents=True)
    for split, count in (("train", 20), ("t10k", 10)):
        pixels = np.random.default_rng(count).integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = np.arange(count, dtype=np.uint8) % 10
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    flags = ["--width", 0.25, "--channels", 1, "--epochs", 1, "--out", "a", "--json"]
    report = secateur("train", "cifar:resnet20", "--data", "root", *flags).json
    assert (report["images"], report["scores"]["test"]["images"], report["classes"]) == (20, 10, 10)
    assert len(report["preprocessing"]["mean"]) == 1


def test_cifar_files(secateur, nets):
    (folder := Path("root/cifar-10-batches-py")).mkdir(parents=True)
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}, 2))
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        batch = {"data": np.zeros((10, 3072), np.uint8), "labels": list(range(10))}
        (folder / name).write_bytes(pickle.dumps(batch, 4))
    score = secateur("eval", f"{nets}:Net", *UNSCALED, "--data", "root", "--split", "train", "--json").json
    assert (score["samples"], score["accuracy"]) == (50, 10)


def test_odd_images_are_classified_as_their_plain_forms(secateur, own, colours):
    colour = Image.open(colours / "val/red/00.png")
    grey, palette, large, turned = (
        colour.convert("L"),
        colour.quantize(),
        colour.resize((20, 14)),
        Image.Exif(),
    )
    turned[0x0112] = 6
    pairs = {
        "grey.png": (grey, grey, {}),
        "palette.png": (palette, palette, {}),
        "alpha.png": (colour.convert("RGBA"), colour, {}),
        "cmyk.tiff": (colour.convert("CMYK"), colour, {}),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "turned.png": (large.rotate(90, expand=True), large, {"exif": turned}),
    }
    for folder in ("odd", "plain"):
        Path(folder).mkdir()
    for name, (odd, plain, options) in pairs.items():
        odd.save(f"odd/{name}", **options)
        plain.convert("RGB").save(f"plain/{name}")
    odd, plain = (secateur("predict", *own, x, "--top", 3, "--json").json for x in ("odd", "plain"))
    assert len(odd) == len(pairs)
    assert [x["predictions"] for x in odd] == [x["predictions"] for x in plain]


def test_an_unreadable_image_is_named_before_the_work(secateur, own, colours, quickly, monkeypatch):
    monkeypatch.setattr("secateur.prune", lambda *_, **__: pytest.fail("the work started"))
    shutil.copytree(colours, "data")
    Path("data/train/red/07.png").write_text("not an image")
    assert "red/07.png" in secateur("prune", *own, "--data", "data", *quickly, "--out", "a").error


def test_an_oversized_image_or_plan_is_refused_unread(secateur, trained):
    Path("huge.pgm").write_text("P5 9000 9000 255 ")
    assert re.search(r"huge.pgm: .*67,108,864 pixels", secateur("predict", trained, "huge.pgm").error)
    shutil.copytree(trained, "model")
    os.truncate("model/plan.json", 33 * 2**20)
    assert "plan.json: a plan may be at most 32 MiB" in secateur("inspect", "model").error


def test_nan_pixels_are_refused(secateur, own, quickly):
    np.savez("set.npz", images=np.full((4, 8, 8, 3), np.nan))
    error = secateur("prune", *own, "--data", "set.npz", *quickly, "--out", "a").error
    assert re.search(r"set.npz.*NaN", error)


def test_a_flat_folder_needs_no_labels(secateur, own, colours, quickly):
    Path("flat").mkdir()
    for index, file in enumerate(colours.glob("train/*/*")):
        shutil.copy(file, f"flat/{index}.png")
    quality = secateur("prune", *own, "--data", "flat", *quickly, "--out", "a", "--json").json["quality"]
    assert "accuracy" not in quality
    assert quality["agreement"]["after"] > 95


def test_a_missing_class_shifts_no_label(secateur, own, colours):
    shutil.copytree(colours / "val", "val", ignore=shutil.ignore_patterns("blue"))
    assert secateur("eval", *own, "--data", "val", "--json").json["accuracy"] == 100


def test_synset_folders_find_their_imagenet_outputs(secateur, colours):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def goldfish():\n"
        "    head = nn.Linear(3, 1000)\n"
        "    head.bias.data[1] = 100\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)\n"
    )
    shutil.copytree(colours / "val/red", "subset/n01443537")
    shutil.copytree(colours / "train/red", "subset/n03888257")
    assert secateur("eval", "net.py:goldfish", *UNSCALED, "--data", "subset", "--json").json["accuracy"] == 20


def test_calibration_draws_from_every_class(secateur, own, colours, quickly):
    flags = ["--set", "samples=30", "--out", "a", "--json"]  # the first 32 files are all blue
    report = secateur("prune", *own, "--data", colours, *quickly, *flags).json
    assert report["quality"]["accuracy"]["after"] == 100


def test_near_chance_names_the_likely_cause(secateur, own, colours, quickly):
    prune = ["prune", *own, *quickly, "--out", "a"]
    assert "preprocessing is probably wrong" in secateur(*prune, "--data", colours, "--mean", "100,0,0").error
    for name, wrong in zip(NAMES, np.roll(NAMES, 1), strict=True):
        shutil.copytree(colours / "val" / name, f"mixed/{wrong}")
    assert "labels are in another order" in secateur(*prune, "--data", "mixed").error
    assert "agreement" in secateur(*prune, "--data", "mixed", "--no-labels", "--json").json["quality"]


def test_labels_that_are_not_needed_may_be_unknown(secateur, own, colours, quickly):
    shutil.copytree(colours / "train/red", "odd/cats")
    shutil.copytree(colours / "train/blue", "odd/dogs")
    prune = ["prune", *own, "--data", "odd", "--val", colours / "val", *quickly, "--out", "a"]
    assert "no class 'cats'" in secateur(*prune, "--method", "l1").error
    ran = secateur(*prune, "--json")
    assert ran.json["quality"]["source"] == "val"
    assert "going on without the labels" in ran.err


def test_names_taken_in_order_are_saved(secateur, own, colours, quickly):
    for name, other in zip(NAMES, ["azul", "gris", "rojo"], strict=True):
        shutil.copytree(colours / "val" / name, f"spanish/{other}")
    assert "taken in order" in secateur("prune", *own, "--data", "spanish", *quickly, "--out", "a").err
    assert read_lineage("a").origin.class_names == ["azul", "gris", "rojo"]


def test_names_in_another_order_are_refused(secateur, own, colours):
    for name, other in zip(NAMES, ["azul", "verde", "rojo"], strict=True):
        shutil.copytree(colours / "train" / name, f"spanish/{other}")
    assert "takes 'rojo' for its class 2, not 1" in secateur("eval", *own, "--data", "spanish").error


def test_names_of_another_task_are_refused(secateur, own, colours):
    for other in ("ants", "bees", "cats"):
        shutil.copytree(colours / "val/red", f"other/{other}")
    assert "does not recognise them" in secateur("eval", *own, "--data", "other").error


def test_a_normalisation_is_never_assumed(secateur, nets, own, colours):
    model = [f"{nets}:Net", "--weights", own[0] / "weights.safetensors", "--size", 8]
    assert "--mean and --std" in secateur("eval", *model, "--data", colours).error
    assert "--mean and --std" in secateur("train", *model, "--data", colours, "--out", "a").error
    assert secateur("inspect", *model).status == 0


def test_a_plan_does_not_locate_its_factory(secateur, nets, own, colours):
    assert str(nets.parent) not in (own[0] / "plan.json").read_text()
    assert json.loads((own[0] / "report.json").read_text())["spec"] == "nets.py:Net"
    assert "--factory nets.py:Net" in secateur("eval", own[0], "--data", colours).error


def prefixed(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


def saved_on_cuda(weights):
    file = io.BytesIO()
    torch.save(weights, file, _use_new_zipfile_serialization=False)
    assert b"X\x03\0\0\0cpu" in file.getvalue()
    Path("w.pt").write_bytes(file.getvalue().replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))


@pytest.mark.parametrize(
    "save",
    [
        saved_on_cuda,
        lambda w: torch.save({"model": prefixed(w, "module."), "args": argparse.Namespace(lr=1)}, "w.pt"),
        lambda w: torch.save({"state_dict": prefixed(w, "model._orig_mod."), "epoch": 3}, "w.pt"),
        lambda w: torch.save({k: v.half() if v.is_floating_point() else v for k, v in w.items()}, "w.pt"),
    ],
)
def test_checkpoints_predict_as_the_clean_weights_do(secateur, trained, colours, save):
    save(load_file(clean := trained / "weights.safetensors"))
    predict = ["predict", "cifar:resnet20", "--size", 8, colours / "val/red/00.png", "--top", 9, "--json"]
    wanted, got = (secateur(*predict, "--weights", x).json[0]["predictions"] for x in (clean, "w.pt"))
    assert len(got) == 3
    assert got == [pytest.approx(x, abs=0.01) for x in wanted]


def test_bad_weights_are_refused(secateur, trained):
    weights = load_file(trained / "weights.safetensors")
    save_file({k: v for k, v in weights.items() if k != "bn1.bias"}, "missing.safetensors")
    save_file(weights | {"bn1.bias": weights["bn1.bias"] * torch.nan}, "nan.safetensors")
    torch.save({"state_dict": weights, "rate": Fraction(1, 3)}, "code.pt")
    for file, cause in {
        "missing.safetensors": "bn1.bias",
        "nan.safetensors": "NaN",
        "code.pt": "torch.save",
    }.items():
        error = secateur("inspect", "cifar:resnet20", "--weights", file).error
        assert file in error
        assert cause in error
