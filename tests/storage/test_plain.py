import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from secateur import storage
from secateur.graph import plain_copy

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

REPARAMETRISATIONS = {
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("apply", REPARAMETRISATIONS.values(), ids=REPARAMETRISATIONS)
def test_weights_are_baked_and_the_original_still_works(apply, tmp_path):
    model, x = nn.Sequential(apply(nn.Linear(4, 6))).eval(), torch.randn(3, 4)
    expected, keys = model(x), list(model.state_dict())

    plain = pickle.loads(pickle.dumps(plain_copy(model)))
    plain.load_state_dict(plain.state_dict())

    assert type(plain[0]) is nn.Linear
    assert plain.state_dict().keys() == dict(plain.named_parameters()).keys() == {"0.weight", "0.bias"}
    torch.testing.assert_close(plain(x), expected)
    assert torch.equal(model(x), expected)
    assert list(model.state_dict()) == keys

    storage.save(model, tmp_path / "out")
    fresh = nn.Sequential(apply(nn.Linear(4, 6)))
    torch.testing.assert_close(storage.load(tmp_path / "out", fresh)(x), expected)


def test_nested_wrappers_go():
    inner = nn.DataParallel(torch.compile(nn.Linear(4, 2), backend="eager"))
    model = torch.compile(nn.DataParallel(nn.Sequential(inner)), backend="eager")
    assert [type(module) for module in plain_copy(model).modules()] == [nn.Sequential, nn.Linear]
    assert model.module[0] is inner
