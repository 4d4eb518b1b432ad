"""The parts of a report, in words and figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from secateur.report.table import Table
from secateur.tasks.intervals import Z_95, wilson_interval
from secateur.wording import change, count, rounded, size

Report = Mapping[str, Any]

SOURCES = {"test": "test samples", "val": "validation samples", "spare": "samples held out of the data"}
_STEPS = {
    "precision": "Precision alone",
    "input": "A smaller input alone",
    "cut": "The result in float32",
    "result": "The result",
}
_COSTS = (
    ("MACs", "macs", count),
    ("Parameters", "parameters", count),
    ("File size", "file_bytes", size),
    ("Peak activations", "activation_bytes", size),
)


def title(report: Report) -> str:
    budget = report["budget"]
    amount, unit = budget["amount"], budget.get("unit", "points")
    kept = f"{100 * amount:g}% of its" if budget["is_share"] else count(amount)
    goal = {
        "keep_macs": f"{kept} MACs",
        "keep_params": f"{kept} parameters",
        "keep_channels": f"{kept} prunable channels",
        "speedup": f"run {amount:g}× as fast",
        "max_drop": f"lose at most {amount:g} {unit.removesuffix('s' * (amount == 1))}",
    }[budget["kind"]]
    return f"{report['model']}, pruned by {report['method']['name']} to {goal}"


def headline(report: Report) -> Table:
    costs = [
        [name, text(report[key]["before"]), text(report[key]["after"]), change(**report[key])]
        for name, key, text in _COSTS
    ]
    latency = report["latency"]
    low, high = latency["after"]["speedup_interval"]
    notes = [
        _scoring(report["quality"]),
        *_promise(report["budget"]),
        f"Latency: median (quartiles) in {latency['where']} ({latency['processor']}). "
        f"The speed-up's 95% interval is {low:.2f} to {high:.2f}.",
        f"Pruning took {rounded(report['seconds'])} s, measuring {rounded(report['measuring_seconds'])} s.",
    ]
    if fault := report["export"]["fault"]:
        notes.insert(0, f"The result stays in float32, because {fault}.")
    rows = [*_quality(report), *_form(report), *costs, _latency(latency)]
    return Table(title(report), ["", "Before", "After", "Change"], rows, notes)


def _form(report: Report) -> list[list[str]]:
    """Rows for what has changed besides the weights."""
    export, sizes, rows = report["export"], report["input_size"], []
    if sizes["before"] != sizes["after"]:
        rows.append(["Input", _pixels(sizes["before"]), _pixels(sizes["after"]), ""])
    if export["precision"] != "float32":
        file = f"a file of {size(export['bytes'])}" if export["bytes"] else ""
        rows.append(["Precision", "float32", export["precision"], file])
    return rows


def _pixels(sides: Sequence[int] | None) -> str:
    return "×".join(map(str, sides or ()))


def ladder(report: Report) -> Table:
    """The original's figures are those that each step was compared with."""
    if not (steps := report["ladder"]):
        return Table("", [], [])
    names = [row[0] for row in _quality(report)]
    whole = ["Original", "float32", _pixels(report["input_size"]["before"]), "1.00×"]
    rows = [[*whole, *(row[1] for row in _quality(report))]]
    for x in steps:
        figures = {row[0]: row[2] for row in _quality(x)}
        form = [
            _STEPS[x["name"]],
            x["precision"],
            _pixels(x["input_size"]),
            f"{x['latency']['speedup']:.2f}×",
        ]
        rows.append([*form, *(figures.get(name, "") for name in names)])
    return Table("What pruning bought", ["", "Precision", "Input", "Speed", *names], rows)


def _scoring(quality: Report) -> str:
    if quality["source"] is None:
        return "Not scored, because the pruning has seen every sample. Give others as test data."
    note = f"Scored on {quality['samples']:,} {SOURCES[quality['source']]}"
    if quality["left_out"]:
        note += f", leaving out {quality['left_out']:,} that repeat others or that the pruning has seen"
    note += ", with 95% intervals." if quality.keys() & {"agreement", "fidelity"} else "."
    if quality.get("output_error") and "agreement" not in quality:
        note += " A relative change is no measure of quality; for one, give `task` or `evaluate`."
    fault = quality.get("label_fault")
    return f"{note} The labels are not used, because {fault}." if fault else note


def _promise(budget: Report) -> list[str]:
    if not budget.get("validation_samples"):
        return []
    return [
        f"On the {budget['validation_samples']:,} validation samples that chose its size, it loses "
        f"{budget['drop']:.2f} {budget['unit']}, or {budget['drop_bound']:.2f} with the margin for luck."
    ]


def _quality(report: Report) -> list[list[str]]:
    quality, rows = report["quality"], []
    if accuracy := quality.get("accuracy"):
        before, after = (percent(accuracy[x], quality["samples"]) for x in ("before", "after"))
        gain = f"{accuracy['after'] - accuracy['before']:+.2f} ±{Z_95 * accuracy['change_error']:.2f} points"
        rows.append(["Accuracy", before, after, gain])
    for score in filter(None, (quality.get("metric"), report.get("score"))):
        before, after = score["before"], score["after"]
        gain = f"{after - before:+.3g}"
        if "change_error" in score:
            gain = f"{after - before:+.2f} ±{Z_95 * score['change_error']:.2f} {score['unit']}"
        rows.append([score.get("name", "Your score"), f"{before:.4g}", f"{after:.4g}", gain])
    if not accuracy and (agreement := quality.get("agreement")):
        rows.append(["Agreement with the original", "", percent(agreement["after"], quality["samples"]), ""])
    if "metric" not in quality and (fidelity := quality.get("fidelity")):
        after = f"{fidelity['after']:.2f} ±{Z_95 * fidelity['after_error']:.2f}"
        rows.append([f"{fidelity['name']} against the original", "", after, ""])
    for name, error in (quality.get("output_error") or {}).get("outputs", {}).items():
        rows.append([f"Relative change in {name}", "", f"{rounded(error)}%", ""])
    return rows


