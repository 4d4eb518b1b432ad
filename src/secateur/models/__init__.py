"""From a model spec and a weights file to a module, and to a record of how to build it again."""

from secateur.models.hosts import host_of
from secateur.models.origin import Origin
from secateur.models.specs import build, rebuild, rebuild_blank, recognised
from secateur.models.weights import read_weights
