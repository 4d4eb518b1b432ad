"""The engine's algebra against brute force."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from secateur.calibration import EngineConfig
from secateur.calibration.patches import Patches
from secateur.calibration.products import gram, moment, product
from secateur.data import Batch
from secateur.graph.record import record
from secateur.importance.obs import Problem
from secateur.reconstruct.regression import RegressionData, _Solver, regress


@given(st.sampled_from([1, 2]), st.sampled_from([0, 1, 70, 2100]), st.sampled_from([1, 9, 300]))
def test_products_equal_plain_ones(groups, rows, columns):
    x, y, w = (
        torch.randn(groups, 2 * rows, columns)[:, ::2],
        torch.randn(groups, rows, 5),
        torch.randn(groups, columns, 5),
    )
    for found, wanted in [(product(x, w), x @ w), (moment(x, y), x.mT @ y), (gram(x), x.mT @ x)]:
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("dual", [False, True])
def test_ridge_solver_equals_stacked_least_squares(dual):
    x, y, ridge = torch.randn(1, 12, 20).double(), torch.randn(1, 12, 3).double(), torch.full((1, 1, 1), 0.7)
    stacked = torch.cat([x[0], ridge[0].sqrt() * torch.eye(20)]), torch.cat([y[0], torch.zeros(20, 3)])
    solver = _Solver(x @ x.mT, ridge, x) if dual else _Solver(x.mT @ x, ridge, None)
    torch.testing.assert_close(solver(x.mT @ y)[0], torch.linalg.lstsq(*stacked).solution, atol=1e-5, rtol=0)


@pytest.mark.parametrize("activation", [None, torch.relu])
def test_regression_finds_planted_weights_through_a_scale_and_a_shortcut(activation):
    x, base, slope = (
        torch.randn(2, 9000, 6) + 1,
        torch.randn(2, 9000, 4),
        torch.tensor([[[2, -1, 0.5, 1]]] * 2),
    )
    weights = torch.randn(2, 6, 4)
    weights -= weights.mean(1, keepdim=True)
    goal = (activation or torch.clone)(base + slope * (x @ weights + 0.3))
    start = weights + 0.1 * torch.randn_like(weights)
    found, shift = regress(
        RegressionData(x, goal, base, slope, 8000), start, activation, intercept=True, config=EngineConfig()
    )
    # Two steps solve a linear problem, but only approach the answer of one with an activation.
    before, after = ((x @ w + b - (x @ weights + 0.3)).norm() for w, b in [(start, 0), (found, shift)])
    assert after < (0.4 if activation else 0.05) * before


def test_regression_keeps_weights_that_held_out_rows_prefer():
    x, weights = torch.randn(1, 40, 8), torch.randn(1, 8, 2)
    goal = x @ weights
    goal[:, :30] += torch.randn(1, 30, 2)
    rows = RegressionData(x, goal, torch.zeros_like(goal), torch.ones(1, 1, 2), 30)
    assert torch.equal(regress(rows, weights, None, intercept=False, config=EngineConfig())[0], weights)


def test_surgeon_scores_equal_the_growth_of_the_least_squares_error():
    x, gradient = (torch.randn(200, 7) @ torch.randn(7, 7)).double(), torch.randn(30, 7).double()

    def damage(gone):
        kept = x[:, [channel for channel in range(7) if channel not in gone]]
        return ((x - kept @ torch.linalg.lstsq(kept, x).solution) @ gradient.T).square().sum().item()

    problem, gone = Problem(torch.linalg.inv(x.T @ x)[None], (gradient.T @ gradient)[None], 1), []
    for removed in ([2], [0, 5], [6]):
        left = [channel for channel in range(7) if channel not in gone]
        assert problem.scores()[left] == pytest.approx([damage([*gone, c]) - damage(gone) for c in left])
        problem.remove(np.array(removed))
        gone += removed


@given(st.sampled_from([(1, 1), (3, 3), (2, 3)]), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2))
def test_patches_times_weights_give_the_convolution(kernel, stride, padding, dilation):
    layer, x = nn.Conv2d(3, 4, kernel, stride, padding, dilation, bias=False), torch.randn(2, 3, 7, 8)
    patches = Patches(record(layer, Batch((x,))).ops[0], x, kernel, share=0.5)
    rows = torch.empty(len(patches.positions), kernel[0] * kernel[1], 3)
    patches.inputs(x, rows)
    found = F.linear(rows.flatten(1), layer.weight.movedim(1, -1).flatten(1))
    torch.testing.assert_close(found, patches.outputs(layer(x), 1))
