"""Checks that a graph is right, each against the model's own `forward`.

Each gives the largest relative error, over the model's outputs and those of its convolutions and linear
layers. A wrong tie makes that about 1, and rounding about 1e-6.
"""

from contextlib import contextmanager
from math import prod

import numpy as np
import torch
import torchvision  # noqa: F401  (it registers its operators)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from secateur.data import tensors_in
from secateur.graph import Program, Run, copy_of, named_tensors
from secateur.graph.record import record
from secateur.graph.slicing import slice_tensors

TOLERANCE = 2e-3
LAYERS = nn.modules.conv._ConvNd | nn.Linear


def enlivened(model):
    """A copy in which no two channels are alike. Fresh norms and layer scales would hide a mix-up."""
    model = copy_of(model).eval()
    for name, tensor in named_tensors(model).items():
        learnt = isinstance(tensor, nn.Parameter) or "running_" in name
        if learnt and tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
            level = tensor.detach().flatten()[0].item()
            tensor.data = level + torch.empty_like(tensor).uniform_(-0.2, 0.2)
    return model


def _deformable_flops(x, weight, *_, out_shape):
    return 2 * prod(out_shape) * prod(weight[1:])


def _lstm_flops(x, from_input, from_state, *_, out_shape):
    return 2 * prod(x[:-1]) * (prod(from_input) + prod(from_state))


_UNCOUNTED = {
    torch.ops.torchvision.deform_conv2d: _deformable_flops,
    torch.ops.aten.mkldnn_rnn_layer: _lstm_flops,
}


@contextmanager
def flop_counter():
    """PyTorch's own count, which sees attention on a CPU only if it is not fused."""
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=_UNCOUNTED) as counter,
        ):
            yield counter
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def random_plan(groups, seed=0):
    chance = np.random.default_rng(seed)
    return {g: g.best(chance.random(g.size), int(chance.choice(g.widths()[1:]))) for g in groups}


def with_unread_channels(model, graph, seed=0):
    """A copy in which no layer reads some channels, and the plan that removes just those."""
    mixed = {
        group
        for path in graph.paths
        for consumer in path.consumers
        if not any(layer.op == consumer.op and layer.direct for layer in path.layers)
        for group in graph.groups_on(consumer.units)
    }
    plan = random_plan([group for group in graph.groups if group not in mixed], seed)
    stays, zeroed = graph.survivors(plan), copy_of(model)
    weights = named_tensors(zeroed)
    for layer in (layer for path in graph.paths for layer in path.layers):
        if layer.direct and not layer.depthwise:
            lost = torch.from_numpy(~stays[layer.inputs]).view(layer.groups, -1)
            blocks = weights[layer.weight].detach().unflatten(0, (layer.groups, -1))
            (blocks if layer.transposed else blocks.transpose(1, 2))[lost] = 0
    return zeroed, plan


def zeroing_error(model, graph, batch, seed=0):
    """The cut model must equal the full one with the lost channels' outgoing weights zeroed.

    That holds for the groups that only layers read, so those are the ones cut.
    """
    zeroed, plan = with_unread_channels(model, graph, seed)
    return _error_of_cut(zeroed, model, graph.slices(plan), graph, batch, graph.stored_widths(plan))


def shuffling_error(model, graph, batch, seed=0):
    """Channels that the graph calls interchangeable can trade places. This holds across norms too."""
    chance, swap = np.random.default_rng(seed), np.arange(len(graph.owners))
    for group in graph.groups:
        for partition in np.unique(group.partitions):
            units = group.units[group.partitions == partition]
            swap[units] = chance.permutation(units)

    def order(axis):
        if axis.ndim == 2:
            return [order(row) for row in axis]
        indices = np.empty(len(axis), int)
        indices[np.argsort(swap[axis], kind="stable")] = np.argsort(axis, kind="stable")
        return indices.tolist()

    tensors = {
        name: {dim: order(axis) for dim, axis in enumerate(axes) if axis is not None}
        for name, axes in graph.tensors.items()
    }
    return _error_of_cut(model, model, tensors, graph, batch)


def replay_error(model, batch):
    """A tape must give what `forward` gives. Unless the data steers it, that holds for other data too."""
    tape = record(model, batch)
    if not tape.dynamic:
        batch = batch.map_inputs(lambda x: x.flip(0))
    with torch.no_grad():
        run = Run(Program(tape), batch)
        run.until(None)
        expected = tensors_in(batch.map_inputs(torch.clone).run(copy_of(model)))
    return max(map(relative_error, expected, [run[value] for value in tape.outputs], strict=True))


def relative_error(expected, actual):
    if expected.shape != actual.shape or not expected.isfinite().equal(actual.isfinite()):
        return float("inf")
    expected, actual = (x.detach().double().nan_to_num(0, 0, 0) for x in (expected, actual))
    return float((expected - actual).norm() / (expected.norm() + 1e-30))


def _error_of_cut(reference, model, cut, graph, batch, widths=None):
    expected = _activations(reference, graph, batch)
    actual = _activations(slice_tensors(model, cut, widths, share_uncut=True), graph, batch)
    errors = []
    for (name, full), (_, part) in zip(expected, actual, strict=True):
        if name:
            layer = model.get_submodule(name)
            if (
                getattr(layer, "transposed", False)
                or f"{name}.weight" not in graph.tensors
                or len(layer.weight) == 1
            ):
                continue
            if kept := cut.get(f"{name}.weight", {}).get(0):
                full = full.index_select(1 - layer.weight.ndim, torch.tensor(kept))
        errors.append(relative_error(full, part))
    return max(errors)


def _activations(model, graph, batch):
    found = []

    def watch(name, module):
        return module.register_forward_hook(
            lambda *call: found.extend((name, x) for x in tensors_in(call[2]))
        )

    hooks = [watch(name, x) for name, x in model.named_modules() if not name or isinstance(x, LAYERS)]
    if graph.path.tape.dynamic:  # rounding must not change which boxes a detector keeps
        assert not record(model, batch, script=graph.path.tape).failure
    else:
        with torch.no_grad():
            batch.map_inputs(torch.clone).run(copy_of(model, {id(x): x for x in model.parameters()}))
    for hook in hooks:
        hook.remove()
    return found
