"""The inputs that a layer sees at chosen output positions: rows of its least-squares problem."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from secateur.graph import Op

Geometry = Op | dict[str, Any]
"""It gives a convolution's `stride`, `padding` and `dilation`."""


class Patches:
    def __init__(
        self,
        op: Geometry,
        x: torch.Tensor,
        kernel: tuple[int, ...],
        share: float,
        odds: torch.Tensor | None = None,
    ) -> None:
        """Choose this share of the positions, for inputs shaped like `x`. With `odds`, some come up often."""
        self._dim, self._taps = -1 - len(kernel), prod(kernel)
        positions = x.movedim(self._dim, -1).shape[:-1]
        sources = torch.arange(prod(positions), device=x.device).view(positions)
        if kernel:
            sources = _windows(sources, op, kernel)
        self.output_shape = sources.shape[: len(positions)]
        """The layer's output, less its channels."""
        sources = sources.reshape(-1, prod(kernel))
        chance = torch.Generator().manual_seed(len(sources) + x.shape[self._dim])
        count = min(len(sources), max(1, round(share * len(sources))))
        if odds is None:
            chosen = torch.randperm(len(sources), generator=chance)[:count].sort().values
        else:  # systematic sampling, whose counts are as near to the odds as can be
            totals = odds.double().cumsum(0).cpu()
            chosen = torch.searchsorted(totals, (torch.arange(count) + 0.5).double() / count * totals[-1])
        self.positions = chosen.to(x.device)
        sources = sources[self.positions].flatten()
        self._sources, self._padding = sources.clamp(min=0), (sources < 0).nonzero().flatten()

    def inputs(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """As (rows, kernel positions, channels)."""
        out = x.new_empty(len(self.positions), self._taps, x.shape[self._dim]) if out is None else out
        rows = out.flatten(0, 1)
        torch.index_select(_table(x, self._dim), 0, self._sources, out=rows)
        rows.index_fill_(0, self._padding, 0)
        return out

    def outputs(self, y: torch.Tensor, dim: int) -> torch.Tensor:
        return _table(y, dim).index_select(0, self.positions)


def _table(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.movedim(dim, -1).reshape(-1, tensor.shape[dim])


def _windows(sources: torch.Tensor, op: Geometry, kernel: tuple[int, ...]) -> torch.Tensor:
    """Slide the convolution's window over a map of input positions. Padding reads as -1."""

    def each(name: str) -> list[int]:
        given = op[name]
        return (given * len(kernel))[: len(kernel)]

    reach = [dilation * (size - 1) for dilation, size in zip(each("dilation"), kernel, strict=True)]
    if isinstance(op["padding"], str):
        sides = [(far // 2, far - far // 2) if op["padding"] == "same" else (0, 0) for far in reach]
    else:
        sides = [(amount, amount) for amount in each("padding")]
    first = sources.ndim - len(kernel)
    sources = F.pad(sources, [amount for pair in reversed(sides) for amount in pair], value=-1)
    for dim, (far, stride, dilation) in enumerate(zip(reach, each("stride"), each("dilation"), strict=True)):
        sources = sources.unfold(first + dim, far + 1, stride)[..., ::dilation]
    return sources
