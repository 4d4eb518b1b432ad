"""`secateur.prune`."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from secateur.api.inputs import Inputs
from secateur.api.result import Result, Shipment
from secateur.api.resuming import claim_for_job
from secateur.api.setup import Device, Ignored, final_training, own_modes
from secateur.api.vetting import vet
from secateur.backends import Runtime
from secateur.budget import Allow, Amount, allowed, one_budget
from secateur.deploy import Builder, Rung, rungs
from secateur.graph import plain_copy, set_mode, verify, with_weights_of
from secateur.methods import Job, Method, method_named
from secateur.models import Origin, host_of
from secateur.report import Evaluator, step, summarise
from secateur.search import search_for
from secateur.search.drop import samples_to_resolve
from secateur.storage import lineage_of, set_lineage
from secateur.tasks import Loss, Showing, Task
from secateur.train import Checkpoints, Training
from secateur.transforms import Freedom, Plan, Resize, SliceChannels
from secateur.transforms.resolution import input_size

log = logging.getLogger(__name__)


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
    allow: Allow = None,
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
    A model that knows its preprocessing, as those of `build` and Ultralytics do, also takes paths.
    Decisions rest on `data` and `val`; `test` only gives the final figure. `evaluate(model)` is your own
    score, higher being better, and `loss(output, target)` your own training loss. `runtime` says where
    the result will run, and at what precision. `allow` lists what may change besides channel counts:
    "blocks", "factors" and "resolution", or "all".
    With a `checkpoints` folder, the same call carries on after an interruption.
    `task` is inferred unless given. `thumbnails` puts up to eight of your images in the report.
    """
    started = time.perf_counter()
    sizes = {"keep_macs": keep_macs, "keep_params": keep_params, "keep_channels": keep_channels}
    budget, method = one_budget(**sizes, speedup=speedup, max_drop=max_drop), method_named(method)
    allow = allowed(allow, budget, method.freedoms, method.name)
    model = (host := host_of(model)).network
    inputs = Inputs(model, device, seed, data=data, val=val, test=test)
    original, task = inputs.original, inputs.task(task, evaluate, loss)
    training = final_training(method, epochs, training)

    # Split, and trace.
    least_val = samples_to_resolve(budget, method, task) if budget.kind == "max_drop" and not evaluate else 0
    splits = inputs.split(task, [method], training, least_val, reports=True)
    graph = inputs.trace(ignore)
    freedom = Freedom.find(
        original, graph, splits.train, allow, for_time=budget.kind == "speedup", dense=task.follows_size
    )
    job = Job(original, graph, task, splits, training, seed, Checkpoints(checkpoints), freedom)

    # Whatever can be refused is refused now.
    vet(job, [method], round_to, calibrates=runtime is not None and runtime.precision == "int8")
    settings = {"allow": sorted(allow), "round_to": round_to, "runtime": runtime and runtime.to_json()}
    claim_for_job(job, [method], budget=budget, **settings)
    if least_val and method.needs_validation:
        splits.halve_val(seed)
    origin, paused = inputs.origin(task), time.perf_counter()
    evaluator = Evaluator(original, task, splits, Showing(origin.class_names if origin else None, thumbnails))
    measuring, builder = time.perf_counter() - paused, Builder(job, runtime, origin)
    search = search_for(job, method, budget, round_to, builder)

    # Score, and allocate. Then apply, reconstruct, fine-tune and build what ships.
    choice = search.without_cut() or search.choose(method.score(job))
    finished, resize = choice.finished, choice.finished.plan[Resize]
    result = _in_users_form(model, origin, job, finished.plan, finished.model)
    timing = choice.timing or builder.time(finished.executable)
    seconds = time.perf_counter() - started - measuring
    if finished.executable.fault:
        log.warning("the result stays in float32, because %s", finished.executable.fault)

    # Evaluate, beside what could have been had without a cut.
    own = Rung(
        "result",
        finished.executable,
        builder.scored(finished.executable, finished.model, resize),
        timing.after,
    )
    is_cut, by_speed = bool(finished.plan.transforms), budget.kind == "speedup"
    ladder = [*(rungs(job, builder, finished.model, resize, own, by_speed) if is_cut else ()), own]
    scores = evaluator(*(rung.scored for rung in ladder))
    report = scores[-1] | summarise(model, result, job, finished, timing)
    report["ladder"] = (
        [step(x.name, x.executable, x.latency, s) for x, s in zip(ladder, scores, strict=True)]
        if ladder[1:]
        else []
    )
    report["budget"] = asdict(budget) | {"allow": sorted(allow)} | choice.notes
    report["method"] = {"name": method.name, "settings": method.settings, "notes": finished.notes}
    report |= {"seconds": seconds, "measuring_seconds": time.perf_counter() - started - seconds}
    shipment = Shipment.of(result, finished.executable, builder.notes(resize))
    return Result(host.around(result, input_size(resize(job.example))), report, shipment)


def _in_users_form(
    model: nn.Module, origin: Origin | None, job: Job, plan: Plan, pruned: nn.Module
) -> nn.Module:
    """The pruned weights in a fresh cut of `model`, which has its device and types and has never been run."""
    verify(job.graph, plan.selection, plan[SliceChannels].apply(job.model), job.example)
    result = plan.apply(plain_copy(model), share_uncut=True)
    set_lineage(result, replace(lineage_of(model), origin=origin).then(plan))
    return set_mode(with_weights_of(pruned, result), training=False)
