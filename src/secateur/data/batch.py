"""One call of a model: its arguments, and the labels that go with them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur.errors import SecateurError

_LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def size(self) -> int:
        first = next(iter((*self.args, *self.kwargs.values())))
        return len(first if isinstance(first, list) else self.inputs[0])

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map_inputs(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        args, kwargs = tree_map_only(torch.Tensor, change, (self.args, self.kwargs))
        return Batch(args, kwargs, self.target)

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Batch":
        """On `device`, with the floating-point inputs as `dtype`."""
        moved = self.map_inputs(lambda x: x.to(device, dtype if x.is_floating_point() else None))
        return Batch(
            moved.args, moved.kwargs, tree_map_only(torch.Tensor, lambda x: x.to(device), self.target)
        )


def batch_reader(model: nn.Module) -> Callable[[Any], Batch]:
    """How to read this model's batches. Its signature tells `(left, right)` from `(input, label)`."""
    positional = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    needed = max(1, sum(parameter.default is parameter.empty for parameter in positional))
    takes_list = bool(positional) and "list[" in str(positional[0].annotation).lower()

    def read(raw: Any) -> Batch:
        if isinstance(raw, Batch):
            return raw
        if isinstance(raw, torch.Tensor):
            return Batch((raw,))
        if isinstance(raw, Mapping):
            if needed == 1 and positional and positional[0].default is positional[0].empty:
                if not any(parameter.name in raw for parameter in positional):  # the mapping is the input
                    return Batch((dict(raw),))
            keywords = {key: value for key, value in raw.items() if key not in _LABEL_KEYS}
            return Batch((), keywords, next((raw[key] for key in _LABEL_KEYS if key in raw), None))
        if not isinstance(raw, list | tuple) or not tensors_in(raw):
            raise SecateurError(
                "a batch must be a tensor, (input, label) or a mapping of keyword arguments, "
                f"not {type(raw).__name__}"
            )
        first, *rest = raw
        if isinstance(first, torch.Tensor):
            if takes_list and all(isinstance(x, torch.Tensor) and x.ndim == first.ndim for x in rest):
                return Batch((list(raw),))
            return Batch(tuple(raw[:needed]), {}, raw[needed] if len(raw) > needed else None)
        inputs = Batch((list(first),)) if needed == 1 and isinstance(first, list | tuple) else read(first)
        return Batch(inputs.args, inputs.kwargs, rest[0] if rest else None)

    return read


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Every tensor in nested sequences, mappings and dataclasses, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, member.name) for member in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def scores_in(output: Any) -> torch.Tensor | None:
    """The class scores, a row for each sample, if `output` is a classifier's."""
    first = next(iter(tensors_in(output)), None)
    is_table = first is not None and first.ndim == 2 and first.is_floating_point()
    per_image_results = isinstance(output, list) and bool(output) and isinstance(output[0], Mapping)
    return first if is_table and not per_image_results else None
