"""Keep a `checkpoints` folder to the call that filled it."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from secateur import distributed, storage
from secateur.checksum import digest
from secateur.data import Samples, Splits, tensors_in
from secateur.data.images import ImageDataset
from secateur.graph import named_tensors
from secateur.methods import Job, Method
from secateur.train import Checkpoints, Training

_FINGERPRINTED_SAMPLES = 64


def claim_checkpoints(
    checkpoints: Checkpoints, model: nn.Module, splits: Splits, training: Training, **settings: Any
) -> bool:
    """Refuse them if other weights, data or settings made them. True if there is work to resume."""
    if checkpoints.folder is None:
        return False
    facts = {
        "weights": digest(named_tensors(model).values()),
        "data": _fingerprint(splits.train),
        "val": splits.val and _fingerprint(splits.val),
        "processes": distributed.world_size(),
    }
    return storage.claim(checkpoints.folder, facts | vars(training) | settings)


def claim_for_job(job: Job, methods: Sequence[Method], **settings: Any) -> None:
    splits, groups = job.splits, [group.name for group in job.graph.groups]
    settings |= {"method": [[x.name, x.settings] for x in methods], "task": type(job.task).__name__}
    if claim_checkpoints(
        job.checkpoints, job.model, splits, job.training, groups=groups, seed=job.seed, **settings
    ):
        # What was read before the interruption has left no fingerprints.
        splits.count_as_fitted(splits.train if splits.trains else splits.calibration)


def _fingerprint(samples: Samples) -> str:
    """Their number, their files, and the first few unless a random transform changes those on each read."""
    first, again = (digest(tensors_in(samples.example(_FINGERPRINTED_SAMPLES))) for _ in range(2))
    files = samples.dataset.images.fingerprint() if isinstance(samples.dataset, ImageDataset) else ""
    return f"{len(samples)} samples {first if first == again else 'that vary'} {files}"
