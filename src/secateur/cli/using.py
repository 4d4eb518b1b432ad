"""The commands that take a model as it is: `inspect`, `eval` and `export`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import secateur
from secateur.cli import flags
from secateur.cli.loading import LoadedModel, is_saved, load_model
from secateur.cli.session import Answer
from secateur.cli.splits import samples_of
from secateur.data.images import AnnotatedImages
from secateur.data.images.sources import first_split, require_there
from secateur.errors import SecateurError
from secateur.report.tables import facts_table, percent
from secateur.storage.atomic import finished
from secateur.storage.folder import EXPORT
from secateur.tasks.classification import predictions
from secateur.tasks.intervals import Z_95


def inspect(model: flags.Model, ignore: Sequence[str] = ()) -> Answer:
    loaded = load_model(model)
    found = secateur.inspect(loaded.module(), loaded.example, ignore=ignore, device=model.device)
    return Answer(found.report, found.tables())


def evaluate(model: flags.Model, data: Path, split: str | None = None) -> Answer:
    require_there(data)
    loaded = load_model(model)
    images = first_split(loaded.open(data), data, *([split] if split else ["test", "val", "all", "train"]))
    if isinstance(images, AnnotatedImages):
        return _scored(loaded, images)
    if images.labels is None:
        raise SecateurError(f"{images.source}: has no labels to score against; use `secateur predict`")
    loaded.require_classifier()
    dataset = loaded.dataset(images, cached=False)
    images.check()
    found = predictions.evaluate(loaded.model, samples_of(dataset))
    report = {
        "model": model.name,
        "data": images.source,
        "samples": len(found),
        "accuracy": found.accuracy,
        "accuracy_error": found.standard_error,
    }
    facts = {
        "Accuracy": f"{percent(found.accuracy, len(found))}, with its 95% interval",
        "Images": f"{len(found):,} in {images.source}",
    }
    return Answer(report, [facts_table(model.name, facts)])


def _scored(loaded: LoadedModel, images: AnnotatedImages) -> Answer:
    task, dataset = loaded.task, loaded.dataset(images, cached=False)
    images.check()
    (found,) = task.evaluate([loaded.model], samples_of(dataset))
    if math.isnan(found.score):
        raise SecateurError(f"{images.source}: its labels have nothing to find")
    report = {"model": loaded.name, "data": images.source, "samples": len(found), "metric": task.metric}
    facts = {
        str(task.metric): f"{found.score:.2f} ±{Z_95 * found.standard_error:.2f}, with its 95% interval",
        "Images": f"{len(found):,} in {images.source}",
    }
    return Answer(
        report | {"score": found.score, "score_error": found.standard_error},
        [facts_table(loaded.name, facts)],
    )


def export(model: flags.Model, out: Path, force: bool, opset: int | None = None) -> Answer:
    loaded = load_model(model)
    difference = secateur.export(loaded.module(), loaded.example, out, force=force, opset=opset)
    facts = {"Written": str(out), "Difference from PyTorch": f"{difference:.1e} of the largest output"}
    notes = []
    if is_saved(model) and (timed := finished(model.name) / EXPORT).is_file():
        notes = [f"It is in float32. The file that was timed and scored, at its own precision, is {timed}"]
    return Answer(
        {"file": str(out), "difference": difference}, [replace(facts_table(model.name, facts), notes=notes)]
    )
