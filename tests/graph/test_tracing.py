"""Whole models: their branches, outputs and wrappers, and what is frozen in them."""

import inspect
import random
from dataclasses import dataclass
from types import SimpleNamespace

import oracles
import pytest
import torch
import torch.nn.functional as F
from networks import Net, between, conv, through
from torch import nn

import secateur
from secateur import SecateurError
from secateur.data import Batch, tensors_in
from secateur.graph import trace, verify
from secateur.transforms import RemoveBlocks, SliceChannels


def images(count=32):
    return torch.randn(count, 3, 8, 8)


def pruned(model, data=None, **options):
    data = images() if data is None else data
    return secateur.prune(model, data, keep_macs=0.7, runtime=secateur.Runtime("torch"), **options).model


def graph_of(model, ignore=()):
    return trace(model.eval(), Batch((images(2),)), ignore)


def shapes(output):
    return [tensor.shape for tensor in tensors_in(output)]


def viewed(m, x):
    return x.view(-1, 16, 8, 8)


def asserted(m, x):
    assert x.shape[1] == 16
    return x


def convolved(m, x):
    return F.conv2d(x, m.w, groups=16)


def rescaled(m, x):
    return x / x.shape[1]


def rescaled_by_a_tensor(m, x):
    return x / torch.tensor(x.shape[1]).sqrt()


def transformed(m, x):
    return x.renorm(2, 1, 1.0)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (viewed, "view at {} hard-codes their number"),
        (asserted, "{} hard-codes their number"),
        (convolved, "conv2d at {} hard-codes their number"),
        (rescaled, "div at {} computes with their number"),
        (rescaled_by_a_tensor, "lift_fresh at {} computes with their number"),
        (transformed, "there is no rule for renorm at {}"),
    ],
)
def test_a_frozen_width_names_the_operator_and_the_line(run, words):
    model = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 3), between(run, w=torch.randn(16, 1, 1, 1)))
    place = f"graph/test_tracing.py:{inspect.getsourcelines(run)[1] + 1}"

    assert words.format(place) in [x.reason for x in graph_of(model).frozen if x.layer == "3.a"]
    result = pruned(model)
    assert result[3].a.out_channels == 16
    assert result[0].out_channels < 8


def test_a_model_that_cannot_run_says_where():
    with pytest.raises(SecateurError, match=r"does not run on this data: conv2d at tests/networks.py:\d+"):
        graph_of(through(conv(5, 16)))


def test_verify_refuses_a_model_that_was_cut_otherwise():
    model = through(nn.ReLU())
    graph = graph_of(model)
    (group,) = graph.groups
    with pytest.raises(SecateurError, match="goes wrong in conv2d"):
        verify(graph, {group: [0, 1, 2]}, graph.sliced(model, {group: [0, 1]}), Batch((images(2),)))


@pytest.mark.parametrize(
    "cut",
    [SliceChannels({"nothing": {0: [0]}}), SliceChannels({"a.bias": {0: [99]}}), RemoveBlocks(["nothing"])],
)
def test_a_plan_for_another_model_is_refused(cut):
    with pytest.raises(SecateurError, match="the plan"):
        cut.apply(through(nn.ReLU()))


def test_an_ignored_layer_keeps_its_outputs():
    model = through(conv(16, 16))
    assert [group.name for group in graph_of(model, ["b"]).groups] == ["a"]
    assert pruned(model, ignore=model.b).b.out_channels == 16


@dataclass
class Prediction:
    scores: torch.Tensor
    features: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda y, f: (y, [f, None]),
        lambda y, f: {"scores": y, "more": {"features": f, "name": "text"}},
        Prediction,
        lambda y, f: SimpleNamespace(scores=y, features=f),
        lambda y, f: (y, f.max(1).indices),
        lambda y, f: (y, f.argmax(1)),
        lambda y, f: (y, (f * 2).detach().numpy()),
    ],
)
def test_channels_that_leave_the_model_stay(pack):
    def run(m, x):
        features = m.b(m.a(x).relu())
        return pack(m.z(features), features)

    result = pruned(Net(run, a=conv(3, 16), b=conv(16, 16), z=conv(16, 4)))
    assert result.a.out_channels < 16
    assert (result.b.out_channels, result.z.out_channels) == (16, 4)


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = conv(3, 16), conv(3, 16), conv(16, 2)

    def forward(self, left, right, *, gain=1.0):
        return self.head((self.left(left) - self.right(right)).relu() * gain)


@pytest.mark.parametrize(
    "data",
    [
        lambda: (images(), images()),
        lambda: [(images(), images(), torch.zeros(32))],
        lambda: [{"right": images(), "left": images(), "gain": 2.0}],
        lambda: {"left": images(), "right": images(), "gain": torch.rand(32, 1, 1, 1)},
    ],
)
def test_several_inputs(data):
    result = pruned(Stereo(), data())
    assert result.head.in_channels < 16
    assert result(images(3), images(3)).shape == (3, 2, 8, 8)


