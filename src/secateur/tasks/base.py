"""A task, and what holds for any model whose outputs mean nothing in particular."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, scores_in
from secateur.errors import SecateurError
from secateur.tasks.outputs import MOST_COMPARED, floats_in, output_errors, paired, relative_error, signs_like
from secateur.tasks.scoring import Scorer

Loss = Callable[[Any, Any], torch.Tensor]
Probe = tuple[torch.Tensor, torch.Tensor]

_DIRECTIONS = 16
FEW_SAMPLES = 10_000
ERROR_WEIGHT = 5.0
"""Of a relative squared error, beside a task's own loss."""


class Evaluation(Protocol):
    """A model's result on some samples. A higher score is better."""

    @property
    def score(self) -> float: ...
    @property
    def standard_error(self) -> float: ...
    def __len__(self) -> int: ...
    def paired_error(self, other: Self) -> float:
        """The standard error of the difference from another model's score on the same samples."""


class Showing(NamedTuple):
    """What a report may assume and show."""

    class_names: list[str] | None = None
    thumbnails: bool = False
    trusts_labels: bool = True
    """Labels that came with `data` may be anything, such as the folder numbers of an ImageFolder."""


class Task:
    """Outputs are compared by relative squared error. There is no metric or loss but the user's own."""

    name: ClassVar[str | None] = None
    """As `--task` and a saved model spell it."""
    metric: ClassVar[str | None] = None
    """The name of what `evaluate` measures."""
    unit: ClassVar[str] = "points"
    most_scored: ClassVar[int] = MOST_COMPARED
    """The most samples to hold out of the data for the report, where the user sets none aside."""
    needs_labels: ClassVar[bool] = True
    """Otherwise the original's outputs can stand in for them in `evaluate`."""
    follows_size: ClassVar[bool] = False
    """Whether outputs whose shapes follow the input's size still compare with the original's."""
    is_sparse: ClassVar[bool] = False
    """Whether the output rests on a few positions of each map."""
    distorts: ClassVar[bool] = True
    """Whether a resampled image is still a fair input to distil on."""

    original: nn.Module | None = None
    user_metric: Callable[[nn.Module], float] | None = None
    user_loss: Loss | None = None
    takes_targets = False
    """Whether the model computes its own loss, from targets that its `forward` takes."""

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        """Whether the model or the data leaves no doubt."""
        return True

    def adapt(self, model: Callable[..., Any], example: Batch) -> None:
        """Learn what the model's outputs are like, or refuse them."""

    def probes(self, output: Any, noise: torch.Generator) -> list[Probe]:
        """Tensors y, each with a random v, such that E[(Σ v · Δy)²] is the harm of a small change."""
        return [(x, self.direction(x.detach(), noise)) for x in floats_in(output)]

    def direction(self, output: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
        """Scaled so that each output weighs the same, whatever its size and units."""
        finite = output.nan_to_num(0, 0, 0)
        energy = (finite - finite.mean() * (finite.numel() > 1)).square().sum() / len(
            torch.atleast_1d(output)
        )
        return (
            self.projection(output, signs_like(output, noise)) * output.isfinite() / (energy.sqrt() + 1e-12)
        )

    def shrinking(
        self, output: Any, wanted: Any, small: Batch, whole: Batch, noise: torch.Generator
    ) -> torch.Tensor | float:
        """The harm of a smaller input in the units of `probes`, summed over the samples."""
        harms = (
            (self.direction(want, noise) * self.change(got, want))
            .reshape(*want.shape[:1], -1)
            .sum(-1)
            .square()
            for got, want in paired(output, wanted)
            for _ in range(_DIRECTIONS)
        )
        return sum(harm.sum() for harm in harms) / _DIRECTIONS

    def projection(self, output: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
        """From random `signs`, a direction v with E[(v · change)²] the harm of a small change of `output`."""
        return signs

    def change(self, output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """The part of a large difference that matters."""
        return output - wanted

    def distance(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        """The error of each output tensor that has a match among the original's."""
        return [relative_error(*pair) for pair in paired(output, wanted)]

    def distillation_loss(self, output: Any, wanted: Any) -> torch.Tensor | float:
        return ERROR_WEIGHT * sum(self.distance(output, wanted))

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        """To train on targets like the example's. None leaves only distillation."""
        return self.user_loss

    def call(self, model: nn.Module, batch: Batch, wanted: Any = None) -> Any:
        """The forward pass of training. `wanted` is the teacher's output."""
        return batch.run(model)

    def wants_hints(self, output: Any) -> bool:
        """Whether distillation should match inner maps too. A dense output says enough by itself."""
        return scores_in(output) is not None

    def is_invariant(self, target: Any) -> bool:
        """Whether the target stays true of an image that is shifted or mirrored."""
        return target is None

    def has_few(self, samples: Samples) -> bool:
        """Too few to fine-tune a repaired model on their labels, and no loss of the user's to do it by."""
        return len(samples) < FEW_SAMPLES and self.user_loss is None

    def evaluate(self, models: Sequence[nn.Module], samples: Samples) -> Sequence[Evaluation]:
        """All models see the very same tensors."""
        raise SecateurError(
            "the task is not known, so there is no figure to score; pass `task` or `evaluate`"
        )

    def samples_to_resolve(self, drop: float) -> int:
        """The rule of three: with fewer, a model that loses that much may well lose nothing on them."""
        return math.ceil(300 / drop)

    def is_guarded(self, samples: Samples) -> bool:
        """Whether to hold some of them out of a distillation, to see that it helps."""
        return self.has_few(samples)

    def is_better(self, model: nn.Module, earlier: nn.Module, samples: Samples) -> bool | None:
        """By the task's figure. None if luck could explain the difference."""
        return None

    def score(self, model: nn.Module, samples: Samples | None) -> float:
        """The user's metric, or else the task's."""
        if self.user_metric is not None:
            return distributed.agreed(self.user_metric(model))
        assert samples is not None
        return self.evaluate([model], samples)[0].score

    def scorer(self, val: Samples | None, original: nn.Module, like: nn.Module | None = None) -> Scorer:
        """To score many cuts, of models `like` this one."""
        return Scorer(partial(self.score, samples=val))

    def label_fault(self, original: nn.Module, samples: Samples) -> str | None:
        """Why no decision can rest on these samples' targets, if so."""
        self.evaluate([original], samples[:2])
        return None

    def compare(
        self, original: nn.Module, models: Sequence[nn.Module], samples: Samples, showing: Showing
    ) -> list[dict[str, Any]]:
        """For each model, the report's `quality` and any other of its parts that depend on the task."""
        if self.metric is None or not samples.labelled:
            errors = output_errors(original, models, samples[:MOST_COMPARED])
            return [{"quality": {"samples": x["samples"] if x else 0, "output_error": x}} for x in errors]
        before, *others = self.evaluate([original, *models], samples)
        figures = ({"name": self.metric, "before": before.score, "after": after.score} for after in others)
        return [{"quality": {"samples": len(before), "metric": x}} for x in figures]
