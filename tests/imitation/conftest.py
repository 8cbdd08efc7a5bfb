import pytest

from tests.cli.support import cli  # noqa: F401


@pytest.fixture
def eager(monkeypatch):
    from tests.on_policy.support import run_eagerly

    run_eagerly(monkeypatch)
