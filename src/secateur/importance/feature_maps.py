"""The rank of the maps that each layer takes in (as in Lin et al. 2020), and its error without some.

error = ‖layer's output after the cuts so far − original's‖² / ‖original's‖²
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from secateur import distributed
from secateur.calibration import Calibration, RecordedBatch
from secateur.graph import Consumer, Graph, Group, Run

_COMPARED = 1 << 17  # elements of one layer's output for one batch


def ranks_and_energies(calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """For each unit, the mean matrix rank and the mean square of its maps, where layers read them."""
    totals = torch.zeros(3, len(calibration.graph.owners), dtype=torch.float64, device=calibration.device)
    for recorded in calibration.passes(calibration.samples, "Ranking feature maps"):
        run, seen = Run(recorded.program, recorded.batch), set()
        for consumer in sorted(recorded.path.consumers, key=lambda consumer: consumer.op):
            if consumer.value in seen:
                continue
            seen.add(consumer.value)
            run.until(consumer.op)
            maps = _as_matrices(run[recorded.input_of(consumer)], consumer.dim)
            ranks = torch.linalg.matrix_rank(maps)
            figures = torch.stack([ranks, maps.square().mean((2, 3)), torch.ones_like(ranks)])
            totals.index_add_(1, torch.from_numpy(consumer.units).to(maps.device), figures.sum(2).double())
    rank, energy, maps_seen = distributed.total(totals).cpu().numpy()
    return rank / maps_seen.clip(1), energy / maps_seen.clip(1)


class Reconstruction:
    """Compares layers' outputs, as groups lose channels, with the original's. Nothing is cut."""

    def __init__(self, calibration: Calibration) -> None:
        self.graph, self._device = calibration.graph, calibration.device
        self._batches = [_Batch(recorded, self.graph) for recorded in calibration.passes(calibration.samples)]
        self._length = max(len(path.tape.ops) for path in self.graph.paths)

    def sweep(self) -> Iterator[Group]:
        """The groups, in the order that layers first read them. Those that are settled stay cut."""
        self._stays = np.ones(len(self.graph.owners), bool)
        for batch in self._batches:
            batch.restart()
        first = {g: r.op for r in self.graph.path.consumers[::-1] for g in self.graph.groups_on(r.units)}
        for group in sorted(self.graph.groups, key=lambda group: first.get(group, self._length)):
            if group in first:
                for batch in self._batches:
                    batch.advance(group, self._stays)
            yield group

    def settle(self, group: Group, kept: np.ndarray) -> None:
        self._stays &= self.graph.survivors({group: kept})

    def error(self, group: Group, kept: np.ndarray) -> float:
        """The largest relative squared error among the layers that read the group which the sweep is at."""
        sums = torch.zeros(len(self.graph.paths), self._length, 2, dtype=torch.float64, device=self._device)
        stays = self._stays & self.graph.survivors({group: kept})
        for batch in self._batches:
            for op, output, wanted in batch.outputs(group, stays):
                sums[batch.path, op] += torch.stack([output - wanted, wanted]).square().sum(1)
        error, energy = distributed.total(sums).unbind(-1)
        return float((error / energy.clamp(min=1e-30)).max())


class _Batch:
    def __init__(self, recorded: RecordedBatch, graph: Graph) -> None:
        self._one, self.path = recorded, graph.paths.index(recorded.path)
        self._consumers: dict[int, list[Consumer]] = defaultdict(list)
        self._ops: dict[Group, list[int]] = defaultdict(list)
        for consumer in recorded.path.consumers:
            self._consumers[consumer.op].append(consumer)
            for group in graph.groups_on(consumer.units):
                self._ops[group].append(consumer.op)
        everything = np.ones(len(graph.owners), bool)
        self.restart()
        self._wanted = {
            op: _sampled(output)
            for op, output in self._steps(self._run, everything, max(self._consumers) + 1)
            if op in self._consumers
        }

    def restart(self) -> None:
        self._run = Run(self._one.program, self._one.batch)

    def advance(self, group: Group, stays: np.ndarray) -> None:
        """What comes before the group's first consumer is settled, so trials need not repeat it."""
        for _ in self._steps(self._run, stays, min(self._ops[group], default=0)):
            pass

    def outputs(self, group: Group, stays: np.ndarray) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        for op, output in self._steps(self._run.fork(), stays, max(self._ops[group], default=-1) + 1):
            if op in self._ops[group]:
                yield op, _sampled(output), self._wanted[op]

    def _steps(self, run: Run, stays: np.ndarray, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        while (op := run.next_op) is not None and op < end:
            masked: dict[int, torch.Tensor] = {}
            for consumer in self._consumers.get(op, ()):
                if not (mask := stays[consumer.units]).all():
                    value = self._one.input_of(consumer)
                    x = masked.get(value, run[value]).movedim(consumer.dim, -1)
                    masked[value] = (x * torch.from_numpy(mask).to(x)).movedim(-1, consumer.dim)
            for output in run.step(masked)[:1]:
                yield op, output


def _as_matrices(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """(channels, maps, rows, columns). A vector's element is a 1×1 map, and a sequence a single row."""
    maps = tensor.movedim(dim, 0).float()
    while maps.ndim < 4:
        maps = maps.unsqueeze(min(2, maps.ndim))
    return maps.flatten(1, -3)


def _sampled(output: torch.Tensor) -> torch.Tensor:
    if output.numel() <= _COMPARED:
        return output.flatten().float().clone()
    places = torch.randint(output.numel(), (_COMPARED,), generator=torch.Generator().manual_seed(0))
    return output.take(places.to(output.device)).float()
