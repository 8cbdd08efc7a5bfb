"""Shares a step's operations among threads, each of which has a lane of tasks.

A few plans are drawn up, and the one with the shortest estimate is kept. That may be to use one thread.
"""

import dataclasses
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from fastrl.graphs.player.kernel.codes import NO_TASK
from fastrl.graphs.player.lowering import costs
from fastrl.graphs.player.lowering.dependencies import Dependencies, dependencies_of
from fastrl.graphs.player.lowering.lanes import choose_lanes
from fastrl.graphs.player.lowering.operations import WHOLE, Operation
from fastrl.graphs.player.lowering.tiling import tiled
from fastrl.graphs.player.lowering.views import Role

# An operation that takes fewer nanoseconds is not worth cutting.
_GRAIN = 200.0
# A plan with more lanes or tiles must promise to save this much.
_MARGIN = 0.92


class Task(NamedTuple):
    lane: int
    operations: list[Operation]
    needs: list[int]  # a task of each lane, or NO_TASK


def _most_urgent_first(durations: list[float], needs: list[set[int]]) -> list[int]:
    """By the longest path to the step's end. But what is brief goes as soon as it can, to share a handover."""
    remaining = list(durations)
    followers: list[list[int]] = [[] for _ in needs]
    for index in reversed(range(len(needs))):
        for earlier in needs[index]:
            remaining[earlier] = max(remaining[earlier], durations[earlier] + remaining[index])
            followers[earlier].append(index)
    ranks = [(duration > costs.HANDOVER, -remaining[index], index) for index, duration in enumerate(durations)]
    missing = list(map(len, needs))
    ready = sorted(rank for rank, count in zip(ranks, missing, strict=True) if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, ranks[follower])
    return order


class _Plan:
    """Plays a step on paper."""

    def __init__(self, operations: list[Operation], lane_count: int) -> None:
        dependencies = dependencies_of(operations)
        self._operations = operations
        self._lanes = choose_lanes(operations, dependencies, lane_count)
        self._queues: list[list[int]] = [[] for _ in range(lane_count)]
        self._durations = [costs.duration(operation) for operation in operations]
        self._order = _most_urgent_first(self._durations, dependencies.needs)
        self._waits: list[dict[int, int]] = [{} for _ in operations]  # for each other lane, the operation to wait for
        self.duration = self._rehearse(dependencies)

    def _rehearse(self, dependencies: Dependencies) -> float:
        lane_count = len(self._queues)
        free = [0.0] + [costs.HANDOVER] * (lane_count - 1)
        ends = [0.0] * len(self._operations)
        seen = [[0.0] * lane_count for _ in range(lane_count)]  # the latest end that each lane has waited for
        fetched: set[tuple[int, int, int]] = set()
        for index in self._order:
            lane = self._lanes[index]
            for earlier in sorted(dependencies.needs[index], key=ends.__getitem__, reverse=True):
                other = self._lanes[earlier]
                if other != lane and ends[earlier] > seen[lane][other]:
                    earlier = self._last_of_brief_run(earlier)
                    self._waits[index][other] = earlier
                    seen[lane][other] = ends[earlier]
                    free[lane] = max(free[lane], ends[earlier]) + costs.HANDOVER
                    free[other] += costs.ANNOUNCEMENT
            for writer, floats in dependencies.inflows[index].items():
                if self._lanes[writer] != lane and (lane, writer, floats) not in fetched:
                    fetched.add((lane, writer, floats))
                    free[lane] += floats * costs.FLOAT_TRANSFER
            free[lane] += self._durations[index]
            ends[index] = free[lane]
            self._queues[lane].append(index)
        return max(free) + costs.HANDOVER

    def _last_of_brief_run(self, index: int) -> int:
        """To wait for the brief operations after this one too often saves a handover later."""
        queue = self._queues[self._lanes[index]]
        for follower in queue[queue.index(index) + 1 :]:
            if self._durations[follower] > costs.HANDOVER or self._waits[follower]:
                break
            index = follower
        return index

    def tasks(self) -> list[Task]:
        """A task ends where another lane waits for it, and one starts where its own lane must wait."""
        awaited = {earlier for waits in self._waits for earlier in waits.values()}
        tasks: list[Task] = []
        task_of: dict[int, int] = {}
        latest = [NO_TASK] * len(self._queues)
        is_open = [False] * len(self._queues)
        for index in self._order:
            lane = self._lanes[index]
            waits = self._waits[index]
            if waits or not is_open[lane]:
                needs = [task_of[waits[other]] if other in waits else NO_TASK for other in range(len(latest))]
                needs[lane] = latest[lane]
                latest[lane] = len(tasks)
                tasks.append(Task(lane, [], needs))
            tasks[latest[lane]].operations.append(self._operations[index])
            task_of[index] = latest[lane]
            is_open[lane] = index not in awaited
        return [*tasks, Task(0, [], latest)]


def _tilings(operations: list[Operation], count: int) -> Iterator[list[Operation]]:
    # With only the state's update cut, each lane gets whole networks: those whose weights it updates.
    branches = []
    for operation in operations:
        is_update = any(view.buffer.role is Role.FIXED for view in operation.writes())
        if is_update and costs.duration(operation) > costs.HANDOVER:
            branches.extend(tiled(operation, count))
        else:
            branches.append(dataclasses.replace(operation, span=WHOLE))
    yield branches
    yield [tile for each in operations for tile in tiled(each, count if costs.duration(each) > _GRAIN else 1)]


def schedule(operations: list[Operation], most_lanes: int) -> list[Task]:
    """The tasks, in an order in which one thread could play them all."""
    best = None
    shortest = sum(map(costs.duration, operations))
    for lane_count in sorted({min(2**power, most_lanes) for power in range(1, most_lanes)}):
        for tiles in _tilings(operations, lane_count):
            plan = _Plan(tiles, lane_count)
            if plan.duration < _MARGIN * shortest:
                best = plan
                shortest = plan.duration
    return best.tasks() if best else [Task(0, operations, [NO_TASK])]
