import copy

import pytest
import torch
from torch import nn
from train import toy

from secateur.data import as_samples
from secateur.graph import trace
from secateur.tasks import Classification
from secateur.train import Teacher, Training, fit
from secateur.train.distillation import distance
from secateur.train.muon import Muon, orthogonalised
from secateur.transforms import RemoveBlocks


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(8, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 8, 3, padding=1))

    def forward(self, x):
        return x + super().forward(x)


def network(blocks=2):
    torch.manual_seed(0)
    body = (Block() for _ in range(blocks))
    return nn.Sequential(nn.Conv2d(3, 8, 1), *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def cut_stream(model, kept):
    """The cut model, its teacher and some samples."""
    samples = as_samples(toy.tinted()[0], model)
    graph = trace(model, samples.example())
    plan = {graph.groups[0]: kept}
    return graph.sliced(model, plan), Teacher.of(model, graph, plan), samples


def first_loss(student, teacher, samples):
    return fit(student, samples, Training(steps=1, mixed_precision=False), teacher=teacher).losses[0]


def test_streams_are_matched_and_hidden_maps_are_left_free():
    assert sorted(cut_stream(network(), [0, 1])[1].maps) == ["0", "1", "2"]
    deep = cut_stream(network(20), [0, 1])[1].maps
    assert len(deep) == 8
    assert "20" in deep


def test_each_kept_channel_is_held_to_its_own_original():
    model = network()
    for consumer in model[1][0], model[2][0], model[-1]:
        consumer.weight.data[:, [0, 2, 3, 6]] = 0
    student, teacher, samples = cut_stream(model, [1, 4, 5, 7])
    assert first_loss(copy.deepcopy(student), teacher, samples) < 1e-6
    student[2].register_forward_hook(lambda _, __, y: y.flip(3))  # pooling hides this from the output
    assert first_loss(student, teacher, samples) > 1


@pytest.mark.parametrize("removed", [[], ["1"]])
def test_few_images_mend_the_body_and_leave_the_head(removed):
    student, teacher, samples = cut_stream(network(), [1, 2, 4, 5, 7])
    student = RemoveBlocks(removed).apply(student)
    head = copy.deepcopy(student[-1].state_dict())
    losses = fit(student, samples, Training(20), teacher=teacher).losses
    assert losses[-1] < 0.9 * losses[0]
    assert toy.same_weights(head, student[-1].state_dict())


@pytest.mark.parametrize(
    "model",
    [
        network()[:3].append(nn.Conv2d(8, 2, 1)),
        network().extend([nn.Tanh(), nn.Linear(3, 3)]),
        network()[:3].requires_grad_(False).extend(network()[3:]),
    ],
    ids=["dense", "deep head", "frozen body"],
)
def test_where_maps_are_not_enough_the_last_layer_learns_from_the_outputs(model):
    student, teacher, samples = cut_stream(model, [1, 2, 4, 5, 7])
    before, head = (
        distance(Classification(), student, model, samples),
        copy.deepcopy(student[-1].state_dict()),
    )
    fit(student, samples, Training(40), teacher=teacher)
    assert distance(Classification(), student, model, samples) < 0.9 * before
    assert not toy.same_weights(head, student[-1].state_dict())


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_orthogonalising_evens_out_the_singular_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalised(left * torch.tensor([0.9, 0.3, 0.05, 0.01]) @ right) @ right.T
    assert torch.allclose(evened, torch.eye(4), atol=0.35)


@pytest.mark.parametrize("size", [0.1, 100])
@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (16, 1, 3, 3), (1, 4, 16)])
def test_a_muon_step_is_a_share_of_the_weights(shape, size):
    weights = nn.Parameter(size * torch.randn(shape))
    before, weights.grad = weights.detach().clone(), 1e-5 * torch.randn(shape)
    Muon([weights], 0.01, torch.float32).step()
    assert ((before - weights).norm() / before.norm()).item() == pytest.approx(0.01, rel=0.3)
    assert ((before - weights) * weights.grad).sum() > 0
