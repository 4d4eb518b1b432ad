"""Weights stored in float16, for a processor that computes faster in float32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_LEAST_ELEMENTS = 256
"""Smaller tensors save nothing, and may be constants such as an epsilon."""


def with_float16_weights(file: bytes) -> bytes:
    """A runtime folds the casts as it opens the file."""
    model, casts = onnx.load_model_from_string(file), []
    for tensor in model.graph.initializer:
        if (
            tensor.data_type == TensorProto.FLOAT
            and len(tensor.dims) > 1
            and np.prod(tensor.dims) >= _LEAST_ELEMENTS
        ):
            name, values = tensor.name, numpy_helper.to_array(tensor)
            if np.abs(values).max() <= np.finfo(np.float16).max:
                tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}_float16"))
                casts.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    for cast in casts:
        model.graph.node.insert(0, cast)
    return model.SerializeToString()
