"""`secateur.sensitivity`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from secateur.api.inputs import Inputs
from secateur.api.setup import Device, Ignored, own_modes
from secateur.api.vetting import vet
from secateur.calibration import Calibration
from secateur.errors import SecateurError
from secateur.graph import Group, Selection
from secateur.importance.filters import l1_norms
from secateur.methods import L1, Auto, Job
from secateur.methods.recipe import PartialCut
from secateur.progress import track
from secateur.reconstruct import Compensator
from secateur.tasks import Loss, Task
from secateur.train import Training

RATES = [percent / 100 for percent in range(0, 100, 5)]


@own_modes()
def sensitivity(
    model: nn.Module,
    data: Any,
    *,
    val: Any = None,
    samples: int = 500,
    retrain_steps: int = 0,
    task: Task | None = None,
    ignore: Ignored = (),
    evaluate: Callable[[nn.Module], float] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Prune each layer alone, by L1 norm, from 0 to 95% in steps of 5%.

    Each cut is scored on at most `samples` of `val` (or of a slice held out of `data`), or by `evaluate`:
    as it is, and after least-squares repair of the layers that read it or else `retrain_steps` of training.
    A sample that a lighter and a deeper cut both get clearly right, or wrong, is not scored between them.

    Returns {"baseline": score, "metric": "accuracy" or "evaluate", "images": count or None,
    "recovery": "repair" or "retraining", "rates": [0.0, 0.05, ...],
    "layers": [{"name", "channels", "widths": [...], "before": [...], "after": [...]}]},
    with one entry in each list for each rate. Accuracy is in percent.
    """
    if samples < 1:
        raise SecateurError(f"samples must be at least 1, not {samples}")
    inputs, training = Inputs(model, device, seed, data=data, val=val), Training(steps=retrain_steps)
    method, original, task = L1(), inputs.original, inputs.task(task, evaluate, loss)
    splits = inputs.split(task, [method], training, least_val=1, reports=False)
    job = Job(original, inputs.trace(ignore), task, splits, training, seed)
    vet(job, [Auto()])

    def retrained(selection: Selection) -> nn.Module:
        cut = method.cut_further(job, PartialCut.whole(job), selection)
        method.train_briefly(job, cut, 0)
        return cut.model

    calibration = Calibration(original, job.graph, splits.calibration)
    recovered = retrained if retrain_steps else Compensator(calibration)
    scored = splits.val and splits.val.shuffled(seed)[:samples]
    scorer = task.scorer(scored, original, like=original)
    whole = scorer(original)

    def curves(group: Group) -> dict[str, Any]:
        options, norms = np.array(group.widths()), l1_norms(job.model, job.graph, group)
        widths = [int(options[np.abs(options - (1 - rate) * group.size).argmin()]) for rate in RATES]
        narrower = sorted(set(widths) - {group.size}, reverse=True)

        def scores(cut: Callable[[Selection], nn.Module]) -> list[float]:
            curve = scorer.curve(lambda i: cut({group: group.best(norms, narrower[i])}), len(narrower), whole)
            by_width = dict(zip([group.size, *narrower], [whole.score, *curve], strict=True))
            return [by_width[width] for width in widths]

        return {
            "name": group.name,
            "channels": group.size,
            "widths": widths,
            "before": scores(partial(job.graph.sliced, original, share_uncut=True)),
            "after": scores(recovered),
        }

    return {
        "baseline": whole.score,
        "metric": "evaluate" if evaluate else "accuracy",
        "images": None if scored is None else len(scored),
        "recovery": "retraining" if retrain_steps else "repair",
        "rates": list(RATES),
        "layers": [curves(group) for group in track(job.graph.groups, "Testing layers")],
    }
