"""The commands that take a model as it is: `inspect`, `eval`, `predict` and `export`."""

from collections.abc import Sequence
from pathlib import Path

import secateur
from secateur.cli import flags
from secateur.cli.loading import load_model
from secateur.cli.session import Answer
from secateur.cli.splits import samples_of, split_of
from secateur.data.images import open_files
from secateur.errors import SecateurError
from secateur.report.table import Table
from secateur.report.tables import facts_table, percent
from secateur.tasks.classification import predictions
from secateur.tasks.classification.mistakes import class_name


def inspect(model: flags.Model, ignore: Sequence[str] = ()) -> Answer:
    loaded = load_model(model)
    found = secateur.inspect(loaded.module(), loaded.example, ignore=ignore, device=model.device)
    return Answer(found.report, found.tables())


def evaluate(model: flags.Model, data: Path, split: str | None = None) -> Answer:
    images = split_of(data, split) if split else split_of(data, "test", "val", "all", "train")
    if images.labels is None:
        raise SecateurError(f"{images.source}: has no labels to score against; use `secateur predict`")
    loaded = load_model(model)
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


def predict(model: flags.Model, images: list[Path], top: int) -> Answer:
    files, loaded = open_files(images), load_model(model)
    loaded.require_classifier()
    files.check()
    found = predictions.predict(loaded.model, samples_of(loaded.dataset(files, cached=False)), top=top)
    ranked = zip(found.top_classes.tolist(), found.top_probabilities.tolist(), strict=True)
    guesses = [
        [
            {"class": class_name(loaded.class_names, index), "index": index, "probability": probability}
            for index, probability in zip(indices, probabilities, strict=True)
        ]
        for indices, probabilities in ranked
    ]
    rows = [
        ["" if place else files.name(row), guess["class"], f"{guess['probability']:.1%}"]
        for row, own in enumerate(guesses)
        for place, guess in enumerate(own)
    ]
    report = [{"image": files.name(row), "predictions": own} for row, own in enumerate(guesses)]
    return Answer(report, [Table(model.name, ["Image", "Class", "Probability"], rows)])


def export(model: flags.Model, out: Path, force: bool) -> Answer:
    loaded = load_model(model)
    difference = secateur.export(loaded.module(), loaded.example, out, force=force)
    facts = {"Written": str(out), "Difference from PyTorch": f"{difference:.1e} of the largest output"}
    return Answer({"file": str(out), "difference": difference}, [facts_table(model.name, facts)])
