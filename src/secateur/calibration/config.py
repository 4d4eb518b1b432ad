"""The constants of the statistics, the ordering, the allocation and the refit."""

from dataclasses import dataclass
from typing import ClassVar

from secateur.settings import Settings


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """The defaults were chosen on held-out images, with ResNets, MobileNetV2 and YOLOv5n."""

    name: ClassVar[str] = "config"

    statistics_samples: int = 384
    """For covariances and gradient moments. More barely change the result."""
    damage_samples: int = 192
    """Others, for the damage curves: on its own samples, a wide layer can predict anything."""
    compensation_samples: int = 256
    """For the covariances, where there is no ordering to have gathered them."""
    detector_samples: int = 1024
    """With fewer, a detector is also shown them mirrored, moved and zoomed."""
    positions: int = 32
    """The fewest rows taken from each sample. Neighbouring positions of a map add little."""
    most_correlated: int = 8192
    """A consumer of more channels keeps only variances, since its matrices would take gigabytes."""
    damping: float = 1e-3
    """Added to a covariance's diagonal, as a share of it, so that it has an inverse."""

    obs_rounds: int = 12
    """Updates of a group's whole matrices. Between them, the search is exact among the likeliest channels."""
    obs_least_round: int = 32
    """Channels. A smaller round would save no time."""
    lasting_share: float = 0.2
    """Of the first layer's damage, what outlasts the refits of all later layers."""
    detector_lasting_share: float = 0.6
    """The same for a detector, whose boxes rest on detail that no later layer can restore."""

    input_damping: float = 0.001
    """Of a split layer's input moment, as a share of its mean diagonal."""
    gradient_damping: float = 0.03
    """The same for its gradient moment, which has seen only one direction for each sample."""
    gradient_shrinkage: float = 0.1
    """Times the outputs for each sample: how far that moment's correlations are distrusted."""
    detector_rank_weight: float = 0.33
    """Of a rank's damage beside a channel's. In a detector, the refit undoes more of it."""
    resolution_samples: int = 64
    """For the damage from each smaller input."""
    resolution_weight: float = 0.3
    """Of that damage. Much of it is the harmless change that any other view of an image brings."""
    scoring_damage: float = 0.5
    """With more damage than this, a smaller input says too little of the model to score it on."""
    factor_ridge: float = 0.1
    """Times the unknowns for each row: how far the correlations of a split layer's inputs are distrusted."""
    factor_rounds: int = 2
    """Of refitting each half to the other. They lower the output's error by about 7%."""
    factor_steps: int = 6
    """Of conjugate gradients in each round. The preconditioner is close, so few are needed."""

    range_samples: int = 64
    """For INT8's ranges and rounding."""
    equalising_samples: int = 16
    """Of those, for each channel's own range."""
    precision_samples: int = 48
    """Others, on which a quantised file is compared with its model."""
    precision_tolerance: float = 0.03
    """The relative squared error that it may have there. That costs an ImageNet model about half a point."""
    precision_share: float = 0.25
    """Of the cut's own error, which it may have besides."""

    pareto_plans: int = 1024
    """Kept at each step, which spaces the front about 0.1% of the cost apart."""
    pareto_sweeps: int = 3
    """Costs are products of widths, so one sweep of the groups is not exact."""

    paused_bytes: int = 600 << 20
    """The activations of paused batches. Early layers get by with few images, as their maps are large."""
    hold_out_every: int = 8
    """One batch in this many checks that a refit helps."""
    rows_per_unknown: int = 32
    """With this many, a regression hardly overfits."""
    least_rows: int = 16384
    """For a layer with few unknowns, whose rows are cheap."""
    least_grouped_rows: int = 2048
    """For a grouped layer, where each row serves every group."""
    plenty_of_rows: int = 49152
    """More gain nothing, even where they are cheap."""
    cheap_table_bytes: int = 160 << 20
    """A layer's rows take no time to speak of up to this size."""
    largest_table_bytes: int = 640 << 20
    """With `paused_bytes`, this bounds the memory."""
    ridge: float = 6
    """Times the unknowns for each row, as a share of the inputs' energy: few rows trust the old weights."""
    ridge_search_rows: int = 5
    """For each unknown. With fewer, the best ridge varies enough to be worth a search."""
    ridge_factor: float = 4
    """That search's step. The error is flat enough near its least for a coarse one."""
    ridge_levels: int = 4
    """Its most steps each way, since each takes a factorisation."""
    ridge_gain: float = 0.002
    """The fall in held-out error that earns another step, being more than noise."""
    newton_gain: float = 0.02
    """The fall in held-out error that earns a second Newton step."""
    merge_damping: float = 0.01
    """Keeps a kept channel from taking on much for a consumer that hardly reads it."""


DEFAULTS = EngineConfig()
