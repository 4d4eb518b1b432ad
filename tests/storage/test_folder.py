import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from secateur.errors import SecateurError
from secateur.graph import named_tensors
from secateur.models import Origin
from secateur.storage import Lineage, lineage_of, load, save, set_lineage
from secateur.storage.folder import MAX_PLAN_BYTES
from secateur.transforms import Plan, RemoveBlocks, SliceChannels

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
FIRST, SECOND = (
    SliceChannels({"stem.weight": {0: kept}, "scale": {0: kept}, "grouped.weight": {1: by_group}})
    for kept, by_group in [([0, 1, 3, 4, 5, 6], [[0, 1, 3], [0, 1, 2]]), ([0, 2, 4, 5], [[0, 2], [1, 2]])]
)
PLANS = [Plan([FIRST]), Plan([SECOND, RemoveBlocks(["block"])])]


class Net(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1, bias=False)
        self.register_buffer("scale", torch.rand(8, 1, 1), persistent=False)
        self.register_buffer("cache", None, persistent=False)
        self.grouped = nn.Conv2d(8, 4, 1, groups=2)
        self.block = nn.Conv2d(4, 4, 1)
        self.norm = nn.BatchNorm2d(4)
        self.mix, self.head = nn.Linear(4, classes), nn.Linear(4, classes)
        self.head.weight = self.mix.weight

    def forward(self, x):
        self.cache = torch.ones(len(x))
        x = self.norm(self.block(self.grouped(self.stem(x) * self.scale)))
        return self.head(self.mix(x.mean((2, 3))))


@pytest.fixture
def pruned():
    model = Net()
    for plan in PLANS:
        model = plan.apply(model)
    model(torch.randn(2, 3, 4, 4))
    set_lineage(model, Lineage(None, PLANS))
    return model.eval()


@pytest.fixture
def folder(pruned, tmp_path):
    save(pruned, tmp_path / "out", extras={"report.html": "é"})
    return tmp_path / "out"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_round_trip(pruned, tmp_path, dtype):
    save(pruned.to(dtype, memory_format=torch.channels_last), tmp_path / "out")
    fresh = Net()
    untouched = copy.deepcopy(named_tensors(fresh))

    loaded = load(tmp_path / "out", nn.DataParallel(fresh).cpu())

    x = torch.randn(2, 3, 4, 4, dtype=dtype)
    torch.testing.assert_close(loaded(x), pruned.to(memory_format=torch.contiguous_format)(x))
    torch.testing.assert_close(named_tensors(loaded), named_tensors(pruned), rtol=0, atol=0)
    assert loaded.head.weight is loaded.mix.weight
    assert not loaded.training
    assert lineage_of(loaded).to_json() == Lineage(None, PLANS).to_json()
    torch.testing.assert_close(named_tensors(fresh), untouched, rtol=0, atol=0)
    assert fresh.training
    assert lineage_of(fresh) == Lineage()


def test_extras_are_written(folder):
    assert (folder / "report.html").read_bytes() == "é".encode()


def test_format_1_still_opens():
    random_state = torch.get_rng_state()
    model = load(FORMAT_1)
    assert torch.equal(torch.get_rng_state(), random_state)
    scores = model(torch.linspace(-9, 9, 3072).view(1, 3, 32, 32))
    assert scores[0].tolist() == pytest.approx([-2.7319395542144775, -0.0640566423535347], abs=1e-4)
    assert model.layer3[0].conv1.out_channels == 3
    assert lineage_of(model).origin.class_names == ["cat", "dog"]


def test_the_lineage_pickles_without_secateur():
    model, lineage = nn.Linear(1, 1), lineage_of(load(FORMAT_1))
    set_lineage(model, lineage)
    assert b"secateur." not in pickle.dumps(model)
    assert lineage_of(copy.deepcopy(model)).to_json() == lineage.to_json()


def test_code_that_the_folder_names_is_not_run(pruned, tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_lineage(pruned, Lineage(Origin(f"{tmp_path}/net.py:make"), PLANS))
    save(pruned, tmp_path / "out")
    with pytest.raises(SecateurError, match="never run"):
        load(tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_the_wrong_model_is_refused(folder, pruned):
    for model, message in [
        (None, "pass a fresh instance"),
        (Net, "must be an instance"),
        (pruned, "already pruned"),
        (nn.Linear(1, 1), "Linear does not have"),
        (Net(classes=5), r"head.bias is float \[4\] in the file and float \[5\]"),
    ]:
        with pytest.raises(SecateurError, match=message):
            load(folder, model)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], 3, "upgrade"),
        (["format"], True, "not a Secateur plan"),
        (["surprise"], 1, "exactly the fields"),
        (["origin"], {"spec": 3}, "spec must be text"),
        (["cuts"], {}, "cuts cannot be"),
        (["cuts"], [{}] * 1001, "at most 1000"),
        *[
            (["cuts", 0, "kept", 0], indices, "distinct indices")
            for indices in ([], [-1], [0, 0], [0.0], [True], [2**70], [[0], [0, 1]], [[0], 1], [[]], "0")
        ],
        (["cuts", 0, "kept", 0], [0, 8], "does not fit stem.weight"),
        (["cuts", 0, "tensors", "scale"], {"7": 0}, "does not fit scale"),
        (["cuts", 0, "tensors", "scale"], {"x": 0}, "must map dimensions"),
        (["cuts", 0, "tensors", "scale"], {"0": 9}, "must map dimensions"),
        (["cuts", 0, "blocks"], [1], "list of names"),
    ],
)
def test_a_bad_plan_is_refused(folder, keys, value, message):
    plan = record = json.loads((folder / "plan.json").read_text())
    for key in keys[:-1]:
        record = record[key]
    record[keys[-1]] = value
    (folder / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(SecateurError, match=message):
        load(folder, Net())


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("plan.json", 20, "not readable as JSON"),
        ("plan.json", MAX_PLAN_BYTES + 1, "at most 32 MiB"),
        ("weights.safetensors", 100, "damaged"),
    ],
)
def test_a_damaged_file_is_named(folder, name, size, message):
    with (folder / name).open("r+b") as file:
        file.truncate(size)
    with pytest.raises(SecateurError, match=f"{name}: .*{message}"):
        load(folder, Net())


def test_nan_is_not_saved(pruned, tmp_path):
    pruned.stem.weight.data[0] = torch.nan
    with pytest.raises(SecateurError, match="weight holds NaN"):
        save(pruned, tmp_path / "out")
    assert not list(tmp_path.iterdir())
