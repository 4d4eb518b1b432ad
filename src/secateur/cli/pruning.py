"""`secateur prune`."""

from dataclasses import asdict, replace
from typing import Any

from torch import nn

import secateur
from secateur import storage
from secateur.backends import Runtime
from secateur.budget import one_budget
from secateur.cli import flags
from secateur.cli.session import Answer, saved_in, signed
from secateur.cli.settings import configured, training_of
from secateur.cli.splits import datasets_for, open_both, samples_of
from secateur.graph import Placement
from secateur.methods import method_named

_MOST_CHECKED = 10_000  # calibration reads only the start of the shuffled data


def prune(
    model: flags.Model,
    data: flags.Data,
    budget: flags.Budget,
    output: flags.Output,
    training: flags.Training,
    timing: flags.Timing,
    labels: bool,
    **options: Any,
) -> Answer:
    kind = one_budget(**asdict(budget)).kind
    method = method_named(options.pop("method"))
    method = configured(method, options.pop("settings", None), method.name)
    final_training = training_of(training, method.default_epochs)
    storage.check_writable(output.out, output.force)
    loaded, splits = open_both(model, data)
    runtime = _runtime(timing, loaded.module())
    validates = kind == "max_drop" or method.needs_validation
    needs_labels = bool(method.default_epochs and final_training.epochs) or (
        validates and loaded.task.needs_labels and "val" not in splits
    )
    drawn = None
    if not (validates or final_training.epochs or method.default_epochs):
        drawn = samples_of(loaded.dataset(splits["data"], labelled=False)).shuffled(options["seed"]).indices
        drawn = drawn[:_MOST_CHECKED]
    with storage.resumable(output.out) as checkpoints:
        datasets = datasets_for(loaded, splits, needs_labels=needs_labels, labelled=labels, drawn=drawn)
        options |= (
            asdict(budget) | datasets | {"method": method, "training": final_training, "runtime": runtime}
        )
        options["task"] = loaded.task if loaded.task.name else None
        result = secateur.prune(loaded.module(), device=model.device, checkpoints=checkpoints, **options)
        result = replace(result, report=signed(result.report))
        result.save(output.out, force=output.force)
    return Answer(result.report, saved_in(output.out, result.tables()))


def _runtime(timing: flags.Timing, model: nn.Module) -> Runtime | None:
    """None leaves the library free to time in PyTorch what ONNX cannot express."""
    if timing == flags.Timing():
        return None
    settings = asdict(timing)
    runtime = Runtime(settings.pop("runtime") or Runtime.name, **settings)
    return runtime if runtime.backend.cpu_only else replace(runtime, device=Placement.of(model).device)
