"""Tiny networks and data for the methods' tests."""

import numpy as np
import torch
from jobs import prepare, pruned_by
from torch import nn

from secateur.allocate import Target, cost
from secateur.data import as_samples
from secateur.methods import FPGM, L1, Adaptive, Cluster, Rank, Similarity, Slimming
from secateur.train import Training, fit


def block(inputs, outputs, kernel=3, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 0.2, 1)
    return nn.Sequential(conv, norm, nn.ReLU(inplace=True))


def head(inputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 3))


def chain(*widths, kernel=3):
    blocks = (block(a, b, kernel) for a, b in zip((3, *widths), widths, strict=False))
    return nn.Sequential(*blocks, head(widths[-1])).eval()


class Mixed(nn.Module):
    """A residual stream, depthwise, grouped and transposed convolutions, a concatenation and a flatten."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 8)
        self.inverted = nn.Sequential(block(8, 12, 1), block(12, 12, groups=12), block(12, 8, 1))
        self.grouped = nn.Sequential(block(8, 16, 1), block(16, 16, groups=2))
        self.up = nn.ConvTranspose2d(24, 8, 2, 2)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.classifier = nn.Sequential(nn.Linear(32, 12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.inverted(x)
        x = self.up(torch.cat([x, self.grouped(x)], 1)).relu()
        return self.classifier(self.pool(x).flatten(1))


def labelled(count=32, seed=0):
    """The label is the brightest colour."""
    noise = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    images = torch.randn(count, 3, 6, 6, generator=noise) + 2 * torch.eye(3)[labels, :, None, None]
    return images, labels


def trained(model):
    fit(model, as_samples(labelled(), model), Training(40, augment=False))
    return model


def quick_methods(**shared):
    return [
        Adaptive(step=0.4, least_step=0.2, tolerance=0.2, **shared),
        Adaptive(step=0.4, least_step=0.2, tolerance=0.2, compensation_steps=1, **shared),
        Rank(samples=8, **shared),
        Cluster(layer_steps=1, **shared),
        Slimming(sparse_epochs=2, **shared),
        Similarity(sparse_epochs=2, **shared),
        L1(**shared),
        FPGM(**shared),
    ]


def job_and_target(model, data, method, channels, **options):
    job = prepare(
        model, data, method, **{"epochs": 0, "device": "cpu", "least_val": "val" in options} | options
    )
    return job, Target(job.graph, cost.channels(job.graph), channels)


def pruned_to(model, data, method, channels, **options):
    """The result with so many channels left, and the kept channels of each group."""
    job, target = job_and_target(model, data, method, channels, **options)
    pruned = pruned_by(method, job, target)
    return pruned, [np.asarray(pruned.selection[group]).tolist() for group in job.graph.groups]


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
