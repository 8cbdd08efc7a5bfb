"""An agent's answers about its policy and its value function together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base.treefile import Tree
from fastrl.envs.spaces import ActionCodec
from fastrl.policies.carried import carried_on, read_carried
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.queries import Query, Recalled, answer, check_outputs, output_names


class Valuer(NamedTuple):
    """`estimate(query, memories)` gives each row's expected return, and the value function's next memories."""

    estimate: Callable[[Query, np.ndarray], tuple[np.ndarray, np.ndarray]]
    memory_size: int = 0


def ask(
    policy: Policy,
    valuer: Valuer,
    observation: object,
    outputs: str | Sequence[str],
    action: ArrayLike | None,
    recalled: Recalled,
    rng: np.random.Generator | None,
    mask: ArrayLike | None,
) -> Tree:
    """As `Policy.query`. The state holds the value function's memory after the policy's."""
    actor = actor_of(policy)
    names = output_names(outputs)
    of_policy = check_outputs(actor, [*(name for name in names if name != "value"), "state"], action is not None)
    query, (memories,) = read_carried(policy, observation, rng, mask, recalled, [valuer.memory_size])
    values, memories = valuer.estimate(query, memories)
    found = answer(actor, ActionCodec(policy.action_space), query, of_policy, action)
    found |= {"value": values.reshape(query.batch_shape)[()], "state": carried_on(found["state"], [memories])}
    return {name: found[name] for name in names}
