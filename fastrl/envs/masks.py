"""Action masks: a flag for each choice of each entry of a discrete action, entry after entry."""

import math
import reprlib
import warnings
from collections.abc import Mapping

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.values import as_array
from fastrl.envs.spaces import Observation, choices_of, numeric

MASK_KEY = "action_mask"
IN_OBSERVATION = f"observation[{MASK_KEY!r}]"
_EITHER_BIT = 2  # In Gymnasium's mask for MultiBinary, where 0 and 1 force that value.


def mask_in(holder: object) -> object:
    """The mask in an info or an observation, else None."""
    return holder.get(MASK_KEY) if isinstance(holder, Mapping) else None


def warn_of_unused(reason: object) -> None:
    warnings.warn(f"an action mask is not used, so forbidden actions may be played: {reason}", stacklevel=2)


def _parts(nested: object, depth: int) -> list[object]:
    """What lies `depth` levels down in tuples or lists."""
    if depth and isinstance(nested, tuple | list):
        return [part for each in nested for part in _parts(each, depth - 1)]
    return [nested]


class MaskCodec:
    """Its size is 0 for spaces that take no masks."""

    def __init__(self, space: Space) -> None:
        self._space = space
        takes_masks = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        self._counts = choices_of(space)[0] if takes_masks else np.zeros(0, np.int64)
        self._starts = np.cumsum(self._counts) - self._counts
        self.size = int(self._counts.sum())

    def rows(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """One mask for each row, or one for all, as flat flags or in the form that the space's `sample` takes."""
        if not self.size:
            raise ValueError(f"{name} needs a Discrete, MultiDiscrete or MultiBinary action space, got {self._space}")
        array = self._flat(name, mask, batch_shape)
        if array.shape not in ((self.size,), (*batch_shape, self.size)):
            raise ValueError(f"{name} has shape {array.shape}, expected {(*batch_shape, self.size)}")
        flags = array == 1
        if array.dtype != bool and (flags != array).any():
            raise ValueError(f"{name} must hold only 0 and 1, got {array[flags != array][0]}")
        rows = np.empty((math.prod(batch_shape), self.size), bool)
        rows[:] = flags.reshape(-1, self.size)
        return rows

    def _flat(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        entries = self._space.shape or ()
        if isinstance(self._space, spaces.MultiDiscrete) and isinstance(mask, tuple | list):
            joined = self._joined(name, mask)
            if joined is not None:
                return joined
            if as_array(mask) is None:
                counts = self._space.nvec.tolist()
                raise ValueError(f"{name} must have parts of the lengths {counts}, got {reprlib.repr(mask)}")
        array = numeric(name, mask)
        for leading in (batch_shape, ()):
            if array.shape == (*leading, self.size):
                return array
            if array.shape == (*leading, *entries, self._counts[0]) and (self._counts == self._counts[0]).all():
                return array.reshape(*leading, self.size)
            if isinstance(self._space, spaces.MultiBinary) and array.shape == (*leading, *entries):
                if array.dtype == bool or not np.isin(array, (0, 1, _EITHER_BIT)).all():
                    raise ValueError(f"{name} must hold, for each bit, 0 or 1 to force that value and 2 for either")
                return np.stack([array != 1, array != 0], axis=-1).reshape(*leading, self.size)
        return array

    def _joined(self, name: str, mask: tuple | list) -> np.ndarray | None:
        """From a part for each entry, nested like the space or not. None if the mask is not of that form."""
        for depth in (1, len(self._space.shape or ())):
            arrays = [as_array(part) for part in _parts(mask, depth)]
            parts = [array for array in arrays if array is not None and array.ndim]
            if len(parts) < len(arrays):
                continue
            sizes = [part.shape[-1] for part in parts]
            fits = sizes == self._counts.tolist() if len(sizes) == len(self._counts) else sum(sizes) == self.size
            if isinstance(mask, list):  # It may also be a batch of masks.
                fits = fits and len(sizes) == len(self._counts) and all(part.ndim == 1 for part in parts)
            if fits:
                return np.concatenate(parts, axis=-1)
        return None

    def blocked(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether it leaves some entry of the action without a choice."""
        return np.logical_not(np.logical_or.reduceat(rows, self._starts, axis=1).all(axis=1))

    def require_a_choice(self, name: str, rows: np.ndarray) -> None:
        if not rows.all() and (blocked := self.blocked(rows)).any():
            where = f" in row {blocked.argmax()}" if len(rows) > 1 else ""
            raise ValueError(f"{name} forbids every action{where}; at least one must be allowed")

    def first_allowed(self, rows: np.ndarray) -> np.ndarray:
        """For each row, an action that it allows."""
        entries = np.split(rows, self._starts[1:], axis=1)
        return np.column_stack([flags.argmax(axis=1) for flags in entries]) + choices_of(self._space)[1]

    def narrowed(self, rows: np.ndarray, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """What both `rows` and `mask` allow. A mask that cannot be followed is warned of."""
        try:
            both = rows & self.rows(name, mask, batch_shape)
            self.require_a_choice(name, both)
        except (TypeError, ValueError) as error:
            warn_of_unused(error)
            return rows
        return both

    def for_query(self, mask: object, observation: Observation, batch_shape: tuple[int, ...]) -> np.ndarray:
        """What a caller's `mask` and the observation's own allow. It has no columns if there is neither."""
        own = mask_in(observation)
        if mask is None:
            rows = np.ones((math.prod(batch_shape), 0 if own is None else self.size), bool)
        else:
            rows = self.rows("mask", mask, batch_shape)
            self.require_a_choice("mask", rows)
        return rows if own is None else self.narrowed(rows, IN_OBSERVATION, own, batch_shape)
