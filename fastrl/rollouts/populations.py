"""Makes and cuts up the populations that engines play, and their outcomes."""

import numpy as np
from gymnasium import Space

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._ext.rollout import Outcomes, Population
from fastrl.arrays import NoiseTable
from fastrl.envs.spaces import boxes_of
from fastrl.policies.actor import Actor
from fastrl.rollouts.low_rank import LowRank

PER_EPISODE = ("offsets", "sigmas", "streams", "observed")


def new_outcomes(actor: Actor, population: Population) -> Outcomes:
    count = len(population.offsets)
    shape = (count if population.observed.any() else 0, actor.spec.inputs)
    checks.fits_in_memory(f"the statistics of {count} episodes", 16 * shape[0] * shape[1])
    lengths, signs = np.zeros((2, count), np.int64)
    return Outcomes(np.zeros(count), lengths, signs, np.zeros(shape), np.zeros(shape))


def only_observed(outcomes: Outcomes, population: Population) -> Outcomes:
    rows = np.flatnonzero(population.observed)
    return outcomes._replace(means=outcomes.means[rows], squared_deviations=outcomes.squared_deviations[rows])


def with_noise_array(population: Population) -> Population:
    noise = population.noise
    return population._replace(noise=noise.noise) if isinstance(noise, NoiseTable) else population


def perturbation_of(actor: Actor, population: Population, member: int) -> np.ndarray:
    """It starts with a number for each of the actor's weights. The population's noise is an array."""
    offset = population.offsets[member]
    if population.rank:
        return LowRank(actor, population.rank).perturbation(population.noise, offset)
    return population.noise[offset:]


def require_float_actions(noise: float, actions: Space) -> None:
    boxes = boxes_of(actions)
    if noise and not (boxes and all(np.issubdtype(box.dtype, np.floating) for box in boxes)):
        raise ValueError(f"action_noise_std needs a Box of floats for the actions, got {actions}")


def members_of(population: Population, rows: slice) -> Population:
    return population._replace(**{name: getattr(population, name)[rows] for name in PER_EPISODE})


def from_vectors(vectors: np.ndarray, streams: np.ndarray) -> Population:
    """Each row of weights, for an equal run of the rows of `streams`."""
    rows, size = vectors.shape
    count = len(streams)
    offsets = size * np.arange(rows).repeat(count // rows)
    ones = np.ones(count, np.float32)
    center = frozen(np.zeros(size), np.float32)
    noise = frozen(vectors, np.float32).ravel()
    return Population(center, noise, offsets, ones, streams, np.zeros(count, bool))


def unperturbed(actor: Actor, streams: np.ndarray) -> Population:
    """The actor's own weights, once for each row of `streams`."""
    count = len(streams)
    offsets = np.zeros(count, np.int64)
    sigmas = np.zeros(count, np.float32)
    observed = np.zeros(count, bool)
    return Population(actor.weights, actor.weights, offsets, sigmas, streams, observed)
