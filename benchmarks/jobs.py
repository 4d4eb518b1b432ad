"""The stages of `secateur.prune` one at a time, for the benchmarks and tests that look between them."""

from types import SimpleNamespace

from secateur.api.callbacks import Callbacks
from secateur.api.setup import final_training, graph_of, read, solvers_copy, split, task_of
from secateur.methods import Job
from secateur.train import Checkpoints
from secateur.transforms import RemoveBlocks


def prepare(
    model, data, method, *, val=None, least_val=0, epochs=None, training=None, device=None, seed=0, **others
):
    original, training = solvers_copy(model, device), final_training(method, epochs, training)
    given = read(original, seed, data, val=val)
    callbacks = others.pop("evaluate", None), others.pop("loss", None)
    task = task_of(original, given, None, Callbacks(model, *callbacks, seed))
    splits = split(given, task, [method], training, seed, least_val=least_val)
    graph = graph_of(original, splits.data.example(), others.pop("ignore", ()), model)
    job = Job(original, graph, task, splits, training, seed, Checkpoints(others.pop("checkpoints", None)))
    assert not others
    method.check(job)
    return job


def pruned_by(method, job, target, scores=None):
    scores = method.score(job) if scores is None else scores
    plan = method.allocate(job, scores, target)
    model, notes = method.recover(job, scores, plan)
    return SimpleNamespace(
        model=model, notes=notes, selection=plan.selection, blocks=plan[RemoveBlocks].names
    )
