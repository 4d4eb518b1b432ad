"""The rivals of Secateur's INT8 files: a smaller input, and the peer with fine-tuning.

python benchmarks/rivals.py DATA OUT [--models resnet50 ...]

OUT is that of `speedup.py`, whose files and figures this takes. Each rival ends in stock INT8, and is made as
fast as Secateur's file. Run it on an idle machine. A second run keeps what is done.
"""

import argparse
import copy
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
from cases import TITLES, open_case
from comparisons import earlier, markdown, write
from matplotlib.figure import Figure
from peer import Peer
from recalibration import recalibrate
from speedup import accuracy, baselines, figures, milliseconds, stock_int8

import secateur
from secateur.tasks.classification.predictions import evaluate
from secateur.train import Teacher, Training, fit
from secateur.transforms import Resize

MODELS = ("resnet50", "resnet18", "mobilenetv2")
SIDES = (192, 176, 160, 144, 128)
AS_FAST = 0.97
ROUND_TO, CHOOSING = 16, 96
RECIPES = {
    "labels, SGD": (False, Training(optimiser="sgd", learning_rate=0.01)),
    "distilled, SGD": (True, Training(optimiser="sgd", learning_rate=0.01, keep_statistics=False)),
    "distilled, Muon": (True, Training(optimiser="muon", keep_statistics=False)),
}


def speedup_of(file, plain, side=224, rounds=30):
    before, after = milliseconds([plain, file], [(224, 224), (side, side)], rounds)
    return before / after


def smaller_inputs(data, name, folder, wanted):
    """Down to the first that is as fast as `wanted`."""
    (plain, _), (_, train, _), found = baselines(data, name, folder), open_case(data, name), []
    for side in SIDES:
        file = stock_int8(plain, folder / f"{name}-stock-{side}.onnx", train.mapped(Resize((side, side))))
        score = accuracy(data, name, file, (side, side))
        found.append({"side": side, "speedup": speedup_of(file, plain, side), "accuracy": score})
        if found[-1]["speedup"] >= AS_FAST * wanted:
            break
    return found


def fine_tuned_peer(data, name, folder, wanted, seconds):
    """It trains for as long as Secateur's whole call took. Its searches are not counted."""
    (plain, stock), (model, train, _) = baselines(data, name, folder), open_case(data, name)
    file, train = folder / f"{name}-peer.onnx", train.shuffled(0)

    def quantised(cut, samples):
        secateur.export(cut, train, float32 := folder / f"{name}-peer-float32.onnx", force=True)
        return stock_int8(float32, file, samples)

    def is_fast(cut):
        return speedup_of(quantised(cut, train[:2]), plain, rounds=6) >= AS_FAST * wanted

    peer = Peer(model, train[:512])
    setting = peer.best_setting(0.9 * speedup_of(stock, plain, rounds=6) / wanted, ROUND_TO)
    recalibrate(cut := peer.cut_to(setting, is_fast, ROUND_TO, steps=6), peer.samples)

    def trained(recipe, samples, epochs):
        distils, training = RECIPES[recipe]
        teacher = Teacher(model) if distils else None
        history = fit(own := copy.deepcopy(cut), samples, replace(training, epochs=epochs), teacher=teacher)
        return own, history

    trials = {recipe: trained(recipe, train[CHOOSING:], 0.75) for recipe in RECIPES}
    recipe = max(trials, key=lambda x: evaluate(trials[x][0], train[:CHOOSING]).accuracy)
    epochs = seconds * trials[recipe][1].images_per_second / len(train)
    tuned, history = trained(recipe, train, epochs)
    quantised(tuned, train).with_suffix(".accuracy").unlink(missing_ok=True)
    found = {"speedup": speedup_of(file, plain), "accuracy": accuracy(data, name, file)}
    return found | {"setting": f"{setting}; {recipe}", "epochs": epochs, "seconds": history.seconds}


def points(own, rivals):
    """For each way, its files' speed-ups and the points that they lose."""
    (plain, stock, fast), (whole, stocks, ours) = own["ms"], own["accuracy"]
    return {
        "Stock INT8": [(plain / stock, whole - stocks)],
        "Smaller input, stock INT8": [(x["speedup"], whole - x["accuracy"]) for x in rivals["inputs"]],
        "Torch-Pruning, fine-tuned, stock INT8": [
            (rivals["peer"]["speedup"], whole - rivals["peer"]["accuracy"])
        ],
        "Secateur": [(plain / fast, whole - ours)],
    }


def table(models):
    lines = ([TITLES[name], *(figures(*x[-1]) for x in ways.values())] for name, ways in models.items())
    return markdown(["Model", *next(iter(models.values()))], lines)


@mpl.rc_context(
    {"svg.hashsalt": "0", "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
)
def plot(models, file):
    figure = Figure((10, 3.4), layout="constrained")
    styles = (("s", "#68736e"), ("o-", "#68736e"), ("X", "#c2532d"), ("D", "#1f7a5a"))
    for axes, (name, ways) in zip(
        figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True
    ):
        for (label, own), (marker, colour) in zip(ways.items(), styles, strict=True):
            axes.plot(
                *zip(*own, strict=True),
                marker,
                color=colour,
                label=label,
                markersize=5 if "-" in marker else 8,
            )
        axes.set_yscale("symlog", linthresh=5, linscale=1.5)
        axes.set_yticks(ticks := [0, 1, 2, 3, 5, 10, 20, 50], map(str, ticks))
        axes.set(title=TITLES[name], xlabel="Measured speed-up over float32", ylim=(90, -0.3))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(color="#e9ecea")
    figure.axes[0].set_ylabel("Points of accuracy lost")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    rows, found = earlier(args.out, "speedup"), earlier(args.out, "rivals")
    for name in args.models:
        own = rows[f"{name}-int8"]
        given = args.data, name, args.out, own["ms"][0] / own["ms"][2]
        if name not in found:
            found[name] = {"inputs": smaller_inputs(*given), "peer": fine_tuned_peer(*given, own["seconds"])}
        models = {x: points(rows[f"{x}-int8"], found[x]) for x in MODELS if x in found}
        write(args.out, "rivals", found, table(models))
        plot(models, args.out / "rivals.svg")


if __name__ == "__main__":
    main()
