"""Allocates what the engines fill."""

from typing import Any

import numpy as np

from fastrl._base import checks
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.policies.actor import Actor


def new_batch(actor: Actor, steps: int, num_envs: int, observation_dtype: Any, mask_size: int = 0) -> Batch:
    row_bytes = (
        2 * actor.spec.inputs * np.dtype(observation_dtype).itemsize + 4 * actor.action_size + 2 * mask_size + 32
    )
    checks.fits_in_memory(f"a batch of {steps} steps from {num_envs} environments", steps * num_envs * row_bytes)
    shape = (steps, num_envs)
    return Batch(
        observations=np.empty((*shape, actor.spec.inputs), observation_dtype),
        samples=np.empty((*shape, actor.action_size), np.float32),
        log_probs=np.empty(shape, np.float32),
        rewards=np.empty(shape),
        next_observations=np.empty((*shape, actor.spec.inputs), observation_dtype),
        terminated=np.empty(shape, bool),
        truncated=np.empty(shape, bool),
        valid=np.ones(shape, bool),
        episode_steps=np.empty(shape, np.int64),
        episode_returns=np.empty(shape),
        masks=np.empty((*shape, mask_size), bool),
        next_masks=np.empty((*shape, mask_size), bool),
    )


def new_outcomes(actor: Actor, population: Population) -> Outcomes:
    count = len(population.offsets)
    shape = (count if population.observed.any() else 0, actor.spec.inputs)
    checks.fits_in_memory(f"the statistics of {count} episodes", 16 * shape[0] * shape[1])
    return Outcomes(np.zeros(count), np.zeros(count, np.int64), np.zeros(shape), np.zeros(shape))


def unperturbed(actor: Actor, streams: np.ndarray) -> Population:
    """The actor's own weights, once for each row of `streams`."""
    count = len(streams)
    offsets, sigmas, observed = np.zeros(count, np.int64), np.zeros(count, np.float32), np.zeros(count, bool)
    return Population(actor.weights, actor.weights, offsets, sigmas, streams, observed)
