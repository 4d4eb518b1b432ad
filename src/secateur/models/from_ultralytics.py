"""`yolo:FILE.pt` and `YOLO` objects: into Secateur, and back into Ultralytics' own tools."""

import copy
import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics import YOLO
from ultralytics.engine.model import Model
from ultralytics.nn.modules import Conv, Detect, DWConv, RepConv, RepVGGDW
from ultralytics.nn.tasks import BaseModel

from secateur.data.images import Preprocessing
from secateur.data.images.preprocessing import LETTERBOX_GREY
from secateur.errors import SecateurError
from secateur.graph import copy_of
from secateur.models.hosts import Host
from secateur.models.origin import Origin

CHECKPOINT = "yolo.pt"  # as model.pt, its export would replace the model.onnx that was timed
_LETTERBOX = {"mean": (0, 0, 0), "std": (1, 1, 1), "pad": True, "fill": LETTERBOX_GREY}
_CLASS_HEADS = ("cv3", "one2one_cv3")


class Pruned:
    """Marks a network. Unpickling one imports this module, and so keeps `train` from rebuilding it."""


class Halves(nn.Sequential):
    """A split convolution, into whose second half Ultralytics can fuse a batch norm."""

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "in_channels", "out_channels"):
            return getattr(self[name != "in_channels"], name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        (self[1] if name in ("weight", "bias") else super()).__setattr__(name, value)


def opened(file: str) -> Any:
    """A name that is not a file would make Ultralytics download one."""
    if not (Path(file).is_file() and file.lower().endswith(".pt")):
        raise SecateurError(f"{file}: no such .pt file")
    return YOLO(Path(file).absolute()).model


class Ultralytics(Host):
    network: Any

    def __init__(self, model: Any) -> None:
        self._given, self.network = model, model.model if isinstance(model, Model) else model
        if not issubclass(type(self.network), BaseModel):
            raise SecateurError("a YOLO object must hold a .pt or .yaml model, not an exported one")
        self._head: Any = self.network.model[-1]
        self._detects = isinstance(self._head, Detect) and type(self._head).__name__ in (
            "Detect",
            "v10Detect",
        )
        self._path = Path(
            getattr(self.network, "pt_path", None) or self.network.yaml.get("yaml_file", "yolo")
        )

    def origin(self) -> Origin:
        network, preprocessing, task = self.network, None, None
        if self._detects:
            task = "detection:ultralytics" + "-end2end" * self._head.end2end
        if isinstance(self._head, Detect):
            side, stride = self._trained_size(), int(self._head.stride.max())
            if network.yaml.get("channels", 3) == 3:
                preprocessing = Preprocessing((-(-side // stride) * stride,) * 2, **_LETTERBOX)  # type: ignore[arg-type]
        names = [str(network.names[index]) for index in range(len(network.names))]
        return Origin(f"yolo:{self._path.name}", {}, preprocessing, None if names[0] == "0" else names, task)

    def prepare(self, working: Any) -> nn.Module:
        if self._detects:
            working.model[-1].export = working.model[-1].dynamic = True
        plain = {x.conv for x in working.modules() if type(x) in (Conv, DWConv)}
        merged = {
            x for block in working.modules() if isinstance(block, RepConv | RepVGGDW) for x in block.modules()
        }
        for layer in working.modules():
            if isinstance(layer, nn.Conv2d) and (layer in merged or layer not in plain):
                layer.register_forward_hook(_stays_whole)
        return working

    def idle(self) -> list[str]:
        """A head may have one branch to deploy, and another to train by."""
        if not self._detects or getattr(self._head, "one2one_cv2", None) is None or self._head.cv2 is None:
            return []
        start = f"model.{len(self.network.model) - 1}.{'' if self._head.end2end else 'one2one_'}"
        return [f"{start}{branch}.{level}" for branch in ("cv2", "cv3") for level in range(self._head.nl)]

    def around(self, pruned: Any, size: tuple[int, int] | None) -> nn.Module:
        arguments = {"imgsz": max(size)} if size else {}
        for block in pruned.modules():
            if isinstance(block, Conv) and type(block.conv) is nn.Sequential:
                block.conv.__class__ = Halves
        # An export goes beside this path, and must not replace the unpruned model's.
        path = str(self._path.with_name(f"{self._path.stem}-pruned.pt"))
        pruned.pruned, pruned.pt_path = Pruned(), path
        pruned.args = _arguments(pruned) | arguments
        if not isinstance(self._given, Model):
            return pruned
        memo = {id(self.network): pruned} | {
            id(vars(self._given).get(x)): None for x in ("predictor", "trainer", "metrics")
        }
        wrapper: Any = copy.deepcopy(self._given, memo | {id(self._given.ckpt): {"model": None}})
        wrapper.overrides, wrapper.ckpt_path = wrapper.overrides | arguments | {"model": path}, path
        return wrapper

    def files(self) -> dict[str, bytes]:
        network: Any = copy_of(self.network).cpu()
        arguments = {"imgsz": self._trained_size()}
        vars(network).update(
            pt_path=CHECKPOINT, args=arguments, criterion=None, yaml=network.yaml | {"yaml_file": ""}
        )
        torch.save({"model": network, "train_args": arguments}, file := io.BytesIO())
        return {CHECKPOINT: file.getvalue()}

    def _trained_size(self) -> int:
        size = _arguments(self.network).get("imgsz", 640)
        return max(size) if isinstance(size, list | tuple) else size


def _arguments(network: Any) -> dict[str, Any]:
    arguments = getattr(network, "args", {})
    return arguments if isinstance(arguments, dict) else vars(arguments)


def _stays_whole(*_: Any) -> None:
    """Ultralytics reads this layer's weights itself. A layer with a hook is never split."""


def _keeping_pruned(load: Callable[..., Any]) -> Callable[..., Any]:
    """The trainer builds the full-size network from its YAML, and loads whichever weights still fit."""

    @wraps(load)
    def load_pruned(network: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        source = weights.get("ema") or weights["model"] if isinstance(weights, dict) else weights
        if isinstance(getattr(source, "pruned", None), Pruned):
            fresh, device = network.model[-1], next(network.parameters()).device
            network.model, network.pruned = (
                copy_of(source.model).float().train(network.training),
                source.pruned,
            )
            if isinstance(fresh, Detect) and network.model[-1].nc != fresh.nc:
                _with_classes(network.model[-1], fresh)
            network.to(device).requires_grad_()
        return load(network, weights, *args, **kwargs)

    return load_pruned


def _with_classes(head: Any, fresh: Any) -> None:
    head.nc, head.no = fresh.nc, fresh.no
    for name in _CLASS_HEADS:
        for level, like in zip(getattr(head, name, None) or (), getattr(fresh, name, ()), strict=False):
            level[-1] = nn.Conv2d(level[-1].in_channels, fresh.nc, 1)
            level[-1].bias = like[-1].bias


BaseModel.load = _keeping_pruned(BaseModel.load)
