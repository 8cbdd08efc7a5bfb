"""All that training changes lives in parts, whose states make up one tree."""

from typing import Protocol, TypeVar

from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree


class Part(Protocol):
    """It may also have `end_episodes()`, which drops whatever belongs to episodes that will not go on.

    A learned one may have `begin()`, which a new agent calls once it is built, and a loaded one does not.
    """

    def state_dict(self) -> Tree: ...
    def load_state_dict(self, state: Tree) -> object: ...


PartT = TypeVar("PartT", bound=Part)


class Group:
    """Parts as one. Each is stored under its name or, without one, has its own keys among the group's."""

    def __init__(self) -> None:
        self._named: dict[str, Part] = {}
        self._unnamed: list[Part] = []
        self._optional: set[str] = set()

    def add(self, part: PartT, name: str | None = None, *, optional: bool = False) -> PartT:
        """An `optional` part gets an empty state from files that are older than it is."""
        if name is None:
            self._unnamed.append(part)
        else:
            self._named[name] = part
            if optional:
                self._optional.add(name)
        return part

    def state_dict(self) -> Tree:
        state = {}
        for part in self._unnamed:
            state.update(part.state_dict())
        for name, part in self._named.items():
            state[name] = part.state_dict()
        return state

    def load_state_dict(self, state: Tree) -> None:
        for part in self._unnamed:
            part.load_state_dict({key: state[key] for key in part.state_dict()})
        for name, part in self._named.items():
            part.load_state_dict(state.get(name, {}) if name in self._optional else state[name])

    def _call_each(self, name: str) -> None:
        for part in (*self._unnamed, *self._named.values()):
            if method := getattr(part, name, None):
                method()

    def begin(self) -> None:
        self._call_each("begin")

    def end_episodes(self) -> None:
        self._call_each("end_episodes")


class Checked:
    """A group whose parts hand out their own arrays and take whatever they get. This copies and checks for them."""

    def __init__(self, group: Group, name: str) -> None:
        self._group = group
        self._name = name

    def state_dict(self) -> Tree:
        state = self._group.state_dict()
        return checked_like(state, state, self._name)

    def load_state_dict(self, state: Tree) -> None:
        self._group.load_state_dict(checked_like(self._group.state_dict(), state, self._name))

    def end_episodes(self) -> None:
        self._group.end_episodes()
