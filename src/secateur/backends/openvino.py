"""OpenVINO on the CPU. It takes the same ONNX files."""

import sys
from functools import cache
from typing import Any

from secateur.backends.onnx_file import OnnxBackend, Session


class OpenVino(OnnxBackend):
    name = "openvino"

    def session(self, file: bytes, threads: int) -> Session:
        # Where a processor has bfloat16, the default would run a float32 file in that.
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = _core().compile_model(_core().read_model(file), "CPU", settings)
        request, names = compiled.create_infer_request(), {n for x in compiled.inputs for n in x.get_names()}
        return lambda feed: request.infer({k: x for k, x in feed.items() if k in names}).to_tuple()


@cache
def _core() -> Any:
    """Importing OpenVINO reports that to Intel, unless its telemetry package seems to be missing."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino

    return openvino.Core()
