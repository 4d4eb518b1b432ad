"""`secateur.prune`."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from secateur.api.inputs import Inputs
from secateur.api.result import Result
from secateur.api.resuming import claim_for_job
from secateur.api.setup import Device, Ignored, final_training, own_modes
from secateur.api.vetting import vet
from secateur.backends import Runtime, Stopwatch
from secateur.budget import Amount, one_budget
from secateur.graph import plain_copy, set_mode, verify, with_weights_of
from secateur.methods import Job, Method, method_named
from secateur.report import Evaluator, summarise
from secateur.search import search_for
from secateur.search.drop import samples_to_resolve
from secateur.storage import Lineage, lineage_of, set_lineage
from secateur.tasks import Loss, Showing, Task
from secateur.train import Checkpoints, Training
from secateur.transforms import Plan, SliceChannels


@own_modes()
def prune(
    model: nn.Module,
    data: Any,
    *,
    keep_macs: Amount | None = None,
    keep_params: Amount | None = None,
    keep_channels: Amount | None = None,
    speedup: Amount | None = None,
    max_drop: Amount | None = None,
    val: Any = None,
    test: Any = None,
    method: str | Method = "auto",
    task: Task | None = None,
    epochs: float | None = None,
    training: Training | None = None,
    ignore: Ignored = (),
    round_to: int | None = None,
    runtime: Runtime | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
    thumbnails: bool = False,
) -> Result:
    """A smaller copy of `model` that meets one budget. `model` is left as it was.

    `data`, `val` and `test` are each a DataLoader, a Dataset, a list of samples or batches, or a tensor.
    Decisions rest on `data` and `val`; `test` only gives the final figure. `evaluate(model)` is your own
    score, higher being better, and `loss(output, target)` your own training loss. `runtime` says where
    latency is measured. With a `checkpoints` folder, the same call carries on after an interruption.
    `task` is inferred unless given. `thumbnails` puts up to eight of your images in the report.
    """
    started = time.perf_counter()
    sizes = {"keep_macs": keep_macs, "keep_params": keep_params, "keep_channels": keep_channels}
    budget, method = one_budget(**sizes, speedup=speedup, max_drop=max_drop), method_named(method)
    inputs = Inputs(model, device, seed, data=data, val=val, test=test)
    original, task = inputs.original, inputs.task(task, evaluate, loss)
    training = final_training(method, epochs, training)

    # Split, and trace.
    least_val = samples_to_resolve(budget, method) if budget.kind == "max_drop" and not evaluate else 0
    splits = inputs.split(task, [method], training, least_val, reports=True)
    job = Job(original, inputs.trace(ignore), task, splits, training, seed, Checkpoints(checkpoints))

    # Whatever can be refused is refused now.
    vet(job, [method], round_to)
    claim_for_job(job, [method], budget=budget, round_to=round_to, runtime=runtime)
    if least_val and method.needs_validation:
        splits.halve_val(seed)
    origin, stopwatch = lineage_of(model).origin, Stopwatch(original, splits.train.example(), runtime)
    paused = time.perf_counter()
    evaluator = Evaluator(original, task, splits, Showing(origin.class_names if origin else None, thumbnails))
    measuring = time.perf_counter() - paused
    search = search_for(job, method, budget, round_to, stopwatch)

    # Score, and allocate. Then apply, reconstruct and fine-tune.
    scores = method.score(job)
    choice = search.choose(scores)
    pruned, notes = choice.recovered or method.recover(job, scores, choice.plan)
    del scores  # they can be large
    result, timing = _in_users_form(model, job, choice.plan, pruned), choice.timing or stopwatch(pruned)
    seconds = time.perf_counter() - started - measuring

    # Evaluate.
    report = evaluator(pruned) | summarise(model, result, job, pruned, choice.plan, timing)
    report["budget"] = asdict(budget) | choice.notes
    report["method"] = {"name": method.name, "settings": method.settings, "notes": notes}
    report |= {"seconds": seconds, "measuring_seconds": time.perf_counter() - started - seconds}
    return Result(result, report)


def _in_users_form(model: nn.Module, job: Job, plan: Plan, pruned: nn.Module) -> nn.Module:
    """The pruned weights in a fresh cut of `model`, which has its device and types and has never been run."""
    verify(job.graph, plan.selection, plan[SliceChannels].apply(job.model), job.example)
    result, lineage = plan.apply(plain_copy(model), share_uncut=True), lineage_of(model)
    set_lineage(result, Lineage(lineage.origin, [*lineage.plans, plan]))
    return set_mode(with_weights_of(pruned, result), training=False)
