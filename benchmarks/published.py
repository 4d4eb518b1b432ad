"""The experiments published with `adaptive`: VGG-16 on CIFAR-10, VGG-19 on CIFAR-100, and the settings study.

python benchmarks/published.py CIFAR10 CIFAR100 OUT

The defaults are the full size, which needs a GPU. The same command carries on after an interruption.
The publication does not give its schedules, so the numbers of epochs and of compensation steps are ours.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from comparisons import HIDDEN_LAYERS, markdown, results_table, splits_for, widths_table, write

import secateur
from secateur import storage
from secateur.api.training import train
from secateur.images import open_splits
from secateur.methods import Adaptive

# By global rate: the accuracy, and the percentages of MACs and of parameters removed.
PUBLISHED = {
    "vgg16": {0.5: (), 0.6: (), 0.7: ("93.64", "46.2%", "87.45%")},
    "vgg19": {0.2: ("0.3 lost", "27.57%", "37%"), 0.6: ("73.40", "not given", "80.15%")},
}
STUDY = {"step": (0.05, 0.2), "learning_rate": (0.1, 0.01, 0.0001), "tolerance": (0.002, 0.003)}
"""Each is tried in place of its default, on VGG-16 at the highest rate."""


def experiment(name, data, arguments):
    images, work = open_splits(data), arguments.out / "checkpoints" / name
    held_out = len(images["train"]) // 10
    model = train(
        f"cifar:{name}",
        images["train"],
        width=arguments.width,
        hold_out=held_out,
        epochs=arguments.epochs,
        checkpoints=work / "baseline",
    ).model
    data, val, test = splits_for(model, storage.lineage_of(model).origin, images, held_out)
    adaptive = Adaptive(compensation_steps=arguments.compensation_steps)

    def compare(part, methods, rates):
        return secateur.compare(
            model,
            data,
            methods=methods,
            kind="keep_channels",
            budgets=[round(1 - rate, 2) for rate in rates],
            epochs=arguments.retraining,
            val=val,
            test=test,
            ignore=HIDDEN_LAYERS,
            round_to=1,
            checkpoints=work / part,
        )

    rates = list(PUBLISHED[name])
    found = compare("rates", [adaptive, "l1", "fpgm"], rates)
    for row in found["rows"]:
        row["label"] = f"`{row['method']}` {1 - row['budget']:.0%}"
    ours = found["rows"][: len(rates)]
    tables = results_table(found), beside_published(name, found["baseline"], ours), widths_table(found, ours)
    write(arguments.out, name, found, "\n".join(tables))
    if name == "vgg16":
        changes = [(setting, value) for setting, values in STUDY.items() for value in values]
        study = compare("settings", [replace(adaptive, **{key: value}) for key, value in changes], rates[-1:])
        for row, (setting, value) in zip(study["rows"], changes, strict=True):
            row["label"] = f"{setting} {value}"
        study["rows"].insert(0, ours[-1] | {"label": "defaults"})
        write(arguments.out, "settings", study, results_table(study))


def beside_published(name, whole, rows):
    lines = []
    for (rate, published), row in zip(PUBLISHED[name].items(), rows, strict=True):
        removed = (f"{1 - row[key] / whole[key]:.2%}" for key in ("macs", "params"))
        lines.append([f"{rate:.0%}, here", f"{row['accuracy']:.2f}", *removed])
        if published:
            lines.append([f"{rate:.0%}, published", *published])
    return markdown(["Global rate", "Accuracy", "MACs removed", "Parameters removed"], lines)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("cifar10", "cifar100", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--epochs", type=float, default=160, help="to train each baseline")
    parser.add_argument("--retraining", type=float, default=80, help="epochs after pruning")
    parser.add_argument("--compensation-steps", type=int, default=350)
    arguments = parser.parse_args(argv)
    experiment("vgg16", arguments.cifar10, arguments)
    experiment("vgg19", arguments.cifar100, arguments)


if __name__ == "__main__":
    main()
