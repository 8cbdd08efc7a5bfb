"""Asks the user's function about each step, and keeps the answers that it gives."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.errors import NonFiniteError
from fastrl.arrays import ReplayBuffer
from fastrl.envs.spaces import ActionCodec
from fastrl.policies.actor import Acts


class FeedbackLog:
    """Apart from the main replay, where rare feedback would hardly ever be drawn."""

    def __init__(
        self, ask: Callable[..., Any], env_spaces: tuple[Space, Space], field: Any, capacity: int, seed: int
    ) -> None:
        self._ask, self._observation_space, self._actions = ask, env_spaces[0], ActionCodec(env_spaces[1])
        self._field = field
        self.buffer = ReplayBuffer(capacity, {"obs": field, "action": ((1,), "f4"), "score": ((), "f4")}, seed=seed)

    def watch(self, rows: np.ndarray, acts: Acts, valid: np.ndarray) -> None:
        actions = self._actions.decode(acts.actions, valid.shape)
        for env in np.flatnonzero(valid):
            answer = self._ask(spaces.unflatten(self._observation_space, rows[env].copy()), actions[env])
            if answer is None:
                continue
            score = np.asarray(answer)
            if score.size != 1 or score.dtype.kind not in "biuf":
                raise TypeError(f"feedback must return a number or None, got {reprlib.repr(answer)}")
            if not math.isfinite(score.item()):
                raise NonFiniteError(f"feedback returned {answer} for env {env}; return None where there is none")
            self.buffer.add_one(obs=rows[env], action=acts.samples[env], score=score.item())

    def minibatches(self, batches: int, size: int) -> dict[str, np.ndarray]:
        """Zeros until there is feedback."""
        if len(self.buffer):
            drawn = self.buffer.sample(size, batches=batches)
        else:
            shape, dtype = self._field
            drawn = {
                "obs": np.zeros((batches, size, *shape), dtype),
                "action": np.zeros((batches, size, 1), np.float32),
                "score": np.zeros((batches, size), np.float32),
            }
        return {f"feedback_{name}": column for name, column in drawn.items()}
