"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv 1707.01495): steps replayed for other goals."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext.hindsight import Relabelling
from fastrl.arrays import _inputs
from fastrl.arrays._state import State
from fastrl.arrays.replay import links
from fastrl.arrays.replay.memory import Parts
from fastrl.arrays.replay.schema import Batch, Fields, Schema, parse_fields
from fastrl.arrays.replay.stacks import Frames
from fastrl.arrays.replay.transitions import TransitionBuffer

STRATEGIES = ("future", "final")
# An episode that has waited for this many steps is stored as if it had been truncated, and goes on as another.
LONGEST_WAIT = 1000
_LAST_DRAW = math.nextafter(1, 0)
_FLAG = (), np.bool_
# As the kernel's Note.
_NOTE: Fields = {"left": ((), np.int32), "surplus": ((), np.float32), "ends": _FLAG}
_ENDING: Fields = {"reward": ((), np.float32), "terminated": _FLAG, "truncated": _FLAG}


class Verdict(NamedTuple):
    """What steps come to under some goals."""

    rewards: np.ndarray
    terminated: np.ndarray | None  # None where the environment does not say


class Goals(NamedTuple):
    """Their columns in an observation, and `judge(achieved, desired, info)`, which takes rows of each."""

    achieved: slice
    desired: slice
    info_size: int
    judge: Callable[[np.ndarray, np.ndarray, np.ndarray], Verdict]


