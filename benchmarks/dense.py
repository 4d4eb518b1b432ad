"""Detectors and dense models with no labels and no training, beside Torch-Pruning and a smaller input.

python benchmarks/dense.py DATA CHECKOUTS OUT [--cases yolov5n detr dncnn imdn segmenter int8]

CHECKOUTS has clones of github.com/SaoYan/DnCNN-PyTorch and github.com/Zheng222/IMDN, for their weights.
Run `int8` on an idle machine. A second run keeps the cases that are done.
"""

import argparse
import copy
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from comparisons import earlier, markdown, write, write_table
from dense_cases import CASES, yolov5n
from peer import IMPORTANCES, Peer, Setting, macs
from recalibration import recalibrate
from speedup import INT8, milliseconds, stock_int8
from torch import nn

import secateur
from secateur.backends import OnnxModel
from secateur.data import as_samples, tensors_in
from secateur.graph import batch_norms, copy_of
from secateur.tasks import Restoration
from secateur.transforms import Resize

KEEP = 0.75
TIMES_STOCK = 1.5
CHOOSING = 32
TITLES = {
    "yolov5n": "YOLOv5n, 320 pixels",
    "detr": "DETR-ResNet-50, 256 pixels",
    "dncnn": "DnCNN, noise of 25 grey levels",
    "imdn": "IMDN, ×4",
    "segmenter": "A small U-Net",
}
STEPS = {
    "precision": "Secateur's INT8 alone",
    "input": "The same, on a smaller input",
    "result": "The result",
}


class Scorer:
    def __init__(self, case):
        self.train, self.test = (as_samples(x, case.model) for x in (case.train, case.test))
        (task := copy.copy(case.task)).adapt(case.model, self.train.example())
        self.task = task

    def __call__(self, model, samples=None):
        return self.task.evaluate([model], samples or self.test)[0].score


class DensePeer(Peer):
    """It is told to leave alone the layers whose outputs Secateur finds that it cannot cut."""

    def __init__(self, model, score):
        self.model, self.score, self.example = (
            with_batch_norms(model),
            score,
            score.train.example(1).inputs[0],
        )
        layers = secateur.inspect(self.model, self.example).report["layers"]
        self.fixed = [layer["name"] for layer in layers if not layer["prunable"]]
        self.whole, self.importances = (
            macs(self.model, self.example),
            [x for x in IMPORTANCES if x != "Taylor"],
        )
        if loss := score.task.loss(self.model, score.train.example()):
            self.importances.append("Taylor")
            for batch in score.train[:64].batches(16):
                loss(batch.run(self.model), batch.target).backward()

    def best(self):
        """Of those that run, on labelled training images; with batch norm recalibrated if that helps."""
        found = []
        for importance, is_global in product(self.importances, (True, False)):
            with suppress(Exception):
                setting = Setting(importance, is_global, True)
                model = self.cut_to(setting, lambda cut: self.keeps(cut) <= KEEP, None, steps=6)
                found.append((model, str(setting)))
        if not found:
            return None, "fails"
        model, name = max(found, key=lambda x: self.score(x[0], self.score.train[:CHOOSING]))
        if batch_norms(model):
            found = [
                (model, name),
                *((self.recalibrated(x, 2 * CHOOSING), f"{n}, recalibrated") for x, n in found),
            ]
            model, name = max(found, key=lambda x: self.score(x[0], self.score.train[:CHOOSING]))
        return self.recalibrated(model, 512) if name.endswith("recalibrated") else model, name

    def recalibrated(self, model, count):
        recalibrate(model := copy.deepcopy(model), self.score.train[-count:])
        return model

    def options(self, model, setting):
        # It cannot rewrite a stored width, so the layers of attention and of IMDN's splits stay whole too.
        stored = [x for x in model.modules() if hasattr(x, "head_dim") or hasattr(x, "distilled_channels")]
        split = [
            x
            for block in stored
            for name, x in block.named_children()
            if name in ("c1", "c2", "c3") or "proj" in name
        ]
        return {
            "ignored_layers": [*map(model.get_submodule, self.fixed), *split],
            "output_transform": lambda output: tensors_in(output)[:2],
        }


def with_batch_norms(model):
    """A copy with PyTorch's own in place of DETR's frozen ones, which the peer does not know."""
    for name, frozen in list((model := copy_of(model).requires_grad_()).named_modules()):
        if type(frozen).__name__.endswith("FrozenBatchNorm2d"):
            model.set_submodule(name, norm := nn.BatchNorm2d(len(frozen.weight)))
            norm.load_state_dict(frozen.state_dict(), strict=False)
    return model.eval()


