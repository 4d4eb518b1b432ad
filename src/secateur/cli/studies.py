"""`secateur sensitivity` and `secateur compare`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import secateur
from secateur import storage
from secateur.budget import parse_budget
from secateur.cli import flags
from secateur.cli.loading import LoadedModel
from secateur.cli.session import Answer, saved_in, signed
from secateur.cli.settings import configured, training_of
from secateur.cli.splits import datasets_for, open_both
from secateur.data.images import ImageSet
from secateur.errors import SecateurError
from secateur.methods import METHODS, Method, method_named
from secateur.report import pages, studies
from secateur.report.summary import provenance
from secateur.wording import without_folders


def sensitivity(model: flags.Model, data: flags.Data, output: flags.OptionalOutput, **options: Any) -> Answer:
    loaded, splits = _open(model, data, output)
    splits.pop("test", None)  # people decide by these curves
    needs_labels = "val" not in splits or options["retrain_steps"] > 0
    options |= datasets_for(loaded, splits, needs_labels=needs_labels)
    found = secateur.sensitivity(loaded.module(), device=model.device, **options)
    report = _published(found, loaded, output, pages.sensitivity, options["seed"])
    return Answer(report, saved_in(output.out, [studies.sensitivity(report)]))


def compare(
    model: flags.Model,
    data: flags.Data,
    budgets: flags.Budgets,
    output: flags.OptionalOutput,
    training: flags.Training,
    **options: Any,
) -> Answer:
    methods = _methods(options.get("methods"), options.pop("settings", []))
    options |= _budgets(budgets) | {"methods": methods, "training": training_of(training, 1)}
    loaded, splits = _open(model, data, output)
    with storage.resumable(output.out) as checkpoints:
        options |= datasets_for(loaded, splits, needs_labels=True)
        found = secateur.compare(loaded.module(), device=model.device, checkpoints=checkpoints, **options)
        report = _published(found, loaded, output, pages.comparison, options["seed"])
    return Answer(report, saved_in(output.out, [studies.comparison(report)]))


def _open(
    model: flags.Model, data: flags.Data, output: flags.OptionalOutput
) -> tuple[LoadedModel, dict[str, ImageSet]]:
    if output.out is not None:
        storage.check_writable(output.out, output.force)
    loaded, splits = open_both(model, data)
    loaded.require_classifier()
    return loaded, splits


def _published(
    found: dict, loaded: LoadedModel, output: flags.OptionalOutput, page: Callable, seed: int
) -> dict[str, Any]:
    report = signed({"model": without_folders(loaded.name), **found, **provenance(loaded.module(), seed)})
    if output.out is not None:
        storage.write_folder(output.out, pages.files(report, page), output.force)
    return report


def _budgets(options: flags.Budgets) -> dict[str, Any]:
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
