"""Small cases whose right answers are worked out by hand."""

import copy

import numpy as np
import pytest
import torch
from jobs import pruned_by
from torch import nn

import secateur
from methods.nets import Mixed, block, chain, head, job_and_target, labelled, pruned_to
from secateur import BudgetError, Training
from secateur.allocate import Target
from secateur.calibration import Calibration
from secateur.graph import Group
from secateur.importance.clustering import kernel_distances, order_distances, strongest_of_each_clique
from secateur.importance.feature_maps import ranks_and_energies
from secateur.importance.filters import filters, l1_norms
from secateur.methods import FPGM, L1, Cluster, Rank, Similarity, Slimming
from secateur.train.norms import given_batch_norm, normalisable


def put(tensor, values):
    tensor.data = torch.as_tensor(values, dtype=torch.float32).reshape(tensor.shape).clone()


def with_filters(rows, scales=None):
    model = chain(len(rows), kernel=1)
    put(model[0][0].weight, rows)
    put(model[0][1].weight, scales or [1] * len(rows))
    return model


def test_l1_keeps_the_largest_sums_of_magnitudes():
    model = with_filters([[2.5, 0, 0], [1, -1, 1], [0, 0, 0.1], [-1, -1, -2]])  # L2 would keep the first
    assert pruned_to(model, labelled(), L1(), 2)[1] == [[1, 3]]


def test_l1_cuts_each_layer_at_the_same_rate():
    assert list(map(len, pruned_to(chain(8, 16, 4), labelled(), L1(), 14)[1])) == [4, 8, 2]


def test_default_rounding_lets_narrow_layers_follow_a_light_rate():
    job, plain = job_and_target(chain(16, 16, 32), labelled(), L1(), 48)
    pruned = pruned_by(L1(), job, Target(job.graph, plain.cost, 48, 16, graded=True))
    assert list(map(len, pruned.selection.values())) == [12, 12, 24]


def test_a_residual_stream_is_scored_by_all_its_producers():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), head(3)

        def forward(self, x):
            return self.head(self.left(x) + self.right(x))

    model = Residual()
    put(model.left.weight, np.diag([1, 2, 3]))
    put(model.right.weight, np.diag([-9, 0, 1]))
    job, _ = job_and_target(model, labelled(), L1(), 2)
    assert l1_norms(job.model, job.graph, job.graph.groups[0]).tolist() == [10, 2, 4]


def test_fpgm_removes_the_filter_in_the_middle():
    model = with_filters([[0, 0, 0], [5, 0, 0], [10, 0, 0], [5, 5, 0], [5, -5, 0]])
    assert pruned_to(model, labelled(), FPGM(), 4)[1] == [[0, 2, 3, 4]]


def test_cluster_keeps_the_strongest_of_each_kind_however_weak_the_kind():
    model = with_filters([[9, 0, 0], [10, 0, 0], [0, 10, 0], [0, 9, 0], [0, 0, 0.9], [0, 0, 1]])
    assert pruned_to(model, labelled(), Cluster(layer_steps=0), 3)[1] == [[1, 2, 5]]


def test_cluster_compares_filters_with_their_batch_norm_folded_in():
    model = with_filters([[10, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1.1, 0]], scales=[1, 11, 1, 1])
    put(model[0][1].running_var, [1, 1, 1, 4])  # folded: 10, 11, 1 and 0.55
    assert pruned_to(model, labelled(), Cluster(layer_steps=0), 2)[1] == [[1, 2]]


def test_a_folded_filter_gives_what_its_layer_and_batch_norm_give():
    model, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), head(4)).eval(), labelled()[0]
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    job, _ = job_and_target(model, labelled(), Cluster(), 2)
    weight, bias = filters(job.model, job.graph, job.graph.groups[0], folded=True).split(3, 1)
    folded = nn.functional.conv2d(images, weight[..., None, None], bias[:, 0])
    torch.testing.assert_close(folded, model[:2](images))


def test_cluster_copes_with_fewer_kinds_than_clusters():
    (kept,) = pruned_to(with_filters([[5, 0, 0]] * 4 + [[0, 1, 0]]), labelled(), Cluster(layer_steps=0), 3)[1]
    assert len(kept) == 3
    assert 4 in kept


def test_cluster_works_from_the_middle_outwards_and_trains_after_each_layer():
    pruned, _ = pruned_to(chain(4, 4, 4, 4, 4), labelled(), Cluster(layer_steps=2, repair=False), 10)
    assert [layer["group"] for layer in pruned.notes["layers"]] == ["2.0", "1.0", "3.0", "0.0", "4.0"]
    assert pruned.notes["search_images"] == 5 * 2 * 32


