import copy
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from train import toy

from secateur.data import as_samples
from secateur.errors import SecateurError
from secateur.tasks import Task
from secateur.tasks.classification.predictions import evaluate
from secateur.train import Teacher, Training, fit
from secateur.train.step import Stepper

QUICK = Training(12, batch_size=16, learning_rate=0.05)


def with_loss(loss):
    task = Task()
    task.user_loss = loss
    return task


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_it_learns_and_leaves_an_ordinary_model(norm, device):
    model = toy.network(norm=norm).to(device, memory_format=torch.channels_last)
    history = fit(model, toy.samples(), Training(8, batch_size=16, learning_rate=0.03))
    assert evaluate(model, toy.samples()).accuracy > 95
    assert len(history.losses) == 8
    assert json.loads(json.dumps(history.to_json()))["images"] == 8 * 96
    assert not any(module.training for module in model.modules())
    assert all(p.is_contiguous() and p.grad is None and p.dtype == torch.float32 for p in model.parameters())


@pytest.mark.parametrize(("length", "steps"), [({"epochs": 0.5}, 3), ({"steps": 7}, 7), ({"epochs": 0}, 0)])
def test_run_length(length, steps):
    model = toy.network()
    assert fit(model, toy.samples(), Training(batch_size=16, **length)).steps == steps
    assert model[1].num_batches_tracked == steps


def test_the_seed_alone_decides_and_the_callers_generators_are_untouched():
    def trained(seed, outside):
        model, samples = toy.network(dropout=0.3), toy.samples()
        draws = []
        for train in (False, True):
            torch.manual_seed(outside), random.seed(outside), np.random.seed(outside)
            if train:
                fit(model, samples, QUICK, seed=seed)
            draws.append((torch.rand(1).item(), random.random(), np.random.rand()))
        assert draws[0] == draws[1]
        return model.state_dict()

    assert toy.same_weights(trained(1, outside=1), trained(1, outside=2))
    assert not toy.same_weights(trained(1, outside=1), trained(2, outside=1))


def test_frozen_layers_stay_as_they_were():
    model = toy.network()
    model[:2].requires_grad_(False)
    before = copy.deepcopy(model)
    fit(model, toy.samples(), QUICK)
    assert toy.same_weights(before[:2].state_dict(), model[:2].state_dict())
    assert not torch.equal(before[-1].weight, model[-1].weight)
    assert not model[0].weight.requires_grad


def test_sparsity_pulls_each_scale_towards_zero_by_its_weight():
    model = toy.network()
    model[1].weight.data[::2] = -1
    settings = Training(steps=1, learning_rate=0.1, sparsity=0.5)
    fit(model, toy.samples(), settings, task=with_loss(lambda output, _: 0 * output.sum()))
    nesterov_first_step = 1.9 * 0.1 * 0.5
    torch.testing.assert_close(model[1].weight.data.abs(), torch.full([8], 1 - nesterov_first_step))


def test_convergence_is_told_from_progress():
    assert not fit(toy.network(), toy.samples(), Training(2, batch_size=16, from_scratch=True)).converged
    flat = Training(50, batch_size=16, until_converged=True)
    history = fit(toy.network(), toy.samples(), flat, task=with_loss(lambda output, _: 0 * output.sum() + 1))
    assert (history.converged, history.losses) == (True, [1, 1, 1])


