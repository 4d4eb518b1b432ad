"""Sharing work between the processes of `torch.distributed`. With one process, each call does nothing."""

import gc
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist

from secateur.errors import SecateurError


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def share[T](work: Sequence[T]) -> Sequence[T]:
    """This process's part of `work`. It may be empty."""
    return work[rank() :: world_size()]


def total(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over all processes, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gathered[T](value: T) -> list[T]:
    """Every process's value, by rank."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def agreed[T](value: T) -> T:
    """The first process's value."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def on_first[T](work: Callable[[], T]) -> T:
    """The first process does the work while the others wait, and all get its result or its refusal."""
    outcome: T | SecateurError | None = None
    if rank() == 0:
        try:
            outcome = work()
        except SecateurError as refusal:
            outcome = refusal
    if isinstance(outcome := agreed(outcome), SecateurError):
        raise outcome
    return cast(T, outcome)


def leave() -> None:
    """Wait for the other processes, and shut the group down."""
    # A gloo thread that frees a Python tensor as the interpreter exits aborts the process. A barrier has no
    # such tensor, and once spent DDP wrappers let go of the group, destroying it joins the threads.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
