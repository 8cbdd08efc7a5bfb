"""Every algorithm, through kill -9, a full disk, a second writer, damaged files and a memory cap.

FASTRL_TEST_KILLS=20 kills each more often, and FASTRL_TEST_XLA=1 compiles the updates as in real runs.
"""

import csv
import multiprocessing
import os
import random
import sys
import time

import h5py
import numpy as np
import pytest

import fastrl
from fastrl._base.treefile import FORMAT_VERSION, read_tree
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.storage.history import History
from tests.product import mishaps
from tests.product.agents import VARIANTS, one_agents, tiny

pytestmark = [
    pytest.mark.parametrize("name", [*ALGORITHMS, *VARIANTS]),
    pytest.mark.skipif(sys.platform != "linux", reason="rlimit"),
]
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([mishaps.__name__, "numba.np.arraymath", "tensorflow"])


def run_apart(function, *arguments):
    child = processes.Process(target=function, args=arguments, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0


def without_timings(rows):
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


def contents(folder):
    tree = read_tree(folder / "checkpoint.h5", ["agent"])
    with open(folder / "metrics.csv", newline="") as stream:
        logged = without_timings(csv.DictReader(stream))
    files = sorted(path.relative_to(folder) for path in folder.rglob("*"))
    tree["episodes"] = (folder / "episodes.npy").read_bytes()
    return tree | {"history": without_timings(History.from_tree(tree["history"])), "logged": logged, "files": files}


def test_a_run_that_is_killed_and_runs_out_of_disk_ends_as_an_unbroken_one(name, tmp_path):
    folder, moments = tmp_path / "run", random.Random(name)
    for _ in range(int(os.environ.get("FASTRL_TEST_KILLS", 2))):
        under_way = processes.Event()
        victim = processes.Process(target=mishaps.train_until_killed, args=(name, folder, under_way), daemon=True)
        victim.start()
        try:
            assert under_way.wait(120)
            with pytest.raises(ValueError, match="another run is writing"):
                tiny(name).learn(out=folder)
            time.sleep(moments.uniform(0, 0.1))
        finally:
            victim.kill()
            victim.join()
        assert victim.exitcode == -9
        policy = one_agents(fastrl.load_policy(folder))
        assert np.isfinite(policy.step(tiny(name).policy.observation_space.sample())[0]).all()
    run_apart(mishaps.fill_the_disk_and_go_on, name, folder, tmp_path / "unbroken")
    survivor = contents(folder)
    assert [int(row["iteration"]) for row in survivor["logged"]] == list(range(1, len(survivor["history"]) + 1))
    count = survivor["history"][-1]["episodes"]
    assert fastrl.load_episodes(folder)["episode"].tolist() == list(range(1, count + 1))
    assert survivor["counters"]["updates"] >= 4
    if survivor["environment"]["engine"] == "compiled":  # Others go on with new episodes.
        np.testing.assert_equal(survivor, contents(tmp_path / "unbroken"))


def test_a_bad_file_gets_one_error_that_names_it(name, tmp_path):
    tiny(name).save(path := tmp_path / "agent.h5")
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        at = file["manifest.json"].id.get_offset() + 20
        file.attrs["fastrl_format_version"] = FORMAT_VERSION + 1
    cases = {"upgrade fastrl": path.read_bytes(), "cut off": whole[:-9], "not a fastrl file": b"steps,return\n1,2\n"}
    for message, content in (cases | {"checksum": whole[:at] + b"\0" + whole[at + 1 :]}).items():
        path.write_bytes(content)
        for load in (fastrl.load, fastrl.load_policy):
            with pytest.raises(fastrl.FileFormatError, match=rf"agent\.h5.*{message}"):
                load(path)


def test_sizes_in_a_file_are_checked_before_allocation(name, tmp_path):
    run_apart(mishaps.load_oversized_files, name, tmp_path / "agent.h5")
