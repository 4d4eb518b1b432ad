"""What a training run can be told."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from secateur.settings import Settings


@dataclass(frozen=True)
class Training(Settings):
    """The defaults fine-tune a trained network. A field left at None is chosen to suit the model and data."""

    name: ClassVar[str] = "training"

    epochs: float = 1.0
    steps: int | None = None
    """Overrides `epochs`."""
    from_scratch: bool = False
    """The weights are random, so the default learning rate is higher."""
    learning_rate: float | None = None
    """The peak, between a linear warm-up and a cosine decay."""
    constant_rate: bool = False
    """No warm-up and no decay."""
    batch_size: int | None = None
    """Over all processes."""
    optimiser: Literal["sgd", "adamw", "muon"] | None = None
    """SGD with batch norm, else AdamW. But Muon when distilling from few images at the default rate."""
    weight_decay: float = 5e-4
    sparsity: float = 0.0
    """The weight of an L1 penalty on batch-norm scales."""
    sparsity_floor: float = 0.0
    """The penalty lapses while the sum of those scales is under this."""
    scale_rate: float | None = None
    """The peak learning rate of those scales, if not that of the rest."""
    augment: bool = True
    """False switches off crops, flips and distortion alike."""
    flip: bool | None = None
    """On for colour images. Grey ones are often digits or letters, which a mirror changes."""
    keep_statistics: bool | None = None
    """Batch norm uses its running statistics and leaves them alone. On when distilling from few images."""
    mixed_precision: bool | None = None
    """bfloat16. On where the device computes it natively, unless the loss is the user's own."""
    tolerance: float = 0.02
    """The loss has converged once it changes by less than this share from one epoch to the next."""
    until_converged: bool = False
    """Once the loss has converged, lower the rate to zero over one more epoch, and stop."""

    @property
    def has_steps(self) -> bool:
        return bool(self.epochs if self.steps is None else self.steps)

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("learning_rate", "scale_rate", "batch_size"):
            self.require(setting, getattr(self, setting) != 0, "positive")
        self.require("optimiser", self.optimiser in (None, "sgd", "adamw", "muon"), "sgd, adamw or muon")
