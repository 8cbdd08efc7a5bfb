"""The methods `act` and `q_values`, which the algorithms that learn Q share."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.envs.spaces import ActionCodec
from fastrl.policies.policy import Query, read_query
from fastrl.training.exploration import Explorer
from fastrl.training.run import Run

Mask = ArrayLike | None


class QAgent(Protocol):
    run: Run
    explorer: Explorer
    estimate_q: Callable[[Query, object], np.ndarray]  # of given actions, or of None


def query_of(
    run: Run, method: str, observation: object, rng: np.random.Generator | None = None, mask: Mask = None
) -> Query:
    if run.actor.state_size:
        raise ValueError(f"{method} does not support recurrent or frame_stack; agent.policy.step gives actions")
    return read_query(run.policy, observation, rng, mask)


def act(
    self: QAgent,
    observation: object,
    *,
    rng: np.random.Generator | None = None,
    mask: Mask = None,
    return_q: bool = False,
) -> Any:
    """The policy's action or, with `rng`, one explored as at the start of a training episode.

    With `return_q` the result is (action, q), where q is the value of the policy's action without noise.
    """
    query = query_of(self.run, "act", observation, rng, mask)
    actor = self.run.actor
    codec = ActionCodec(self.run.policy.action_space)
    workspace = actor.new_workspace()
    acts = clean = actor.act(query.rows, query.masks, None, workspace)
    if rng is not None:
        ages = np.zeros(len(query.rows), np.int64)
        behaviour = self.explorer.behaviour(fresh_rows=len(ages))
        acts = behaviour.act(query.rows, query.masks, ages, query.streams, workspace)
    action = codec.decode(acts.actions, query.batch_shape)
    if not checks.boolean("return_q", return_q):
        return action
    return action, self.estimate_q(query, codec.decode(clean.actions, query.batch_shape))[()]


def q_values(self: QAgent, observation: object, actions: object = None) -> np.ndarray:
    """Q of the given actions. Without them: DQN's value of every action, or else that of the policy's own."""
    return self.estimate_q(query_of(self.run, "q_values", observation), actions)[()]
