"""Plays a policy and keeps what it saw and did, as demonstrations."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import Space

from fastrl._base import checks, seeds
from fastrl.envs.layout import decoded
from fastrl.envs.masks import MaskCodec
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.envs.spaces import ActionCodec, Observation, ObservationCodec
from fastrl.envs.steppers import Stepper
from fastrl.policies.policy import Policy, check_fits
from fastrl.rollouts.evaluation import checked_policy, observe_as
from fastrl.rollouts.stepped_engine import ENDLESS_EPISODE_STEPS
from fastrl.storage.demonstrations.steps import MASKS, NEXT_MASKS, Demonstrations

# Fixed, so that sampled actions do not depend on the number of workers.
_NUM_ENVS = 16


def _decoded(space: Space, rows: np.ndarray) -> Observation:
    return decoded(space, rows, wide=np.float32)  # As the policy saw them.


def _wave(
    stepper: Stepper, policy: Policy, reset_seeds: list[int], rng: np.random.Generator | None, limit: int
) -> Iterator[dict[str, np.ndarray]]:
    """An episode for each seed, side by side. Yields each step's rows of the environments that still play.

    Only the episodes that end in it have a row of "finals".
    """
    rows, masks = stepper.reset(reset_seeds)
    active = np.arange(stepper.num_envs) < len(reset_seeds)
    codec = ActionCodec(policy.action_space)
    mask_codec = MaskCodec(policy.action_space)
    state = None
    sent = np.zeros((stepper.num_envs, codec.size))
    for age in itertools.count(1):
        envs = np.flatnonzero(active)
        seen = rows[active]
        allowed = masks[active]
        mask = None if allowed.all() else mask_codec.by_part(allowed, envs.shape)
        actions, state = policy.step(_decoded(stepper.observation_space, seen), state, rng=rng, mask=mask)
        sent[active] = codec.encode(actions, envs.shape)
        sent[~active] = sent[envs[0]]  # A vector environment steps these too.
        step = stepper.step(sent, active)
        terminated = step.terminated[active]
        truncated = step.truncated[active] | (age == limit)
        goes_on = ~(terminated | truncated)
        yield {
            "envs": envs,
            "observations": seen,
            "actions": sent[active],
            "rewards": step.rewards[active],
            "terminated": terminated,
            "truncated": truncated,
            MASKS: allowed,
            NEXT_MASKS: step.successor_masks[active],
            "finals": step.successors[envs[~goes_on]],
        }
        active[envs] = goes_on
        if not goes_on.any():
            return
        rows = step.observations
        masks = step.masks
        state = state[goes_on]


def record_demonstrations(
    policy: Policy,
    env: EnvLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    engine: str = "auto",
    workers: int = 0,
) -> Demonstrations:
    """Whole episodes of a policy, on seeds that neither training nor evaluation uses.

    They have final observations and the extras "rewards", "terminated" and "truncated", and where the environment
    forbids any action, "action_masks" and "next_action_masks". `max_episode_steps` cuts episodes short.
    """
    checked_policy(policy)
    count = checks.integer("episodes", episodes, 1)
    seed = seeds.check_seed(seed)
    rng = None if checks.boolean("deterministic", deterministic) else seeds.generator(seed, "demonstrated actions")
    limit = ENDLESS_EPISODE_STEPS if max_episode_steps is None else max_episode_steps
    limit = checks.integer("max_episode_steps", limit, 1)
    # The steps are held, joined and put in order, and then copied.
    action_bytes = 8 * ActionCodec(policy.action_space).size + 2 * MaskCodec(policy.action_space).size
    row_bytes = 4 * (4 * ObservationCodec(policy.observation_space).size + action_bytes + 18)
    checks.fits_in_memory(f"episodes={count}", count * row_bytes)
    reset_seeds = seeds.generator(seed, "demonstrations").integers(2**30, size=count)
    source = EnvSource(env, env_kwargs, engine, workers)
    observe_as(policy, source)
    width = source.check_num_envs(source.fixed_num_envs or min(count, _NUM_ENVS))
    steps = []
    rows = 0
    stepper = source.open(width)
    with contextlib.closing(stepper):
        check_fits(policy, *stepper.spaces)
        for first in range(0, count, width):
            for step in _wave(stepper, policy, reset_seeds[first : first + width].tolist(), rng, limit):
                steps.append(step | {"envs": first + step["envs"]})
                rows += len(step["envs"])
                if len(steps) % 256 == 0:
                    checks.fits_in_memory(f"episodes={count}", rows * row_bytes)
    columns = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    owners = columns.pop("envs")
    if max_episode_steps is None and np.bincount(owners).max() == limit:
        warnings.warn(f"an episode was cut after {limit:,} steps; set max_episode_steps", stacklevel=2)
    finals = columns.pop("finals")[np.argsort(owners[columns["terminated"] | columns["truncated"]])]
    order = np.argsort(owners, kind="stable")
    columns = {name: column[order] for name, column in columns.items()}
    masks = {name: columns.pop(name) for name in (MASKS, NEXT_MASKS)}
    if not all(flags.all() for flags in masks.values()):
        columns |= {name: MaskCodec(policy.action_space).by_part(flags, owners.shape) for name, flags in masks.items()}
    observations = _decoded(stepper.observation_space, columns.pop("observations"))
    return Demonstrations(
        observations,
        ActionCodec(policy.action_space).decode(columns.pop("actions"), owners.shape),
        lengths=np.bincount(owners),
        extras=columns,
        final_observations=_decoded(stepper.observation_space, finals),
    )
