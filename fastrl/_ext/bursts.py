"""Many off-policy iterations in one call: explore, store, complete each minibatch, update, and act on the result.

The arithmetic repeats that of `RunningStats` and of the replay's n-step returns, in the same order. A run's bits then
do not depend on where its bursts begin and end.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.dense import pack
from fastrl._ext.env_calls import BAD_OUTPUT, RUNNING, Episodes, Slot, Task, copy
from fastrl._ext.exploration import Explorer, collect_explored
from fastrl._ext.heads import Head
from fastrl._ext.intrinsics import call_address
from fastrl._ext.jit import inlined, kernel
from fastrl._ext.rollout import Batch, Workspace


class Window(NamedTuple):
    """The steps that the replay cannot yet give in full, as rows in the order (time, environment).

    The first `earlier` are from before the burst, and the burst fills the others.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # float32, as the replay keeps them
    next_observations: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_masks: np.ndarray  # without columns where the environment has no masks
    masks: np.ndarray
    earlier: int
    num_envs: int
    n_step: int
    gamma: float


class Scaling(NamedTuple):
    """The observations' running moments, and what follows from them. Without a `weight`, none are kept."""

    weight: np.ndarray
    mean: np.ndarray
    squared_deviations: np.ndarray
    min_std: float
    shift: np.ndarray  # the memory of the explorer's own
    scale: np.ndarray


class Table(NamedTuple):
    """Rows that travel to or from an arena. Each is the listed parts of the arena, end to end."""

    rows: np.ndarray
    parts: np.ndarray  # the offset and the size of each


class Updates(NamedTuple):
    """A step of the player on its arena, and all that it is to be fed."""

    step_function: int
    control: int
    arena: np.ndarray
    state_parts: np.ndarray
    weights: np.ndarray  # the explorer's, in the arena
    shift: np.ndarray  # the step's scaling of observations, in the arena
    scale: np.ndarray
    scalars: Table  # a row for each iteration
    # A row for each update. It begins with the observations, actions, rewards, next observations and discounts,
    # and then the next masks and the masks if the window has any.
    minibatches: Table
    window_rows: np.ndarray  # for each transition of each minibatch, its row in the window, or else below 0
    outputs: Table  # a row for each update


class Burst(NamedTuple):
    explorer: Explorer
    random_shares: np.ndarray  # of each iteration
    spreads: np.ndarray
    window: Window
    scaling: Scaling
    updates: Updates


