"""No figure comes from samples that the pruning has seen, and both models see the same ones."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import binomtest
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import secateur
from secateur import SecateurError, Training
from secateur.data import Splits, as_samples
from secateur.methods import Rank
from secateur.tasks.classification.chance import label_fault
from secateur.tasks.classification.mistakes import classes_that_lost
from secateur.tasks.classification.predictions import Predictions
from secateur.tasks.intervals import wilson_interval


class Noisy(Dataset):
    """Its noise comes from the global generators, and from one that no seed reaches."""

    def __init__(self, images, labels):
        self.images, self.labels, self.noise = images, labels, np.random.default_rng(0)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        tint = torch.tensor(self.noise.normal(size=(3, 1, 1))).float() + torch.randn(3, 1, 1)
        return self.images[index] + tint * (random.random() + np.random.rand()), self.labels[index]


@pytest.mark.parametrize(
    "options", [{}, {"training": Training(epochs=0, steps=3)}, {"method": Rank(repair=True, samples=8)}]
)
def test_held_out_samples_reach_the_model_only_to_be_scored(prune, net, images, options, monkeypatch):
    scored, unseen = [], Splits.unseen
    monkeypatch.setattr(Splits, "unseen", lambda *x: scored.append(unseen(*x)) or scored[-1])
    quality = prune(net, images, keep_macs=0.5, **options).report["quality"]
    assert (quality["source"], quality["samples"], quality["left_out"]) == ("spare", 12, 0)
    spoilt = images.clone()
    spoilt[scored[0].indices] *= 5
    first, second = (prune(net, x, keep_macs=0.5, **options).model.state_dict() for x in (images, spoilt))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_copies_of_fitted_samples_are_not_scored(prune, net, images):
    fresh = torch.randn(5, 3, 6, 6)
    quality = prune(net, images, test=torch.cat([images[:9], fresh]).double(), keep_macs=0.5).report[
        "quality"
    ]
    assert (quality["source"], quality["samples"], quality["left_out"]) == ("test", 5, 9)
    for result in (
        prune(net, images, test=images.clone(), keep_macs=0.5),
        prune(net, images[:20].repeat(20, 1, 1, 1), keep_macs=0.5),
    ):
        assert result.report["quality"]["source"] is None
        assert "agreement" not in result.report["quality"]
        assert "Not scored" in repr(result)


def test_a_random_transform_does_not_hide_a_shared_sample(net, images, labels):
    dataset = Noisy(images, labels)
    data, test = (as_samples(Subset(dataset, part), net) for part in (range(30), range(20, 48)))
    assert Splits(data, test=test).test.indices.tolist() == list(range(10, 28))


class Pixels(Dataset):
    """Laid out as torchvision's CIFAR10 is."""

    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index]), 0


@pytest.mark.parametrize("kind", ["files", "pixels"])
def test_a_random_transform_does_not_hide_a_copy(net, tmp_path, kind):
    pixels = np.random.default_rng(0).integers(256, size=(30, 6, 6, 3), dtype=np.uint8)

    def samples(name, rows):
        def transform(image):
            return to_tensor(image) + torch.randn(3, 6, 6)

        (tmp_path / name / "class").mkdir(parents=True)
        for number, image in enumerate(pixels[rows]):
            Image.fromarray(image).save(tmp_path / name / "class" / f"{number}.png")
        dataset = (
            ImageFolder(tmp_path / name, transform) if kind == "files" else Pixels(pixels[rows], transform)
        )
        return as_samples(dataset, net)

    val, test = samples("val", [*range(15, 25), 24]), samples("test", [*range(30), 29])
    splits = Splits(samples("data", range(20)), val, test, least_val=1)
    assert (len(splits.val), len(splits.unseen(splits.test))) == (5, 5)


def test_repeats_do_not_narrow_an_interval(prune, net, images, labels):
    data = torch.randn(40, 3, 6, 6)
    quality = prune(net, data, test=images[:8].repeat(50, 1, 1, 1), keep_macs=0.5).report["quality"]
    assert (quality["samples"], quality["left_out"]) == (8, 392)
    drawn = DataLoader(Noisy(images, labels), 8, sampler=[*range(10)] * 40)
    assert len(Splits(as_samples(data, net), as_samples(drawn, net), least_val=300).val) == 10


