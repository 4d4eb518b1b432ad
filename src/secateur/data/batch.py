"""One call of a model: its arguments, and the labels that go with them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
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
        return len(first if isinstance(first, list) else next(x for x in self.inputs if x.ndim))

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


class BatchReader:
    """Reads a model's batches. Its signature tells `(left, right)` from `(input, label)`."""

    def __init__(self, model: nn.Module) -> None:
        positional = [
            parameter
            for parameter in inspect.signature(model.forward).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        self._names = {parameter.name for parameter in positional}
        self._required = sum(parameter.default is parameter.empty for parameter in positional)
        self._takes_list = bool(positional) and "list[" in str(positional[0].annotation).lower()

    def __call__(self, raw: Any) -> Batch:
        batch = self._read(raw)
        if not any(tensor.ndim for tensor in batch.inputs):
            raise SecateurError("a batch holds no tensor of samples")
        return batch

    def _read(self, raw: Any) -> Batch:
        if isinstance(raw, Batch):
            return raw
        if isinstance(raw, torch.Tensor):
            return Batch((raw,))
        if isinstance(raw, Mapping):
            return self._from_mapping(raw)
        if not isinstance(raw, list | tuple) or not tensors_in(raw):
            raise SecateurError(
                "a batch must be a tensor, (input, label) or a mapping of keyword arguments, "
                f"not {type(raw).__name__}"
            )
        (first, *rest), needed = raw, max(1, self._required)
        if isinstance(first, torch.Tensor):
            if self._takes_list and all(isinstance(x, torch.Tensor) and x.ndim == first.ndim for x in rest):
                return Batch((list(raw),))
            return Batch(tuple(raw[:needed]), {}, raw[needed] if len(raw) > needed else None)
        inputs = (
            Batch((list(first),)) if needed == 1 and isinstance(first, list | tuple) else self._read(first)
        )
        return Batch(inputs.args, inputs.kwargs, rest[0] if rest else None)

    def _from_mapping(self, raw: Mapping[str, Any]) -> Batch:
        if self._required == 1 and self._names.isdisjoint(raw):
            return Batch((dict(raw),))  # the mapping is itself the input
        keywords = {key: value for key, value in raw.items() if key not in _LABEL_KEYS}
        return Batch((), keywords, next((raw[key] for key in _LABEL_KEYS if key in raw), None))

    def is_one_batch(self, data: Any) -> bool:
        """As opposed to a sequence of batches."""
        if not isinstance(data, list | tuple):
            return isinstance(data, torch.Tensor | Mapping | Batch)
        if not data or not all(isinstance(x, torch.Tensor) for x in data):
            return False
        if self._required > 1 or (self._takes_list and data[0].ndim == 3):
            return True
        # A list may hold batches of several image sizes. A loader gives `(input, label)` as a list too.
        return len({(x.dtype, x.ndim if isinstance(data, list) else x.shape[1:]) for x in data}) > 1


def tensors_in(value: Any, _within: tuple[int, ...] = ()) -> list[torch.Tensor]:
    """Every tensor in nested sequences, mappings and objects' attributes, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if id(value) in _within:
        return []
    return [tensor for item in _members(value) for tensor in tensors_in(item, (*_within, id(value)))]


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if callable(value) or inspect.ismodule(value):
        return ()
    if is_dataclass(value):
        return [getattr(value, member.name) for member in fields(value)]
    return getattr(value, "__dict__", {}).values()


def scores_in(output: Any) -> torch.Tensor | None:
    """The class scores, a row for each sample, if `output` is a classifier's."""
    first = next(iter(tensors_in(output)), None)
    is_table = first is not None and first.ndim == 2 and first.is_floating_point()
    per_image_results = isinstance(output, list) and bool(output) and isinstance(output[0], Mapping)
    return first if is_table and not per_image_results else None
