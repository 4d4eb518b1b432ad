"""What a caller of the library sees."""

import copy
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F

import secateur
from secateur import SecateurError
from secateur.train import Checkpoints


def test_it_is_silent_and_leaves_the_model_and_the_generator_alone(net, images, capfd, recwarn, brief_timing):
    weights, generator = copy.deepcopy(net.train().state_dict()), torch.get_rng_state()
    secateur.prune(net, images, keep_macs=0.5, epochs=1)
    assert capfd.readouterr() == ("", "")
    assert [str(warning.message) for warning in recwarn] == []
    assert net.training
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(net.state_dict(), weights, atol=0, rtol=0)


def test_a_result_prints_as_a_table_in_a_notebook_too(prune, net, images):
    result = prune(net, images, keep_macs=0.5)
    lines = repr(result).splitlines()
    assert lines[0] == "Sequential, pruned by auto to 50% of its MACs"
    assert next(line for line in lines if line.startswith("MACs")).split()[1] == "98.6K"
    assert '<td class="number">98.6K</td>' in result._repr_html_()


def test_the_same_call_resumes_and_another_is_refused(prune, net, images, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoints, "due", True)
    labels, steps = torch.arange(len(images)) % 4, []

    def call(model=net, data=images, stop_at=None, **changes):
        def loss(output, target):
            steps.append(None)
            if len(steps) == stop_at:
                raise KeyboardInterrupt
            return F.cross_entropy(output, target)

        steps.clear()
        options = {"keep_macs": 0.5, "epochs": 12, "loss": loss, "checkpoints": tmp_path}
        return prune(model, (data, labels), **options | changes).model.state_dict()

    whole, all_steps = call(checkpoints=None), len(steps)
    with pytest.raises(KeyboardInterrupt):
        call(stop_at=all_steps - 3)
    other = copy.deepcopy(net)
    other[0].bias.data += 1
    changes = {"epochs": {"epochs": 13}, "budget": {"keep_macs": 0.6}, "weights": {"model": other}}
    for cause, change in (changes | {"data": {"data": images + 1}}).items():
        with pytest.raises(SecateurError, match=f"{cause} was"):
            call(**change)
    torch.testing.assert_close(call(), whole, atol=0, rtol=0)
    assert len(steps) < all_steps / 2


def test_compare_refuses_the_checkpoints_of_another_call(net, images, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoints, "due", True)
    data = (images, labels)
    secateur.compare(net, data, methods=["l1"], budgets=[0.5], checkpoints=tmp_path)
    with pytest.raises(SecateurError, match="budgets was"):
        secateur.compare(net, data, methods=["l1"], budgets=[0.7], checkpoints=tmp_path)


def test_the_package_is_marked_as_typed():
    assert files("secateur").joinpath("py.typed").is_file()