def routed(choose):
    def run(m, x):
        y = m.a(x).relu()
        return m.z(m.experts[choose(x)](y))

    return Net(run, a=conv(3, 16), experts=nn.ModuleList([conv(16, 16), conv(16, 16)]), z=conv(16, 4))


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: 1 if x.mean() > 0 else 0,
        lambda x: 1 if x.mean().item() > 0 else 0,
        lambda x: (x.mean() > 0).long().item(),
    ],
)
def test_a_branch_that_the_data_never_takes_still_runs(choose):
    result = pruned(routed(choose), images().abs())
    assert result.a.out_channels < 16
    assert result(-images(8).abs()).shape == (8, 4, 8, 8)


def test_a_branch_without_weights_ties_channels_too():
    def run(m, x):
        y = m.a(x)
        return m.z(m.b(y) if x.mean() > 0 else m.b(y) + y)

    graph = trace(Net(run, a=conv(3, 16), b=conv(16, 16), z=conv(16, 4)), Batch((images(2).abs(),)))
    assert len(graph.groups) == 1


def with_training_head(finish):
    def run(m, x):
        y = m.a(x).relu()
        return finish(m.z(y), m.extra(y)) if m.training else m.z(y)

    extra = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(16, 8, 1), nn.BatchNorm2d(8))
    return Net(run, a=conv(3, 16), z=conv(16, 4), extra=extra)


@pytest.mark.parametrize("size", [1, 4])
def test_a_head_that_runs_only_in_training(size):
    loader = torch.utils.data.DataLoader(images(), batch_size=size)
    result = pruned(with_training_head(lambda *outputs: outputs), loader)
    assert result.a.out_channels < 16
    assert shapes(result.train()(images(2))) == [(2, 4, 8, 8), (2, 8, 1, 1)]


def test_a_training_head_whose_loss_lacks_its_targets():
    result = pruned(with_training_head(lambda y, extra: F.mse_loss(extra, None)))
    assert result.extra[1].in_channels == result.a.out_channels < 16
    assert result.extra[1].out_channels == 8


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(())])
def test_layers_dropped_at_random_in_training(draw):
    def run(m, x):
        for layer in m.layers:
            x = x if m.training and draw() < 0.5 else x + layer(F.dropout(x, 0.5, m.training))
        return x

    model = between(run, layers=nn.ModuleList(conv(16, 16) for _ in range(6)))
    state = random.getstate(), torch.get_rng_state()
    graph = trace(model, Batch((torch.ones(2, 3, 8, 8),)))
    assert [group.size for group in graph.groups] == [16]
    assert random.getstate() == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def assert_plain_and_smaller(result):
    assert type(result) is Net
    assert result.a.out_channels < 16
    assert result(images(3)).shape == (3, 4, 8, 8)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrapped_models(wrap):
    assert_plain_and_smaller(pruned(wrap(through(nn.ReLU())).cpu()))


def test_a_model_in_distributed_data_parallel(process_group):
    assert_plain_and_smaller(pruned(nn.parallel.DistributedDataParallel(through(nn.BatchNorm2d(16)))))


def test_a_model_compiled_in_place():
    model = through(nn.ReLU())
    model.compile(backend="eager")
    result = pruned(model)
    result.z.bias.data.fill_(1000)
    assert_plain_and_smaller(result)
    assert result(images()).mean() > 900  # it runs its own weights, not the original's


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_keeps_its_precision(dtype):
    result = pruned(through(nn.BatchNorm2d(16)).to(dtype), images().to(dtype))
    assert result.a.out_channels < 16
    assert result(images().to(dtype)).dtype == dtype


def test_the_original_is_left_as_it_was():
    model = through(nn.Sequential(nn.BatchNorm2d(16), conv(16, 16).requires_grad_(False))).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = pruned(model)

    assert model.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert [x.requires_grad for x in result.parameters()] == [x.requires_grad for x in model.parameters()]


def with_twin_channels(model):
    for tensor in model.a.parameters():
        tensor.data[8:] = tensor.data[:8]
    return model


def test_twin_channels_go_at_no_cost():
    model, data = with_twin_channels(through(nn.ReLU())), images(64)
    assert oracles.relative_error(model(data), pruned(model, data)(data)) < 0.01


@pytest.mark.parametrize("used", [False, True])
def test_a_model_that_caches_what_it_computes(used):
    def run(m, x):
        if m.side != x.shape[-1]:
            m.side, m.cache["ramp"] = x.shape[-1], torch.arange(x.shape[-1]) / 8
        return x + m.cache["ramp"]

    model, data = with_twin_channels(between(run, side=None, cache={})), images(64)
    if used:
        model(data)
    result = pruned(model, data, evaluate=lambda model: model(data).mean().item())
    assert oracles.relative_error(model(data), result(data)) < 0.05  # so the calibration did take place
