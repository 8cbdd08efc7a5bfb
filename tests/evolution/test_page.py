from tests.arrays.support import run_page


def test_the_page_on_evolution_runs():
    assert "score_weights" in run_page("evolution.md")
