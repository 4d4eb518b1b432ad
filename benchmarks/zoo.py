"""Prune many architectures to 70% of their MACs, from random weights and example inputs alone.

python benchmarks/zoo.py listed OUT     # 32 common models, with default settings
python benchmarks/zoo.py shipped OUT    # the same, with `factors` and an INT8 file
python benchmarks/zoo.py sweep OUT      # the smallest model of each timm and torchvision family

Each model runs in a process of its own, and leaves a file in OUT. A second run skips those that have one,
unless --only names them.
"""

import argparse
import gc
import json
import math
import multiprocessing
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import architectures
import oracles
import torch
from comparisons import markdown, write_table

import secateur
from secateur import load, prune
from secateur.data import Batch, tensors_in
from secateur.graph import copy_of
from secateur.methods import L1, Auto

BUDGET = 0.7
SAMPLES = 16
PATIENCE_SECONDS = 900
SETS = {
    "listed": {},
    "shipped": {"allow": ["factors"], "runtime": secateur.Runtime(precision="int8")},
    "sweep": {"runtime": secateur.Runtime("torch")},  # timing in PyTorch saves two ONNX exports
}


class WrongModelError(Exception):
    pass


def check(spec, l1_above=math.inf, **options):
    """One row of the table."""
    row = {"model": spec}
    try:
        torch.manual_seed(0)
        model = architectures.build(spec).eval()
        method = L1 if sum(x.numel() for x in model.parameters()) > 1e6 * l1_above else Auto
        sizes = architectures.input_shapes(spec, model)
        smallest = _smallest_input(model, sizes)
        try:
            _check(spec, model, smallest, method, options, row)
        except secateur.BudgetError:
            if smallest == sizes[-1]:
                raise
            _check(spec, model, sizes[-1], method, options, row)  # padded windows dominate a tiny input
        return row | {"outcome": "ok"}
    except secateur.BudgetError as error:
        return row | {"outcome": "over budget", "reason": row.get("frozen", str(error))}
    except Exception as error:
        outcome = "wrong" if isinstance(error, WrongModelError) else "crash"
        return row | {"outcome": outcome, "reason": repr(error)[:300], "traceback": traceback.format_exc()}


def _check(spec, model, shapes, method, options, row):
    row.update(input="×".join(map(str, shapes[0][1:])), method=method.name)

    def inputs(size):
        return Batch(tuple(torch.rand(size, *shape) for shape in shapes))

    class Examined(method):
        """It lends its graph to the oracles, which saves tracing twice."""

        name = method.name

        def check(self, job):
            row.update(_description(job.graph))
            _require_right_graph(job.model, job.graph, job.splits.train.example())

    options = options | {"method": Examined(), "epochs": 0, "device": "cpu"}
    result = prune(model, [inputs(SAMPLES)], keep_macs=BUDGET, **options)
    row["fault"] = result.report["export"]["fault"]
    _require("cannot be built" not in (row["fault"] or ""), row["fault"])
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "model"))
        reloaded = load(Path(folder, "model"), model=model)

    other = inputs(3)
    (full, before), (outputs, after) = _counted(model, other), _counted(result.model, other)
    row["macs"] = after / before
    _require(row["macs"] <= BUDGET + 1e-3, f"PyTorch counts {row['macs']:.1%} of the MACs")
    free = int(row["dynamic"] and bool(architectures.targets(spec, 1)))  # the number of boxes may change
    _require([x.shape[free:] for x in outputs] == [x.shape[free:] for x in full], "the output shapes changed")
    _require(
        all(x.isfinite().all() or not y.isfinite().all() for x, y in zip(outputs, full, strict=True)), "NaN"
    )
    _require(
        all(map(torch.equal, outputs, _counted(reloaded, other)[0], strict=True)),
        "reloading changed the outputs",
    )
    _require_training_step(result.model, Batch((*inputs(2).args, *architectures.targets(spec, 2))))


def _smallest_input(model, sizes):
    *smaller, largest = sizes
    trial = copy_of(model, {id(parameter): parameter for parameter in model.parameters()})
    for shapes in smaller:
        try:
            with torch.no_grad():
                for training in (False, True):
                    trial.train(training)(*(torch.rand(2, *shape) for shape in shapes))
            return shapes
        except Exception:
            continue
    return largest


