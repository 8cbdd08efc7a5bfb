"""An expert's action and value as further inputs of a policy."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.errors import NonFiniteError
from fastrl._ext.heads import Head
from fastrl.envs.spaces import ActionCodec, columns_like, numeric
from fastrl.policies.actor import Actor
from fastrl.policies.critic import Critic
from fastrl.policies.heads import to_unit


def missing_expert(*_: np.ndarray) -> NoReturn:
    raise ValueError(
        "the policy was trained with a function as its expert, which no file can hold; pass it again with"
        " policy.with_expert(expert) or fastrl.load(path, expert=expert)"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Advisor:
    """A trained agent as an expert. Without a critic, its value is 0."""

    policy: Any  # a Policy, whose module builds on this one
    actor: Actor
    critic: Critic | None

    def advise(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = self.actor.extend(rows) if self.actor.extend else rows
        acts = self.actor.act(rows, np.zeros((len(rows), 0), bool), None, self.actor.new_workspace())
        return acts.actions, self.critic.q(rows, acts.samples) if self.critic else np.zeros(len(rows))


@dataclasses.dataclass(frozen=True, eq=False)
class Guide:
    """Appends to rows of observations the expert's action, from -1 to 1, and its value."""

    expert: Advisor | Callable[[Any], object]
    observation_space: Space
    actions: ActionCodec
    head: Head

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """An expert may have the parts of a Dict in another order."""
        assert isinstance(self.expert, Advisor)
        return columns_like(self.observation_space, self.expert.policy.observation_space)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if isinstance(self.expert, Advisor):
            actions, values = self.expert.advise(rows.take(self._columns, axis=1))
        else:
            actions = np.empty((len(rows), self.actions.size))
            values = np.empty(len(rows))
            for i, row in enumerate(rows):
                actions[i], values[i] = self._read(self.expert(spaces.unflatten(self.observation_space, row.copy())))
        with np.errstate(over="ignore"):
            advice = np.column_stack([to_unit(self.head, actions).clip(-1, 1), values.astype(np.float32)])
        if not (np.isfinite(actions).all() and np.isfinite(advice).all()):
            raise NonFiniteError("the expert returned a NaN or infinite action or value")
        return np.concatenate([rows, advice], axis=1, dtype=np.float32)

    def _read(self, answer: object) -> tuple[np.ndarray, float]:
        size = self.actions.size
        pair = (answer, 0.0)
        if isinstance(answer, tuple) and len(answer) == 2 and numeric("the expert's answer", answer[0]).size == size:
            pair = answer
        action, value = (numeric("the expert's answer", part) for part in pair)
        if action.size != size or value.size != 1:
            raise ValueError(
                f"expert must return an action of shape {self.actions.space.shape}, or (action, value);"
                f" got {reprlib.repr(answer)}"
            )
        return action.ravel(), value.item()
