"""The benchmarks' tables, and the files in which they keep their results."""

import json

HIDDEN_LAYERS = ("classifier.0", "classifier.2")
"""Of the VGGs. They stay whole at a global rate, because the published rates count convolutions' channels."""


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def results_table(comparison):
    whole = comparison["baseline"]

    def line(row):
        return [
            row.get("label", "unpruned"),
            f"{row['accuracy']:.2f} ± {row['accuracy_error']:.2f}",
            *(f"{100 * row[key] / whole[key]:.1f}%" for key in ("macs", "params")),
            f"{row.get('search_images', 0):,}",
            f"{row.get('notes', {}).get('training', {}).get('images', 0):,}",
        ]

    header = ["Method", "Accuracy", "MACs", "Parameters", "Images, in the method", "Images, final training"]
    return markdown(header, map(line, [whole, *comparison["rows"]]))


def widths_table(comparison, rows):
    columns = [comparison["layers"], comparison["baseline"]["widths"], *(row["widths"] for row in rows)]
    return markdown(["Layer", "Unpruned", *(row["label"] for row in rows)], zip(*columns, strict=True))


def write(folder, name, results, text):
    write_table(folder, name, text)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1))


def write_table(folder, name, text):
    """For `publish.py`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text)
    print(f"{name}\n\n{text}", flush=True)


def earlier(folder, name):
    """What an interrupted run has written. It makes the folder, for a first run's files."""
    folder.mkdir(parents=True, exist_ok=True)
    return json.loads(file.read_text()) if (file := folder / f"{name}.json").exists() else {}
