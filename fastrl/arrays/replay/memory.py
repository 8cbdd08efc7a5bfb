"""What every replay memory shares: a capacity, a generator, a lock, and a way to be saved."""

import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fastrl._base import checks
from fastrl._base.errors import FileFormatError
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, generator_state, require_keys, restored_generator
from fastrl.arrays.replay.schema import Field, Schema

if TYPE_CHECKING:
    from fastrl._base.paths import FilePath

# Attributes by name. They are all built before any is set, so a failure on the way changes nothing.
Parts = dict[str, Any]


class Memory(ABC):
    _KIND: ClassVar[str]

    def __init__(self, capacity: int | None, fields: dict[str, Field], seed: int) -> None:
        self._capacity = None if capacity is None else checks.integer("capacity", capacity, 1)
        self._schema = Schema(fields)
        self._rng = _inputs.seeded(seed)
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int | None:
        """None if it keeps everything."""
        return self._capacity

    @property
    def fields(self) -> dict[str, Field]:
        """Each field's (shape, dtype)."""
        return dict(self._schema.fields)

    @abstractmethod
    def __len__(self) -> int: ...

    def clear(self) -> None:
        """Forget all content. The generator runs on."""
        with self._lock:
            vars(self).update(self._empty())

    def state_dict(self) -> State:
        """A copy of the settings, the content, any priorities and the random generator."""
        with self._lock:
            return {
                "settings": self._settings(),
                "rng": generator_state(self._rng),
                "content": self._content(),
            }

    def load_state_dict(self, state: State) -> None:
        """Continue exactly where a memory with the same settings left off."""
        require_keys("state", state, ("settings", "rng", "content"))
        settings = self._settings()
        require_keys("state's settings", state["settings"], settings)
        for name, own in settings.items():
            given = state["settings"][name]
            if isinstance(given, np.ndarray) or given != own:
                raise ValueError(f"state's {name} must be this memory's {own}, got {given!r:.200}")
        rng = restored_generator(state["rng"])
        parts = self._restored(state["content"])
        with self._lock:
            vars(self).update(parts, _rng=rng)

    def save(self, path: "FilePath") -> None:
        """Write the `state_dict` to an HDF5 file, without a pickle. This needs memory for a copy of the content.

        The file replaces any earlier one only once it is complete.
        """
        from fastrl._base.treefile import write_tree

        write_tree(path, self._KIND, self.state_dict())

    @classmethod
    def load(cls, path: "FilePath") -> Self:
        """The memory that `save` wrote."""
        from fastrl._base.treefile import read_tree

        state = read_tree(path, [cls._KIND])
        try:
            require_keys("it", state, ("settings", "rng", "content"))
            memory = cls(**state["settings"])
            memory.load_state_dict(state)
        except (TypeError, ValueError) as error:
            raise FileFormatError(f"cannot read {path}: {error}") from None
        return memory

    def __getstate__(self) -> State:
        return self.state_dict()

    def __setstate__(self, state: State) -> None:
        type(self).__init__(self, **state["settings"])
        self.load_state_dict(state)

    def __repr__(self) -> str:
        limit = f" of {self._capacity:,}" if self._capacity else ""
        return f"<{type(self).__name__}: {len(self):,}{limit}, {list(self.fields)}>"

    def _require_content(self) -> int:
        if not (size := len(self)):
            raise ValueError(f"cannot sample from an empty {type(self).__name__}; add to it first")
        return size

    def _settings(self) -> State:
        """The constructor's arguments, as JSON values."""
        return {"capacity": self._capacity, "fields": self._schema.describe()}

    @abstractmethod
    def _empty(self) -> Parts: ...

    @abstractmethod
    def _content(self) -> State: ...

    @abstractmethod
    def _restored(self, content: State) -> Parts:
        """The inverse of `_content`, which trusts nothing that it is given."""
