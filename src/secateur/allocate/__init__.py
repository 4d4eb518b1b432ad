"""Allocate: turn a limit on a cost into a width for each group."""

from secateur.allocate.pareto import ParetoFront
from secateur.allocate.priority import by_priority, in_proportion, uniformly
from secateur.allocate.target import Target
