"""The experiments published with `adaptive`: VGG-16 on CIFAR-10, VGG-19 on CIFAR-100, and the settings study.

python benchmarks/published.py vgg16 CIFAR10 OUT --weights vgg16.safetensors [--jobs 8]
python benchmarks/published.py vgg19 CIFAR100 OUT

Each run leaves a file in OUT, and the same command carries on after an interruption.
The publication does not give its schedules, so the numbers of epochs are ours.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from comparisons import markdown, write_table

import secateur
from secateur.data import as_samples
from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.methods import FPGM, L1, Adaptive, Auto, Method
from secateur.report import charts
from secateur.train import Checkpoints, Training, fit

PREPROCESSING = Preprocessing((32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
HIDDEN_LAYERS = ("classifier.0", "classifier.2")
"""They stay whole at a global rate, because the published rates count convolutions' channels."""
RATES = {"vgg16": (0.5, 0.6, 0.7), "vgg19": (0.2, 0.6)}
PUBLISHED_PARAMETERS = 0.1255
"""The share that the published VGG-16 keeps at a rate of 70%."""
STUDY = {"step": (0.05, 0.2), "learning_rate": (0.1, 0.01, 0.0001), "tolerance": (0.002, 0.003)}
"""Each is tried in place of its default, on VGG-16 at the highest rate."""
PARTS = ("long", "settings", "rates", "sensitivity")
RESTART_EPOCHS = 15
"""A run this long can take the learning rate of training from scratch. A shorter one cannot recover."""


@dataclass(frozen=True, eq=False)
class Run:
    part: str
    label: str
    method: Method | None = None
    budgets: tuple[float, ...] = ()
    kind: str = "keep_channels"

    @property
    def name(self):
        return f"{self.part}-{self.label.replace(' ', '-')}"


def runs_of(network):
    """The longest first. The study has no repair, since it varies the published compensation."""
    budgets = tuple(round(1 - rate, 2) for rate in RATES[network])
    methods = Adaptive(), L1(repair=True), FPGM(repair=True), Auto()
    long, rates = (
        Run("long", "adaptive", Adaptive(), budgets[-1:]),
        [Run("rates", x.name, x, budgets) for x in methods],
    )
    if network == "vgg19":
        return [long, *rates]
    published = Adaptive(repair=False)
    variants = {"defaults": published} | {
        f"{setting} {value}": replace(published, **{setting: value})
        for setting, values in STUDY.items()
        for value in values
    }
    return [
        Run("long", "auto", Auto(), (PUBLISHED_PARAMETERS,), "keep_params"),
        long,
        *rates,
        *(Run("settings", label, method, budgets[-1:]) for label, method in variants.items()),
        Run("sensitivity", "layers"),
    ]


def training(arguments, epochs):
    return Training(epochs, from_scratch=epochs >= RESTART_EPOCHS, batch_size=arguments.batch_size)


def trained(arguments):
    """The baseline, with its training, validation and test images.

    The given weights were trained on none of the last 5,000 images, so validation takes the last.
    """
    images, resumes = open_splits(arguments.data), arguments.weights is not None
    shape = {"classes": images["train"].class_count, "width": arguments.width}
    torch.manual_seed(0)
    model = secateur.build(f"cifar:{arguments.network}", weights=arguments.weights, pretrained=False, **shape)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    train, test = (as_samples(ImageDataset(images[x], PREPROCESSING), model) for x in ("train", "test"))
    train = train if resumes else train.shuffled(0)
    data, val = train[: -arguments.validation], train[-arguments.validation :]
    settings = training(arguments, arguments.epochs)
    if not resumes:  # Muon gets further than SGD in a few epochs
        settings = replace(settings, from_scratch=True, optimiser="muon")
    fit(model, data, settings, seed=1, checkpoints=Checkpoints(arguments.work / "checkpoints/baseline"))
    return model, data, val, test


def perform(run, arguments):
    if (file := arguments.work / f"{run.name}.json").exists():
        return
    model, data, val, test = trained(arguments)
    if run.method is None:
        found = secateur.sensitivity(model, data, val=val, ignore=HIDDEN_LAYERS)
    else:
        is_long = run.part == "long" and run.label in arguments.long_methods
        found = secateur.compare(
            model,
            data,
            methods=[run.method],
            budgets=run.budgets,
            kind=run.kind,
            training=training(arguments, arguments.long_training if is_long else arguments.retraining),
            val=val,
            test=test,
            ignore=HIDDEN_LAYERS * (run.kind == "keep_channels"),
            round_to=1,
            checkpoints=arguments.work / "checkpoints" / run.name,
        )
    file.write_text(json.dumps(found, indent=1))


def publish(part, runs, arguments):
    found = {run: json.loads((arguments.work / f"{run.name}.json").read_text()) for run in runs}
    first, out, network = found[runs[0]], arguments.out, arguments.network
    if part == "sensitivity":
        for key in ("before", "after"):
            (out / f"sensitivity-{key}.svg").write_text(charts.sensitivity(first, key))
        return
    rows = [row | {"label": label(run, row)} for run in runs for row in found[run]["rows"]]
    write_table(out, f"{network}-{part}", results_table(first["baseline"], rows, trials=part == "settings"))
    if part == "rates":
        adaptive = [row for row in rows if row["method"] == "adaptive"]
        write_table(out, f"{network}-widths", widths_table(first, adaptive))


def results_table(whole, rows, trials):
    def line(row):
        removed = (f"{1 - row[key] / whole[key]:.1%}" for key in ("macs", "params"))
        steps = len(row["notes"]["steps"]) if trials and "notes" in row else ""
        return [row.get("label", "Unpruned"), f"{row['accuracy']:.2f}", *removed, *[steps] * trials]

    header = ["", "Accuracy", "MACs removed", "Parameters removed", *["Trials"] * trials]
    return markdown(header, map(line, [whole, *rows]))


def widths_table(comparison, rows):
    lines = [[row.get("label", "Unpruned"), *row["widths"]] for row in (comparison["baseline"], *rows)]
    return markdown(["Convolution", *range(1, len(comparison["layers"]) + 1)], lines)


def label(run, row):
    if run.part == "settings":
        return run.label
    return f"`{run.label}` " + (
        f"{1 - row['budget']:.0%}" if run.kind == "keep_channels" else "by parameters"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network", choices=RATES)
    for name in ("data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--weights", type=Path, help="a checkpoint to train further")
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--epochs", type=float, default=100, help="to train the baseline")
    parser.add_argument("--retraining", type=float, default=5, help="epochs for each row of the comparison")
    parser.add_argument("--long-training", type=float, default=100, help="epochs at the highest rate")
    parser.add_argument("--long-methods", nargs="+", default=["adaptive", "auto"], help="which get them")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--validation", type=int, default=2000, help="training images that steer adaptive")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once: one VGG does not fill a GPU")
    arguments = parser.parse_args(argv)
    arguments.work = arguments.out / f"{arguments.network}-width-{arguments.width:g}"
    trained(arguments)
    runs = [run for run in runs_of(arguments.network) if run.part in arguments.parts]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn) if arguments.jobs > 1 else ThreadPoolExecutor(1) as pool:
        for future in [pool.submit(perform, run, arguments) for run in runs]:
            future.result()
    for part in dict.fromkeys(run.part for run in runs):
        publish(part, [run for run in runs if run.part == part], arguments)


if __name__ == "__main__":
    main()
