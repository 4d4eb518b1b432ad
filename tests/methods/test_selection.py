"""Small cases whose right answers are worked out by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from methods.nets import block, chain, head, job_and_target, labelled, pruned_to
from secateur import Training
from secateur.engine.calibration import Calibration
from secateur.engine.clustering import centres_of_cliques, kernel_distances, order_distances
from secateur.engine.filters import l1_norms
from secateur.engine.maps import ranks_and_energies
from secateur.graph import Group
from secateur.methods import FPGM, L1, Cluster, Rank, Similarity, Slimming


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


def test_cluster_copes_with_fewer_kinds_than_clusters():
    (kept,) = pruned_to(with_filters([[5, 0, 0]] * 4 + [[0, 1, 0]]), labelled(), Cluster(layer_steps=0), 3)[1]
    assert len(kept) == 3
    assert 4 in kept


def test_cluster_works_from_the_middle_outwards_and_trains_after_each_layer():
    pruned, _ = pruned_to(chain(4, 4, 4, 4, 4), labelled(), Cluster(layer_steps=2), 10)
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
    pruned, kept = pruned_to(model, (images, labels), Slimming(sparse_epochs=0), 4)
    assert kept == [[0, 2], [0, 2]]
    torch.testing.assert_close(pruned.model(images), model(images), atol=1e-4, rtol=0)


def test_slimming_trains_the_scales_down():
    model = chain(8)
    free, sparse = (pruned_to(model, labelled(), Slimming(sparsity=x), 8)[0].model for x in (0, 1))
    assert sparse[0][1].weight.abs().sum() < free[0][1].weight.abs().sum() - 0.05


@pytest.mark.parametrize(("tolerance", "converged"), [(0, [False] * 3), (100, [True])])
def test_slimming_repeats_until_fine_tuning_converges(tolerance, converged):
    method, training = Slimming(sparse_epochs=1, rounds=3), Training(tolerance=tolerance)
    pruned, _ = pruned_to(chain(8), labelled(), method, 4, epochs=2, training=training)
    assert [entry["fine_tuning_converged"] for entry in pruned.notes["rounds"]] == converged


def test_slimming_cuts_a_layer_without_batch_norm_at_the_global_rate():
    model = nn.Sequential(block(3, 16), nn.Conv2d(16, 8, 1), nn.ReLU(), head(8))
    assert list(map(len, pruned_to(model, labelled(), Slimming(sparse_epochs=0), 12)[1])) == [8, 4]


def test_order_and_kernel_distances():
    kernels = torch.tensor([[[1.0, 0], [2, 0], [3, 0]], [[4, 4], [2, 0], [0, 0]], [[2, 0], [4, 0], [6, 0]]])
    assert order_distances([kernels])[0].tolist() == [0, 1, 0]  # the same, reversed, the same
    assert kernel_distances([kernels])[0].tolist() == pytest.approx([0, (5 + 0 + 3) / 3, (1 + 2 + 3) / 3])


def test_cliques_are_complete_and_keep_their_centres():
    points = np.array([0, 1, 2.1, 3.6, 4.8, 6.2])  # a chain, whose widest gap is 1.5
    group = Group("line", np.arange(1, 7), np.zeros(6, int))
    kept, threshold = centres_of_cliques(group, np.abs(points - points[:, None]), 2)
    assert (kept.tolist(), threshold) == ([1, 4], pytest.approx(2.6))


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
    assert ranks_and_energies(Calibration(job.model, job.graph, job.data))[0][1:].tolist() == ranks
    assert pruned_to(model, images, Rank(), 2)[1] == [[0, 2]]


def test_rank_breaks_ties_by_energy_and_stops_each_layer_at_its_own_error():
    model = passing_through(4, *passing_through(4), nn.Conv2d(4, 4, 1, bias=False))
    put(model[2].weight, np.diag([1, 1, 1, 10]))
    images = torch.tensor([3.0, 1, 4, 2]).view(1, 4, 1, 1).repeat(8, 1, 1, 1)
    pruned, kept = pruned_to(model, images, Rank(), 6)
    assert kept == [[0, 2, 3], [0, 2, 3]]
    errors = [layer["error"] for layer in pruned.notes["layers"]]
    assert errors == pytest.approx([1 / (9 + 1 + 16 + 4), 1 / (9 + 1 + 16 + 400)])
    assert max(errors) < pruned.notes["error_threshold"] <= (1 + 4) / 30

    # The first layer now loses the channel that the second leans on. That is not held against the second.
    pruned, kept = pruned_to(model, images, Rank(), 5)
    assert kept == [[0, 2], [0, 2, 3]]
    assert [layer["error"] for layer in pruned.notes["layers"]] == pytest.approx([5 / 30, 1 / 426])
