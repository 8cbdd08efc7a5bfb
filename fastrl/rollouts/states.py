"""What the states of all engines have in common. An engine can resume from the state of another kind."""

import numpy as np

from fastrl._base import checks
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree

NAME = "the environments' state"
_COMPILED_ENTRIES = {"started", "states", "observations", "streams", "steps", "policy_streams", "returns", "memories"}
_STEPPED_ENTRIES = {"started", "starts", "stepper", "running"}


def checked_tree(name: str, state: object) -> Tree:
    if not isinstance(state, dict):
        raise TypeError(f"{name} must be a dict, got {type(state).__name__}")
    return state


def checked_starts(state: Tree) -> int:
    """How often the engine that saved `state` has started episodes. A compiled one only knows whether it has."""
    entries = checked_tree(NAME, state).keys()
    required = _COMPILED_ENTRIES - {"memories"} if "states" in entries else {"started", "starts"}
    allowed = _COMPILED_ENTRIES if "states" in entries else _STEPPED_ENTRIES
    if not required <= entries <= allowed or ("stepper" in entries) != ("running" in entries):
        raise ValueError(f"{NAME} is no engine's: it has the entries {list(entries)}")
    started = checked_like(False, state["started"], f"{NAME}['started']")
    return checks.integer("starts", state.get("starts", int(started)))


def with_memories(state: Tree, memories: np.ndarray) -> Tree:
    """An engine's state, with other recurrent states for its running episodes if it holds any."""
    if "running" in state:
        return state | {"running": with_memories(state["running"], memories)}
    return state | {"memories": memories} if "memories" in state else state