def test_slimming_applies_one_threshold_to_all_layers():
    model = chain(4, 6)
    put(model[0][1].weight, [0.9, -0.8, 0.15, 0.7])
    put(model[1][1].weight, [0.1, 0.6, -0.2, 0.3, -0.5, 0.4])
    pruned, kept = pruned_to(model, labelled(), Slimming(sparse_epochs=0), 6)
    assert kept == [[0, 1, 3], [1, 4, 5]]
    assert pruned.notes["scales"]["threshold"] == pytest.approx(0.4)
    assert sum(pruned.notes["scales"]["counts"]) == 10


def test_slimming_hands_a_dead_channels_shift_to_the_next_layer():
    model, (images, labels) = chain(4, 4, kernel=1), labelled()
    for layer in model[:2]:
        put(layer[1].weight, [1, 0, 1, 0])
        put(layer[1].bias, [1, 2, 1, -2])
    pruned, kept = pruned_to(model, (images, labels), Slimming(sparse_epochs=0, repair=False), 4)
    assert kept == [[0, 2], [0, 2]]
    torch.testing.assert_close(pruned.model(images), model(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("repair", [False, True])
def test_a_short_sparsity_training_takes_unread_scales_to_zero_and_spares_the_others(repair):
    model = with_filters(np.tile(np.eye(3), (2, 1)))
    put(model[1][2].weight, 2 * np.eye(3, 6))
    method = Slimming(repair=repair)
    job, _ = job_and_target(model, labelled(960), method, 3)
    (scales,) = method.sparse_copy(job).scales.values()
    assert scales[3:].max() < 0.1 < 0.5 < scales[:3].min()


@pytest.mark.parametrize("bias", [False, True])
def test_a_given_batch_norm_changes_nothing_and_folds_back_exactly(bias):
    model, images = Mixed().eval(), labelled()[0]
    if not bias:
        model.up.bias = model.classifier[0].bias = None
    job, _ = job_and_target(model, labelled(), L1(), 40)
    twin = copy.deepcopy(model)
    with given_batch_norm(twin, normalisable(twin, job.graph), job.splits.train.example(32)) as given:
        assert len(given) == 8
        torch.testing.assert_close(twin(images), model(images))
        for name, tensor in twin.named_parameters():
            if "given_norm" in name and tensor.requires_grad:
                tensor.data += torch.rand_like(tensor)
        changed = twin(images)
    assert (repr(twin), list(twin.state_dict())) == (repr(model), list(model.state_dict()))
    assert not torch.allclose(changed, model(images), atol=1e-3)
    torch.testing.assert_close(twin(images), changed)


@pytest.mark.parametrize("kind", [Slimming, Similarity])
@pytest.mark.parametrize("repair", [False, True])
def test_a_network_without_batch_norm_is_given_it_and_keeps_its_architecture(kind, repair, tmp_path):
    model, (images, labels) = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU(), head(6)), labelled(320)
    put(model[0].weight, np.tile(np.eye(3), (2, 1)) * [[1], [1], [1], [2], [2], [2]])
    put(model[2][2].weight, 2 * np.eye(3, 6))  # the loud channels are not read
    options = {"keep_channels": 0.5, "epochs": 0, "runtime": secateur.Runtime("torch")}
    result = secateur.prune(model, (images, labels), method=kind(repair=repair), **options)
    result.save(tmp_path / "small")
    loaded = secateur.load(tmp_path / "small", model)
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert torch.equal(loaded(images), result.model(images))
    if kind is Slimming:
        assert loaded[0].weight.max() < 1.9
        assert torch.equal(loaded(images).argmax(1), labels)


@pytest.mark.parametrize(("tolerance", "converged"), [(0, [False] * 3), (100, [True])])
def test_slimming_repeats_until_fine_tuning_converges(tolerance, converged):
    method, training = Slimming(sparse_epochs=1, rounds=3), Training(tolerance=tolerance)
    pruned, _ = pruned_to(chain(8), labelled(), method, 4, epochs=2, training=training)
    assert [entry["fine_tuning_converged"] for entry in pruned.notes["rounds"]] == converged


def test_slimming_carries_on_from_its_first_round():
    def losses(rounds):
        method, training = (
            Slimming(sparse_epochs=0, rounds=rounds, repair=False),
            Training(tolerance=0, augment=False),
        )
        pruned, _ = pruned_to(model, labelled(), method, 4, epochs=4, training=training)
        return pruned.notes["training"]["losses"]

    model = chain(8)
    assert losses(2)[0] <= losses(1)[-1]


def test_slimming_cuts_a_layer_without_batch_norm_at_the_global_rate():
    model = nn.Sequential(block(3, 16), nn.Conv2d(16, 8, 1), nn.ReLU(), head(8))
    assert list(map(len, pruned_to(model, labelled(), Slimming(sparse_epochs=0), 12)[1])) == [8, 4]


def test_order_and_kernel_distances():
    kernels = torch.tensor([[[1.0, 0], [2, 0], [3, 0]], [[4, 4], [2, 0], [0, 0]], [[2, 0], [4, 0], [6, 0]]])
    assert order_distances([kernels])[0].tolist() == [0, 1, 0]  # the same, reversed, the same
    assert kernel_distances([kernels])[0].tolist() == pytest.approx([0, (5 + 0 + 3) / 3, (1 + 2 + 3) / 3])


def test_cliques_are_complete_and_keep_their_strongest():
    points = np.array([0, 1, 2.1, 3.6, 4.8, 6.2])  # a chain, whose widest gap is 1.5
    group = Group("line", np.arange(1, 7), np.zeros(6, int))
    kept, threshold = strongest_of_each_clique(group, np.abs(points - points[:, None]), points, 2)
    assert (kept.tolist(), threshold) == ([2, 5], pytest.approx(2.6))


def test_similarity_removes_planted_duplicates_from_the_original_weights():
    model = chain(6)
    weight = model[0][0].weight.data
    weight[3:] = weight[:3]
    pruned, (kept,) = pruned_to(model, labelled(), Similarity(sparse_epochs=3), 3)
    assert sorted(index % 3 for index in kept) == [0, 1, 2]
    assert torch.equal(pruned.model[0][0].weight, weight[kept])


@pytest.mark.parametrize(("channels", "widths"), [(12, [7, 5]), (6, [4, 2])])
def test_similarity_spares_the_sensitive_layer_and_shares_out_the_excess(channels, widths):
    model = chain(8, 8)
    put(model[0][1].weight, [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5])  # δ = 0.75
    put(model[1][1].weight, [1, 1, 0, 0, 0, 0, 0, 0])  # δ = 0.25, so it loses three for one
    pruned, kept = pruned_to(model, labelled(), Similarity(sparse_epochs=0), channels)
    assert [layer["sensitivity"] for layer in pruned.notes["layers"]] == [0.75, 0.25]
    assert list(map(len, kept)) == widths


def passing_through(channels, *later):
    first = nn.Conv2d(channels, channels, 1, bias=False)
    put(first.weight, np.eye(channels))
    return nn.Sequential(first, *later)


def test_rank_measures_maps_of_known_rank_and_removes_the_lowest():
    ranks, loudness = [3, 1, 5, 2], [1, 100, 0.01, 10]
    maps = [x * torch.randn(8, 6, n) @ torch.randn(8, n, 6) for n, x in zip(ranks, loudness, strict=True)]
    model, images = passing_through(4, nn.Conv2d(4, 2, 1)), torch.stack(maps, 1)
    job, _ = job_and_target(model, images, Rank(), 2)
    assert ranks_and_energies(Calibration(job.model, job.graph, job.splits.train))[0][1:].tolist() == ranks
    assert pruned_to(model, images, Rank(), 2)[1] == [[0, 2]]


def test_rank_breaks_ties_by_energy_and_stops_at_the_accumulated_error():
    model = passing_through(4, *passing_through(4), nn.Conv2d(4, 4, 1, bias=False))
    put(model[2].weight, np.diag([1, 1, 1, 10]))
    images = torch.tensor([3.0, 1, 4, 2]).view(1, 4, 1, 1) * torch.linspace(1, 2, 32).view(-1, 1, 1, 1)

    def under(threshold, channels=8):
        pruned, kept = pruned_to(model, images, Rank(threshold=threshold), channels)
        return kept, [layer["error"] for layer in pruned.notes["layers"]]

    assert under(0.01) == ([[0, 1, 2, 3], [0, 2, 3]], pytest.approx([0, 1 / 426]))
    assert under(0.1) == ([[0, 2, 3], [0, 2, 3]], pytest.approx([1 / 30, 1 / 426]))
    # The first layer now loses the channel that the second leans on, and so uses up the second's allowance.
    assert under(0.4) == ([[0, 2], [0, 1, 2, 3]], pytest.approx([5 / 30, 401 / 426]))
    with pytest.raises(BudgetError, match="leaves 7 prunable channels, over the budget of 6"):
        under(0.01, 6)
    assert pruned_to(model, images, Rank(), 6)[0].notes["error_threshold"] == pytest.approx(2 / 30, rel=0.02)
