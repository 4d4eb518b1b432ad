"""Split layers: their geometry, their costs, their damage and their refit."""

import numpy as np
import pytest
import torch
from jobs import prepare
from methods.nets import Mixed, chain, head, labelled
from torch import nn

import secateur
from secateur.allocate import Target, cost
from secateur.allocate.latency import KINDS, LatencyModel
from secateur.data import Batch
from secateur.graph import trace
from secateur.importance.ranks import leading_factors
from secateur.methods import Auto
from secateur.storage import lineage_of
from secateur.transforms import Factorise, Freedom, Plan, Resize
from secateur.transforms.factors import as_matrix, as_weight, find_factorable, matrix_shape

TORCH = secateur.Runtime("torch")
LAYERS = {
    "plain": lambda: nn.Conv2d(16, 24, 3, padding=1),
    "strided": lambda: nn.Conv2d(16, 24, 3, 2, 1, bias=False),
    "uneven": lambda: nn.Conv2d(16, 24, (2, 5), (1, 2), (0, 3), (2, 1)),
    "same": lambda: nn.Conv2d(16, 24, 3, padding="same", dilation=2),
    "pointwise": lambda: nn.Conv2d(16, 24, 1, 2, 1),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def around(layer, rank=None):
    """The layer's matrix has this rank, and it has no channel to spare."""
    if rank:
        rows, columns = matrix_shape(layer.weight.shape)
        layer.weight.data = as_weight(
            torch.randn(rows, rank) @ torch.randn(rank, columns) / 30, layer.weight.shape
        ).contiguous()
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), layer, nn.ReLU(), nn.Conv2d(24, 24, 1)
    ).eval()


def factorable(model, ignore=()):
    example = Batch((torch.randn(2, 3, 9, 9),))
    return [layer.name for layer in find_factorable(model, trace(model, example, ignore), example)]


@each_layer
def test_halves_of_full_rank_are_the_layer(make):
    layer, x = make(), torch.randn(2, 16, 9, 10)
    matrix = as_matrix(layer.weight.detach())
    (halves,) = Factorise({"0": min(matrix.shape)}).apply(nn.Sequential(layer))
    parts = leading_factors(matrix, *map(torch.eye, matrix.shape), min(matrix.shape))
    for half, part in zip(halves, parts, strict=True):
        half.weight.data = as_weight(part, half.weight.shape)
    torch.testing.assert_close(halves(x), layer(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(7, 12), (12, 7)])
def test_the_factors_are_the_best_in_their_metric(shape):
    matrix, left, right = torch.randn(shape), *(torch.randn(n, n) + 3 * torch.eye(n) for n in shape)
    first, second = leading_factors(matrix, left @ left.T, right @ right.T, 3)
    least = torch.linalg.svdvals(left.T @ matrix @ right)[3:].norm()
    assert (left.T @ (matrix - first @ second) @ right).norm().item() == pytest.approx(least.item(), rel=1e-3)


