"""`train` on a model whose head is already trained."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import secateur
from secateur import storage
from secateur.api.head import head_for
from secateur.api.training import train
from secateur.data.images import Preprocessing, from_arrays
from secateur.train import Training

NAMES = ["blue", "green", "red", "yellow"]
COLOURS = np.array([(40, 40, 200), (40, 200, 40), (200, 40, 40), (200, 200, 40), *[(200, 40, 200)] * 6])
SMALL = Preprocessing((8, 8))


def images(colours, names=None, count=24):
    """Class `n` has the colour `colours[n]`."""
    labels = np.arange(len(colours)).repeat(count)
    pixels = np.random.default_rng(0).normal(COLOURS[colours][labels, None, None], 20, (len(labels), 8, 8, 3))
    return from_arrays(pixels.clip(0, 255), labels, names)


def names_of(model):
    return storage.lineage_of(model).origin.class_names


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, training = tmp_path_factory.mktemp("head") / "model", Training(epochs=12, batch_size=16)
    data = images([0, 1, 2, 3], NAMES)
    trained = train(
        "cifar:resnet20", data, width=0.25, preprocessing=vars(SMALL), training=training, hold_out=16
    )
    assert trained.report["scores"]["val"]["accuracy"] == 100
    storage.save(trained.model, folder)
    return folder


@pytest.mark.parametrize(
    ("colours", "given", "names", "rows"),
    [
        ([3, 0, 1, 2], ["Yellow", "blue", "green", "red"], NAMES, [0, 1, 2, 3]),
        ([2, 0], ["RED", "blue"], NAMES, [0, 1, 2, 3]),
        ([4, 2, 0], ["pink", "red", "blue"], [*NAMES, "pink"], [0, 1, 2, 3]),
        ([0, 4, 1, 2], ["blue", "pink", "green", "red"], [*NAMES, "pink"], [0, 1, 2, 3]),
        ([1, 3], ["1", "3"], NAMES, [0, 1, 2, 3]),
        ([0, 1, 2, 3, 4], list("01234"), [*NAMES, "4"], [0, 1, 2, 3]),
        ([0, 1, 2], None, NAMES, [0, 1, 2, 3]),
        ([1, 0, 3, 2], None, None, [1, 0, 3, 2]),
        ([0, 1, 2, 3], list("abcd"), list("abcd"), [0, 1, 2, 3]),
        ([3, 0, 2, 1], list("abcd"), list("abcd"), [3, 0, 2, 1]),
        ([2, 4, 4], ["red", "x", "y"], ["red", "x", "y"], [2]),
    ],
)
def test_known_classes_keep_their_rows(saved, tmp_path, colours, given, names, rows):
    storage.save(train(saved, images(colours, given), epochs=0).model, tmp_path / "out")
    before, after = secateur.load(saved), secateur.load(tmp_path / "out")
    assert (names_of(after), after.linear.out_features) == (names, len(names or rows))
    for tensor in ("weight", "bias"):
        assert torch.equal(getattr(after.linear, tensor)[: len(rows)], getattr(before.linear, tensor)[rows])


def test_a_new_class_is_learnt(saved):
    data = images([4, 2, 0], ["pink", "Red", "blue"])
    report = train(saved, data, hold_out=18, training=Training(epochs=20, batch_size=8)).report
    assert (report["classes"], report["scores"]["val"]["accuracy"]) == (5, 100)


def test_a_specs_names_are_not_trusted_for_other_weights(saved, tmp_path):
    """Ten outputs get CIFAR-10's names, in which bird is 2 and cat is 3."""
    state = secateur.load(saved).state_dict()
    state["linear.weight"] = torch.cat([state["linear.weight"], torch.zeros(6, 16)])
    state["linear.bias"] = torch.cat([state["linear.bias"], torch.full((6,), -99)])
    save_file(state, weights := tmp_path / "w.safetensors")
    data = images([0, 1], ["bird", "cat"])
    model = train("cifar:resnet20", data, weights=weights, preprocessing=vars(SMALL), epochs=0).model
    assert names_of(model) == ["bird", "cat"]
    assert torch.equal(model.linear.weight, state["linear.weight"][:2])


@pytest.mark.parametrize(
    ("given", "rows"), [(["n02102040", "n01440764"], [217, 0]), (["daisy", "tulip"], [985, -1])]
)
def test_imagenets_head_is_narrowed_to_the_task(given, rows):
    probe = (np.arange(2), np.array([217, 0]))
    head = head_for(images([0, 1], given), None, 1000, lambda: probe, names_are_sure=True)
    assert (head.rows.tolist(), head.names) == (rows, given)


def test_numbers_of_another_task_lose_the_names():
    labels = np.arange(40) % 4
    head = head_for(images([0, 1, 2, 3]), NAMES, 4, lambda: (labels, 0 * labels), names_are_sure=True)
    assert head.names is None


def test_a_test_set_of_other_classes_is_refused(saved):
    with pytest.raises(secateur.SecateurError, match="none of its classes"):
        train(saved, images([0, 1], NAMES[:2]), test=images([0, 1, 2, 3], list("abcd")), epochs=0)


def test_a_lone_logit_gains_a_class(saved, tmp_path):
    state = secateur.load(saved).state_dict()
    state |= {key: state[key][1:2] - state[key][:1] for key in ("linear.weight", "linear.bias")}
    save_file(state, weights := tmp_path / "w.safetensors")
    model = train(
        "cifar:resnet20", images([0, 1, 2]), weights=weights, preprocessing=vars(SMALL), epochs=0
    ).model
    assert torch.equal(model.linear.weight[:2], torch.cat([torch.zeros(1, 16), state["linear.weight"]]))
