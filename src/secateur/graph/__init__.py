"""Trace: the channels of a model that must go together, found from a real forward pass."""

from secateur.graph.channels import Frozen, Graph, Group, Selection
from secateur.graph.parts import Layer
from secateur.graph.tracing import trace, verify

__all__ = ["Frozen", "Graph", "Group", "Layer", "Selection", "trace", "verify"]
