"""Which choices an exported policy may take: those that the caller's mask and the observation's own both allow."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from fastrl.envs.masks import IN_OBSERVATION, MASK_KEY, MaskCodec, warn_of_unused
from fastrl.envs.spaces import nested
from fastrl.export.graph import Tensor, any_of, apply, constant, join, reduce, where
from fastrl.policies.exporting.observations import Observation


class Allowed(NamedTuple):
    flags: Tensor
    is_faulty: Tensor


def by_entry(edges: np.ndarray) -> np.ndarray:
    """A row of indices for each entry's choices. A short row repeats its last, which then never wins."""
    return np.minimum(edges[:-1, None] + np.arange(np.diff(edges).max()), edges[1:, None] - 1)


def _is_blocked(codec: MaskCodec, flags: Tensor) -> Tensor:
    return apply("equal", reduce("max", flags[by_entry(np.array(codec.edges))]), 0.0)


def _is_no_flag(x: Tensor) -> Tensor:
    return apply("not_equal", x, 0.0) * apply("not_equal", x, 1.0)


def _observed(codec: MaskCodec, observation: Observation) -> Allowed:
    """The codec knows every form of a mask, so it is shown trial masks to learn where each flag comes from."""
    assert isinstance(observation.space, spaces.Dict)
    space = observation.space[MASK_KEY]
    parts = {keys[1:]: x for keys, x in observation.parts.items() if keys[0] == MASK_KEY}
    numbers = join(parts.values())
    ends = np.cumsum([x.size for x in parts.values()])

    def flags_of(trial: np.ndarray) -> np.ndarray:
        pieces = zip(parts.items(), np.split(trial, ends[:-1]), strict=True)
        mask = nested(space, {keys: piece.reshape(x.shape) for (keys, x), piece in pieces})
        return codec.arranged(IN_OBSERVATION, mask, ()).astype(np.int64)

    of_zeros, of_ones, of_twos = (flags_of(np.full(numbers.size, number)) for number in range(3))
    bits = range(numbers.size.bit_length())
    sources = sum((flags_of(np.arange(numbers.size) >> bit & 1) ^ of_zeros) << bit for bit in bits)
    x = numbers[sources]
    is_given = of_zeros != of_ones
    # A mask for MultiBinary forces a bit with 0 or 1, and leaves it open with 2.
    flags = apply("not_equal", x, np.where(is_given, of_zeros, np.nan))
    faults = _is_no_flag(x) * apply("not_equal", x, np.where(of_twos == 1, 2, np.nan)) * is_given
    return Allowed(flags, faults)


def allowed_by(codec: MaskCodec, mask: Tensor | None, observation: Observation) -> Allowed | None:
    """As `MaskCodec.for_query`. None where there is no mask."""
    observed = None
    if any(keys[:1] == (MASK_KEY,) for keys in observation.parts):
        try:
            observed = _observed(codec, observation)
        except (TypeError, ValueError) as error:
            if codec.is_strict:
                raise ValueError(f"cannot export a policy whose observation has an unusable mask: {error}") from None
            warn_of_unused(error)
    if mask:
        flags = mask[codec.arranged("mask", np.arange(codec.size), ())]
        is_faulty = any_of(_is_no_flag(flags), _is_blocked(codec, flags))
    elif observed:
        flags = constant(np.ones(codec.size))
        is_faulty = constant([0.0])
    else:
        return None
    if observed is None:
        return Allowed(flags, is_faulty)
    both = flags * observed.flags
    is_unusable = any_of(observed.is_faulty, _is_blocked(codec, both))
    if codec.is_strict:
        return Allowed(both, any_of(is_faulty, is_unusable))
    return Allowed(where(is_unusable, flags, both), is_faulty)
