"""Second moments of the channels that each reader takes in, and of the output's gradient there."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from math import ceil

import numpy as np
import torch

from secateur import distributed
from secateur.data import Samples
from secateur.engine import heap
from secateur.engine.calibration import Calibration, Pass
from secateur.engine.gradients import DifferentiableRun, Tap, judged_values
from secateur.engine.products import add_lower_gram, mirrored
from secateur.engine.weights import offsets
from secateur.errors import SecateurError
from secateur.graph import Layer
from secateur.graph.parts import Reader, Route
from secateur.graph.replay import Run
from secateur.progress import track

MAX_CORRELATED = 8192
"""A reader of more channels than this has no covariance matrix, only variances."""
_POSITIONS = 32
"""Rows from each sample, at least."""
LEAST_CLASSES = 5
COMMON_SHARE = 0.9
"""How much of a shift of all scores is overlooked. Not all, since the output may not be scores."""
_TEMPERATURE = 2.0
"""In standard deviations of the scores."""


class Inflow:
    """The channels that flow into one reader, as rows of a table."""

    def __init__(self, reader: Reader, layer: Layer | None, has_offset: bool, device: torch.device) -> None:
        self.dim, self.layer = reader.dim, layer
        self.taps = _repeats(reader.units) if layer is None or layer.groups == 1 else 1
        """A flattened map gives each channel several inputs. They count as positions."""
        self.units = reader.units[:: self.taps]
        count = len(self.units)
        self.mends = layer is not None and layer.direct and count <= MAX_CORRELATED
        """Whether the channels that stay can stand in for those that go."""
        self.centred = self.mends and has_offset
        shape = (count, count) if self.mends else (count,)
        self.rows = 0
        self.mean = torch.zeros(count, device=device)
        self.spread = torch.zeros(shape, device=device)
        """The second moment of the channels: about their mean if `centred`, else about zero."""
        self.influence = torch.zeros(shape, device=device)
        """The second moment of the gradient, summed over positions."""
        self._origin: torch.Tensor | None = None

    def table(self, tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.detach().movedim(self.dim, -1).unflatten(-1, (-1, self.taps)).transpose(-1, -2)
        return rows.reshape(-1, len(self.units)).float()

    def observe(self, values: torch.Tensor, gradient: torch.Tensor | None, samples: int) -> None:
        table = self.table(values)
        wanted = samples * max(_POSITIONS, len(self.units) // 8)
        # An odd stride does not fall into step with a map's rows.
        chosen = slice(None, None, ceil(len(table) / wanted) - 1 | 1 if len(table) > wanted else 1)
        if not len(rows := table[chosen]):
            return
        if self._origin is None:  # moments about a point near the mean lose less to rounding
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self.rows += len(rows)
        self.mean += rows.sum(0)
        _add_moment(self.spread, rows)
        if gradient is not None:
            _add_moment(self.influence, self.table(gradient)[chosen], len(table) / len(rows))

    def finish(self) -> None:
        if self.mends:
            self.spread, self.influence = mirrored(self.spread), mirrored(self.influence)
        outer = torch.outer if self.mends else torch.mul
        origin = torch.zeros_like(self.mean) if self._origin is None else self._origin
        origin, total = origin.double(), self.mean.double()
        raw = self.spread + outer(origin, total) + outer(total + self.rows * origin, origin)
        total = distributed.total(total + self.rows * origin)
        self.rows = sum(distributed.gathered(self.rows))
        mean = total / max(self.rows, 1) * self.centred
        self.mean = mean.float()
        self.spread = (distributed.total(raw) / max(self.rows, 1) - outer(mean, mean)).float()
        distributed.total(self.influence)
        require_finite(self.spread, self.influence)

    def covariance(self) -> torch.Tensor:
        """`spread`, shrunk towards its diagonal as far as the rows are too few, so that it has an inverse."""
        assert self.layer is not None
        per_group = len(self.units) // self.layer.groups
        group = torch.arange(len(self.units), device=self.spread.device) // per_group
        covariance = self.spread.double() * (group[:, None] == group)
        variance = covariance.diagonal().clamp_(min=0)
        variance += (variance + 1e-3 * variance.mean() + 1e-20) * (per_group / max(self.rows, 1) + 1e-3)
        return covariance

    def lighten(self) -> None:
        """Let go of the matrices that a repair does not need."""
        del self.influence
        vars(self).pop("precision", None)

    @cached_property
    def precision(self) -> torch.Tensor:
        return torch.cholesky_inverse(torch.linalg.cholesky(self.covariance())).float()


Inflows = dict[Hashable, Inflow]
Watcher = Callable[[Inflow, torch.Tensor, torch.Tensor | None], None]


def require_finite(*statistics: torch.Tensor) -> None:
    if not all(x.isfinite().all() for x in statistics):
        raise SecateurError("the model gives NaN or infinity on this data")


def gather(calibration: Calibration, samples: Samples, *, gradients: bool) -> Inflows:
    graph = calibration.graph
    with_offset = offsets(graph)
    inflows: Inflows = {}
    for route in graph.routes:
        for key, reader, layer in _readers(route):
            if key not in inflows:
                inflows[key] = Inflow(reader, layer, key in with_offset, calibration.device)
    count = len(samples.spans(calibration.batch_size))
    for one in track(calibration.passes(samples), "Gathering statistics", count):
        watch(one, inflows, partial(Inflow.observe, samples=one.batch.size), gradients=gradients)
    heap.trim()
    for inflow in inflows.values():
        inflow.finish()
    return inflows


def watch(one: Pass, inflows: Inflows, watcher: Watcher, *, gradients: bool = True) -> None:
    """Show `watcher` each reader's input, and the gradient of a random projection of the model's output.

    The square of such a projection is, on average, the squared length of the whole output.
    """
    readers: dict[int, list[tuple[Inflow, Reader]]] = {}
    for key, reader, _ in _readers(one.route):
        readers.setdefault(reader.op, []).append((inflows[key], reader))
    tape, judged = one.program.tape, judged_values(one)
    anchor = torch.zeros((), requires_grad=True)
    outputs, inner = [], judged - set(tape.outputs)
    with torch.set_grad_enabled(gradients):
        run = (DifferentiableRun if gradients else Run)(one.program, one.batch)
        for index, op in enumerate(tape.ops):
            own: dict[int, torch.Tensor] = {}
            for inflow, reader in readers.get(index, ()):
                value = one.input_of(reader)
                if gradients:
                    own[value] = Tap.apply(own.get(value, run[value]), anchor, partial(watcher, inflow))
                else:
                    watcher(inflow, run[value], None)
            outputs += [x.clone() for v, x in zip(op.outputs, run.step(own), strict=True) if v in inner]
        outputs += [run[value] for value in sorted(judged - inner)]  # after any writes to them
        outputs = [output for output in outputs if output.requires_grad and output.numel()]
        if outputs and isinstance(run, DifferentiableRun):
            noise = torch.Generator(outputs[0].device).manual_seed(one.seed)
            run.backward(outputs, [_direction(x.detach(), noise) for x in outputs], anchor)


def _direction(output: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
    """Random signs, scaled so that each output weighs the same whatever its size and units."""
    signs = torch.empty_like(output).bernoulli_(generator=noise).mul_(2).sub_(1)
    if output.ndim == 2 and output.shape[1] >= LEAST_CLASSES and output.isfinite().all():
        # Among class scores the high ones matter most, and a shift of them all hardly matters.
        shares = (output / (_TEMPERATURE * output.std(1, keepdim=True) + 1e-12)).softmax(1)
        signs *= (shares * output.shape[1]).sqrt()
        signs -= COMMON_SHARE * shares * signs.sum(1, keepdim=True)
    finite = output.nan_to_num(0, 0, 0)
    energy = (finite - finite.mean() * (finite.numel() > 1)).square().sum() / len(torch.atleast_1d(output))
    return signs * output.isfinite() / (energy.sqrt() + 1e-12)


def _readers(route: Route) -> list[tuple[Hashable, Reader, Layer | None]]:
    """Each reader, under a key that all uses of one weight share."""
    layers = {layer.op: layer for layer in route.layers}
    return [
        (layer.weight if layer else (route, reader), reader, layer)
        for reader in route.readers
        for layer in [layers.get(reader.op)]
    ]


def _repeats(units: np.ndarray) -> int:
    """How many times in a row every unit occurs."""
    return int(np.gcd.reduce([*np.flatnonzero(np.diff(units)) + 1, len(units)]))


def _add_moment(moment: torch.Tensor, rows: torch.Tensor, weight: float = 1) -> None:
    if moment.ndim == 2:
        add_lower_gram(moment, rows, weight)
    else:
        moment += weight * rows.square().sum(0)
