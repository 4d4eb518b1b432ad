"""The manual's examples run as they are written, and its links lead somewhere."""

import ast
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import secateur
from secateur import models
from secateur.allocate.latency import KINDS, LatencyModel
from secateur.backends import Latency
from secateur.cli import main
from secateur.graph.rules import RULES

ROOT = Path(__file__).parents[2]


@pytest.fixture
def follow(tmp_path, monkeypatch, brief_timing):
    """Run a page's Python blocks and `secateur` commands in an empty folder, and give its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(page):
        variables = {}
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
            elif language == "python":
                exec(compile(code, page, "exec"), variables)
            elif language == "sh":
                for arguments in re.findall(r"^secateur (.*)", code, re.M):
                    assert main(shlex.split(arguments)) == 0, arguments
        return variables

    return run


def test_the_readme(follow, monkeypatch):
    """A tiny random timm network stands in for the download, and a count of its work for the clock."""

    def timed(_, executables, seconds):
        times = [work(x.flat) / (3 if x.precision == "int8" else 1) for x in executables]
        return [Latency(t, (t, t), times[0] / t, (times[0] / t,) * 2, 9) for t in times]

    def work(flat):
        with FlopCounterMode(display=False) as counter:
            flat(*flat.inputs(1))
        return counter.get_total_flops()

    prices = LatencyModel({kind: float(kind in KINDS[:3]) for kind in KINDS}, multiple=4)
    monkeypatch.setattr("secateur.search.speed.latency_model", lambda *_: prices)
    monkeypatch.setattr(secateur.Runtime, "benchmark", timed)
    build = models.build
    monkeypatch.setattr(models, "build", lambda _, **__: build("timm:test_resnet", pretrained=False))
    Path("images/holiday").mkdir(parents=True)
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(20, 9, 12, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(f"images/holiday/{index}.jpg")

    result = follow("README.md")["result"]

    assert result.report["latency"]["after"]["speedup"] >= 4
    example = torch.randn(1, 3, *result.input_size)
    torch.testing.assert_close(secateur.load("fast")(example), result.model(example))
    assert Path("fast/model.onnx").read_bytes() == Path("fast.onnx").read_bytes()
    assert Path("fast-too/model.onnx").is_file()


def test_the_guide(follow, capsys):
    variables = follow("docs/guide.md")
    assert type(variables["again"]) is variables["Net"]
    for name in ("result", "trained", "smallest"):
        assert variables[name].report["quality"]["accuracy"]["after"] > 85
    assert float(re.findall(r"Accuracy +([\d.]+)%", capsys.readouterr().out)[-1]) > 90


def test_the_page_for_detectors(follow, capsys):
    metric = follow("docs/detectors.md")["result"].report["quality"]["metric"]
    assert metric["after"] > metric["before"] - 5 > 30
    assert float(re.findall(r"mAP50-95 +([\d.]+) ±", capsys.readouterr().out)[-1]) > metric["before"] - 8
    assert Path("drawn/300.png").is_file()


def test_the_extensions(follow, monkeypatch):
    monkeypatch.setattr("secateur.graph.rules.RULES", dict(RULES))
    variables = follow("docs/extending.md")
    for name in ("by_taylor", "tapered"):
        assert variables[name].report["macs"]["after"] <= 0.5 * variables[name].report["macs"]["before"]
    assert variables["by_taylor"].report["method"]["settings"]["importance"] == {"type": "Taylor"}
    tapered = variables["tapered"]
    assert tapered.report["method"] == {"name": "tapered", "settings": {"end": "deep"}, "notes": {}}
    assert tapered.model[2].out_channels < tapered.model[0].out_channels
    assert [group["name"] for group in variables["report"]["groups"]] == ["0", "2"]
    monkeypatch.undo()
    assert len(secateur.inspect(variables["model"], variables["images"]).report["groups"]) == 1


def test_packages_import_only_from_those_above_them():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    order, source = re.findall(r"^\| `(\w+)` \|", table, re.M), ROOT / "src/secateur"
    assert set(order) == {path.parent.name for path in source.glob("*/__init__.py")}
    for file in [*source.glob("*/**/*.py"), *source.glob("[!_]*.py")]:
        own, imported = file.relative_to(source).parts[0], set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{x.name}".strip(".").split(".") for x in node.names)
                imported |= {parts[1] for parts in names if parts[0] == "secateur" and len(parts) > 1}
        below = order[order.index(own) + 1 :] if own in order else order
        assert not imported.intersection(below), file


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
