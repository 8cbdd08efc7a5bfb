"""Replay of n-step transitions from several environments, with each observation stored once."""

import contextlib
import functools
import reprlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.arrays import _inputs
from fastrl.arrays._state import State, require_keys
from fastrl.arrays.replay import links
from fastrl.arrays.replay.memory import Parts
from fastrl.arrays.replay.ring import SAMPLE_NAMES, Ring
from fastrl.arrays.replay.schema import Batch, Fields, Schema, converted, parse_fields
from fastrl.arrays.replay.stacks import Frames

_STEP_NAMES = ("reward", "terminated", "truncated")
_BOOL = np.dtype(np.bool_)


class TransitionBuffer(Ring):
    """The newest `capacity` steps (None: all) of `num_envs` environments. Safe to share between threads.

    `fields` is a dict of name: (shape, dtype). Those named in `with_next` describe the state: each also has
    a `next_<name>`, which takes no memory while the environment's following step starts from it. A buffer
    with `alpha` samples by priority, as `PrioritizedReplayBuffer` does. `frames` is as for `ReplayBuffer`.

    The rewards of up to `n_step` steps are summed. A sum stops at an episode's end, at the environment's newest step,
    and where the following step does not start from `next_<name>`, bit for bit.
    """

    _KIND = "TransitionBuffer"
    _CONTENT = (*Ring._CONTENT, *links.STATE_KEYS)
    _BATCHES: tuple[str, ...] = (*Ring._BATCHES, "finals")
    _links: links.Links

    def __init__(
        self,
        capacity: int | None,
        fields: Fields,
        *,
        with_next: Sequence[str] = ("obs",),
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float | None = None,
        seed: int = 0,
        frames: Frames | None = None,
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
        self.n_step = n_step
        self.gamma = gamma
        super().__init__(
            capacity, {**states, **parsed}, seed, alpha, frames, with_next=states, overhead=links.BYTES_PER_ROW
        )
        self._drawn_bytes += self._next.row_bytes

    @property
    def num_envs(self) -> int:
        return self._num_envs

    @property
    def n_step(self) -> int:
        """It can be assigned, and then holds for the stored steps too."""
        return self._n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._n_step = checks.integer("n_step", n_step, 1)

    @property
    def gamma(self) -> float:
        """It can be assigned, and then holds for the stored steps too."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = checks.real("gamma", gamma, 0, 1)

    def add(self, /, *, valid: ArrayLike | None = None, **steps: ArrayLike) -> None:
        """Add every field, each `next_<name>`, and `reward`, `terminated` and `truncated`.

        The leading axes are (T, N) for a rollout or (N,) for one step; with one environment there may be
        none. `next_<name>` is the true successor, also at an ending. Steps that are not `valid` are left out.
        """
        if steps.keys() != self._names.keys():
            require_keys("the step", steps, self._names)
        reward = steps["reward"] = _inputs.numeric("reward", steps["reward"])
        leading = reward.shape
        envs = self._num_envs
        if reward.ndim > 2 or (leading[-1] if leading else 1) != envs:
            raise ValueError(f"reward must have shape (T, {envs}) or ({envs},), got {leading}")
        mask = None if valid is None else _inputs.flags("valid", valid, leading)
        columns = self._schema.columns(steps, leading, mask)
        next_columns = self._next.columns(steps, leading, mask)
        reward = links.REWARD.columns(steps, leading, mask)[0].ravel()
        terminated = converted("terminated", steps["terminated"], leading, _BOOL, mask).ravel()
        truncated = converted("truncated", steps["truncated"], leading, _BOOL, mask).ravel()
        mask = None if mask is None else mask.ravel()
        with self._lock:
            if self._frames:
                packed = self._packed([*self._schema.fields, *self._next.fields], columns + next_columns)
                columns, next_columns = packed[: len(columns)], packed[len(columns) :]
            self._append(columns, next_columns, reward, terminated, truncated, mask)

    def _append(
        self,
        columns: list[np.ndarray],
        next_columns: list[np.ndarray],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        valid: np.ndarray | None,
    ) -> None:
        """Flattened steps, as they are stored."""
        self._make_room(len(reward))
        chains = self._links.chains
        done = 0
        try:
            while True:
                done = chains.append(columns, next_columns, reward, terminated, truncated, valid, done)
                if done == len(reward):
                    break
                self._links.grow_finals()
        finally:
            self._count_in(chains.added - self._added)

    def sample(
        self, n: int, *, beta: float = 0.4, batches: int | None = None, reward_transform: links.Transform | None = None
    ) -> Batch:
        """New arrays of `n` transitions, or of shape (batches, n, ...), drawn with replacement.

        "reward" sums up to `n_step` discounted rewards, `next_<name>` is the state after the last of them,
        and the target is reward + discount * V(next). "discount" is 0 after a termination. `reward_transform` maps an
        array of single rewards to another, before they are summed, as clipping by current statistics must.
        """
        beta = checks.real("beta", beta, 0, 1)
        if reward_transform is None:
            return self._sample(n, batches, beta)
        if not callable(reward_transform):
            raise TypeError(f"reward_transform must be a function of an array, got {reprlib.repr(reward_transform)}")

        def read(indices: np.ndarray, shape: _inputs.Shape) -> Batch:
            returns = self._links.transformed_returns(indices, self._n_step, self._gamma, reward_transform)
            return self._read(indices, shape) | {"reward": returns.reshape(shape)}

        return self._sample(n, batches, beta, read)

    def get(self, indices: ArrayLike) -> Batch:
        """Chosen transitions. The k-th valid step ever added, counting time first, has index k % capacity."""
        return self._get(indices)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """As for `PrioritizedReplayBuffer`."""
        self._update_priorities(indices, priorities)

    def end_episodes(self) -> None:
        """Treat every environment's newest step as truncated, as when they are all reset by hand."""
        with self._lock:
            self._links.end_episodes()

    def _read(self, indices: np.ndarray, shape: _inputs.Shape) -> Batch:
        outcomes = self._links.outcomes(indices, shape, self._n_step, self._gamma)
        return self._unpacked(self._stored.layout.gather(self._rows, indices, shape) | outcomes)

    def _settings(self) -> State:
        return {
            **super()._settings(),
            "with_next": list(self._with_next),
            "num_envs": self._num_envs,
            "n_step": self._n_step,
            "gamma": self._gamma,
            "alpha": self._alpha,
        }

    def _held(self) -> State:
        return super()._held() | self._links.state_dict(len(self))

    def _room_for(self, count: int) -> int:
        return checks.integer("capacity", super()._room_for(count), 1, links.MAX_CAPACITY)

    def _empty(self) -> Parts:
        return self._linked(super()._empty(), None)

    def _holding(self, content: State, further: int = 0) -> Parts:
        return self._linked(super()._holding(content, further), content)

    @functools.cached_property
    def _stored_next(self) -> Schema:
        return self._as_stored(self._next)

    def _linked(self, ring: Parts, content: State | None) -> Parts:
        made = links.Links(self._stored, self._stored_next, ring["_rows"], self._num_envs, ring["_added"], content)
        return {**ring, "_links": made}

    @contextlib.contextmanager
    def _drawn_ahead(self, n: int, unfinished: int, counts: np.ndarray) -> Iterator[tuple[Batch, np.ndarray]]:
        capacity = self.capacity or links.MAX_CAPACITY
        before = self._rng.bit_generator.state
        newest = (self._added - unfinished + counts - 1)[:, None]
        indices = (self._rng.random((len(counts), n)) * np.minimum(newest + 1, capacity)).astype(np.int64)
        # A row's age, which wraps around with the ring.
        ages = newest % capacity - indices
        ages += capacity * (ages < 0)
        numbers = counts[:, None] - 1 - ages
        try:
            yield self.get(indices * (numbers < 0)), numbers
        except BaseException:
            self._rng.bit_generator.state = before
            raise


def drawn_ahead(
    buffer: TransitionBuffer, n: int, unfinished: int, counts: np.ndarray
) -> contextlib.AbstractContextManager[tuple[Batch, np.ndarray]]:
    """The uniform minibatches of `n` that `sample` would give later. An error in the block undoes the draws.

    Number the steps from the buffer's `unfinished` newest ones on; minibatch i is drawn once there are counts[i] of
    them. Beside the transitions comes each one's number. Those with one from 0 up are placeholders.
    """
    return buffer._drawn_ahead(n, unfinished, counts)
