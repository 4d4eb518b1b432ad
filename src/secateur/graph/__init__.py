"""Trace: the channels of a model that must go together, found from a real forward pass."""

from secateur.graph.channels import Graph, Group, Selection
from secateur.graph.copies import copy_of, named_tensors, with_weights_of
from secateur.graph.modes import set_mode
from secateur.graph.parts import Consumer, ExecutionPath, Layer
from secateur.graph.plain import plain_copy, unwrapped
from secateur.graph.replay import Program, Run
from secateur.graph.running import Placement, batch_norms, evaluating, try_out
from secateur.graph.tape import Op, Tape
from secateur.graph.tracing import trace, verify
from secateur.graph.weights import as_blocks, offsets
