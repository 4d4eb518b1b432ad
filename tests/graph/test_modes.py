"""`train` and `eval` are called only where they switch the mode."""

import pytest
import torch
from torch import nn

import secateur
from secateur.graph import set_mode
from secateur.graph.modes import differentiable_rnns


def start(*_):
    pytest.fail("a run was started")  # no `except Exception` catches this


class Trainer(nn.Sequential):
    def train(self, trainer=None, **settings):
        start()

    def eval(self, data=None):
        start()


class Bare(nn.Sequential):
    def train(self):
        start()

    def eval(self):
        start()


class Epochs(nn.Sequential):
    def train(self, epochs=1):
        super().train(True)
        start()


class Resuming(nn.Sequential):
    def train(self, resume=False):
        super().train(True)
        start()


class Staged(nn.Sequential):
    def train(self, mode="finetune"):
        start()


class Anything(nn.Sequential):
    def train(self, *args, **kwargs):
        start()


class Heir(Trainer):
    def train(self, mode=True):
        return super().train(mode)


def patched(*layers):
    model = nn.Sequential(*layers)
    model.train = start
    return model


class Freezing(nn.Sequential):
    @torch.no_grad()
    def train(self, mode=True):
        super().train(mode)
        self[0].training = False


class Flagged(nn.Sequential):
    def train(self, flag=True):
        super().train(flag)
        self[0].training = False


class Forwarding(nn.Sequential):
    def train(self, *args, **kwargs):
        super().train(*args, **kwargs)
        self[0].training = False


@pytest.mark.parametrize("runner", [Trainer, Bare, Epochs, Resuming, Staged, Anything, Heir, patched])
@pytest.mark.parametrize("switch", [Freezing, Flagged, Forwarding])
def test_switches_are_honoured_and_nothing_else_runs_at_any_depth(runner, switch):
    frozen, free = nn.BatchNorm1d(2), nn.Dropout()
    model = runner(switch(nn.Identity(), runner(switch(frozen, free))))
    attributes = [set(vars(module)) for module in model.modules()]
    assert not any(module.training for module in set_mode(model, training=False).modules())
    set_mode(model, training=True)
    assert (model.training, frozen.training, free.training) == (True, False, True)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_an_eval_that_extends_pytorchs_is_honoured():
    class Decoding(nn.Sequential):
        def eval(self):
            self.decodes = True
            return super().eval()

    assert set_mode(Decoding(), training=False).decodes


def test_no_call_starts_a_run(tmp_path, brief_timing):
    def build():
        return Trainer(nn.Linear(4, 16), Bare(nn.ReLU(), nn.Linear(16, 3)))

    data = torch.randn(256, 4)
    assert secateur.inspect(build(), data).report["macs"] == 112
    result = secateur.prune(build(), data, keep_macs=0.5, epochs=1)
    assert result.report["latency"]["runtime"]["name"] == "onnxruntime"
    result.save(tmp_path / "out")
    again = secateur.load(tmp_path / "out", model=build())
    assert torch.equal(again(data), result.model(data))
    for name in ("out.onnx", "out.pt2"):
        assert secateur.export(again, data, tmp_path / name) < 1e-4


def test_an_rnn_trains_as_cudnn_needs_and_gives_what_eval_does():
    rnn, x = nn.LSTM(3, 4, 2, dropout=0.5).eval(), torch.randn(5, 2, 3)
    with differentiable_rnns(rnn):
        assert rnn.training
        output, _ = rnn(x)
    assert (rnn.training, rnn.dropout) == (False, 0.5)
    torch.testing.assert_close(output, rnn(x)[0])


def test_a_wrapper_that_only_predicts_is_refused_with_the_way_out():
    class Predictor(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(4, 2)

        def __call__(self, x):
            return self.model(x).tolist()

    with pytest.raises(secateur.SecateurError, match=r"pass that, as in `wrapper\.model`"):
        secateur.inspect(Predictor(), torch.randn(2, 4))
