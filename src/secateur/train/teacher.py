"""The original network, and the feature maps that a cut of it can be held to."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from secateur.graph import Graph, Selection
from secateur.graph.tape import Value

_MOST_MAPS = 8


@dataclass(frozen=True, eq=False)
class Teacher:
    model: nn.Module
    maps: dict[str, dict[int, torch.Tensor]] = field(default_factory=dict)
    """For some submodules' outputs, whether the student has each index of the dimensions that were cut."""
    has_linear_head: bool = False
    """Whether just one layer follows the last of those."""

    @classmethod
    def of(cls, model: nn.Module, graph: Graph, selection: Selection) -> Teacher:
        """Take the last map, and some of those at which the network forks, such as residual streams.

        A map with a single consumer is left free, since that consumer can adapt to other features.
        """
        tape, stays = graph.path.tape, graph.survivors(selection)
        uses = Counter(call.module for call in tape.calls)
        # After a detector has picked its boxes, a row of the student's is not the same box as the teacher's.
        picking = next((i for i, op in enumerate(tape.ops) if op.decision is not None), len(tape.ops))
        givers = {
            call.output: call.module  # the outermost, since its call ends last
            for call in tape.calls
            if call.output is not None and call.output in tape.maker and uses[call.module] == 1
            if _is_map(tape.values[call.output]) and call.output not in tape.outputs
            if call.ops.stop <= picking
        }
        values = sorted(givers)
        candidates = [value for value in values[:-1] if len(tape.users.get(value, [])) > 1] + values[-1:]
        places = np.linspace(len(candidates), 0, min(len(candidates), _MOST_MAPS), endpoint=False)

        def kept(value: int) -> dict[int, torch.Tensor]:
            masks = {dim: stays[a] for dim, a in enumerate(graph.path.axes.get(value, [])) if a is not None}
            return {dim: torch.from_numpy(mask) for dim, mask in masks.items() if not mask.all()}

        chosen = (candidates[int(place) - 1] for place in places)
        head = [layer for layer in graph.path.layers if values and layer.op > tape.maker[values[-1]]]
        return cls(model, {givers[value]: kept(value) for value in chosen}, len(head) == 1)

    def as_cut(self, name: str, features: torch.Tensor) -> torch.Tensor:
        """That submodule's output, less what the student has lost."""
        for dim, mask in self.maps[name].items():
            if features.shape[dim] == len(mask):  # else it has been merged with the batch
                features = features.movedim(dim, -1)[..., mask].movedim(-1, dim)
        return features


def _is_map(value: Value) -> bool:
    return value.live and value.is_float and sum(size > 1 for size in value.shape[1:]) > 1
