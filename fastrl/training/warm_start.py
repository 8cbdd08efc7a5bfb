"""Starting a run from an existing policy."""

import dataclasses
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastrl._base.treefile import Tree
from fastrl.arrays import RunningStats
from fastrl.envs.games.agents import concerning
from fastrl.envs.spaces import action_layout, layout
from fastrl.networks.spec import act_alike
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.growth import grown_weights, require_room
from fastrl.policies.guidance import Guide
from fastrl.policies.policy import Policy, actor_of, architecture_of, check_fits, single_policy
from fastrl.policies.team import TeamPolicy, shared_policies, with_shared
from fastrl.policies.variants import widened, with_torso
from fastrl.storage.checkpoints import load_policy
from fastrl.training.settings import policy_or_path

# How many observations the old statistics count for, so that the first batch does not replace them.
INHERITED_COUNT = 1e5
NEW_INPUT_STD = 0.001
_FREE = ("initial_log_std", "clip_actions", "keys")


def policy_named_by(initial_policy: object) -> Policy | None:
    if initial_policy is None:
        return None
    named = policy_or_path("initial_policy", initial_policy)
    return load_policy(named) if isinstance(named, str) else named


def _shape_of(policy: Policy) -> Tree:
    shape = architecture_of(policy)
    del shape["initial_log_std"]
    return shape | {"policy_keys": shape.pop("keys")}


def settings_of(policy: Policy | None, declared: Mapping[str, dataclasses.Field]) -> Tree:
    """Those of the `declared` settings under which a new agent acts as `policy` does."""
    if policy is None:
        return {}
    clip = actor_of(policy).scaling.clip
    scaling: Tree = {"observation_clip": clip} if math.isfinite(clip) else {"normalize_observations": False}
    least_std = float(policy.observation_std.min())
    floor: Any = declared["min_observation_std"].default
    # Statistics that were held at this very floor have been rounded to float32.
    if math.isfinite(clip) and least_std < np.float32(floor).item():
        scaling["min_observation_std"] = least_std
    return {name: value for name, value in {**_shape_of(policy), **scaling}.items() if name in declared}


def _are_same(name: str, first: Any, second: Any) -> bool:
    return act_alike(first, second) if name == "network" else first == second


def require_same_architecture(given: Policy, own: Policy, ignored: Collection[str] = ()) -> None:
    theirs = architecture_of(given)
    for name, value in architecture_of(own).items():
        if name == "network" and value and theirs[name] and not act_alike(theirs[name], value):
            raise ValueError(f"the given policy has another network, {theirs[name]}, than this agent's {value}")
        if name not in ignored and not _are_same(name, theirs[name], value):
            raise ValueError(f"the given policy has {name}={theirs[name]!r}, but this agent has {value!r}")


def has_same_shape(given: Policy, own: Policy) -> bool:
    same_observations = layout(given.observation_space) == layout(own.observation_space)
    same_actions = action_layout(given.action_space) == action_layout(own.action_space)
    theirs = architecture_of(given)
    same_parts = all(_are_same(name, theirs[name], value) for name, value in architecture_of(own).items())
    return same_observations and same_actions and same_parts


def _team_in_place_of(own: TeamPolicy, given: Policy) -> TeamPolicy:
    if not isinstance(given, TeamPolicy) or given.agents != own.agents:
        theirs = f"the agents {reprlib.repr(given.agents)}" if isinstance(given, TeamPolicy) else "one agent"
        raise ValueError(f"the given policy has {theirs}, but the environment has {reprlib.repr(own.agents)}")
    networks = []
    for ours, stored in zip(shared_policies(own), shared_policies(given), strict=False):
        with concerning(ours.agents[0]):
            check_fits(stored.policy, ours.policy.observation_space, ours.policy.action_space)
            if (stored.agents, len(stored.biases)) != (ours.agents, len(ours.biases)):
                raise ValueError("the given policy shares its network in another way than this agent's")
            networks.append(dataclasses.replace(stored, policy=in_place_of(ours.policy, stored.policy)))
    return with_shared(own, networks)


def in_place_of(own: Policy, given: Policy) -> Policy:
    """A stored policy, provided that it is like an agent's own. It gets the code that that one has."""
    if isinstance(own, TeamPolicy):
        return _team_in_place_of(own, given)
    if isinstance(own, CodedPolicy):
        same_levels = isinstance(given, CodedPolicy) and given.intervals == own.intervals
        if not (same_levels and all(map(has_same_shape, given.levels, own.levels))):  # type: ignore[attr-defined]
            raise ValueError(f"the given policy's levels are not like this agent's: {given}, against {own}")
        lowest, *above = given.levels  # type: ignore[attr-defined]
        return CodedPolicy([with_torso(lowest, actor_of(own).spec.torso), *above], own.intervals)
    require_same_architecture(given, own)
    given = widened(with_torso(given, actor_of(own).spec.torso), own.observation_space, actor_of(own).images)
    guide = actor_of(own).extend
    return given.with_expert(guide.expert) if isinstance(guide, Guide) else given


def inherit_statistics(policy: Policy, stats: RunningStats) -> None:
    squared_deviations = INHERITED_COUNT * policy.observation_std.astype(np.float64) ** 2
    stats.merge_moments([INHERITED_COUNT], [policy.observation_mean], [squared_deviations])


def transfer(initial: Policy, fresh: Policy, grow: bool = False) -> Policy:
    """`fresh` with the weights and observation statistics of `initial`."""
    initial = single_policy(initial)
    if isinstance(initial, CodedPolicy) and not isinstance(fresh, CodedPolicy):
        raise ValueError("initial_policy takes a code; give initial_policy.with_code(code), or use InfoGAIL or HGAIL")
    if grow:
        require_same_architecture(initial, fresh, ignored=(*_FREE, "hidden"))
        require_room(initial, fresh)
    else:
        try:
            check_fits(initial, fresh.observation_space, fresh.action_space)
            require_same_architecture(initial, fresh, ignored=_FREE)
        except ValueError as error:
            raise ValueError(f"{error} (grow_policy takes a smaller policy into a larger one)") from None
    weights = grown_weights(actor_of(initial), actor_of(fresh))
    new_inputs = 0, len(fresh.observation_mean) - len(initial.observation_mean)
    mean = np.pad(initial.observation_mean, new_inputs)
    std = np.pad(initial.observation_std, new_inputs, constant_values=NEW_INPUT_STD)
    clip = actor_of(initial).scaling.clip
    return fresh.with_weights(weights).with_observation_stats(mean, std, clip=None if math.isinf(clip) else clip)
