import pytest

from secateur.backends import Latency


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Timing would take most of each test here, and none of them looks at it."""
    level = Latency(1.0, (1.0, 1.0), 1.0, (1.0, 1.0), 1)
    monkeypatch.setattr(
        "secateur.backends.runtime.benchmark", lambda runners, *_, **__: [level] * len(runners)
    )
