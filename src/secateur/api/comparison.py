"""`secateur.compare`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secateur import train
from secateur.api.resuming import claim_checkpoints
from secateur.api.setup import Device, Ignored, own_modes, prepare
from secateur.budget import SIZES, Amount, Budget, parse_budget
from secateur.data import Samples, as_samples
from secateur.engine import cost
from secateur.engine.allocation import Target
from secateur.errors import SecateurError
from secateur.goals.size import cost_for, size_target
from secateur.graph import Plan
from secateur.methods import METHODS, Job, Method, Pruned, method_named
from secateur.train import Training
from secateur.train.objective import Loss


@own_modes()
def compare(
    model: nn.Module,
    data: Any,
    *,
    methods: Sequence[str | Method] = tuple(METHODS),
    budgets: Sequence[Amount] = (0.5,),
    kind: str = "keep_macs",
    epochs: float | None = None,
    training: Training | None = None,
    val: Any = None,
    test: Any = None,
    ignore: Ignored = (),
    round_to: int | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
) -> dict[str, Any]:
    """Prune by each method to each budget, with the same data and final training (one epoch by default).

    `kind` is "keep_macs", "keep_params" or "keep_channels". Results are scored by `evaluate`, else on `test`,
    else on `val` or a slice held out of `data`.

    Returns {"scored_on": "evaluate", "test" or "val", "kind", "epochs", "layers": [name, ...],
    "baseline": {"macs", "params", "widths", "accuracy", "accuracy_error"}, "rows": [...]}. A row has the
    baseline's keys and "method", "settings", "budget" (a share or a count), "seconds" (the method's study
    included), "search_images" (images trained on before the final training) and "notes". Rows come by
    method, the loosest budget first. Accuracy is in percent, and its error is None with `evaluate`.
    """
    chosen = [method_named(method) for method in methods]
    if not chosen or not budgets or kind not in SIZES:
        raise SecateurError(f"compare needs a method, and a budget of one of {', '.join(SIZES)}")
    job = prepare(
        model,
        data,
        chosen[0],
        val=val,
        needs_validation=test is None or any(method.needs_validation for method in chosen),
        epochs=epochs,
        training=training or Training(),
        ignore=ignore,
        evaluate=evaluate,
        loss=loss,
        device=device,
        seed=seed,
        checkpoints=checkpoints,
    )
    for method in chosen:
        method.check(job)
    claim_checkpoints(job, methods=chosen, budgets=budgets, kind=kind, round_to=round_to)
    judged = job.val if test is None else as_samples(test, job.model, "test")
    targets = _targets(job, [parse_budget(kind, amount) for amount in budgets], round_to)
    baseline = _figures(job, job.model, {}, judged)
    rows = [
        {
            "method": method.name,
            "settings": vars(method),
            "budget": budget.amount,
            **_figures(job, pruned.model, pruned.plan, judged),
            "seconds": seconds,
            "search_images": pruned.notes.get("search_images", 0),
            "notes": pruned.notes,
        }
        for place, method in enumerate(chosen)
        for budget, pruned, seconds in _results(job, method, targets, f"{place}-{method.name}")
    ]
    return {
        "scored_on": "evaluate" if evaluate else "val" if test is None else "test",
        "kind": kind,
        "epochs": job.training.epochs,
        "layers": [group.name for group in job.graph.groups],
        "baseline": baseline,
        "rows": rows,
    }


def _targets(job: Job, budgets: list[Budget], round_to: int | None) -> dict[Budget, Target]:
    """The loosest first, so that a stepwise method can carry on from one to the next."""
    measure = cost_for(job, budgets[0].kind)
    ordered = sorted(budgets, key=lambda budget: -budget.limit(measure.whole))
    targets = {budget: size_target(job, measure, budget.limit(measure.whole), round_to) for budget in ordered}
    for target in targets.values():
        target.require_reachable()
    return targets


def _results(
    job: Job, method: Method, targets: dict[Budget, Target], name: str
) -> Iterator[tuple[Budget, Pruned, float]]:
    job, started = replace(job, checkpoints=job.checkpoints / name), time.perf_counter()
    prune = method.study(job)
    studied = time.perf_counter() - started
    for place, (budget, target) in enumerate(targets.items()):
        started = time.perf_counter()
        pruned = prune(target, job.checkpoints / f"budget-{place}")
        yield budget, pruned, studied + time.perf_counter() - started


def _figures(job: Job, model: nn.Module, plan: Plan, judged: Samples | None) -> dict[str, Any]:
    widths = np.array([len(plan.get(group, group.units)) for group in job.graph.groups], int)
    if job.metric is None and judged is not None:
        predictions = train.evaluate(model, judged)
        accuracy, error = predictions.accuracy, predictions.standard_error
    else:
        accuracy, error = job.score(model), None
    return {
        "macs": round(cost.macs(job.graph)(widths)),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "widths": widths.tolist(),
        "accuracy": accuracy,
        "accuracy_error": error,
    }
