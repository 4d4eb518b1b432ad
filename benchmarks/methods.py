"""All eight methods on CIFAR-10 at half the MACs, and `adaptive` beside `l1` at three global rates.

python benchmarks/methods.py DATA OUT [--parts resnet20 vgg16 rates] [--methods auto l1] [--vgg FOLDER]

DATA holds cifar10/ and checkpoints/. The quarter-width VGG-16 is trained first, unless its folder exists.
Each part writes PART.json and PART.md in OUT. Running some methods again replaces only their rows.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from comparisons import HIDDEN_LAYERS, results_table, splits_for, widths_table, write

import secateur
from secateur import storage
from secateur.api.training import train
from secateur.images import open_splits
from secateur.methods import METHODS, Adaptive, Cluster, Similarity, Slimming
from secateur.models import build

HELD_OUT, VALIDATION = 5000, {"resnet20": 1000, "vgg16": 2000, "rates": 2000}
VGG_EPOCHS, FINAL_STEPS, BATCH_SIZE = 12, 300, 64

# Sized for one CPU core. A stronger penalty makes up for short sparsity training, and a higher learning rate
# for short compensation.
SPARSE = {"sparse_epochs": 0.4, "sparsity": 0.01}
SETTINGS = {
    "adaptive": Adaptive(tolerance=0.003, compensation_steps=10, learning_rate=0.005, least_step=0.1),
    "cluster": Cluster(layer_steps=20),
    "slimming": Slimming(rounds=1, **SPARSE),
    "similarity": Similarity(**SPARSE),
}


def network(part, arguments, images):
    if part == "resnet20":
        return build("cifar:resnet20", weights=arguments.data / "checkpoints/resnet20-12fca82f.th")
    folder = arguments.vgg or arguments.out / "vgg16"
    if not folder.exists():
        trained = train("cifar:vgg16", images["train"], width=0.25, epochs=VGG_EPOCHS, hold_out=HELD_OUT)
        storage.save(trained.model, folder)
    model = secateur.load(folder)
    return model, storage.lineage_of(model).origin


def run(part, arguments, images):
    model, origin = network(part, arguments, images)
    data, held_out, test = splits_for(model, origin, images, HELD_OUT)
    kind, budgets = ("keep_channels", [0.5, 0.4, 0.3]) if part == "rates" else ("keep_macs", [0.5])
    earlier = arguments.out / f"{part}.json"
    rows = {row["label"]: row for row in json.loads(earlier.read_text())["rows"]} if earlier.exists() else {}

    def add(method, budgets, steps=FINAL_STEPS, variant=""):
        options = {"val": held_out[: VALIDATION[part]], "test": test, "kind": kind, "round_to": 1}
        options["ignore"] = HIDDEN_LAYERS if part == "rates" else ()
        training = secateur.Training(steps=steps, batch_size=BATCH_SIZE)
        found = secateur.compare(model, data, methods=[method], budgets=budgets, training=training, **options)
        for row in found["rows"]:
            rate = f" {1 - row['budget']:.0%}" if part == "rates" else ""
            row["label"] = f"`{row['method']}`{rate}{variant}"
            rows[row["label"]] = row
        everything = found | {"rows": list(rows.values())}
        shown = [
            row for label, row in rows.items() if label.startswith(("`adaptive", "`l1")) and "," not in label
        ]
        write(arguments.out, part, everything, results_table(everything) + "\n" + widths_table(found, shown))
        return found["rows"]

    for name in arguments.methods:
        method = SETTINGS.get(name, name)
        if part == "rates" and name == "adaptive":
            method = replace(method, learning_rate=Adaptive.learning_rate)  # the published one
        if part != "rates" or name in ("adaptive", "l1"):
            *_, last = add(method, budgets)
        if part == "vgg16" and name == "adaptive":  # is its gain only that of its extra training?
            steps = FINAL_STEPS + last["search_images"] // BATCH_SIZE
            add("l1", budgets, steps, ", trained as long as `adaptive`")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parts = ["resnet20", "vgg16", "rates"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--vgg", type=Path, help="the VGG's folder; by default, in OUT")
    arguments = parser.parse_args()
    images = open_splits(arguments.data / "cifar10")
    for part in arguments.parts:
        run(part, arguments, images)


if __name__ == "__main__":
    main()
