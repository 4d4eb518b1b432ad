"""Quantise: from a float32 ONNX file to one in INT8 or float16."""

from secateur.quantise.equalising import equalised
from secateur.quantise.float16 import with_float16_weights
from secateur.quantise.int8 import Quantiser, uncalibrated
