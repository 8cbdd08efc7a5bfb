"""The fused rollouts in which a thread runs a few environments in turn, with one forward pass for all of them.

A step is a chain of stages that each wait for the last. Taking every environment through a stage before the next
gives the CPU independent work to overlap. No result depends on who sat beside whom.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.dense import pack
from fastrl._ext.env_calls import (
    BAD_OUTPUT,
    RUNNING,
    TERMINATED,
    Episodes,
    Slot,
    Task,
    copy_logged,
    load_slot,
    reset_slot,
    slot_at,
    step_slot,
    store_slot,
)
from fastrl._ext.groups import forward_group, seat_observation
from fastrl._ext.heads import Head, draw_from_outputs, recall, shake, to_action
from fastrl._ext.intrinsics import claim_next, prefetch, stay_scalar
from fastrl._ext.jit import inlined, kernel
from fastrl._ext.low_rank import LowRankNoise
from fastrl._ext.network import Network
from fastrl._ext.rollout import Batch, Outcomes, Population, fail, forget, record_result, record_start

_FETCHED = 32  # numbers, which are two cache lines


class Group(NamedTuple):
    """One thread's private memory, with a row for each seat."""

    slots: np.ndarray  # the addresses of a Slot's arrays
    taken: np.ndarray  # the seats in use come first
    jobs: np.ndarray  # the environment or episode in each seat
    work: np.ndarray
    packed: np.ndarray
    offsets: np.ndarray  # of the member whose weights a seat has
    sigmas: np.ndarray
    samples: np.ndarray
    log_probs: np.ndarray
    streams: np.ndarray
    ages: np.ndarray
    returns: np.ndarray
    signs: np.ndarray
    sums: np.ndarray  # (seats, 3, observation size): an origin, and the sum and sum of squares about it


@inlined
def _act(task: Task, network: Network, head: Head, packed: np.ndarray, explore: bool, group: Group, seat: int) -> bool:
    """From a seat's outputs to its slot's action. False if the network overflowed."""
    sample = group.samples[seat]
    stream = group.streams[seat]
    slot = slot_at(task, group.slots[seat])
    log_prob = draw_from_outputs(network, head, packed, slot.allowed, explore, stream, group.work[seat], sample)
    if math.isnan(log_prob):
        return False
    group.log_probs[seat] = log_prob
    to_action(head, sample, slot.action)
    return True


@inlined
def _record(
    batch: Batch, t: int, group: Group, seat: int, slot: Slot, reward: float, terminated: bool, truncated: bool
) -> None:
    numbers = (group.log_probs[seat], reward, terminated, truncated, group.ages[seat], group.returns[seat])
    column = np.uint64(group.jobs[seat])
    record_result(batch, np.uint64(t), column, slot, group.work[seat], group.samples[seat], numbers)


@inlined
def _advance(task: Task, batch: Batch, logged: np.ndarray, t: int, group: Group, seat: int) -> int:
    """Take and record a seat's step, and start its next episode if that ends this one."""
    slot = slot_at(task, group.slots[seat])
    truncated = group.ages[seat] + 1 >= task.max_episode_steps
    status, reward = step_slot(task, slot, truncated)
    group.returns[seat] += reward
    _record(batch, t, group, seat, slot, reward, status == TERMINATED, truncated)
    group.ages[seat] += 1
    if status == TERMINATED or (status == RUNNING and truncated):
        copy_logged(task, slot, logged[t, group.jobs[seat]])
        status = reset_slot(task, slot)
        group.ages[seat] = 0
        group.returns[seat] = 0.0
        forget(group.work[seat])
    return status


