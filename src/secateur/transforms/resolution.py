"""A smaller input. The model stays as it is, and its preprocessing changes."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur.data import Batch, Samples, has_boxes
from secateur.data.images.preprocessing import MAX_SIDE
from secateur.graph import Graph, Placement
from secateur.graph.tracing import path_of
from secateur.transforms.base import Transform, require

Size = tuple[int, int]

_LEAST_STEPS = 8
"""The side is at least this many times the step between sizes."""
_COMPARED = 64


@dataclass(frozen=True)
class Resize(Transform):
    fields: ClassVar = {"input_size": list | None}

    size: Size | None = None
    """Height and width."""

    def apply(self, model: nn.Module) -> nn.Module:
        return model

    def to_json(self) -> dict[str, Any]:
        return {"input_size": self.size and list(self.size)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        if (size := record["input_size"]) is None:
            return cls()
        is_size = len(size) == 2 and all(type(side) is int and 0 < side <= MAX_SIDE for side in size)
        require(is_size, f"input_size must be a height and a width from 1 to {MAX_SIDE}")
        return cls(tuple(size))

    def __call__(self, batch: Batch) -> Batch:
        small = batch.map_inputs(self._image)
        if self.size is None or not has_boxes(batch.target):
            return small
        scale = (torch.tensor(self.size) / torch.tensor(batch.inputs[0].shape[2:])).flip(0).tile(2)
        return replace(
            small, target=[{**x, "boxes": x["boxes"] * scale.to(x["boxes"].device)} for x in batch.target]
        )

    def install(self, model: nn.Module) -> None:
        """Make a working copy shrink its own input, so that it takes the same data as the original."""
        if self.size:
            model.register_forward_pre_hook(self._hook, with_kwargs=True)

    def _hook(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(torch.Tensor, self._image, (args, kwargs))

    def _image(self, images: torch.Tensor) -> torch.Tensor:
        if self.size is None or images.shape[2:] == self.size:
            return images
        return F.interpolate(images.float(), self.size, mode="bicubic", antialias=True).to(images.dtype)


def input_size(example: Batch) -> Size | None:
    """If the input is one batch of images."""
    first, *others = example.inputs
    is_image = not others and not example.listed and first.ndim == 4 and first.is_floating_point()
    return (first.shape[2], first.shape[3]) if is_image else None


def find_sizes(model: nn.Module, graph: Graph, samples: Samples, dense: bool = False) -> dict[Resize, Graph]:
    """From the largest down to half of each side: those whose outputs keep their shapes, if not `dense`."""
    example, tape = Placement.of(model).move(samples.example()), graph.path.tape
    whole, *others = {
        input_size(batch) for batch in samples[:_COMPARED].stream(samples[:_COMPARED].chunks(16))
    }
    if whole is None or others or len(graph.paths) > 1 or tape.dynamic:
        return {}
    found, step = {}, 1 << max(0, (min(whole) // _LEAST_STEPS).bit_length() - 1)
    for side in range((min(whole) - 1) // step * step, (min(whole) - 1) // 2, -step):
        height, width = (round(x * side / min(whole) / step) * step for x in whole)
        path = path_of(model, (resize := Resize((height, width)))(example))
        before, after = ([x.values[value].shape for value in x.outputs] for x in (tape, path.tape))
        if (
            max(height, width) <= MAX_SIDE
            and path.tape.outline == tape.outline
            and (dense or before == after)
        ):
            found[resize] = graph.resized(path)
    return found
