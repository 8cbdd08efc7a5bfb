"""The methods `act`, `step` and `q_values`, which the algorithms that learn Q share."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl.envs.spaces import ActionCodec, choices_of
from fastrl.policies.carried import carried_on, read_carried
from fastrl.policies.policy import Query, read_query
from fastrl.policies.queries import Recalled, next_state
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
        raise ValueError(f"{method} does not support recurrent or frame_stack; agent.step gives actions and their Q")
    return read_query(run.policy, observation, rng, mask)


def of_choices(run: Run, query: Query, outputs: np.ndarray, actions: object) -> np.ndarray:
    """From (rows, choices, ...), the mean over the entries of a user's discrete actions. Without any, all of them."""
    if actions is not None:
        space = run.policy.action_space
        chosen = ActionCodec(space).encode(actions, query.batch_shape) - choices_of(space)[1]
        columns = chosen.astype(np.int64) + run.actor.head.edges[:-1]
        outputs = outputs[np.arange(len(outputs))[:, None], columns].mean(axis=1)
    return outputs.reshape(query.batch_shape + outputs.shape[1:])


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
    To explore on through an episode, use `step`.
    """
    query = query_of(self.run, "act", observation, rng, mask)
    actor = self.run.actor
    codec = ActionCodec(self.run.policy.action_space)
    workspace = actor.new_workspace()
    acts = clean = actor.act(query.rows, query.masks, None, workspace)
    if rng is not None:
        ages = np.zeros(len(query.rows), np.int64)
        behaviour = self.explorer.behaviour(noise=self.explorer.new_noise(len(ages)))
        acts = behaviour.act(query.rows, query.masks, ages, query.streams, workspace)
    action = codec.decode(acts.actions, query.batch_shape)
    if not checks.boolean("return_q", return_q):
        return action
    return action, self.estimate_q(query, codec.decode(clean.actions, query.batch_shape))[()]


def step(
    self: QAgent,
    observation: object,
    state: ArrayLike | None = None,
    *,
    episode_start: ArrayLike | None = None,
    rng: np.random.Generator | None = None,
    mask: Mask = None,
    return_q: bool = False,
) -> tuple[Any, ...]:
    """As `act`, through whole episodes: returns (action, the `state` for the next call), and with `return_q` also q.

    The state holds any memories and frames, the action noise and the episode's perturbation of the weights.
    None begins new episodes, as does `episode_start` for the rows that it flags.
    """
    actor = self.run.actor
    valuer = self.run.valuer if actor.spec.recurrent else None
    memory_size = actor.spec.memory_size
    critics_size = valuer.memory_size if valuer else 0
    sizes = critics_size, memory_size, actor.action_size, self.explorer.perturbation_size, 1
    query, parts = read_carried(self.run.policy, observation, rng, mask, Recalled(state, episode_start), sizes)
    critic_memories, noisy_memories, action_noise, perturbations, has_explored = parts
    workspace = actor.new_workspace(rows=len(query.rows))
    workspace.memories[:] = query.memories
    acts = clean = actor.act(query.rows, query.masks, None, workspace)

    if rng is None:
        noisy_memories = workspace.memories
    else:
        action_noise = action_noise.astype(np.float64)
        weights = perturbations if perturbations.size else np.zeros((0, actor.spec.size), np.float32)
        behaviour = self.explorer.behaviour(noise={"weights": weights, "actions": action_noise})
        ages = (has_explored[:, 0] != 0).astype(np.int64)  # At 0, the noise starts afresh.
        acts = behaviour.act(query.rows, query.masks, ages, query.streams, workspace._replace(memories=noisy_memories))
        has_explored[:] = 1

    codec = ActionCodec(self.run.policy.action_space)
    wants_q = checks.boolean("return_q", return_q)
    if valuer:
        q, critic_memories = valuer.estimate(query, critic_memories)
    elif wants_q:
        q = self.estimate_q(query, codec.decode(clean.actions, query.batch_shape))
    parts = [critic_memories, noisy_memories, action_noise, perturbations, has_explored]
    result = (
        codec.decode(acts.actions, query.batch_shape),
        carried_on(next_state(actor, query, workspace.memories), parts),
    )
    return (*result, q.reshape(query.batch_shape)[()]) if wants_q else result


def q_values(self: QAgent, observation: object, actions: object = None) -> np.ndarray:
    """Q of the given actions. Without them: that of every discrete choice, or else of the policy's own action."""
    return self.estimate_q(query_of(self.run, "q_values", observation), actions)[()]
