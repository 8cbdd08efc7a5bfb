"""From a network's outputs to the likeliest action."""

import math
from collections.abc import Iterator

import numpy as np
from gymnasium import Space, spaces

from fastrl._ext import heads as kernels
from fastrl._ext.heads import Head
from fastrl.envs.spaces import ActionCodec, Keys, children_of, path_of
from fastrl.export.graph import Port, Tensor, apply, clip, join, reduce, where
from fastrl.policies.exporting.masks import by_entry
from fastrl.policies.exporting.observations import described, require_exact
from fastrl.policies.heads import halves, is_mixed


def samples_of(head: Head, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
    """For each entry, the index of its best choice, or its value on the scale where the bounds are -1 and 1."""
    if is_mixed(head):
        choices, box = halves(head)
        return join([samples_of(choices, outputs, allowed), samples_of(box, outputs[choices.edges[-1] :])])
    outputs = outputs[: head.edges[-1]]
    if head.kind != kernels.CHOICES:
        return apply("tanh", outputs) if head.kind >= kernels.TANH else outputs
    if allowed:
        outputs = join([where(allowed, outputs[: allowed.size], -math.inf), outputs[allowed.size :]])
    return reduce("argmax", outputs[by_entry(head.edges)]).reshape(-1)


def _within(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounded inwards to float32, so that a clipped action belongs to a float64 space too."""
    with np.errstate(over="ignore"):
        near_low = low.astype(np.float32)
        near_high = high.astype(np.float32)
        inner_low = np.where(near_low < low, np.nextafter(near_low, np.inf), near_low)
        inner_high = np.where(near_high > high, np.nextafter(near_high, -np.inf), near_high)
    has_room = inner_low <= inner_high
    return np.where(has_room, inner_low, near_low), np.where(has_room, inner_high, near_high)


def actions_of(head: Head, samples: Tensor) -> Tensor:
    """As `heads.to_actions`."""
    if is_mixed(head):
        choices, box = halves(head)
        return join([actions_of(choices, samples[: head.discrete]), actions_of(box, samples[head.discrete :])])
    table = head.table
    if head.kind != kernels.CHOICES:
        values = samples * table[kernels.RADIUS] + table[kernels.CENTER]
        return clip(values, *_within(table[kernels.LOW], table[kernels.HIGH]))
    parts = [samples[: head.discrete] + table[0, head.edges[: head.discrete]]] if head.discrete else []
    if head.discrete < samples.size:
        bins = table[0, by_entry(head.edges[head.discrete :])]
        bins = bins.clip(*_within(bins.min(axis=1, keepdims=True), bins.max(axis=1, keepdims=True)))
        is_chosen = apply("equal", samples[head.discrete :, None], np.arange(bins.shape[1]))
        parts.append(reduce("sum", where(is_chosen, bins, 0.0)))
    return join(parts)


def _keys_in_order(space: Space, keys: Keys = ()) -> Iterator[Keys]:
    if not (parts := children_of(space)):
        yield keys
    for key, part in parts.items():
        yield from _keys_in_order(part, (*keys, key))


def ports_of(codec: ActionCodec, actions: Tensor) -> list[Port]:
    """The parts of a flat action, in the order in which the space lists them."""
    leaves = {leaf.keys: leaf for leaf in codec.leaves}
    ports = []
    for keys in _keys_in_order(codec.space):
        space = leaves[keys].space
        name = f"action{path_of(keys)}"
        x = actions[leaves[keys].columns]
        is_integer = not np.issubdtype(space.dtype, np.floating)
        if not isinstance(space, spaces.Box):
            require_exact(name, space)
        elif is_integer:
            x = apply("round", x)
        shaped = x.reshape(*leaves[keys].shape)
        ports.append(Port("/".join(map(str, ["action", *keys])), described(name, space), shaped, is_integer))
    return ports
