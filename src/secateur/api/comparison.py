"""`secateur.compare`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from secateur.allocate import Target, cost
from secateur.api.inputs import Inputs
from secateur.api.resuming import claim_for_job
from secateur.api.setup import Device, Ignored, final_training, own_modes
from secateur.api.vetting import require_meaning, vet
from secateur.budget import SIZES, Amount, Budget, parse_budget
from secateur.data import Samples
from secateur.errors import SecateurError
from secateur.methods import METHODS, Job, Method, method_named
from secateur.methods.base import Notes
from secateur.search.size import size_target
from secateur.tasks import Loss, Task
from secateur.train import Checkpoints, Training
from secateur.transforms import Plan


@own_modes()
def compare(
    model: nn.Module,
    data: Any,
    *,
    methods: Sequence[str | Method] = tuple(METHODS),
    budgets: Sequence[Amount] = (0.5,),
    kind: str = "keep_macs",
    task: Task | None = None,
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
    else on `val` or a slice held out of `data`: on half of it, if a method steers by the other half.

    Returns {"scored_on": "evaluate", "test" or "val", "samples", "kind", "epochs", "layers": [name, ...],
    "baseline": {"macs", "params", "widths", "accuracy", "accuracy_error"}, "rows": [...]}. A row has the
    baseline's keys and "method", "settings", "budget" (a share or a count), "seconds" (the method's scoring
    included), "search_images" (images trained on before the final training) and "notes". Rows come by
    method, the loosest budget first. Accuracy is in percent, and its error is None with `evaluate`.
    """
    chosen = [method_named(method) for method in methods]
    if not chosen or not budgets or kind not in SIZES:
        raise SecateurError(f"compare needs a method, and a budget of one of {', '.join(SIZES)}")
    steers = any(method.needs_validation for method in chosen)
    inputs, training = Inputs(model, device, seed, data=data, val=val, test=test), training or Training()
    original, task = inputs.original, inputs.task(task, evaluate, loss)
    training = final_training(chosen[0], epochs, training)
    splits = inputs.split(task, chosen, training, least_val=test is None, reports=False)
    job = Job(original, inputs.trace(ignore), task, splits, training, seed, Checkpoints(checkpoints))
    vet(job, chosen, round_to)
    claim_for_job(job, chosen, budgets=budgets, kind=kind, round_to=round_to)
    if test is None and steers:
        splits.halve_val(seed)
    judged, scored_on = (splits.val, "val") if test is None else (splits.test, "test")
    if evaluate:
        judged, scored_on = None, "evaluate"
    elif judged is None:
        raise SecateurError("every test sample is also in `data`, and so is fitted on; give others")
    elif test is not None:
        require_meaning(job, judged)
    targets = _targets(job, [parse_budget(kind, amount) for amount in budgets], round_to)
    baseline, models, rows = _sizes(job, original, Plan()), [original], []
    for place, method in enumerate(chosen):
        for pruned, row in _results(job.within(f"{place}-{method.name}"), method, targets):
            models.append(pruned)
            rows.append(row)
    if judged is not None:
        judged = splits.unfitted(judged) if test is None else splits.unseen(judged)
    samples, scores = _scores(job, models, judged)
    return {
        "scored_on": scored_on,
        "samples": samples,
        "kind": kind,
        "epochs": job.training.epochs,
        "layers": [group.name for group in job.graph.groups],
        "baseline": baseline | scores[0],
        "rows": [row | score for row, score in zip(rows, scores[1:], strict=True)],
    }


def _targets(job: Job, budgets: list[Budget], round_to: int | None) -> dict[Budget, Target]:
    """The loosest first, so that a stepwise method can carry on from one to the next."""
    whole = size_target(job, budgets[0].kind, round_to)
    ordered = sorted(budgets, key=lambda budget: -budget.limit(whole.limit))
    targets = {budget: replace(whole, limit=budget.limit(whole.limit)) for budget in ordered}
    for target in targets.values():
        target.require_reachable()
    return targets


def _results(job: Job, method: Method, targets: dict[Budget, Target]) -> Iterator[tuple[nn.Module, Notes]]:
    started = time.perf_counter()
    scores, scoring = method.score(job), time.perf_counter() - started
    for place, (budget, target) in enumerate(targets.items()):
        started, own = time.perf_counter(), job.within(f"budget-{place}")
        plan = method.allocate(own, scores, target)
        pruned, notes = method.recover(own, scores, plan)
        row = {"method": method.name, "settings": method.settings, "budget": budget.amount}
        row |= {"seconds": scoring + time.perf_counter() - started, **_sizes(job, pruned, plan)}
        yield pruned, row | {"search_images": notes.get("search_images", 0), "notes": notes}


def _sizes(job: Job, model: nn.Module, plan: Plan) -> dict[str, Any]:
    widths = np.array([len(plan.selection.get(group, group.units)) for group in job.graph.groups], int)
    return {
        "macs": round(cost.macs(job.graph)(widths)),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "widths": widths.tolist(),
    }


def _scores(
    job: Job, models: list[nn.Module], judged: Samples | None
) -> tuple[int | None, list[dict[str, Any]]]:
    if judged is None:
        return None, [{"accuracy": job.task.score(model, None), "accuracy_error": None} for model in models]
    if not len(judged):
        raise SecateurError("no sample is left to score on, because the pruning has seen them all")
    found = job.task.evaluate(models, judged)
    return len(found[0]), [{"accuracy": x.score, "accuracy_error": x.standard_error} for x in found]
