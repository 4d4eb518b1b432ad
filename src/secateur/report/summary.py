"""The contents of `report.json`."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from secateur import distributed
from secateur.budget import Budget
from secateur.data import Batch
from secateur.deploy.runtimes import processor_name
from secateur.goals import Outcome
from secateur.graph import Graph
from secateur.graph.plain import unwrapped
from secateur.graph.record import record
from secateur.methods import Job, Method, Pruned
from secateur.report import anatomy
from secateur.report.wording import without_folders
from secateur.storage import lineage_of, weights_file
from secateur.train.running import Placement


def summarise(
    original: nn.Module, result: nn.Module, job: Job, method: Method, budget: Budget, outcome: Outcome
) -> dict[str, Any]:
    """All but the quality. `original` and `result` are in the user's own types, unlike the job's models."""
    graph, pruned, timing = job.graph, outcome.pruned, outcome.timing
    example = Placement.of(job.model)(job.data.example())
    cut_graph, origin = graph.after(pruned.plan), lineage_of(original).origin
    macs = anatomy.macs_by_operator(graph), anatomy.macs_by_operator(cut_graph, pruned.blocks)
    tapes = (
        graph.route.tape,
        record(pruned.model, example, script=None if pruned.blocks else graph.route.tape),
    )
    return {
        "model": model_name(original),
        "budget": asdict(budget) | outcome.notes,
        "macs": _pair(round(counts.sum()) for counts in macs),
        "parameters": _pair(map(anatomy.parameter_count, (job.model, result))),
        "file_bytes": _pair(len(weights_file(model)) for model in (original, result)),
        "activation_bytes": _pair(anatomy.peak_activation_bytes(tape, example.size) for tape in tapes),
        "latency": asdict(timing)
        | {"where": str(timing.runtime), "processor": processor_name(timing.runtime)},
        "layers": _widths(graph, pruned),
        "removed_blocks": pruned.blocks,
        "stages": _stages(job, outcome, example, macs),
        "frozen": anatomy.frozen(graph),
        "method": {"name": method.name, "settings": asdict(method), "notes": pruned.notes},  # type: ignore[call-overload]
        "training": asdict(job.training) if job.trains else None,
        "preprocessing": origin and origin.to_json()["preprocessing"],
        **provenance(job.model, job.seed),
    }


def model_name(model: nn.Module) -> str:
    origin = lineage_of(model).origin
    return without_folders(origin.spec) if origin else type(unwrapped(model)).__name__


def provenance(model: nn.Module, seed: int) -> dict[str, Any]:
    packages = {name: version(name) for name in ("secateur", "torch", "onnxruntime", "numpy")}
    return {
        "seed": seed,
        "device": str(Placement.of(model).device),
        "processes": distributed.world_size(),
        "versions": {**packages, "python": platform.python_version()},
    }


def _pair(values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(("before", "after"), values, strict=True))


def _widths(graph: Graph, pruned: Pruned) -> list[dict[str, Any]]:
    stays, removed = graph.survivors(pruned.plan), tuple(f"{block}." for block in pruned.blocks)
    return [
        {
            "name": layer.name,
            "before": layer.outputs.size,
            "after": 0 if layer.weight.startswith(removed) else int(stays[layer.outputs].sum()),
            "prunable": bool(layer.outputs.any()),
        }
        for layer in graph.layers
    ]


def _stages(job: Job, outcome: Outcome, example: Batch, macs: tuple[np.ndarray, ...]) -> list[dict[str, Any]]:
    starts = anatomy.stages(job.graph)
    names = list(starts)
    milliseconds = [
        anatomy.stage_milliseconds(model, names, example, outcome.timing.runtime)
        for model in (job.model, outcome.pruned.model)
    ]
    spans = pairwise([0, *list(starts.values())[1:], None])
    return [
        {
            "name": name,
            "macs": _pair(round(counts[start:stop].sum()) for counts in macs),
            "milliseconds": _pair(times),
        }
        for name, (start, stop), *times in zip(names, spans, *milliseconds, strict=False)
    ]
