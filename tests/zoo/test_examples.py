import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["segmenter", "detector"])
def test_an_example_halves_the_macs_and_keeps_its_score(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    report = runpy.run_path(EXAMPLES / f"{name}.py")["main"]().report

    assert report["macs"]["after"] <= report["macs"]["before"] / 2
    assert min(report["score"].values()) > 80
