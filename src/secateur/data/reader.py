"""Telling a model's inputs from their labels, and a batch from a sample."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.utils.data import default_collate, default_convert

from secateur.data.batch import Batch, has_boxes, tensors_in
from secateur.errors import SecateurError, first_line

_LABEL_KEYS = ("labels", "label", "targets", "target", "y", "class", "masks", "mask")
_INPUT_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x")
_MOST_LISTED = 8  # a longer list of a detector's images is a dataset


class BatchReader:
    """Reads a model's batches. Its signature tells `(left, right)` from `(input, label)`."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        positional = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self._names = {x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        self._required = [x.name for x in positional if x.default is x.empty]
        self._takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._takes_list = bool(positional) and "list[" in str(positional[0].annotation).lower()
        # Some of torchvision's detectors have no annotations.
        self._takes_list |= any(
            x.__module__.startswith("torchvision.models.detection") for x in type(model).__mro__
        )
        self._takes_mapping = cache(lambda: len(self._required) == 1 and _looks_up_keys(model))
        self._stem = next((x for x in model.modules() if isinstance(x, _ConvNd | nn.Linear)), None)

    def __call__(self, raw: Any) -> Batch:
        batch = self._read(default_convert(raw))
        if not any(tensor.ndim for tensor in batch.inputs):
            raise SecateurError("a batch holds no tensor of samples")
        if isinstance(batch.target, list) and all(map(_is_number, batch.target)):
            return replace(batch, target=torch.tensor(batch.target))
        return batch

    def _read(self, raw: Any) -> Batch:
        if isinstance(raw, Batch):
            return raw
        if isinstance(raw, torch.Tensor):
            return Batch((raw,))
        if isinstance(raw, Mapping):
            return self._from_mapping(raw)
        if not isinstance(raw, list | tuple) or not tensors_in(raw):
            raise SecateurError(
                f"a batch must be a tensor, (input, label) or a mapping of tensors, not {type(raw).__name__}"
            )
        (first, *rest), needed = raw, max(1, len(self._required))
        if isinstance(first, torch.Tensor):
            if self._takes_list and all(isinstance(x, torch.Tensor) and x.ndim == first.ndim for x in rest):
                return Batch((list(raw),))
            return Batch(tuple(raw[:needed]), {}, raw[needed] if len(raw) > needed else None)
        inputs = (
            Batch((list(first),)) if needed == 1 and isinstance(first, list | tuple) else self._read(first)
        )
        return Batch(inputs.args, inputs.kwargs, rest[0] if rest else None)

    def _from_mapping(self, raw: Mapping[str, Any]) -> Batch:
        # An optional `labels` would make the model return its loss. Any other name that it takes is an input.
        taken = self._names - {"labels", "label", "targets"} | set(self._required)
        keys = {str(key).lower(): key for key in raw if key not in taken}
        label_key = next((keys[name] for name in _LABEL_KEYS if name in keys), None)
        fields, target = {key: x for key, x in raw.items() if key != label_key}, raw.get(label_key)  # type: ignore[arg-type]
        named = {key: value for key, value in fields.items() if key in taken}
        if (named and named.keys() >= set(self._required)) or not self._names:
            return Batch((), fields if self._takes_any_keyword else named, target)
        if self._takes_mapping():
            return Batch((dict(raw),), {}, target)
        stacks = [key for key in fields.keys() - named if any(x.ndim > 1 for x in tensors_in(fields[key]))]
        candidates = [keys[name] for name in _INPUT_KEYS if keys.get(name) in stacks][:1] or stacks
        if len(candidates) != 1 or len(self._required) > 1:
            raise SecateurError(
                f"cannot tell which of a batch's fields ({', '.join(map(str, raw))}) the model takes; "
                "its inputs must be tensors, named as in `forward`"
            )
        return Batch((fields[candidates[0]],), named, target)

    def is_one_batch(self, data: Any) -> bool:
        """As opposed to a sequence of batches or of samples."""
        if not isinstance(data, list | tuple):
            return isinstance(data, torch.Tensor | Mapping | Batch)
        if not data or not all(isinstance(x, torch.Tensor) for x in data):
            return False
        if len(self._required) > 1:
            return True
        if self._is_listed(data[0]):
            return len(data) <= _MOST_LISTED
        # A list may hold batches of several image sizes. A loader gives `(input, label)` as a list too.
        return len({(x.dtype, x.ndim if isinstance(data, list) else x.shape[1:]) for x in data}) > 1

    def is_one_sample(self, item: Any) -> bool:
        """It has a lone number for its label, or an input with no batch axis for the first layer."""
        item = default_convert(item)
        if self._is_listed(item) or _is_boxed(item):
            return True
        if isinstance(item, Mapping):
            label = next((item[key] for key in _LABEL_KEYS if key in item), None)
        else:
            label = item[-1] if isinstance(item, list | tuple) and len(item) == 2 else None
        if _is_number(label):
            return len(self._required) < 2
        first = next(iter(tensors_in(item)), None)
        if first is None or self._takes_list or not first.is_floating_point():
            return False
        if isinstance(self._stem, _ConvNd):
            return first.ndim == 1 + len(self._stem.kernel_size) and len(first) == self._stem.in_channels
        return first.ndim == 1

    def collate(self, samples: list[Any]) -> Any:
        if not self._is_listed(samples[0]):
            if not _is_boxed(samples[0]):
                return _stacked(samples)
            return _stacked([image for image, _ in samples]), [target for _, target in samples]
        images, targets = (
            (samples, None) if torch.is_tensor(samples[0]) else map(list, zip(*samples, strict=True))
        )
        return Batch((images,), {}, targets).copy()

    def _is_listed(self, sample: Any) -> bool:
        """It is a detector's image, alone or with its boxes."""
        if isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[1], Mapping):
            sample = sample[0]
        return self._takes_list and isinstance(sample, torch.Tensor) and sample.ndim == 3


def _stacked(samples: list[Any]) -> Any:
    """PyTorch's collation. In a table's rows, lists become tensors, and text and pictures are left out."""
    try:
        if isinstance(samples[0], Mapping):
            keys = [key for key, value in samples[0].items() if _is_numeric(value)]
            samples = [
                {key: torch.as_tensor(row[key]) if isinstance(row[key], list) else row[key] for key in keys}
                for row in samples
            ]
        return default_collate(samples)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SecateurError(
            f"the samples do not stack into a batch ({first_line(error)}); they must be tensors of one size, "
            "or come from a DataLoader with `batch_size=1`"
        ) from error


def _is_boxed(sample: Any) -> bool:
    return isinstance(sample, list | tuple) and len(sample) == 2 and has_boxes(sample[1:])


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, torch.Tensor) and not value.ndim)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and not isinstance(value[0], torch.Tensor | Mapping) and _is_numeric(value[0])
    return isinstance(value, torch.Tensor | np.ndarray | Number)


class _LookedUp(BaseException):
    pass


class _Tripwire(dict):
    """Stops a forward pass as soon as it asks for a field."""

    def __getitem__(self, key: Any = "", *_: Any) -> Any:
        raise _LookedUp if isinstance(key, str) else KeyError(key)

    get = pop = items = values = keys = __contains__ = __getitem__


def _looks_up_keys(model: nn.Module) -> bool:
    try:
        model(_Tripwire())
    except _LookedUp:
        return True
    except Exception:  # whatever a model raises when it wants a tensor
        return False
    return True
