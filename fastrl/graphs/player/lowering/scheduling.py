"""Deals operations to lanes, one for each thread, by list scheduling (Topcuoglu, Hariri and Wu, 2002)."""

import collections
import math
from typing import NamedTuple

from fastrl.graphs.player.kernel.codes import NO_TASK
from fastrl.graphs.player.lowering import costs
from fastrl.graphs.player.lowering.operations import Operation
from fastrl.graphs.player.lowering.tiling import tiled
from fastrl.graphs.player.lowering.views import Box, Buffer, Role

# Plans are tried in which the operations that take longer than this are cut into tiles.
_GRAINS = (math.inf, 30_000.0, 4_000.0, 400.0)
# A plan with more lanes or tiles must promise to save this much.
_MARGIN = 0.92

# For each operation, the earlier ones that must be done first, and the floats that it takes from each.
Needs = list[dict[int, int]]


class Task(NamedTuple):
    lane: int
    operations: list[Operation]
    needs: list[int]  # a task of each lane, or NO_TASK


class _Plan(NamedTuple):
    duration: float
    lane_count: int
    operations: list[Operation]
    needs: Needs
    lanes: list[int]
    starts: list[float]


class _Access(NamedTuple):
    operation: int
    box: Box
    size: int


def _needs_of(operations: list[Operation]) -> Needs:
    reads: dict[Buffer, list[_Access]] = collections.defaultdict(list)
    writes: dict[Buffer, list[_Access]] = collections.defaultdict(list)
    all_needs = []
    for index, operation in enumerate(operations):
        needs: dict[int, int] = collections.defaultdict(int)
        for view in dict.fromkeys(operation.reads()):
            if view.buffer.role is not Role.CONSTANT:
                access = _Access(index, Box.around(view), view.distinct_size)
                for earlier in writes[view.buffer]:
                    if earlier.box.overlaps(access.box):
                        needs[earlier.operation] += min(earlier.size, access.size)
                reads[view.buffer].append(access)
        for view in operation.writes():
            access = _Access(index, Box.around(view), view.distinct_size)
            for earlier in reads[view.buffer] + writes[view.buffer]:
                if earlier.box.overlaps(access.box):
                    needs[earlier.operation] += 0
            writes[view.buffer].append(access)
        needs.pop(index, None)
        all_needs.append(needs)
    return all_needs


def _most_urgent_first(durations: list[float], needs: Needs) -> list[int]:
    """By the longest path to the step's end."""
    remaining = list(durations)
    for index in reversed(range(len(needs))):
        for earlier in needs[index]:
            remaining[earlier] = max(remaining[earlier], durations[earlier] + remaining[index])
    return sorted(range(len(needs)), key=lambda index: -remaining[index])


def _plan(operations: list[Operation], lane_count: int) -> _Plan:
    """Each operation in turn goes to the lane on which it would end first."""
    needs = _needs_of(operations)
    durations = [costs.duration(operation) for operation in operations]
    lanes = [0] * len(operations)
    starts = [0.0] * len(operations)
    ends = [0.0] * len(operations)
    free = [0.0] + [costs.HANDOVER] * (lane_count - 1)
    for index in _most_urgent_first(durations, needs):
        options = []
        for lane in range(lane_count):
            foreign = [earlier for earlier in needs[index] if lanes[earlier] != lane]
            start = max([free[lane], *(ends[earlier] + costs.HANDOVER for earlier in foreign)])
            fetching = sum(needs[index][earlier] for earlier in foreign) * costs.FLOAT_TRANSFER
            options.append((start + fetching + durations[index], lane, start))
        ends[index], lanes[index], starts[index] = min(options)
        free[lanes[index]] = ends[index]
    return _Plan(max(free) + costs.HANDOVER, lane_count, operations, needs, lanes, starts)


def _tasks_of(plan: _Plan) -> list[Task]:
    """A task ends where another lane waits for it, and one starts where its own lane must wait."""
    order = sorted(range(len(plan.operations)), key=plan.starts.__getitem__)
    seen = [[-1.0] * plan.lane_count for _ in range(plan.lane_count)]  # the latest start that each lane has waited for
    waits: dict[int, dict[int, int]] = {}
    for index in order:
        lane = plan.lanes[index]
        waits[index] = {}
        for earlier in plan.needs[index]:
            other = plan.lanes[earlier]
            if other != lane and plan.starts[earlier] > seen[lane][other]:
                seen[lane][other] = plan.starts[earlier]
                waits[index][other] = earlier
    awaited = {earlier for each in waits.values() for earlier in each.values()}

    tasks: list[Task] = []
    task_of: dict[int, int] = {}
    latest = [NO_TASK] * plan.lane_count
    is_open = [False] * plan.lane_count
    for index in order:
        lane = plan.lanes[index]
        if waits[index] or not is_open[lane]:
            needs = [task_of[waits[index][other]] if other in waits[index] else NO_TASK for other in range(len(latest))]
            needs[lane] = latest[lane]
            latest[lane] = len(tasks)
            tasks.append(Task(lane, [], needs))
        tasks[latest[lane]].operations.append(plan.operations[index])
        task_of[index] = latest[lane]
        is_open[lane] = index not in awaited
    return [*tasks, Task(0, [], latest)]


def schedule(operations: list[Operation], most_lanes: int) -> list[Task]:
    """The tasks, in an order in which one thread could play them all."""
    durations = [costs.duration(operation) for operation in operations]
    best = None
    shortest = sum(durations)
    for lane_count in sorted({min(2**power, most_lanes) for power in range(1, most_lanes)}):
        tried = set()
        for grain in _GRAINS:
            counts = [lane_count if duration > grain else 1 for duration in durations]
            tiles = [tile for pair in zip(operations, counts, strict=True) for tile in tiled(*pair)]
            if len(tiles) not in tried:
                tried.add(len(tiles))
                plan = _plan(tiles, lane_count)
                if plan.duration < _MARGIN * shortest:
                    best = plan
                    shortest = plan.duration
    return _tasks_of(best) if best else [Task(0, operations, [NO_TASK])]
