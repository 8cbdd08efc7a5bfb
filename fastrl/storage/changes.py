"""The record of what was changed in a run after it had begun."""

import json
from collections.abc import Mapping

import numpy as np

from fastrl._base.treefile import Tree

_KEYS = ["steps", "name", "old", "new"]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


class Changes:
    """As lines of JSON. A callback may change a rate at every iteration, which is too much for a file's manifest."""

    def __init__(self) -> None:
        self.lines = bytearray()

    def note(self, steps: int, old: Mapping[str, object], new: Mapping[str, object]) -> None:
        """Whichever of the `new` values differ from the `old` ones."""
        for name, value in new.items():
            if json.dumps(old[name], default=_plain) != json.dumps(value, default=_plain):
                entry = dict(zip(_KEYS, (steps, name, old[name], value), strict=True))
                self.lines += json.dumps(entry, default=_plain).encode() + b"\n"

    def entries(self) -> list[Tree]:
        return [json.loads(line) for line in self.lines.splitlines()]

    def to_array(self) -> np.ndarray:
        return np.frombuffer(bytes(self.lines), np.uint8)

    @classmethod
    def from_array(cls, stored: np.ndarray | None) -> "Changes":
        changes = cls()
        if stored is not None:
            changes.lines += stored.tobytes()
        try:
            is_whole = all(list(entry) == _KEYS for entry in changes.entries())
        except RecursionError:
            is_whole = False
        if not is_whole:
            raise ValueError(f"each recorded change must have the entries {_KEYS}")
        return changes
