"""The stages of `secateur.prune` one at a time, for the benchmarks and tests that look between them."""

from types import SimpleNamespace

from secateur.api.inputs import Inputs
from secateur.api.setup import final_training
from secateur.methods import Job
from secateur.train import Checkpoints
from secateur.transforms import RemoveBlocks


def prepare(
    model, data, method, *, val=None, least_val=0, epochs=None, device="cpu", seed=0, ignore=(), **others
):
    inputs = Inputs(model, device, seed, data=data, val=val)
    task = inputs.task(None, others.pop("evaluate", None), others.pop("loss", None))
    training = final_training(method, epochs, others.pop("training", None))
    splits, checkpoints = (
        inputs.split(task, [method], training, least_val, False),
        others.pop("checkpoints", None),
    )
    job = Job(inputs.original, inputs.trace(ignore), task, splits, training, seed, Checkpoints(checkpoints))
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
