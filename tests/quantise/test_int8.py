"""INT8 files: their form, their ranges and their rounding."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from jobs import prepare
from methods.nets import Mixed, block, chain
from onnxruntime import GraphOptimizationLevel
from torch import nn

from secateur import Runtime
from secateur.backends import Executable
from secateur.backends.onnx_runtime import open_session
from secateur.calibration import Calibration, collect_statistics
from secateur.data import as_samples
from secateur.deploy import Builder
from secateur.graph import trace
from secateur.methods import Auto
from secateur.quantise import Quantiser, equalised, uncalibrated
from secateur.quantise.float_graph import FloatGraph
from secateur.quantise.ranges import Histogram
from secateur.quantise.rounding import rounded


class Gated(nn.Module):
    """Swish, hard swish, and squeeze-and-excite."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish()
        )
        self.gate, self.last = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Sigmoid()), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        x = self.body(x)
        return self.last(x * self.gate(x.mean((2, 3), keepdim=True)))


def tokens():
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.Flatten(2), nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 5)
    )


def quantised(model, x, runtime=None):
    """The float32 executable, the INT8 files, and a function from a file to its relative error."""
    job, runtime = prepare(model.eval(), x, Auto()), runtime or Runtime()
    plain = Builder(job, runtime).original
    files = Quantiser(plain, runtime, Calibration(job.model, job.graph, job.splits.train), job.task).files()

    def error(file):
        (got,) = runtime.backend.function(Executable(plain.flat, file), None)(x)
        return ((got - model(x)).norm() / model(x).norm()).item()

    return plain, files, error


def operators(file):
    return Counter(node.op_type for node in onnx.load_model_from_string(file).graph.node)


def kernels(file, folder):
    level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    open_session(file, 1, graph_optimization_level=level, optimized_model_filepath=str(folder / "run.onnx"))
    return operators((folder / "run.onnx").read_bytes())


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("make", [Mixed, Gated, tokens, lambda: chain(8, 8)])
def test_a_file_is_standard_and_close_to_its_model(make, runtime):
    plain, files, error = quantised(make(), torch.randn(32, 3, 16, 16), Runtime(runtime))
    model = onnx.load_model_from_string(file := next(files))
    onnx.checker.check_model(model, full_check=True)
    assert {x.domain for x in (*model.graph.node, *model.opset_import)} == {""}
    assert 0 < error(file) < 0.05
    assert operators(file) == operators(uncalibrated(plain, Runtime(runtime)))


def test_onnx_runtime_runs_it_in_integers(tmp_path):
    _, files, _ = quantised(Gated(), torch.randn(32, 3, 16, 16))
    found = kernels(next(files), tmp_path)
    assert (found["QLinearConv"], found["QLinearGlobalAveragePool"], found["QLinearMul"]) == (4, 1, 3)
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, 1)


@pytest.mark.parametrize(("kernel", "padding"), [(7, 3), (3, 1), (3, 0), (2, 0), (4, 1), ((3, 5), (1, 2))])
def test_packing_an_image_changes_nothing(kernel, padding):
    model = nn.Sequential(nn.Conv2d(3, 8, kernel, 2, padding), nn.Conv2d(8, 4, 1))
    plain, _, error = quantised(model, torch.randn(16, 3, 12, 16))
    graph = FloatGraph(plain.file, {"input": (2, 3, 12, 16)}, packs_images=True)
    file = graph.serialised(graph.nodes, graph.constants)
    assert operators(file)["SpaceToDepth"] == 1
    assert error(file) < 1e-5


def test_the_tensor_that_suffers_is_the_first_to_stay_in_float():
    model = nn.Sequential(
        block(3, 8), block(8, 8), nn.Conv2d(8, 8, 1), nn.Softplus(beta=20), block(8, 8), block(8, 8)
    )
    model[2].weight.data[0] *= 3000
    model[4][0].weight.data[:, 0] /= 3000
    _, files, error = quantised(model, torch.randn(32, 3, 8, 8))
    errors = list(map(error, files))
    assert min(errors[1:3]) < errors[0] / 5


def range_of(values, gradient):
    (histogram := Histogram(values.device)).watch(values)(gradient)
    return histogram.best()[0]


def test_a_range_leaves_out_what_does_not_matter_and_keeps_what_does():
    values = torch.cat([8 * torch.randn(20000), torch.tensor([60.0])]).requires_grad_()
    nn.functional.hardswish(values).sum().backward()
    low, high = range_of(values.detach(), values.grad)
    assert -4 < low < -2.5
    assert high > 50
    assert range_of(values.detach().relu(), torch.ones_like(values))[0] == 0


def test_rounding_with_the_inputs_statistics_beats_the_nearest():
    x = torch.randn(512, 4) @ torch.randn(4, 96) + 0.1 * torch.randn(512, 96) + 1
    model = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 8))
    model[0].weight.data, model[0].bias.data = torch.eye(96), torch.zeros(96)
    job = prepare(model, x, Auto())
    (stats,) = collect_statistics(
        Calibration(job.model, job.graph, job.splits.train), job.splits.train
    ).values()
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())

    def error(stats):
        found = rounded(weight, bias, 0.1, 63, stats)
        assert np.abs(found.values).max() <= 63
        return x.numpy() @ (found.values * found.scales[:, None] - weight).T + found.bias - bias

    assert error(stats).std() < error(None).std() / 2
    assert np.abs(error(stats).mean(0)).max() < 1e-5


def test_an_edge_filter_still_sums_to_nothing():
    weight = torch.randn(64, 1, 3, 3)
    weight -= weight.mean((2, 3), keepdim=True)
    assert np.abs(rounded(weight.numpy(), None, 0.1, 63, None).values.sum((1, 2, 3))).max() <= 1
    assert (63 * weight / weight.abs().amax((2, 3), keepdim=True)).round().sum((1, 2, 3)).abs().max() > 1


def test_equalising_evens_out_the_ranges_and_keeps_the_function():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1, groups=2)
    model, images = nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(8, 4, 1)).eval(), torch.randn(16, 3, 8, 8)
    model[1].weight.data[0] = 36
    samples = as_samples(images, model)
    even = equalised(Calibration(model, trace(model, samples.example()), samples))
    torch.testing.assert_close(even(images), model(images))
    before, after = (x[:4](images).amax((0, 2, 3)) for x in (model, even))
    torch.testing.assert_close(after / after.max(), (before / before.max()).sqrt())
