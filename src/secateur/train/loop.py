"""The training loop: fine-tuning, sparsity training and distillation."""

import math
import time
from dataclasses import asdict
from itertools import chain

import torch
from torch import nn

from secateur import distributed
from secateur.data import Samples
from secateur.errors import SecateurError
from secateur.graph import set_mode
from secateur.progress import track
from secateur.randomness import generators_restored
from secateur.tasks import Task, infer_task
from secateur.train.checkpoints import Checkpoints
from secateur.train.history import History, has_converged, last_step
from secateur.train.objective import Objective
from secateur.train.schedule import Schedule
from secateur.train.settings import Training
from secateur.train.step import Stepper
from secateur.train.teacher import Teacher

_STEPS_BETWEEN_CHECKS = 50  # reading the loss makes the host wait for the device


def fit(
    model: nn.Module,
    samples: Samples,
    settings: Training,
    *,
    teacher: Teacher | None = None,
    task: Task | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
) -> History:
    """Train `model` in place, on its own device, and leave it in eval mode.

    The loss is the task's. A `teacher` adds distillation, which needs no labels. Given the `checkpoints` of
    an earlier call, this one carries on from there, or just loads the result if that call finished.
    """
    checkpoints = checkpoints or Checkpoints()
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.contiguous()
    if saved := checkpoints.load():
        model.load_state_dict(saved["model"])
    try:
        if saved and "history" in saved:
            return History(**saved["history"])
        with generators_restored(), torch.enable_grad():
            schedule = Schedule(samples, settings, seed)
            if not schedule.steps:
                return History([], converged=False, steps=0, images=0, seconds=0.0)
            if task is None:
                (task := infer_task(model, {"data": samples.example()})).adapt(model, samples.example())
            stepper = Stepper(Objective(model, samples, teacher, task, settings), schedule)
            history = _run(model, stepper, schedule, checkpoints, saved)
    finally:
        set_mode(model, training=False)
    _share_buffers(model)
    _check_finite(*model.parameters())
    checkpoints.save({"model": model.state_dict(), "history": asdict(history)})
    return history


def _run(
    model: nn.Module, stepper: Stepper, schedule: Schedule, checkpoints: Checkpoints, saved: dict | None
) -> History:
    device, per_epoch, settings = stepper.placement.device, schedule.steps_per_epoch, schedule.settings
    losses, done, started = torch.zeros(schedule.steps, device=device), 0, time.perf_counter()
    if saved:
        stepper.optimiser.load_state_dict(saved["optimiser"])
        losses, done, started = saved["losses"].to(device), saved["done"], started - saved["seconds"]
    batches = schedule.batches(done)
    end = last_step(losses[:done], per_epoch, settings.tolerance) if settings.until_converged else math.inf
    for step in track(range(done, schedule.steps), "Training"):
        schedule.reseed(step)
        rate = 1.0 if settings.constant_rate else schedule.rate(step)
        loss = stepper(next(batches), rate * min(1, (end - step) / per_epoch))
        losses[step], done = distributed.total(loss) / distributed.world_size(), step + 1
        if done % _STEPS_BETWEEN_CHECKS == 0:
            _check_finite(losses)
        if settings.until_converged and done % per_epoch == 0:
            end = last_step(losses[:done], per_epoch, settings.tolerance)
        if done >= end:
            break
        if checkpoints.due:
            progress = {"losses": losses, "done": done, "seconds": time.perf_counter() - started}
            checkpoints.save(
                {"model": model.state_dict(), "optimiser": stepper.optimiser.state_dict(), **progress}
            )
    _check_finite(losses)
    return History(
        losses=[float(epoch.mean()) for epoch in losses[:done].split(per_epoch)],
        converged=has_converged(losses[:done], per_epoch, settings.tolerance),
        steps=done,
        images=done * schedule.images_per_step,
        seconds=time.perf_counter() - started,
    )


def _check_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise SecateurError("training diverged to NaN or infinity; try a lower learning rate")


def _share_buffers(model: nn.Module) -> None:
    """Each process has folded its own last batch into the running statistics. The first one's stand."""
    buffers = list(model.buffers())
    for buffer, value in zip(buffers, distributed.agreed([x.cpu() for x in buffers]), strict=True):
        buffer.copy_(value)
