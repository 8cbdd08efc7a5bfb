"""Replay of n-step transitions from several environments, with each observation stored once."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext.replay import Chains
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.replay.ring import SAMPLE_NAMES, Ring
from fastrl.arrays.replay.schema import Batch, Field, Fields, Schema, converted, parse_fields

_STEP_NAMES = ("reward", "terminated", "truncated")
_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)
_REWARD = Schema({"reward": Field((), _FLOAT32)})
_MAX_CAPACITY = 2**30  # Links are int32.


class TransitionBuffer(Ring):
    """The newest `capacity` steps of `num_envs` environments. Safe to share between threads.

    `fields` is a dict of name: (shape, dtype). Those named in `with_next` describe the state: each also has
    a `next_<name>`, which takes no memory while the environment's following step starts from it. A buffer
    with `alpha` samples by priority, as `PrioritizedReplayBuffer` does.
    """

    _KIND = "TransitionBuffer"
    _CONTENT = (*Ring._CONTENT, "rewards", "links", "tails", "finals", "final_terminated")

    def __init__(
        self,
        capacity: int,
        fields: Fields,
        *,
        with_next: Sequence[str] = ("obs",),
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(with_next, Sequence) or isinstance(with_next, str):
            raise TypeError(f"with_next must be a list of field names, got {reprlib.repr(with_next)}")
        if not with_next:
            raise ValueError("with_next must name at least one field, got none")
        taken = (*_STEP_NAMES, "valid", "discount", *SAMPLE_NAMES, *(f"next_{name}" for name in with_next))
        parsed = parse_fields(fields, taken)
        states = {checks.choice("with_next field", name, parsed): parsed[name] for name in with_next}
        self._with_next = list(states)
        self._next = Schema({f"next_{name}": field for name, field in states.items()})
        self._names = dict.fromkeys([*parsed, *self._next.fields, *_STEP_NAMES])
        self._num_envs = checks.integer("num_envs", num_envs, 1, 2**24)
        self._n_step = checks.integer("n_step", n_step, 1)
        self._gamma = checks.real("gamma", gamma, 0, 1)
        super().__init__(capacity, {**states, **parsed}, seed, alpha, overhead=8)
        self._drawn_bytes += self._next.row_bytes

    @property
    def num_envs(self) -> int:
        return self._num_envs

    def add(self, /, *, valid: ArrayLike | None = None, **steps: ArrayLike) -> None:
        """Add every field, each `next_<name>`, and `reward`, `terminated` and `truncated`.

        The leading axes are (T, N) for a rollout or (N,) for one step; with one environment there may be
        none. `next_<name>` is the true successor, also at an ending. Steps that are not `valid` are left out.
        """
        if steps.keys() != self._names.keys():
            require_keys("the step", steps, self._names)
        reward = steps["reward"] = _inputs.numeric("reward", steps["reward"])
        leading, envs = reward.shape, self._num_envs
        if reward.ndim > 2 or (leading[-1] if leading else 1) != envs:
            raise ValueError(f"reward must have shape (T, {envs}) or ({envs},), got {leading}")
        mask = None if valid is None else _inputs.flags("valid", valid, leading)
        columns = self._schema.columns(steps, leading, mask)
        next_columns = self._next.columns(steps, leading, mask)
        reward = _REWARD.columns(steps, leading, mask)[0].ravel()
        terminated = converted("terminated", steps["terminated"], leading, _BOOL, mask).ravel()
        truncated = converted("truncated", steps["truncated"], leading, _BOOL, mask).ravel()
        mask = None if mask is None else mask.ravel()
        with self._lock:
            done = 0
            try:
                while True:
                    done = self._chains.append(columns, next_columns, reward, terminated, truncated, mask, done)
                    if done == len(reward):
                        break
                    self._grow_finals(self._finals, self._final_terminated)
            finally:
                self._count_in(self._chains.added - self._added)

    def sample(self, n: int, *, beta: float = 0.4, batches: int | None = None) -> Batch:
        """New arrays of `n` transitions, or of shape (batches, n, ...), drawn with replacement.

        "reward" sums up to `n_step` discounted rewards, `next_<name>` is the state after the last of them,
        and the target is reward + discount * V(next). "discount" is 0 after a termination.
        """
        return self._sample(n, batches, checks.real("beta", beta, 0, 1))

    def get(self, indices: ArrayLike) -> Batch:
        """Chosen transitions. The k-th valid step ever added, counting time first, has index k % capacity."""
        return self._get(indices)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """As for `PrioritizedReplayBuffer`."""
        self._update_priorities(indices, priorities)

    def end_episodes(self) -> None:
        """Treat every environment's newest step as truncated, as when they are all reset by hand."""
        with self._lock:
            self._tails[:] = 0

    def _read(self, indices: np.ndarray, shape: _inputs.Shape) -> Batch:
        reward, discount = np.empty(shape, np.float32), np.empty(shape, np.float32)
        following = np.empty_like(indices)
        self._chains.follow(indices, self._n_step, self._gamma, reward.ravel(), discount.ravel(), following)
        return {
            **super()._read(indices, shape),
            **self._next.layout.gather(self._rows, following, shape, self._finals),
            "reward": reward,
            "discount": discount,
        }

    def _start_empty(self) -> None:
        checks.integer("capacity", self._capacity, 1, _MAX_CAPACITY)
        super()._start_empty()
        none = np.zeros(0, np.bool_)
        self._link_up(none, none, np.zeros(self._num_envs, np.int64), self._next.new_rows(0), none)

    def _link_up(
        self,
        links: np.ndarray,
        rewards: np.ndarray,
        tails: np.ndarray,
        finals: np.ndarray,
        final_terminated: np.ndarray,
    ) -> None:
        self._links, self._rewards = np.zeros(self._capacity, np.int32), np.zeros(self._capacity, np.float32)
        self._links[: len(links)], self._rewards[: len(rewards)], self._tails = links, rewards, tails
        self._chains = Chains(
            self._schema.layout, self._next.layout, self._rows, self._links, self._rewards, tails, self._added
        )
        self._grow_finals(finals, final_terminated)

    def _grow_finals(self, finals: np.ndarray, terminated: np.ndarray) -> None:
        """Make room beyond these final states, all of which are in use."""
        used = len(finals)
        slots = min(used + used // 4 + self._num_envs + 1, self._capacity + 1)
        checks.fits_in_memory("the buffer with its final states", self._rows.nbytes + slots * self._next.row_bytes)
        grown, grown_terminated = self._next.new_rows(slots), np.zeros(slots, np.bool_)
        grown[:used], grown_terminated[:used] = finals, terminated
        free_slots = np.arange(slots - 1, -1, -1, dtype=np.int32)
        self._finals, self._final_terminated = grown, grown_terminated
        self._chains.use_finals(grown, grown_terminated, free_slots, slots - used)

    def _settings(self) -> State:
        return {
            **super()._settings(),
            "with_next": list(self._with_next),
            "num_envs": self._num_envs,
            "n_step": self._n_step,
            "gamma": self._gamma,
            "alpha": self._alpha,
        }

    def _content(self) -> State:
        """Final states are listed in the order of their rows, whose links are all -1."""
        links = self._links[: len(self)]
        slots = (~links[links < 0]).astype(np.int64)
        return {
            **super()._content(),
            "rewards": self._rewards[: len(self)].copy(),
            "links": np.maximum(links, -1),
            "tails": self._tails.copy(),
            "finals": self._next.layout.gather(self._finals, slots, slots.shape),
            "final_terminated": self._final_terminated[slots],
        }

    def _checked(self, content: Any) -> Callable[[], None]:
        install_ring = super()._checked(content)
        added = int(content["added"])
        size = min(added, self._capacity)
        rewards = _REWARD.columns({"reward": content["rewards"]}, (size,))[0]
        tails = _inputs.numeric("state's tails", content["tails"], (self._num_envs,))
        tails = _inputs.integers("state's tails", tails, 0, added)
        links = _inputs.numeric("state's links", content["links"], (size,))
        links = _inputs.integers("state's links", links, -1, size - 1)
        linked, oldest = np.flatnonzero(links >= 0), (added - size) % self._capacity
        if ((links[linked] - oldest) % self._capacity <= (linked - oldest) % self._capacity).any():
            raise ValueError("state's links must each lead to a newer row, but one does not")
        count = size - len(linked)
        links[links < 0] = ~np.arange(count)
        self._next.require_names("state's finals", content["finals"])
        finals = self._next.new_rows(count, self._next.columns(content["finals"], (count,)))
        terminated = _inputs.flags("state's final_terminated", content["final_terminated"], (count,))

        def install() -> None:
            install_ring()
            self._link_up(links, rewards, tails, finals, terminated)

        return install
