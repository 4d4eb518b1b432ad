"""The metric in which a split layer's error counts: an error E of its matrix moves the output by tr(EᵀA E G).

A is the second moment of the input's k×1 patches, and G that of the 1×k patches of the output's gradient.
They are the two factors of K-FAC (Martens and Grosse 2015), taken at the channels between the halves.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from secateur import distributed
from secateur.calibration.batches import Calibration
from secateur.calibration.patches import Patches
from secateur.calibration.products import add_lower_gram, mirrored, require_finite
from secateur.graph import Layer
from secateur.transforms.factors import half_geometries, kernel_of, matrix_shape


class KroneckerFactors:
    def __init__(self, layer: Layer, calibration: Calibration) -> None:
        self.layer, self.config = layer, calibration.config
        module: Any = calibration.model.get_submodule(layer.name)
        self.weight, self.bias = module.weight, module.bias
        op, is_linear = calibration.graph.path.tape.ops[layer.op], self.weight.ndim == 2
        self.result = op.outputs[0]
        self.is_overwritten = calibration.graph.path.tape.is_overwritten(self.result)
        self.halves = [] if is_linear else half_geometries(op, kernel_of(self.weight.shape))
        self.inputs, self.gradients = (self.weight.new_zeros(n, n) for n in matrix_shape(self.weight.shape))
        self.samples = 0

    def watch(self, result: torch.Tensor, source: torch.Tensor) -> Callable[[torch.Tensor], None]:
        self.samples += len(source)
        self._add(self.inputs, source, self.halves[0] if self.halves else {})
        return self._add_gradient

    def finish(self) -> None:
        self.samples = sum(distributed.gathered(self.samples))
        self.inputs, self.gradients = (mirrored(distributed.total(x)) for x in (self.inputs, self.gradients))
        require_finite(self.inputs, self.gradients)

    def _add_gradient(self, gradient: torch.Tensor) -> None:
        """A position between the halves reaches the outputs to its left by its later taps: a mirror image."""
        geometry = {}
        if self.halves:
            geometry = self.halves[1] | {"stride": (1, 1), "padding": "same"}
            if (stride := self.halves[1]["stride"][1]) > 1:
                spaced = gradient.new_zeros(*gradient.shape, stride)
                spaced[..., 0] = gradient
                gradient = spaced.flatten(-2)
        self._add(self.gradients, gradient, geometry, mirror=True)

    def _add(
        self, total: torch.Tensor, x: torch.Tensor, geometry: dict[str, Any], mirror: bool = False
    ) -> None:
        kernel = geometry.get("kernel_size", ())
        positions = x[0].numel() * prod(kernel) / len(total) / prod(geometry.get("stride", ()))
        share = max(self.config.positions, len(total) // 16) / positions
        patches = Patches(geometry, x, kernel, share).inputs(x)
        add_lower_gram(total, (patches.flip(1) if mirror else patches).flatten(1))


def damped(moment: torch.Tensor, by_own: float, by_mean: float) -> torch.Tensor:
    """Scaled to a mean diagonal of 1. That then grows by shares of itself and of its mean."""
    moment = moment / moment.diagonal().mean().clamp(min=1e-30)
    moment.diagonal().mul_(1 + by_own).add_(by_mean)
    return moment
