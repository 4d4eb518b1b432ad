"""`secateur.sensitivity`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from secateur.api.setup import Device, Ignored, own_modes, prepare
from secateur.api.vetting import vetted
from secateur.engine.filters import l1_norms
from secateur.engine.trials import Compensator
from secateur.errors import SecateurError
from secateur.graph import Group, Plan, apply_cut
from secateur.methods import L1, Auto
from secateur.methods.recipe import Stage
from secateur.methods.scoring import Scorer
from secateur.progress import track
from secateur.train import Training
from secateur.train.objective import Loss

RATES = [percent / 100 for percent in range(0, 100, 5)]


@own_modes()
def sensitivity(
    model: nn.Module,
    data: Any,
    *,
    val: Any = None,
    samples: int = 500,
    retrain_steps: int = 0,
    ignore: Ignored = (),
    evaluate: Callable[[nn.Module], float] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Prune each layer alone, by L1 norm, from 0 to 95% in steps of 5%.

    Each cut is scored on at most `samples` of `val` (or of a slice held out of `data`), or by `evaluate`:
    as it is, and after least-squares repair of the layers that read it or else `retrain_steps` of training.
    A cut that has collapsed needs fewer samples for the same precision, and gets fewer.

    Returns {"baseline": score, "metric": "accuracy" or "evaluate", "images": count or None,
    "recovery": "repair" or "retraining", "rates": [0.0, 0.05, ...],
    "layers": [{"name", "channels", "widths": [...], "before": [...], "after": [...]}]},
    with one entry in each list for each rate. Accuracy is in percent.
    """
    if samples < 1:
        raise SecateurError(f"samples must be at least 1, not {samples}")
    method = L1()
    job = prepare(
        model,
        data,
        method,
        val=val,
        least_val=1,
        training=Training(epochs=0, steps=retrain_steps),
        ignore=ignore,
        evaluate=evaluate,
        loss=loss,
        device=device,
        seed=seed,
    )
    job = vetted(job, [Auto()])
    job = replace(job, val=job.val and job.val.shuffled(seed)[:samples])

    def retrained(plan: Plan) -> nn.Module:
        stage = method.cut(job, Stage.whole(job), plan)
        method.train(job, stage, job.training)
        return stage.model

    recovered = retrained if retrain_steps else Compensator(job.model, job.graph, job.calibration)
    scorer = Scorer(job)
    whole = scorer(job.model)

    def curves(group: Group) -> dict[str, Any]:
        options, norms = np.array(group.widths()), l1_norms(job.model, job.graph, group)
        widths = [int(options[np.abs(options - (1 - rate) * group.size).argmin()]) for rate in RATES]
        before, after = {group.size: whole.score}, {group.size: whole.score}
        for width in sorted(set(widths) - {group.size}):
            plan = {group: group.best(norms, width)}
            before[width] = scorer.estimate(
                apply_cut(job.model, job.graph.cut(plan), share_uncut=True), whole
            )
            after[width] = scorer.estimate(recovered(plan), whole)
        return {
            "name": group.name,
            "channels": group.size,
            "widths": widths,
            "before": [before[width] for width in widths],
            "after": [after[width] for width in widths],
        }

    return {
        "baseline": whole.score,
        "metric": "evaluate" if evaluate else "accuracy",
        "images": None if evaluate or job.val is None else len(job.val),
        "recovery": "retraining" if retrain_steps else "repair",
        "rates": list(RATES),
        "layers": [curves(group) for group in track(job.graph.groups, "Testing layers")],
    }
