"""Demonstrations as the transitions of a replay. A time-out is no termination, and no successor crosses episodes."""

import warnings
from collections.abc import Iterator

import numpy as np

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.storage.demonstrations.endings import END_FLAGS, TIMED_OUT, any_flag, at_ends, lengths_between, terminations
from fastrl.storage.demonstrations.steps import MASKS, NEXT_MASKS, SUCCESSORS, Demonstrations
from fastrl.training import demonstrations as demos
from fastrl.training.replay import Replay
from fastrl.training.replay_buffers import observation_field
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run

# Of the observations that are stored at a time.
BYTES_PER_BATCH = 2**24
_HOW_TO_MARK = "mark their ends with lengths, or with the extras 'terminated' and 'truncated'"


def _require_known_ends(given: Demonstrations, limit: int | None) -> None:
    """Where an end is not marked, a step would lead to the first observation of the next episode."""
    lengths = given.lengths
    flagged = any_flag(given.extras, END_FLAGS)
    if flagged is not None and (inside := flagged & ~at_ends(lengths, True)).any():
        raise ValueError(
            f"the demonstrations flag an end in row {inside.argmax():,}, inside one of their episodes;"
            " leave out the episodes' lengths to end them there"
        )
    has_successors = SUCCESSORS in given.extras or given.final_observations is not None
    if has_successors or any_flag(given.extras, TIMED_OUT) is not None:
        return
    if limit and lengths.max() > limit:
        raise ValueError(
            f"a demonstration has {lengths.max():,} steps, but the environment's time limit is {limit:,},"
            f" so it seems to be several episodes; {_HOW_TO_MARK}"
        )
    if len(lengths) == 1 and flagged is None:
        warnings.warn(f"the demonstrations count as one episode; if they are several, {_HOW_TO_MARK}", stacklevel=2)


