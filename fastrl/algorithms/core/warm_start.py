"""Starting a run from an existing policy."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from fastrl.algorithms.core.settings import Settings
from fastrl.arrays import RunningStats
from fastrl.policies.policy import Policy, actor_of, architecture_of, check_fits
from fastrl.storage.checkpoints import load_policy

# How many observations the old statistics count for, so that the first batch does not replace them.
INHERITED_COUNT = 1e5


def policy_named_by(initial_policy: Any) -> Policy | None:
    named = Settings(initial_policy=initial_policy).initial_policy
    return load_policy(named) if isinstance(named, str) else named


def _shape_of(policy: Policy) -> dict[str, Any]:
    return {name: value for name, value in architecture_of(policy).items() if name != "log_std"}


def settings_of(policy: Policy | None, names: Collection[str]) -> dict[str, Any]:
    """The settings under which a new agent acts as `policy` does."""
    if policy is None:
        return {}
    clip = actor_of(policy).scaling.clip
    scaling = {"observation_clip": clip} if math.isfinite(clip) else {"normalize_observations": False}
    return {name: value for name, value in {**_shape_of(policy), **scaling}.items() if name in names}


def require_same_architecture(given: Policy, own: Policy, ignored: Collection[str] = ()) -> None:
    theirs = architecture_of(given)
    for name, value in architecture_of(own).items():
        if name not in ignored and theirs[name] != value:
            raise ValueError(f"the given policy has {name}={theirs[name]!r}, but this agent has {value!r}")


def transfer(initial: Policy, fresh: Policy, stats: RunningStats) -> Policy:
    """`fresh` with the weights and observation statistics of `initial`, which also go into `stats`."""
    check_fits(initial, fresh.observation_space, fresh.action_space)
    require_same_architecture(initial, fresh, ignored=("log_std", "clip_actions"))
    old = initial.named_weights
    weights = np.concatenate([old.get(name, new).ravel() for name, new in fresh.named_weights.items()])
    mean, std, clip = initial.observation_mean, initial.observation_std, actor_of(initial).scaling.clip
    stats.merge_moments([INHERITED_COUNT], [mean], [INHERITED_COUNT * std.astype(np.float64) ** 2])
    return fresh.with_weights(weights).with_observation_stats(mean, std, clip=None if math.isinf(clip) else clip)