def percent(value: float, samples: int) -> str:
    """With its 95% interval."""
    return "{:.2f}% ({:.2f}–{:.2f})".format(value, *wilson_interval(value, samples))


def is_clear_speedup(latency: Report) -> bool:
    low, high = latency["after"]["speedup_interval"]
    return not low <= 1 <= high


def _latency(latency: Report) -> list[str]:
    before, after = (
        "{} ms ({}–{})".format(*map(rounded, (latency[x]["median_ms"], *latency[x]["quartiles_ms"])))
        for x in ("before", "after")
    )
    doubt = "" if is_clear_speedup(latency) else ", within noise"
    return ["Latency", before, after, f"{latency['after']['speedup']:.2f}× as fast{doubt}"]


def classes(report: Report) -> Table:
    rows = [
        [
            x["name"],
            f"{x['samples']:,}",
            f"{x['before']:.1f}%",
            f"{x['after']:.1f}%",
            f"{x['after'] - x['before']:+.1f}",
        ]
        for x in report.get("classes", [])
    ]
    return Table("Classes that lost most", ["Class", "Samples", "Before", "After", "Points"], rows)


def frozen(report: Report) -> Table:
    by_reason = defaultdict(list)
    for part in report["frozen"]:
        by_reason[part["reason"]].append(part)
    rows = [
        [reason, f"{sum(x['channels'] for x in parts):,}", ", ".join(x["layer"] for x in parts)]
        for reason, parts in by_reason.items()
    ]
    return Table("Frozen channels", ["Why", "Channels", "Layers"], rows)


def reproduction(report: Report) -> Table:
    settings = report.get("method", {}).get("settings")
    facts = {
        "Command": report.get("command"),
        "Settings": settings,
        "Training": report.get("training"),
        "Preprocessing": report.get("preprocessing"),
        "Seed": report.get("seed"),
        "Device": report.get("device"),
        "Processes": report.get("processes"),
        "Versions": report.get("versions"),
    }
    return facts_table("To reproduce", facts)


def inspection(report: Report) -> list[Table]:
    macs, groups = report["macs"], report["groups"]
    layers = [
        [
            x["name"],
            f"{x['channels']:,}",
            f"{x['prunable']:,}",
            count(x["macs"]),
            f"{x['macs'] / max(1, macs):.1%}",
            count(x["parameters"]),
            ", ".join(x["groups"][:2]) + f" and {len(x['groups']) - 2} more" * (len(x["groups"]) > 2),
        ]
        for x in report["layers"]
    ]
    grouped = [[x["name"], f"{x['channels']:,}", str(x["step"]), str(len(x["layers"]))] for x in groups]
    smallest = report["smallest"]
    totals = {
        "MACs": f"{count(macs)}, of which the deepest cut keeps {count(smallest['macs'])}",
        "Parameters": f"{count(report['parameters'])}, of which it keeps {count(smallest['parameters'])}",
        "Peak activations": size(report["activation_bytes"]),
        "Prunable channels": f"{sum(x['channels'] for x in groups):,} in {len(groups):,} groups",
    }
    parts = [
        Table("Layers", ["Layer", "Channels", "Prunable", "MACs", "Share", "Weights", "Group"], layers),
        Table("Groups: channels that go together", ["Group", "Channels", "Step", "Layers"], grouped),
        frozen(report),
        facts_table(report["model"], totals),
    ]
    return [table for table in parts if table.rows]


def facts_table(name: str, facts: Mapping[str, Any]) -> Table:
    return Table(name, ["", ""], [[key, cell(value)] for key, value in facts.items() if cell(value)])


def records_table(name: str, records: Sequence[Mapping[str, Any]]) -> Table:
    keys = list(dict.fromkeys(key for record in records for key in record))
    return Table(name, [label(key) for key in keys], [[cell(x.get(key)) for key in keys] for x in records])


def notes_tables(name: str, notes: Mapping[str, Any]) -> list[Table]:
    """Any JSON: a table for each collection, and one for the loose values."""
    tables, loose = [], {}
    for key, value in notes.items():
        if isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
            tables.append(records_table(label(key), value))
        elif isinstance(value, Mapping) and value and all(isinstance(x, Mapping) for x in value.values()):
            tables.append(records_table(label(key), [{"": inner, **x} for inner, x in value.items()]))
        elif isinstance(value, Mapping):
            tables.append(facts_table(label(key), value))
        else:
            loose[label(key)] = value
    return [table for table in (facts_table(name, loose), *tables) if table.rows]


def label(key: str) -> str:
    return key.replace("_", " ").capitalize()


def cell(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.4g}"
        case Mapping():
            return ", ".join(f"{key} {cell(item)}" for key, item in value.items() if item is not None)
        case list() | tuple():
            return f"[{', '.join(map(cell, value))}]" if value else ""
    return str(value)
