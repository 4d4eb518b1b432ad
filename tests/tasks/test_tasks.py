from dataclasses import dataclass

import pytest
import torch
from torch import nn

import secateur
from secateur.data import Batch
from secateur.tasks import Classification, Task, infer_task

TORCH = secateur.Runtime("torch")


def network():
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 8))


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        ([None], Classification),
        ([torch.tensor([0, 1])], Classification),
        ([torch.rand(2, 8), torch.tensor([0, 1])], Classification),
        ([torch.rand(2, 8)], Task),
        ([None, torch.ones(2, 8, dtype=torch.long)], Task),
    ],
)
def test_a_table_of_outputs_is_scores_only_if_the_targets_agree(targets, task):
    examples = {str(place): Batch((torch.rand(2, 6),), {}, target) for place, target in enumerate(targets)}
    assert type(infer_task(network(), examples)) is task


def test_only_class_scores_may_shift_unnoticed():
    output = torch.randn(4, 8)
    (plain,), (scores,) = (task.distance(output + 1, output) for task in (Task(), Classification()))
    assert scores < 0.02 * plain


def test_a_task_that_is_given_overrides_the_inferred_one(brief_timing):
    qualities = [
        secateur.prune(network(), torch.randn(128, 6), keep_macs=0.5, runtime=TORCH, task=x).report["quality"]
        for x in (None, Task())
    ]
    assert ["agreement" in quality for quality in qualities] == [True, False]
    with pytest.raises(secateur.SecateurError, match="task must be an instance"):
        secateur.prune(network(), torch.randn(128, 6), keep_macs=0.5, task="classification")


@dataclass
class Errors:
    each: torch.Tensor
    score = property(lambda self: -100 * float(self.each.mean()))
    standard_error = property(lambda self: 100 * float(self.each.std()) / len(self) ** 0.5)

    def __len__(self):
        return len(self.each)

    def paired_error(self, other):
        return Errors(self.each - other.each).standard_error


class Regression(Task):
    metric = "Negative error"

    @torch.no_grad()
    def evaluate(self, models, samples):
        batch = samples.fetch(slice(None)).to(next(models[0].parameters()).device)
        return [Errors((batch.run(model) - batch.target).abs().mean(1)) for model in models]


def test_a_new_task_needs_only_its_metric_for_max_drop_and_the_report(brief_timing):
    model = network()
    data, val, test = ((x, model(x).detach()) for x in torch.randn(3, 400, 6))
    result = secateur.prune(model, data, val=val, test=test, max_drop=2, task=Regression(), runtime=TORCH)
    lost = 100 * (result.model(test[0]) - test[1]).abs().mean().item()
    assert result.model[0].out_features < 32
    assert result.report["quality"]["metric"]["after"] == pytest.approx(-lost)
    assert 0 < lost < 2.2
    assert "Negative error" in repr(result)
