"""`auto` on networks whose best cut is known."""

import numpy as np
import pytest
import torch
from jobs import prepare, pruned_by
from torch import nn
from torch.utils.data import Subset

import secateur
from secateur.allocate import Target, cost
from secateur.calibration import Calibration, EngineConfig, collect_curvature, collect_statistics
from secateur.data import as_samples
from secateur.data.images import ImageDataset, open_splits
from secateur.graph import copy_of
from secateur.importance import Importance
from secateur.importance.damage import damage_curves, uncorrelated_terms
from secateur.methods import Auto
from secateur.reconstruct import refit
from secateur.reconstruct.compensation import compensate, merge_channels
from secateur.storage import lineage_of
from secateur.transforms import Plan, RemoveBlocks, SliceChannels, find_blocks


def images(count=128):
    return torch.randn(count, 3, 8, 8)


def error(model, original):
    x = images(256)
    with torch.no_grad():
        return (
            (model(x) - original(x)).square().sum() / (original(x) - original(x).mean()).square().sum()
        ).item()


def two_layers(width=12):
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 4, 3)).eval()


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))
        for parameter in self.body[2].parameters():
            parameter.data *= gain

    def forward(self, x):
        return (self.body(x) + x).relu()


def residual(*gains):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), *map(Residual, gains), nn.Conv2d(8, 4, 1)).eval()


def calibrated(model):
    job = prepare(model, images(), Auto(), device="cpu")
    return job, Calibration(job.model, job.graph, job.splits.train)


def refitted(calibration, selection, *others):
    plan = Plan.keeping(calibration.graph, selection, *others)
    refit(calibration, plan, model := plan.apply(calibration.original))
    return model


def test_scaled_copies_of_channels_go_without_harm():
    model = two_layers()
    for parameter in model[0].parameters():
        parameter.data[6:] = 3 * parameter.data[:6]
    result = secateur.prune(model, images(), keep_channels=6, runtime=secateur.Runtime("torch"), round_to=1)
    assert result.model[0].out_channels == 6
    assert error(result.model, model) < 1e-3


def test_damage_curve_equals_the_measured_change_where_the_rest_is_linear():
    job, calibration = calibrated(two_layers())
    (group,), (statistics, curvatures) = (
        job.graph.groups,
        collect_curvature(calibration, job.task, job.splits.train),
    )
    terms = uncorrelated_terms(job.graph, curvatures, [np.arange(12)])
    (curve,) = damage_curves(calibration, job.task, calibrated(job.model)[0].splits.train, statistics, terms)
    for removed in (3, 9):
        plan, folded = {group: np.arange(removed, 12)}, copy_of(job.model)
        compensate(folded, job.graph, statistics, job.graph.survivors(plan))
        assert curve[removed] == pytest.approx(error(job.graph.sliced(folded, plan), job.model), rel=0.3)


def test_repair_beats_folding_which_beats_a_bare_cut():
    job, calibration = calibrated(residual(3, 3))
    plan, folded = {group: np.arange(5) for group in job.graph.groups}, copy_of(job.model)
    compensate(
        folded,
        job.graph,
        collect_statistics(calibration, job.splits.train),
        job.graph.survivors(plan),
    )
    bare, folded = (error(job.graph.sliced(model, plan), job.model) for model in (job.model, folded))
    assert error(refitted(calibration, plan), job.model) < 0.9 * folded < 0.9 * bare


