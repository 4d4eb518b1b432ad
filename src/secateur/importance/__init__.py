"""Score: the order in which each group loses its channels, and the damage that this does."""

from secateur.importance.base import Channels, GeometricMedian, Importance, L1Norm
from secateur.importance.obs import OptimalBrainSurgeon
