from fastrl import arrays
from fastrl.envs import wrappers
from tests.arrays.support import run_page


def test_the_page_runs_and_shows_every_public_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = run_page("kernels.md")
    for module in (arrays, arrays.batching, arrays.integers, arrays.shapes, wrappers):
        assert [name for name in module.__all__ if name not in code] == []
