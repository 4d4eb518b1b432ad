"""Files that run without Secateur, and how fast a model runs."""

from secateur.deploy.exporting import export
from secateur.deploy.onnx_model import OnnxModel
from secateur.deploy.runtimes import Runtime, runner
from secateur.deploy.timing import Latency, race

__all__ = ["Latency", "OnnxModel", "Runtime", "export", "race", "runner"]
