"""A scripted evaluator drives `adaptive` through each of its branches."""

import copy
from functools import partial

import pytest
import torch
from jobs import pruned_by

from methods.nets import chain, job_and_target, labelled, pruned_to, same_weights
from secateur import SecateurError
from secateur.allocate import Target
from secateur.cli.settings import configured
from secateur.methods import Adaptive
from secateur.train.step import Stepper

Published = partial(Adaptive, repair=False, compensation_steps=0)


class Script:
    def __init__(self, *scores):
        self.scores, self.seen = iter(scores), []

    def __call__(self, model):
        self.seen.append(copy.deepcopy(model))
        return next(self.scores)


def graded(*widths):
    """Filter i has an L1 norm in proportion to i + 1."""
    model = chain(*widths)
    for layer in model[:-1]:
        weight = layer[0].weight.data
        weight.copy_(weight.sign() * torch.arange(1, len(weight) + 1).view(-1, 1, 1, 1) / 100)
    return model


def path(pruned):
    return [(step["group"], step["removed"], step["accepted"]) for step in pruned.notes["steps"]]


def test_accepts_shrinks_moves_on_and_stops_at_the_target():
    script = Script(90, 89.9, 89.7, 89.85, 80, 80, 89.8, 89.8)
    method = Published(step=0.2, least_step=0.05)
    pruned, kept = pruned_to(graded(20, 20), labelled(), method, 29, evaluate=script)
    assert path(pruned) == [
        ("0.0", 4, True),  # exactly the tolerance
        ("0.0", 4, False),
        ("0.0", 2, True),  # 0.15 in all, but only this step's loss counts
        ("0.0", 2, False),
        ("0.0", 1, False),
        ("1.0", 4, True),  # a new layer starts from the full step
        ("1.0", 1, True),  # no further than the target
    ]
    assert kept == [list(range(6, 20)), list(range(5, 20))]
    assert pruned.notes["steps"][1]["drop"] == pytest.approx(0.2)


def test_a_rejected_step_leaves_no_trace():
    model, script = graded(10, 10), Script(90, 0, 0, 90)
    method = Published(least_step=0.1, compensation_steps=3, learning_rate=0.1)
    job, target = job_and_target(model, labelled(), method, 19, evaluate=script)
    starts = []

    class Watched(Adaptive):
        def cut_further(self, job, cut, selection):
            starts.append(copy.deepcopy(cut.model))
            return super().cut_further(job, cut, selection)

    pruned = pruned_by(Watched(**vars(method)), job, target)
    assert path(pruned) == [("0.0", 1, False), ("1.0", 1, True)]
    assert not torch.equal(script.seen[1][-1][-1].weight, model[-1][-1].weight)  # the trial did train
    assert same_weights(starts[-1], model)
    assert same_weights(pruned.model, script.seen[3])


def test_the_tolerance_widens_for_the_cheapest_step_alone():
    script = Script(90, 89, 89.7, 89.7, 89.5, 89.5)
    pruned, _ = pruned_to(graded(20, 20), labelled(), Published(step=0.05), 38, evaluate=script)
    assert path(pruned) == [
        ("0.0", 1, False),  # known to fail, so not tried again
        ("1.0", 1, True),
        ("1.0", 1, True),  # less than the step before it lost, but more than the tolerance
    ]
    assert pruned.notes["relaxations"] == [
        {"step": 2, "setting": "tolerance", "value": pytest.approx(0.3)},
        {"step": 3, "setting": "tolerance", "value": pytest.approx(0.2)},
    ]


def test_the_cheapest_step_is_judged_by_its_cut_and_not_by_the_luck_of_its_training():
    trained, untrained = (80, 89), (89.5, 85)
    script = Script(90, trained[0], untrained[0], trained[1], untrained[1], 90)
    _, kept = pruned_to(graded(10, 10), labelled(), Published(compensation_steps=1), 19, evaluate=script)
    assert list(map(len, kept)) == [9, 10]


def test_rejected_layers_are_tried_again_once_the_model_has_shrunk():
    script = Script(90, 80, 90, 90, 90, 80, 90)
    pruned, _ = pruned_to(graded(10, 10), labelled(), Published(), 16, evaluate=script)
    assert [(x["sweep"], x["group"]) for x in pruned.notes["steps"]] == [
        (1, "0.0"),
        *[(1, "1.0")] * 4,
        (2, "0.0"),
    ]
    assert pruned.notes["relaxations"] == []


