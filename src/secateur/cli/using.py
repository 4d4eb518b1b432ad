"""The commands that take a model as it is: `inspect`, `eval`, `predict` and `export`."""

from pathlib import Path

import secateur
from secateur import train
from secateur.cli.options import ModelOptions
from secateur.cli.session import Answer
from secateur.cli.splits import samples_of, split_of
from secateur.cli.subject import open_subject
from secateur.errors import SecateurError
from secateur.images import open_files
from secateur.report.mistakes import class_name
from secateur.report.table import Table
from secateur.report.tables import facts_table, percent


def inspect(model: ModelOptions, ignore: list[str]) -> Answer:
    subject = open_subject(model)
    found = secateur.inspect(subject.module(), subject.example, ignore=ignore, device=model.device)
    return Answer(found.report, found.tables())


def evaluate(model: ModelOptions, data: Path, split: str | None) -> Answer:
    images = split_of(data, split) if split else split_of(data, "test", "val", "all", "train")
    if images.labels is None:
        raise SecateurError(f"{images.source}: has no labels to score against; use `secateur predict`")
    subject = open_subject(model)
    subject.require_classifier()
    dataset = subject.dataset(images, cached=False)
    images.check()
    found = train.evaluate(subject.model, samples_of(dataset))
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


def predict(model: ModelOptions, paths: list[Path], top: int) -> Answer:
    images, subject = open_files(paths), open_subject(model)
    subject.require_classifier()
    images.check()
    found = train.predict(subject.model, samples_of(subject.dataset(images, cached=False)), top=top)
    ranked = zip(found.top_classes.tolist(), found.top_probabilities.tolist(), strict=True)
    guesses = [
        [
            {"class": class_name(subject.class_names, index), "index": index, "probability": probability}
            for index, probability in zip(indices, probabilities, strict=True)
        ]
        for indices, probabilities in ranked
    ]
    rows = [
        ["" if place else images.name(row), guess["class"], f"{guess['probability']:.1%}"]
        for row, own in enumerate(guesses)
        for place, guess in enumerate(own)
    ]
    report = [{"image": images.name(row), "predictions": own} for row, own in enumerate(guesses)]
    return Answer(report, [Table(model.name, ["Image", "Class", "Probability"], rows)])


def export(model: ModelOptions, out: Path, force: bool) -> Answer:
    subject = open_subject(model)
    difference = secateur.export(subject.module(), subject.example, out, force=force)
    facts = {"Written": str(out), "Difference from PyTorch": f"{difference:.1e} of the largest output"}
    return Answer({"file": str(out), "difference": difference}, [facts_table(model.name, facts)])
