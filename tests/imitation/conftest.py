import pytest


@pytest.fixture
def eager(monkeypatch):
    from tests.on_policy.support import run_eagerly

    run_eagerly(monkeypatch)
