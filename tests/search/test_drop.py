import pytest
import torch
from jobs import prepare
from methods.nets import chain, labelled, same_weights, trained

from secateur import Runtime, SecateurError, prune
from secateur.budget import Budget
from secateur.deploy import Builder
from secateur.methods import L1, Adaptive
from secateur.search import search_for


def chosen(job, method, points):
    builder = Builder(job, Runtime("torch"))
    return search_for(job, method, Budget("max_drop", points), 1, builder).choose(method.score(job))


def search(model, data, method, points, **options):
    return chosen(
        prepare(model, data, method, least_val=1, device="cpu", **{"epochs": 0} | options), method, points
    )


def width(model):
    return model[0][0].out_channels


def test_finds_the_smallest_model_within_the_drop():
    choice = search(chain(40), labelled(), L1(), 13.5, evaluate=width)
    assert width(choice.finished.model) == 27
    assert (choice.notes["drop"], choice.notes["drop_error"]) == (13, None)


def test_prunes_nothing_if_every_cut_loses_too_much():
    model = chain(8)
    choice = search(model, labelled(), L1(), 0.5, evaluate=width)
    assert same_weights(choice.finished.model, model)
    assert choice.notes["drop"] == 0


def test_points_are_not_taken_from_a_score_that_is_a_fraction():
    def share(model):
        return width(model) / 50

    with pytest.raises(SecateurError, match=r"gives 0\.8, so max_drop=1 would let it fall to 0"):
        search(chain(40), labelled(), L1(), 1, evaluate=share)
    assert width(search(chain(40), labelled(), L1(), 0.27, evaluate=share).finished.model) == 27


def test_the_drop_holds_with_a_margin_for_luck():
    model, (images, labels) = trained(chain(16)), labelled(60, seed=1)
    notes = (choice := search(model, labelled(), L1(), 40, val=(images, labels))).notes
    before, after = (m(images).argmax(1) == labels for m in (model, choice.finished.model))
    assert notes["drop"] == pytest.approx(100 * int(before.sum() - after.sum()) / 60)
    assert notes["drop"] + 1.6 * notes["drop_error"] < notes["drop_bound"] <= 40
    lucky = [
        x for x in search(model, labelled(), L1(), 5, val=(images, labels)).notes["trials"] if x["drop"] <= 5
    ]
    assert [x["accepted"] for x in lucky] == [x["drop_bound"] <= 5 for x in lucky]


@pytest.mark.parametrize(
    ("val", "method", "message"),
    [
        (labelled(299, seed=1), L1(), "needs 300 .* there are 299"),
        ([labelled(100, seed=1)] * 3, L1(), "needs 300 .* there are 100"),
        (labelled(400, seed=1), Adaptive(), "needs 600 .* there are 400"),
        (tuple(x[:20] for x in labelled()), L1(), "also in `data`"),
    ],
)
def test_validation_data_that_cannot_resolve_the_drop_is_refused(val, method, message):
    with pytest.raises(SecateurError, match=message):
        prune(trained(chain(16)), labelled(), val=val, test=labelled(9, seed=2), method=method, max_drop=1)


@pytest.mark.parametrize(
    ("relabel", "message"),
    [
        (torch.zeros_like, "near chance"),
        (lambda labels: labels[torch.randperm(len(labels))], "near chance"),
        (lambda labels: torch.tensor([0, 2, 1])[labels], "another order"),
    ],
)
def test_labels_that_cannot_show_a_loss_are_refused(relabel, message):
    images, labels = labelled(900, seed=1)
    with pytest.raises(SecateurError, match=message):
        prune(trained(chain(16)), labelled(), val=(images, relabel(labels)), max_drop=1)


def test_one_class_alone_cannot_show_a_loss():
    images, labels = labelled(900, seed=1)
    with pytest.raises(SecateurError, match="near chance for labels in these proportions"):
        prune(trained(chain(16)), labelled(), val=(images[::3], labels[::3]), max_drop=1)


def test_never_trains_on_the_images_that_judge_it():
    images, labels = labelled(40)
    job = prepare(chain(8), (images, labels), L1(), least_val=1)
    images[job.splits.val.indices] += 1e3
    largest = []

    def loss(output, target):
        return torch.nn.functional.cross_entropy(output, target)

    model = chain(8)
    job = prepare(model, (images, labels), L1(), least_val=1, epochs=1, loss=loss)
    job.model.register_forward_pre_hook(lambda m, args: largest.append((m.training, float(args[0].max()))))
    chosen(job, L1(), 100)
    assert {training for training, _ in largest} == {False, True}
    assert {training for training, value in largest if value > 900} == {False}


def test_adaptive_is_judged_on_images_that_did_not_steer_it():
    method = Adaptive(step=0.5, compensation_steps=0)
    options = {"val": labelled(63, seed=1), "epochs": 0, "runtime": Runtime("torch")}
    report = prune(trained(chain(8)), labelled(), method=method, max_drop=100, **options).report
    assert report["budget"]["validation_samples"] == 32
    assert report["method"]["notes"]["caveat"].startswith("31 validation samples")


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
    assert same_weights(resumed.finished.model, whole.finished.model)
    assert resumed.notes == whole.notes


def test_says_that_it_lacks_labels():
    with pytest.raises(SecateurError, match="labelled validation data"):
        search(chain(8), labelled()[0], L1(), 1)
