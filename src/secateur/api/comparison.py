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
from secateur.api.vetting import require_meaning, vetted
from secateur.budget import SIZES, Amount, Budget, parse_budget
from secateur.data import Samples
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
    else on `val` or a slice held out of `data`: on half of it, if a method steers by the other half.

    Returns {"scored_on": "evaluate", "test" or "val", "samples", "kind", "epochs", "layers": [name, ...],
    "baseline": {"macs", "params", "widths", "accuracy", "accuracy_error"}, "rows": [...]}. A row has the
    baseline's keys and "method", "settings", "budget" (a share or a count), "seconds" (the method's study
    included), "search_images" (images trained on before the final training) and "notes". Rows come by
    method, the loosest budget first. Accuracy is in percent, and its error is None with `evaluate`.
    """
    chosen = [method_named(method) for method in methods]
    if not chosen or not budgets or kind not in SIZES:
        raise SecateurError(f"compare needs a method, and a budget of one of {', '.join(SIZES)}")
    steers = any(method.needs_validation for method in chosen)
    job = prepare(
        model,
        data,
        chosen[0],
        val=val,
        test=test,
        least_val=test is None or steers,
        epochs=epochs,
        training=training or Training(),
        ignore=ignore,
        evaluate=evaluate,
        loss=loss,
        device=device,
        seed=seed,
        checkpoints=checkpoints,
    )
    job = vetted(job, chosen)
    for method in chosen:
        method.check(job)
    claim_checkpoints(job, methods=chosen, budgets=budgets, kind=kind, round_to=round_to)
    judged, scored_on = (job.val, "val") if test is None else (job.splits.test, "test")
    if evaluate:
        judged, scored_on = None, "evaluate"
    elif judged is None:
        raise SecateurError("every test sample is also in `data`, and so is fitted on; give others")
    else:
        require_meaning(job, judged)
        if test is None and steers:
            job, judged = replace(job, val=judged[::2]), judged[1::2]
    targets = _targets(job, [parse_budget(kind, amount) for amount in budgets], round_to)
    baseline, models, rows = _sizes(job, job.model, {}), [job.model], []
    for place, method in enumerate(chosen):
        for budget, pruned, seconds in _results(job, method, targets, f"{place}-{method.name}"):
            models.append(pruned.model)
            rows.append(
                {
                    "method": method.name,
                    "settings": vars(method),
                    "budget": budget.amount,
                    **_sizes(job, pruned.model, pruned.plan),
                    "seconds": seconds,
                    "search_images": pruned.notes.get("search_images", 0),
                    "notes": pruned.notes,
                }
            )
    if judged is not None:
        judged = job.splits.unfitted(judged) if test is None else job.splits.unseen(judged)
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


def _sizes(job: Job, model: nn.Module, plan: Plan) -> dict[str, Any]:
    widths = np.array([len(plan.get(group, group.units)) for group in job.graph.groups], int)
    return {
        "macs": round(cost.macs(job.graph)(widths)),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "widths": widths.tolist(),
    }


def _scores(
    job: Job, models: list[nn.Module], judged: Samples | None
) -> tuple[int | None, list[dict[str, Any]]]:
    if judged is None:
        return None, [{"accuracy": job.score(model), "accuracy_error": None} for model in models]
    if not len(judged):
        raise SecateurError("no sample is left to score on, because the pruning has seen them all")
    found = train.predict_together(models, judged)
    return len(found[0]), [{"accuracy": x.accuracy, "accuracy_error": x.standard_error} for x in found]
