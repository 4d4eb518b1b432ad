import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import onnx
import pytest
import torch
from torch import nn

import secateur
from secateur.backends import Executable, Flat, OnnxModel
from secateur.backends.exporting import notes_of, write_export
from secateur.data import Batch
from secateur.data.images import Preprocessing
from secateur.errors import SecateurError, first_line
from secateur.models import Origin

PREPROCESSING, NAMES = Preprocessing((8, 8)), ["chat", "猫"]
EXAMPLE = Batch((torch.linspace(-1, 1, 192).view(1, 3, 8, 8),))
SUFFIXES = [".onnx", ".pt2"]


def export(model, example, path, force=False, **notes):
    return write_export(Executable(Flat(model, example)), notes_of(Origin("net", **notes)), path, force)


ELSEWHERE = """
import json, sys
sys.modules["secateur"] = None
import onnxruntime, torch

x = torch.linspace(-1, 1, 960).view(5, 3, 8, 8)
session, files = onnxruntime.InferenceSession("net.onnx"), {"secateur.json": ""}
program = torch.export.load("net.pt2", extra_files=files).module()
print(json.dumps([
    [session.run(["output"], {"input": x.numpy()})[0].tolist(), session.get_modelmeta().custom_metadata_map],
    [program(x).tolist(), files],
]))
"""


@dataclass
class Scores:
    logits: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Dropout())

    def forward(self, x):
        return Scores(self.body(x).mean((2, 3)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, folder = Net(), tmp_path_factory.mktemp("exports")
    for suffix in SUFFIXES:
        export(model, EXAMPLE, folder / f"net{suffix}", preprocessing=PREPROCESSING, class_names=NAMES)
    assert model.training
    return model.eval(), folder


def test_exports_run_without_secateur_or_the_source(exported):
    model, folder = exported
    assert sorted(path.name for path in folder.iterdir()) == ["net.onnx", "net.pt2"]
    assert not any(__file__.encode() in path.read_bytes() for path in folder.iterdir())
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE], cwd=folder)
    expected = model(torch.linspace(-1, 1, 960).view(5, 3, 8, 8)).logits
    for scores, files in json.loads(printed):
        torch.testing.assert_close(torch.tensor(scores), expected)
        assert json.loads(files["secateur.json"]) == {
            "preprocessing": PREPROCESSING.to_json(),
            "class_names": NAMES,
        }


def test_onnx_model(exported):
    model, folder = exported
    reopened, x = OnnxModel(folder / "net.onnx"), torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(reopened(x), model(x).logits)
    assert (reopened.preprocessing, reopened.class_names) == (PREPROCESSING, NAMES)
    with pytest.raises(SecateurError, match="cannot run on this input"):
        reopened(x[:, :1])
    with pytest.raises(SecateurError, match="not a usable ONNX file"):
        OnnxModel(folder / "net.pt2")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_force_replaces_only_an_export_and_quietly(exported, tmp_path, suffix, capfd):
    model, folder = exported
    path = tmp_path / f"net{suffix}"
    for theirs in (b"mine", onnx.ModelProto(producer_name="them").SerializeToString()):
        path.write_bytes(theirs)
        with pytest.raises(SecateurError, match="did not write"):
            export(model, EXAMPLE, path, force=True)
    path.write_bytes((folder / path.name).read_bytes())
    with pytest.raises(SecateurError, match="--force"):
        export(model, EXAMPLE, path)
    export(model, EXAMPLE, path, class_names=["first", "second"], force=True)
    assert b"second" in path.read_bytes()
    assert capfd.readouterr() == ("", "")


def test_keywords_and_several_outputs(tmp_path):
    class PausedPair(nn.Module):
        def forward(self, left, right, scale):
            return {"sum": left + right * scale, "difference": left - right}

    left, right = torch.randn(2, 5, 4)
    export(PausedPair(), Batch((left,), {"right": right, "scale": 2}), tmp_path / "pair.onnx")
    outputs = OnnxModel(tmp_path / "pair.onnx")(left, right=right)
    torch.testing.assert_close(outputs, (left + 2 * right, left - right))


class Unfaithful(nn.Module):
    def forward(self, x):
        return x * (2 if torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export() else 3)


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.view(2, 192) + 1


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("model", "message"), [(Unfaithful(), "differ"), (FixedBatch(), "cannot export")])
def test_a_wrong_export_is_not_written(tmp_path, suffix, model, message):
    with pytest.raises(SecateurError, match=message):
        export(model, EXAMPLE, tmp_path / f"net{suffix}")
    assert not list(tmp_path.iterdir())


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(SecateurError, match="must end in"):
        export(Net(), EXAMPLE, tmp_path / "net.pt")


def test_a_tiny_constant_that_guards_a_division_survives(tmp_path):
    class Unit(nn.Conv2d):
        def forward(self, x):
            return super().forward(x / (x.abs().sum(1, keepdim=True) + 1e-8))

    model, black = Unit(3, 2, 1), torch.zeros(1, 3, 8, 8)
    export(model, EXAMPLE, tmp_path / "unit.onnx")
    torch.testing.assert_close(OnnxModel(tmp_path / "unit.onnx")(black), model(black))


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_height_and_width_vary_where_the_model_allows(tmp_path, suffix):
    model = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2))
    secateur.export(model, torch.rand(2, 3, 24, 24), file := tmp_path / f"model{suffix}")
    reopened, images = (
        OnnxModel(file) if suffix == ".onnx" else torch.export.load(file).module(),
        torch.rand(2, 3, 7, 50),
    )
    torch.testing.assert_close(reopened(images), model(images))


def test_a_size_that_only_holds_for_some_inputs_is_not_baked_in(tmp_path):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (0, int(x.shape[3]) % 2)))

    secateur.export(model := Padded(3, 4, 2, 2), torch.rand(2, 3, 8, 8), tmp_path / "model.onnx")
    with suppress(secateur.SecateurError):  # it may refuse another size, but must not be wrong
        assert OnnxModel(tmp_path / "model.onnx")(odd := torch.rand(1, 3, 8, 9)).shape == model(odd).shape


def test_the_opset_is_the_one_asked_for(tmp_path):
    secateur.export(nn.Conv2d(3, 4, 1), example := torch.rand(2, 3, 8, 8), tmp_path / "model.onnx", opset=13)
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == 13
    with pytest.raises(secateur.SecateurError, match="opset"):
        secateur.export(nn.Conv2d(3, 4, 1), example, tmp_path / "other.onnx", opset=99)


def test_an_error_does_not_stop_at_a_colon():
    assert first_line(ValueError("It failed:\n\n  for this reason\nand more")) == "It failed: for this reason"
