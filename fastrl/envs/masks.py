"""Action masks: a flag for each choice of each entry of a discrete action, entry after entry.

Rows have the parts of a Dict sorted by name, as flat actions do. A user's flat mask has them in the space's order. A
mask that is a dict may leave parts out, and a tuple may leave out all the parts that have no choices.

The method `action_masks()` may be on any wrapper or on a vector. It is called after each reset, and after each step
that does not terminate. A vector of subprocesses is asked after every step.

A mask cannot be followed if it has an unknown form, if the actions are a Box, or if it leaves an entry no choice while
the episode goes on. That is an error in the argument `mask`, in the info for Discrete and MultiDiscrete actions, and
anywhere for a Dict, a Tuple or several agents. Elsewhere the mask is left out with a warning.
"""

import math
import reprlib
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.values import as_array
from fastrl.envs.spaces import Observation, children_of, choices_of, has_parts, numeric, sorted_children

# Flags, or for a Dict or a Tuple a dict or a tuple of masks.
Mask = Any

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
    """Its size is 0 for spaces that take no masks. It is always `strict` for a Dict or a Tuple."""

    def __init__(self, space: Space, strict: bool = False) -> None:
        self._space = space
        self.is_strict = strict or has_parts(space)
        self._parts = {key: MaskCodec(part) for key, part in sorted_children(space).items()}
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            self._counts, self._firsts = choices_of(space)
        else:
            none = np.zeros(0, np.int64)
            self._counts = np.concatenate([none, *(part._counts for part in self._parts.values())])
            self._firsts = np.concatenate([none, *(part._firsts for part in self._parts.values())])
        self._starts = np.cumsum(self._counts) - self._counts
        self.size = int(self._counts.sum())

    @property
    def edges(self) -> tuple[int, ...]:
        """Between the flags of one entry and the next."""
        return *self._starts.tolist(), self.size

    def rows(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """One mask for each row, or one for all, as flat flags or in the form that the space's `sample` takes."""
        array = self.arranged(name, mask, batch_shape)
        flags = array == 1
        if array.dtype != bool and (flags != array).any():
            raise ValueError(f"{name} must hold only 0 and 1, got {array[flags != array][0]}")
        rows = np.empty((*batch_shape, self.size), bool)
        rows[:] = flags
        return rows.reshape(math.prod(batch_shape), self.size)

    def arranged(self, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """The mask's numbers, whatever they are, in the order of a row."""
        if self._parts and self._is_by_part(mask):
            return self._of_parts(name, self._named_parts(name, mask), batch_shape)
        if not self.size:
            raise ValueError(f"{name} needs a Discrete, MultiDiscrete or MultiBinary action space, got {self._space}")
        array = numeric(name, mask) if self._parts else self._flat(name, mask, batch_shape)
        if array.shape not in ((self.size,), (*batch_shape, self.size)):
            raise ValueError(f"{name} has shape {array.shape}, expected {(*batch_shape, self.size)}")
        if not self._parts:
            return array
        return self._of_parts(name, self._split(array, list(children_of(self._space))), batch_shape)

    def _is_by_part(self, mask: object) -> bool:
        if not isinstance(mask, tuple | list):
            return isinstance(mask, Mapping)
        array = as_array(mask)
        if array is None:
            return True
        # A list may also be a batch of flat masks.
        return array.ndim > 1 and (isinstance(mask, tuple) or array.shape[-1] != self.size)

    def _named_parts(self, name: str, mask: Mask) -> Mapping[Hashable, object]:
        """Parts may be left out of a dict, and those that take no mask may all be left out of a tuple."""
        keys = list(children_of(self._space))
        if isinstance(self._space, spaces.Dict):
            if isinstance(mask, Mapping) and mask.keys() <= self._parts.keys():
                return mask
            got = f"the parts {list(mask)}" if isinstance(mask, Mapping) else reprlib.repr(mask)
            raise ValueError(f"{name} must be flat, or a dict with parts among {keys}; got {got}")
        for listed in (keys, [key for key in keys if self._parts[key].size]):
            if not isinstance(mask, Mapping) and len(mask) == len(listed):
                return dict(zip(listed, mask, strict=True))
        raise ValueError(f"{name} must be flat, or a tuple of {len(keys)} parts; got {reprlib.repr(mask)}")

    def _of_parts(self, name: str, given: Mapping[Hashable, object], batch_shape: tuple[int, ...]) -> np.ndarray:
        arrays = []
        for key, part in self._parts.items():
            mask = given.get(key)
            array = True if mask is None else part.arranged(f"{name}[{key!r}]", mask, batch_shape)
            arrays.append(np.broadcast_to(array, (*batch_shape, part.size)))
        return np.concatenate(arrays, axis=-1)

    def _split(self, flags: np.ndarray, order: list[Hashable]) -> dict[Hashable, np.ndarray]:
        """The flags of each part that has any."""
        keys = [key for key in order if self._parts[key].size]
        ends = np.cumsum([self._parts[key].size for key in keys])
        return dict(zip(keys, np.split(flags, ends[:-1], axis=-1), strict=True))

    def by_part(self, rows: np.ndarray, batch_shape: tuple[int, ...]) -> Mask:
        """Rows as a mask for `rows` to read, which means the same in whichever order a Dict has its parts."""
        if not self._parts:
            return rows.reshape(*batch_shape, self.size)
        split = self._split(rows, list(self._parts))
        parts = {key: self._parts[key].by_part(flags, batch_shape) for key, flags in split.items()}
        return parts if isinstance(self._space, spaces.Dict) else tuple(parts.values())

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
            how = f", by leaving action{self._blocked_part(rows[blocked][:1])} no choice" if self._parts else ""
            raise ValueError(f"{name} forbids every action{where}{how}; at least one must be allowed")

    def _blocked_part(self, row: np.ndarray) -> str:
        for key, flags in self._split(row, list(self._parts)).items() if self._parts else ():
            if self._parts[key].blocked(flags)[0]:
                return f"[{key!r}]{self._parts[key]._blocked_part(flags)}"
        return ""

    def allows(self, rows: np.ndarray, actions: np.ndarray) -> bool:
        """Whether each row allows its flat action, which is in the space."""
        choices = actions[:, : len(self._starts)].astype(np.int64) - self._firsts
        return bool(np.take_along_axis(rows, self._starts + choices, axis=1).all())

    def first_allowed(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the discrete entries of an action that it allows."""
        entries = np.split(rows, self._starts[1:], axis=1)
        return np.column_stack([flags.argmax(axis=1) for flags in entries]) + self._firsts

    def narrowed(self, rows: np.ndarray, name: str, mask: object, batch_shape: tuple[int, ...]) -> np.ndarray:
        """What both `rows` and `mask` allow. A faulty mask is an error if the codec is strict, and else warned of."""
        try:
            both = rows & self.rows(name, mask, batch_shape)
            self.require_a_choice(name, both)
        except (TypeError, ValueError) as error:
            if self.is_strict:
                raise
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
