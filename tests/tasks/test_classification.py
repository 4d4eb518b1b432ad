import copy

import pytest
import scipy.stats
import torch
from torch import nn
from train import toy

from secateur.data import as_samples
from secateur.errors import SecateurError
from secateur.tasks.classification.predictions import evaluate, predict


def answering(answers, labels):
    """Samples whose inputs are already the scores."""
    return as_samples((torch.eye(3)[answers], torch.tensor(labels)), nn.Identity())


def test_accuracy_and_its_error_for_any_callable():
    result = evaluate(lambda x: {"logits": x}, answering([0, 1, 2, 2, 1], [0, 1, 2, 0, 1]))
    assert result.classes.tolist() == [0, 1, 2, 2, 1]
    assert result.accuracy == 80
    assert result.standard_error == pytest.approx(100 * (6 / 9 * 3 / 9 / 9) ** 0.5)


def test_paired_error_counts_only_disagreements():
    answers = ([0, 0, 1, 1] * 500, [0, 1, 1, 1] * 500)
    first, second = (evaluate(nn.Identity(), answering(x, [0] * 2000)) for x in answers)
    assert 0 < first.paired_error(first) < 0.1
    assert first.paired_error(second) == pytest.approx(100 * scipy.stats.sem([0, 1, 0, 0] * 500), rel=0.01)


def test_predictions_are_those_of_eval_mode_in_float32_and_modes_are_kept():
    model, images = toy.network(dropout=0.5), toy.tinted()[0]
    expected = copy.deepcopy(model).eval()(images).softmax(1).topk(2)
    with torch.autocast("cpu"):
        result = predict(model, as_samples(images, model), top=2)
    torch.testing.assert_close(result.top_probabilities, expected.values)
    assert torch.equal(result.top_classes, expected.indices)
    assert result.labels is None
    assert model.training


def test_a_lone_logit_is_a_binary_classifier():
    samples = as_samples((torch.tensor([[-1.0], [2.0]]), torch.tensor([0, 1])), nn.Identity())
    assert evaluate(nn.Identity(), samples).accuracy == 100


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (toy.network(), toy.tinted()[0], "class label"),
        (nn.Identity(), toy.tinted(), "not a row of class scores"),
        (toy.network(), (toy.tinted()[0], toy.tinted()[1] - 1), "label -1"),
        (lambda x: x.flatten(1) * torch.nan, toy.tinted(), "NaN"),
    ],
)
def test_mistakes_are_named(model, data, message):
    with pytest.raises(SecateurError, match=message):
        evaluate(model, as_samples(data, nn.Identity()))
