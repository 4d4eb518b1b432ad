"""`secateur train`."""

from typing import Any

from secateur import storage
from secateur.api import training as api
from secateur.cli import flags
from secateur.cli.loading import preprocessing_flags
from secateur.cli.session import Answer, saved_in, signed
from secateur.cli.settings import training_of
from secateur.cli.splits import open_data
from secateur.errors import SecateurError
from secateur.report import pages, studies
from secateur.report.summary import provenance


def train(
    model: flags.Model, data: flags.Data, output: flags.Output, training: flags.Training, **options: Any
) -> Answer:
    if model.factory is not None:
        raise SecateurError("train takes no --factory; to train as you prune, use `secateur prune --epochs`")
    settings = training_of(training, api.EPOCHS)
    storage.check_writable(output.out, output.force)
    splits = open_data(data)
    with storage.resumable(output.out) as checkpoints:
        for images in splits.values():
            images.check()
        options |= {
            "weights": model.weights,
            "preprocessing": preprocessing_flags(model, 1),
            "device": model.device,
        }
        images = splits.pop("data")
        options |= splits
        trained = api.train(model.name, images, training=settings, checkpoints=checkpoints, **options)
        report = signed(trained.report | provenance(trained.model, options["seed"]))
        extras = pages.files(report, pages.training)
        storage.save(trained.model, output.out, extras=extras, force=output.force)
    return Answer(report, saved_in(output.out, [studies.training(report)]))
