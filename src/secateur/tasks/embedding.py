"""Embeddings, scored by their mean cosine with the target's, in percent."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.tasks.base import Loss
from secateur.tasks.outputs import floats_in
from secateur.tasks.predictive import Model, Predictive, Size


class Embedding(Predictive[torch.Tensor]):
    """The first table among the outputs has a vector for each sample, and only its direction matters."""

    name, metric = "embedding", "Cosine"

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        """timm and Transformers each have their way to say that a model has no head."""
        says_so = has_timm_head(model) is False or hasattr(output, "pooler_output")
        return (says_so or hasattr(output, "image_embeds")) and _has_vectors(output)

    def adapt(self, model: Model, example: Batch) -> None:
        if not _has_vectors(output := try_out(model, example, "data")):
            raise SecateurError("embedding needs an output of (batch, features)")
        self._width = _vectors(output).shape[1]

    def features(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        return [F.normalize(_vectors(output))]

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        return self.user_loss or (self._harm if self.truths(example.target) else None)

    def predictions(self, output: Any, seen: Size, given: Size) -> list[torch.Tensor]:
        return list(_vectors(output).cpu())

    def truths(self, target: Any) -> list[torch.Tensor] | None:
        fits = isinstance(target, torch.Tensor) and target.shape[1:] == (self._width,)
        return list(target.float().cpu()) if fits else None

    def tally(self, prediction: torch.Tensor, truth: torch.Tensor) -> float:
        return 100 * float(F.cosine_similarity(prediction, truth, 0))


def has_timm_head(model: Any) -> bool | None:
    """None for any other model."""
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    return any(True for _ in head.parameters()) if isinstance(head, nn.Module) else None


def _is_table(values: torch.Tensor) -> bool:
    """A pooled map counts."""
    return values.ndim >= 2 and values[0].numel() == values.shape[1]


def _has_vectors(output: Any) -> bool:
    return any(map(_is_table, floats_in(output)))


def _vectors(output: Any) -> torch.Tensor:
    return next(filter(_is_table, floats_in(output))).flatten(1).float()