class HindsightBuffer(TransitionBuffer):
    """Steps wait until their episode ends, and then enter the ring side by side.

    The ring loses an episode's first steps first, so what remains of it keeps its whole future. `fields` has "obs".
    Of the drawn steps, that `share` gets the goal that was reached after a step from there on, or after the final one.
    """

    _CONTENT = (*TransitionBuffer._CONTENT, "waiting")
    _BATCHES = (*TransitionBuffer._BATCHES, "waiting")
    _waiting: Batch

    def __init__(
        self,
        capacity: int | None,
        fields: Fields,
        goals: Goals,
        *,
        strategy: str,
        share: float,
        with_next: Sequence[str],
        num_envs: int,
        n_step: int,
        gamma: float,
        alpha: float | None,
        seed: int,
        frames: Frames | None = None,
    ) -> None:
        self._goals = goals
        self._is_final = checks.choice("strategy", strategy, STRATEGIES) == "final"
        self._share = checks.real("share", share, 0, 1)
        self._envs = num_envs
        self._warned: set[str] = set()
        reached = (goals.achieved.stop - goals.achieved.start,), fields["obs"][1]
        # As bits, since an entry that a step did not give is NaN.
        info: Fields = {"info": ((goals.info_size,), np.uint64)} if goals.info_size else {}
        self._notes = {**_NOTE, "reached": reached, **info}
        following = {f"next_{name}": fields[name] for name in with_next}
        self._given = Schema(parse_fields({**fields, **following, **_ENDING}))
        stored = {**fields, **self._notes}
        super().__init__(
            capacity, stored, with_next=with_next, n_step=n_step, gamma=gamma, alpha=alpha, seed=seed, frames=frames
        )
        self._note_at = self._stored.row_bytes - Schema(parse_fields(self._notes)).row_bytes

    @functools.cached_property
    def _waits(self) -> Schema:
        return self._as_stored(Schema(self._given.fields | parse_fields({**self._notes, "env": ((), np.int64)})))

    @property
    def num_envs(self) -> int:
        return self._envs

    def add(self, /, *, valid: ArrayLike | None = None, **steps: ArrayLike) -> None:
        """As arrays of (T, N), with any "info" that the judge reads. Each column is one environment's."""
        leading = np.shape(steps["reward"])
        kept = np.ones(leading, bool) if valid is None else _inputs.flags("valid", valid, leading)
        if not kept.any():
            return
        columns = self._given.columns(steps, leading, kept)
        new = {name: column[kept] for name, column in zip(self._given.fields, columns, strict=True)}
        if self._goals.info_size:
            new["info"] = np.asarray(steps["info"], np.float64)[kept].view(np.uint64)
        new |= self._notes_on(new)
        new["env"] = np.nonzero(kept)[1]
        with self._lock:
            new = dict(zip(new, self._packed(new, list(new.values())), strict=True))
        waiting = {name: np.concatenate([rows, new[name]]) for name, rows in self._waiting.items()}
        order = np.argsort(waiting["env"], kind="stable")
        self._admit({name: rows[order] for name, rows in waiting.items()}, LONGEST_WAIT)

    def end_episodes(self) -> None:
        self._admit(self._waiting, 1)

    def _info_of(self, steps: Batch) -> np.ndarray:
        return steps["info"].view(np.float64) if self._goals.info_size else np.zeros((len(steps["reward"]), 0))

    def _notes_on(self, steps: Batch) -> Batch:
        """What each step's reward and ending owe to anything but its goal."""
        reached = steps["next_obs"][:, self._goals.achieved]
        verdict = self._goals.judge(reached, steps["next_obs"][:, self._goals.desired], self._info_of(steps))
        surplus = (steps["reward"] - verdict.rewards).astype(np.float32)
        surplus[np.isclose(steps["reward"], verdict.rewards, rtol=1e-4, atol=1e-5)] = 0  # Goals are stored rounded.
        ends = steps["terminated"] if verdict.terminated is None else steps["terminated"] & ~verdict.terminated
        self._review(steps, verdict, surplus)
        return {"left": np.zeros(len(ends), np.int32), "surplus": surplus, "ends": ends, "reached": reached}

    def _review(self, steps: Batch, verdict: Verdict, surplus: np.ndarray) -> None:
        """Warns, once of each, where the environment's steps and its functions of goals disagree."""
        for row in np.flatnonzero(surplus)[:1]:
            self._warn_once(
                "reward",
                f"a step paid {steps['reward'][row]:g} where compute_reward gives {verdict.rewards[row]:g}. Hindsight"
                " keeps the difference under every goal, as suits a cost of actions. If instead a wrapper scales the"
                " rewards or changes the goals, it needs a compute_reward of its own",
            )
        if verdict.terminated is None and steps["terminated"].any():
            self._warn_once(
                "endings",
                "episodes terminate, but the environment has no compute_terminated, so hindsight takes it that they"
                " would under any goal. Define it, to say whether reaching a goal ends an episode",
            )
        if verdict.terminated is not None and (verdict.terminated & ~(steps["terminated"] | steps["truncated"])).any():
            self._warn_once(
                "endings",
                "an episode went on after a step for which compute_terminated is True; hindsight follows that function",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)

    def _admit(self, steps: Batch, longest_wait: int) -> None:
        """The steps are in the order of their environments. Those of episodes that go on are left waiting."""
        count = len(steps["env"])
        if not count:
            return
        rows = np.arange(count)
        is_newest = np.append(steps["env"][1:] != steps["env"][:-1], True)
        jumps = np.append((steps["next_obs"][:-1] != steps["obs"][1:]).any(axis=1), False) & ~is_newest
        is_last = steps["terminated"] | steps["truncated"] | jumps
        lasts = np.flatnonzero(is_last | is_newest)
        lengths = np.diff(lasts, prepend=-1)
        is_last[lasts[lengths >= longest_wait]] = True
        last_of = lasts.repeat(lengths)
        is_over = is_last[last_of]
        if is_over.any():
            whole = steps | {"left": last_of - rows, "truncated": is_last}
            over = {name: column[is_over] for name, column in whole.items()}
            columns = self._stored.columns(over, over["env"].shape)
            next_columns = self._stored_next.columns(over, over["env"].shape)
            with self._lock:
                self._append(columns, next_columns, over["reward"], over["terminated"], over["truncated"], None)
        self._waiting = {name: column[~is_over] for name, column in steps.items()}

    def sample(
        self, n: int, *, beta: float = 0.4, batches: int | None = None, reward_transform: links.Transform | None = None
    ) -> Batch:
        """If no episode has ended yet, those under way are cut where they are."""
        if reward_transform is not None:
            raise ValueError("reward_transform cannot be used with hindsight, which computes rewards anew")
        if not len(self):
            self.end_episodes()
        return self._sample(n, batches, checks.real("beta", beta, 0, 1), self._read_relabelled)

    def _read_relabelled(self, indices: np.ndarray, shape: _inputs.Shape) -> Batch:
        batch = {name: rows for name, rows in self._read(indices, indices.shape).items() if name not in self._notes}
        dtype = batch["obs"].dtype
        is_relabelled, draws = self._rng.random((2, len(indices)))
        draws = np.where(is_relabelled < self._share, _LAST_DRAW if self._is_final else draws, -1.0)
        goal_bytes = (self._goals.achieved.stop - self._goals.achieved.start) * dtype.itemsize
        relabelling = Relabelling(self._rows, self._note_at, goal_bytes, indices, draws, self._n_step)
        if len(relabelling.steps):
            self._settle(relabelling, batch)
        for name in ("obs", "next_obs"):
            relabelling.write_goals(batch[name].view(np.uint8), self._goals.desired.start * dtype.itemsize)
        return {name: rows.reshape(shape + rows.shape[1:]) for name, rows in batch.items()}

    def _settle(self, relabelling: Relabelling, batch: Batch) -> None:
        """Puts in the rewards and discounts under the new goals, and the states at which those rewards end."""
        dtype = batch["obs"].dtype
        info = self._rows[relabelling.steps, self._stored.row_bytes - 8 * self._goals.info_size :].view(np.float64)
        verdict = self._goals.judge(relabelling.achieved.view(dtype), relabelling.desired.view(dtype), info)
        terminated = np.zeros(len(info), bool) if verdict.terminated is None else verdict.terminated
        last_steps = np.full(len(batch["reward"]), -1)
        relabelling.settle(verdict.rewards, terminated, self._gamma, batch["reward"], batch["discount"], last_steps)
        if self._n_step > 1:  # A new goal may end a window early.
            moved = np.flatnonzero(last_steps >= 0)
            outcomes = self._unpacked(self._links.outcomes(last_steps[moved], moved.shape, 1, self._gamma))
            for name in self._next.fields:
                batch[name][moved] = outcomes[name]

    def _held(self) -> State:
        return super()._held() | {"waiting": {name: rows.copy() for name, rows in self._waiting.items()}}

    def _empty(self) -> Parts:
        return super()._empty() | {"_waiting": dict(zip(self._waits.fields, self._waits.no_items(), strict=True))}

    def _holding(self, content: State, further: int = 0) -> Parts:
        parts = super()._holding(content, further)
        left = np.roll(content["rows"]["left"], -(parts["_added"] % len(parts["_rows"])))
        if (left < 0).any() or ((left > 0) & (left != np.append(left[1:], -1) + 1)).any():
            raise ValueError("state's rows must count down the steps that are left of each episode, but one does not")
        waiting = self._waits.batch_columns("state's waiting steps", content["waiting"])
        return parts | {"_waiting": {name: rows.copy() for name, rows in zip(self._waits.fields, waiting, strict=True)}}
