"""Awkward weights, data and precision settings."""

from functools import partial

import pytest
import torch
from torch import nn

import secateur
from secateur import SecateurError, Training
from secateur.methods import Auto


@torch.no_grad()
def error(pruned, original, images):
    """The change in the outputs, as a share of how much they vary between images."""
    wanted = original(images)
    return float((pruned(images) - wanted).norm() / (wanted - wanted.mean(0)).norm())


@pytest.mark.parametrize("level", [-1, 0, 3], ids=["dead", "zero", "constant"])
@torch.no_grad()
def test_channels_that_never_vary_go_for_free(prune, net, images, level):
    net[3].padding = 0, 0  # beside zero padding, a constant channel marks the border
    for norm in (net[1], net[4]):
        norm.weight[::2], norm.bias[::2] = 0, level
    assert error(prune(net, images, keep_channels=0.5).model, net, images.flip(2)) < 0.02


@torch.no_grad()
def test_a_wholly_dead_layer_keeps_the_output(prune, net, images):
    net[1].weight.zero_()
    torch.testing.assert_close(
        prune(net, images, keep_macs=0.5).model(images), net(images), atol=1e-3, rtol=0
    )


@torch.no_grad()
def test_fewer_rows_than_unknowns_give_a_sound_model(prune, net, images):
    """An image gives 36 rows, and a filter of the second layer has 144 weights."""
    result = prune(net, images[2:], keep_channels=0.8, method=Auto(samples=2)).model
    assert error(result, net, images[:8]) < 1
    for name in ("0.weight", "3.weight", "8.weight"):
        assert result.get_parameter(name).abs().max() < 3 * net.get_parameter(name).abs().max()


def test_a_one_shot_iterator_prunes_as_a_list_does(prune, net, images):
    listed, once = (prune(net, form(images.split(8)), keep_macs=0.5, epochs=2) for form in (list, iter))
    torch.testing.assert_close(once.model.state_dict(), listed.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_data_that_is_not_finite_is_refused(prune, net, images, value):
    images[17, 1, 2, 3] = value
    with pytest.raises(SecateurError, match="data holds NaN or infinity"):
        prune(net, images, keep_macs=0.5)


@pytest.mark.parametrize("name", ["3.weight", "1.running_var"])
def test_nan_in_the_model_is_named(prune, net, images, name):
    net.state_dict()[name].view(-1)[5] = torch.nan
    with pytest.raises(SecateurError, match=f"{name} holds NaN"):
        prune(net, images, keep_macs=0.5)


def test_autocast_and_reduced_precision_change_nothing(prune, net, images, request):
    plain = prune(net, images, keep_macs=0.5)
    for kernel in (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv):
        request.addfinalizer(partial(setattr, kernel, "fp32_precision", kernel.fp32_precision))
        kernel.fp32_precision = "bf16"
    with torch.autocast("cpu"):
        reduced = prune(net, images, keep_macs=0.5)
        assert torch.is_autocast_enabled("cpu")
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    torch.testing.assert_close(reduced.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert reduced.report["quality"] == plain.report["quality"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_result_has_the_models_own_precision(prune, net, images, dtype):
    assert prune(net.to(dtype), images, keep_macs=0.5).model(images.to(dtype)).dtype == dtype


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_changes_nothing(prune, net, images, mode):
    plain = prune(net, images, keep_macs=0.5, epochs=1)
    with mode():
        other = prune(net, images, keep_macs=0.5, epochs=1)
    torch.testing.assert_close(other.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    other.model.train()(images).sum().backward()


def test_mixed_precision_training_sees_its_own_updates(prune, net, images):
    def losses(mixed):
        training = Training(epochs=6, learning_rate=0.05, mixed_precision=mixed, keep_statistics=True)
        data, loss = (images, images.mean((2, 3)).argmax(1)), torch.nn.functional.cross_entropy
        report = prune(net, data, keep_macs=0.9, method="l1", training=training, loss=loss).report
        return report["method"]["notes"]["training"]["losses"]

    assert losses(True) == pytest.approx(losses(False), rel=0.02)


@pytest.mark.parametrize("positions", [1, 150])
def test_a_wide_layer_of_low_rank_is_cut_exactly_in_single_precision(positions, brief_timing):
    """Its channels are as correlated as can be. With 150 positions, the rows leave the least damping."""
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 3))
    data, fresh = torch.randn(2, 512, positions, 4)
    options = {"runtime": secateur.Runtime("torch"), "test": fresh[:2], "task": secateur.tasks.Task()}
    result = secateur.prune(model, data, keep_macs=0.1, **options)
    torch.testing.assert_close(result.model(fresh), model(fresh), atol=0.01, rtol=0)
