"""Accuracy after `auto` and its own training, with default settings, scored at the last epoch.

python benchmarks/recovery.py DATA OUT [--cases MODEL:KEEP:EPOCHS ...]

CIFAR-10 models train on the whole labelled split, and ImageNet models on the 1,000 images without labels.
"""

import argparse
from pathlib import Path

from cases import SPECS, TITLES, open_case, unlabelled
from comparisons import earlier, markdown, write

import secateur

CASES = ["resnet56:0.47:10", "resnet18:0.5:20"]


def measure(data, case):
    name, keep, epochs = case.split(":")
    model, train, test = open_case(data, name)
    images = train if SPECS[name].startswith("cifar:") else unlabelled(train)
    result = secateur.prune(model, images, keep_macs=float(keep), epochs=float(epochs), test=test)
    return result.report


def line(case, report):
    (name, keep, epochs), accuracy = case.split(":"), report["quality"]["accuracy"]
    figures = f"{accuracy['before']:.2f}", f"{accuracy['after']:.2f}", f"{report['seconds'] / 60:.0f}"
    return [TITLES[name], f"{float(keep):.0%}", epochs, *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES)
    args = parser.parse_args()
    header, found = (
        ["Model", "MACs kept", "Epochs", "Unpruned", "Trained", "Minutes"],
        earlier(args.out, "recovery"),
    )
    for case in args.cases:
        found[case] = found.get(case) or measure(args.data, case)
        write(args.out, "recovery", found, markdown(header, (line(*row) for row in found.items())))


if __name__ == "__main__":
    main()
