"""A model and its calibration samples, ready to be replayed."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import torch
from torch import nn

from secateur import distributed
from secateur.calibration.config import DEFAULTS, EngineConfig
from secateur.calibration.views import View
from secateur.data import Batch, Samples
from secateur.errors import SecateurError, first_line
from secateur.graph import Consumer, ExecutionPath, Graph, Program, copy_of, set_mode
from secateur.graph.record import record
from secateur.progress import track

# On a CPU, a tensor past the allocator's 32 MiB is mapped afresh each time, which costs more than the maths.
_LARGEST_CPU_TENSOR = 30 << 20
_LARGEST_BATCH = {"cpu": 64, "cuda": 256}
_MOST_CUDA_BYTES = 3 << 30
"""With this limit, the batches, and so the plan, depend on the free memory only when it is scarce."""


@dataclass(frozen=True)
class RecordedBatch:
    batch: Batch
    path: ExecutionPath
    program: Program
    number: int
    """Its place among the batches of all processes. Its other views have the same."""
    seed: int

    def input_of(self, consumer: Consumer) -> int:
        """As this batch's own tape numbers it."""
        place = self.path.tape.ops[consumer.op].inputs.index(consumer.value)
        return self.program.tape.ops[consumer.op].inputs[place]


class Calibration:
    def __init__(
        self,
        model: nn.Module,
        graph: Graph,
        samples: Samples,
        config: EngineConfig = DEFAULTS,
        views: Sequence[View] = (),
    ) -> None:
        """`model` is float32, and `samples` are in random order. A pass sees them in each of `views` too."""
        self.views = [copy.copy, *views]
        self.original, self.graph, self.samples, self.config = model, graph, samples, config
        # Only the weights that change their layout take memory of their own.
        self.model = for_replay(
            copy_of(model, {id(x): nn.Parameter(x.data, False) for x in model.parameters()})
        )
        self.device = next(model.parameters()).device
        self._unreached = dict(model.named_parameters()).keys() - graph.tensors.keys()
        self._programs: dict[Any, Program] = {}
        self.batch_size = self._batch_size()

    def passes(self, samples: Samples, activity: str | None = None) -> Iterator[RecordedBatch]:
        """This process's batches, less any that take a way through the model that the graph has not seen."""
        batches = (
            view(batch.to(self.device)) for view in self.views for batch in samples.batches(self.batch_size)
        )
        spans = list(product(range(len(self.views)), samples.spans(self.batch_size)))
        for (view, span), batch in zip(track(spans, activity) if activity else spans, batches, strict=True):
            program = self._program(batch)
            if (failure := program.tape.failure) and not program.tape.dynamic:
                raise SecateurError(
                    f"the model fails on some samples: {failure[0]}: {first_line(failure[1])}"
                )
            if unknown := {x.name for x in program.tape.values if x.name} & self._unreached:
                raise SecateurError(
                    f"only some samples reach {min(unknown)}, so no cut can be proved to suit it; "
                    "prune the model's branches separately"
                )
            for path in self.graph.paths:
                if path.tape.outline == program.tape.outline and not program.tape.failure:
                    number = span.start // (span.stop - span.start)
                    yield RecordedBatch(
                        batch, path, program, number, int(samples.indices[span.start]) + (view << 24)
                    )
                    break

    def _program(self, batch: Batch) -> Program:
        key = batch.signature
        program = self._programs.get(key) or Program(record(self.model, batch))
        if not program.tape.dynamic:
            self._programs[key] = program
        return program

    def _batch_size(self) -> int:
        tape, kind = self.graph.path.tape, self.device.type
        if tape.dynamic:  # such models loop over the batch
            return self.graph.batch_size
        fitting = min(distributed.gathered(samples_that_fit(self.graph, self.device)))
        # Small sets still need several batches, to hold some out and to share them between processes.
        most = min(_LARGEST_BATCH.get(kind, 64), len(self.samples) // 4)
        size = max(1, min(1 << max(0, fitting.bit_length() - 1), most))
        same_way = self._program(self.samples.example(size).to(self.device)).tape.outline == tape.outline
        return size if same_way else self.graph.batch_size


def samples_that_fit(graph: Graph, device: torch.device) -> int:
    """In one forward and backward pass."""
    values = (value for value in graph.path.tape.values if value.live and value.base is None)
    sizes = [4 * prod(value.shape) / graph.batch_size for value in values]
    if device.type != "cuda":
        return int(_LARGEST_CPU_TENSOR / max(sizes))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Backward may keep every activation. The rest is for gradients, statistics and cuDNN's workspace.
    return int(min((torch.cuda.mem_get_info(device)[0] + cached) / 3, _MOST_CUDA_BYTES) / sum(sizes))


def for_replay(model: nn.Module) -> nn.Module:
    """Put the model's weights in the layout that replays use. Its own `forward` may then refuse them."""
    for module in model.requires_grad_(False).modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return set_mode(model, training=False)
