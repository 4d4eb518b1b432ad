"""Deploy: the file that ships for a model, and how fast it is."""

from secateur.deploy.builder import Builder, Timing
from secateur.deploy.ladder import Rung, rungs
