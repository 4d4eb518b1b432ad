"""The experiments published with `adaptive`: VGG-16 on CIFAR-10, VGG-19 on CIFAR-100, and the settings study.

python benchmarks/published.py vgg16 CIFAR10 OUT --weights vgg16.safetensors
python benchmarks/published.py vgg19 CIFAR100 OUT --width 0.25
python benchmarks/published.py settings CIFAR10 OUT --width 0.25

Each step leaves a file in OUT, and the same command carries on after an interruption.
The publication does not give its schedules, so the numbers of epochs are ours.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from comparisons import HIDDEN_LAYERS, markdown, results_table, widths_table

import secateur
from secateur.data import as_samples
from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.methods import FPGM, L1, Adaptive, Auto
from secateur.report import charts
from secateur.train import Checkpoints, Training, fit

PREPROCESSING = Preprocessing((32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
RATES = {"vgg16": (0.5, 0.6, 0.7), "vgg19": (0.2, 0.6)}
PUBLISHED_PARAMETERS = 0.1255
"""The share that the published VGG-16 keeps at a rate of 70%."""
STUDY = {"step": (0.05, 0.2), "learning_rate": (0.1, 0.01, 0.0001), "tolerance": (0.002, 0.003)}
"""Each is tried in place of its default, on VGG-16 at the highest rate."""


class Experiment:
    """A trained VGG. The last tenth of the training images, whose order is random, is kept to validate."""

    def __init__(self, name, arguments):
        self.name, self.arguments, images = name, arguments, open_splits(arguments.data)
        shape = {"classes": images["train"].class_count, "width": arguments.width}
        self.model = secateur.build(f"cifar:{name}", weights=arguments.weights, pretrained=False, **shape)
        train, self.test = (
            as_samples(ImageDataset(images[split], PREPROCESSING), self.model) for split in ("train", "test")
        )
        train, held_out = train if arguments.weights else train.shuffled(0), len(train) // 10
        self.data, self.val = train[:-held_out], train[-held_out:][: arguments.validation]
        settings = Training(arguments.epochs, learning_rate=0.04 if arguments.weights else 0.1)
        fit(self.model, self.data, settings, seed=1, checkpoints=Checkpoints(self.work("baseline")))

    def work(self, step):
        return self.arguments.out / "checkpoints" / step

    def once(self, step, work):
        if not (file := self.arguments.out / f"{step}.json").exists():
            file.write_text(json.dumps(work(), indent=1))
        return json.loads(file.read_text())

    def compare(self, step, method, budgets, epochs, kind="keep_channels"):
        options = {"val": self.val, "test": self.test, "round_to": 1, "checkpoints": self.work(step)}
        options |= {"kind": kind, "epochs": epochs, "ignore": HIDDEN_LAYERS * (kind == "keep_channels")}
        found = self.once(
            step,
            lambda: secateur.compare(self.model, self.data, methods=[method], budgets=budgets, **options),
        )
        for row in found["rows"]:
            amount = f"{1 - row['budget']:.0%}" if kind == "keep_channels" else "by parameters"
            row["label"] = f"`{row['method']}` {amount}"
        return found

    def publish(self, step, *tables):
        (self.arguments.out / f"{step}.md").write_text(text := "\n".join(tables))
        print(f"{step}\n\n{text}", flush=True)


def joined(comparisons):
    return comparisons[0] | {"rows": [row for found in comparisons for row in found["rows"]]}


def rates(experiment):
    """Every method gets the same repair and the same short training."""
    arguments, budgets = experiment.arguments, [round(1 - rate, 2) for rate in RATES[experiment.name]]
    methods = Adaptive(), L1(repair=True), FPGM(repair=True), Auto()
    found = [experiment.compare(x.name, x, budgets, arguments.retraining) for x in methods]
    experiment.publish("rates", results_table(joined(found)), widths_table(found[0], found[0]["rows"]))


def sensitivity(experiment):
    options = {"val": experiment.val, "ignore": HIDDEN_LAYERS}
    found = experiment.once(
        "sensitivity", lambda: secateur.sensitivity(experiment.model, experiment.data, **options)
    )
    for key in ("before", "after"):
        (experiment.arguments.out / f"sensitivity-{key}.svg").write_text(charts.sensitivity(found, key))


def long_training(experiment):
    epochs, budget = experiment.arguments.long_training, round(1 - RATES[experiment.name][-1], 2)
    found = [experiment.compare("adaptive-long", Adaptive(), [budget], epochs)]
    if experiment.name == "vgg16":
        found.append(experiment.compare("auto-long", Auto(), [PUBLISHED_PARAMETERS], epochs, "keep_params"))
    experiment.publish("long", results_table(joined(found)))


def settings(experiment):
    """Without the repair, since the learning rate is that of the published compensation."""
    published, budgets = Adaptive(repair=False), [round(1 - RATES["vgg16"][-1], 2)]
    variants = {"defaults": published} | {
        f"{setting} {value}": replace(published, **{setting: value})
        for setting, values in STUDY.items()
        for value in values
    }
    lines = []
    for label, method in variants.items():
        found = experiment.compare(label, method, budgets, experiment.arguments.retraining)
        (row,), whole = found["rows"], found["baseline"]
        sizes = (f"{row[key] / whole[key]:.1%}" for key in ("macs", "params"))
        lines.append([label, f"{row['accuracy']:.2f}", *sizes, len(row["notes"]["steps"])])
    unpruned = ["unpruned", f"{whole['accuracy']:.2f}", "100%", "100%", ""]
    experiment.publish(
        "settings", markdown(["Setting", "Accuracy", "MACs", "Parameters", "Trials"], [unpruned, *lines])
    )


STEPS = {
    "vgg16": (rates, long_training, sensitivity),
    "vgg19": (rates, long_training),
    "settings": (settings,),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=STEPS)
    for name in ("data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--weights", type=Path, help="a checkpoint to train further")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--epochs", type=float, default=12, help="to train the baseline")
    parser.add_argument("--retraining", type=float, default=1, help="epochs for each row of the comparison")
    parser.add_argument("--long-training", type=float, default=20, help="epochs at the highest rate")
    parser.add_argument("--validation", type=int, default=2000, help="images that steer adaptive")
    arguments = parser.parse_args(argv)
    experiment = Experiment("vgg19" if arguments.experiment == "vgg19" else "vgg16", arguments)
    for step in STEPS[arguments.experiment]:
        step(experiment)


if __name__ == "__main__":
    main()
