"""Pages that work offline. Each is drawn from its report's JSON alone."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from secateur import distributed
from secateur.report import tables
from secateur.report.templating import render

Report = Mapping[str, Any]

# The notes that have a chart of their own: its name in `charts`, its title and its caption.
_CHARTED = {
    "damage": ("damage", "Damage curves", "How far the output moves as one group alone is cut and repaired."),
    "steps": ("steps", "Steps tried", "A rejected step was rolled back."),
    "scales": ("scales", "Batch-norm scales", "Channels below the threshold were removed."),
    "training": ("losses", "Training", "The mean loss of each epoch."),
}


def files(report: Report, page: Callable[[Report], str]) -> dict[str, str]:
    if distributed.rank() > 0:
        return {}
    return {"report.json": as_json(report) + "\n", "report.html": page(report)}


def as_json(report: Any) -> str:
    return json.dumps(report, indent=1, default=lambda value: value.tolist())


def pruning(report: Report) -> str:
    from secateur.report import charts  # Matplotlib takes a while to load

    notes = report["method"]["notes"]
    figures = [
        (title, caption, getattr(charts, name)(notes[key]))
        for key, (name, title, caption) in _CHARTED.items()
        if notes.get(key)
    ]
    search = {key: x for key, x in report["budget"].items() if key not in ("kind", "amount", "is_share")}
    listed = {key: x for key, x in notes.items() if key == "steps" or key not in _CHARTED}
    return render(
        "pruning.html",
        title=tables.title(report),
        report=report,
        headline=tables.headline(report),
        figures=figures,
        notes=tables.notes_tables("Decisions", search | listed),
        classes=tables.classes(report),
        frozen=tables.frozen(report),
        reproduction=tables.reproduction(report),
    )
