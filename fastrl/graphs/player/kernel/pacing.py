"""Decides by the clock whether steps are shared among threads. Their results are the same either way.

Sharing can be the slower way: where the cores are busy, or share no cache. Both may change at any time.
"""

from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.machine import Words

# The words of a pace. The first two are the nanoseconds that a step is thought to take in each way.
SHARED, ALONE, WAY, LAST_WAY, ELAPSED, STEP_COUNT = range(6)

# A way is kept for at least a stretch.
_NANOSECONDS_IN_STRETCH = 4_000_000
_STEPS_IN_STRETCH = 3
# The other way is thought better of by this part after each, so that trying it again costs about this part of the time.
_FORGETTING = 128


@inlined
def record_step(pace: Words, nanoseconds: int) -> None:
    pace[ELAPSED] += nanoseconds
    pace[STEP_COUNT] += 1
    if pace[ELAPSED] < _NANOSECONDS_IN_STRETCH or pace[STEP_COUNT] < _STEPS_IN_STRETCH:
        return
    way = pace[WAY]
    other = SHARED + ALONE - way
    measured = pace[ELAPSED] // pace[STEP_COUNT]
    if pace[other] == 0:  # The first stretch is slow for reasons of its own.
        pace[other] = measured
    if way == pace[LAST_WAY] and pace[way] > 0:
        # One interruption says little.
        pace[way] += (min(measured, 2 * pace[way]) - pace[way]) // 4
    else:
        pace[way] = min(measured, 2 * pace[other])
    pace[other] -= pace[other] // _FORGETTING
    pace[LAST_WAY] = way
    pace[WAY] = way if pace[way] <= pace[other] else other
    pace[ELAPSED] = 0
    pace[STEP_COUNT] = 0
