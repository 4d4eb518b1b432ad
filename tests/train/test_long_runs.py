import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from train import toy

from secateur.errors import SecateurError
from secateur.train import Checkpoints, Training, fit


def assert_same_runs(first, second):
    for (weights, losses), (other_weights, other_losses) in zip(first, second, strict=True):
        assert toy.same_weights(weights, other_weights)
        assert losses == other_losses


def test_a_killed_run_resumes_to_the_same_bits_without_redoing_its_work(tmp_path):
    assert (
        subprocess.run([sys.executable, toy.__file__, "kill", tmp_path, "24"]).returncode == -signal.SIGKILL
    )
    assert (tmp_path / "within/1/state.pt").exists()
    (tmp_path / "within/1/state.partial").write_bytes(b"a write that the kill cut short")
    resumed_reads, unbroken_reads = [], []
    resumed = toy.long_run(Checkpoints(tmp_path), lambda: resumed_reads.append(1))
    assert_same_runs(resumed, toy.long_run(Checkpoints(), lambda: unbroken_reads.append(1)))
    assert len(resumed_reads) < len(unbroken_reads) / 2
    assert [path.name for path in tmp_path.iterdir()] == ["state.pt"]


@pytest.mark.parametrize("reads", [0, 5, 9, 12, 14, 20])
def test_ctrl_c_at_any_step_changes_nothing(tmp_path, reads):
    with pytest.raises(KeyboardInterrupt):
        toy.long_run(Checkpoints(tmp_path, every=0), toy.interrupter(reads, toy.press_ctrl_c))
    assert_same_runs(toy.long_run(Checkpoints(tmp_path)), toy.long_run(Checkpoints()))


def test_a_finished_fit_is_loaded_and_not_repeated(tmp_path):
    first, second = toy.network(), toy.network()
    history = fit(first, toy.samples(), Training(), checkpoints=Checkpoints(tmp_path))
    assert fit(second, toy.samples(), Training(), checkpoints=Checkpoints(tmp_path)) == history
    assert toy.same_weights(first.state_dict(), second.state_dict())
    assert not second.training


def test_a_checkpoint_that_needs_unpickling_is_refused(tmp_path):
    torch.save(Path("an object"), tmp_path / "state.pt")
    with pytest.raises(SecateurError, match="not a readable checkpoint"):
        Checkpoints(tmp_path).load()


def test_a_failed_write_leaves_the_last_state(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save({"round": 1})
    (tmp_path / "state.partial").mkdir()
    with pytest.raises(SecateurError, match="cannot write"):
        checkpoints.save({"round": 2})
    assert checkpoints.load() == {"round": 1}


def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    ranks = [
        subprocess.Popen([sys.executable, toy.__file__, "rank", tmp_path, n], env=environment) for n in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second, alone = torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), toy.shared_work()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for key in alone.keys() - {"normed"}:
        torch.testing.assert_close(first[key], alone[key], rtol=1e-4, atol=1e-5)
    assert_same_runs(first["resumed"], first["unbroken"])
    assert not (tmp_path / "checkpoints-1").exists()