@pytest.mark.parametrize(("right", "is_luck"), [(6, True), (12, False)])
def test_a_few_labels_must_beat_chance_by_more_than_luck(right, is_luck):
    labels = torch.arange(30) % 10
    guesses = torch.where(torch.arange(30) < right, labels, (labels + 1 + torch.arange(30) // 10) % 10)
    fault = label_fault(Predictions(guesses[:, None], torch.ones(30, 1), labels, 10), decisive=True)
    assert fault == (
        "the unpruned model scores 20.0%, which on 30 samples may be chance (10.0%)" if is_luck else None
    )


def test_samples_that_decided_are_not_scored(prune, net, images, labels):
    data = torch.randn(40, 3, 6, 6)
    quality = prune(net, data, val=(images, labels), test=images, max_drop=30).report["quality"]
    assert (quality["source"], quality["left_out"]) == (None, 48)
    assert prune(net, data, val=(images, labels), max_drop=30).report["quality"]["source"] == "spare"
    assert prune(net, data, val=(images, labels), keep_macs=0.5).report["quality"]["source"] == "val"


def test_both_models_see_the_same_tensors(prune, net, images, labels):
    def generators():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    def noisy_score(model):
        return float(model(images + torch.randn_like(images)).detach().sum())

    loader, data = DataLoader(Noisy(images, labels), 8, shuffle=True), torch.randn(40, 3, 6, 6)
    before = generators()
    report = prune(net, data, test=loader, method="l1", epochs=0, keep_macs=1.0, evaluate=noisy_score).report
    assert generators() == before
    assert report["quality"]["agreement"]["after"] == 100
    assert report["score"]["before"] == report["score"]["after"]
    found = secateur.compare(net, data, test=loader, methods=["l1", "fpgm"], budgets=[1.0], epochs=0)
    assert {row["accuracy"] for row in found["rows"]} == {found["baseline"]["accuracy"]}
    val = Splits(as_samples(data, net), as_samples(loader, net), least_val=1).val
    assert torch.equal(val.fetch(slice(None)).args[0], val.fetch(slice(None)).args[0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:15],
        lambda x: x[:8].repeat(50, 1, 1, 1),
        lambda x: torch.full_like(x, 0.5),
        lambda x: x.mean((2, 3), keepdim=True).expand_as(x),
        lambda x: x[:1] + 1e-5 * x,
    ],
)
def test_scant_or_uniform_data_is_refused_unless_the_method_reads_none(prune, net, images, spoil):
    with pytest.raises(SecateurError, match="at least 16 different samples"):
        prune(net, spoil(images), keep_macs=0.5)
    assert prune(net, spoil(images), keep_macs=0.5, method="l1", epochs=0).model[0].out_channels < 16


def test_labels_near_chance_give_no_accuracy_and_are_not_trained_on(prune, net, images, labels):
    wrong, data = (labels + 1) % 4, torch.randn(40, 3, 6, 6)
    assert (
        prune(net, data, test=(images, labels), keep_macs=0.5).report["quality"]["accuracy"]["before"] == 100
    )
    result = prune(net, data, test=(images, wrong), keep_macs=0.5)
    assert "accuracy" not in result.report["quality"]
    assert "Agreement" in repr(result)
    assert "scores 0.0%, near chance (25.0%)" in repr(result)

    def weights(data, **options):
        return prune(net, data, keep_macs=0.5, method="l1", epochs=2, **options).model[0].weight

    assert torch.equal(weights((images, wrong)), weights(images))
    assert not torch.equal(weights((images, wrong), loss=F.cross_entropy), weights(images))


@pytest.mark.parametrize(("right", "count"), [(0, 8), (8, 8), (3, 8), (9339, 10_000)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(100 * right / count, count) == pytest.approx([100 * x for x in expected], abs=0.01)


def test_a_class_is_listed_only_if_its_loss_is_not_luck():
    labels = torch.arange(5).repeat_interleave(40)
    guesses = labels.clone()
    guesses[:3], guesses[40:52] = 4, 4
    before, after = (Predictions(x[:, None], torch.ones(200, 1), labels, 5) for x in (labels, guesses))
    assert classes_that_lost(before, after, list("abcde")) == [
        {"name": "b", "samples": 40, "before": 100, "after": 70}
    ]
