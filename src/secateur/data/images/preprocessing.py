"""The evaluation transform: resize, centre crop, normalise."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from secateur.data.images.decoding import MAX_PIXELS, grey_or_rgb
from secateur.errors import SecateurError

MAX_SIDE = 4096
LETTERBOX_GREY = 114
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}


class Frame(NamedTuple):
    """An image's size once resized, and where the model's input starts in that. Padding makes it negative."""

    height: int
    width: int
    top: int
    left: int


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    """Height and width."""
    crop: float = 1.0
    """The share of the resized short side that the centre crop keeps."""
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    squash: bool = False
    """Resize each side on its own, giving up the aspect ratio."""
    pad: bool = False
    """Fit the long side instead of the short one, and fill the rest with the mean."""
    bgr: bool = False
    """Reverse the channels, last of all."""
    fill: int | None = None
    """The grey level that `pad` fills with, in place of the mean."""
    native: bool = False
    """Crop without resizing, which would change the very faults that a model restores."""

    def __post_init__(self) -> None:
        for field in ("size", "mean", "std"):  # JSON and flags give lists
            object.__setattr__(self, field, tuple(getattr(self, field)))
        sides_fit = all(isinstance(side, int) and 0 < side <= MAX_SIDE for side in self.size)
        rules = [
            ("size", len(self.size) == 2 and sides_fit, f"a height and a width from 1 to {MAX_SIDE}"),
            ("crop", 0.25 <= self.crop <= 2, "from 0.25 to 2"),
            ("interpolation", self.interpolation in _FILTERS, f"one of {', '.join(_FILTERS)}"),
            ("mean", self.channels in (1, 3) and all(map(math.isfinite, self.mean)), "1 or 3 numbers"),
            ("std", len(self.std) == self.channels, "as long as mean"),
            ("std", all(0 < value < math.inf for value in self.std), "positive"),
            ("fill", self.fill is None or self.fill in range(256), "from 0 to 255"),
            *(
                (name, isinstance(getattr(self, name), bool), "true or false")
                for name in ("squash", "pad", "bgr", "native")
            ),
        ]
        for field, holds, wanted in rules:
            if not holds:
                raise SecateurError(f"preprocessing: {field} must be {wanted}, not {getattr(self, field)!r}")

    @property
    def channels(self) -> int:
        return len(self.mean)

    def to_json(self) -> dict[str, Any]:
        unset = [
            key for key in ("pad", "bgr", "fill", "native") if vars(self)[key] is getattr(type(self), key)
        ]
        fields = {key: item for key, item in asdict(self).items() if key not in unset}
        return {key: list(item) if isinstance(item, tuple) else item for key, item in fields.items()}

    @classmethod
    def from_json(cls, fields: Any) -> Preprocessing:
        try:
            return cls(**fields)
        except TypeError as error:
            raise SecateurError(f"preprocessing: malformed settings ({error})") from error

    def pixels(self, image: Image.Image) -> torch.Tensor:
        """The resized and cropped image, as uint8 CHW."""
        image, mode = grey_or_rgb(image), "L" if self.channels == 1 else "RGB"
        pixels = np.array(self._fit(image if image.mode == mode else image.convert(mode)))
        return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1)))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 CHW or NCHW to the model's float32 input."""
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32, device=pixels.device)
        inputs = (pixels.float() / 255).sub_(mean[:, None, None]).div_(std[:, None, None])
        return inputs.flip(-3) if self.bgr else inputs

    def denormalise(self, inputs: torch.Tensor) -> torch.Tensor:
        """Back to a scale of 0 to 255."""
        mean, std = torch.tensor([self.mean, self.std], device=inputs.device)[:, :, None, None]
        return 255 * ((inputs.flip(-3) if self.bgr else inputs) * std + mean)

    def frame(self, height: int, width: int) -> Frame:
        full = self._resized(height, width)
        return Frame(*full, *map(_margin, full, self.size, strict=True))

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        if self.crop == 1 and image.size == (width, height):
            return image
        full_height, full_width, top, left = self.frame(image.height, image.width)
        resampling = _FILTERS[self.interpolation]
        if full_height * full_width > MAX_PIXELS and self.crop <= 1:  # a sliver: enlarge only what stays
            across, down = image.width / full_width, image.height / full_height
            box = (left * across, top * down, (left + width) * across, (top + height) * down)
            return image.resize((width, height), resampling, box)
        resized = image.resize((full_width, full_height), resampling)
        fill = tuple(round(255 * x) if self.fill is None else self.fill for x in self.mean) if self.pad else 0
        fitted = Image.new(image.mode, (width, height), fill)
        fitted.paste(resized, (-left, -top))
        return fitted

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """The size before cropping, rounded as torchvision and timm round it."""
        if self.native:
            return height, width
        # The nudge keeps 224 / (224 / 232) from flooring to 231.
        least_height, least_width = (max(1, math.floor(side / self.crop + 1e-9)) for side in self.size)
        if self.squash:
            return least_height, least_width
        if least_height == least_width and not self.pad:
            short = min(height, width)
            return least_height * height // short, least_width * width // short
        shrink = (max if self.pad else min)(height / least_height, width / least_width)
        return max(1, round(height / shrink)), max(1, round(width / shrink))


def _margin(full: int, kept: int) -> int:
    return round((full - kept) / 2) if full >= kept else -((kept - full) // 2)
