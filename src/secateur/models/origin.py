"""Where a model came from."""

from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from secateur.data.images import Preprocessing
from secateur.errors import SecateurError
from secateur.wording import as_json

MAX_CLASSES = 200_000
MAX_WIDTH = 8

# An origin may come from a stranger's file, so these are the only options that reach a constructor.
_OPTIONS = {
    "classes": lambda value: type(value) is int and 0 <= value <= MAX_CLASSES,
    "channels": lambda value: type(value) is int and value in (1, 3),
    "width": lambda value: type(value) in (int, float) and 0 < value <= MAX_WIDTH,
    "auxiliary": lambda value: type(value) is bool,
    "frozen_norm": lambda value: type(value) is bool,
    "config": lambda value: type(value) is dict,
    "processor": lambda value: type(value) is dict,
}


@dataclass(frozen=True)
class Origin:
    spec: str
    options: dict[str, Any] = field(default_factory=dict)
    """What it takes to build the architecture again, offline."""
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    task: str | None = None
    """Unless it is a classifier, or not known."""

    def __post_init__(self) -> None:
        if not isinstance(self.spec, str) or not isinstance(self.options, dict):
            raise SecateurError("model origin: spec must be text, and options a mapping")
        object.__setattr__(self, "spec", _without_location(self.spec))
        for option, value in self.options.items():
            if option not in _OPTIONS or not _OPTIONS[option](value):
                raise SecateurError(f"{self.spec}: {option}={value!r:.60} is not allowed")
        if not isinstance(self.task, str | None):
            raise SecateurError(f"{self.spec}: task must be text")
        names = self.class_names
        if names is not None and not (isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise SecateurError(f"{self.spec}: class_names must be a list of text")

    def with_options(self, changes: dict[str, Any]) -> Origin:
        """The class names and the preprocessing stay true to them."""
        options, names, preprocessing = self.options | changes, self.class_names, self.preprocessing
        if names and len(names) != options["classes"]:
            names = None
        if preprocessing and preprocessing.channels != (
            channels := options.get("channels", preprocessing.channels)
        ):
            mean, std = ((fmean(values),) * channels for values in (preprocessing.mean, preprocessing.std))
            preprocessing = replace(preprocessing, mean=mean, std=std)
        return replace(self, options=options, preprocessing=preprocessing, class_names=names)

    def resized(self, size: tuple[int, int] | None) -> Origin:
        """Bicubic, as the images were on which the smaller input was chosen and scored."""
        if size is None or self.preprocessing is None:
            return self
        return replace(self, preprocessing=replace(self.preprocessing, size=size, interpolation="bicubic"))

    def files(self) -> dict[str, str]:
        """Transformers' own two. The config is that of the full-size model."""
        config, names = self.options.get("config"), dict(enumerate(self.class_names or ()))
        files = {
            "config.json": config
            and config | ({"id2label": names} if names else {"num_labels": self.options.get("classes")}),
            "preprocessor_config.json": self.options.get("processor"),
        }
        return {name: as_json(fields) + "\n" for name, fields in files.items() if fields}

    def to_json(self) -> dict[str, Any]:
        fields = {key: item for key, item in vars(self).items() if item or key != "task"}
        return fields | {"preprocessing": self.preprocessing and self.preprocessing.to_json()}

    @classmethod
    def from_json(cls, fields: Any) -> Origin:
        try:
            settings = {**fields}
            if settings.get("preprocessing") is not None:
                settings["preprocessing"] = Preprocessing.from_json(settings["preprocessing"])
            return cls(**settings)
        except TypeError as error:
            raise SecateurError(f"model origin: malformed record ({error})") from error


def is_location(text: str) -> bool:
    """Whether it is a path, of any system, that reaches outside the working folder."""
    path = PureWindowsPath(text)  # it takes both separators
    return bool(path.root and path.name) or ".." in path.parts


def _without_location(spec: str) -> str:
    """A saved folder is shipped, and must not tell where its maker keeps things."""
    prefix = next(filter(spec.startswith, ("hf:", "yolo:")), "")
    place = spec.removeprefix(prefix)
    return prefix + PureWindowsPath(place).name if is_location(place) else spec
