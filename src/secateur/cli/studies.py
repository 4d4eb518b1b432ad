"""`secateur sensitivity` and `secateur compare`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import secateur
from secateur import storage
from secateur.api.resuming import fingerprint
from secateur.budget import parse_budget
from secateur.cli.options import (
    BudgetsOptions,
    DataOptions,
    ModelOptions,
    OptionalOutputOptions,
    TrainingOptions,
)
from secateur.cli.runs import checkpoints_for, saved_in, signed
from secateur.cli.session import Answer
from secateur.cli.settings import configured, training_of
from secateur.cli.splits import datasets_for, open_data
from secateur.cli.subject import Subject, open_subject
from secateur.errors import SecateurError
from secateur.images import ImageSet
from secateur.methods import METHODS, Method, method_named
from secateur.report import pages, studies
from secateur.report.summary import provenance
from secateur.report.wording import without_folders


def sensitivity(
    model: ModelOptions, data: DataOptions, output: OptionalOutputOptions, **options: Any
) -> Answer:
    subject, splits = _open(model, data, output)
    splits.pop("test", None)  # people decide by these curves
    needs_labels = "val" not in splits or options["retrain_steps"] > 0
    options |= datasets_for(subject, splits, needs_labels=needs_labels)
    found = secateur.sensitivity(subject.module(), device=model.device, **options)
    report = _published(found, subject, output, pages.sensitivity, options["seed"])
    return Answer(report, saved_in(output.out, [studies.sensitivity(report)]))


def compare(
    model: ModelOptions,
    data: DataOptions,
    budgets: BudgetsOptions,
    output: OptionalOutputOptions,
    training: TrainingOptions,
    names: str | None,
    settings: list[str],
    **options: Any,
) -> Answer:
    options |= _budgets(budgets)
    options |= {"methods": _methods(names, settings), "training": training_of(training, 1)}
    subject, splits = _open(model, data, output)
    with checkpoints_for(output.out, splits, fingerprint(subject.module())) as checkpoints:
        options |= datasets_for(subject, splits, needs_labels=True)
        found = secateur.compare(subject.module(), device=model.device, checkpoints=checkpoints, **options)
        report = _published(found, subject, output, pages.comparison, options["seed"])
    return Answer(report, saved_in(output.out, [studies.comparison(report)]))


def _open(
    model: ModelOptions, data: DataOptions, output: OptionalOutputOptions
) -> tuple[Subject, dict[str, ImageSet]]:
    if output.out is not None:
        storage.check_writable(output.out, output.force)
    splits, subject = open_data(data), open_subject(model)
    subject.require_classifier()
    return subject, splits


def _published(
    found: dict[str, Any],
    subject: Subject,
    output: OptionalOutputOptions,
    page: Callable[..., str],
    seed: int,
) -> dict[str, Any]:
    report = signed({"model": without_folders(subject.name), **found, **provenance(subject.module(), seed)})
    if output.out is not None:
        storage.write_folder(output.out, pages.files(report, page), output.force)
    return report


def _budgets(options: BudgetsOptions) -> dict[str, Any]:
    given = [(kind, text.split(",")) for kind, text in asdict(options).items() if text is not None]
    if len(given) != 1:
        raise SecateurError("give exactly one of --keep-macs, --keep-params and --keep-channels")
    ((kind, amounts),) = given
    for amount in amounts:
        parse_budget(kind, amount)
    return {"kind": kind, "budgets": amounts}


def _methods(names: str | None, settings: list[str]) -> list[Method]:
    own: dict[str, list[str]] = {name.strip(): [] for name in (names.split(",") if names else METHODS)}
    for setting in settings:
        name, _, assignment = setting.partition(".")
        if name not in own:
            raise SecateurError(f"--set {setting}: write METHOD.NAME=VALUE, for one of {', '.join(own)}")
        own[name].append(assignment)
    return [configured(method_named(name), assignments, name) for name, assignments in own.items()]
