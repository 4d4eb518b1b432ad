import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from secateur.cli import main

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
NETS = Path(__file__).with_name("nets.py")


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line of a refusal."""
        assert self.status != 0
        assert not self.out
        (line,) = [line for line in self.err.splitlines() if not line.startswith("warning: ")]
        assert line.startswith("error: ")
        return line


@pytest.fixture
def secateur(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("secateur.cli.display.SECONDS_BEFORE_A_LINE", float("inf"))

    def run(*arguments):
        capsys.readouterr()
        return Ran(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def nets():
    return NETS


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Noisy 8×8 images in class folders, under train, val and test."""
    root, chance = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in {"train": 32, "val": 8, "test": 10}.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.clip(chance.normal(colour, 40, (8, 8, 3)), 0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{index:02}.png")
    return root


@pytest.fixture(scope="session")
def trained(tmp_path_factory, colours):
    """A folder from `secateur train`, with a model that tells the colours apart."""
    out = tmp_path_factory.mktemp("trained") / "model"
    flags = ["--width", "0.25", "--size", "8", "--epochs", "8", "--training", "batch_size=16"]
    assert main(["train", "cifar:resnet20", *flags, "--data", str(colours), "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="session")
def own(tmp_path_factory, colours):
    """The arguments that name a trained model from a factory."""
    out = tmp_path_factory.mktemp("own") / "model"
    flags = ["--epochs", "10", "--training", "batch_size=16"]
    assert main(["train", f"{NETS}:Net", *flags, "--data", str(colours), "--out", str(out)]) == 0
    return [out, "--factory", f"{NETS}:Net"]


@pytest.fixture
def quickly(brief_timing):
    """Flags for a prune that spends little on timing, and whose widths do not depend on it."""
    return ["--keep-macs", "60%", "--runtime", "torch", "--round-to", "1"]
