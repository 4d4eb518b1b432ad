"""Runtimes: the files that they take, and how fast a model runs in them."""

from secateur.backends.base import Executable
from secateur.backends.flat import Flat
from secateur.backends.onnx_runtime import OnnxModel
from secateur.backends.runtime import Runtime
from secateur.backends.timing import Latency
