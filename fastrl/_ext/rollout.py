"""The fused rollouts: normalise, forward, sample, map the action, step and record.

Threads call a kernel together and claim work from a shared counter. Every environment and episode has
its own random streams and output rows, so results do not depend on which thread ran what.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastrl._ext.env_calls import (
    BAD_OUTPUT,
    RUNNING,
    TERMINATED,
    Episodes,
    Slot,
    Task,
    copy,
    load_slot,
    reset_slot,
    step_slot,
    store_slot,
)
from fastrl._ext.heads import Head, draw, recall, retain, shake, to_action
from fastrl._ext.intrinsics import claim_next
from fastrl._ext.jit import Compiled, inlined, kernel
from fastrl._ext.network import MEMORY, Network, pack

UNLIMITED = 2**62
# A step's log-probability, reward, termination, truncation, index in its episode, and the return so far.
StepNumbers = tuple[float, float, bool, bool, int, float]


class Workspace(NamedTuple):
    """One thread's private memory for acting."""

    work: np.ndarray
    packed: np.ndarray
    sample: np.ndarray
    stream: np.ndarray
    sums: np.ndarray  # (3, observation size): an origin, and the sum and sum of squares about it
    no_mask: np.ndarray
    memories: np.ndarray  # of a recurrent network that acts on rows, one for each


class Batch(NamedTuple):
    """Consecutive steps of several environments. Every array starts with the axes (T, N)."""

    observations: np.ndarray
    samples: np.ndarray  # what the policy drew: choice indices, or values before scaling and clipping
    log_probs: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray  # the true successors, also where an episode ends
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray  # False in padding, and in the placeholder rows of next-step autoreset
    episode_steps: np.ndarray  # each step's index in its episode
    episode_returns: np.ndarray  # the episode's rewards up to and including this step
    masks: np.ndarray  # the choices allowed; the last axis is empty where the environment cannot give masks
    next_masks: np.ndarray
    memories: np.ndarray  # a recurrent network's state before the step; the last axis is empty for others
    next_memories: np.ndarray


class Population(NamedTuple):
    """Episodes to play. Episode i has the weights center + sigmas[i] * noise[offsets[i]:]."""

    center: np.ndarray
    noise: Any  # an array; engines also take a NoiseTable, which reaches other machines as two numbers
    offsets: np.ndarray
    sigmas: np.ndarray
    streams: np.ndarray  # (episodes, 2): the environment's and the policy's
    observed: np.ndarray  # whether to gather this episode's observation moments
    max_steps: int = UNLIMITED
    action_noise: float = 0.0
    survival_bonus: float = 0.0  # taken off each reward for Outcomes.signs


