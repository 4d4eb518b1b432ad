"""Accuracy at a measured speed, beside ONNX Runtime's stock INT8.

python benchmarks/speedup.py DATA OUT [--rows resnet50-int8 ...]

Each row prunes in a process of its own, with no labels, and exports. The file is scored on the test images,
and timed beside the float32 and stock INT8 files by a loop that shares no code with Secateur. Run it on an
idle machine. A second run keeps the rows that are done.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from cases import TITLES, open_case, unlabelled
from comparisons import earlier, markdown, write, write_table
from onnxruntime import quantization

import secateur
from secateur.backends import OnnxModel
from secateur.data import as_samples
from secateur.data.images import ImageDataset
from secateur.quantise.int8 import saturates
from secateur.tasks.classification.predictions import evaluate

INT8 = secateur.Runtime(precision="int8")
STOCK_SAMPLES = 128
FLOAT32, STOCK, OWN = range(3)
"""The places of a row's files among its timings and its accuracies."""
onnxruntime.set_default_logger_severity(3)  # it warns of each constant that stock INT8 leaves unused


@dataclass(frozen=True)
class Row:
    model: str
    options: dict = field(default_factory=dict)
    times_stock: float | None = None
    """The speed-up to ask for, as a multiple of stock INT8's."""


ALL = {"runtime": INT8, "allow": "all"}
ROWS = {
    "resnet50-int8": Row("resnet50", ALL, 2),
    "resnet18-int8": Row("resnet18", ALL, 1.6),
    "mobilenetv2-int8": Row("mobilenetv2", ALL, 1.5),
    "resnet18-float32": Row("resnet18", {"speedup": 2}),
    "resnet50-float32": Row("resnet50", {"speedup": 2}),
    "resnet56-factors": Row("resnet56", {"keep_macs": 0.5, "allow": ["factors"]}),
    "resnet18-factors": Row("resnet18", {"keep_macs": 0.5, "allow": ["factors"]}),
    "efficientnet-uncut": Row("efficientnet", {"keep_macs": 1, "runtime": INT8}),
    "mobilenetv3-uncut": Row("mobilenetv3", {"keep_macs": 1, "runtime": INT8}),
    "resnet18-distilled": Row("resnet18", ALL | {"epochs": 12}, 1.6),
    "resnet50-distilled": Row("resnet50", ALL | {"epochs": 4}, 2),
}


def stock_int8(plain, stock, train, **options):
    """`quantize_static` with min-max ranges, as its manual advises."""
    feeds = ({"input": x.inputs[0].contiguous().numpy()} for x in train[:STOCK_SAMPLES].batches(1))
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    options |= {"activation_type": quantization.QuantType.QUInt8, "reduce_range": saturates()}
    quantization.quantize_static(plain, stock, reader, per_channel=True, **options)
    return stock


def baselines(data, name, folder):
    plain, stock = folder / f"{name}.onnx", folder / f"{name}-stock.onnx"
    if not stock.exists():
        model, train, _ = open_case(data, name)
        secateur.export(model, train, plain, force=True)
        stock_int8(plain, stock, train)
    return plain, stock


def pruned(data, name, options, file):
    """`prune` is given no test split, so its time is what a user without labels waits."""
    model, train, _ = open_case(data, name)
    started = time.perf_counter()
    result = secateur.prune(model, unlabelled(train), **options)
    result.export(file, force=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": time.perf_counter() - started, "gigabytes": peak, "report": result.report}


def accuracy(data, name, file, size=None):
    """The images are preprocessed as the file says, but at `size` if that is given."""
    if not (known := file.with_suffix(".accuracy")).exists():
        model, (_, _, test) = OnnxModel(file), open_case(data, name)
        preprocessing = model.preprocessing or test.dataset.preprocessing
        images = ImageDataset(
            test.dataset.images, replace(preprocessing, size=size or preprocessing.size), model.class_names
        )
        known.write_text(str(evaluate(model, as_samples(images, torch.nn.Identity())).accuracy))
    return float(known.read_text())


def milliseconds(files, sizes=None, rounds=60):
    """`sizes` are the inputs' heights and widths. By default they are those of the files' preprocessing."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    sizes = sizes or [OnnxModel(file).preprocessing.size for file in files]

    def turn(session, size):
        feed = {"input": np.random.default_rng(0).normal(size=(1, 3, *size)).astype(np.float32)}
        session.run(None, feed)
        start = time.perf_counter()
        for _ in range(3):
            session.run(None, feed)
        return 1000 * (time.perf_counter() - start) / 3

    return np.median([list(map(turn, sessions, sizes, strict=True)) for _ in range(rounds)], axis=0).tolist()


def measured(data, label, folder):
    row, file = ROWS[label], folder / f"{label}.onnx"
    files, options = [*baselines(data, row.model, folder), file], row.options
    if row.times_stock:
        plain, stock = milliseconds(files[:2])
        options = options | {"speedup": round(row.times_stock * plain / stock, 2)}
    with ProcessPoolExecutor(1) as pool:
        found = pool.submit(pruned, data, row.model, options, file).result()
    file.with_suffix(".accuracy").unlink(missing_ok=True)
    return found | {"ms": milliseconds(files), "accuracy": [accuracy(data, row.model, x) for x in files]}


def figures(speedup, lost):
    return f"{speedup:.2f}×, {lost:.1f}".replace("-", "−")


def figures_of(found, file):
    """Against the float32 file."""
    times, scores = found["ms"], found["accuracy"]
    return figures(times[FLOAT32] / times[file], scores[FLOAT32] - scores[file])


def call(row):
    words = ["`speedup`"] if row.times_stock else []
    for key, value in row.options.items():
        words.append("INT8" if key == "runtime" else f"`{key}={value!r}`".replace("'", '"'))
    return ", ".join(words)


def line(row, found):
    (plain, stock, own), whole, report = found["ms"], found["accuracy"][FLOAT32], found["report"]
    is_int8 = row.options.get("runtime") == INT8
    return [
        TITLES[row.model],
        call(row),
        f"{whole:.1f}, {plain:.1f} ms",
        figures_of(found, STOCK) * is_int8,
        figures_of(found, OWN),
        f"{stock / own:.2f}×" * is_int8,
        report["input_size"]["after"][0],
        f"{report['macs']['after'] / report['macs']['before']:.0%}",
        f"{found['seconds']:.0f}",
        f"{found['gigabytes']:.1f}",
    ]


def table(found):
    header = [
        "Model",
        "Call",
        "Unpruned",
        "Stock INT8",
        "Secateur",
        "Over stock",
        "Input",
        "MACs",
        "Seconds",
        "GB",
    ]
    return markdown(header, (line(row, found[label]) for label, row in ROWS.items() if label in found))


def headline(found):
    def cell(label, file):
        return figures_of(found[label], file) if label in found else ""

    lines = (
        [TITLES[name], cell(f"{name}-int8", STOCK), cell(f"{name}-int8", OWN), cell(f"{name}-float32", OWN)]
        for name in ("resnet50", "resnet18", "mobilenetv2")
    )
    return markdown(
        ["Model", "ONNX Runtime's stock INT8", 'Secateur: INT8, `allow="all"`', "Secateur: float32"], lines
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    found = earlier(args.out, "speedup")
    for label in args.rows:
        found[label] = found.get(label) or measured(args.data, label, args.out)
        write(args.out, "speedup", found, table(found))
    write_table(args.out, "headline", headline(found))


if __name__ == "__main__":
    main()
