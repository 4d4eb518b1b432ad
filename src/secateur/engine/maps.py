"""The feature maps that flow into each layer: their rank, and how its output changes without some."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from secateur import distributed
from secateur.engine.calibration import Calibration, Pass
from secateur.graph import Graph, Group
from secateur.graph.parts import Reader
from secateur.graph.replay import Run
from secateur.progress import track

_COMPARED = 1 << 17  # elements of one layer's output for one batch


def ranks_and_energies(calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """For each unit, the mean matrix rank and the mean square of its maps, where layers read them."""
    totals = torch.zeros(3, len(calibration.graph.owners), dtype=torch.float64, device=calibration.device)
    count = len(calibration.samples.spans(calibration.batch_size))
    for one in track(calibration.passes(calibration.samples), "Ranking feature maps", count):
        run, seen = Run(one.program, one.batch), set()
        for reader in sorted(one.route.readers, key=lambda reader: reader.op):
            if reader.value in seen:
                continue
            seen.add(reader.value)
            run.until(reader.op)
            maps = _as_matrices(run[one.input_of(reader)], reader.dim)
            ranks = torch.linalg.matrix_rank(maps)
            figures = torch.stack([ranks, maps.square().mean((2, 3)), torch.ones_like(ranks)])
            totals.index_add_(1, torch.from_numpy(reader.units).to(maps.device), figures.sum(2).double())
    rank, energy, maps_seen = distributed.total(totals).cpu().numpy()
    return rank / maps_seen.clip(1), energy / maps_seen.clip(1)


class Reconstruction:
    """Compares layers' outputs, as groups lose channels, with the original's. Nothing is cut."""

    def __init__(self, calibration: Calibration) -> None:
        self.graph, self._device = calibration.graph, calibration.device
        self._batches = [_Batch(one, self.graph) for one in calibration.passes(calibration.samples)]
        self._length = max(len(route.tape.ops) for route in self.graph.routes)

    def sweep(self) -> Iterator[Group]:
        """The groups, in the order that layers first read them. Those that are settled stay cut."""
        self._stays = np.ones(len(self.graph.owners), bool)
        for batch in self._batches:
            batch.restart()
        first = {g: r.op for r in self.graph.route.readers[::-1] for g in self.graph.groups_on(r.units)}
        for group in sorted(self.graph.groups, key=lambda group: first.get(group, self._length)):
            if group in first:
                for batch in self._batches:
                    batch.advance(group, self._stays)
            yield group

    def settle(self, group: Group, kept: np.ndarray) -> None:
        self._stays &= self.graph.survivors({group: kept})

    def error(self, group: Group, kept: np.ndarray) -> float:
        """The largest relative squared error among the layers that read the group which the sweep is at."""
        sums = torch.zeros(len(self.graph.routes), self._length, 2, dtype=torch.float64, device=self._device)
        stays = self._stays & self.graph.survivors({group: kept})
        for batch in self._batches:
            for op, output, wanted in batch.outputs(group, stays):
                sums[batch.route, op] += torch.stack([output - wanted, wanted]).square().sum(1)
        error, energy = distributed.total(sums).unbind(-1)
        return float((error / energy.clamp(min=1e-30)).max())


class _Batch:
    def __init__(self, one: Pass, graph: Graph) -> None:
        self._one, self.route = one, graph.routes.index(one.route)
        self._readers: dict[int, list[Reader]] = defaultdict(list)
        self._ops: dict[Group, list[int]] = defaultdict(list)
        for reader in one.route.readers:
            self._readers[reader.op].append(reader)
            for group in graph.groups_on(reader.units):
                self._ops[group].append(reader.op)
        everything = np.ones(len(graph.owners), bool)
        self.restart()
        self._wanted = {
            op: _sampled(output)
            for op, output in self._steps(self._run, everything, max(self._readers) + 1)
            if op in self._readers
        }

    def restart(self) -> None:
        self._run = Run(self._one.program, self._one.batch)

    def advance(self, group: Group, stays: np.ndarray) -> None:
        """What comes before the group's first reader is settled, so trials need not repeat it."""
        for _ in self._steps(self._run, stays, min(self._ops[group], default=0)):
            pass

    def outputs(self, group: Group, stays: np.ndarray) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        trial = copy.copy(self._run)
        trial.values = copy.deepcopy(trial.values)  # some operators write in place
        for op, output in self._steps(trial, stays, max(self._ops[group], default=-1) + 1):
            if op in self._ops[group]:
                yield op, _sampled(output), self._wanted[op]

    def _steps(self, run: Run, stays: np.ndarray, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        while (op := run.next_op) is not None and op < end:
            masked: dict[int, torch.Tensor] = {}
            for reader in self._readers.get(op, ()):
                if not (mask := stays[reader.units]).all():
                    value = self._one.input_of(reader)
                    x = masked.get(value, run[value]).movedim(reader.dim, -1)
                    masked[value] = (x * torch.from_numpy(mask).to(x)).movedim(-1, reader.dim)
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
