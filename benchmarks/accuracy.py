"""Accuracy for the MACs with no training: `auto` beside Torch-Pruning, on the same images.

python benchmarks/accuracy.py DATA OUT [--cases resnet56:0.5 ...] [--fine-tune EPOCHS ... | --no-peer]

With --fine-tune, the peer's model is also trained on the whole labelled split by a plain PyTorch loop, for
each of these lengths in turn, until one run is as accurate as `auto` was. A second run
keeps the cases that are done.
"""

import argparse
import copy
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cases import TITLES, calibration, open_case, unlabelled
from comparisons import earlier, markdown, write, write_table
from peer import Peer
from torch.utils.data import DataLoader, RandomSampler
from training_speed import PlainImages, plain_loop

import secateur
from secateur.tasks.classification.predictions import evaluate

CASES = ["resnet56:0.5", "resnet56:0.33", "resnet20:0.5", "resnet18:0.5", "resnet18-tv:0.5", "resnet50:0.5"]


def measure(data, case, lengths, with_peer):
    name, keep = case.split(":")
    model, train, test = open_case(data, name)
    report = secateur.prune(model, unlabelled(train), keep_macs=float(keep), test=test).report
    row = {"report": report}
    row["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    start, some = time.perf_counter(), calibration(train)[:256]
    with torch.no_grad():
        for batch in some.batches(32):
            batch.run(model)
    row["pass_seconds"] = (time.perf_counter() - start) * len(calibration(train)) / len(some)
    if not with_peer:
        return row

    peer = Peer(model, calibration(train))
    setting = peer.best_setting(float(keep))
    pruned = peer.pruned(setting, lambda cut: peer.keeps(cut) <= float(keep))
    row["peer"] = {
        "setting": str(setting),
        "macs": peer.keeps(pruned),
        "accuracy": evaluate(pruned, test).accuracy,
    }
    row["fine_tuning"] = []
    for epochs in lengths:
        row["fine_tuning"].append(fine_tuned(pruned, train, test, epochs))
        if row["fine_tuning"][-1]["accuracy"] >= report["quality"]["accuracy"]["after"]:
            break
    return row


def fine_tuned(pruned, train, test, epochs):
    model = copy.deepcopy(pruned).to(memory_format=torch.channels_last)
    images = PlainImages(train.dataset, len(train))
    loader = DataLoader(images, 128, sampler=RandomSampler(images, num_samples=round(epochs * len(images))))
    start = time.perf_counter()
    plain_loop(model, loader, 1, "cpu")
    seconds = time.perf_counter() - start
    return {"epochs": epochs, "seconds": seconds, "accuracy": evaluate(model, test).accuracy}


def line(case, row):
    (name, keep), report, peer = case.split(":"), row["report"], row.get("peer")
    before, after = (report["quality"]["accuracy"][side] for side in ("before", "after"))
    return [
        TITLES[name],
        f"{float(keep):.0%}",
        *(f"{x:.2f}" for x in (before, after, before - after)),
        *((f"{peer['accuracy']:.2f}", peer["setting"]) if peer else ("", "")),
        f"{report['latency']['after']['speedup']:.2f}×",
        f"{report['seconds']:.0f}",
        f"{report['seconds'] / row['pass_seconds']:.1f}",
        f"{row['gigabytes']:.1f}",
    ]


def race_table(row):
    lines = [["`auto`", row["report"]["quality"]["accuracy"]["after"], row["report"]["seconds"]]]
    lines += [[f"Peer, epochs: {x['epochs']:g}", x["accuracy"], x["seconds"]] for x in row["fine_tuning"]]
    return markdown(["", "Accuracy", "Seconds"], ([name, f"{x:.2f}", f"{s:.0f}"] for name, x, s in lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--fine-tune", nargs="+", type=float, default=[])
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    header = ["Model", "MACs kept", "Unpruned", "`auto`", "Lost", "Peer", "Peer's setting"]
    header += ["Speed-up", "Seconds", "Passes", "GB"]
    found = earlier(args.out, "accuracy")
    for case in args.cases:
        if case not in found or (args.fine_tune and not found[case].get("fine_tuning")):
            with ProcessPoolExecutor(1) as fresh_process:  # for its own peak memory
                found[case] = fresh_process.submit(
                    measure, args.data, case, args.fine_tune, args.peer
                ).result()
        write(args.out, "accuracy", found, markdown(header, (line(*row) for row in found.items())))
        if args.fine_tune:
            write_table(args.out, "race", race_table(found[case]))


if __name__ == "__main__":
    main()
