"""Works out what a compiled environment's action masks allow, after each of its calls."""

import numpy as np

from fastrl._ext.jit import Compiled, inlined


@inlined
def _narrow(allowed: np.ndarray, mask: np.ndarray, edges: tuple[int, ...]) -> bool:
    """False, with nothing changed, if `mask` holds other than 0 and 1 or leaves an entry of the action no choice."""
    if not len(mask):
        return True
    for entry in range(len(edges) - 1):
        has_choice = False
        for i in range(edges[entry], edges[entry + 1]):
            if mask[i] != 0 and mask[i] != 1:
                return False
            has_choice |= mask[i] * allowed[i] == 1
        if not has_choice:
            return False
    for i in range(len(allowed)):
        allowed[i] *= mask[i]
    return True


def mask_settler(edges: tuple[int, ...], given: slice, observed: slice) -> Compiled:
    """For the masks in those columns of the state and of the observation. What they allow is at the state's end."""
    size = edges[-1]
    in_state = given.start, given.stop
    in_observation = observed.start, observed.stop

    @inlined
    def settle(state: np.ndarray, observation: np.ndarray, ended: bool) -> bool:
        """False, with nothing allowed, if a mask cannot be followed while the episode goes on."""
        allowed = state[len(state) - size :]
        for i in range(size):
            allowed[i] = 1.0
        followed = _narrow(allowed, state[in_state[0] : in_state[1]], edges)
        followed &= _narrow(allowed, observation[in_observation[0] : in_observation[1]], edges)
        if followed or ended:
            return True
        for i in range(size):
            allowed[i] = 0.0
        return False

    return settle
