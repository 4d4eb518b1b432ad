"""What a normalisation across channels feels of losing one: only the change in its mean and variance.

The channel's own result goes on to other consumers, which answer for it, and may well make up for it. With z
the normalised values, and w a weight of 1 for each in the statistics, a result moves by

    −γ · (mean(Δw · z) + z · mean(Δw · (z² − 1)) / 2)
"""

import torch

from secateur.graph import Op, Run

NORMS = ("group_norm", "layer_norm", "rms_norm")


def moved_by_statistics(run: Run, op: Op, x: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """To first order in `change`, which is Δw. `x` is the operator's input."""
    sets: tuple[int, ...]
    if op.name == "group_norm":
        sets, spread = (len(x), op["num_groups"], -1), (-1, *[1] * (x.ndim - 2))
    else:
        sets, spread = (*x.shape[: -len(op["normalized_shape"])], -1), op["normalized_shape"]
    values, change, centres = x.reshape(sets), change.reshape(sets), op.name != "rms_norm"
    values = values - values.mean(-1, True) if centres else values
    z = values * (values.square().mean(-1, True) + (op["eps"] or 1e-7)).rsqrt()
    moved = centres * (change * z).mean(-1, True) + z * (change * (z.square() - 1)).mean(-1, True) / 2
    return -moved.reshape(x.shape) * (1 if op["weight"] is None else run[op["weight"]].detach().view(spread))
