"""The tables of `train`, `sensitivity` and `compare`."""

from secateur.report.table import Table
from secateur.report.tables import Report, facts_table, percent
from secateur.wording import count, rounded

_SHOWN_RATES = (0.25, 0.5, 0.75, 0.9)


def training(report: Report) -> Table:
    history = report["training"]
    facts = {
        f"Accuracy on {name}": f"{percent(x['accuracy'], x['images'])} of {x['images']:,} images"
        for name, x in report["scores"].items()
    } | {
        "Trained on": f"{report['images']:,} images in {report['classes']:,} classes",
        "Training": f"{history['steps']:,} steps in {rounded(history['seconds'])} s",
        "Last epoch's loss": next(reversed(history["losses"]), None),
        "Parameters": count(report["params"]),
    }
    return facts_table(f"{report['spec']}, {'trained' if report['from_scratch'] else 'fine-tuned'}", facts)


def sensitivity(report: Report) -> Table:
    shown = [place for place, rate in enumerate(report["rates"]) if rate in _SHOWN_RATES]
    rows = [
        [x["name"], f"{x['channels']:,}", *(f"{x['before'][n]:.1f} → {x['after'][n]:.1f}" for n in shown)]
        for x in report["layers"]
    ]
    note = (
        f"Accuracy with that share of one layer removed: as cut → after {report['recovery']}. "
        f"Unpruned, it is {report['baseline']:.1f}% on these {report['images']:,} validation images."
    )
    columns = ["Layer", "Channels", *(f"{report['rates'][n]:.0%}" for n in shown)]
    return Table(f"{report['model']}: each layer pruned alone", columns, rows, [note])


def comparison(report: Report) -> Table:
    whole = report["baseline"]

    def figures(row: Report) -> list[str]:
        costs = (f"{count(row[key])} ({row[key] / whole[key]:.1%})" for key in ("macs", "params"))
        return [percent(row["accuracy"], report["samples"]), *costs]

    rows = [
        [row["method"], _budget(row), *figures(row), f"{row['search_images']:,}", rounded(row["seconds"])]
        for row in report["rows"]
    ]
    notes = [
        f"Scored on {report['samples']:,} {report['scored_on']} images, with 95% intervals.",
        f"Epochs of final training: {report['epochs']:g}. Search images are those trained on before it.",
    ]
    columns = ["Method", report["kind"], "Accuracy", "MACs", "Parameters", "Search images", "Seconds"]
    unpruned = ["unpruned", "", *figures(whole), "", ""]
    return Table(f"{report['model']}: methods compared", columns, [unpruned, *rows], notes)


def widths(report: Report) -> Table:
    results = [report["baseline"], *report["rows"]]
    columns = ["Group", "unpruned", *(f"{x['method']} {_budget(x)}" for x in report["rows"])]
    rows = [[name, *(str(x["widths"][n]) for x in results)] for n, name in enumerate(report["layers"])]
    return Table("Channels kept", columns, rows)


def _budget(row: Report) -> str:
    return f"{100 * row['budget']:g}%" if row["budget"] <= 1 else count(row["budget"])
