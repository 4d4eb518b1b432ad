"""Fit a trained classifier's head to the classes that it is about to be trained on."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from secateur.data.images import ImageSet
from secateur.data.images.class_order import UNKNOWN, better_order, is_borne_out
from secateur.data.images.labels import IMAGENET_CLASSES, outputs_named
from secateur.data.images.layout import folded
from secateur.graph import named_tensors, plain_copy, with_weights_of
from secateur.models import rebuild
from secateur.models.factory import is_factory, resize_output
from secateur.storage import Lineage


@dataclass(frozen=True)
class Head:
    rows: np.ndarray
    """For each output, the old head's that it starts from, or UNKNOWN."""
    names: list[str] | None


def head_for(
    images: ImageSet,
    own_names: list[str] | None,
    outputs: int,
    probe: Callable[[], tuple[np.ndarray, np.ndarray]],
    *,
    names_are_sure: bool,
) -> Head:
    """The old head with any new classes after its own; or, for another task, one row for each class.

    `probe` gives some images' labels and the model's predictions. They test what only numbers,
    order or a spec's names suggest.
    """
    names, rows = images.class_names, np.arange(images.class_count)
    matches = None if names is None else outputs_named(names, own_names, outputs)
    if matches is not None:
        rows = np.array([min(found) if len(found) == 1 else UNKNOWN for found in matches])
    rows[rows >= outputs] = UNKNOWN
    is_same_task = (names is None or matches is not None) and _overlap_suffices(rows, outputs)
    by_name = not set(map(folded, names or ())).isdisjoint(map(folded, own_names or ()))
    if (rows != UNKNOWN).any() and not (by_name and names_are_sure):
        labels, predicted = probe()
        if (order := better_order(rows, labels, predicted)) is not None:
            return Head(order, names)
        is_same_task &= by_name or is_borne_out(rows, labels, predicted, outputs)
    return _extended(rows, names, own_names, outputs) if is_same_task else Head(rows, names)


def _overlap_suffices(rows: np.ndarray, outputs: int) -> bool:
    """A head as wide as ImageNet's knows a few classes of nearly any task, such as daisy or bee."""
    known = np.count_nonzero(rows != UNKNOWN)
    if outputs >= IMAGENET_CLASSES:
        return bool(known == len(rows) and 2 * known >= outputs)
    return bool(known and 2 * known >= min(len(rows), outputs))


def _extended(rows: np.ndarray, names: list[str] | None, own_names: list[str] | None, outputs: int) -> Head:
    added = np.flatnonzero(rows == UNKNOWN)
    extended = np.concatenate([np.arange(outputs), rows[added]])
    if names is None:
        return Head(extended, own_names and [*own_names, *map(str, added)])
    if own_names is None:
        given = dict(zip(rows.tolist(), names, strict=True))
        own_names = [given.get(row, str(row)) for row in range(outputs)]
    return Head(extended, [*own_names, *(names[label] for label in added)])


@torch.no_grad()
def with_rows(model: nn.Module, lineage: Lineage, rows: np.ndarray) -> nn.Module:
    """A copy whose output `n` is `model`'s `rows[n]`, in every head that it has."""
    result = _resized(model, lineage, len(rows))
    old, new, wider = map(named_tensors, (model, result, _resized(model, lineage, len(rows) + 1)))
    known = np.flatnonzero(rows != UNKNOWN).tolist()
    for name, tensor in new.items():
        if known and tensor.shape != wider[name].shape:
            source = old[name]
            if len(source) == 1:  # a lone logit is class 1's score, and class 0's is zero
                source = F.pad(source, (0, 0) * (source.ndim - 1) + (1, 0))
            tensor[known] = source[rows[known].tolist()].to(tensor)
    return result


def _resized(model: nn.Module, lineage: Lineage, classes: int) -> nn.Module:
    origin = lineage.origin
    assert origin is not None
    if is_factory(origin.spec):
        resize_output(result := deepcopy(model), classes)
        return result
    result = plain_copy(rebuild(replace(origin, options=origin.options | {"classes": classes})))
    for plan in lineage.plans:
        result = plan.apply(result, share_uncut=True)
    return with_weights_of(model, result)
