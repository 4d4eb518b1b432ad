"""Accuracy at equal measured speed: `speedup`, `keep_macs` and Torch-Pruning.

python benchmarks/speedup.py DATA OUT [--models resnet18 ...]

Each rival is cut until it is just as fast as asked, exported, and scored from its file. The files are then
timed by a loop that shares no code with Secateur. A second run keeps the files and times them again.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
from cases import calibration, open_case, unlabelled
from comparisons import markdown, write
from jobs import prepare, pruned_by
from peer import Peer
from recalibration import recalibrate

import secateur
from secateur.allocate import cost
from secateur.allocate.latency import latency_model
from secateur.backends import OnnxModel, Stopwatch
from secateur.budget import Budget
from secateur.methods import Auto
from secateur.search import search_for
from secateur.search.size import size_target
from secateur.search.speed import search_limit
from secateur.tasks.classification.predictions import evaluate
from secateur.transforms import RemoveBlocks

RATIOS = (1.25, 1.5, 2.0)
RIVALS = ("speedup", "keep_macs", "peer")


class Rivals:
    def __init__(self, model, train):
        self.method, self.samples = Auto(), calibration(train)
        self.job = job = prepare(model, unlabelled(train), self.method)
        self.scores, self.stopwatch = self.method.score(job), Stopwatch(job.model, job.example, None)
        self.peer, self.setting = Peer(model, self.samples), None

    def by_speedup(self, ratio):
        search = search_for(self.job, self.method, Budget("speedup", ratio), None, self.stopwatch)
        plan = search.choose(self.scores).plan
        model, _ = self.method.recover(self.job, self.scores, plan)
        return model, f"{len(plan[RemoveBlocks].names)} blocks removed"

    def by_keep_macs(self, ratio):
        job, macs = self.job, cost.macs(self.job.graph)

        def speedup_at(limit):
            plan = self.method.allocate(job, self.scores, size_target(job, macs, limit, None))
            return self.stopwatch(plan.apply(job.model), 1.5).after.speedup

        limit, _ = search_limit(
            speedup_at, 0.15 * macs.whole, macs.whole, speedup_at(0.15 * macs.whole), ratio
        )
        return pruned_by(self.method, job, size_target(job, macs, limit, None), self.scores).model, ""

    def by_peer(self, ratio):
        multiple = latency_model(self.stopwatch.runtime).multiple
        self.setting = self.setting or self.peer.best_setting(1 / RATIOS[1], multiple)

        def speedup_at(kept):
            return self.stopwatch(self.peer.cut(self.setting, 1 - kept, multiple), 1.5).after.speedup

        kept, _ = search_limit(speedup_at, 0.2, 1, speedup_at(0.2), ratio)
        model = self.peer.cut(self.setting, 1 - kept, multiple)
        recalibrate(model, self.samples)
        return model, str(self.setting)


def make_files(data, name, folder):
    model, train, test = open_case(data, name)
    rivals = cache(lambda: Rivals(model, train))

    def keep(label, make):
        file = folder / f"{name}-{label}.onnx"
        if not file.with_suffix(".json").exists():
            network, note = make()
            secateur.export(network, train, file, force=True)
            facts = {"accuracy": evaluate(OnnxModel(file), test).accuracy, "note": note}
            facts["macs"] = rivals().peer.keeps(network)
            file.with_suffix(".json").write_text(json.dumps(facts))
            print(file.stem, facts, flush=True)
        return file

    files = {"original": keep("original", lambda: (model, ""))}
    for rival in RIVALS:
        for ratio in RATIOS:
            files[ratio, rival] = keep(f"{ratio}-{rival}", lambda: getattr(rivals(), f"by_{rival}")(ratio))  # noqa: B023
    return files, train.example(1).inputs[0].contiguous().numpy()


def milliseconds(files, image, rounds=20):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]

    def turn(session):
        feed = {session.get_inputs()[0].name: image}
        session.run(None, feed)
        start = time.perf_counter()
        for _ in range(3):
            session.run(None, feed)
        return 1000 * (time.perf_counter() - start) / 3

    return np.median([[turn(session) for session in sessions] for _ in range(rounds)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50", "mobilenetv2"])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lines = []
    for name in args.models:
        files, image = make_files(args.data, name, args.out)
        facts = {key: json.loads(file.with_suffix(".json").read_text()) for key, file in files.items()}
        times = dict(zip(files, milliseconds(files.values(), image), strict=True))
        whole = facts["original"]["accuracy"]
        for ratio in RATIOS:
            cells = [
                f"{times['original'] / times[key]:.2f}×, {facts[key]['accuracy'] - whole:+.1f}"
                for key in ((ratio, rival) for rival in RIVALS)
            ]
            notes = [facts[ratio, rival]["note"] for rival in ("speedup", "peer")]
            lines.append([f"{name} ({whole:.1f}, {times['original']:.1f} ms)", ratio, *cells, *notes])
    header = ["Model", "Asked", "`speedup`", "`keep_macs`", "Peer", "`speedup`'s blocks", "Peer's setting"]
    write(args.out, "speedup", lines, markdown(header, lines))


if __name__ == "__main__":
    main()
