"""`torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for weights other than the default."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from secateur.data.images import Preprocessing
from secateur.models.family import Family
from secateur.models.origin import Origin
from secateur.models.transforms import first_matching
from secateur.models.weights import Weights, differences

_MOST_TRIED = 3
_INCEPTIONS = ("googlenet", "inception_v3")
# torchvision gives these an epsilon of zero when it loads their COCO weights.
_ZERO_EPSILON = tuple(
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
)
_DETECTOR_SIZES = {"ssd300_vgg16": 300, "ssdlite320_mobilenet_v3_large": 320}


class Torchvision(Family):
    prefix = "torchvision"
    options = frozenset({"classes", "auxiliary", "frozen_norm"})

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._model, _, tag = name.partition(".")
        self._require_known(self._model, models.list_models())
        releases = models.get_model_weights(self._model).__members__
        self._require_known(tag or "DEFAULT", releases)
        self._release = releases[tag or "DEFAULT"]
        self._builder = models.get_model_builder(self._model)
        self._is_detector = ".detection." in self._builder.__module__

    def origin(self, weights: Weights | None) -> Origin:
        names = self._release.meta.get("categories")
        options: dict[str, Any] = {"classes": len(names)} if names else {}
        if weights is not None:
            options["auxiliary"] = any("aux" in key.lower() for key in weights)
            if self._is_detector:
                options["frozen_norm"] = not any(key.endswith("num_batches_tracked") for key in weights)
        return Origin(self.spec, options, self._preprocessing(), names and list(names))

    @classmethod
    def likely_origins(cls, model: Any) -> Iterator[Origin]:
        """Those of its class's module that are nearest in size, with its own number of classes."""
        module, count = type(model).__module__, sum(x.numel() for x in model.parameters())
        own = [cls(x) for x in models.list_models() if models.get_model_builder(x).__module__ == module]
        for family in sorted(own, key=lambda x: abs(x._release.meta["num_params"] - count))[:_MOST_TRIED]:
            origin = family.origin(weights := model.state_dict())
            changes = differences(family.architecture(origin.options), weights, origin.options)
            yield origin.with_options(changes)

    def architecture(self, options: dict[str, Any]) -> nn.Module:
        """torchvision's builders vary the network when they load weights. This makes the same choices."""
        accepted = inspect.signature(self._builder).parameters
        arguments: dict[str, Any] = {"num_classes": options["classes"]} if "classes" in options else {}
        if "weights_backbone" in accepted:
            arguments["weights_backbone"] = None
        if "aux_loss" in accepted:
            arguments["aux_loss"] = options.get("auxiliary", False)
        if self._model in _INCEPTIONS:
            arguments |= {"aux_logits": options.get("auxiliary", True), "transform_input": True}
            arguments["init_weights"] = False
        if self._model.startswith("vit_"):
            arguments["image_size"] = self._release.meta["min_size"][0]
        model = self._builder(weights=None, **arguments)
        if options.get("frozen_norm"):
            _freeze_norms(model, 0.0 if self._model in _ZERO_EPSILON else 1e-5)
        return model

    def published(self, channels: int | None) -> Weights:
        return self._builder(weights=self._release, progress=False).state_dict()

    def adopt(self, weights: Weights, options: dict[str, Any]) -> Weights:
        """The published DenseNet files say `norm.1` where the module says `norm1`."""
        return {re.sub(r"(denselayer\d+\.\w+)\.([12]\.)", r"\1\2", key): t for key, t in weights.items()}

    def _preprocessing(self) -> Preprocessing | None:
        if self._is_detector:  # it normalises for itself, and only an SSD gives up the aspect ratio
            side = _DETECTOR_SIZES.get(self._model, 320 if "320" in self._model else 800)
            return Preprocessing(
                (side, side), mean=(0, 0, 0), std=(1, 1, 1), squash=self._model in _DETECTOR_SIZES
            )
        preset = self._release.transforms()
        if type(preset).__name__ not in ("ImageClassification", "SemanticSegmentation"):
            return None
        (resized,) = preset.resize_size
        (side,) = getattr(preset, "crop_size", preset.resize_size)
        ours = Preprocessing(
            (side, side), side / resized, preset.interpolation.value, preset.mean, preset.std
        )
        return first_matching([ours], preset)


def _freeze_norms(model: nn.Module, epsilon: float) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, FrozenBatchNorm2d(module.num_features, epsilon))