def test_a_converged_run_winds_its_rate_down(monkeypatch):
    rates = []
    monkeypatch.setattr(Stepper, "__call__", lambda _, batch, rate: rates.append(rate) or torch.ones(()))
    fit(toy.network(), toy.samples(), Training(50, batch_size=16, until_converged=True, constant_rate=True))
    assert rates[-7:] == pytest.approx([1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(144, 3)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


def test_channels_last_is_used_unless_the_model_rejects_it():
    for model, expected in [(toy.network(), True), (Viewing(), False)]:
        seen = []
        next(model.children()).register_forward_hook(lambda _, __, y, seen=seen: seen.append(y))
        fit(model, toy.samples(), QUICK)
        assert seen[-1].is_contiguous(memory_format=torch.channels_last) == expected
        assert evaluate(model, toy.samples()).accuracy > 70
        assert seen[-1].is_contiguous(memory_format=torch.channels_last) == expected


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = toy.network(), toy.network(4)

    def forward(self, x):
        return (self.main(x), self.auxiliary(x)) if self.training else self.main(x)


def test_an_auxiliary_head_learns_too():
    model = WithAuxiliaryHead()
    fit(model, toy.samples(), QUICK)
    assert evaluate(model.auxiliary, toy.samples()).accuracy > 90


@dataclass
class Outputs:
    mask: torch.Tensor
    extras: dict


class Dense(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, width, 1), nn.Conv2d(width, 2, 1)

    def forward(self, x):
        features = self.body(x)
        mask = self.head(features)
        return Outputs(mask, {"features": features, "classes": mask.argmax(1)})


def test_a_users_loss_sees_spatial_targets_in_register():
    images, _ = toy.tinted()
    model, masks = Dense(4), images[:, :2]
    settings = Training(20, batch_size=16, learning_rate=0.03)
    history = fit(
        model,
        as_samples((images, masks), model),
        settings,
        task=with_loss(lambda y, t: F.mse_loss(y.mask, t)),
    )
    assert history.losses[-1] < 0.01


def test_distillation_needs_no_labels_and_leaves_the_teacher_alone():
    teacher, student = toy.network(12), toy.network(5)
    fit(teacher, toy.samples(), QUICK)
    before = copy.deepcopy(teacher.train().state_dict())
    fit(student, as_samples(toy.tinted()[0], student), QUICK, teacher=Teacher(teacher))
    assert evaluate(student, toy.samples()).accuracy > 95
    assert teacher.training
    assert toy.same_weights(before, teacher.state_dict())
    assert not any(module._forward_hooks for module in student.modules())


@pytest.mark.parametrize(("keep", "updates"), [(None, 0), (False, 2)])
def test_distilling_from_few_images_keeps_the_running_statistics(keep, updates):
    student = toy.network()
    fit(student, toy.samples(), Training(steps=2, keep_statistics=keep), teacher=Teacher(toy.network(12)))
    assert student[1].num_batches_tracked == updates


def test_distillation_of_structured_outputs():
    teacher, student, images = Dense(8), Dense(3), toy.tinted()[0]
    fit(
        student,
        as_samples(images, student),
        Training(20, batch_size=16, learning_rate=0.03),
        teacher=Teacher(teacher),
    )
    assert F.mse_loss(student(images).mask, teacher(images).mask) < 0.01 * teacher(images).mask.var()


class NeedsTargets(Viewing):
    def forward(self, x, targets=None):
        assert not self.training, "targets should not be none"
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "data", "changes", "loss", "message"),
    [
        (toy.network(), toy.tinted()[0], {}, None, "its targets, a `loss`, or a teacher"),
        (toy.network(), (toy.tinted()[0], toy.tinted()[1] + 1), {}, None, "label 3, but the model has 3"),
        (toy.network().requires_grad_(False), toy.tinted(), {}, None, "nothing to train"),
        (Viewing(), toy.tinted(), {"sparsity": 1e-4}, None, "needs batch-norm scales"),
        (NeedsTargets(), toy.tinted(), {}, None, "fails in train mode.*targets should not be none"),
        (toy.network(), toy.tinted(), {}, lambda output, _: output, "single number"),
        (toy.network(), toy.tinted(), {"learning_rate": 1e30, "epochs": 4}, None, "diverged"),
        (toy.network(), toy.tinted(), {"epochs": float("nan")}, None, "epochs must be"),
        (toy.network(), toy.tinted(), {"batch_size": 0}, None, "batch_size must be"),
    ],
)
def test_mistakes_are_named(model, data, changes, loss, message):
    with pytest.raises(SecateurError, match=message):
        fit(model, as_samples(data, model), Training(**changes), task=loss and with_loss(loss))
