import numpy as np
import pytest
import torch
import torchvision
from detecting import decode, squares
from torch import nn

import secateur
from secateur.calibration.patches import Patches
from secateur.data import Batch, as_samples
from secateur.graph import copy_of
from secateur.tasks import Detection
from secateur.tasks.detection.boxes import Boxes, detections, mismatch
from secateur.tasks.detection.precision import AveragePrecision
from secateur.transforms import Resize

pytestmark = pytest.mark.usefixtures("brief_timing")
QUICK = secateur.methods.Auto(config=secateur.calibration.EngineConfig(detector_samples=200))


def boxes(*rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return Boxes(table[:, :4], table[:, 4], table[:, 5].long())


def adapted(model):
    task = Detection(decode)
    task.adapt(model, Batch((torch.rand(2, 3, 32, 32),)))
    return task


def test_average_precision_counts_each_overlap_that_a_box_reaches():
    truth = boxes([0, 0, 100, 100, 1, 0])
    figure = AveragePrecision([(boxes([0, 0, 100, 72, 0.9, 0]), truth), (boxes(), truth)])
    assert figure(np.array([True, False])) == pytest.approx(50)  # 0.5 to 0.7, of ten
    assert figure(np.array([False, True])) == 0


def test_a_detection_in_a_crowd_is_no_mistake():
    truth = boxes([0, 0, 10, 10, 1, 0], [50, 50, 90, 90, 0, 0])
    found = boxes([60, 60, 70, 70, 0.9, 0], [0, 0, 10, 10, 0.5, 0])
    assert AveragePrecision([(found, truth)])(np.array([True])) == pytest.approx(100)


def test_suppression_is_within_a_class():
    corners = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 11]])
    found = detections(corners, torch.tensor([[0.9, 0], [0.8, 0], [0, 0.7]]), suppress=True)
    assert (found.scores.tolist(), found.labels.tolist()) == (pytest.approx([0.9, 0.7]), [0, 1])


def test_a_lost_box_costs_its_score_and_order_costs_nothing():
    both = boxes([0, 0, 10, 10, 0.8, 0], [20, 20, 30, 30, 0.6, 1])
    assert mismatch(both.among([1, 0]), both) == 0
    assert mismatch(both.among([0]), both) == pytest.approx(0.6 / 2)


def test_background_coordinates_do_not_count(detector):
    task, wanted = adapted(detector), torch.tensor([[[0, 0, 16, 16, 0.9, 0], [0, 0, 16, 16, 1e-5, 0]]])
    harms = []
    for row in range(2):
        (moved := wanted.clone())[0, row, :4] += 2
        harms.append(task.distance(moved, wanted)[0])
    assert harms[0] > 1000 * harms[1] > 0


def test_the_probes_measure_the_distance(detector):
    task, noise = adapted(detector), torch.Generator().manual_seed(0)
    with torch.no_grad():
        wanted = detector(torch.stack([image for image, _ in squares(4)]))
    change = 1e-3 * wanted * torch.randn_like(wanted)

    def projected():
        outputs, directions = zip(*task.probes(given := wanted.clone().requires_grad_(), noise), strict=True)
        return (torch.autograd.grad(outputs, given, directions)[0] * change).sum((1, 2)).square().mean()

    estimate = torch.stack([projected() for _ in range(300)]).mean()
    assert estimate == pytest.approx(float(sum(task.distance(wanted + change, wanted))), rel=0.2)


def test_boxes_found_in_a_smaller_input_are_scored_in_the_labels_pixels(detector):
    Resize((32, 32)).install(shrinking := copy_of(detector))
    task, samples = adapted(detector), as_samples(squares(32, 1), detector)
    own, doubled = (
        task.evaluate([detector], samples),
        task.evaluate([shrinking], samples.mapped(Resize((64, 64)))),
    )
    assert own[0].score > 50
    assert doubled[0].score == pytest.approx(own[0].score, abs=8)


def test_the_report_gives_map_and_draws_boxes(detector):
    options = {"task": Detection(decode), "test": squares(64, 1), "thumbnails": True, "method": QUICK}
    result = secateur.prune(detector, squares(96), keep_macs=0.6, allow=["factors"], **options)
    metric = result.report["quality"]["metric"]
    assert metric["name"] in str(result)
    assert metric["before"] > 50
    assert metric["after"] > metric["before"] - 5
    assert len(result.report["pictures"]) == 4
    assert "output_error" not in result.report["quality"]


def test_max_drop_needs_no_labels(detector):
    images = torch.stack([image for image, _ in squares(200)])
    report = secateur.prune(detector, images, max_drop=15, task=Detection(decode), method=QUICK).report
    assert report["budget"]["baseline"] == pytest.approx(100)
    assert 0 < report["budget"]["drop"] <= report["budget"]["drop_bound"] <= 15
    assert report["macs"]["after"] < report["macs"]["before"]
    assert "metric" not in report["quality"]
    assert report["quality"]["fidelity"]["after"] > 70


@pytest.mark.parametrize(("rate", "is_kept"), [(None, True), (3.0, False)])
def test_distillation_is_kept_only_if_it_helps(detector, rate, is_kept):
    options = {
        "task": Detection(decode),
        "method": QUICK,
        "training": secateur.Training(8, learning_rate=rate),
    }
    report = secateur.prune(detector, squares(160), keep_macs=0.1, test=squares(8, 1), **options).report
    assert report["method"]["notes"]["training_kept"] is is_kept


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Detection(), "give `Detection.decode.`"),
        (Detection(lambda x: (x[..., :3], x[..., 4:])), r"not \(2, 16, 3\)"),
        (Detection(lambda x: (x[..., :4], x[..., 4:].logit())), "from 0 to 1"),
        (Detection(lambda x: x["boxes"]), "decode fails"),
    ],
)
def test_a_wrong_decode_is_refused_at_once(detector, task, message):
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.prune(detector, squares(16), keep_macs=0.5, task=task)


def test_an_unknown_task_claims_no_quality(detector):
    result = secateur.prune(detector, squares(32), keep_macs=0.8)
    assert "no measure of quality" in str(result)
    assert list(result.report["quality"]["output_error"]["outputs"]) == ["output"]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_detector_that_takes_targets_trains(labelled, monkeypatch):
    monkeypatch.setattr(Detection, "useless", -1)  # its weights are random
    detection = torchvision.models.detection
    body = nn.Sequential(nn.Conv2d(3, 16, 3, 4, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU())
    body.out_channels = 16
    anchors = detection.anchor_utils.AnchorGenerator(((12,),), ((1.0,),))
    model = detection.RetinaNet(body, 2, 32, 32, anchor_generator=anchors, score_thresh=0.001)
    given, own = [], model.head.compute_loss.__func__
    monkeypatch.setattr(type(model.head), "compute_loss", lambda *x: given.append(x[1]) or own(*x))
    data = [sample if labelled else sample[0] for sample in squares(24)]
    report = secateur.prune(model, data, keep_macs=0.8, epochs=1).report
    assert report["method"]["notes"]["training"]["steps"] > 0
    assert {len(target["boxes"]) for targets in given for target in targets} == {int(labelled)}


def test_rows_are_drawn_by_their_odds():
    drawn = Patches({}, torch.zeros(4, 3), (), 1, torch.tensor([0, 3.0, 0, 1])).positions
    assert drawn.tolist() == [1, 1, 1, 3]
