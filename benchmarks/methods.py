"""The methods on CIFAR-10, with 4,000 training and 1,000 validation images.

python benchmarks/methods.py DATA OUT [--parts defaults resnet20 vgg16] [--methods adaptive l1]

defaults         The five published methods at 70% of ResNet-20's MACs, with 2 epochs and default settings.
resnet20, vgg16  Every method at half the MACs, with and without `repair`, and with equal total training.

DATA holds cifar10/ and checkpoints/.
Each part writes PART.json and PART.md in OUT. The same command carries on after an interruption.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from comparisons import markdown, results_table, widths_table, write
from published import PREPROCESSING

import secateur
from secateur.data import as_samples
from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.methods import METHODS, Adaptive, Cluster, Slimming

TRAINING, VALIDATION = 4000, 1000
PUBLISHED = ("adaptive", "rank", "cluster", "slimming", "similarity")
TOTAL_STEPS, BATCH_SIZE, SHORT_STEPS = 250, 64, 5


NETWORKS = {
    "resnet20": (
        "resnet20-12fca82f.th",
        Preprocessing((32, 32), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ),
    "vgg16": ("vgg16.safetensors", PREPROCESSING),
}


class Part:
    def __init__(self, name, arguments, images):
        network = "resnet20" if name == "defaults" else name
        (weights, preprocessing), self.name, self.arguments = NETWORKS[network], name, arguments
        self.model = secateur.build(f"cifar:{network}", weights=arguments.data / "checkpoints" / weights)
        train, self.test = (
            as_samples(ImageDataset(images[x], preprocessing), self.model) for x in ("train", "test")
        )
        self.data, self.val = train[:TRAINING], train[-VALIDATION:]  # the VGG was not trained on the last
        file = arguments.out / f"{name}.json"
        self.found = json.loads(file.read_text()) if file.exists() else {"rows": []}

    def row(self, label, method, budget, **options):
        """Run it, unless an earlier command did."""
        if not any(row["label"] == label for row in self.found["rows"]):
            work = self.arguments.out / "checkpoints" / self.name / "".join(filter(str.isalnum, label))
            options |= {"val": self.val, "test": self.test, "checkpoints": work}
            started = time.process_time()
            found = secateur.compare(self.model, self.data, methods=[method], budgets=[budget], **options)
            row = found["rows"][0] | {"label": label, "cpu_seconds": time.process_time() - started}
            self.found = found | {"rows": [*self.found["rows"], row]}
            write(self.arguments.out, self.name, self.found, self.tables())
        return next(row for row in self.found["rows"] if row["label"] == label)

    def tables(self):
        rows = self.found["rows"]
        times = markdown(
            ["Method", "CPU seconds, with scoring"], [[x["label"], round(x["cpu_seconds"])] for x in rows]
        )
        shown = [row for row in rows if row["method"] in ("adaptive", "l1")]
        return "\n".join([results_table(self.found), times, widths_table(self.found, shown)])


def defaults(part, names):
    for name in filter(PUBLISHED.__contains__, names):
        part.row(f"`{name}`", name, 0.7, epochs=2)


def equal_training(part, names):
    """What a method trains before its final training is taken off that.

    Without `repair`, `adaptive` trains for more than the total, so the baselines are then given as much.
    """

    def row(method, steps, remark=""):
        repair = " without `repair`" if getattr(method, "repair", True) is False else ""
        training = secateur.Training(steps=steps, batch_size=BATCH_SIZE)
        return part.row(f"`{method.name}`{repair}{remark}", method, 0.5, training=training, round_to=1)

    if "auto" in names:
        row(METHODS["auto"](), TOTAL_STEPS)
    layers = len(secateur.inspect(part.model, part.data.example().inputs[0]).report["groups"])
    for repair in part.arguments.repair:
        for name in (name for name in names if name != "auto"):
            method, earlier = METHODS[name](repair=repair), 0
            if isinstance(method, Slimming):
                method = replace(method, rounds=1)
            if hasattr(method, "sparse_epochs"):
                earlier = int(method.sparse_epochs * -(-TRAINING // BATCH_SIZE))
            if isinstance(method, Cluster) and not repair:
                method, earlier = replace(method, layer_steps=SHORT_STEPS), SHORT_STEPS * layers
            if isinstance(method, Adaptive) and not repair:
                method = replace(method, compensation_steps=SHORT_STEPS)
            searched = row(method, TOTAL_STEPS - earlier)["search_images"]
            for baseline in ("l1", "fpgm") if name == "adaptive" and searched else ():
                steps = TOTAL_STEPS + searched // BATCH_SIZE
                row(METHODS[baseline](repair=repair), steps, ", trained as long as `adaptive`")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parts = ["defaults", "resnet20", "vgg16"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument(
        "--repair", nargs="+", type=json.loads, default=[True, False], help="true, false or both"
    )
    arguments = parser.parse_args(argv)
    images = open_splits(arguments.data / "cifar10")
    for name in arguments.parts:
        (defaults if name == "defaults" else equal_training)(Part(name, arguments, images), arguments.methods)


if __name__ == "__main__":
    main()
