"""Keep a `checkpoints` folder to the call that filled it."""

from typing import Any

from torch import nn

from secateur import distributed, storage
from secateur.checksum import digest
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
    is_resumed = storage.claim(job.checkpoints.folder, facts | vars(job.training) | settings)
    if is_resumed:  # what was read before the interruption has left no fingerprints
        job.splits.count_as_fitted(job.data if job.splits.trains else job.calibration)


def fingerprint(model: nn.Module) -> str:
    return digest(named_tensors(model).values())


def _glimpse(samples: Samples) -> str:
    """Their number and the first few, unless a random transform makes those differ from read to read."""
    first, again = (digest(tensors_in(samples.example(_FINGERPRINTED_SAMPLES))) for _ in range(2))
    return f"{len(samples)} samples {first if first == again else 'that vary'}"