@inlined
def _sample_step(
    task: Task,
    head: Head,
    policy: tuple[Network, np.ndarray],
    batch: Batch,
    logged: np.ndarray,
    t: int,
    group: Group,
    count: int,
) -> tuple[int, int]:
    """Step t of the first `count` seats. Returns (status, seat)."""
    network, packed = policy
    for seat in range(count):
        slot = slot_at(task, group.slots[seat])
        record_start(batch, t, np.uint64(group.jobs[seat]), slot, group.work[seat])
        seat_observation(network, network.extras, packed[0], slot.observation, group.work[seat])
    forward_group(network.layers, network.extras, packed, True, group.work, group.taken[:count], None)
    for seat in range(count):
        if not _act(task, network, head, packed[0], True, group, seat):
            return BAD_OUTPUT, seat
    for seat in range(count):
        status = _advance(task, batch, logged, t, group, seat)
        if status > TERMINATED:
            return status, seat
    return RUNNING, 0


@kernel
def collect_sampled(
    task: Task,
    head: Head,
    policy: tuple[Network, np.ndarray],
    episodes: Episodes,
    policy_streams: np.ndarray,
    running_returns: np.ndarray,
    batch: Batch,
    logged: np.ndarray,
    share: int,
    counter: np.ndarray,
    group: Group,
    size: int,
) -> tuple[int, int]:
    """Fill a batch with one sampling policy, `size` environments at a time. Returns (status, env).

    A thread claims `share` neighbours at once. The first row of batch.memories comes filled. Where an episode
    ends, its logged values go to logged[t, env].
    """
    group.jobs[:] = -1  # A fault's seat is found by its job.
    while True:
        start = min(claim_next(counter), len(policy_streams)) * share  # After a fault the counter is huge.
        stop = min(start + share, len(policy_streams))
        if start >= stop:
            return RUNNING, 0
        for first in range(start, stop, size):
            count = min(size, stop - first)
            for seat in range(count):
                env = first + seat
                group.taken[seat] = seat
                group.jobs[seat] = env
                load_slot(episodes, env, slot_at(task, group.slots[seat]))
                group.streams[seat, 0] = policy_streams[env]
                group.ages[seat] = episodes.steps[env]
                group.returns[seat] = running_returns[env]
                recall(batch.memories[0, env], group.work[seat])
            for t in range(len(batch.rewards)):
                status, seat = _sample_step(task, head, policy, batch, logged, t, group, count)
                if status > TERMINATED:
                    return fail(counter, status, first + seat)
            for seat in range(count):
                env = first + seat
                store_slot(slot_at(task, group.slots[seat]), episodes, env)
                policy_streams[env] = group.streams[seat, 0]
                episodes.steps[env] = group.ages[seat]
                running_returns[env] = group.returns[seat]


@inlined
def _observe(observation: np.ndarray, first: bool, sums: np.ndarray) -> None:
    # Sums about the episode's first observation keep their precision far from zero.
    for i in range(sums.shape[1]):
        stay_scalar()
        if first:
            sums[0, i] = observation[i]
            sums[1, i] = 0.0
            sums[2, i] = 0.0
        deviation = observation[i] - sums[0, i]
        sums[1, i] += deviation
        sums[2, i] += deviation * deviation


@inlined
def _start_episode(
    task: Task, network: Network, population: Population, shared: bool, group: Group, seat: int, episode: int
) -> int:
    offset = population.offsets[episode]
    sigma = population.sigmas[episode]
    if not shared and (offset, sigma) != (group.offsets[seat], group.sigmas[seat]):
        pack(network.layers, population.center, population.noise[offset:], sigma, group.packed[seat])
    group.offsets[seat] = offset
    group.sigmas[seat] = sigma
    group.jobs[seat] = episode
    group.streams[seat, 0] = population.streams[episode, 1]
    group.ages[seat] = 0
    group.returns[seat] = 0.0
    group.signs[seat] = 0
    forget(group.work[seat])
    slot = slot_at(task, group.slots[seat])
    slot.stream[0] = population.streams[episode, 0]
    return reset_slot(task, slot)


