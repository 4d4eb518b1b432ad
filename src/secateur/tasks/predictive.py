"""What detection, segmentation, restoration and embedding share.

Each maps an output to features whose squared change is the harm, and to a prediction for each sample that
can be held against a label or against the original's.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples
from secateur.errors import SecateurError
from secateur.graph import Placement, evaluating
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.tasks import pictures
from secateur.tasks.base import Probe, Showing, Task
from secateur.tasks.intervals import Jackknifed
from secateur.tasks.outputs import signs_like

log = logging.getLogger(__name__)

Size = tuple[int, ...]
Model = Callable[..., Any]

_PLAIN_SHARE = 0.02
"""Of the plain relative error, so that an output which the task does not read is not given up."""
_LEAST_VALIDATED = 32
_PICTURES, _PICTURE_SIDE = 4, 320


class Predictive[Prediction](Task, ABC):
    most_scored = 256
    needs_labels = False
    useless: ClassVar[float] = -math.inf
    """An original that scores less does not fit the labels."""

    @abstractmethod
    def features(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        """Of `output`, scaled by `wanted`. Their squared change, summed, is the harm to one sample."""

    @abstractmethod
    def predictions(self, output: Any, seen: Size, given: Size) -> list[Prediction]:
        """For an input of the `given` height and width, which the model has `seen` at another."""

    @abstractmethod
    def truths(self, target: Any) -> list[Prediction] | None:
        """None if `target` is not of this task's kind."""

    @abstractmethod
    def tally(self, prediction: Prediction, truth: Prediction) -> Any:
        """All that the figure needs of one sample."""

    def as_truth(self, prediction: Prediction) -> Prediction:
        return prediction

    def figure(self, tallies: list[Any]) -> Callable[[np.ndarray], float]:
        """A function of whether each sample counts."""
        return lambda counted: float(np.mean(tallies, where=counted))

    def drawn(
        self, image: Image.Image, prediction: Prediction, names: list[str] | None
    ) -> Image.Image | None:
        return None

    def probes(self, output: Any, noise: torch.Generator) -> list[Probe]:
        plain = [(y, _PLAIN_SHARE**0.5 * v) for y, v in super().probes(output, noise)]
        return [*((y, signs_like(y, noise)) for y in self.features(output, output)), *plain]

    def shrinking(
        self, output: Any, wanted: Any, small: Batch, whole: Batch, noise: torch.Generator
    ) -> torch.Tensor | float:
        return whole.size * self._harm(output, wanted)

    def distance(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        return [self._harm(output, wanted), *(_PLAIN_SHARE * x for x in super().distance(output, wanted))]

    def _harm(self, output: Any, wanted: Any) -> torch.Tensor:
        pairs = zip(self.features(output, wanted), self.features(wanted, wanted), strict=True)
        return torch.stack([(got - want).square().sum() / len(want) for got, want in pairs]).sum()

    def samples_to_resolve(self, drop: float) -> int:
        return _LEAST_VALIDATED

    def has_labels(self, samples: Samples) -> bool:
        return self.truths(samples.example().target) is not None

    def evaluate(self, models: Sequence[Model], samples: Samples) -> Sequence[Jackknifed]:
        if self.has_labels(samples):
            return self._scored(models, samples, by_labels=True, by_first=False)[0]
        if self.needs_labels or self.original is None:
            raise SecateurError(f"{self.metric} needs targets for {self.name}; or pass `evaluate`")
        return self._scored([self.original, *models], samples, by_labels=False, by_first=True)[1]

    def is_guarded(self, samples: Samples) -> bool:
        return self.user_loss is None

    def is_better(self, model: nn.Module, earlier: nn.Module, samples: Samples) -> bool | None:
        if self.needs_labels and not self.has_labels(samples):
            return None
        now, was = self.evaluate([model, earlier], samples)
        return now.score > was.score if abs(now.score - was.score) > now.paired_error(was) else None

    def label_fault(self, original: nn.Module, samples: Samples) -> str | None:
        return self._fault(self.evaluate([original], samples)[0])

    def _fault(self, found: Jackknifed) -> str | None:
        if math.isnan(found.score):
            return "there is nothing to find in the samples"
        is_useless = found.score < self.useless
        return f"the original's {self.metric} on the labels is only {found.score:.2g}" if is_useless else None

    def compare(
        self, original: nn.Module, models: Sequence[nn.Module], samples: Samples, showing: Showing
    ) -> list[dict[str, Any]]:
        fault = None
        try:
            labelled, agreed = self._scored([original, *models], samples, self.has_labels(samples), True)
        except SecateurError as error:  # the result is finished, and must not be lost for a bad label
            (labelled, agreed), fault = self._scored([original, *models], samples, False, True), str(error)
        qualities: list[dict[str, Any]] = [{"samples": len(x)} for x in agreed]
        if fault := fault or (self._fault(labelled[0]) if labelled else None):
            log.warning("the report has no %s on the labels, because %s", self.metric, fault)
            labelled, qualities = [], [x | {"label_fault": fault} for x in qualities]
        for quality, after in zip(qualities, labelled[1:], strict=False):
            errors = {"after_error": after.standard_error, "change_error": after.paired_error(labelled[0])}
            quality["metric"] = self._entry(before=labelled[0].score, after=after.score, **errors)
        for quality, after in zip(qualities, agreed, strict=True):
            if math.isfinite(after.score):
                quality["fidelity"] = self._entry(after=after.score, after_error=after.standard_error)
        reports: list[dict[str, Any]] = [{"quality": quality} for quality in qualities]
        if showing.thumbnails:
            reports[-1]["pictures"] = list(self._pictures([original, models[-1]], samples, showing))
        return reports

    def _entry(self, **figures: float) -> dict[str, Any]:
        return {"name": self.metric, "unit": self.unit, **figures}

    def _pictures(self, models: list[Model], samples: Samples, showing: Showing) -> Iterator[dict[str, str]]:
        for row in range(0, len(samples), -(-len(samples) // _PICTURES)):
            name, image = pictures.of_sample(samples, row)
            if image is not None:
                predictions = (self.predict(model, samples.fetch([row]))[0] for model in models)
                drawn = filter(None, (self.drawn(image, x, showing.class_names) for x in predictions))
                if embedded := [pictures.embedded(x, _PICTURE_SIDE) for x in drawn]:
                    yield {"name": name, "before": embedded[0], "after": embedded[1]}

    def predict(self, model: Model, batch: Batch) -> list[Prediction]:
        """In the batch's own pixels, even if the model shrinks its input first."""
        sizes = [size_of(batch)]
        with ExitStack() as stack, evaluating(model), without_tf32():
            if isinstance(model, nn.Module):
                hook = lambda _, *inputs: sizes.append(size_of(Batch(*inputs)))  # noqa: E731
                stack.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
            output = Placement.of(model)(Batch(batch.args, batch.kwargs).copy()).run(model)
            return self.predictions(output, sizes[-1], sizes[0])

    def _scored(
        self, models: Sequence[Model], samples: Samples, by_labels: bool, by_first: bool
    ) -> tuple[list[Jackknifed], list[Jackknifed]]:
        """Each model against the labels, and each of the others against the first. All in one pass."""
        rows, size = [], Placement.of(models[0]).pass_size(samples.example(1))
        for span, batch in zip(track(samples.spans(size), "Scoring"), samples.batches(size), strict=True):
            known = {model: self.predict(model, batch) for model in dict.fromkeys(models)}
            first, *others = (known[model] for model in models)
            contests = [(x, self.truths(batch.target) or []) for x in (first, *others) if by_labels]
            contests += [(x, list(map(self.as_truth, first))) for x in others if by_first]
            rows.append((span.start, [list(map(self.tally, *pair, strict=True)) for pair in contests]))
        ordered = sorted(chain.from_iterable(distributed.gathered(rows)), key=lambda row: row[0])
        tallies = (list(chain(*parts)) for parts in zip(*(row[1] for row in ordered), strict=True))
        found = [Jackknifed(self.figure(x), len(x)) for x in tallies]
        return found[: len(models) * by_labels], found[len(models) * by_labels :]


def size_of(batch: Batch) -> Size:
    return tuple(batch.inputs[0].shape[-2:])
