"""One optimiser step."""

import math

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from secateur import distributed
from secateur.data import Batch
from secateur.errors import SecateurError, first_line
from secateur.graph import Placement, batch_norms
from secateur.graph.running import buffers_restored
from secateur.train.augmentation import Augmentation
from secateur.train.muon import Muon
from secateur.train.objective import Objective
from secateur.train.schedule import Schedule
from secateur.train.settings import Training

# Peak learning rates for a batch of 128: to fine-tune, and from scratch.
_RATES = {"sgd": (0.02, 0.1), "adamw": (2e-4, 1e-3), "muon": (4e-3, 2e-2)}
_LARGEST_GRADIENT = 5.0


class Stepper:
    def __init__(self, objective: Objective, schedule: Schedule) -> None:
        model, task, samples, settings = objective.model, objective.task, schedule.samples, schedule.settings
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise SecateurError("nothing to train: no parameter of the model has requires_grad set")
        plain, example = Placement.of(model), samples.example()
        few_to_distil = objective.few_to_distil
        # A repaired network was fitted to its running statistics, and a short run cannot adapt it to others.
        objective.set_modes(few_to_distil if settings.keep_statistics is None else settings.keep_statistics)
        self.objective: nn.Module = objective
        self._scales = set(objective.scales)
        self.augmentation = Augmentation.choose(
            samples,
            settings,
            task,
            teacher_suffices=objective.teacher_suffices,
            uses_targets=objective.loss is not None,
        )
        gains = task.user_loss is None and plain.dtype == torch.float32 and plain.has_fast_bfloat16
        self.bfloat16 = gains if settings.mixed_precision is None else settings.mixed_precision
        self.placement = self._rehearse(plain, example)
        usual = "sgd" if batch_norms(model) else "adamw"
        if few_to_distil and settings.learning_rate is None:
            usual = "muon"
        self.optimiser = self._optimiser(settings.optimiser or usual, settings, schedule.images_per_step)
        if distributed.world_size() > 1:
            self.objective = DistributedDataParallel(objective, find_unused_parameters=True)

    def __call__(self, batch: Batch, rate: float) -> torch.Tensor:
        """Learn from `batch` at this share of the peak learning rate. The loss stays on the device."""
        loss = self._backward(self.placement.lay_out(self.augmentation(self.placement.move(batch))))
        nn.utils.clip_grad_norm_(self.parameters, _LARGEST_GRADIENT, foreach=True)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group["peak"]
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss

    def _backward(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(batch.inputs[0].device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = self.objective(batch)
        loss.backward()
        return loss.detach().float()

    def _rehearse(self, plain: Placement, example: Batch) -> Placement:
        """Go forward and back once, leaving no trace, so that a model that cannot train says so at once."""
        try:
            with buffers_restored(self.objective):
                return plain.fastest(lambda place: self._backward(place(example)))
        except SecateurError:
            raise
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            precision = " in bfloat16 (see mixed_precision)" if self.bfloat16 else ""
            raise SecateurError(
                f"the model or its loss fails in train mode{precision}: {first_line(error)}"
            ) from error
        finally:
            self.objective.zero_grad()

    def _optimiser(self, kind: str, settings: Training, batch_size: int) -> torch.optim.Optimizer:
        rate = settings.learning_rate or _RATES[kind][settings.from_scratch] * math.sqrt(batch_size / 128)
        scales = self._scales if settings.scale_rate else set()
        others = [p for p in self.parameters if p not in scales]
        matrices, vectors = [p for p in others if p.ndim > 1], [p for p in others if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay, "peak": rate},
            {"params": vectors, "weight_decay": 0.0, "peak": rate},
        ]
        if own := [p for p in self.parameters if p in scales]:
            groups.append({"params": own, "weight_decay": 0.0, "peak": settings.scale_rate})
        if kind == "muon":
            return Muon(groups, rate, torch.bfloat16 if self.bfloat16 else torch.float32)
        if kind == "sgd":  # fused SGD fails if some parameters get their first gradient later than others
            return torch.optim.SGD(groups, rate, momentum=0.9, nesterov=True, foreach=True)
        return torch.optim.AdamW(groups, rate, fused=True)
