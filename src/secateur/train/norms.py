"""Give a network batch norm for a while, without changing what it computes, and fold it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from secateur.data import Batch
from secateur.graph import Graph, Layer, as_blocks


class _Norm(nn.BatchNorm1d):
    """Its statistics stay those of the first batch. It shifts only if the layer has a bias to fold into."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, layer: Layer, module: Any) -> None:
        super().__init__(len(layer.outputs), device=module.weight.device)
        self.shape, self.dim = (-1, *[1] * (-1 - layer.dim)), layer.dim
        self.bias.requires_grad_(module.bias is not None)
        self.unit = 0.0
        """The layer's mean deviation. Scales are in this unit, so that one threshold suits all layers."""

    def hook(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        if not self.unit:
            rows = output.movedim(self.dim, -1).reshape(-1, self.num_features)
            self.running_mean = rows.mean(0) * self.bias.requires_grad
            self.running_var = (rows - self.running_mean).square().mean(0) + 1e-12
            self.unit = float(self.running_var.sqrt().mean())
            self.weight.data, self.bias.data = (
                self.running_var.sqrt() / self.unit,
                self.running_mean / self.unit,
            )
        gain, shift = (x.view(self.shape).to(output.dtype) for x in self.gain_and_shift())
        return output * gain + shift

    def gain_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        gain = self.unit * self.weight * self.running_var.rsqrt()
        return gain, self.unit * self.bias - gain * self.running_mean


def normalisable(model: nn.Module, graph: Graph) -> dict[Layer, Any]:
    """The standard modules that produce prunable channels."""
    modules, called = dict(model.named_modules()), {call.module for call in graph.path.tape.calls}
    return {
        layer: modules[layer.name]
        for layer in graph.layers
        if layer.direct and layer.outputs.any() and layer.name in called
        if type(modules[layer.name]).__module__.startswith("torch.nn.")
        if isinstance(modules[layer.name], _ConvNd | nn.Linear)
    }


@contextmanager
def given_batch_norm(
    model: nn.Module, layers: dict[Layer, Any], batch: Batch
) -> Iterator[dict[Layer, torch.Tensor]]:
    """Yields each layer's scales."""
    norms = {layer: _Norm(layer, module) for layer, module in layers.items()}
    hooks = [layers[layer].register_forward_hook(norm.hook) for layer, norm in norms.items()]
    for layer, norm in norms.items():
        layers[layer].given_norm = norm
    with torch.no_grad():
        batch.run(model)
    yield {layer: norm.weight for layer, norm in norms.items()}
    with torch.no_grad():
        for (layer, module), hook in zip(layers.items(), hooks, strict=True):
            hook.remove()
            del module.given_norm
            gain, shift = norms[layer].gain_and_shift()
            as_blocks(module.weight, layer).movedim((0, 1), (-2, -1)).mul_(gain.view(layer.groups, -1))
            if module.bias is not None:
                module.bias.mul_(gain).add_(shift)
