"""Gives each buffer its place in the arena, reusing the places of dead ones so that the arena stays in the cache."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable

from fastrl.graphs.player.kernel.codes import BLOCK
from fastrl.graphs.player.lowering.scheduling import Task
from fastrl.graphs.player.lowering.views import Box, Buffer, Role

_LINE = 16


def _room(size: int) -> int:
    """Whole blocks, since a vector is read whole, and a line more, so that buffers start in different cache sets."""
    return _LINE if size <= 1 else -(-size // BLOCK) * BLOCK + _LINE


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self.offsets: dict[Buffer, int] = {}

    def reserve(self, size: int) -> int:
        offset = self.size
        self.size += _room(size)
        return offset

    def add(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self.offsets:
                self.offsets[buffer] = self.reserve(buffer.size)


@dataclasses.dataclass
class _Life:
    first: int
    last: int
    boxes: dict[int, Box]  # what each lane touches

    def kind(self, buffer: Buffer) -> Hashable:
        """Buffers of one kind can follow each other in a place with no thread waiting, for no float changes lanes."""
        if len(self.boxes) == 1:
            return _room(buffer.size), *self.boxes
        if any(first.overlaps(second) for first, second in itertools.combinations(self.boxes.values(), 2)):
            return buffer
        return buffer.size, buffer.pitch, *sorted(self.boxes.items())


def _lives(tasks: list[Task]) -> dict[Buffer, _Life]:
    lives: dict[Buffer, _Life] = {}
    for time, (lane, operation) in enumerate((task.lane, each) for task in tasks for each in task.operations):
        for view in operation.reads() + operation.writes():
            if view.buffer.role is Role.TEMPORARY:
                box = Box.around(view)
                life = lives.setdefault(view.buffer, _Life(time, time, {}))
                life.last = time
                life.boxes[lane] = box.union(life.boxes.get(lane, box))
    return lives


def place_temporaries(arena: Arena, tasks: list[Task]) -> None:
    lives = _lives(tasks)
    births = [(life.first, False, buffer) for buffer, life in lives.items()]
    deaths = [(life.last, True, buffer) for buffer, life in lives.items()]
    vacant: dict[Hashable, list[int]] = collections.defaultdict(list)
    for _, is_death, buffer in sorted(births + deaths, key=lambda event: event[:2]):
        places = vacant[lives[buffer].kind(buffer)]
        if is_death:
            places.append(arena.offsets[buffer])
        else:
            arena.offsets[buffer] = places.pop() if places else arena.reserve(buffer.size)
