import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fastrl
from fastrl.runs.curves import Series, curve_of, find_groups, series_of
from fastrl.runs.metrics_file import MAX_METRICS_BYTES, read_metrics
from tests.cli.support import refusal
from tests.toy_envs import Counter
from tests.training.support import iterate, small_es

CSV = "iteration,steps,episode_return,eval_return\n1,100,1.5,\n2,200,2.5,7\n"


def write_run(folder, text=CSV):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.csv").write_text(text)


def test_a_band_spans_the_steps_that_all_seeds_reached():
    seeds = [Series([0, 10, 20], [90, 91, 92], [0, 10, 20]), Series([5, 15, 40], [0.5, 1.5, 4], [9, 11, 0])]
    with pytest.warns(UserWarning, match="up to step 20 of 40"):
        curve, spanned = curve_of("a", seeds, "std"), curve_of("a", seeds, "range")
    np.testing.assert_allclose([curve.x, curve.mean], [[45.5, 46, 46.5, 47], [7, 10, 13, 14.4]])
    np.testing.assert_allclose([spanned.low, spanned.high], [[5, 10, 11, 8.8], [9, 10, 15, 20]])
    np.testing.assert_allclose([curve.low[0], curve.high[0]], [7 - 8**0.5, 7 + 8**0.5])


def test_smoothing_looks_only_backwards_and_skips_gaps():
    _, x, y = series_of(np.arange(5.0), np.arange(5.0), np.array([np.nan, 2, 4, np.inf, 12]), 2)
    assert (x.tolist(), y.tolist()) == ([1, 2, 4], [2, 3, 8])


def test_only_runs_that_differ_in_the_seed_alone_share_a_band(tmp_path):
    runs = {"a": {}, "b": {"seed": 1}, "wider": {"seed": 2, "sigma": 0.5}, "again/x": {}, "again/y": {}}
    runs |= {f"own/{seed}": {"env": Counter, "seed": seed} for seed in (0, 1)}
    runs |= {f"named/seed-{seed}": {"env": Counter, "seed": seed} for seed in (0, 1)}
    for name, settings in runs.items():
        small_es(**settings).learn(0, out=tmp_path / name)
    sizes = {group.name: len(group.files) for group in find_groups([tmp_path, tmp_path / "a"])}
    assert sizes == {"a, b": 2, "named": 2, "wider": 1, "again/x": 1, "again/y": 1, "own/0": 1, "own/1": 1}
    assert [group.name for group in find_groups([tmp_path / "named"], separate=True)] == ["seed-0", "seed-1"]


def test_the_reader_gives_back_the_history(tmp_path):
    history = iterate(small_es(eval_every=300), 4, out=tmp_path).history
    columns, names = read_metrics(tmp_path / "metrics.csv", list(history[0]))
    np.testing.assert_equal(columns, {name: [row[name] for row in history] for name in names})


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").encode(),
        f"My run\n\n{CSV},,,\n".encode(),
        f"{CSV}3,30".encode(),
    ],
    ids=["windows", "unicode text", "decimal commas", "title and empty rows", "still being written"],
)
def test_a_log_from_a_spreadsheet_reads_the_same(tmp_path, content):
    (tmp_path / "m.csv").write_bytes(content)
    expected = {"steps": [100, 200], "episode_return": [1.5, 2.5], "eval_return": [np.nan, 7]}
    np.testing.assert_equal(read_metrics(tmp_path / "m.csv", list(expected))[0], expected)


def test_a_log_past_the_limit_is_refused(tmp_path):
    (file := tmp_path / "m.csv").write_text("steps,")
    for size, message in [(MAX_METRICS_BYTES + 1, "1 GiB"), (2**21, "a line is over the limit")]:
        os.truncate(file, size)
        with pytest.raises(fastrl.FileFormatError, match=message):
            read_metrics(file, ["steps"])


def test_a_plot_compares_runs_and_keeps_users_text(cli):
    pytest.importorskip("matplotlib")
    name, title = r"_a $\bad{$ <b>&", "50% 学習\x07"
    write_run(f"runs/{name}/seed-0")
    write_run(f"runs/{name}/seed-1", CSV.replace("2.5", "4.5"))
    write_run("runs/other", CSV.replace("eval_return", "entropy"))
    status, out, err = cli("plot runs --metric episode_return --metric eval_return --out c.svg --title", title)
    assert (status, err) == (0, "warning: runs/other/metrics.csv has no value of 'eval_return', and is left out\n")
    assert f"{name} (2 seeds): episode_return 3.5 at 200 steps\nother: episode_return 2.5" in out
    texts = {each.text for each in ElementTree.parse("c.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert {f"{name} (2 seeds)", "other", r"50% 学習\x07", "episode_return", "eval_return"} <= texts


def test_a_run_without_episodes_shows_its_evaluations_and_losses(cli):
    pytest.importorskip("matplotlib")
    write_run("run", "iteration,steps,episode_return,eval_return,validation_loss\n1,100,,,0.5\n2,200,,7,0.25\n")
    expected = "run: eval_return 7 at 200 steps\nrun: validation_loss 0.25 at 200 steps\nsaved c.svg\n"
    assert cli("plot run --out c.svg") == (0, expected, "")


def test_the_band_is_in_the_picture(cli):
    image = pytest.importorskip("matplotlib.image")

    def tinted_share(flags):
        assert cli(f"plot run {flags}")[0] == 0
        pixels = image.imread("curves.png")
        return np.mean(pixels[..., 2] > pixels[..., 0] + 0.05)

    write_run("run/seed-0")
    write_run("run/seed-1", CSV.replace(".5", "0"))
    assert tinted_share("") > 0.3 > 0.02 > tinted_share("--separate")


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("run --metric episode_retrun", CSV, "did you mean 'episode_return'"),
        ("run --out run/metrics.csv", CSV, ".png, .svg or .pdf"),
        ("run --label a --label b", CSV, "each of the 1 curves"),
        ("run empty", CSV, "empty holds no run"),
        ("run", "", "no run has a value"),
        ("run", "a,b\n1,2\n", "no header"),
        ("run", CSV.replace("1.5", "n/a"), "line 2 has 'n/a'"),
        ("run", CSV.replace("200", "2.000"), "thousands separators"),
        ("run", CSV.replace("1,100,", ""), "line 2 has 2 cells"),
    ],
)
def test_bad_input_for_a_plot(cli, line, text, message):
    pytest.importorskip("matplotlib")
    write_run("run", text)
    os.mkdir("empty")
    assert message in refusal(cli(f"plot {line}"))
    assert (sorted(os.listdir()), Path("run/metrics.csv").read_text()) == (["empty", "run"], text)
