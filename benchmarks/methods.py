"""The methods on CIFAR-10, with 4,000 training and 1,000 validation images.

python benchmarks/methods.py DATA OUT [--parts defaults resnet20 vgg16] [--methods adaptive l1]

defaults         The five published methods at 70% of ResNet-20's MACs, with 2 epochs and default settings.
resnet20, vgg16  Every method at half the MACs, with and without `repair`, and with equal total training.

DATA holds cifar10/ and checkpoints/.
The same command carries on after an interruption.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from comparisons import earlier, markdown, write
from published import PREPROCESSING

import secateur
from secateur.data import as_samples
from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.methods import METHODS, Adaptive, Cluster, Slimming

TRAINING, VALIDATION = 4000, 1000
PUBLISHED = ("adaptive", "rank", "cluster", "slimming", "similarity")
TOTAL_STEPS, BATCH_SIZE, SHORT_STEPS = 250, 64, 5
RESNET = "checkpoints/resnet20-12fca82f.th"
IMAGENET_COLOURS = Preprocessing((32, 32), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Part:
    def __init__(self, name, arguments, images):
        self.name, self.arguments, is_vgg = f"methods-{name}", arguments, name == "vgg16"
        weights = arguments.vgg16 if is_vgg else arguments.data / RESNET
        self.model = secateur.build("cifar:vgg16" if is_vgg else "cifar:resnet20", weights=weights)
        preprocessing = PREPROCESSING if is_vgg else IMAGENET_COLOURS
        train, self.test = (
            as_samples(ImageDataset(images[x], preprocessing), self.model) for x in ("train", "test")
        )
        self.data, self.val = train[:TRAINING], train[-VALIDATION:]  # the VGG was not trained on the last
        self.found = earlier(arguments.out, self.name)

    def row(self, line, method, budget, **options):
        """One cell of the table, unless an earlier command ran it."""
        if method.name not in (cells := self.found.setdefault(line, {})):
            work = self.arguments.out / self.name / "".join(filter(str.isalnum, line + method.name))
            options |= {"val": self.val, "test": self.test, "checkpoints": work}
            started = time.perf_counter()
            found = secateur.compare(self.model, self.data, methods=[method], budgets=[budget], **options)
            seconds = time.perf_counter() - started
            cells[method.name] = found["rows"][0] | {"baseline": found["baseline"], "seconds": seconds}
        write(self.arguments.out, self.name, self.found, self.table())
        return cells[method.name]

    def table(self):
        names = [name for name in METHODS if any(name in cells for cells in self.found.values())]
        first = next(iter(self.found.values()))
        whole = next(iter(first.values()))["baseline"]

        def line(title, cells, text):
            return [title, *(text(cells[name]) if name in cells else "" for name in names)]

        lines = [line(title, cells, lambda x: f"{x['accuracy']:.2f}") for title, cells in self.found.items()]
        if self.name == "methods-defaults":
            lines.append(line("MACs kept", first, lambda x: f"{x['macs'] / whole['macs']:.1%}"))
            lines.append(line("Seconds", first, lambda x: f"{x['seconds']:.0f}"))
        return markdown([f"From {whole['accuracy']:.2f}", *(f"`{name}`" for name in names)], lines)


def defaults(part, names):
    for name in filter(PUBLISHED.__contains__, names):
        part.row("Accuracy", METHODS[name](), 0.7, epochs=2)


def equal_training(part, names):
    """What a method trains before its final training is taken off that.

    Without `repair`, `adaptive` trains for more than the total, so the baselines are then given as much.
    """

    def row(line, method, steps):
        training = secateur.Training(steps=steps, batch_size=BATCH_SIZE)
        return part.row(line, method, 0.5, training=training, round_to=1)

    layers = len(secateur.inspect(part.model, part.data.example().inputs[0]).report["groups"])
    for repair in part.arguments.repair:
        line = "With `repair`" if repair else "Without"
        if "auto" in names and repair:
            row(line, METHODS["auto"](), TOTAL_STEPS)
        for name in (name for name in names if name != "auto"):
            method, spent = METHODS[name](repair=repair), 0
            if isinstance(method, Slimming):
                method = replace(method, rounds=1)
            if hasattr(method, "sparse_epochs"):
                spent = int(method.sparse_epochs * -(-TRAINING // BATCH_SIZE))
            if isinstance(method, Cluster) and not repair:
                method, spent = replace(method, layer_steps=SHORT_STEPS), SHORT_STEPS * layers
            if isinstance(method, Adaptive) and not repair:
                longer = "Without, as long as `adaptive`"
                searched = row(longer, replace(method, compensation_steps=SHORT_STEPS), TOTAL_STEPS)
                steps = TOTAL_STEPS + searched["search_images"] // BATCH_SIZE
                for baseline in ("l1", "fpgm"):
                    row(longer, METHODS[baseline](repair=False), steps)
            else:
                row(line, method, TOTAL_STEPS - spent)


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
    parser.add_argument("--vgg16", type=Path, help="its weights, of any width; by default those in DATA")
    arguments = parser.parse_args(argv)
    arguments.vgg16 = arguments.vgg16 or arguments.data / "checkpoints/vgg16.safetensors"
    images = open_splits(arguments.data / "cifar10")
    for name in arguments.parts:
        (defaults if name == "defaults" else equal_training)(Part(name, arguments, images), arguments.methods)


if __name__ == "__main__":
    main()
