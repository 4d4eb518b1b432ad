"""`timm:NAME`."""

from collections.abc import Iterator
from typing import Any

import timm
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config
from torch import nn

from secateur.data.images import Preprocessing
from secateur.errors import SecateurError
from secateur.models.factory import input_channels
from secateur.models.family import Family
from secateur.models.origin import Origin
from secateur.models.transforms import first_matching
from secateur.models.weights import Weights


class Timm(Family):
    prefix = "timm"
    options = frozenset({"classes", "channels"})

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Only registered names: timm would also follow `hf-hub:` and `local-dir:` ones.
        self._require_known(name, {*timm.list_models(), *timm.list_models(include_tags=True)})
        self._config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()

    def origin(self, weights: Weights | None) -> Origin:
        config = self._config
        preprocessing = Preprocessing(
            config.input_size[1:],
            config.crop_pct,
            config.interpolation,
            config.mean,
            config.std,
            squash=config.crop_mode == "squash",
            pad=config.crop_mode == "border",
        )
        transform = create_transform(**resolve_data_config(pretrained_cfg=config.to_dict()))
        subset = infer_imagenet_subset({"num_classes": config.num_classes})
        names = list(ImageNetInfo(subset).label_descriptions()) if subset else None
        options = {"classes": config.num_classes, "channels": config.input_size[0]}
        return Origin(self.spec, options, first_matching([preprocessing], transform), names)

    @classmethod
    def likely_origins(cls, model: Any) -> Iterator[Origin]:
        name = ".".join(filter(None, map(model.pretrained_cfg.get, ("architecture", "tag"))))
        # A head that was replaced by hand leaves `num_classes` as it was.
        classes = getattr(model.get_classifier(), "out_features", model.num_classes)
        yield cls(name).origin(None).with_options({"classes": classes, "channels": input_channels(model)})

    def architecture(self, options: dict[str, Any]) -> nn.Module:
        return timm.create_model(
            self.name, num_classes=options.get("classes"), in_chans=options.get("channels")
        )

    def published(self, channels: int | None) -> Weights:
        if not self._config.has_weights:
            raise SecateurError(f"{self.spec}: there are no published weights; give --weights")
        return timm.create_model(self.name, pretrained=True, in_chans=channels).state_dict()
