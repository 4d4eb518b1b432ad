"""A model as exporters want it: tensors in, tensors out."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur.data import Batch, tensors_in
from secateur.errors import SecateurError, first_line
from secateur.graph import evaluating, plain_copy, set_mode
from secateur.wording import numbered

_GROWTHS = ((32, 64), (5, 3))


class Flat(nn.Module):
    """A copy on the CPU. Without its own output types, an export needs none of the model's source.

    It takes and gives float32, whatever the `dtype` in which it computes.
    """

    def __init__(self, model: nn.Module, example: Batch, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        model, self.dtype = plain_copy(model).to("cpu"), dtype
        self.model = model.half() if dtype == torch.float16 else model.float()
        self.example = example.to(torch.device("cpu"))
        self.eval()

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def train(self, mode: bool = True) -> Flat:
        """Exporters call this, and must not reach a `train` of the model's that does something else."""
        self.training = mode
        set_mode(self.model, training=mode)
        return self

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        supply = (x if self.dtype == torch.float32 or not x.is_floating_point() else x.half() for x in inputs)
        outputs = tensors_in(self.example.map_inputs(lambda _: next(supply)).run(self.model))
        outputs = [x.float() if x.dtype == torch.float16 else x for x in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def inputs(self, batch_size: int) -> tuple[torch.Tensor, ...]:
        return tuple(resized(self.example, batch_size).inputs)

    def grown(self, height: int, width: int) -> tuple[torch.Tensor, ...]:
        """One sample, with each image so many pixels larger."""
        return tuple(
            F.interpolate(x, (x.shape[2] + height, x.shape[3] + width)) if self._is_image(given) else x
            for x, given in zip(self.inputs(1), self.example.inputs, strict=True)
        )

    def other_sizes(self) -> list[tuple[int, int]]:
        """The growths that the model takes. An exporter may bake in arithmetic that only an odd one shows."""
        found = []
        for growth in _GROWTHS if any(map(self._is_image, self.example.inputs)) else ():
            with suppress(Exception), evaluating(self):
                self(*self.grown(*growth))
                found.append(growth)
        return found

    def axes(self, batch: Any, sides: tuple[Any, Any] | None) -> list[dict[int, Any] | None]:
        """Those of each input that vary."""
        varied = {2: sides[0], 3: sides[1]} if sides else {}
        return [
            {0: batch} | (varied if self._is_image(x) else {}) if is_batched(x, self.example) else None
            for x in self.example.inputs
        ]

    def _is_image(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim == 4 and tensor.is_floating_point() and is_batched(tensor, self.example)

    def input_names(self) -> list[str]:
        names = numbered("input", len(tensors_in(self.example.args)))
        for keyword, value in self.example.kwargs.items():
            names += numbered(keyword, len(tensors_in(value)))
        return names


def is_batched(tensor: torch.Tensor, example: Batch) -> bool:
    return tensor.shape[:1] == (example.size,)


def resized(example: Batch, size: int) -> Batch:
    """`size` of the example's samples, repeated if it has too few."""
    rows = [row % example.size for row in range(size)]
    if example.listed:

        def pick(value: object) -> object:
            return [value[row] for row in rows] if isinstance(value, list) else value

        return Batch(tuple(map(pick, example.args)), {k: pick(v) for k, v in example.kwargs.items()})
    return example.map_inputs(lambda x: x[rows] if is_batched(x, example) else x)


@contextmanager
def exporting(model: nn.Module, target: str) -> Iterator[None]:
    """Exporters print, warn, log and fail in many ways. The user gets silence, or one line."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    except Exception as error:
        raise SecateurError(f"cannot export {type(model).__name__} to {target}: {_cause(error)}") from error
    finally:
        logging.disable(disabled)


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return first_line(error)[:300] or type(error).__name__
