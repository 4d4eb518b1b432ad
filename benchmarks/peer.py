"""Torch-Pruning at its best: a search over its settings, and batch-norm recalibration, which it lacks."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
import torch_pruning as tp
from recalibration import recalibrate
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from secateur.tasks.classification.predictions import evaluate

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "max-normalised magnitude": partial(tp.importance.GroupMagnitudeImportance, normalizer="max"),
    "own-layer magnitude": partial(tp.importance.GroupMagnitudeImportance, group_reduction="first"),
    "LAMP": tp.importance.LAMPImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
}


@dataclass(frozen=True)
class Setting:
    importance: str
    is_global: bool
    cuts_streams: bool

    def __str__(self):
        scope = "global" if self.is_global else "uniform"
        return f"{scope} {self.importance}{'' if self.cuts_streams else ', inside blocks'}"


class Peer:
    def __init__(self, model, samples):
        """`samples` have labels, which Taylor importance needs and which choose among the settings."""
        self.model, self.samples, self.example = copy.deepcopy(model), samples, samples.example(1).inputs[0]
        for batch in samples[:256].batches(16):
            F.cross_entropy(batch.run(self.model), batch.target).backward()
        self.whole = macs(self.model, self.example)

    def best_setting(self, keep_macs, round_to=None):
        count = 1024 if self.example.shape[-1] < 64 else 192

        def accuracy(setting):
            try:
                model = self.cut_to(setting, lambda cut: self.keeps(cut) <= keep_macs, round_to, steps=5)
            except RuntimeError, IndexError:  # it cannot cut streams that have zero-padded shortcuts
                return 0
            recalibrate(model, self.samples[: count // 2])
            return evaluate(model, self.samples[count // 2 : count]).accuracy

        # Within one layer, the other importances rank channels much as magnitude does.
        settings = [Setting(*x) for x in product(IMPORTANCES, (True, False), (True, False))]
        return max(
            (x for x in settings if x.is_global or x.importance in ("magnitude", "Taylor")), key=accuracy
        )

    def pruned(self, setting, is_enough, round_to=None):
        model = self.cut_to(setting, is_enough, round_to, steps=7)
        recalibrate(model, self.samples)
        return model

    def keeps(self, model):
        return macs(model, self.example) / self.whole

    def cut_to(self, setting, is_enough, round_to, steps):
        """The lightest cut that is enough. Torch-Pruning takes a share of channels, so this bisects it."""
        low, high, best = 0.0, 0.95, None
        for _ in range(steps):
            ratio = (low + high) / 2
            if is_enough(model := self.cut(setting, ratio, round_to)):
                high, best = ratio, model
            else:
                low = ratio
        if best is None:
            raise RuntimeError(f"{setting} does not reach the budget")
        return best

    def cut(self, setting, ratio, round_to):
        model = copy.deepcopy(self.model)
        for own, original in zip(model.parameters(), self.model.parameters(), strict=True):
            own.grad = None if original.grad is None else original.grad.clone()
        tp.pruner.BasePruner(
            model,
            self.example,
            IMPORTANCES[setting.importance](),
            global_pruning=setting.is_global,
            pruning_ratio=ratio,
            max_pruning_ratio=0.95,
            round_to=round_to,
            **self.options(model, setting),
        ).step()
        model.zero_grad()
        return model.eval()

    def options(self, model, setting):
        head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
        return {"ignored_layers": [head, *([] if setting.cuts_streams else stream_writers(model))]}


def stream_writers(model):
    """The last convolution of each block, in the ResNets and MobileNets that are benchmarked."""
    blocks = [block for block in model.modules() if block is not model]
    own = ([layer for layer in block.children() if isinstance(layer, nn.Conv2d)] for block in blocks)
    return [convolutions[-1] for convolutions in own if len(convolutions) > 1]


def macs(model, example):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(example)
    return counter.get_total_flops() // 2
