import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from secateur.errors import SecateurError
from secateur.models import read_weights
from secateur.models.weights import fill


def load_weights(model, path):
    fill(model, read_weights(path), str(path))


def network():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))
    model(torch.randn(4, 3, 1, 1))
    return model


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def zeroed(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


def loaded(path):
    load_weights(model := network(), path)
    return model.state_dict()


@pytest.fixture
def state():
    return network().state_dict()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my weights.pt"


SAVED_AS = {
    "plain": lambda state: state,
    "nested": lambda state: {"epoch": 3, "model": state, "optimizer": {"state": {0: zeroed(state)}}},
    "under any name": lambda state: {"generator": state, "epoch": 3},
    "beside an average": lambda state: {"ema": zeroed(state), "state_dict": state},
    "parallel and compiled": lambda state: prefixed("_orig_mod.module.", state),
    "compiled in parts": lambda state: {k.replace(".", "._orig_mod."): v for k, v in state.items()},
    "lightning": lambda state: {
        "state_dict": prefixed("model.", state)
        | prefixed("ema.", zeroed(state))
        | {"loss.weight": torch.ones(2)},
        "hyper_parameters": {"lr": 0.1},
    },
    "without step counters": lambda state: {k: v for k, v in state.items() if "tracked" not in k},
    "with bookkeeping": lambda state: {
        "net": state,
        "args": Namespace(data=Path("data")),
        "best": np.float64(0.9),
        "losses": np.ones(3),
    },
}


@pytest.mark.parametrize("style", SAVED_AS)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_as_people_save_them(state, path, style, zipped):
    torch.save(SAVED_AS[style](state), path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(loaded(path), state, rtol=0, atol=0)


def test_saved_on_cuda(state, path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save(state, path)
    assert b"cuda:7" in path.read_bytes()
    torch.testing.assert_close(loaded(path), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors_in_any_precision(tmp_path, dtype):
    model = network().to(dtype)
    safetensors.torch.save_model(model, tmp_path / "a.safetensors")
    torch.testing.assert_close(loaded(tmp_path / "a.safetensors"), model.float().state_dict())


def test_tied_weights(tmp_path):
    saved, model = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    safetensors.torch.save_model(saved, tmp_path / "a.safetensors")
    load_weights(model, tmp_path / "a.safetensors")
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "3.bias"}, r"1 missing \(first: 3.bias"),
        (lambda state: state | {"4.bias": torch.ones(1)}, r"1 unexpected \(first: 4.bias"),
        (lambda state: state | {"0.bias": torch.ones(5)}, r"0.bias is \[5\], not \[4\]"),
        (lambda state: state | {"0.bias": torch.ones(4, dtype=torch.int8)}, "1 quantised"),
        (lambda state: state | {"0.bias": torch.full([4], torch.nan)}, "0.bias holds NaN"),
        (lambda state: {"student": state, "teacher": state}, r"several state dicts \(student, teacher\)"),
        (lambda state: [1, 2], "holds no state dict"),
        (lambda state: network(), r"would run code \(torch.nn.*Sequential\).*state_dict\(\)"),
    ],
)
def test_a_bad_checkpoint_leaves_the_model_untouched(state, path, spoil, message):
    torch.save(spoil(state), path)
    model = network()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(SecateurError, match=f"my weights.pt: .*{message}"):
        load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), before)


def test_an_old_checkpoint_runs_no_code_and_stays_within_its_bytes(path, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": torch.ones(2), "other": Touching()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(SecateurError, match=r"would run code \(_?io.open"):
        loaded(path)
    assert not (tmp_path / "ran").exists()
    torch.save({"weight": torch.ones(77)}, path, _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    for spoilt in (
        whole[:-1],
        whole.replace(b"K\x00KM\x85", b"K\x01KM\x85"),
    ):  # the second starts one further on
        assert spoilt != whole
        path.write_bytes(spoilt)
        with pytest.raises(SecateurError, match="damaged"):
            loaded(path)


def test_torchscript_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"version": "3", "constants.pkl": "", "data.pkl": ""}.items():
            archive.writestr(f"model/{name}", content)
    with pytest.raises(SecateurError, match=r"would run code \(TorchScript\)"):
        loaded(path)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", b"<html>Not found</html>"])
def test_a_failed_download_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SecateurError, match=f"{name}: not a readable"):
        loaded(tmp_path / name)
