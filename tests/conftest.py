import os
import tempfile
from pathlib import Path

import detecting
import pytest
import torch
from hypothesis import HealthCheck, settings

from secateur.backends.timing import benchmark

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Ultralytics would otherwise go online, and write its settings into the user's home.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tempfile.mkdtemp()}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _one_thread():
    yield
    threads = torch.get_num_threads()
    if threads != 1:
        torch.set_num_threads(1)
        pytest.fail(f"it left {threads} threads, which would fight the other workers in every later test")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("secateur.allocate.latency.user_cache_path", lambda _: tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the benchmark data is not at {folder}")
    return folder


@pytest.fixture
def brief_timing(monkeypatch):
    monkeypatch.setattr("secateur.backends.timing._TURN_SECONDS", 0.001)
    monkeypatch.setattr(
        "secateur.backends.runtime.benchmark", lambda runners, *_, **__: benchmark(runners, 0)
    )


@pytest.fixture(scope="session")
def detector():
    return detecting.trained()
