"""From a model spec and a weights file to a module, and to a record of how to build it again."""

from secateur.models.origin import Origin
from secateur.models.specs import build, rebuild
from secateur.models.weights import read_weights