def shrunk(case, score):
    """The smallest input that keeps at least as many MACs. A restored image is enlarged again."""
    side, model = (example := score.train.example()).inputs[0].shape[-1], copy_of(case.model)
    step = 32 if side > 128 else 1
    smaller = next(x for x in range(step, side + 1, step) if (x / side) ** 2 >= KEEP)
    Resize((smaller, smaller)).install(model)
    if isinstance(case.task, Restoration):
        model.register_forward_hook(lambda *x: F.interpolate(x[-1], example.target.shape[2:], mode="bicubic"))
    return {"smaller": score(model), "side": smaller, "smaller_macs": (smaller / side) ** 2}


def at_equal_macs(case):
    score = Scorer(case)
    row = {"metric": score.task.metric, "whole": score(case.model)} | shrunk(case, score)
    for name, allow in (("channels", []), ("factors", ["factors"])):
        options = {
            "task": case.task,
            "method": case.method,
            "allow": allow,
            "test": score.test[:2].unlabelled(),
        }
        result = secateur.prune(case.model, score.train.unlabelled(), keep_macs=KEEP, **options)
        row |= {name: score(result.model), f"{name}_seconds": result.report["seconds"]}
        print(row, flush=True)
    started = time.perf_counter()
    model, setting = DensePeer(case.model, score).best()
    return row | {
        "peer": model and score(model),
        "setting": setting,
        "peer_seconds": time.perf_counter() - started,
    }


def at_equal_speed(case, out):
    """Stock INT8 as it comes, and of the convolutions alone, which spares the boxes."""
    score, plain = Scorer(case), out / "yolov5n.onnx"
    secateur.export(case.model, case.train, plain, force=True)
    files = {"float32": plain}
    for name, operators in (("Stock INT8", None), ("Stock INT8, of the convolutions alone", ["Conv"])):
        files[name] = stock_int8(plain, out / f"{name}.onnx", score.train, op_types_to_quantize=operators)
    times = milliseconds(files.values(), [(320, 320)] * 3)
    options = {"task": case.task, "runtime": INT8, "allow": "all", "test": score.test}
    speedup = round(TIMES_STOCK * times[0] / min(times[1:]), 2)
    result = secateur.prune(case.model, score.train.unlabelled(), speedup=speedup, **options)
    result.export(out / "fast.onnx", force=True)
    times = milliseconds([*files.values(), out / "fast.onnx"], [(320, 320)] * 3 + [result.input_size])
    rows = [
        [name, 320, times[0] / own, score(OnnxModel(file))]
        for (name, file), own in zip(files.items(), times, strict=False)
    ]
    for step in (x for x in result.report["ladder"] if x["name"] in STEPS):
        speed = times[0] / times[-1] if step["name"] == "result" else step["latency"]["speedup"]
        rows.append([STEPS[step["name"]], step["input_size"][0], speed, step["quality"]["metric"]["after"]])
    return {
        "rows": rows,
        "asked": speedup,
        "seconds": result.report["seconds"],
        "macs": result.report["macs"],
    }


def table(found, names=TITLES):
    def line(title, row):
        def shown(key):
            return "fails" if row[key] is None else f"{row[key]:.{2 if row['metric'] == 'PSNR' else 1}f}"

        smaller = f"{shown('smaller')}, at {row['smaller_macs']:.0%} of the MACs"
        return [title, row["metric"], *map(shown, ("whole", "channels", "factors", "peer")), smaller]

    header = ["Model", "Figure", "Unpruned", "Channels", "With `factors`", "Torch-Pruning", "A smaller input"]
    return markdown(header, (line(TITLES[name], found[name]) for name in names if name in found))


def speed_table(found):
    lines = ([name, side, f"{speed:.2f}×", f"{score:.1f}"] for name, side, speed, score in found["rows"])
    return markdown(["File", "Input", "Speed", "mAP50-95"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "checkouts", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "int8"], default=[*CASES, "int8"])
    arguments = parser.parse_args()
    found = earlier(out := arguments.out, "dense")
    for name in arguments.cases:
        torch.manual_seed(0)
        if name == "int8":
            found[name] = found.get(name) or at_equal_speed(yolov5n(arguments), out)
            write_table(out, "detector-speed", speed_table(found[name]))
        elif name not in found:
            found[name] = at_equal_macs(CASES[name](arguments))
        write(out, "dense", found, table(found))
    if "yolov5n" in found:
        write_table(out, "detector", table(found, ["yolov5n"]))


if __name__ == "__main__":
    main()