@inlined
def _end_episode(population: Population, group: Group, seat: int, outcomes: Outcomes) -> None:
    episode = group.jobs[seat]
    length = group.ages[seat]
    sums = group.sums[seat]
    outcomes.returns[episode] = group.returns[seat]
    outcomes.lengths[episode] = length
    outcomes.signs[episode] = group.signs[seat]
    for i in range(sums.shape[1] if population.observed[episode] else 0):
        drift = sums[1, i] / length
        outcomes.means[episode, i] = sums[0, i] + drift
        outcomes.squared_deviations[episode, i] = max(sums[2, i] - drift * sums[1, i], 0.0)


@inlined
def _fetch_ahead(population: Population, episode: int, age: int) -> None:
    """At each step, a little more of the noise of an episode to come. It lies far off in memory."""
    if episode < len(population.offsets) and age * _FETCHED < len(population.center):
        at = population.offsets[episode] + age * _FETCHED
        prefetch(population.noise, at)
        prefetch(population.noise, at + _FETCHED // 2)


@kernel
def play(
    task: Task,
    network: Network,
    head: Head,
    population: Population,
    shared: bool,
    explore: bool,
    threads: int,
    outcomes: Outcomes,
    batch: Batch,
    logged: np.ndarray,
    counter: np.ndarray,
    group: Group,
    size: int,
) -> tuple[int, int]:
    """Play whole episodes, `size` at a time. Returns (status, episode).

    Each has weights of its own, unless all have the center `shared`, which comes packed in group.packed[0].
    Unless `batch` has no steps, each episode is recorded in a column of it, and cut where that ends.
    `logged` gets a row for each episode.
    """
    records = len(batch.rewards) > 0
    limit = min(task.max_episode_steps, len(batch.rewards) if records else population.max_steps)
    noise = LowRankNoise(population.rank, population.noise, group.offsets, group.sigmas)
    taken = group.taken
    group.jobs[:] = -1
    for seat in range(size):
        taken[seat] = seat
        group.offsets[seat] = -1
    count = 0
    while True:
        while count < size:
            episode = claim_next(counter)
            if episode >= len(population.offsets):
                size = count
                break
            status = _start_episode(task, network, population, shared, group, taken[count], episode)
            if status > TERMINATED:
                return fail(counter, status, episode)
            count += 1
        if count == 0:
            return RUNNING, 0
        seats = taken[:count]
        for seat in seats:
            slot = slot_at(task, group.slots[seat])
            if records:
                record_start(batch, group.ages[seat], group.jobs[seat], slot, group.work[seat])
            if population.observed[group.jobs[seat]]:
                _observe(slot.observation, group.ages[seat] == 0, group.sums[seat])
            if not shared:  # Where episodes are equally long, the threads take turns.
                _fetch_ahead(population, group.jobs[seat] + threads * size, group.ages[seat])
            packed = group.packed[0 if shared else seat]
            seat_observation(network, network.extras, packed, slot.observation, group.work[seat])
        forward_group(network.layers, network.extras, group.packed, shared, group.work, seats, noise)
        for seat in seats:
            if not _act(task, network, head, group.packed[0 if shared else seat], explore, group, seat):
                return fail(counter, BAD_OUTPUT, group.jobs[seat])
            if population.action_noise:
                shake(head, population.action_noise, group.streams[seat], slot_at(task, group.slots[seat]).action)
        count = 0
        for i in range(len(seats)):
            seat = seats[i]
            slot = slot_at(task, group.slots[seat])
            age = group.ages[seat]
            status, reward = step_slot(task, slot, age + 1 >= limit)
            if status > TERMINATED:
                return fail(counter, status, group.jobs[seat])
            group.returns[seat] += reward
            group.signs[seat] += (reward > population.survival_bonus) - (reward < population.survival_bonus)
            if records:
                _record(batch, age, group, seat, slot, reward, status == TERMINATED, age + 1 == limit)
            group.ages[seat] = age + 1
            if status == TERMINATED or age + 1 >= limit:
                copy_logged(task, slot, logged[group.jobs[seat]])
                _end_episode(population, group, seat, outcomes)
            else:
                taken[count], taken[i] = seat, taken[count]
                count += 1
