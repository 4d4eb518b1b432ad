"""`cluster`: keep one filter of each kind."""

from dataclasses import dataclass
from typing import Any, ClassVar

from secateur import distributed
from secateur.engine.allocation import Target, uniformly
from secateur.engine.clustering import strongest_of_each_kind
from secateur.engine.filters import filters
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Recipe, Stage, briefly
from secateur.progress import track
from secateur.train import Checkpoints

_LAYER_STEPS = 50


@dataclass(frozen=True, kw_only=True)
class Cluster(Recipe):
    """From the middle layer outwards, cluster the filters, keep each cluster's strongest, and train."""

    name: ClassVar[str] = "cluster"
    default_epochs: ClassVar[float] = 5

    layer_steps: int | None = None
    """Training steps after each layer. By default 0 with `repair`, else 50."""
    learning_rate: float = 0.005
    """Of those steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("learning_rate", self.learning_rate > 0, "positive")

    def study(self, job: Job) -> Pruner:
        steps = (0 if self.repair else _LAYER_STEPS) if self.layer_steps is None else self.layer_steps
        folds = self.repair and not steps

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            widths, progress = uniformly(target), checkpoints / "layers"
            order = [i for i in middle_outwards(len(widths)) if widths[i] < job.graph.groups[i].size]
            saved = progress.load() or Stage.whole(job).state() | {"done": 0, "images": 0}
            stage, images = Stage.restored(job, saved), saved["images"]
            for turn in track(range(saved["done"], len(order)), "Clustering layers"):
                group, width = stage.graph.groups[order[turn]], widths[order[turn]]
                points = filters(stage.model, stage.graph, group, folded=True)
                kept = distributed.agreed(strongest_of_each_kind(group, points, width, job.seed))
                stage = self.cut(job, stage, {group: kept}, refit=not folds)
                settings = briefly(job, steps, self.learning_rate)
                images += self.train(job, stage, settings, turn=turn).images
                if progress.due or turn == len(order) - 1:
                    progress.save(stage.state() | {"done": turn + 1, "images": images})
            if folds:
                stage = self.cut(job, Stage.whole(job), stage.plan(job))
            layers: list[dict[str, Any]] = [
                {"group": group.name, "filters": group.size, "clusters": int(widths[index])}
                for index in order
                for group in [job.graph.groups[index]]
            ]
            return self.finish(job, stage, checkpoints, {"layers": layers, "search_images": images})

        return prune


def middle_outwards(count: int) -> list[int]:
    return sorted(range(count), key=lambda index: abs(index - count // 2))
