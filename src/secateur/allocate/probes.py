"""Small networks whose timings show what each kind of work costs in a runtime."""

from collections.abc import Callable

import torch
from torch import nn

Probe = tuple[Callable[[int], nn.Module], int, int]
"""A kind of block, its width, and the side of its map."""


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _unit(inputs: int, outputs: int, kernel: int, *after: nn.Module, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *after)


def basic(width: int) -> nn.Module:
    return _Residual(_unit(width, width, 3, nn.ReLU()), _unit(width, width, 3))


def bottleneck(width: int) -> nn.Module:
    narrow = max(16, width // 4)
    return _Residual(
        _unit(width, narrow, 1, nn.ReLU()), _unit(narrow, narrow, 3, nn.ReLU()), _unit(narrow, width, 1)
    )


def inverted(width: int, activation: type[nn.Module] = nn.ReLU6) -> nn.Module:
    wide = 3 * width
    return _Residual(
        _unit(width, wide, 1, activation()),
        _unit(wide, wide, 3, activation(), groups=wide),
        _unit(wide, width, 1),
    )


def smooth(width: int) -> nn.Module:
    return inverted(width, nn.SiLU)


def probe(block: Callable[[int], nn.Module], width: int, side: int) -> tuple[nn.Module, torch.Tensor]:
    """A stack of such blocks, and an input. Its ends are narrow, as a real network's are."""
    with torch.random.fork_rng(devices=[]):
        blocks = (block(width) for _ in range(3))
        model = nn.Sequential(_unit(3, width, 1, nn.ReLU()), *blocks, nn.AdaptiveAvgPool2d(1))
        return model.eval(), torch.randn(1, 3, side, side)


SURVEY: list[Probe] = [
    *((basic, *size) for size in [(16, 8), (16, 56), (64, 28), (128, 14), (384, 7)]),
    *((bottleneck, *size) for size in [(64, 8), (64, 56), (256, 28), (1024, 7)]),
    *((inverted, *size) for size in [(16, 56), (32, 28), (96, 14), (256, 7)]),
    *((smooth, *size) for size in [(16, 56), (96, 14)]),
]
