import gc
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl.arrays import NoiseTable, _shared_memory, centered_ranks
from tests.arrays.support import close, disguised, for_all, sizes
from tests.references import arrays as reference

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@for_all(count=sizes, n=st.sampled_from([0, 1, 7, 2048, 4099, 5000]))
def test_weighted_sums_match_their_reference(rng, count, n):
    table = NoiseTable(5000)
    offsets, weights = table.sample_offsets(rng, count, n), rng.normal(size=count)
    actual = table.weighted_sum(disguised(rng, offsets), disguised(rng, weights), n)
    close(actual, reference.weighted_sum(table.noise, offsets, weights, n), 1e-6)


def test_slices_reach_the_end_and_no_further():
    table = NoiseTable(10)
    close(table.get(6, 4), table.noise[6:])
    assert set(table.sample_offsets(np.random.default_rng(0), 500, 4)) == set(range(7))
    for offset in (7, -1):
        with pytest.raises(ValueError, match="offset must be"):
            table.get(offset, 4)
        with pytest.raises(ValueError, match="offsets must be from 0 to 6"):
            table.weighted_sum([0, offset], [1, 1], 4)
    with pytest.raises(ValueError, match="weights must have shape"):
        table.weighted_sum([0, 1], [1], 4)
    with pytest.raises(ValueError, match="memory"):
        NoiseTable(2**50)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where shared tables go in this test."""
    monkeypatch.setattr(_shared_memory, "_memory_folder", lambda: str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"fastrl-{os.getuid()}"


@linux_only
@pytest.mark.parametrize("writable", [True, False])
def test_the_numbers_are_the_same_and_read_only_wherever_they_are_kept(folder, writable):
    if not writable:
        folder.touch()
    table = NoiseTable(300_001, seed=3)
    assert any(folder.glob("*.block")) == writable
    np.testing.assert_equal(table.noise, np.random.default_rng(3).standard_normal(300_001, np.float32))
    with pytest.raises(ValueError, match="WRITEABLE"):
        table.noise.flags.writeable = True


@linux_only
def test_another_process_maps_the_same_memory_and_the_last_user_removes_it(folder):
    table = NoiseTable(1_000_000, seed=5)
    (block,) = folder.glob("*.block")
    program = (
        "import pickle, sys; from fastrl.arrays import _shared_memory as shared;"
        "shared._memory_folder = lambda: sys.argv[1]; table = pickle.load(sys.stdin.buffer);"
        "print(float(table.noise[-1])); print(open('/proc/self/maps').read())"
    )
    message = pickle.dumps(table)
    assert len(message) < 200
    output = subprocess.check_output([sys.executable, "-c", program, folder.parent], input=message).decode()
    last, *mappings = output.splitlines()
    assert float(last) == table.noise[-1]
    assert [int(line.split()[4]) for line in mappings if str(block) in line] == [block.stat().st_ino]
    del table
    gc.collect()
    assert not block.exists()


@linux_only
def test_what_a_killed_process_left_is_never_read(folder):
    table = NoiseTable(100, seed=6)
    expected, (block,) = table.noise.copy(), folder.glob("*.block")
    del table
    block.write_bytes(bytes(400))
    Path(folder, "other.block").touch()
    table = NoiseTable(100, seed=6)
    close(table.noise, expected)
    assert list(folder.glob("*.block")) == [block]


@for_all(shape=st.tuples(st.integers(1, 6), st.integers(2, 3)))
def test_ranks_match_their_reference_and_ignore_an_increasing_transform(rng, shape):
    x = rng.integers(6, size=shape)
    close(centered_ranks(disguised(rng, x)), reference.centered_ranks(x), 1e-12)
    close(centered_ranks(np.exp(x)), centered_ranks(x), 0)


def test_tied_returns_share_a_rank():
    close(centered_ranks([1, 1, 1, 5]), [-1 / 6, -1 / 6, -1 / 6, 1 / 2])
    assert [centered_ranks(x).tolist() for x in ([3, 3, 3], [3], [])] == [[0, 0, 0], [0], []]
    with pytest.raises(ValueError, match="x must be finite"):
        centered_ranks([1, np.nan])
