import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score
from torch import nn
from torch.utils.data import TensorDataset

import secateur
from secateur.data import as_samples
from secateur.tasks import Embedding, Restoration, Segmentation, Task, infer_task
from secateur.tasks.intervals import Jackknifed
from secateur.train.augmentation import Augmentation

pytestmark = pytest.mark.usefixtures("brief_timing")


def dense(outputs):
    return nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, outputs, 3, padding=1)
    ).eval()


def scored(task, model, *tensors):
    samples = as_samples(TensorDataset(*tensors), model)
    task.adapt(model, samples.example())
    return task.evaluate([model], samples)[0].score


@pytest.mark.parametrize(
    ("outputs", "target", "task"),
    [
        (4, torch.randint(4, (2, 8, 8)), Segmentation),
        (1, torch.randint(2, (2, 1, 8, 8)).float(), Segmentation),
        (3, torch.rand(2, 3, 8, 8), Restoration),
        (1, torch.rand(2, 1, 8, 8), Task),  # depth, or a matte
        (3, None, Task),
    ],
)
def test_a_task_is_inferred_only_where_there_is_no_doubt(outputs, target, task):
    example = secateur.data.Batch((torch.rand(2, 3, 8, 8),), {}, target)
    assert type(infer_task(dense(outputs), {"data": example})) is task


def test_miou_is_scikit_learns_on_the_pixels_that_count():
    model, images, masks = dense(4), torch.randn(9, 3, 8, 8), torch.randint(4, (9, 8, 8))
    masks[:, 0] = 255
    expected = jaccard_score(
        masks[:, 1:].flatten(), model(images).argmax(1)[:, 1:].flatten(), average="macro"
    )
    assert scored(Segmentation(), model, images, masks) == pytest.approx(100 * expected)


def test_a_model_may_give_probabilities_for_the_foreground():
    model, images = nn.Sequential(dense(1), nn.Sigmoid()), torch.randn(9, 3, 8, 8)
    assert scored(Segmentation(), model, images, (model(images) > 0.5).float()) == 100


def test_a_mask_with_an_unknown_class_is_refused():
    with pytest.raises(secateur.SecateurError, match="the class 7, but the model has 4"):
        scored(Segmentation(), dense(4), torch.randn(2, 3, 8, 8), torch.full((2, 8, 8), 7))


@pytest.mark.parametrize("white", [1, 255])
def test_psnr_is_relative_to_white(white):
    images = white * torch.rand(5, 3, 8, 8)
    assert scored(Restoration(), nn.Identity(), images, images + white / 100) == pytest.approx(40, abs=0.01)


def test_the_jackknife_of_a_mean_is_its_standard_error():
    values = torch.randn(16).numpy()
    found = Jackknifed(lambda counted: values[counted].mean(), 16)
    assert found.standard_error == pytest.approx(values.std(ddof=1) / 4, rel=1e-4)
    assert found.paired_error(Jackknifed(lambda counted: values[counted].mean() + 1, 16)) < 1e-5


def test_max_drop_is_in_decibels_for_restoration():
    model, images = dense(3), F.interpolate(torch.rand(200, 3, 3, 3), 12, mode="bilinear")
    data = TensorDataset(images, model(images).detach() + 0.01 * torch.randn_like(images))
    result = secateur.prune(model, data, max_drop=0.5, thumbnails=True)
    metric = result.report["quality"]["metric"]
    assert "at most 0.5 dB" in str(result)
    assert metric["before"] == pytest.approx(40, abs=0.2)
    assert 0 < metric["before"] - metric["after"] < 0.7
    assert result.report["pictures"]


def test_a_segmenter_is_scored_with_and_without_labels():
    model, images = dense(4), torch.randn(64, 3, 12, 12)
    data = TensorDataset(images, model(images).argmax(1))
    quality = secateur.prune(model, data, keep_macs=0.7, epochs=1, thumbnails=True).report["quality"]
    assert quality["metric"]["before"] == 100
    assert 30 < quality["metric"]["after"] == pytest.approx(quality["fidelity"]["after"])


def test_an_image_is_never_moved_from_under_its_mask(monkeypatch):
    monkeypatch.setattr("secateur.tasks.base.FEW_SAMPLES", 0)
    samples = as_samples(TensorDataset(torch.randn(4, 3, 8, 8), torch.randint(4, (4, 8, 8))), dense(4))
    options = {"teacher_suffices": True, "uses_targets": True}
    assert Augmentation.choose(samples, secateur.Training(), Segmentation(), **options) == Augmentation()


def test_a_headless_timm_model_gives_embeddings():
    model, images = timm.create_model("test_resnet", num_classes=0).eval(), torch.randn(48, 3, 32, 32)
    result = secateur.prune(model, images[8:], test=images[:8], keep_macs=0.8)
    cosine = F.cosine_similarity(model(images[:8]), result.model(images[:8])).mean()
    assert result.report["quality"]["fidelity"]["name"] == Embedding.metric
    assert result.report["quality"]["fidelity"]["after"] == pytest.approx(100 * cosine.item(), abs=1e-3)


def test_a_head_that_was_added_by_hand_makes_a_classifier():
    model, example = (
        timm.create_model("test_resnet", num_classes=0),
        secateur.data.Batch((torch.rand(2, 3, 32, 32),)),
    )
    model.fc = nn.Linear(model.num_features, 5)
    assert infer_task(model, {"data": example}).name == "classification"


def test_a_bad_mask_among_the_spare_samples_does_not_cost_the_result():
    data = TensorDataset(torch.randn(64, 3, 8, 8), torch.full((64, 8, 8), 7))
    quality = secateur.prune(dense(4), data, keep_macs=0.7).report["quality"]
    assert "the class 7" in quality["label_fault"]
    assert "fidelity" in quality