@inlined
def _copy_many(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@inlined
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for i in range(len(values)):
        finite &= math.isfinite(values[i])
    return finite


@inlined
def _feed(table: Table, row: int, arena: np.ndarray) -> None:
    start = 0
    for part in table.parts:
        _copy_many(table.rows[row, start : start + part[1]], arena[part[0] :])
        start += part[1]


@inlined
def _keep(table: Table, row: int, arena: np.ndarray) -> None:
    start = 0
    for part in table.parts:
        _copy_many(arena[part[0] : part[0] + part[1]], table.rows[row, start:])
        start += part[1]


@inlined
def _steps_of(batch: Batch, start: int, stop: int) -> Batch:
    return Batch(
        batch.observations[start:stop],
        batch.samples[start:stop],
        batch.log_probs[start:stop],
        batch.rewards[start:stop],
        batch.next_observations[start:stop],
        batch.terminated[start:stop],
        batch.truncated[start:stop],
        batch.valid[start:stop],
        batch.episode_steps[start:stop],
        batch.episode_returns[start:stop],
        batch.masks[start:stop],
        batch.next_masks[start:stop],
        batch.memories[start:stop],
        batch.next_memories[start:stop],
    )


@inlined
def _with_noise(explorer: Explorer, random_share: float, spread: float) -> Explorer:
    return Explorer(
        explorer.network,
        explorer.head,
        explorer.weights,
        explorer.packed,
        explorer.perturbations,
        explorer.perturbed,
        explorer.sigma,
        random_share,
        explorer.mentor,
        explorer.mentor_share,
        explorer.action_noise,
        explorer.keep,
        spread,
        explorer.samples,
        explorer.always_observes,
    )


@inlined
def _store(window: Window, start: int, steps: Batch) -> bool:
    """False if a reward is too large for float32."""
    row = start
    for t in range(len(steps.rewards)):
        for env in range(window.num_envs):
            copy(steps.observations[t, env], window.observations[row])
            copy(steps.samples[t, env], window.actions[row])
            copy(steps.next_observations[t, env], window.next_observations[row])
            copy(steps.next_masks[t, env], window.next_masks[row])
            copy(steps.masks[t, env], window.masks[row])
            window.rewards[row] = steps.rewards[t, env]
            window.terminated[row] = steps.terminated[t, env]
            window.truncated[row] = steps.truncated[t, env]
            row += 1
    return _all_finite(window.rewards[start:row])


@inlined
def _rescale(scaling: Scaling, rows: np.ndarray) -> None:
    count = scaling.weight[0]
    share = len(rows) / (count + len(rows))
    scaling.weight[0] = count + len(rows)
    for column in range(rows.shape[1]):
        first = np.float64(rows[0, column])
        offsets = 0.0
        for row in range(len(rows)):
            offsets += np.float64(rows[row, column]) - first
        mean = first + offsets / len(rows)
        squares = 0.0
        for row in range(len(rows)):
            deviation = np.float64(rows[row, column]) - mean
            squares += deviation * deviation
        gap = mean - scaling.mean[column]
        scaling.mean[column] += share * gap
        scaling.squared_deviations[column] += squares + count * share * gap * gap
        std = max(math.sqrt(scaling.squared_deviations[column] / scaling.weight[0]), scaling.min_std)
        scaling.shift[column] = scaling.mean[column]
        scaling.scale[column] = np.float32(1) / np.float32(std)


@inlined
def _place_transition(window: Window, first: int, filled: int, updates: Updates, place: int) -> None:
    """Writes the n-step transition from the window's row `first` to that place in the minibatch."""
    last = first
    reward = np.float64(window.rewards[first])
    discount = window.gamma
    for _ in range(window.n_step - 1):
        if window.terminated[last] or window.truncated[last] or last + window.num_envs >= filled:
            break
        last += window.num_envs
        reward += discount * window.rewards[last]
        discount *= window.gamma
    arena = updates.arena
    offsets = updates.minibatches.parts[:, 0]
    inputs = window.observations.shape[1]
    copy(window.observations[first], arena[offsets[0] + place * inputs :])
    copy(window.actions[first], arena[offsets[1] + place * window.actions.shape[1] :])
    arena[offsets[2] + place] = reward
    copy(window.next_observations[last], arena[offsets[3] + place * inputs :])
    arena[offsets[4] + place] = 0.0 if window.terminated[last] else discount
    choices = window.next_masks.shape[1]
    if choices:
        copy(window.next_masks[last], arena[offsets[5] + place * choices :])
        copy(window.masks[first], arena[offsets[6] + place * choices :])


@inlined
def _update(updates: Updates, index: int, window: Window, filled: int) -> bool:
    """False if an output is not finite."""
    _feed(updates.minibatches, index, updates.arena)
    window_rows = updates.window_rows[index]
    for place in range(len(window_rows)):
        if window_rows[place] >= 0:
            _place_transition(window, window_rows[place], filled, updates, place)
    call_address(updates.step_function, (updates.control,))
    _keep(updates.outputs, index, updates.arena)
    return _all_finite(updates.outputs.rows[index])


@kernel
def collect_and_update(
    task: Task,
    head: Head,
    burst: Burst,
    episodes: Episodes,
    policy_streams: np.ndarray,
    running_returns: np.ndarray,
    batch: Batch,
    logged: np.ndarray,
    counter: np.ndarray,
    slot: Slot,
    workspace: Workspace,
) -> tuple[int, int]:
    """Fills a batch as `collect_explored` does, with updates between its iterations. Only one thread may call it."""
    window = burst.window
    updates = burst.updates
    iterations = len(burst.spreads)
    length = len(batch.rewards) // iterations
    updates_in_each = len(updates.window_rows) // iterations
    filled = window.earlier
    for iteration in range(iterations):
        explorer = _with_noise(burst.explorer, burst.random_shares[iteration], burst.spreads[iteration])
        steps = _steps_of(batch, iteration * length, (iteration + 1) * length)
        endings = logged[iteration * length :]
        counter[0] = 0
        status, env = collect_explored(
            task, head, explorer, episodes, policy_streams, running_returns, steps, endings, counter, slot, workspace
        )
        if status != RUNNING:
            return status, env
        if not _store(window, filled, steps):
            return BAD_OUTPUT, 0
        start = filled
        filled += length * window.num_envs

        if len(burst.scaling.weight):
            _rescale(burst.scaling, window.observations[start:filled])
            copy(burst.scaling.shift, updates.shift)
            copy(burst.scaling.scale, updates.scale)
        _feed(updates.scalars, iteration, updates.arena)
        for index in range(iteration * updates_in_each, (iteration + 1) * updates_in_each):
            if not _update(updates, index, window, filled):
                return BAD_OUTPUT, 0
        pack(explorer.network.layers, updates.weights, updates.weights, np.float32(0), explorer.packed[0])

    for part in updates.state_parts:
        if not _all_finite(updates.arena[part[0] : part[0] + part[1]]):
            return BAD_OUTPUT, 0
    return RUNNING, 0
