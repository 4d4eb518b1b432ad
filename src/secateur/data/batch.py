"""One call of a model: its arguments, and the labels that go with them."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def listed(self) -> list[Any] | None:
        """The samples, where they come as a list, as a detector's do."""
        first = next(iter((*self.args, *self.kwargs.values())))
        return first if isinstance(first, list) else None

    @property
    def size(self) -> int:
        return len(self.listed or next(x for x in self.inputs if x.ndim))

    @property
    def signature(self) -> str:
        """Equal for batches with the same shapes and settings, which one recorded pass can serve."""
        shapes = self.map_inputs(lambda x: torch.empty_like(x, device="meta"))
        return repr((shapes.args, shapes.kwargs))

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map_inputs(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        args, kwargs = tree_map_only(torch.Tensor, change, (self.args, self.kwargs))
        return Batch(args, kwargs, self.target)

    def copy(self) -> Batch:
        parts = self.args, self.kwargs, self.target
        return Batch(*tree_map_only(torch.Tensor, lambda x: x.detach().clone(), parts))

    def rows(self) -> list[tuple[torch.Tensor, ...]]:
        """Each sample's own input tensors."""
        if self.listed:
            return [tuple(tensors_in(sample)) for sample in self.listed]
        size = self.size
        return list(zip(*(x for x in self.inputs if x.shape[:1] == (size,)), strict=True))

    def to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Batch:
        """On `device`, with the floating-point tensors as `dtype`."""

        def moved(x: torch.Tensor) -> torch.Tensor:
            return x.to(device, dtype if x.is_floating_point() else None, non_blocking=device.type == "cuda")

        return Batch(*tree_map_only(torch.Tensor, moved, (self.args, self.kwargs, self.target)))


def tensors_in(value: Any, _within: tuple[int, ...] = ()) -> list[torch.Tensor]:
    """Every tensor in nested sequences, mappings and objects' attributes, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if id(value) in _within:
        return []
    return [tensor for item in _members(value) for tensor in tensors_in(item, (*_within, id(value)))]


def with_tensors(like: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """The inverse of `tensors_in`."""
    return copy.deepcopy(like, {id(old): new for old, new in zip(tensors_in(like), tensors, strict=True)})


def has_boxes(target: Any) -> bool:
    """It has a mapping for each image, as torchvision's detectors take and give."""
    return isinstance(target, list | tuple) and all(isinstance(x, Mapping) and "boxes" in x for x in target)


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
