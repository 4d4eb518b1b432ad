"""Pages that work offline. Each is drawn from its report's JSON alone."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from secateur import distributed
from secateur.report import charts, studies, tables
from secateur.report.table import Table
from secateur.report.templating import render
from secateur.wording import as_json

Report = Mapping[str, Any]

_LONGEST_NAME = 20

# The notes that have a chart of their own: the chart, its title and its caption.
_CHARTED: dict[str, tuple[Callable[[Any], str], str, str]] = {
    "damage": (
        charts.damage,
        "Damage curves",
        "How far the output moves as one group alone is cut and repaired. Low curves are cheap to cut.",
    ),
    "steps": (charts.steps, "Steps tried", "A rejected step was rolled back."),
    "scales": (charts.scales, "Batch-norm scales", "Channels below the threshold were removed."),
    "training": (charts.losses, "Training", "The mean loss of each epoch."),
}


def files(report: Report, page: Callable[[Report], str]) -> dict[str, str]:
    if distributed.rank() > 0:
        return {}
    return {"report.json": as_json(report) + "\n", "report.html": page(report)}


def pruning(report: Report) -> str:
    notes = report["method"]["notes"]
    figures = [
        (title, caption, draw(notes[key]))
        for key, (draw, title, caption) in _CHARTED.items()
        if notes.get(key)
    ]
    search = {key: x for key, x in report["budget"].items() if key not in ("kind", "amount", "is_share")}
    listed = {key: x for key, x in notes.items() if key == "steps" or key not in _CHARTED}
    return render(
        "pruning.html",
        title=tables.title(report),
        report=report,
        headline=tables.headline(report),
        ladder=tables.ladder(report),
        is_clear_speedup=tables.is_clear_speedup(report["latency"]),
        layers=_under_headings(report["layers"]),
        figures=figures,
        notes=tables.notes_tables("Decisions", search | listed),
        classes=tables.classes(report),
        frozen=tables.frozen(report),
        reproduction=tables.reproduction(report),
    )


def _under_headings(layers: list[Report]) -> list[tuple[str, list[Report]]]:
    """A name too long for its column loses its start to a heading, which its neighbours share."""

    def heading(layer: Report) -> str:
        name = layer["name"]
        return name.removesuffix(".".join(name.split(".")[-2:])) if len(name) > _LONGEST_NAME else ""

    return [(start, list(members)) for start, members in groupby(layers, heading)]


def training(report: Report) -> str:
    draw, title, caption = _CHARTED["training"]
    figures = [(title, caption, draw(report["training"]))]
    return _study({**report, "training": None}, studies.training(report), figures)


def sensitivity(report: Report) -> str:
    figures = [
        (title, "Accuracy with that share of one layer's channels removed.", charts.sensitivity(report, key))
        for key, title in (("before", "As cut"), ("after", f"After {report['recovery']}"))
    ]
    return _study(report, studies.sensitivity(report), figures)


def comparison(report: Report) -> str:
    figure = ("Accuracy against cost", "Each bar is one standard error.", charts.comparison(report))
    return _study(report, studies.comparison(report), [figure], studies.widths(report))


def _study(report: Report, main: Table, figures: list[Any], *details: Table) -> str:
    values = {"main": main, "figures": figures, "details": details}
    return render("study.html", title=main.title, reproduction=tables.reproduction(report), **values)
