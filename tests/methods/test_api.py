"""`train`, `sensitivity` and `compare`."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn

import secateur
from methods.nets import block, chain, head, labelled, same_weights
from secateur import Runtime, SecateurError, Training, storage
from secateur.api.training import train
from secateur.data import as_samples
from secateur.data.images import from_arrays
from secateur.methods import L1, Similarity
from secateur.train import fit


def colours(names, count=24):
    labels = np.arange(count) % len(names)
    pixels = np.random.default_rng(0).integers(0, 100, (count, 32, 32, 3), np.uint8)
    pixels[np.arange(count), :, :, labels] += 150
    return pixels, from_arrays(pixels, np.array(names)[labels])


def test_train_measures_the_data_and_sizes_the_output(tmp_path):
    pixels, images = colours(["a", "b", "c"])
    trained = train("cifar:resnet20", images, width=0.25, epochs=2, hold_out=6)
    storage.save(trained.model, tmp_path / "out")
    model = secateur.load(tmp_path / "out")
    origin = storage.lineage_of(model).origin
    assert (model.linear.out_features, origin.class_names) == (3, ["a", "b", "c"])
    assert origin.preprocessing.mean == pytest.approx((pixels / 255).mean((0, 1, 2)))
    assert origin.preprocessing.std == pytest.approx((pixels / 255).std((0, 1, 2)))
    assert (trained.report["images"], trained.report["scores"]["val"]["images"]) == (18, 6)
    assert same_weights(model, train("cifar:resnet20", images, width=0.25, epochs=2, hold_out=6).model)


def test_train_carries_on_from_a_pruned_folder_with_other_classes(tmp_path):
    first = train("cifar:vgg16", colours(["a", "b", "c"])[1], width=0.05, epochs=0).model
    options = {"keep_params": 0.5, "method": "l1", "epochs": 0, "runtime": Runtime("torch")}
    pruned = secateur.prune(first, torch.randn(4, 3, 32, 32), **options).model
    storage.save(pruned, tmp_path / "pruned")
    storage.save(train(tmp_path / "pruned", colours(["x", "y"])[1], epochs=0).model, tmp_path / "again")
    again = secateur.load(tmp_path / "again")
    assert same_weights(again.features, pruned.features)
    before, after = storage.lineage_of(first).origin, storage.lineage_of(again).origin
    assert (again.classifier[-1].out_features, after.class_names) == (2, ["x", "y"])
    assert after.preprocessing == before.preprocessing


def test_train_needs_labels():
    with pytest.raises(SecateurError, match="needs a class label"):
        train("cifar:vgg16", from_arrays(colours(["a"])[0]))


def test_sensitivity_tells_a_vital_layer_from_a_redundant_one():
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 12, 1, bias=False), head(12))
    copies = torch.eye(3).repeat(4, 1)  # each colour four times; the last copies are the strongest
    model[0].weight.data = torch.diag(torch.tensor([1.0, 1.01, 1.02])).view(3, 3, 1, 1)
    model[1].weight.data = (copies * torch.linspace(1, 1.1, 12)[:, None]).view(12, 3, 1, 1)
    model[2][2].weight.data = torch.eye(3, 12)  # yet only the first copies are read
    nn.init.zeros_(model[2][2].bias)
    found = secateur.sensitivity(model, labelled(60), val=labelled(30, seed=1))
    vital, redundant = found["layers"]
    at_75 = found["rates"].index(0.75)
    assert (found["baseline"], len(found["rates"]), found["rates"][-1]) == (100, 20, 0.95)
    assert (vital["widths"][at_75], redundant["widths"][at_75]) == (2, 3)
    assert vital["before"][at_75] < 90
    assert (redundant["before"][at_75], redundant["after"][at_75]) == (pytest.approx(100 / 3), 100)


def test_sensitivity_can_retrain_and_use_your_own_score():
    model = chain(4)
    bias = model[-1][-1].bias.detach()
    found = secateur.sensitivity(
        model,
        labelled(),
        retrain_steps=2,
        loss=torch.nn.functional.cross_entropy,
        evaluate=lambda m: -float(torch.dist(m[-1][-1].bias.detach(), bias)),
    )
    (layer,) = found["layers"]
    assert (found["recovery"], found["metric"]) == ("retraining", "evaluate")
    assert layer["after"][-1] < layer["before"][-1] == 0


def test_compare_scores_once_and_agrees_with_prune():
    model, (images, labels), studies = nn.Sequential(block(3, 16), head(16)), labelled(30, seed=1), []
    fit(model, as_samples(labelled(), model), Training(20, augment=False))

    class Counted(L1):
        name = "l1"

        def score(self, job):
            studies.append(job)
            return super().score(job)

    methods = [Counted(), Similarity(sparse_epochs=1)]
    found = secateur.compare(model, labelled(), methods=methods, budgets=["25%", 0.5], test=(images, labels))
    rows = json.loads(json.dumps(found))["rows"]
    assert len(studies) == 1
    assert [(row["method"], row["budget"], row["widths"], row["search_images"]) for row in rows] == [
        ("l1", 0.5, [8], 0),
        ("l1", 0.25, [4], 0),
        ("similarity", 0.5, [8], 32),
        ("similarity", 0.25, [4], 32),
    ]
    assert (found["baseline"]["macs"], rows[1]["macs"]) == (16 * (27 * 36 + 3), 4 * (27 * 36 + 3))
    alone = secateur.prune(
        model, labelled(), keep_macs=0.25, method="l1", epochs=1, round_to=4, runtime=Runtime("torch")
    )
    assert rows[1]["accuracy"] == pytest.approx(
        100 * float((alone.model(images).argmax(1) == labels).float().mean())
    )


def test_compare_checks_every_method_before_any_work():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), head(8))
    with pytest.raises(SecateurError, match="slimming needs class labels"):
        secateur.compare(model, labelled()[0], methods=["l1", "slimming"], evaluate=pytest.fail)


def test_a_method_may_have_settings_of_any_type(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Named(L1):
        norm: str = "l1"
        layers: tuple[str, ...] = ("a",)
        activation: Any = torch.relu

    options = {"keep_macs": 0.5, "epochs": 0, "runtime": secateur.Runtime("torch"), "checkpoints": tmp_path}
    result = secateur.prune(nn.Sequential(block(3, 16), head(16)), labelled(), method=Named(), **options)
    expected = {"repair": False, "distil": None, "norm": "l1", "layers": ["a"], "activation": "relu"}
    assert result.report["method"]["settings"] == expected