class Outcomes(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    signs: np.ndarray  # the sum of the rewards' signs
    means: np.ndarray  # engines return a row for each observed episode; the kernel has one for every episode
    squared_deviations: np.ndarray


@inlined
def _fail(counter: np.ndarray, status: int, index: int) -> tuple[int, int]:
    counter[0] = 2**62  # The other threads find no more work.
    return status, index


@inlined
def _forget(work: np.ndarray) -> None:
    for i in range(work.shape[1] if len(work) > MEMORY else 0):
        work[MEMORY, i] = 0.0


@inlined
def _record_start(batch: Batch, t: int, env: int, slot: Slot, workspace: Workspace) -> None:
    copy(slot.observation, batch.observations[t, env])
    if len(workspace.work) > MEMORY:
        retain(workspace.work, batch.memories[t, env])


@inlined
def _record_result(batch: Batch, t: int, env: int, slot: Slot, workspace: Workspace, numbers: StepNumbers) -> None:
    log_prob, reward, terminated, truncated, age, earned = numbers
    copy(workspace.sample, batch.samples[t, env])
    copy(slot.observation, batch.next_observations[t, env])
    if len(workspace.work) > MEMORY:
        retain(workspace.work, batch.next_memories[t, env])
    batch.log_probs[t, env] = log_prob
    batch.rewards[t, env] = reward
    batch.terminated[t, env] = terminated
    batch.truncated[t, env] = truncated
    batch.episode_steps[t, env] = age
    batch.episode_returns[t, env] = earned


def collect_with(behave: Compiled) -> Compiled:
    """The batch loop around a way of behaving, to be compiled into a kernel.

    `behave(behaviour, env, age, observation, mask, workspace)` fills workspace.sample and returns its log-probability.
    The first row of batch.memories comes filled.
    """

    @inlined
    def collect(
        task: Task,
        head: Head,
        behaviour: tuple,
        episodes: Episodes,
        policy_streams: np.ndarray,
        running_returns: np.ndarray,
        batch: Batch,
        counter: np.ndarray,
        slot: Slot,
        workspace: Workspace,
    ) -> tuple[int, int]:
        while True:
            env = claim_next(counter)
            if env >= len(policy_streams):
                return RUNNING, 0
            load_slot(episodes, env, slot)
            workspace.stream[0] = policy_streams[env]
            age = episodes.steps[env]
            earned = running_returns[env]
            recall(batch.memories[0, env], workspace.work)
            for t in range(len(batch.rewards)):
                _record_start(batch, t, env, slot, workspace)
                log_prob = behave(behaviour, env, age, slot.observation, workspace.no_mask, workspace)
                if math.isnan(log_prob):
                    return _fail(counter, BAD_OUTPUT, env)
                to_action(head, workspace.sample, slot.action)
                status, reward = step_slot(task, slot)
                earned += reward
                terminated = status == TERMINATED
                truncated = age + 1 >= task.max_episode_steps
                _record_result(batch, t, env, slot, workspace, (log_prob, reward, terminated, truncated, age, earned))
                age += 1
                if status <= TERMINATED and (terminated or truncated):
                    status = reset_slot(task, slot)
                    age = 0
                    earned = 0.0
                    _forget(workspace.work)
                if status > TERMINATED:
                    return _fail(counter, status, env)
            store_slot(slot, episodes, env)
            policy_streams[env] = workspace.stream[0]
            episodes.steps[env] = age
            running_returns[env] = earned

    return collect


@inlined
def _sample(
    policy: tuple[Network, Head, np.ndarray],
    env: int,
    age: int,
    observation: np.ndarray,
    mask: np.ndarray,
    workspace: Workspace,
) -> float:
    network, head, packed = policy
    return draw(network, head, packed, observation, mask, True, workspace.stream, workspace.work, workspace.sample)


_collect_sampled = collect_with(_sample)


@kernel
def collect_sampled(*arguments: object) -> tuple[int, int]:
    """Fill a batch with one shared, sampling policy: (network, head, packed). Returns (status, env)."""
    return _collect_sampled(*arguments)


@inlined
def _observe(observation: np.ndarray, first: bool, sums: np.ndarray) -> None:
    # Sums about the episode's first observation keep their precision far from zero.
    for i in range(len(observation)):
        if first:
            sums[0, i] = observation[i]
            sums[1, i] = 0.0
            sums[2, i] = 0.0
        deviation = observation[i] - sums[0, i]
        sums[1, i] += deviation
        sums[2, i] += deviation * deviation


@kernel
def play(
    task: Task,
    network: Network,
    head: Head,
    population: Population,
    explore: bool,
    outcomes: Outcomes,
    batch: Batch,
    counter: np.ndarray,
    slot: Slot,
    workspace: Workspace,
) -> tuple[int, int]:
    """Play whole episodes, each with its own weights. Returns (status, episode).

    Unless `batch` has no steps, each episode is recorded in a column of it, and cut where that ends.
    """
    held = (-1, np.float32(0.0))
    records = len(batch.rewards) > 0
    limit = min(task.max_episode_steps, len(batch.rewards) if records else population.max_steps)
    while True:
        episode = claim_next(counter)
        if episode >= len(population.offsets):
            return RUNNING, 0
        offset = population.offsets[episode]
        sigma = population.sigmas[episode]
        if (offset, sigma) != held:
            pack(network.layers, population.center, population.noise[offset:], sigma, workspace.packed)
            held = (offset, sigma)
        slot.stream[0] = population.streams[episode, 0]
        workspace.stream[0] = population.streams[episode, 1]
        observed = population.observed[episode]
        status = reset_slot(task, slot)
        length = 0
        earned = 0.0
        signs = 0
        _forget(workspace.work)
        while status == RUNNING and length < limit:
            observation = slot.observation
            if records:
                _record_start(batch, length, episode, slot, workspace)
            if observed:
                _observe(observation, length == 0, workspace.sums)
            log_prob = draw(
                network,
                head,
                workspace.packed,
                observation,
                workspace.no_mask,
                explore,
                workspace.stream,
                workspace.work,
                workspace.sample,
            )
            if math.isnan(log_prob):
                return _fail(counter, BAD_OUTPUT, episode)
            to_action(head, workspace.sample, slot.action)
            if population.action_noise:
                shake(head, population.action_noise, workspace.stream, slot.action)
            status, reward = step_slot(task, slot)
            earned += reward
            signs += (reward > population.survival_bonus) - (reward < population.survival_bonus)
            if records:
                numbers = log_prob, reward, status == TERMINATED, length + 1 == limit, length, earned
                _record_result(batch, length, episode, slot, workspace, numbers)
            length += 1
        if status > TERMINATED:
            return _fail(counter, status, episode)
        outcomes.returns[episode] = earned
        outcomes.lengths[episode] = length
        outcomes.signs[episode] = signs
        for i in range(len(slot.observation) if observed else 0):
            drift = workspace.sums[1, i] / length
            outcomes.means[episode, i] = workspace.sums[0, i] + drift
            outcomes.squared_deviations[episode, i] = max(workspace.sums[2, i] - drift * workspace.sums[1, i], 0.0)
