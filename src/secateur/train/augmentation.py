"""Random changes to a whole batch of images at once, on its own device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from secateur.data import Batch, Samples
from secateur.data.images import ImageDataset
from secateur.tasks import Task
from secateur.train.settings import Training

_SMALL_SIDE = 64
_LEAST_AREA = 0.25


@dataclass(frozen=True)
class Augmentation:
    crop: bool = False
    flip: bool = False
    zoom: bool = False
    """Enlarging blurs an image, and a student would learn to imitate its teacher on blurred ones."""
    distort: bool = False
    """Changes that may falsify a target, for a teacher to answer afresh. They make few images go far."""
    drop_targets: bool = False

    @classmethod
    def choose(
        cls,
        samples: Samples,
        settings: Training,
        task: Task,
        *,
        teacher_suffices: bool,
        uses_targets: bool = False,
    ) -> Augmentation:
        """As much as is safe. `teacher_suffices` says that the loss can do without the targets."""
        example = samples.example()
        if not settings.augment or not _is_images(example) or (task.takes_targets and uses_targets):
            return cls()
        flip = example.inputs[0].shape[1] == 3 if settings.flip is None else settings.flip
        if teacher_suffices and task.has_few(samples):
            return cls(crop=not task.distorts, flip=flip, distort=task.distorts, drop_targets=True)
        has_own_transforms = not isinstance(samples.dataset, ImageDataset | TensorDataset | None)
        is_free = task.is_invariant(example.target) or (teacher_suffices and not uses_targets)
        crop = is_free and not has_own_transforms
        is_large = max(example.inputs[0].shape[2:]) > _SMALL_SIDE
        return cls(crop, crop and flip, zoom=crop and is_large and not teacher_suffices)

    def __call__(self, batch: Batch) -> Batch:
        if self.crop:
            batch = batch.map_inputs(lambda images: crop_and_flip(images, self.flip, self.zoom))
        if self.distort:
            batch = batch.map_inputs(lambda images: distorted(images, self.flip))
        return Batch(batch.args, batch.kwargs) if self.drop_targets else batch


def _is_images(batch: Batch) -> bool:
    images, *others = batch.inputs
    return not others and images.ndim == 4 and images.shape[1] in (1, 3) and images.is_floating_point()


def crop_and_flip(images: torch.Tensor, flip: bool, zoom: bool = False) -> torch.Tensor:
    """Shift images by whole pixels, up to an eighth of a side. With `zoom`, enlarge a part of each."""
    count, _, height, width = images.shape
    if not zoom:
        scale = torch.ones(count, 2)
        pixels = [torch.randint(-(side // 8), side // 8 + 1, (count,)) / side for side in (width, height)]
        shift = 2 * torch.stack(pixels, 1)
    else:
        area = torch.empty(count).uniform_(_LEAST_AREA, 1)
        aspect = torch.empty(count).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
        scale = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
        shift = (1 - scale) * torch.empty(count, 2).uniform_(-1, 1)
    return _warped(images, scale.diag_embed(), shift, flip, "bilinear")


def distorted(images: torch.Tensor, flip: bool) -> torch.Tensor:
    """Scale, stretch, turn and tint half of the images. The others only move, to keep the student sharp."""
    images, others = images.tensor_split(2)

    def up_to(most: float, *shape: int) -> torch.Tensor:
        return torch.empty(len(images), *shape).uniform_(-most, most)

    scale, angle = (up_to(0.3, 1, 1) + up_to(0.15, 1, 2)).exp(), up_to(0.15)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    images = _warped(images, turn * scale, up_to(0.25, 2), flip, "bicubic")
    gain, offset = ((up_to(0.2, 1, 1, 1) + up_to(0.1, images.shape[1], 1, 1)).to(images) for _ in range(2))
    tinted = torch.addcmul(offset * images.std(), images, gain.exp())
    return torch.cat([tinted, crop_and_flip(others, flip)]) if len(others) else tinted


def _warped(
    images: torch.Tensor, linear: torch.Tensor, shift: torch.Tensor, flip: bool, mode: str
) -> torch.Tensor:
    if flip:
        linear[:, :, 0] *= 2 * torch.randint(2, (len(images), 1)) - 1
    affine = torch.cat([linear, shift[:, :, None]], 2).to(images, non_blocking=True)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)
