"""Factories for the command line to build. A test may have them signal their own process in mid-training."""

import os
import signal

from torch import nn

from secateur.train import Checkpoints

if os.environ.get("SIGNAL") == "SIGKILL":  # a process of its own, too short-lived for the usual interval
    Checkpoints.due = True


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 12, 3, padding=1), norm(12), nn.ReLU()),
            *(nn.Conv2d(12, 16, 3, 2, padding=1), norm(16), nn.ReLU()),
        )
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        features = self.body(x)
        if features.requires_grad and "STEPS" in os.environ:
            features.register_hook(count_step)
        return self.head(features.mean((2, 3)))


def count_step(_):
    os.environ["STEPS"] = str(steps := int(os.environ["STEPS"]) + 1)
    if os.environ.get("SIGNAL_AT") == str(steps):
        signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])


def without_norm():
    return Net(nn.Identity)


def grey():
    return nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten(), nn.Linear(4, 10))


def segmenter():
    print("a factory may print")
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 1))
