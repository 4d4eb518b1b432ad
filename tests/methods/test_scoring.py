"""Cheap trials give the figures that plain evaluation gives."""

import copy

import pytest
import torch
from torch import nn

from methods.nets import Mixed, chain, job_and_target, labelled
from secateur.graph import Run, trials
from secateur.methods import L1
from secateur.tasks.classification import scoring


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (1 if x.mean() > 0.67 else -1)


def job_of(model, count=150):
    images, _ = labelled(count)
    model[-1][-1].bias.data -= model(images).mean(0)
    return job_and_target(model, labelled(seed=7), L1(), 4, val=(images, model(images).argmax(1)))[0]


def narrowed(job, index):
    group = job.graph.groups[index]
    return job.graph.sliced(job.model, {group: group.best(-group.units, group.widths()[1])})


@pytest.fixture
def operators(monkeypatch):
    names, step = [], Run.step
    monkeypatch.setattr(
        Run, "step", lambda run: names.append(run.program.tape.ops[run.next_op].name) or step(run)
    )
    return names


@pytest.mark.parametrize("room", [0, 100_000, 1 << 30])
def test_outputs_are_those_of_the_model_in_any_order_of_cuts(room, monkeypatch):
    monkeypatch.setattr(trials, "CACHED_BYTES", room)
    data = labelled(40)
    job, _ = job_and_target(Mixed().eval(), labelled(seed=7), L1(), 4, val=data)
    cached, parent = trials.Trials(job.splits.val, 16), job.model
    for turn, index in enumerate((3, 3, 5, 1, 4, 0, 5, 2, 4)):
        model = narrowed(job, index)
        outputs = torch.cat([output for (output,), _ in cached.outputs(model, parent)])
        torch.testing.assert_close(outputs, model(data[0]))
        parent = model if turn % 3 == 0 else parent


@pytest.mark.parametrize("kind", [nn.Sequential, Branching])
def test_scores_are_accuracies(kind):
    model = kind(*chain(8, 8))
    job = (
        job_of(model)
        if kind is nn.Sequential
        else job_and_target(model, labelled(), L1(), 4, val=labelled(9, seed=1))[0]
    )
    scorer, cut = job.task.scorer(job.splits.val, job.model, job.model), narrowed(job, 1)
    assert scorer(cut, scorer(job.model)).score == job.task.score(cut, job.splits.val)


def test_the_layers_before_the_cut_run_once(operators):
    job = job_of(chain(8, 8, 8), 20)
    scorer = job.task.scorer(job.splits.val, job.model, job.model)
    whole = scorer(job.model)
    scorer(narrowed(job, 2), whole)
    operators.clear()
    scorer(narrowed(job, 2), whole)
    assert operators.count("conv2d") == 1


def test_scoring_ends_once_a_rejection_is_certain(operators):
    job = job_of(chain(8), 1024)
    scorer, cut = job.task.scorer(job.splits.val, job.model, job.model), narrowed(job, 0)
    whole = scorer(job.model)
    operators.clear()
    early, batches = scorer(cut, whole, 0.1), operators.count("conv2d")
    assert batches == 4
    assert job.task.score(cut, job.splits.val) <= early.score < 99.9
    assert scorer(cut, whole, 100 - job.task.score(cut, job.splits.val)).score == job.task.score(
        cut, job.splits.val
    )


def test_a_curve_scores_only_the_samples_in_doubt(monkeypatch):
    job, scored = job_of(chain(8), 1024), []
    scorer = job.task.scorer(job.splits.val, job.model)
    whole, models = scorer(job.model), [copy.deepcopy(job.model) for _ in range(15)]
    for place, model in enumerate(models, 1):
        model[-1][-1].bias.data[0] += place**2 / 16
    margins = scoring._margins
    monkeypatch.setattr(scoring, "_margins", lambda x, labels: scored.append(len(x)) or margins(x, labels))
    curve = scorer.curve(models.__getitem__, len(models), whole)
    assert curve == [job.task.score(model, job.splits.val) for model in models]
    assert curve[-1] < curve[0] - 10
    assert sum(scored) < len(models) * 1024 / 2
