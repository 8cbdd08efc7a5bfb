"""What a `TransitionBuffer` keeps beside its rows: rewards, links to successors, and final states."""

from collections.abc import Callable

import numpy as np

from fastrl._base import checks
from fastrl._ext.replay import Chains
from fastrl.arrays import _inputs
from fastrl.arrays._state import State
from fastrl.arrays.replay.schema import Batch, Field, Schema

Transform = Callable[[np.ndarray], np.ndarray]
REWARD = Schema({"reward": Field((), np.dtype(np.float32))})
MAX_CAPACITY = 2**30  # Links are int32.
BYTES_PER_ROW = 8
STATE_KEYS = ("rewards", "links", "tails", "finals", "final_terminated")


class Links:
    """Owns the arrays that the `Chains` kernel works on. Without a `state`, the ring must be empty."""

    def __init__(
        self,
        whole: Schema,
        following: Schema,
        rows: np.ndarray,
        num_envs: int,
        added: int = 0,
        state: State | None = None,
    ) -> None:
        self._following = following
        self._rows = rows
        self._links = np.zeros(len(rows), np.int32)
        self._rewards = np.zeros(len(rows), np.float32)
        self._tails = np.zeros(num_envs, np.int64)
        self._finals = following.new_rows(0)
        self._final_terminated = np.zeros(0, np.bool_)
        if state is not None:
            self._restore(state, added)
        self.chains = Chains(whole.layout, following.layout, rows, self._links, self._rewards, self._tails, added)
        self.grow_finals()

    def grow_finals(self) -> None:
        """Add slots for final states. All present ones must be in use."""
        used = len(self._finals)
        slots = min(used + used // 4 + len(self._tails) + 1, len(self._rows) + 1)
        size = self._rows.nbytes + slots * self._following.row_bytes
        checks.fits_in_memory("the buffer with its final states", size)
        finals = self._following.new_rows(slots)
        terminated = np.zeros(slots, np.bool_)
        finals[:used] = self._finals
        terminated[:used] = self._final_terminated
        free_slots = np.arange(slots - 1, -1, -1, dtype=np.int32)
        self._finals = finals
        self._final_terminated = terminated
        self.chains.use_finals(finals, terminated, free_slots, slots - used)

    def end_episodes(self) -> None:
        self._tails[:] = 0

    def outcomes(self, indices: np.ndarray, shape: _inputs.Shape, n_step: int, gamma: float) -> Batch:
        """The next state, reward and discount of the window that starts at each index."""
        reward = np.empty(shape, np.float32)
        discount = np.empty(shape, np.float32)
        sources = np.empty_like(indices)
        self.chains.follow(indices, n_step, gamma, reward.ravel(), discount.ravel(), sources)
        batch = self._following.layout.gather(self._rows, sources, shape, self._finals)
        batch["reward"] = reward
        batch["discount"] = discount
        return batch

    def transformed_returns(self, indices: np.ndarray, n_step: int, gamma: float, transform: Transform) -> np.ndarray:
        """The discounted sum over each window, of its rewards as `transform` gives them."""
        returns = np.zeros(len(indices))
        windows = np.arange(len(indices))
        for step in range(n_step):
            rewards = _inputs.numeric("reward_transform's result", transform(self._rewards[indices]), indices.shape)
            returns[windows] += gamma**step * rewards
            following = self._links[indices]
            windows = windows[following >= 0]
            indices = following[following >= 0]
            if not len(windows):
                break
        return returns.astype(np.float32)

    def state_dict(self, size: int) -> State:
        """Final states are listed in the order of their rows, whose links are all -1."""
        links = self._links[:size]
        slots = (~links[links < 0]).astype(np.int64)
        return {
            "rewards": self._rewards[:size].copy(),
            "links": np.maximum(links, -1),
            "tails": self._tails.copy(),
            "finals": self._following.layout.gather(self._finals, slots, slots.shape),
            "final_terminated": self._final_terminated[slots],
        }

    def _restore(self, state: State, added: int) -> None:
        capacity = len(self._rows)
        size = min(added, capacity)
        self._rewards[:size] = REWARD.columns({"reward": state["rewards"]}, (size,))[0]
        tails = _inputs.numeric("state's tails", state["tails"], self._tails.shape)
        self._tails[:] = _inputs.integers("state's tails", tails, 0, added)
        links = _inputs.numeric("state's links", state["links"], (size,))
        links = _inputs.integers("state's links", links, -1, size - 1)
        linked = np.flatnonzero(links >= 0)
        oldest = (added - size) % capacity
        if ((links[linked] - oldest) % capacity <= (linked - oldest) % capacity).any():
            raise ValueError("state's links must each lead to a newer row, but one does not")
        count = size - len(linked)
        links[links < 0] = ~np.arange(count)
        self._links[:size] = links
        self._following.require_names("state's finals", state["finals"])
        self._finals = self._following.new_rows(count, self._following.columns(state["finals"], (count,)))
        self._final_terminated = _inputs.flags("state's final_terminated", state["final_terminated"], (count,))
