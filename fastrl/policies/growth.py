"""A policy inside a wider one, which acts as it does.

Each old array fills the leading corner of the new one. A new discrete choice starts below the mean score of the old
ones, so it is tried only while exploring. New inputs get a mean of 0 and a deviation of 0.001, or
`min_observation_std`. The statistics then count as 100,000 observations.

The number of layers, the activation and the action head, with its number of bins, must stay the same. So must Dict and
Tuple actions. Policies with memory, images or an expert cannot grow, and InfoGAIL and HGAIL lack the setting.
"""

import math

import numpy as np
from gymnasium.spaces import Box

from fastrl._ext.heads import CHOICES
from fastrl.envs.spaces import action_layout, has_parts
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, actor_of

# What a new unit of a normalised layer hands its activation. Above 0, so that every activation has a slope there.
_RESTING_INPUT = 0.5
# How far a new choice's score lies below the mean of the old ones.
_NEW_CHOICE_GAP = 1.0


def require_room(smaller: Policy, larger: Policy) -> None:
    """Refuse a policy whose arrays would not keep their meaning in the leading corners of the larger one's."""
    old = actor_of(smaller)
    new = actor_of(larger)
    if new.spec.recurrent or new.spec.encoder or new.spec.torso or new.extend:
        raise ValueError("grow_policy needs a policy without memory, images, an expert or a network of your own")
    if len(old.spec.hidden) != len(new.spec.hidden):
        raise ValueError(
            f"grow_policy keeps the number of layers, but hidden={old.spec.hidden} becomes {new.spec.hidden}"
        )
    for name, shape in old.spec.shapes.items():
        if np.greater(shape, room := new.spec.shapes.get(name, shape)).any():
            raise ValueError(f"grow_policy cannot shrink {name} from {shape} to {room}")
    same_kind = isinstance(smaller.action_space, Box) == isinstance(larger.action_space, Box)
    if has_parts(smaller.action_space) or has_parts(larger.action_space):
        same_kind = action_layout(smaller.action_space) == action_layout(larger.action_space)
    starts = old.head.edges[:-1]
    has_more_outputs = old.spec.outputs > old.head.edges[-1]
    in_place = np.array_equal(starts, new.head.edges[: len(starts)]) and old.action_size <= new.action_size
    if not (same_kind and in_place) or (has_more_outputs and old.spec.outputs != new.spec.outputs):
        raise ValueError(
            f"grow_policy would scramble the outputs between {smaller.action_space} and {larger.action_space}"
        )


def _follow_mean(weights: np.ndarray, biases: np.ndarray, old: slice, new: slice) -> None:
    """Makes the `new` outputs of a layer equal the mean of the `old` ones."""
    weights[:, new] = weights[:, old].mean(axis=1, keepdims=True)
    biases[new] = biases[old].mean()


def _keep_normalisation(parts: dict[str, np.ndarray], layer: str, units: int) -> None:
    """New units at the mean leave it alone, and stretching makes up for the variance that they dilute."""
    weights, biases, gains, shifts = (parts[f"{layer}/{kind}"] for kind in ("w", "b", "gain", "shift"))
    _follow_mean(weights, biases, slice(units), slice(units, None))
    stretch = math.sqrt(len(biases) / units)
    weights *= stretch
    biases *= stretch
    gains[:units] /= stretch
    shifts[units:] = _RESTING_INPUT


def grown_weights(small: Actor, large: Actor) -> np.ndarray:
    """The larger actor's, with the smaller one's in their leading corners, and with no say for what is new.

    New units keep their random inputs, so the weights that lead out of them have a gradient at once. After a layer norm
    they must start out constant instead. There they keep their random outputs, which the next biases cancel.
    """
    flat = large.weights.copy()
    new = large.spec.named(flat)
    old = small.spec.named(small.weights)
    for name in old.keys() & new.keys():
        new[name][tuple(map(slice, old[name].shape))] = old[name]

    resting_output = math.tanh(_RESTING_INPUT) if large.spec.activation == "tanh" else _RESTING_INPUT
    follows_constants = False
    for layer in large.spec.layers:
        weights = new[f"{layer.name}/w"]
        *_, inputs, units = old[f"{layer.name}/w"].shape
        from_new = weights[..., inputs:, :units]
        if follows_constants:
            new[f"{layer.name}/b"][:units] -= resting_output * from_new.sum(axis=0)
        else:
            from_new[:] = 0
        follows_constants = layer.normalised and units < weights.shape[-1]
        if follows_constants:
            _keep_normalisation(new, layer.name, units)

    if small.head.kind == CHOICES:  # Only the last entry can have gained choices.
        start, stop = small.head.edges[-2:]
        added = slice(stop, large.head.edges[small.action_size])
        _follow_mean(new["out/w"], new["out/b"], slice(start, stop), added)
        new["out/b"][added] -= _NEW_CHOICE_GAP
    return flat
