"""`secateur.build` and `secateur.export`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from secateur import models
from secateur.backends import Executable, Flat
from secateur.backends.exporting import notes_of, write_export
from secateur.data import example_of
from secateur.graph import plain_copy
from secateur.randomness import generators_restored
from secateur.storage import Lineage, lineage_of, set_lineage


def build(
    spec: str,
    *,
    weights: str | Path | None = None,
    classes: int | None = None,
    width: float = 1.0,
    channels: int | None = None,
    pretrained: bool = True,
) -> nn.Module:
    """The model that a spec such as `timm:resnet18` names. What is pruned from it loads without `model=`.

    It has the file's weights, else the published ones, else (without `pretrained`) random ones.
    """
    # Only weights that stay random may draw on the caller's random stream.
    with generators_restored() if weights or pretrained else nullcontext():
        model, origin = models.build(
            spec, weights=weights, classes=classes, width=width, channels=channels, pretrained=pretrained
        )
    set_lineage(model, Lineage(origin))
    return model


def export(
    model: nn.Module, example: Any, path: str | Path, *, force: bool = False, opset: int | None = None
) -> float:
    """Write a checked float32 .onnx or .pt2 file for any batch size. `example` is any data for `prune`.

    Height and width may vary too, wherever the model and the exporter allow it.
    Returns the file's largest difference from PyTorch, as a share of the largest output.
    """
    lineage, host = lineage_of(model), models.host_of(model)
    model = host.prepare(plain_copy(host.network))
    flat = Flat(model, lineage.resize(example_of(example, model)))
    return write_export(Executable(flat), notes_of(lineage.origin), path, force, opset)
