"""The moments of the channels x that each consumer takes in: E[x], and C = E[(x − E[x])(x − E[x])ᵀ].

A consumer with nowhere to put a constant gets E[xxᵀ] in place of C.
"""

from collections.abc import Hashable, Iterator
from math import ceil

import numpy as np
import torch

from secateur import distributed
from secateur.calibration import heap
from secateur.calibration.batches import Calibration
from secateur.calibration.products import add_moment, mirrored, require_finite
from secateur.data import Samples
from secateur.graph import Consumer, ExecutionPath, Layer, Run, offsets
from secateur.graph.recurrent import recurrence

_WIDE, _WELL_CONDITIONED = 1024, 0.02


class InputStats:
    """The channels that flow into one consumer, as rows of a table."""

    def __init__(
        self, consumer: Consumer, layer: Layer | None, has_offset: bool, calibration: Calibration
    ) -> None:
        self.dim, self.layer, self.config = consumer.dim, layer, calibration.config
        self.taps = _repeats(consumer.units) if layer is None or layer.groups == 1 else 1
        """A flattened map gives each channel several inputs. They count as positions."""
        self.units = consumer.units[:: self.taps]
        count = len(self.units)
        self.can_compensate = layer is not None and layer.direct and count <= self.config.most_correlated
        """Whether the channels that stay can stand in for those that go."""
        self.centred = self.can_compensate and has_offset
        shape = (count, count) if self.can_compensate else (count,)
        self.rows = 0
        self.mean = torch.zeros(count, device=calibration.device)
        self.covariance = self.mean.new_zeros(shape)
        """The second moment of the channels: about their mean if `centred`, else about zero."""
        self._origin: torch.Tensor | None = None

    def table(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.detach().movedim(self.dim, -1).unflatten(-1, (-1, self.taps)).transpose(-1, -2)
        return rows.reshape(-1, len(self.units)).float()

    def sampled(self, table: torch.Tensor, samples: int) -> torch.Tensor:
        wanted = samples * max(self.config.positions, len(self.units) // 8)
        # An odd stride does not fall into step with a map's rows.
        return table[:: ceil(len(table) / wanted) - 1 | 1 if len(table) > wanted else 1]

    def observe(self, values: torch.Tensor, samples: int) -> None:
        if not len(rows := self.sampled(self.table(values), samples)):
            return
        if self._origin is None:  # moments about a point near the mean lose less to rounding
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self.rows += len(rows)
        self.mean += rows.sum(0)
        add_moment(self.covariance, rows)

    def finish(self) -> None:
        if self.can_compensate:
            self.covariance = mirrored(self.covariance)
        origin = (torch.zeros_like(self.mean) if self._origin is None else self._origin).double()
        own_rows, own_total, self.rows = self.rows, self.mean.double(), sum(distributed.gathered(self.rows))
        mean = distributed.total(own_total + own_rows * origin) / max(self.rows, 1) * self.centred
        # From this process's origin to the mean of all.
        shift = origin - mean
        left, right = torch.stack([shift, own_total]), torch.stack([own_total + own_rows * shift, shift])
        moment = self.covariance.double()
        moment = moment.addmm_(left.T, right) if self.can_compensate else moment + (left * right).sum(0)
        self.mean, self.covariance = mean.float(), distributed.total(moment).div_(max(self.rows, 1)).float()
        require_finite(self.covariance)

    @property
    def shrinkage(self) -> float:
        """How far the covariance is drawn towards its diagonal, for want of rows."""
        assert self.layer is not None
        return len(self.units) // self.layer.groups / max(self.rows, 1) + self.config.damping

    @property
    def dtype(self) -> torch.dtype:
        """To solve in. A wide covariance takes long, and is often shrunk enough for single precision."""
        is_safe = len(self.units) >= _WIDE and self.shrinkage >= _WELL_CONDITIONED
        return torch.float32 if is_safe else torch.float64

    def damped_covariance(self) -> torch.Tensor:
        """It has an inverse."""
        assert self.layer is not None
        covariance = self.covariance.to(self.dtype, copy=True)
        if self.layer.groups > 1:
            group = (
                torch.arange(len(self.units), device=covariance.device) * self.layer.groups // len(self.units)
            )
            covariance *= group[:, None] == group
        variance = covariance.diagonal().clamp_(min=0)
        variance += (variance + self.config.damping * variance.mean() + 1e-20) * self.shrinkage
        return covariance


Statistics = dict[Hashable, InputStats]


def empty_statistics(calibration: Calibration) -> Statistics:
    with_offset, statistics = offsets(calibration.graph), Statistics()
    for path in calibration.graph.paths:
        for key, consumer, layer in keyed_consumers(path):
            if key not in statistics:
                statistics[key] = InputStats(consumer, layer, key in with_offset, calibration)
    return statistics


def collect_statistics(calibration: Calibration, samples: Samples) -> Statistics:
    statistics = empty_statistics(calibration)
    for recorded in calibration.passes(samples, "Gathering statistics"):
        run = Run(recorded.program, recorded.batch)
        for key, consumer, _ in keyed_consumers(recorded.path):
            run.until(consumer.op)
            statistics[key].observe(run[recorded.input_of(consumer)], recorded.batch.size)
    heap.trim()
    for stats in statistics.values():
        stats.finish()
    return statistics


def keyed_consumers(path: ExecutionPath) -> Iterator[tuple[Hashable, Consumer, Layer | None]]:
    """Each consumer, under a key that all uses of one weight share.

    A weight that also serves in another role, as in a tied decoder, cannot change to suit one of them.
    """
    layers = {layer.op: layer for layer in path.layers}
    for consumer in path.consumers:
        layer = layers.get(consumer.op)
        uses = path.tape.users[path.tape.ops[consumer.op]["weight"]] if layer else []
        uses = [
            use for use in uses if path.tape.ops[use].func is not recurrence
        ]  # its feedback stands for it
        if layer and all(use in layers and layers[use].transposed == layer.transposed for use in uses):
            yield layer.weight, consumer, layer
        else:
            yield (path, consumer), consumer, None


def _repeats(units: np.ndarray) -> int:
    """How many times in a row every unit occurs."""
    return int(np.gcd.reduce([*np.flatnonzero(np.diff(units)) + 1, len(units)]))
