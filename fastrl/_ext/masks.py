"""Works out what a compiled environment's action masks allow, after each of its calls."""

import numpy as np

from fastrl._ext.jit import Compiled, inlined


@inlined
def _narrow(allowed: np.ndarray, values: np.ndarray, columns: np.ndarray, edges: tuple[int, ...]) -> bool:
    """False, with nothing changed, if the mask holds other than 0 and 1 or leaves an entry of the action no choice."""
    if not len(columns):
        return True
    for entry in range(len(edges) - 1):
        has_choice = False
        for i in range(edges[entry], edges[entry + 1]):
            flag = values[columns[i]]
            if flag != 0 and flag != 1:
                return False
            has_choice |= flag * allowed[i] == 1
        if not has_choice:
            return False
    for i in range(len(allowed)):
        allowed[i] *= values[columns[i]]
    return True


def mask_settler(edges: tuple[int, ...], given: tuple[int, ...], observed: tuple[int, ...]) -> Compiled:
    """For the masks in those columns of the state and of the observation. What they allow is at the state's end."""
    size = edges[-1]
    in_state = np.array(given, np.uint64)
    in_observation = np.array(observed, np.uint64)

    @inlined
    def settle(state: np.ndarray, observation: np.ndarray, ended: bool) -> bool:
        """False, with nothing allowed, if a mask cannot be followed while the episode goes on."""
        allowed = state[len(state) - size :]
        for i in range(size):
            allowed[i] = 1.0
        followed = _narrow(allowed, state, in_state, edges)
        followed &= _narrow(allowed, observation, in_observation, edges)
        if followed or ended:
            return True
        for i in range(size):
            allowed[i] = 0.0
        return False

    return settle
