from functools import partial

import pytest
import torch
from torch import nn

import secateur


@pytest.fixture
def net():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    ).eval()


@pytest.fixture
def images():
    """Each has a tint of its own, so that the pooled outputs differ."""
    return torch.randn(48, 3, 6, 6) + 2 * torch.randn(48, 3, 1, 1)


@pytest.fixture
def labels(net, images):
    """The network's own answers, once its head is centred so that they vary."""
    with torch.no_grad():
        net[8].bias -= net(images).mean(0)
        return net(images).argmax(1)


@pytest.fixture
def prune(brief_timing):
    """`secateur.prune`, with widths that do not depend on the timing."""
    return partial(secateur.prune, round_to=1, runtime=secateur.Runtime("torch"), device="cpu")
