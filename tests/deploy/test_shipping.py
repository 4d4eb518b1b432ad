"""The file that is timed and scored is the file that ships. The user's own timer scripts the speeds."""

import json
import sys
import threading
from pathlib import Path

import onnx
import pytest
import torch
from methods.nets import chain, labelled, trained

import secateur
from secateur import Runtime, SecateurError
from secateur.allocate.latency import KINDS, LatencyModel
from secateur.backends import OnnxModel
from secateur.backends.timer import benchmark_files
from secateur.calibration import EngineConfig


class Device:
    """Its time follows the weights, and is `factor` times that for a quantised file."""

    def __init__(self, factor=0.5):
        self.factor, self.files = factor, []

    def __call__(self, path):
        self.files.append(Path(path).read_bytes())
        weights = [x for x in onnx.load(path).graph.initializer if len(x.dims) > 1]
        is_float32 = all(x.data_type == onnx.TensorProto.FLOAT for x in weights)
        return sum(torch.Size(x.dims).numel() for x in weights) * (1 if is_float32 else self.factor)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return trained(chain(16, 16))


@pytest.fixture(autouse=True)
def _priced(monkeypatch):
    prices = LatencyModel({kind: float(kind == "weights") for kind in KINDS}, multiple=4)
    monkeypatch.setattr("secateur.search.speed.latency_model", lambda *_: prices)


def pruned(model, device, precision="int8", **options):
    runtime = Runtime(precision=precision, measure=device)
    return secateur.prune(model, labelled(96), runtime=runtime, **{"test": labelled(60, seed=1)} | options)


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_one_file_is_timed_scored_exported_and_saved(model, tmp_path, precision):
    device, (images, labels), seen = Device(), labelled(60, seed=1), []
    result = pruned(model, device, precision, speedup=3, evaluate=lambda x: seen.append(x(images)) or 1)
    result.export(tmp_path / "a.onnx")
    result.save(tmp_path / "out")
    file, scores = (tmp_path / "a.onnx").read_bytes(), OnnxModel(tmp_path / "a.onnx")(images)
    assert file in device.files
    assert file == (tmp_path / "out/model.onnx").read_bytes()
    assert result.report["export"] == {
        "precision": precision,
        "fault": None,
        "bytes": len(file),
        "any_size": True,
    }
    assert result.report["latency"]["after"]["speedup"] >= 3
    assert result.report["quality"]["accuracy"]["after"] == pytest.approx(
        100 * (scores.argmax(1) == labels).double().mean()
    )
    torch.testing.assert_close(seen[-1], scores)
    assert torch.allclose(result.model(images), scores, atol=1e-5) == (precision == "float32")
    steps = ["input", "result"] if precision == "float32" else ["precision", "input", "cut", "result"]
    assert [step["name"] for step in result.report["ladder"]] == steps
    assert "What pruning bought" in (tmp_path / "out/report.html").read_text()


def test_nothing_is_cut_if_the_precision_is_enough(model):
    result = pruned(model, Device(), speedup=1.9)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (result.report["export"]["precision"], result.report["latency"]["after"]["speedup"]) == ("int8", 2)


@pytest.mark.parametrize("budget", [{"keep_macs": 0.6}, {"speedup": 1.5}])
def test_a_file_that_is_slower_than_float32_never_ships(model, budget):
    result = pruned(model, Device(factor=1.2), **budget)
    assert (result.report["export"]["precision"], result.report["export"]["fault"]) == (
        "float32",
        "int8 is slower",
    )
    assert "stays in float32, because int8 is slower" in " ".join(repr(result).split())


def test_a_file_that_is_broken_never_ships(model, monkeypatch):
    monkeypatch.setattr("secateur.deploy.builder.DEFAULTS", EngineConfig(precision_tolerance=1e-12))
    assert pruned(model, Device(), keep_macs=1).report["export"]["fault"] == "int8 does too much harm"


def test_max_drop_scores_the_quantised_file(model):
    images = labelled(60, seed=1)[0]

    def evaluate(scored):
        return 100.0 * torch.equal(scored(images), model(images))

    report = pruned(model, Device(), max_drop=1, evaluate=evaluate).report
    assert (report["export"]["fault"], report["score"]["after"]) == ("int8 may lose too much", 100)


def test_a_file_is_not_given_out_for_weights_that_have_changed(model, tmp_path):
    result = pruned(model, Device(), keep_macs=0.6)
    with pytest.raises(SecateurError, match="is an ONNX file"):
        result.export(tmp_path / "a.pt2")
    next(result.model.parameters()).data += 1
    with pytest.raises(SecateurError, match="weights have changed"):
        result.export(tmp_path / "a.onnx")
    result.save(tmp_path / "out")
    assert not (tmp_path / "out/model.onnx").exists()


def test_float16_in_torch_ships_as_a_program(model, tmp_path, monkeypatch, brief_timing):
    monkeypatch.setattr("secateur.deploy.builder._SLOWER", 0)
    result = secateur.prune(model, labelled(96), keep_macs=0.6, runtime=Runtime("torch", precision="float16"))
    result.export(tmp_path / "a.pt2")
    program, images = torch.export.load(tmp_path / "a.pt2").module(), labelled()[0]
    assert {x.dtype for x in program.parameters()} == {torch.float16}
    torch.testing.assert_close(program(images), result.model(images), atol=0.05, rtol=0)


def script(folder, code):
    (file := folder / "my timer.py").write_text(f"import os, sys, time\n{code}")
    return [sys.executable, file]


def test_a_command_gets_the_file_as_an_argument_and_no_shell(model, tmp_path):
    _, file = script(
        tmp_path,
        "assert sys.argv[1:-1] == ['$HOME;x']\nprint('warm')\nprint(os.path.getsize(sys.argv[-1]), 'ms')",
    )
    report = pruned(model, f"{sys.executable} '{file}' $HOME;x", "float32", keep_macs=0.6).report
    assert report["latency"]["after"]["median_ms"] == pytest.approx(report["export"]["bytes"])
    assert str(tmp_path) not in json.dumps(report)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit('no device')", "exit status 1: no device"),
        ("print('fast')", "milliseconds, not 'fast'"),
        ("print('nan')", "milliseconds, not 'nan'"),
        ("time.sleep(600)", "no answer in 2 s"),
    ],
)
def test_a_command_that_fails_or_hangs_is_an_error(tmp_path, code, message):
    with pytest.raises(SecateurError, match=message):
        benchmark_files(script(tmp_path, code), [b""], 0, timeout=2 if "sleep" in code else 60)


def test_a_function_that_fails_or_hangs_is_an_error():
    released = threading.Event()
    for timer, message in [
        (lambda _: 1 / 0, "failed: division by zero"),
        (lambda _: None, "not None"),
        (lambda _: released.wait(), "no answer"),
        ("no-such-timer", "No such file"),
    ]:
        with pytest.raises(SecateurError, match=message):
            benchmark_files(timer, [b""], 0, timeout=1)
    released.set()


def test_openvino_is_imported_without_its_telemetry(model, brief_timing):
    report = secateur.prune(model, labelled(96), keep_macs=0.6, runtime=Runtime("openvino")).report
    assert report["latency"]["runtime"]["name"] == "openvino"
    assert sys.modules["openvino_telemetry"] is None


def test_a_graph_that_cannot_be_quantised_still_ships(model, monkeypatch):
    monkeypatch.setattr("secateur.quantise.int8.written", lambda *_: b"no graph")
    export = pruned(model, Device(), keep_macs=0.6).report["export"]
    assert export["precision"] == "float32"
    assert export["fault"].startswith("int8 cannot be built")
