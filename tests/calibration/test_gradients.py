"""Damage in models whose forward pass is sound but awkward to differentiate."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jobs import prepare
from torch import nn

import secateur
from secateur.calibration import Calibration, collect_curvature
from secateur.importance.damage import damage_curves, uncorrelated_terms
from secateur.methods import Auto


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def images(count=32):
    return torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))


def curves(*last, data=None, judged_on=None):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 6, 1, bias=False), nn.ELU()
    model = nn.Sequential(*layers, nn.Conv2d(6, 4, 1, bias=False), *last)
    job = prepare(model, images() if data is None else data, Auto(), device="cpu")
    calibration = Calibration(job.model, job.graph, job.splits.train)
    statistics, curvatures = collect_curvature(calibration, job.task, job.splits.train)
    terms = uncorrelated_terms(job.graph, curvatures, [np.arange(group.size) for group in job.graph.groups])
    other = job if judged_on is None else prepare(model, judged_on, Auto(), device="cpu")
    return np.concatenate(damage_curves(calibration, job.task, other.splits.train, statistics, terms))


def decoded(x):
    y = x.sigmoid()
    return torch.cat([y[:, :2] + 1, y[:, 2:] ** 2], 1)


def by_assignment(x):
    y = x.sigmoid()
    y[:, 2:] = y[:, 2:] ** 2
    y[:, :2] += 1
    return y


def by_methods(x):
    x.sigmoid_()[:, 2:].pow_(2)
    x[:, :2].add_(1)
    return x


def through_parts(x):
    y = x.sigmoid()
    centre, size = y.chunk(2, 1)
    centre += 1
    size *= size
    return y


def into_an_output(x):
    y = x.sigmoid()
    torch.add(y[:, :2], 1, out=y[:, :2])
    torch.pow(y[:, 2:], 2, out=y[:, 2:])
    return y


def detached(x):
    return decoded(x.detach())


@pytest.mark.parametrize("decode", [by_assignment, by_methods, through_parts, into_an_output, detached])
def test_the_way_of_decoding_does_not_change_the_damage(decode):
    wanted = curves(Then(decoded))
    assert wanted.max() > 0
    assert curves(Then(decode)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    "length",
    [
        lambda x: x.square().sum(1, keepdim=True).sqrt(),
        lambda x: (x * x).sum(1, keepdim=True) ** 0.5,
        lambda x: (x.square().sum(1, keepdim=True).log() / 2).exp(),
    ],
)
def test_a_pixel_without_a_derivative_spoils_no_other(length):
    data = images()
    data[:, :, :3, :3] = 0
    # PyTorch's own norm has a gradient of zero at zero.
    wanted = curves(Then(lambda x: x.norm(dim=1, keepdim=True)), data=data)
    convolutions = slice(9 + 7)  # the last group's own curve depends on how the length is written
    assert curves(Then(length), data=data)[convolutions] == pytest.approx(wanted[convolutions], rel=1e-3)


def test_an_overflow_that_only_the_second_samples_meet_is_refused():
    huge = images()
    huge[5] *= 1e5
    with pytest.raises(secateur.SecateurError, match="NaN or infinity"):
        curves(Then(torch.exp), nn.Conv2d(4, 4, 1), Then(torch.tanh), judged_on=huge)


def test_an_operator_without_a_derivative_is_refused_in_a_line():
    with pytest.raises(secateur.SecateurError, match=r"cannot back-propagate .*floor_divide"):
        curves(Then(lambda x: x + x // 0.1))


def twinned(*layers):
    """Channel 2i+1 repeats channel 2i in every hidden layer, so half of them can go for nothing."""
    model = nn.Sequential(*layers).eval()
    for parameter in model[:-1].parameters():
        parameter.data[1::2] = parameter.data[::2]
    return model


def unit(inputs, outputs, shift=0.0):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    convolution.bias.data += shift
    return nn.Sequential(convolution, nn.ReLU())


@pytest.mark.parametrize(
    ("build", "round_to"),
    [
        (lambda: [unit(3, 16), unit(16, 16), nn.Conv2d(16, 4, 1), Then(by_assignment)], None),
        (
            lambda: [
                unit(3, 16),
                unit(16, 16, -0.3),
                Then(lambda x: x / (x.square().sum(1, True).sqrt() + 1e-8)),
                unit(16, 16),
                nn.Conv2d(16, 4, 1),
            ],
            None,
        ),
        (
            lambda: [
                unit(3, 32),
                unit(32, 32),
                unit(32, 32),
                Then(lambda x: (x * x.roll(1, 3)).mean(1, True)),
                unit(1, 8),
                nn.Conv2d(8, 1, 1),
            ],
            4,
        ),
        (
            lambda: [
                unit(3, 16),
                nn.Conv2d(16, 32, 1),
                nn.PReLU(32),
                nn.Conv2d(32, 32, 6, groups=32),
                nn.Flatten(),
                nn.Linear(32, 16),
                Then(F.normalize),
                nn.Linear(16, 4),
            ],
            None,
        ),
    ],
    ids=["decoded in place", "dead pixels", "correlation", "embedding"],
)
@torch.no_grad()
def test_planted_twins_go_without_harm(build, round_to, brief_timing):
    model, fresh = twinned(*build()), images(33)
    result = secateur.prune(
        model, images(256), keep_macs=0.7, round_to=round_to, runtime=secateur.Runtime("torch")
    )
    wanted = model(fresh)
    assert (result.model(fresh) - wanted).norm() < 0.03 * (wanted - wanted.mean(0)).norm()
    assert "NaN" not in json.dumps(result.report["method"])
