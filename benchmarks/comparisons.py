"""The benchmarks' tables, and the files in which they keep their results."""

import json


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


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
