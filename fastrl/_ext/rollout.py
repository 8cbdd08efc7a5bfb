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
    copy_logged,
    load_slot,
    reset_slot,
    step_slot,
    store_slot,
)
from fastrl._ext.heads import Head, recall, retain, to_action
from fastrl._ext.intrinsics import claim_next
from fastrl._ext.jit import Compiled, inlined
from fastrl._ext.network import MEMORY

UNLIMITED = 2**62
# A step's log-probability, reward, termination, truncation, index in its episode, and the return so far.
StepNumbers = tuple[float, float, bool, bool, int, float]


class Workspace(NamedTuple):
    """One thread's private memory for acting."""

    work: np.ndarray
    sample: np.ndarray
    stream: np.ndarray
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
    rank: int = 0  # if above 0, the slices of noise hold factors of this rank, as in low_rank.py


class Outcomes(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    signs: np.ndarray  # the sum of the rewards' signs
    means: np.ndarray  # engines return a row for each observed episode; the kernel has one for every episode
    squared_deviations: np.ndarray


@inlined
def fail(counter: np.ndarray, status: int, index: int) -> tuple[int, int]:
    counter[0] = 2**62  # The other threads find no more work.
    return status, index


@inlined
def forget(work: np.ndarray) -> None:
    for i in range(work.shape[1] if len(work) > MEMORY else 0):
        work[MEMORY, i] = 0.0


@inlined
def record_start(batch: Batch, t: int, env: int, slot: Slot, work: np.ndarray) -> None:
    copy(slot.observation[: batch.observations.shape[2]], batch.observations[t, env])
    if len(slot.allowed):
        copy(slot.allowed, batch.masks[t, env])
    if len(work) > MEMORY:
        retain(work, batch.memories[t, env])


@inlined
def record_result(
    batch: Batch, t: int, env: int, slot: Slot, work: np.ndarray, sample: np.ndarray, numbers: StepNumbers
) -> None:
    log_prob, reward, terminated, truncated, age, earned = numbers
    copy(sample, batch.samples[t, env])
    copy(slot.observation[: batch.observations.shape[2]], batch.next_observations[t, env])
    if len(slot.allowed):
        copy(slot.allowed, batch.next_masks[t, env])
    if len(work) > MEMORY:
        retain(work, batch.next_memories[t, env])
    batch.log_probs[t, env] = log_prob
    batch.rewards[t, env] = reward
    batch.terminated[t, env] = terminated
    batch.truncated[t, env] = truncated
    batch.episode_steps[t, env] = age
    batch.episode_returns[t, env] = earned


def collect_with(behave: Compiled) -> Compiled:
    """The batch loop around a way of behaving, to be compiled into a kernel.

    `behave(behaviour, env, age, observation, mask, workspace)` fills workspace.sample and returns its log-probability.
    The first row of batch.memories comes filled. Where an episode ends, its logged values go to logged[t, env].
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
        logged: np.ndarray,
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
                record_start(batch, t, env, slot, workspace.work)
                log_prob = behave(behaviour, env, age, slot.observation, slot.allowed, workspace)
                if math.isnan(log_prob):
                    return fail(counter, BAD_OUTPUT, env)
                to_action(head, workspace.sample, slot.action)
                truncated = age + 1 >= task.max_episode_steps
                status, reward = step_slot(task, slot, truncated)
                earned += reward
                terminated = status == TERMINATED
                numbers = (log_prob, reward, terminated, truncated, age, earned)
                record_result(batch, t, env, slot, workspace.work, workspace.sample, numbers)
                age += 1
                if status <= TERMINATED and (terminated or truncated):
                    copy_logged(task, slot, logged[t, env])
                    status = reset_slot(task, slot)
                    age = 0
                    earned = 0.0
                    forget(workspace.work)
                if status > TERMINATED:
                    return fail(counter, status, env)
            store_slot(slot, episodes, env)
            policy_streams[env] = workspace.stream[0]
            episodes.steps[env] = age
            running_returns[env] = earned

    return collect
