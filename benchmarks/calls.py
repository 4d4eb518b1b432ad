"""Seconds for each call and command, on a small and a large network that nothing was tuned on.

python benchmarks/calls.py DATA OUT [--sizes small large] [--only WORD ...]

Their weights are random. Methods that train are given the least of it, since `train` has the price of more.
"""

import argparse
import copy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch_pruning as tp
from comparisons import markdown, write
from peer import Peer, Setting
from scale import write as write_images
from torch.utils.data import DataLoader, TensorDataset
from training_speed import plain_loop

import secateur
from secateur import methods
from secateur.data import as_samples
from secateur.data.images import ImageDataset, open_splits
from secateur.storage import lineage_of
from secateur.tasks.classification.predictions import evaluate
from secateur.train import Training, fit

SIZES = {
    "small": ("cifar:resnet32", "cifar10", 512),
    "large": ("torchvision:resnet34", "imagenet-sample", 128),
}
METHODS = [
    methods.Auto(),
    methods.L1(),
    methods.FPGM(),
    methods.Rank(samples=16),
    methods.Cluster(layer_steps=0),
    methods.Slimming(sparse_epochs=1, rounds=1),
    methods.Similarity(sparse_epochs=1),
    methods.Adaptive(step=0.25, least_step=0.25, tolerance=1, compensation_steps=0),
]
SCORED = 8
"""Images for the calls that score many cuts."""
MAGNITUDE = Setting("magnitude", is_global=False, cuts_streams=False)


def calls(model, images, labels, folder):
    """Each call's name, the call, and its baseline or None."""
    data, few = (images, labels), (images[:SCORED], labels[:SCORED])
    samples, loader = as_samples(data, model), DataLoader(TensorDataset(*data), 32)
    peer, result = Peer(model, samples), secateur.prune(model, few, keep_macs=0.5, method="l1")
    first_group = secateur.inspect(model, few).report["groups"][1]["layers"]
    others = [x["name"] for x in result.report["layers"] if x["name"] not in first_group]

    def plain_eval(network=model, batches=loader):
        with torch.no_grad():
            return sum((network(x).argmax(1) == y).sum() for x, y in batches)

    def peer_inspect():
        tp.DependencyGraph().build_dependency(copy.deepcopy(model), images[:1])
        tp.utils.count_ops_and_params(model, images[:1])

    def peer_prune():
        plain_eval()
        plain_eval(peer.pruned(MAGNITUDE, lambda cut: peer.keeps(cut) <= 0.6))

    def plain_sensitivity():
        for _ in range(2 * 19):
            plain_eval(copy.deepcopy(model), [few])

    yield "inspect", partial(secateur.inspect, model, few), peer_inspect
    for method in METHODS:
        options = {"val": few} if method.needs_validation else {}
        call = partial(secateur.prune, model, data, keep_macs=0.6, method=method, epochs=0, **options)
        yield f"prune, {method.name}", call, peer_prune if method.name == "l1" else None
    yield (
        "train, one epoch",
        lambda: fit(copy.deepcopy(model), samples, Training(batch_size=32)),
        lambda: plain_loop(copy.deepcopy(model), loader, 1, "cpu"),
    )
    yield "eval", partial(evaluate, model, samples), plain_eval
    call = partial(secateur.sensitivity, model, few, val=few, ignore=others)
    yield "sensitivity, one group", call, plain_sensitivity
    yield (
        "export",
        partial(secateur.export, result.model, few, folder / "ours.onnx"),
        partial(torch.onnx.export, result.model, (images[:2],), folder / "plain.onnx", verbose=False),
    )
    yield "save, with the report", partial(result.save, folder / "saved"), None
    result.save(folder / "pruned")
    torch.save(result.model, folder / "pickled")
    unpickle = partial(torch.load, folder / "pickled", weights_only=False)
    yield "load", partial(secateur.load, folder / "pruned"), unpickle


def commands(source, count, folder):
    """On the pruned model that `calls` saved."""
    write_images(source, "parquet", count, folder / "images")
    open_splits(source)["train"].read([0])[0].save(folder / "one.png")
    model, data = folder / "pruned", ["--data", folder / "images"]
    start_up = partial(run, "-c", "import torch, torchvision")
    for name, *flags in [
        ["inspect"],
        ["predict", folder / "one.png"],
        ["eval", *data],
        ["train", *data, "--epochs", 1, "--out", folder / "trained"],
        ["prune", *data, "--no-labels", "--keep-macs", 0.6, "--out", folder / "again"],
        ["export", "--out", folder / "command.onnx"],
    ]:
        yield f"secateur {name}", partial(run, "-m", "secateur", name, model, *flags), start_up


def run(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(data, size, only):
    spec, source, count = SIZES[size]
    model = secateur.build(spec, pretrained=False).eval()
    origin = lineage_of(model).origin
    dataset = ImageDataset(open_splits(data / source)["train"], origin.preprocessing)
    batch = as_samples(dataset, model).fetch(slice(count))
    found = {}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in calls(model, *batch.inputs, batch.target, folder), commands(data / source, count, folder):
            for name, call, baseline in part:
                if not only or any(word in name for word in only):
                    found[name] = [seconds(call), baseline and seconds(baseline)]
                    print(size, name, found[name], flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES))
    parser.add_argument("--only", nargs="+", default=[])
    args = parser.parse_args()
    results = {size: measure(args.data, size, args.only) for size in args.sizes}
    header = ["Call", *(title for size in results for title in (size.capitalize(), "Baseline"))]
    lines = [
        [name, *(f"{x:.2f}" if x else "" for found in results.values() for x in found[name])]
        for name in results[args.sizes[0]]
    ]
    write(args.out, "calls", results, markdown(header, lines))


if __name__ == "__main__":
    main()