def _description(graph):
    stuck = Counter()
    for frozen in graph.frozen:
        stuck[frozen.reason] += frozen.channels * ("outputs of the model" not in frozen.reason)
    return {
        "dynamic": graph.path.tape.dynamic,
        "frozen": "; ".join(reason for reason, _ in (+stuck).most_common(2)),
    }


def _require_right_graph(model, graph, example):
    lively = oracles.enlivened(model)
    errors = {
        "replay": oracles.replay_error(lively, example),
        "zeroing": oracles.zeroing_error(lively, graph, example),
        "shuffling": oracles.shuffling_error(lively, graph, example),
    }
    _require(all(error < oracles.TOLERANCE for error in errors.values()), f"the oracles disagree: {errors}")


def _counted(model, batch):
    """The outputs, and the operations by PyTorch's own count."""
    model.requires_grad_(False)  # under `no_grad`, the counter trips over a view of a parameter
    with oracles.flop_counter() as counter:
        return tensors_in(batch.run(model)), counter.get_total_flops()


def _require_training_step(model, batch):
    model.requires_grad_(True).train()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    sum((x - 1).square().mean() for x in tensors_in(batch.run(model)) if x.requires_grad).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=float("inf"))
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    _require(all(parameter.isfinite().all() for parameter in model.parameters()), "training gave NaN")
    _require(not all(map(torch.equal, before, model.parameters(), strict=True)), "training changed nothing")


def _require(condition, fault):
    if not condition:
        raise WrongModelError(fault)


def run(specs, folder, again=False, **settings):
    for spec in specs:
        path = _file(folder, spec)
        if again or not path.exists():
            path.unlink(missing_ok=True)
            process = multiprocessing.get_context("fork").Process(target=_write, args=(path, spec, settings))
            process.start()
            process.join(PATIENCE_SECONDS)
            process.kill()
            if not path.exists():
                path.write_text(json.dumps({"model": spec, "outcome": "crash", "reason": "died or hung"}))
            print(spec, _outcome(json.loads(path.read_text())), file=sys.stderr)


def _file(folder, spec):
    return folder / f"{spec.replace(':', '-')}.json"


def _write(path, spec, settings):
    path.write_text(json.dumps(check(spec, **settings) | {"cpu_seconds": round(time.process_time(), 1)}))


def _warm_up():
    """Do the lazy imports once, and not in each child."""
    check("timm:test_resnet")
    gc.freeze()  # or each child would scan, and so copy, every imported module


def table(specs, folder):
    """The models, by how each came out."""
    outcomes = defaultdict(list)
    for spec in specs:
        outcomes[_outcome(json.loads(_file(folder, spec).read_text()))].append(f"`{spec}`")
    lines = sorted(([name, len(x), ", ".join(x)] for name, x in outcomes.items()), key=lambda x: -x[1])
    return markdown(["Outcome", "Count", "Models"], lines)


def _outcome(row):
    if row["outcome"] != "ok":
        return f"{row['outcome']}: {row['reason']}"
    return f"Passes with `{row['method']}`" + f", in float32 because {row['fault']}" * bool(row["fault"])


def _families(folder):
    path = folder / "families.txt"
    if not path.exists():
        path.write_text("\n".join(architectures.smallest_of_each_family()))
    return path.read_text().split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", metavar="LIBRARY:NAME")
    parser.add_argument(
        "--l1-above",
        type=float,
        default=math.inf,
        metavar="MILLIONS",
        help="give models with more parameters to `l1`, which is far quicker than `auto`",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    (folder := options.out / f"zoo-{options.set}").mkdir(parents=True, exist_ok=True)
    specs = options.only or (_families(folder) if options.set == "sweep" else architectures.LISTED)
    _warm_up()
    run(specs, folder, bool(options.only), l1_above=options.l1_above, **SETS[options.set])
    if not options.only:
        write_table(options.out, folder.name, table(specs, folder))


if __name__ == "__main__":
    main()
