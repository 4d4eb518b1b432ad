"""Accuracy after `auto` and its own training, with default settings, scored at the last epoch.

python benchmarks/recovery.py DATA OUT [--cases MODEL:KEEP:EPOCHS ...]

CIFAR-10 models train on the whole labelled split, and ImageNet models on the 1,000 images without labels.
"""

import argparse
from pathlib import Path

from cases import SPECS, open_case, unlabelled
from comparisons import markdown, write

import secateur

CASES = ["resnet56:0.47:10", "resnet18:0.5:20"]


def measure(data, case):
    name, keep, epochs = case.split(":")
    model, train, test = open_case(data, name)
    images = train if SPECS[name].startswith("cifar:") else unlabelled(train)
    result = secateur.prune(model, images, keep_macs=float(keep), epochs=float(epochs), test=test)
    return {"case": case, "report": result.report}


def line(row):
    accuracy, minutes = row["report"]["quality"]["accuracy"], row["report"]["seconds"] / 60
    return [row["case"], f"{accuracy['before']:.2f}", f"{accuracy['after']:.2f}", f"{minutes:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES)
    args = parser.parse_args()
    rows = []
    for case in args.cases:
        rows.append(measure(args.data, case))
        write(
            args.out, "recovery", rows, markdown(["Case", "Unpruned", "Trained", "Minutes"], map(line, rows))
        )


if __name__ == "__main__":
    main()
