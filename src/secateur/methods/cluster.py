"""`cluster`: keep one filter of each kind."""

from dataclasses import dataclass, replace
from typing import ClassVar

from secateur import distributed
from secateur.allocate import Target, uniformly
from secateur.importance.clustering import strongest_of_each_kind
from secateur.importance.filters import filters
from secateur.methods.job import Job
from secateur.methods.recipe import PartialCut, Recipe
from secateur.progress import track
from secateur.transforms import Plan

_LAYER_STEPS = 50


@dataclass(frozen=True, kw_only=True)
class Cluster(Recipe):
    """From the middle layer outwards, cluster the filters, keep each cluster's strongest, and train."""

    default_epochs: ClassVar[float] = 5
    slow_to_allocate: ClassVar[bool] = True

    layer_steps: int | None = None
    """Training steps after each layer. By default 0 with `repair`, else 50."""
    learning_rate: float = 0.005
    """Of those steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("learning_rate", self.learning_rate > 0, "positive")

    def allocate(self, job: Job, scores: None, target: Target) -> Plan:
        steps = (0 if self.repair else _LAYER_STEPS) if self.layer_steps is None else self.layer_steps
        groups, widths, progress = job.graph.groups, uniformly(target), job.checkpoints / "layers"
        order = [i for i in middle_outwards(len(widths)) if widths[i] < groups[i].size]
        saved = progress.load() or PartialCut.whole(job).state() | {"done": 0, "images": 0}
        cut, images = PartialCut.restored(job, saved), saved["images"]
        for turn in track(range(saved["done"], len(order)), "Clustering layers"):
            group, width = cut.graph.groups[order[turn]], widths[order[turn]]
            points = filters(cut.model, cut.graph, group, folded=True)
            kept = distributed.agreed(strongest_of_each_kind(group, points, width, job.seed))
            cut = self.cut_further(job, cut, {group: kept}, refits=steps > 0)
            images += self.train_briefly(job, cut, turn, steps=steps, learning_rate=self.learning_rate)
            if progress.due or turn == len(order) - 1:
                progress.save(cut.state() | {"done": turn + 1, "images": images})
        layers = [
            {"group": groups[i].name, "filters": groups[i].size, "clusters": int(widths[i])} for i in order
        ]
        plan = Plan.keeping(job.graph, cut.selection(job), layers=layers, search_images=images)
        return replace(plan, trained=cut.model) if steps else plan


def middle_outwards(count: int) -> list[int]:
    return sorted(range(count), key=lambda index: abs(index - count // 2))
