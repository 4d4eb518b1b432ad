import pytest

from secateur.deploy import Latency
from secateur.goals import stopwatch


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Timing would take most of each test here, and none of them looks at it."""
    level = Latency(1.0, (1.0, 1.0), 1.0, (1.0, 1.0), 1)
    monkeypatch.setattr(stopwatch, "race", lambda runners, *_, **__: [level] * len(runners))
