"""Which channels of a model must go together, found from a real pass, and the cut that removes them."""

from secateur.graph.channels import Frozen, Graph, Group, Plan
from secateur.graph.parts import Layer
from secateur.graph.surgery import Cut, apply_cut
from secateur.graph.tracing import trace, verify

__all__ = ["Cut", "Frozen", "Graph", "Group", "Layer", "Plan", "apply_cut", "trace", "verify"]