@each_layer
def test_a_layer_of_low_rank_is_found_and_split_without_loss(make, brief_timing):
    model, x = around(make(), rank=4), torch.randn(128, 3, 9, 9)
    whole = secateur.inspect(model, x).report["macs"]
    limit = secateur.inspect(Factorise({"2": 4}).apply(model), x).report["macs"]
    result = secateur.prune(model, x, keep_macs=limit, allow=["factors"], runtime=TORCH)
    assert result.report["macs"] == {"before": whole, "after": limit}
    assert [layer["rank"] for layer in result.report["layers"]] == [None, 4, None]
    assert result.report["quality"]["output_error"]["after"] < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_each_cost_of_a_plan_is_that_of_the_model_that_it_gives(seed):
    model = nn.Sequential(
        *around(LAYERS["strided"]()), nn.ReLU(), *head(24)[:2], nn.Linear(24, 32), nn.Linear(32, 3)
    )
    job, chance = prepare(model.eval(), torch.randn(32, 3, 16, 16), Auto()), np.random.default_rng(seed)
    freedom = Freedom.find(job.model, job.graph, job.splits.train, ["factors", "resolution"])
    timed = LatencyModel(dict(zip(KINDS, chance.random(len(KINDS)), strict=True)), 1).cost
    assert len(freedom.factors) == 4
    for measure in (
        cost.macs,
        timed,
        lambda graph, factors=(), model=model: cost.parameters(graph, model, factors),
    ):
        resize = list(freedom.sizes)[seed]
        target = Target.of(job.graph, freedom, measure).at(resize)
        widths = np.array([chance.choice(x[: len(x) // 2]) for x in target.options])
        widths[-2] = 2
        plan = target.plan({group: group.units for group in job.graph.groups}, widths, resize)
        cut = plan.apply(job.model)
        graph = trace(cut, resize(job.example))
        counted = measure(graph) if measure in (cost.macs, timed) else measure(graph, model=cut)
        assert plan[Factorise].ranks
        assert target.cost(target.without_idle_splits(widths)) == pytest.approx(counted.whole)
        for group, options in enumerate(target.options):
            costs = [target.cost(np.where(np.arange(len(widths)) == group, x, widths)) for x in options]
            assert np.diff(target.cost.along(widths[None], group, options)[0]) == pytest.approx(
                np.diff(costs), abs=0.01
            )


class Peeking(nn.Sequential):
    def forward(self, x):
        return super().forward(x.to(self[2].weight.dtype))


def test_only_layers_that_nothing_else_depends_on_are_split():
    model = around(LAYERS["plain"]())
    assert factorable(model) == ["0", "2"]
    assert factorable(model, ignore={"2"}) == factorable(Peeking(*model)) == ["0"]
    model[2].register_forward_hook(lambda *_: None)
    assert factorable(model) == ["0"]
    assert not {"inverted.1.0", "grouped.1.0", "up", "classifier.2"} & set(factorable(Mixed().eval()))


def test_a_transformer_keeps_the_layers_that_its_fast_path_reads():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.Flatten(2), nn.Linear(49, 32), layer, nn.Linear(32, 2)
    ).eval()
    assert factorable(model) == ["0", "2"]


def test_size_budgets_keep_the_architecture_unless_allowed(brief_timing):
    model, x = around(LAYERS["plain"](), rank=4), torch.randn(64, 3, 9, 9)
    assert type(secateur.prune(model, x, keep_params=0.5, runtime=TORCH).model[2]) is nn.Conv2d
    assert (
        type(secateur.prune(model, x, keep_params=0.5, runtime=TORCH, allow="all").model[2]) is nn.Sequential
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"allow": ["ranks"]}, "allow takes"), ({"allow": "all", "method": "l1"}, "l1 cannot")],
)
def test_what_cannot_be_allowed_is_refused(options, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(chain(8), labelled(), keep_macs=0.5, **options)


def test_a_split_model_saves_loads_trains_and_prunes_again(tmp_path, brief_timing):
    model, x = around(LAYERS["plain"](), rank=8), torch.randn(64, 3, 9, 9)
    options = {"allow": "factors", "runtime": TORCH, "epochs": 1}
    secateur.prune(model, x, keep_macs=0.5, **options).save(tmp_path / "first")
    first = secateur.load(tmp_path / "first", model=around(LAYERS["plain"]()))
    second = secateur.prune(first, x, keep_macs=0.6, **options)
    second.save(tmp_path / "second")
    again = secateur.load(tmp_path / "second", model=around(LAYERS["plain"]()))
    assert lineage_of(again).plans[0][Factorise].ranks
    assert torch.equal(again(x), second.model(x))
    again(x).sum().backward()
    assert all(parameter.grad.any() for parameter in again.parameters())


@pytest.mark.parametrize(
    "fields",
    [
        {"ranks": {"2": 0}},
        {"ranks": {"2": 10**9}},
        {"ranks": {"1": 4}},
        {"ranks": {"": 4}},
        {"input_size": [9]},
        {"input_size": [9, 10**6]},
    ],
)
def test_a_spoilt_plan_is_refused(fields):
    with pytest.raises(secateur.SecateurError):
        Plan.from_json(fields).apply(around(LAYERS["plain"]()))


def test_a_plan_survives_json():
    plan = Plan.from_json(Plan([Factorise({"2": 4}), Resize((6, 8))]).to_json())
    assert (plan[Factorise].ranks, plan[Resize].size) == ({"2": 4}, (6, 8))
