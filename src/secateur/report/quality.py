"""How well a pruned model does, beside the original, on samples that had no part in making it."""

import logging
from typing import Any

from torch import nn

from secateur.data import Splits
from secateur.tasks import Showing, Task

log = logging.getLogger(__name__)


class Evaluator:
    """Tries the original at once, so that a mistake in `test` or `evaluate` shows before the long work."""

    def __init__(self, original: nn.Module, task: Task, splits: Splits, showing: Showing) -> None:
        self._original, self._task, self._splits = original, task, splits
        self._showing = showing._replace(trusts_labels=splits.test_source != "spare")
        self._score = None if task.user_metric is None else task.score(original, None)
        if self._showing.trusts_labels and splits.test and splits.test.labelled and self._score is None:
            if task.metric is None:
                log.warning("the task is not known, so the labels go unused; pass `task` or `evaluate`")
            else:
                task.evaluate([original], splits.test.shuffled(0)[: task.most_scored // 4])

    def __call__(self, *models: nn.Module) -> list[dict[str, Any]]:
        task, splits = self._task, self._splits
        offered = splits.test and splits.test[: None if task.metric else 4 * task.most_scored]
        samples = offered and splits.unseen(offered)
        reports = (
            task.compare(self._original, models, samples, self._showing) if samples else [{} for _ in models]
        )
        shared = {"source": splits.test_source if samples else None, "samples": 0}
        if offered and samples is not None:
            shared["left_out"] = len(offered) - len(samples)
        for model, report in zip(models, reports, strict=True):
            report["quality"] = shared | report.get("quality", {})
            if self._score is not None:
                report["score"] = {"before": self._score, "after": task.score(model, None)}
        return reports
