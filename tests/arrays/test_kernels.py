"""What holds for the compiled modules themselves."""

import os
import sys
import threading

import numpy as np
import pytest

from fastrl import arrays
from fastrl._ext import frames, paths, reductions, replay, returns, sum_tree

ONE = np.ones(1, np.int64)


def past_the_end(*shape, dtype=np.float64):
    """An array whose next row is still its own memory, so that an unchecked build would do no harm."""
    return np.zeros((shape[0] + 64, *shape[1:]), dtype)[: shape[0]]


@pytest.mark.skipif(os.environ.get("FASTRL_BOUNDS_CHECKS") != "1", reason="needs the bounds-checked build")
@pytest.mark.parametrize(
    "overrun",
    [
        lambda: returns.running_returns(np.ones((1, 1)), *np.ones((2, 1, 1), bool), 1, np.ones(1), past_the_end(0)),
        lambda: reductions.weighted_slices(past_the_end(1, dtype=np.float32), ONE, np.ones(1), np.ones(1)),
        lambda: paths.copy_runs(past_the_end(1, dtype=np.uint8), ONE, np.ones(9, np.uint8), ONE, ONE, 1),
        lambda: replay.Layout([("x", (), "u1")], ONE, ONE).gather(past_the_end(1, 1, dtype=np.uint8), ONE, (1,)),
        lambda: sum_tree.SumTree(past_the_end(8), np.int64([0, 8]), np.int64([0, 16])).fill(0, 1, 1),
        lambda: frames.Slots(1, np.zeros(1, np.uintp), past_the_end(1, dtype=np.uint32), *np.ones((3, 1), np.int32)),
    ],
    ids=["returns", "reductions", "paths", "replay", "sum_tree", "frames"],
)
def test_the_checked_build_raises_on_an_overrun(overrun):
    with pytest.raises(IndexError, match="Out of bounds"):
        overrun()


def test_a_long_kernel_lets_other_threads_run():
    table, total = arrays.NoiseTable(100_000), np.zeros(100_000)
    arguments = (table.noise, np.zeros(4000, np.int64), np.ones(4000), total)
    seen_half_done, interval = False, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(20):
            total[:] = 0
            worker = threading.Thread(target=reductions.weighted_slices, args=arguments)
            worker.start()
            while worker.is_alive():
                seen_half_done |= total[0] != 0 and total[-1] == 0
            if seen_half_done:
                break
    finally:
        sys.setswitchinterval(interval)
    assert seen_half_done
