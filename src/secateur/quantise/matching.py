"""Which values of a recorded pass an ONNX graph's tensors are. Exporters keep no names, so go by contents."""

from collections import defaultdict
from collections.abc import Collection

import torch

from secateur.backends import Flat
from secateur.backends.onnx_runtime import open_session
from secateur.calibration import Calibration
from secateur.graph import Program, Run
from secateur.graph.record import record
from secateur.quantise.float_graph import FloatGraph

_COMPARED = 1024
_TOLERANCE = 2e-3


@torch.no_grad()
def match(
    graph: FloatGraph, names: Collection[str], flat: Flat, calibration: Calibration
) -> dict[str, list[int]]:
    """For each name, the values with its contents, the earliest first. A view has those of its base."""
    example, own = flat.example.to(calibration.device), calibration.graph.path.tape
    tape, by_size = record(calibration.model, example), defaultdict(list)
    run = Run(Program(tape), example)

    def note(values: list[int], tensors: list[torch.Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if own.values[value].live and own.values[value].is_float:
                by_size[tensor.numel()].append((value, _sample(tensor)))

    note(own.inputs, example.inputs)
    for op in own.ops:
        note(op.outputs, run.step())

    session = open_session(
        graph.serialised(graph.nodes, graph.constants, list(names)), torch.get_num_threads()
    )
    given = dict(zip(flat.input_names(), flat.example.inputs, strict=True))
    tensors = session.run(None, {x.name: given[x.name].numpy(force=True) for x in session.get_inputs()})
    samples = ((name, x.size, _sample(torch.from_numpy(x))) for name, x in zip(names, tensors, strict=True))
    return {
        name: [
            value for value, other in by_size[size] if (other - sample).norm() <= _TOLERANCE * sample.norm()
        ]
        for name, size, sample in samples
    }


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.zeros(_COMPARED)
    picks = torch.randint(tensor.numel(), (_COMPARED,), generator=torch.Generator().manual_seed(0))
    return tensor.take(picks.to(tensor.device)).float().cpu()