def test_a_sweep_ends_early_for_a_refit_once_compensation_has_lost_much():
    script = Script(90, 80, 80, 70, 89, 89)  # the fifth is the refitted model's
    pruned, _ = pruned_to(graded(40), labelled(), Adaptive(step=0.025), 38, evaluate=script)
    assert [(x["sweep"], x["score"], x["accepted"]) for x in pruned.notes["steps"]] == [
        (1, 80, True),
        (1, 70, False),
        (2, 89, True),
    ]


@pytest.mark.parametrize(("channels", "widths", "limits"), [(17, [8, 9], []), (13, [6, 7], [0.5])])
def test_the_score_limit_binds_unless_the_budget_is_out_of_its_reach(channels, widths, limits):
    method = Adaptive(score_limit=0.25)  # the scores are 0, 0.1, 0.2 and so on
    model = graded(11, 11)
    model[0][0].weight.data[5] *= 1.01
    pruned, kept = pruned_to(model, labelled(), method, channels, evaluate=lambda _: 90)
    assert list(map(len, kept)) == widths
    assert [x["value"] for x in pruned.notes["relaxations"]] == limits


@pytest.mark.parametrize("repair", [False, True])
def test_a_preset_rate_stands_and_the_search_does_the_rest(repair):
    method = configured(Published(repair=repair), ["rates=0.0:0.2, 2.0:0"], "adaptive")
    pruned, kept = pruned_to(graded(10, 10, 10), labelled(), method, 23, evaluate=lambda _: 90)
    assert list(map(len, kept)) == [8, 5, 10]
    assert {step["group"] for step in pruned.notes["steps"]} == {"1.0"}
    with pytest.raises(SecateurError, match="with adaptive's `rates`, the smallest model has 20"):
        pruned_to(graded(10, 10, 10), labelled(), method, 19)
    with pytest.raises(SecateurError, match=r"rates names '2\.0'; the layers are 0\.0"):
        pruned_to(graded(10), labelled(), method, 5)


def test_published_compensation_has_a_constant_rate_and_leaves_the_statistics(monkeypatch):
    rates, step, model = [], Stepper.__call__, graded(10)

    def watched(self, *arguments):
        loss = step(self, *arguments)
        rates.append(self.optimiser.param_groups[0]["lr"])
        return loss

    monkeypatch.setattr(Stepper, "__call__", watched)
    pruned, (kept,) = pruned_to(model, labelled(), Adaptive(repair=False), 9, evaluate=lambda _: 90)
    assert rates == [0.001] * 20
    assert torch.equal(pruned.model[0][1].running_mean, model[0][1].running_mean[kept])


@pytest.mark.parametrize("repair", [False, True])
def test_a_deeper_target_carries_on_and_ends_as_a_fresh_search_would(repair):
    method, calls = Adaptive(step=0.25, score_limit=1, repair=repair), []
    job, loose = job_and_target(
        chain(8, 8), labelled(), method, 9, epochs=1, evaluate=lambda m: not calls.append(m)
    )
    deep, shared = Target(job.graph, loose.cost, 6), method.score(job)
    pruned_by(method, job, loose, shared)
    calls.clear()
    carried_on, trials = pruned_by(method, job, deep, shared), len(calls)
    fresh = pruned_by(method, job, deep)
    assert same_weights(carried_on.model, fresh.model)
    assert carried_on.notes["steps"] == fresh.notes["steps"]
    assert trials < len(calls) - trials


def test_another_rounding_starts_afresh():
    method = Adaptive(step=0.05, least_step=0.05, tolerance=1)
    job, plain = job_and_target(chain(12, 12), labelled(), method, 13, epochs=0)
    scores = method.score(job)
    method.allocate(job, scores, Target(job.graph, plain.cost, 13, 4, graded=True))
    steps = method.allocate(job, scores, Target(job.graph, plain.cost, 13, 4)).notes["steps"]
    assert {step["width"] % 4 for step in steps} == {0}


@pytest.mark.parametrize(("tolerance", "warns"), [(0.01, True), (0.05, False)])
def test_says_when_the_validation_set_is_too_small(tolerance, warns):
    method = Adaptive(tolerance=tolerance, compensation_steps=0)
    pruned, _ = pruned_to(chain(8), labelled(), method, 7, val=labelled(20, seed=1))
    assert ("20 validation samples cannot resolve" in pruned.notes.get("caveat", "")) == warns


def test_a_score_that_is_not_a_number_ends_the_search():
    with pytest.raises(SecateurError, match="not nan"):
        pruned_to(chain(8), labelled(), Adaptive(), 4, evaluate=Script(90, float("nan")))
