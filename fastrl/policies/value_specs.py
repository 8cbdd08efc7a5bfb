"""The shapes of the networks that estimate values beside a policy."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from fastrl.envs.spaces import only_parts
from fastrl.networks.encoder import Encoder
from fastrl.networks.own import NetworkFunction, joint_layers, torso_of
from fastrl.networks.spec import NetworkSpec
from fastrl.networks.torso import Kind, Part, Torso
from fastrl.policies.images import Image
from fastrl.policies.inputs import followed_by, parts_of, spans_of


class ValueShape(NamedTuple):
    """How a value network differs from the policy's. None is no difference."""

    hidden: tuple[int, ...] | None = None
    network: NetworkFunction | None = None
    keys: tuple[str, ...] | None = None  # the parts that it sees; None means all


def _own_torso(policy: NetworkSpec, shape: ValueShape, parts: list[Part], sees_the_same: bool) -> Torso | None:
    if shape.network:
        return torso_of("value_network", shape.network, parts)
    if shape.hidden is not None or policy.torso is None:
        return None
    assert policy.torso.source
    if sees_the_same and parts[-1].stop == policy.torso.inputs:
        return policy.torso
    return torso_of("network, as the value network,", policy.torso.source.function, parts)


def value_spec(
    policy: NetworkSpec, space: Space, images: Sequence[Image], shape: ValueShape, summary: int = 0, actions: int = 0
) -> NetworkSpec:
    """A network with one output. Its inputs are the policy's, which begin with an observation and its `images`.

    A critic's go on with a `summary` of the past and the `actions`, of those sizes. It has no memory of its own.
    """
    only_parts(space, shape.keys, "value_keys")
    whole = parts_of(space, images)
    parts = parts_of(space, images, shape.keys)
    seen: Any = tuple(part.shape for part in parts if part.kind is Kind.IMAGE)
    encoder = dataclasses.replace(policy.encoder, images=seen) if policy.encoder and seen else None
    further = policy.inputs - whole[-1].stop
    spans = spans_of(parts, whole, further + summary + actions)
    for name, size in (("memory", summary), ("action", actions)):
        if size and not further:
            parts = followed_by(parts, name, size, Kind.CRITICS)

    spec = dataclasses.replace(policy, inputs=policy.inputs + summary + actions, outputs=1, log_stds=0)
    if actions:
        spec = dataclasses.replace(spec, recurrent=None, recurrent_size=0)
    torso = _own_torso(policy, shape, parts, spans == policy.spans)
    if torso is None:
        hidden = policy.hidden if shape.hidden is None else shape.hidden
        return dataclasses.replace(spec, hidden=hidden, encoder=encoder, torso=None, spans=spans)
    encoder = Encoder(encoder.images, (), 0) if encoder else None
    spec = dataclasses.replace(spec, hidden=(), encoder=encoder, torso=torso, spans=spans)
    return dataclasses.replace(spec, hidden=joint_layers(torso, spec.seen))