def test_a_kept_channel_takes_over_a_lost_one_that_is_read_alike():
    model = two_layers(3)
    model[2].weight.data[:, 2] = model[2].weight.data[:, 0]
    job, calibration = calibrated(model)
    (stats,) = collect_statistics(calibration, job.splits.train).values()
    stats.covariance = torch.eye(3)
    extra = merge_channels(stats, model[2].weight.detach(), torch.tensor([True, True, False]))
    torch.testing.assert_close(extra, torch.tensor([[0, 0], [0, 0], [1.0, 0]]), atol=0.02, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_dead_channels_and_hardly_any_data_give_a_sound_model(count):
    model = two_layers()
    model[0].bias.data[:4] = -100
    options = {"method": Auto(samples=count), "runtime": secateur.Runtime("torch"), "round_to": 1}
    result = secateur.prune(model, images(), keep_channels=8, **options)
    assert error(result.model, model) < 1e-3


def test_the_block_that_does_least_is_the_one_removed():
    job, _ = calibrated(residual(3, 0.01, 3))
    blocks, macs = find_blocks(job.model, job.graph, job.splits.train.example()), cost.macs(job.graph)
    assert [block.name for block in blocks] == ["2", "3", "4"]
    pruned = pruned_by(Auto(), job, Target(job.graph, macs, 0.7 * macs.whole, 1, blocks))
    assert pruned.blocks == ["3"]
    assert isinstance(pruned.model[3], nn.Identity)
    assert error(pruned.model, job.model) < 1e-3


def test_later_layers_make_up_for_a_removed_block():
    job, calibration = calibrated(residual(3, 3))
    bare = copy_of(job.model)
    bare[2] = nn.Identity()
    assert error(refitted(calibration, {}, RemoveBlocks(["2"])), job.model) < 0.7 * error(bare, job.model)


def test_a_block_that_its_parent_looks_into_stays():
    class Nosy(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self[2].body[0].groups

    job, _ = calibrated(Nosy(*residual(1, 1)))
    assert [block.name for block in find_blocks(job.model, job.graph, job.splits.train.example())] == ["3"]


@pytest.mark.parametrize(("learning_rate", "helps"), [(1e-3, True), (10, False)])
def test_training_on_few_samples_stays_only_if_it_helps(learning_rate, helps):
    model, data = residual(3, 3), images()
    options = {"keep_macs": 0.3, "round_to": 1, "runtime": secateur.Runtime("torch"), "test": data + 1}
    training = secateur.Training(
        30 if helps else 1, learning_rate=learning_rate, augment=False, mixed_precision=False
    )
    trained = secateur.prune(model, data, training=training, **options)
    # Samples that the repair had been fitted to would flatter it, so the last 16 are left to judge by.
    repaired = secateur.prune(model, data, method=Auto(samples=len(data) - 16), **options)
    assert trained.report["method"]["notes"]["calibration_samples"] == len(data) - 16
    assert trained.report["method"]["notes"]["training_kept"] == helps
    assert torch.equal(trained.model(data), repaired.model(data)) != helps
    assert (error(trained.model, model) < 0.95 * error(repaired.model, model)) == helps


def test_losing_a_gated_block_is_not_priced_as_losing_its_gate():
    class Gated(Residual):
        def __init__(self):
            super().__init__(1)
            self.gate = nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 1)
            )

        def forward(self, x):
            branch = self.body(x)
            return x + branch * self.gate(branch).sigmoid()

    job, _ = calibrated(nn.Sequential(nn.Conv2d(3, 8, 3), Gated(), nn.Conv2d(8, 4, 1)))
    (block,) = find_blocks(job.model, job.graph, job.splits.train.example())
    assert job.graph.groups[block.last_group].name == "1.body.0"


def test_samples_that_reach_a_layer_which_tracing_did_not_are_refused():
    class BySize(nn.Sequential):
        def forward(self, x):
            return self[1 if x.shape[-1] == 8 else 2](self[0](x).relu())

    job, calibration = calibrated(BySize(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1)))
    larger = prepare(job.model, torch.randn(128, 3, 9, 9), Auto(), device="cpu").splits.train
    with pytest.raises(secateur.SecateurError, match=r"only some samples reach 2\.bias"):
        list(calibration.passes(larger))


def test_a_criterion_sets_the_order_and_is_shown_each_channel():
    class Weakest(Importance):
        def scores(self, channels):
            seen.append(channels)
            return -channels.variance

    model, data, seen = two_layers(), images(), []
    model[2].weight.data[:, 5] = 0
    options = {"keep_channels": 6, "runtime": secateur.Runtime("torch"), "round_to": 1}
    result = secateur.prune(model, data, method=Auto(importance=Weakest()), device="cpu", **options)
    (channels,), maps = seen, model[:2](data).detach()
    torch.testing.assert_close(channels.variance.float(), maps.var((0, 2, 3)), rtol=0.25, atol=0)
    assert (channels.grad_moment == 0).nonzero().flatten().tolist() == [5]
    assert torch.equal(channels.filters, model[0].weight.flatten(1))
    kept = lineage_of(result.model).plans[0][SliceChannels].tensors["0.weight"][0]
    assert kept == sorted(channels.variance.argsort()[: len(kept)].tolist())


@pytest.mark.parametrize("scores", [torch.ones(5), torch.full((12,), torch.nan)])
def test_scores_that_are_no_order_are_refused(scores):
    wrong = type("Wrong", (Importance,), {"scores": lambda *_: scores})()
    with pytest.raises(secateur.SecateurError, match=r"Wrong\.scores must give 12 numbers"):
        secateur.prune(two_layers(), images(), keep_macs=0.5, method=Auto(importance=wrong))


def test_the_config_reaches_the_refit():
    model, data, options = residual(3, 3), images(), {"keep_macs": 0.5, "runtime": secateur.Runtime("torch")}
    usual, frozen = (
        error(secateur.prune(model, data, method=Auto(config=config), round_to=1, **options).model, model)
        for config in (EngineConfig(), EngineConfig(ridge=1e9))
    )
    assert usual < 0.9 * frozen


def test_a_published_resnet_loses_little_at_three_quarters_of_its_macs(shared_data, brief_timing):
    model = secateur.build("cifar:resnet20", weights=shared_data / "checkpoints/resnet20-12fca82f.th")
    train = ImageDataset(
        open_splits(shared_data / "cifar10")["train"], lineage_of(model).origin.preprocessing
    )
    data, others = Subset(train, range(256)), Subset(train, range(256, 1256))
    options = {"keep_macs": 0.75, "test": others, "runtime": secateur.Runtime("torch")}
    accuracy = secateur.prune(model, data, **options).report["quality"]["accuracy"]
    assert accuracy["before"] > 99
    assert accuracy["after"] > 95


def test_samples_on_which_the_model_fails_are_not_passed_over():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 4))
    _, calibration = calibrated(model)
    with pytest.raises(secateur.SecateurError, match="fails on some samples: linear"):
        list(calibration.passes(as_samples(torch.randn(8, 3, 9, 9), model)))
