"""What the states of all engines have in common. An engine can resume from the state of another kind."""

import numpy as np

from fastrl._base.treefile import Tree


def with_memories(state: Tree, memories: np.ndarray) -> Tree:
    """An engine's state, with other recurrent states for its running episodes if it holds any."""
    if "running" in state:
        return state | {"running": with_memories(state["running"], memories)}
    return state | {"memories": memories} if "memories" in state else state
