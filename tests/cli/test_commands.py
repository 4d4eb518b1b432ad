import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import secateur as library
from secateur.cli.display import display_on
from secateur.cli.settings import configured
from secateur.methods import METHODS
from secateur.storage import read_lineage

COMMANDS = ["demo", "prune", "inspect", "train", "eval", "predict", "sensitivity", "compare", "export"]


def test_help_does_not_import_torch():
    code = (
        "import sys; from secateur.cli import main; main(['prune', '-h']); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_each_example_in_the_help_parses(secateur, command, monkeypatch):
    monkeypatch.setattr("secateur.cli.session.run", lambda *_: 42)
    assert command in secateur().out
    example = re.search(r"Example:\n +secateur (.*)", secateur(command, "--help").out)[1].split()
    assert example[0] == command
    assert secateur(*example).status == 42


def test_the_help_names_every_method(secateur):
    assert set(METHODS) <= set(re.findall(r"\w+", secateur("prune", "--help").out))


def test_the_reference_names_every_flag(secateur):
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    flags = {
        flag for name in COMMANDS for flag in re.findall(r"^  (--[\w-]+)", secateur(name, "-h").out, re.M)
    }
    assert flags - set(re.findall(r"--[\w-]+", reference)) == set()


def test_demo(secateur):
    Path("secateur-demo").mkdir()
    report = secateur("demo", "--json").json
    accuracy = report["quality"]["accuracy"]
    assert report["quality"]["source"] == "test"
    assert accuracy["after"] > accuracy["before"] - 2 > 90
    assert report["macs"]["after"] <= 0.3 * report["macs"]["before"]
    assert not any(Path("secateur-demo").iterdir())
    assert Path("secateur-demo-2/report.html").is_file()
    assert library.load("secateur-demo-2")(torch.zeros(1, 1, 16, 16)).shape == (1, 10)


def test_train_sizes_the_output_and_measures_the_images(trained, colours):
    origin = read_lineage(trained).origin
    pixels = np.stack([Image.open(path) for path in colours.glob("train/*/*")]) / 255
    assert origin.class_names == ["blue", "green", "red"]
    assert origin.preprocessing.size == (8, 8)
    assert origin.preprocessing.mean == pytest.approx(pixels.mean((0, 1, 2)))
    assert origin.preprocessing.std == pytest.approx(pixels.std((0, 1, 2)))
    assert json.loads((trained / "report.json").read_text())["scores"]["test"]["accuracy"] > 90


def test_prune_twice_then_export(secateur, trained, colours, quickly):
    first = secateur("prune", trained, "--data", colours, *quickly, "--out", "a", "--json").json
    assert first == json.loads(Path("a/report.json").read_text())
    assert first["command"].startswith(f"secateur prune {trained.name} --data {colours.name} ")
    assert (first["quality"]["source"], first["quality"]["samples"]) == ("test", 30)
    second = secateur("prune", "a", "--data", colours, *quickly, "--out", "b", "--json").json
    assert second["macs"]["before"] == first["macs"]["after"]
    assert secateur("inspect", "b", "--json").json["macs"] == second["macs"]["after"]

    assert secateur("export", "b", "--out", "b.onnx").status == 0
    for model in ("b", "b.onnx"):
        score = secateur("eval", model, "--data", colours, "--json").json
        assert score["accuracy"] == second["quality"]["accuracy"]["after"]
    saved, exported = (
        secateur("predict", x, colours / "val", "--top", 2, "--json").json for x in ("b", "b.onnx")
    )
    for ours, theirs in zip(saved, exported, strict=True):
        assert theirs["predictions"][0] == pytest.approx(ours["predictions"][0], abs=1e-4)
    assert "only eval and predict" in secateur("inspect", "b.onnx").error
    assert "--force" in secateur("export", "b", "--out", "b.onnx").error


def test_a_saved_folder_holds_no_path_and_no_image_unless_asked(secateur, own, colours):
    prune = ["prune", *own, f"--data={colours}", "--keep-channels", "15%", "--method", "l1", "--epochs", 0]
    assert secateur(*prune, "--out", Path("plain").resolve(), "--json").json["changed"]
    shipped = b"".join(file.read_bytes() for file in Path("plain").iterdir())
    for secret in (colours.parent, Path(__file__).parent, "data:image/webp", ".png"):
        assert str(secret).encode() not in shipped
    assert secateur(*prune, "--thumbnails", "--out", "pictured").status == 0
    assert "data:image/webp" in Path("pictured/report.html").read_text()


def test_train_does_not_score_copies_of_its_training_images(secateur, trained, colours):
    shutil.copytree(colours / "test", "mixed")
    shutil.copytree(colours / "train/red", "mixed/red/again")
    train = ["train", trained, "--data", colours, "--test", "mixed", "--epochs", 1, "--out", "a", "--json"]
    assert secateur(*train).json["scores"]["test"]["images"] == 30


def test_the_test_split_decides_nothing(secateur, own, colours, quickly):
    for out, test in (("a", "test"), ("b", "val")):
        secateur("prune", *own, "--data", colours, "--test", colours / test, *quickly, "--out", out)
    assert Path("a/weights.safetensors").read_bytes() == Path("b/weights.safetensors").read_bytes()


def test_flags_reach_the_method_the_timing_and_the_saved_folder(secateur, own, colours, quickly):
    flags = ["--set", "samples=20", "--batch-size", 3, "--size", "10x12", "--std", 0.3, "--ignore", "body.0"]
    report = secateur("prune", *own, "--data", colours, *quickly, *flags, "--out", "a", "--json").json
    assert report["method"]["settings"]["samples"] == 20
    assert report["latency"]["runtime"]["batch_size"] == 3
    assert report["layers"][0]["after"] == report["layers"][0]["before"]
    preprocessing = read_lineage("a").origin.preprocessing
    assert (preprocessing.size, preprocessing.std) == ((10, 12), (0.3, 0.3, 0.3))


def test_a_factory_is_run_only_when_named(secateur, own, colours):
    assert "--factory" in secateur("eval", own[0], "--data", colours).error
    assert secateur("eval", *own, "--data", colours, "--json").json["accuracy"] > 90


def test_a_random_segmenter_prunes_and_its_prints_spare_the_json(secateur, nets, colours, quickly):
    model = [f"{nets}:segmenter", "--size", 8, "--mean", 0, "--std", 1]
    report = secateur("prune", *model, "--data", colours, *quickly, "--out", "a", "--json").json
    assert "accuracy" not in report["quality"]
    assert report["quality"]["output_error"]["after"] > 0
    assert "not a classifier" in secateur("eval", *model, "--data", colours).err


def test_piped_output_is_plain_and_names_stay_text(secateur, own, colours):
    name = "[bold]я\x1b[31m:smile:.png"
    Path(name).write_bytes((colours / "val/red/00.png").read_bytes())
    ran = secateur("predict", *own, name)
    assert "\x1b" not in ran.out + ran.err
    assert ran.out.splitlines()[-1].split()[:2] == [r"[bold]я\x1b[31m:smile:.png", "red"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_gives_the_time_remaining(is_terminal, monkeypatch):
    monkeypatch.setattr("secateur.cli.display.SECONDS_BEFORE_A_LINE", 0)
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with display_on(stream) as display:
        assert list(display("abc", "[red]Work", 3)) == ["a", "b", "c"]
    assert re.search(r"\[red\]Work.*\d/3.*[-\d]:[-\d]{2}:[-\d]{2}", stream.getvalue())
    assert ("\x1b" in stream.getvalue()) == is_terminal


def test_sensitivity(secateur, own, colours):
    report = secateur("sensitivity", *own, "--data", colours, "--out", "a", "--json").json
    assert report["images"] == 24
    assert [layer["name"] for layer in report["layers"]] == ["body.0", "body.3"]
    assert Path("a/report.html").read_text().count("<svg") == 2


def test_compare(secateur, own, colours):
    flags = ["--methods", "auto,l1", "--keep-macs", "75%,50%", "--set", "auto.samples=30", "--epochs", 0]
    report = secateur("compare", *own, "--data", colours, *flags, "--out", "a", "--json").json
    tried = [(row["method"], row["budget"]) for row in report["rows"]]
    assert tried == [("auto", 0.75), ("auto", 0.5), ("l1", 0.75), ("l1", 0.5)]
    assert report["rows"][0]["settings"]["samples"] == 30
    assert "<svg" in Path("a/report.html").read_text()


@pytest.mark.parametrize("method", METHODS.values())
def test_every_setting_can_be_written_as_a_flag(method):
    plain = {name: value for name, value in vars(method()).items() if name not in ("importance", "config")}
    assignments = [f"{name}={value}" for name, value in plain.items()]
    assert configured(method(), assignments, method.name).settings == method().settings


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "exactly one budget"),
        ("--keep-macs half", "keep_macs must be"),
        ("--keep-macs 0.01%", "MACs"),
        ("--keep-macs 0.5 --method magic", "no method 'magic'"),
        ("--keep-macs 0.5 --set sample=3", "no setting 'sample'"),
        ("--keep-macs 0.5 --set samples=many", "samples takes int"),
        ("--keep-macs 0.5 --training optimiser=lion", "optimiser takes"),
        ("--keep-macs 0.5 --runtime tvm", "one of onnxruntime, "),
        ("--keep-macs 0.5 --device abacus", "abacus"),
        ("--keep-macs 0.5 --ignore tail", "no submodule tail"),
        ("--keep-macs 0.5 --size big", "--size"),
        ("--keep-macs 0.5 --size 9999", "4096"),
        ("--keep-macs 0.5 --val nowhere", "nowhere: no such"),
        ("--keep-macs 0.5 --weights w.pt", "has its own weights"),
        ("--keep-macs 0.5 --seed -1", "--seed"),
        ("--keep-mac 0.5", "--keep-mac"),
        ("--max-drop 1 --no-labels", "labelled validation data"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(secateur, own, colours, flags, cause):
    assert cause in secateur("prune", *own, "--data", colours, "--out", "a", *flags.split()).error
    assert not list(Path().iterdir())


def test_mistakes_in_the_model(secateur, nets):
    Path("w.pt").touch()
    assert "--weights" in secateur("inspect", "w.pt").error
    assert "not a saved folder" in secateur("inspect", "resnet18").error
    assert "--size" in secateur("inspect", f"{nets}:Net").error
