"""Replay for recurrent networks: each episode, cut into sequences of a fixed length."""

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.arrays import ReplayBuffer


class SequenceBuffer:
    """As a TransitionBuffer, but its samples are interleaved sequences, time first, whose padding has "weights" 0."""

    def __init__(
        self,
        capacity: int,
        length: int,
        observation: tuple[tuple[int], DTypeLike],
        action_size: int,
        num_envs: int,
        gamma: float,
        seed: int,
    ) -> None:
        (inputs,), dtype = observation
        fields = {
            "obs": ((length + 1, inputs), dtype),
            "action": ((length, action_size), np.float32),
            **dict.fromkeys(("reward", "discount", "weights"), ((length,), np.float32)),
        }
        self._length = length
        self._gamma = gamma
        self._finished = ReplayBuffer(max(capacity // length, 1), fields, seed=seed)
        self._open = {name: np.zeros((num_envs, *shape), kind) for name, (shape, kind) in fields.items()}

    def add(
        self, *, terminated: np.ndarray, truncated: np.ndarray, valid: np.ndarray | None, **steps: np.ndarray
    ) -> None:
        """(T, N) arrays of obs, next_obs, action and reward."""
        held = self._open
        filled = np.count_nonzero(held["weights"], axis=1)
        for t, ended in enumerate(terminated | truncated):
            envs = np.arange(len(ended)) if valid is None else np.flatnonzero(valid[t])
            at = envs, filled[envs]
            held["obs"][at] = steps["obs"][t, envs]
            held["obs"][envs, filled[envs] + 1] = steps["next_obs"][t, envs]
            held["action"][at] = steps["action"][t, envs]
            held["reward"][at] = steps["reward"][t, envs]
            held["discount"][at] = self._gamma * ~terminated[t, envs]
            held["weights"][at] = 1
            filled[envs] += 1
            if (done := ended | (filled == self._length)).any():
                self._close(done)
                filled[done] = 0

    def end_episodes(self) -> None:
        """What is added next does not follow from the steps so far."""
        self._close(self._open["weights"][:, 0] > 0)

    def _close(self, envs: np.ndarray) -> None:
        self._finished.add(**{name: array[envs] for name, array in self._open.items()})
        for array in self._open.values():
            array[envs] = 0

    def sample(self, rows: int, *, beta: float, batches: int) -> dict[str, np.ndarray]:
        """(batches, rows, ...) arrays, with `rows` rounded down to whole sequences. `beta` has no effect."""
        drawn = self._finished.sample(max(rows // self._length, 1), batches=batches)
        drawn["next_obs"] = drawn["obs"][:, :, 1:]
        drawn["obs"] = drawn["obs"][:, :, :-1]
        drawn["weights"] /= drawn["weights"].mean(axis=(1, 2), keepdims=True)
        return {name: array.swapaxes(1, 2).reshape(batches, -1, *array.shape[3:]) for name, array in drawn.items()}

    def state_dict(self) -> Tree:
        return {"finished": self._finished.state_dict(), "open": checked_like(self._open, self._open)}

    def load_state_dict(self, state: Tree) -> None:
        held = checked_like(self._open, state["open"], "the unfinished sequences")
        if held["weights"][:, -1].any():
            raise ValueError("an unfinished sequence is stored as full")
        self._finished.load_state_dict(state["finished"])
        self._open = held
