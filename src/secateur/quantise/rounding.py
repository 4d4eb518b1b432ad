"""Round a layer's weights so that its output moves least (GPTQ, Frantar et al. 2023).

    minimise tr((W − Ŵ) C (W − Ŵ)ᵀ),  with C the covariance of its input channels

Each channel's rounding error is handed on to the channels that are yet to be rounded, or in a
depthwise layer or a stem, to the other taps. What the mean input makes of the errors goes into the bias
(Nagel et al. 2019).
"""

import numpy as np
import torch

from secateur.calibration import InputStats
from secateur.calibration.products import product
from secateur.quantise.qdq import IntegerWeights

_BLOCK = 64
_MOST_TAPS = 256
_TAP_CORRELATION = 0.95
_LARGEST_BIAS = 2**30


def rounded(
    weight: np.ndarray, bias: np.ndarray | None, step: float, most: int, stats: InputStats | None
) -> IntegerWeights:
    """`weight` is (outputs, inputs, ...), and `step` its input's. The integers go from −`most` to `most`."""
    exact = torch.tensor(weight).reshape(*weight.shape[:2], -1)
    scales = (exact.abs().amax((1, 2)) / most).clamp(min=1e-12)
    if bias is not None:  # a nearly dead channel's would overflow
        scales = scales.maximum(torch.tensor(bias).abs() / step / _LARGEST_BIAS)
    values = exact / scales[:, None, None]
    if stats is not None and len(stats.units) == weight.shape[1] > 1:
        columns = _with_feedback(values.transpose(0, 1).flatten(1), stats.damped_covariance().cpu(), most)
        values = columns.unflatten(1, (len(weight), -1)).transpose(0, 1)
    elif exact.shape[2] > 1 and (count := exact[0].numel()) <= _MOST_TAPS:
        # An edge filter's taps sum to nothing, and must still do so: what they read is much alike.
        alike = torch.full((count, count), _TAP_CORRELATION, dtype=torch.float64).fill_diagonal_(1)
        values = _with_feedback(values.flatten(1).T, alike, most).T.reshape(exact.shape)
    values = values.round().clamp(-most, most)
    if stats is not None and bias is not None:
        means = stats.mean.cpu().view(-1, 1, weight.shape[1])
        errors = (exact - values * scales[:, None, None]).sum(2).view(len(means), -1, weight.shape[1])
        bias = bias + (errors * means).sum(2).flatten().numpy()
    return IntegerWeights(values.reshape(weight.shape).to(torch.int8).numpy(), scales.numpy(), bias)


def _with_feedback(columns: torch.Tensor, covariance: torch.Tensor, most: int) -> torch.Tensor:
    """`columns` has a row for each input channel. The loudest go first, while most others can make up."""
    order = covariance.diagonal().argsort()
    # Backwards, the Cholesky factor of C gives what GPTQ takes from that of its inverse.
    factor = torch.linalg.cholesky(covariance[order][:, order])
    shares, exact = (factor / factor.diagonal()).float(), columns[order]
    errors = torch.zeros_like(exact)
    for end in range(len(exact), 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        aims = exact[start:end] + product(shares[end:, start:end].T, errors[end:])
        for row in reversed(range(start, end)):
            aim = aims[row - start].addmv_(errors[row + 1 : end].T, shares[row + 1 : end, row])
            errors[row] = exact[row] - aim.round_().clamp_(-most, most)
    return (exact - errors)[order.argsort()]
