"""`hf:REPO`: a Transformers model, built only from classes that the library itself ships."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
import transformers
from PIL import Image
from torch import nn

from secateur.data.images import Preprocessing
from secateur.errors import SecateurError
from secateur.models.family import Family
from secateur.models.origin import Origin, is_location
from secateur.models.transforms import first_matching, measured
from secateur.models.weights import Weights

# Settings with which a config could make Transformers or timm fetch something, open a file or load code.
_REACHES_OUT = re.compile(
    r"auto_map|custom_|_implementation|kernels|quantization|pretrained(?!_window)|_path$|^_"
)
_NAMES_A_MODEL = ("backbone", "architecture")
_LEVIT_CROP = 224 / 256


class HuggingFace(Family):
    prefix = "hf"
    options = frozenset({"classes", "config", "processor"})

    def origin(self, weights: Weights | None) -> Origin:
        with _quiet():
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        return self._origin(config)

    @classmethod
    def likely_origins(cls, model: Any) -> Iterator[Origin]:
        """Its processor is taken only if that is already on this machine."""
        (config := copy.deepcopy(model.config)).architectures = [type(model).__name__]
        yield cls(model.name_or_path or type(model).__name__)._origin(config, local_files_only=True)

    def _origin(self, config: Any, **fetching: bool) -> Origin:
        with _quiet():
            processor, preprocessing = self._processing(getattr(config, "num_channels", 3), fetching)
        names = [str(config.id2label[index]) for index in sorted(config.id2label)]
        settings = self._inert(json.loads(config.to_json_string(use_diff=False)))
        for key in ("id2label", "label2id"):  # the origin keeps the names
            settings.pop(key, None)
        options = {"classes": len(names), "config": settings} | (
            {"processor": processor} if processor else {}
        )
        return Origin(self.spec, options, preprocessing, None if names[0] == "LABEL_0" else names)

    def architecture(self, options: dict[str, Any]) -> nn.Module:
        with _quiet():
            model_class, config = self._parts(options)
            return model_class(config)

    def published(self, channels: int | None) -> Weights:
        model_class, config = self._parts(self.origin(None).options)
        with _quiet():
            model, outcome = model_class.from_pretrained(
                self.name, config=config, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
        if missing := sorted(outcome["missing_keys"]):
            raise SecateurError(
                f"{self.spec}: the published weights lack {len(missing)} tensors ({missing[0]})"
            )
        return model.state_dict()

    def adopt(self, weights: Weights, options: dict[str, Any]) -> Weights:
        """`save_pretrained` writes some models under older names, which only Transformers can translate."""
        model_class, config = self._parts(options)
        with _quiet():
            model, outcome = model_class.from_pretrained(
                None,
                config=config,
                state_dict=dict(weights),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if outcome["unexpected_keys"]:
            return weights
        random = {*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])}
        loaded = {key: tensor for key, tensor in model.state_dict().items() if key not in random}
        return loaded | {key: weights[key] for key in random & weights.keys()}

    def _parts(self, options: dict[str, Any]) -> tuple[Any, Any]:
        settings = self._inert(options.get("config", {}))
        name = str(next(iter(settings.get("architectures") or ()), None))
        model_class: Any = getattr(transformers, name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            raise SecateurError(
                f"{self.spec}: Transformers has no model '{name}', and remote code is never run"
            )
        config = cast(Any, model_class).config_class.from_dict(settings)
        config.num_labels = options.get("classes", config.num_labels)
        return model_class, config

    def _inert(self, settings: Any) -> Any:
        """The config without anything that reaches outside it."""
        if isinstance(settings, list):
            return [self._inert(item) for item in settings]
        if not isinstance(settings, dict):
            return settings
        for key in _NAMES_A_MODEL:
            if isinstance(name := settings.get(key), str) and not re.fullmatch(r"[\w.]+", name):
                raise SecateurError(
                    f"{self.spec}: its {key} '{name}' would have to be fetched from elsewhere"
                )
        return {
            key: self._inert(value)
            for key, value in settings.items()
            if not (_REACHES_OUT.search(key) or (isinstance(value, str) and is_location(value)))
        }

    def _processing(self, channels: int, fetching: dict[str, Any]) -> tuple[Any, Preprocessing | None]:
        """The processor's settings, and ours."""
        settings = None
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                self.name, trust_remote_code=False, **fetching
            )
            settings = self._inert(json.loads(processor.to_json_string()))

            def transform(image: Image.Image) -> torch.Tensor:
                return processor(image, return_tensors="pt")["pixel_values"][0]

            blank = measured(transform, channels)
            return settings, first_matching(_geometries(settings, blank), transform)
        except OSError, ValueError, KeyError, RuntimeError:  # there is none, or it takes no such image
            return settings, None


def _geometries(settings: dict[str, Any], base: Preprocessing) -> Iterator[Preprocessing]:
    """The ways in which image processors read their settings. Only their code says which one applies."""
    resize = settings.get("size") or {}
    share = base.size[0] / (resize.get("shortest_edge") or resize.get("height") or base.size[0])
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower()
    for crop in (share, settings.get("crop_pct") or 1, share * _LEVIT_CROP):
        for squash in (False, True):
            yield replace(base, crop=crop, interpolation=interpolation, squash=squash)


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
