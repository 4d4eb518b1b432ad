"""Reconstruct: mend a cut model's weights in closed form, with no labels and no training."""

from secateur.reconstruct.compensation import Compensator, keep_means
from secateur.reconstruct.refit import refit
