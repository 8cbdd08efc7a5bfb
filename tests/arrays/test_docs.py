from fastrl import arrays
from tests.arrays.support import run_page


def test_the_page_runs_and_shows_every_public_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = run_page("kernels.md")
    assert [name for name in arrays.__all__ if name not in code] == ["batching", "shapes"]  # Only mentioned.