def _successors(run: Run, given: Demonstrations, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `rows`, and whether it is known. Where it is not, the row stands in for it."""
    is_last = at_ends(given.lengths, True)
    try:
        if SUCCESSORS in given.extras:
            return demos.rows_for(run, given.extras[SUCCESSORS], len(rows)), np.ones(len(rows), bool)
        finals = given.final_observations
        successors = np.roll(rows, -1, axis=0)
        successors[is_last] = rows[is_last] if finals is None else demos.rows_for(run, finals, len(given.lengths))
    except ValueError as error:
        raise ValueError(f"{error} (among their next or final observations)") from None
    return successors, ~is_last | (finals is not None)


def _masks(run: Run, given: Demonstrations, is_last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each step and of its successor. Where a successor's is not known, it allows everything."""
    count = len(is_last)
    masks = demos.masks_for(run, count, given.observations, action_masks=given.extras.get(MASKS))
    next_masks = demos.masks_for(run, count, None, next_action_masks=given.extras.get(NEXT_MASKS))
    if next_masks is not None:
        return np.ones_like(next_masks) if masks is None else masks, next_masks
    if masks is None:
        return np.ones((count, 0), bool), np.ones((count, 0), bool)
    next_masks = np.roll(masks, -1, axis=0) | is_last[:, None]
    if (final_masks := demos.masks_for(run, len(given.lengths), given.final_observations)) is not None:
        next_masks[given.lengths.cumsum() - 1] = final_masks
    return masks, next_masks


def _inputs(run: Run, rows: np.ndarray, successors: np.ndarray, follows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As the networks see them, and as the replay holds them."""
    if frames := run.actor.frames:
        rows = frames.along(rows, follows)
        successors = frames.following(rows, successors)
    elif extend := run.actor.extend:
        rows = extend(rows)
        successors = extend(successors)
    dtype = observation_field(run)[1]
    with np.errstate(invalid="ignore"):
        held = rows.astype(dtype, copy=False), successors.astype(dtype, copy=False)
    if np.dtype(dtype).kind != "f" and ((held[0] != rows).any() or (held[1] != successors).any()):
        raise ValueError(f"the demonstrations do not fit the environment: their observations are not {np.dtype(dtype)}")
    return held


def logged_steps(run: Run[OffPolicySettings], given: Demonstrations) -> Batch:
    """With one axis, for the steps. One that was cut off without its successor is left out."""
    if "rewards" not in given.extras:
        raise ValueError(
            "a replay needs the demonstrations' rewards, and these have none; `fastrl record` writes them,"
            " Demonstrations takes them as extras={'rewards': ...}, and BC and GAIL learn without"
        )
    _require_known_ends(given, run.source.time_limit)
    count = int(given.lengths.sum())
    rows = demos.rows_for(run, given.observations, count)
    successors, is_known = _successors(run, given, rows)
    terminated = terminations(given.lengths, given.extras, run.source.time_limit)
    # In a shuffled file, the next row does not go on from a step.
    is_last = at_ends(given.lengths, True) | (successors != np.roll(rows, -1, axis=0)).any(axis=1)
    episode_steps = demos.episode_steps_of(lengths_between(is_last))
    rows, successors = _inputs(run, rows, successors, episode_steps > 0)
    masks, next_masks = _masks(run, given, is_last)
    # After a termination, only hindsight reads the successor.
    is_kept = is_known if run.settings.hindsight else is_known | terminated
    if not is_kept.any():
        raise ValueError("no step of the demonstrations has a successor; give them final_observations")
    unused = np.zeros(count, np.float32)
    no_memories = np.zeros((count, 0), np.float32)
    steps = Batch(
        observations=rows,
        samples=demos.samples_for(run, given),
        log_probs=unused,
        rewards=given.extras["rewards"].astype(np.float64),
        next_observations=successors,
        terminated=terminated,
        truncated=(is_last | ~np.roll(is_kept, -1)) & ~terminated,
        valid=is_kept,
        episode_steps=episode_steps,
        episode_returns=unused,
        masks=masks,
        next_masks=next_masks,
        memories=no_memories,
        next_memories=no_memories,
    )
    return steps if is_kept.all() else Batch(*(column[is_kept] for column in steps))


def _side_by_side(steps: Batch, lanes: int) -> Iterator[Batch]:
    """As that many environments would have played them, each its own share of whole episodes."""
    count = len(steps.valid)
    starts = np.append(np.flatnonzero(steps.episode_steps == 0), count)
    edges = starts[starts.searchsorted(np.arange(lanes + 1) * count // lanes)]
    longest = int(np.diff(edges).max())
    height = max(BYTES_PER_BATCH // (lanes * (steps.observations[0].nbytes + 64)), 1)
    for time in range(0, longest, height):
        grid = edges[:-1] + np.arange(time, min(time + height, longest))[:, None]
        yield Batch(*(column.take(grid, axis=0, mode="clip") for column in steps))._replace(valid=grid < edges[1:])


class Prefill:
    """Fills a new run's replay with any demonstrations. From then on the replay holds them, so this stores nothing.

    They count for the observation statistics, but not as the run's steps.
    """

    def __init__(self, run: Run[OffPolicySettings], replay: Replay, is_required: bool) -> None:
        self._run = run
        self._replay = replay
        self._is_required = is_required

    def begin(self) -> None:
        run = self._run
        settings = run.settings
        if settings.demonstrations is None and not self._is_required:
            return
        steps = logged_steps(run, demos.named_demonstrations(run, "offline=True"))
        if len(steps.valid) > (settings.buffer_size or len(steps.valid)):
            raise ValueError(
                f"the demonstrations have {len(steps.valid):,} steps, but buffer_size is {settings.buffer_size:,};"
                " raise that, or lower demonstration_episodes"
            )
        if settings.normalize_observations:
            run.observation_stats.update(steps.observations)
            run.adopt_observation_stats()
        self._replay.store_demonstrations(_side_by_side(steps, settings.num_envs), has_masks=steps.masks.size > 0)

    def state_dict(self) -> Tree:
        return {}

    def load_state_dict(self, state: Tree) -> None:
        pass
