"""Chooses a lane for each operation, so that few floats pass between cores."""

import collections
import heapq
import math
import statistics

from fastrl.graphs.player.lowering.dependencies import Dependencies
from fastrl.graphs.player.lowering.operations import WHOLE, Operation

_SWEEPS = 2


def _traffic(dependencies: Dependencies) -> list[collections.Counter[int]]:
    """For each operation, the floats that it exchanges with others, either way."""
    traffic = [inflow.copy() for inflow in dependencies.inflows]
    for reader, inflow in enumerate(dependencies.inflows):
        for writer, floats in inflow.items():
            traffic[writer][reader] += floats
    return traffic


def _gathered(lanes: dict[int, int], traffic: list[collections.Counter[int]]) -> list[int]:
    """Spreads the known lanes along the widest flows first, as in Prim's algorithm."""
    chosen: dict[int, int] = {}
    frontier = [(-math.inf, index, lane) for index, lane in lanes.items()]
    while frontier:
        _, index, lane = heapq.heappop(frontier)
        if index not in chosen:
            chosen[index] = lane
            for other, floats in traffic[index].items():
                heapq.heappush(frontier, (-floats, other, lane))
    return [chosen.get(index, 0) for index in range(len(traffic))]


def choose_lanes(operations: list[Operation], dependencies: Dependencies, lane_count: int) -> list[int]:
    """A tile's span decides its lane, and the other operations gather around the tiles."""
    traffic = _traffic(dependencies)
    tiles = {index: each.span for index, each in enumerate(operations) if each.span != WHOLE}
    chosen = _gathered({index: int(statistics.fmean(span) * lane_count) for index, span in tiles.items()}, traffic)
    # One wide flow may be less than several narrow ones together.
    movable = [index for index in range(len(operations)) if index not in tiles]
    for index in movable * _SWEEPS:
        pulls = collections.Counter({chosen[index]: 0})
        for other, floats in traffic[index].items():
            pulls[chosen[other]] += floats
        chosen[index] = max(pulls, key=pulls.__getitem__)
    return chosen
