"""Back-propagate through a pass that was only ever meant for inference."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from secateur.calibration.batches import RecordedBatch
from secateur.data import Batch
from secateur.errors import SecateurError, first_line
from secateur.graph import Op, Program, Run
from secateur.graph.rules import RULES, layers
from secateur.graph.tape import aten

# These steps cannot make a finite gradient infinite, and are too many to check for nothing.
_REGULAR = ("Convolution", "Mm", "Add", "NativeBatchNorm", "CudnnBatchNorm", "Relu", "View", "Tap")


class DifferentiableRun(Run):
    def __init__(self, program: Program, batch: Batch) -> None:
        super().__init__(program, batch)
        self._saved: dict[int, list[list[torch.Tensor]]] = defaultdict(list)
        """What the backward pass will need, by storage."""

    def evaluate(self, op: Op, instead: dict[int, torch.Tensor] | None = None) -> list[torch.Tensor]:
        written = [_storage(self[value]) for value in op.written]
        for box in (box for storage in written for box in self._saved.pop(storage, ())):
            box[0] = box[0].clone()

        def save(tensor: torch.Tensor) -> list[torch.Tensor]:
            doomed = len(op.inputs) > 1 and _storage(tensor) in written  # as in `x *= x`
            box = [tensor.detach().clone() if doomed else tensor.detach()]
            self._saved[_storage(box[0])].append(box)
            return box

        if op.name == "detach":  # a change upstream still reaches the output
            op = replace(op, func=aten.alias.default)
        elif RULES.get(op.name) is layers.recurrent:  # cuDNN keeps what backward needs only in training
            op = replace(op, arguments=op.arguments | {"train": True, "dropout": 0.0})
        with _refusing(str(op)), torch.autograd.graph.saved_tensors_hooks(save, lambda box: box[0]):
            if "out" in op.arguments:
                inputs = {name: given for name, given in op.arguments.items() if name != "out"}
                pure = Op(op.func.overloadpacket, inputs, op.outputs, op.source)
                return [self[op["out"]].copy_(super().evaluate(pure, instead)[0])]
            results = super().evaluate(op, instead)
        if len(results) > 1 and op.func.is_view and self.program.tape.is_overwritten(op.inputs[0]):
            # Autograd lets nothing be written through views that were made together.
            whole = self[op.inputs[0]]
            return [whole.as_strided(x.shape, x.stride(), x.storage_offset()) for x in results]
        return results

    def backward(self, probes: list[tuple[torch.Tensor, torch.Tensor]], leaf: torch.Tensor) -> None:
        """Where a step has no derivative, as a root at zero, it passes none on. A NaN would spread."""
        self._saved.clear()
        outputs, seeds = zip(*probes, strict=True)
        waiting, seen = [output.grad_fn for output in outputs], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
                if not node.name().startswith(_REGULAR):
                    node.register_hook(_finite)
        with _refusing("the model"), torch.autograd.set_multithreading_enabled(False):  # hooks use cuBLAS
            torch.autograd.backward(outputs, seeds, inputs=[leaf])


class Tap(torch.autograd.Function):
    """Passes a tensor on, and reports the part of its gradient that comes back this way."""

    @staticmethod
    def forward(ctx, tensor, anchor, report):  # type: ignore[no-untyped-def]
        ctx.report = report
        ctx.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):  # type: ignore[no-untyped-def]
        ctx.report(*ctx.saved_tensors, gradient)
        return gradient, None, None


def hidden_outputs(recorded: RecordedBatch) -> set[int]:
    """Thresholds and argmax hide changes from a gradient. Then the layers that keep all outputs count too."""
    tape = recorded.program.tape
    if not tape.dynamic and any(tape.values[x].is_float and tape.values[x].live for x in tape.outputs):
        return set()
    heads = {tape.ops[layer.op].outputs[0] for layer in recorded.path.layers if not layer.outputs.any()}
    return heads - set(tape.outputs)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _finite(gradients: Any, _: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if x is None else x.nan_to_num(0, 0, 0) for x in gradients)


@contextmanager
def _refusing(place: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SecateurError(
            f"auto cannot back-propagate through {place}: {first_line(error)}; another method may do without"
        ) from error
