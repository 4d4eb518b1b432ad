"""`secateur train`."""

from typing import Any

from secateur import models, storage
from secateur.api import training as api
from secateur.cli.loading import input_channels, is_saved, preprocessing_flags
from secateur.cli.options import DataOptions, ModelOptions, OutputOptions, TrainingOptions
from secateur.cli.runs import saved_in, signed
from secateur.cli.session import Answer
from secateur.cli.settings import training_of
from secateur.cli.splits import open_data
from secateur.data.images import ImageSet, Preprocessing
from secateur.errors import SecateurError
from secateur.report import pages, studies
from secateur.report.summary import provenance


def train(
    model: ModelOptions, data: DataOptions, output: OutputOptions, training: TrainingOptions, **options: Any
) -> Answer:
    if model.factory is not None:
        raise SecateurError("train takes no --factory; to train as you prune, use `secateur prune --epochs`")
    settings = training_of(training, api.EPOCHS)
    storage.check_writable(output.out, output.force)
    splits = open_data(data)
    with storage.resumable(output.out) as checkpoints:
        for images in splits.values():
            images.check()
        trained = api.train(
            model.name,
            splits["data"],
            val=splits.get("val"),
            test=splits.get("test"),
            training=settings,
            weights=model.weights,
            preprocessing=_preprocessing(model, splits["data"], options["channels"], options["pretrained"]),
            device=model.device,
            checkpoints=checkpoints,
            **options,
        )
        report = signed(trained.report | provenance(trained.model, options["seed"]))
        extras = pages.files(report, pages.training)
        storage.save(trained.model, output.out, extras=extras, force=output.force)
    return Answer(report, saved_in(output.out, [studies.training(report)]))


def _preprocessing(
    model: ModelOptions, images: ImageSet, channels: int | None, pretrained: bool
) -> Preprocessing | None:
    """None unless a flag changes it."""
    if not (flags := preprocessing_flags(model, 1)):
        return None
    if is_saved(model):
        origin = storage.read_lineage(model.name).origin or models.Origin(model.name)
    else:
        built, origin = models.build(model.name, weights=model.weights, channels=channels, pretrained=False)
        channels = channels or input_channels(built)
    fresh = api.is_from_scratch(model.name, model.weights, pretrained)
    return api.preprocessing_for(origin, images, channels, fresh, flags)
