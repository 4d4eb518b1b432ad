"""ONNX Runtime on the CPU."""

import json
from pathlib import Path
from typing import Any

import torch

from secateur.backends.base import METADATA
from secateur.backends.onnx_file import OnnxBackend, Session
from secateur.data import tensors_in
from secateur.data.images import Preprocessing
from secateur.errors import SecateurError


class OnnxRuntime(OnnxBackend):
    name = "onnxruntime"

    def session(self, file: bytes, threads: int) -> Session:
        session = open_session(file, threads)
        names = [node.name for node in session.get_inputs()]
        return lambda feed: session.run(None, {name: feed[name] for name in names})


class OnnxModel:
    """Callable on tensors. `preprocessing`, `class_names` and `task` are None unless the file has them."""

    def __init__(self, source: str | Path | bytes) -> None:
        name = "the ONNX model" if isinstance(source, bytes) else str(source)
        if not isinstance(source, bytes) and not Path(source).is_file():
            raise SecateurError(f"{name}: no such file")
        try:
            self._session = open_session(source, torch.get_num_threads())
            notes = json.loads(self._session.get_modelmeta().custom_metadata_map.get(METADATA, "{}"))
            settings = notes.get("preprocessing")
            self.preprocessing = None if settings is None else Preprocessing.from_json(settings)
            self.class_names: list[str] | None = notes.get("class_names")
            self.task: str | None = notes.get("task")
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise SecateurError(f"{name}: not a usable ONNX file ({_one_line(error)})") from error
        self._name = name

    def __call__(self, *args: Any, **kwargs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        names = [node.name for node in self._session.get_inputs()]
        inputs = dict(zip(names, tensors_in(args), strict=False)) | kwargs
        feed = {name: tensor.numpy(force=True) for name, tensor in inputs.items()}
        try:
            outputs = [torch.from_numpy(output) for output in self._session.run(None, feed)]
        except Exception as error:
            raise SecateurError(f"{self._name}: cannot run on this input ({_one_line(error)})") from error
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def open_session(source: str | Path | bytes, threads: int, **settings: Any) -> Any:
    import onnxruntime  # on demand, to keep start-up quick

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised too
    for name, value in settings.items():
        setattr(options, name, value)
    # Workers spin within a run, as they do in deployment, but not on into the turn of a rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
