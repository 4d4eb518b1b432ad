import math

import pytest
import torch

from methods.nets import chain, labelled, same_weights
from secateur import Runtime, SecateurError, Training
from secateur.api.setup import prepare
from secateur.budget import Budget
from secateur.data import as_samples
from secateur.goals import meet
from secateur.methods import L1, Adaptive
from secateur.train import fit


def search(model, data, method, points, **options):
    job = prepare(model, data, method, needs_validation=True, device="cpu", **{"epochs": 0} | options)
    return meet(job, method, Budget("max_drop", points), round_to=1, runtime=Runtime("torch"))


def width(model):
    return model[0][0].out_channels


def test_finds_the_smallest_model_within_the_drop():
    outcome = search(chain(40), labelled(), L1(), 13.5, evaluate=width)
    assert width(outcome.pruned.model) == 27
    assert (outcome.notes["drop"], outcome.notes["drop_error"]) == (13, None)


def test_prunes_nothing_if_every_cut_loses_too_much():
    model = chain(8)
    outcome = search(model, labelled(), L1(), 0.5, evaluate=width)
    assert same_weights(outcome.pruned.model, model)
    assert outcome.notes["drop"] == 0


def test_reports_the_drop_and_its_error_on_the_validation_data():
    model, (images, labels) = chain(16), labelled(60, seed=1)
    fit(model, as_samples(labelled(), model), Training(40, augment=False))
    outcome = search(model, labelled(), L1(), 40, val=(images, labels))
    before, after = ((m(images).argmax(1) == labels).double() for m in (model, outcome.pruned.model))
    assert 0 < outcome.notes["drop"] == pytest.approx(100 * float((before - after).mean()))
    assert outcome.notes["drop"] <= 40
    assert outcome.notes["drop_error"] == pytest.approx(
        100 * float((before - after).std(correction=0)) / math.sqrt(60)
    )


def test_never_trains_on_the_images_that_judge_it():
    images, labels = labelled(40)
    job = prepare(chain(8), (images, labels), L1(), needs_validation=True)
    images[job.val.indices] = 1e3
    largest = []

    def loss(output, target):
        return torch.nn.functional.cross_entropy(output, target)

    model = chain(8)
    job = prepare(model, (images, labels), L1(), needs_validation=True, epochs=1, loss=loss)
    job.model.register_forward_pre_hook(lambda m, args: largest.append((m.training, float(args[0].max()))))
    meet(job, L1(), Budget("max_drop", 100), round_to=1, runtime=Runtime("torch"))
    assert {training for training, _ in largest} == {False, True}
    assert {training for training, value in largest if value == 1e3} == {False}


def test_adaptive_is_judged_on_images_that_did_not_steer_it():
    method = Adaptive(step=0.5, compensation_steps=0)
    outcome = search(chain(8), labelled(), method, 100, val=labelled(31, seed=1))
    assert outcome.notes["validation_samples"] == 15
    assert outcome.pruned.notes["caveat"].startswith("16 validation samples")


def test_resumes_without_repeating_trials(tmp_path):
    model, calls = chain(40), []

    def dying(candidate):
        calls.append(candidate)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return width(candidate)

    options = {"epochs": 1, "evaluate": dying, "checkpoints": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        search(model, labelled(), L1(), 20, **options)
    resumed = search(model, labelled(), L1(), 20, **options)
    whole = search(model, labelled(), L1(), 20, epochs=1, evaluate=width)
    assert len(calls) == 6 + 1 + 3  # then the baseline again, and the last three of seven trials
    assert same_weights(resumed.pruned.model, whole.pruned.model)
    assert resumed.notes == whole.notes


def test_says_that_it_lacks_labels():
    with pytest.raises(SecateurError, match="labelled validation data"):
        search(chain(8), labelled()[0], L1(), 1)
