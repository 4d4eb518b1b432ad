"""`secateur.inspect`."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import nn

from secateur.allocate import cost
from secateur.api.setup import Device, Ignored, accelerated, graph_of, opened_up, own_modes, working_copy
from secateur.data import example_of
from secateur.report import anatomy, tables
from secateur.report.summary import model_name
from secateur.report.table import Table, Tabulated


@dataclass(frozen=True, eq=False, repr=False)
class Inspection(Tabulated):
    report: dict[str, Any]

    def tables(self) -> list[Table]:
        return tables.inspection(self.report)


@own_modes()
def inspect(model: nn.Module, example: Any, *, ignore: Ignored = (), device: Device = None) -> Inspection:
    """The model's layers, groups and costs, and what is frozen and why. `example` is any data for `prune`."""
    working = opened_up(working_copy(model, device))
    working = accelerated(working, batch := example_of(example, working), device)
    graph = graph_of(working, batch, ignore, model)
    layers = anatomy.layers(graph, working)
    macs, parameters = cost.macs(graph), cost.parameters(graph, working)
    narrowest = np.array([group.narrowest for group in graph.groups], int)
    groups = [
        {
            "name": group.name,
            "channels": group.size,
            "step": group.step,
            "layers": [layer["name"] for layer in layers if group.name in layer["groups"]],
        }
        for group in graph.groups
    ]
    return Inspection(
        {
            "model": model_name(model),
            "macs": round(macs.whole),
            "parameters": round(parameters.whole),
            "activation_bytes": anatomy.peak_activation_bytes(graph.path.tape, graph.batch_size),
            "smallest": {"macs": round(macs(narrowest)), "parameters": round(parameters(narrowest))},
            "layers": layers,
            "groups": groups,
            "frozen": list(map(asdict, graph.frozen)),
        }
    )
