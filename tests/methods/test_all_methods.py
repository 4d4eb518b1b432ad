"""What every method owes, whatever it selects."""

import copy
import json
import sys
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from jobs import pruned_by
from torch import nn

import secateur
from methods.nets import (
    Mixed,
    chain,
    job_and_target,
    labelled,
    pruned_to,
    quick_methods,
    same_weights,
    trained,
)
from secateur import Runtime, SecateurError, Training
from secateur.distributed import leave
from secateur.methods import L1, Adaptive, Cluster, Rank, Similarity, Slimming
from secateur.train import Checkpoints

every_method = pytest.mark.parametrize("method", quick_methods(), ids=lambda method: method.name)


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@every_method
@pytest.mark.parametrize("repair", [False, True])
def test_meets_the_budget_on_a_tangled_network(method, repair):
    model, (images, labels) = Mixed().eval(), labelled()
    before, method = copy.deepcopy(model), replace(method, repair=repair)
    job, target = job_and_target(model, (images, labels), method, 42, epochs=1)
    pruned = pruned_by(method, job, target)
    assert 41 <= sum(map(len, pruned.selection.values())) <= 42
    assert parameters(pruned.model) < parameters(model)
    assert pruned.model(images).isfinite().all()
    assert pruned.notes["training"]["steps"] == 1
    assert json.loads(json.dumps(pruned.notes, allow_nan=False)) == pruned.notes
    assert same_weights(job.model, before)


@every_method
def test_is_reached_through_prune(method):
    model = trained(chain(8, 8))
    result = secateur.prune(
        model, labelled(), keep_params=0.6, method=method, epochs=0, runtime=Runtime("torch")
    )
    assert 0.4 <= parameters(result.model) / parameters(model) <= 0.6


@every_method
def test_a_budget_that_is_already_met_removes_nothing(method):
    _, kept = pruned_to(chain(6, 6), labelled(), method, 12)
    assert kept == [list(range(6))] * 2


@every_method
def test_reaches_the_smallest_model(method):
    _, kept = pruned_to(chain(6, 6), labelled(), method, 4)
    assert list(map(len, kept)) == [2, 2]


def test_repair_brings_the_output_nearer():
    model, (images, _) = chain(16, 16), labelled(64)
    plain, repaired = (pruned_to(model, images, L1(repair=flag), 20)[0].model for flag in (False, True))
    assert torch.dist(repaired(images), model(images)) < 0.5 * torch.dist(plain(images), model(images))


@every_method
def test_training_on_few_labelled_samples_never_spoils_a_repair(method):
    model, method, data = chain(8, 8), replace(method, repair=True), labelled()
    harsh = Training(2, learning_rate=300, tolerance=1e9)
    pruned, _ = pruned_to(model, data, method, 12, epochs=None, training=harsh)
    assert pruned.notes["training_kept"] is False


def test_only_the_baselines_leave_the_repair_out():
    assert {method.name for method in quick_methods() if not method.repair} == {"l1", "fpgm"}


class Killed(Exception):
    pass


@every_method
def test_resumes_bit_for_bit(method, tmp_path):
    model = chain(8, 8)

    def run(folder, fatal=None):
        calls = count()

        def loss(output, target):
            if next(calls) == fatal:
                raise Killed
            return nn.functional.cross_entropy(output, target)

        job, target = job_and_target(model, labelled(), method, 9, epochs=4, loss=loss)
        job = replace(job, checkpoints=Checkpoints(folder, every=0))
        return pruned_by(method, job, target), next(calls)

    whole, needed = run(None)
    for fatal in (needed // 2 + 1, needed - 1):
        with pytest.raises(Killed):
            run(tmp_path / str(fatal), fatal)
        resumed, calls = run(tmp_path / str(fatal))
        assert same_weights(resumed.model, whole.model)
        assert resumed.notes.get("steps") == whole.notes.get("steps")
        assert resumed.notes.get("search_images") == whole.notes.get("search_images")
        assert calls < needed


def _as_one_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = chain(8, 8)
    results = {repr(m): pruned_to(model, labelled(), m, 10, epochs=1) for m in quick_methods()}
    torch.save(
        {name: (x.model.state_dict(), kept) for name, (x, kept) in results.items()}, folder / f"{rank}.pt"
    )
    leave()


def test_two_processes_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    mp.spawn(_as_one_rank, (tmp_path,), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert len(first) == 8
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("method", [Slimming(), Similarity()], ids=lambda method: method.name)
def test_sparse_methods_say_what_they_lack(method):
    with pytest.raises(SecateurError, match="needs class labels"):
        job_and_target(chain(8), labelled()[0], method, 4)


def test_adaptive_says_that_it_lacks_validation_data():
    with pytest.raises(SecateurError, match="labelled validation data"):
        job_and_target(chain(8), labelled()[0], Adaptive(), 4)


def test_training_distils_where_there_are_no_labels():
    pruned, _ = pruned_to(
        chain(8), labelled()[0], Cluster(layer_steps=2), 4, epochs=None, training=Training(2)
    )
    assert (pruned.notes["search_images"], pruned.notes["training"]["steps"]) == (56, 2)


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (Adaptive, "step", 0),
        (Adaptive, "tolerance", float("nan")),
        (Adaptive, "compensation_steps", 1.5),
        (Adaptive, "rates", {"0.0": 1}),
        (Rank, "samples", 0),
        (Cluster, "learning_rate", 0),
        (Slimming, "rounds", 0),
        (Slimming, "sparsity", -1),
        (Similarity, "order_weight", 2),
        (L1, "repair", "yes"),
    ],
)
def test_bad_settings_are_named(kind, setting, value):
    with pytest.raises(SecateurError, match=f"{kind.name}: {setting} must be"):
        kind(**{setting: value})
