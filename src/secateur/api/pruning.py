"""`secateur.prune`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from secateur.api.result import Result
from secateur.api.resuming import claim_checkpoints
from secateur.api.setup import Device, Ignored, own_modes, prepare
from secateur.api.vetting import vetted
from secateur.budget import Amount, Budget, one_budget
from secateur.deploy import Runtime
from secateur.goals import meet
from secateur.goals.drop import samples_to_resolve
from secateur.graph import Cut, apply_cut, verify
from secateur.graph.modes import set_mode
from secateur.graph.plain import plain_copy
from secateur.graph.surgery import with_weights_of
from secateur.methods import Job, Method, Pruned, method_named
from secateur.report import Judge, summarise
from secateur.storage import Lineage, lineage_of, set_lineage
from secateur.train import Training
from secateur.train.objective import Loss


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
    `thumbnails` puts up to eight of your images in the report.
    """
    started = time.perf_counter()
    budget: Budget = one_budget(
        keep_macs=keep_macs,
        keep_params=keep_params,
        keep_channels=keep_channels,
        speedup=speedup,
        max_drop=max_drop,
    )
    method = method_named(method)
    job = prepare(
        model,
        data,
        method,
        val=val,
        test=test,
        least_val=samples_to_resolve(budget, method) if budget.kind == "max_drop" and not evaluate else 0,
        reports=True,
        epochs=epochs,
        training=training,
        ignore=ignore,
        evaluate=evaluate,
        loss=loss,
        device=device,
        seed=seed,
        checkpoints=checkpoints,
    )
    job = vetted(job, [method])
    claim_checkpoints(job, method=method, budget=budget, round_to=round_to, runtime=runtime)
    prepared = time.perf_counter()
    judge = Judge(job, lineage_of(model).origin, thumbnails)
    judged = time.perf_counter()
    outcome = meet(job, method, budget, round_to=round_to, runtime=runtime)
    result = _in_users_form(model, job, outcome.pruned)
    seconds = time.perf_counter() - judged + prepared - started
    report = judge(outcome.pruned.model) | summarise(model, result, job, method, budget, outcome)
    measuring = time.perf_counter() - started - seconds
    return Result(result, report | {"seconds": seconds, "measuring_seconds": measuring})


def _in_users_form(model: nn.Module, job: Job, pruned: Pruned) -> nn.Module:
    """The pruned weights in a fresh cut of `model`, which has its device and types and has never been run."""
    cut = job.graph.cut(pruned.plan)
    verify(job.graph, pruned.plan, apply_cut(job.model, cut, share_uncut=True), job.example)
    cut = Cut(cut.tensors, pruned.blocks)
    result = set_mode(with_weights_of(pruned.model, apply_cut(plain_copy(model), cut)), training=False)
    lineage = lineage_of(model)
    set_lineage(result, Lineage(lineage.origin, [*lineage.cuts, cut]))
    return result
