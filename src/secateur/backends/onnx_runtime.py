"""ONNX files, and ONNX Runtime on the CPU."""

import io
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur.backends.base import METADATA, TRACED_SIZE, Backend, Exported, Runner
from secateur.backends.flat import Flat, exporting, numbered
from secateur.data import Batch, tensors_in
from secateur.data.images import Preprocessing
from secateur.errors import SecateurError


class OnnxRuntime(Backend):
    name, suffix = "onnxruntime", ".onnx"

    def export(self, flat: Flat, notes: str) -> Exported:
        from onnxscript import optimizer

        inputs = flat.inputs(TRACED_SIZE)
        program = torch.onnx.export(
            flat,
            inputs,
            input_names=flat.input_names(),
            output_names=numbered("output", len(tensors_in(flat(*inputs)))),
            dynamic_shapes=flat.batch_axes("batch"),
            dynamo=True,
            verbose=False,
            optimize=False,  # its rewrites take the 1e-8 that guards a division for zero, and drop it
        )
        assert program is not None
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
        proto = program.model_proto
        for node in proto.graph.node:
            node.ClearField("metadata_props")  # stack traces, with the paths of the user's source
        proto.metadata_props.add(key=METADATA, value=notes)
        content = proto.SerializeToString()
        return content, OnnxModel(content)

    def has_written(self, path: Path) -> bool:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            return any(
                x.key == METADATA for x in onnx.load_model_from_string(path.read_bytes()).metadata_props
            )
        except DecodeError:
            return False

    def runner(self, model: nn.Module, batch: Batch, device: torch.device, threads: int) -> Runner:
        with exporting(model, "ONNX"), torch.no_grad():
            flat, file = Flat(model, batch), io.BytesIO()
            inputs, names = flat.inputs(batch.size), flat.input_names()
            # The TorchScript exporter is several times as quick, and ONNX Runtime folds the constants itself.
            torch.onnx.export(flat, inputs, file, input_names=names, dynamo=False, do_constant_folding=False)  # type: ignore[arg-type]
            session = open_session(file.getvalue(), threads)
            feed = {x.name: inputs[names.index(x.name)].numpy(force=True) for x in session.get_inputs()}
            run = partial(session.run, None, feed)
            run()
        return run


class OnnxModel:
    """Callable on tensors. `preprocessing` and `class_names` are None if the file does not record them."""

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


def open_session(source: str | Path | bytes, threads: int) -> Any:
    import onnxruntime  # on demand, to keep start-up quick

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised too
    # Workers spin within a run, as they do in deployment, but not on into the turn of a rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
