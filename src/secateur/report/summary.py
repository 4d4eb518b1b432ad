"""The contents of `report.json`."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from torch import nn

from secateur import distributed
from secateur.backends import Runtime, Timing
from secateur.graph import ExecutionPath, Graph, Placement
from secateur.graph.plain import unwrapped
from secateur.methods import Job
from secateur.report import anatomy
from secateur.storage import lineage_of, weights_file
from secateur.transforms import Plan, RemoveBlocks
from secateur.wording import without_folders


def summarise(
    original: nn.Module, result: nn.Module, job: Job, pruned: nn.Module, plan: Plan, timing: Timing
) -> dict[str, Any]:
    """Sizes and speed. `original` and `result` are the job's model and `pruned`, in the user's own types."""
    graph, example, origin = job.graph, job.example, lineage_of(original).origin
    paths = graph.path, plan.trace(pruned, graph, example)
    return {
        "model": model_name(original),
        "macs": _pair(round(anatomy.macs_by_operator(x, graph.batch_size).sum()) for x in paths),
        "parameters": _pair(map(anatomy.parameter_count, (job.model, result))),
        "file_bytes": _pair(len(weights_file(model)) for model in (original, result)),
        "activation_bytes": _pair(anatomy.peak_activation_bytes(x.tape, example.size) for x in paths),
        "latency": asdict(timing) | {"where": str(timing.runtime), "processor": timing.runtime.processor},
        "layers": _widths(graph, plan),
        "removed_blocks": list(plan[RemoveBlocks].names),
        "stages": _stages(job, pruned, paths, timing.runtime),
        "frozen": list(map(asdict, graph.frozen)),
        "training": asdict(job.training) if job.training.has_steps else None,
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


def _widths(graph: Graph, plan: Plan) -> list[dict[str, Any]]:
    stays, removed = graph.survivors(plan.selection), tuple(f"{block}." for block in plan[RemoveBlocks].names)
    return [
        {
            "name": layer.name,
            "before": layer.outputs.size,
            "after": 0 if layer.weight.startswith(removed) else int(stays[layer.outputs].sum()),
            "prunable": bool(layer.outputs.any()),
        }
        for layer in graph.layers
    ]


def _stages(
    job: Job, pruned: nn.Module, paths: Iterable[ExecutionPath], runtime: Runtime
) -> list[dict[str, Any]]:
    if not (names := anatomy.stages(job.graph)):
        return []
    macs = (anatomy.macs_by_stage(path, job.graph.batch_size, names) for path in paths)
    times = (anatomy.stage_milliseconds(model, names, job.example, runtime) for model in (job.model, pruned))
    return [
        {"name": name, "macs": _pair(figures[:2]), "milliseconds": _pair(figures[2:])}
        for name, *figures in zip(names, *macs, *times, strict=True)
    ]
