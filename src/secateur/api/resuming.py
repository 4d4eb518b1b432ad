"""Keep a `checkpoints` folder to the call that filled it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from secateur import distributed, storage
from secateur.data import Samples, tensors_in
from secateur.graph.surgery import named_tensors
from secateur.methods import Job

_FINGERPRINTED_SAMPLES = 64


def claim_checkpoints(job: Job, **settings: Any) -> None:
    """Refuse the job's checkpoints if other settings, weights or data made them."""
    if job.checkpoints.folder is None:
        return
    facts = {
        "weights": fingerprint(job.model),
        "groups": [group.name for group in job.graph.groups],
        "data": _glimpse(job.data),
        "val": job.val and _glimpse(job.val),
        "seed": job.seed,
        "processes": distributed.world_size(),
    }
    storage.claim(job.checkpoints.folder, facts | vars(job.training) | settings)


def fingerprint(model: nn.Module) -> str:
    return _digest(named_tensors(model).values())


def _glimpse(samples: Samples) -> str:
    """Their number and the first few, unless a random transform makes those differ from read to read."""
    first, again = (_digest(tensors_in(samples.example(_FINGERPRINTED_SAMPLES))) for _ in range(2))
    return f"{len(samples)} samples {first if first == again else 'that vary'}"


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
