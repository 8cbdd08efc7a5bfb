"""Action masks: a flag for each choice of a Discrete space, or of each entry of a MultiDiscrete one in turn."""

import math

import numpy as np
from gymnasium import Space, spaces

from fastrl.envs.spaces import choices_of, numeric

MASK_KEY = "action_mask"


class MaskCodec:
    """Its size is 0 for spaces that take no masks."""

    def __init__(self, space: Space) -> None:
        self._space = space
        takes_masks = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        counts = choices_of(space)[0] if takes_masks else np.zeros(0, np.int64)
        self._starts = np.cumsum(counts) - counts
        self.size = int(counts.sum())

    def rows(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """One mask for each row, or one for all. A MultiDiscrete mask may also be a tuple of one for each entry."""
        if isinstance(self._space, spaces.MultiDiscrete) and isinstance(mask, tuple) and mask and np.ndim(mask[0]):
            mask = np.concatenate([numeric(name, part) for part in mask], axis=-1)
        array = numeric(name, mask)
        if array.shape not in ((self.size,), (*batch_shape, self.size)):
            raise ValueError(f"{name} has shape {array.shape}, expected {(*batch_shape, self.size)}")
        flags = array == 1
        if array.dtype != bool and (flags != array).any():
            raise ValueError(f"{name} must hold only 0 and 1, got {array[flags != array][0]}")
        rows = np.empty((math.prod(batch_shape), self.size), bool)
        rows[:] = flags.reshape(-1, self.size)
        return rows

    def blocked(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether it leaves some entry of the action without a choice."""
        return np.logical_not(np.logical_or.reduceat(rows, self._starts, axis=1).all(axis=1))

    def require_a_choice(self, name: str, rows: np.ndarray) -> None:
        if (blocked := self.blocked(rows)).any():
            raise ValueError(f"{name} forbids every action in row {blocked.argmax()}; at least one must be allowed")

    def checked(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        if not self.size:
            raise ValueError(f"{name} needs a Discrete or MultiDiscrete action space, got {self._space}")
        rows = self.rows(name, mask, batch_shape)
        self.require_a_choice(name, rows)
        return rows
