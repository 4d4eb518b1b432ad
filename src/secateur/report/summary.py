"""The contents of `report.json`."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from torch import nn

from secateur import distributed
from secateur.backends import Executable, Latency, Runtime
from secateur.deploy import Timing
from secateur.graph import ExecutionPath, Graph, Placement
from secateur.graph.plain import unwrapped
from secateur.methods import Job
from secateur.report import anatomy
from secateur.search import Finished
from secateur.storage import lineage_of, weights_file
from secateur.transforms import Factorise, Plan, RemoveBlocks, Resize
from secateur.transforms.resolution import input_size
from secateur.wording import without_folders


def summarise(
    original: nn.Module, result: nn.Module, job: Job, finished: Finished, timing: Timing
) -> dict[str, Any]:
    """Sizes and speed. `original` and `result` are the two models in the user's own types."""
    graph, example, origin = job.graph, job.example, lineage_of(result).origin
    pruned, plan, runtime = finished.model, finished.plan, timing.runtime
    paths = graph.path, plan.trace(pruned, graph, example)
    return {
        "model": model_name(original),
        "macs": _pair(round(anatomy.macs_by_operator(x, graph.batch_size).sum()) for x in paths),
        "parameters": _pair(map(anatomy.parameter_count, (job.model, result))),
        "file_bytes": _pair(len(weights_file(model)) for model in (original, result)),
        "activation_bytes": _pair(anatomy.peak_activation_bytes(x.tape, example.size) for x in paths),
        "latency": {"runtime": runtime.to_json(), **_pair(map(asdict, (timing.before, timing.after)))}
        | {"where": str(runtime), "processor": runtime.processor},
        "input_size": _pair(
            size and list(size) for size in map(input_size, (example, plan[Resize](example)))
        ),
        "export": _export(finished.executable),
        "layers": _widths(graph, plan),
        "removed_blocks": list(plan[RemoveBlocks].names),
        "stages": _stages(job, pruned, paths, runtime),
        "frozen": list(map(asdict, graph.frozen)),
        "training": asdict(job.training) if job.training.has_steps else None,
        "preprocessing": origin and origin.to_json()["preprocessing"],
        **provenance(job.model, job.seed),
    }


def step(name: str, executable: Executable, latency: Latency, scores: dict[str, Any]) -> dict[str, Any]:
    """A row of the ladder."""
    size = input_size(executable.flat.example)
    row = {"name": name, "precision": executable.precision, "input_size": size and list(size)}
    return (
        row
        | {"latency": asdict(latency)}
        | {key: scores[key] for key in ("quality", "score") if key in scores}
    )


def _export(executable: Executable) -> dict[str, Any]:
    size = executable.file and len(executable.file)
    return {
        "precision": executable.precision,
        "fault": executable.fault,
        "bytes": size,
        "any_size": executable.form.any_size,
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
            "rank": plan[Factorise].ranks.get(layer.name),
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
