"""A caller's state that holds a policy's own, followed by further parts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastrl.envs.spaces import ObservationCodec
from fastrl.policies.policy import Policy, actor_of, read_query
from fastrl.policies.queries import Query, Recalled, state_rows


def read_carried(
    policy: Policy,
    observation: object,
    rng: np.random.Generator | None,
    mask: ArrayLike | None,
    recalled: Recalled,
    sizes: Sequence[int],
) -> tuple[Query, list[np.ndarray]]:
    """The query, and the rows of the parts that have those `sizes`. They are 0 where an episode begins."""
    shape = ObservationCodec(policy.observation_space).batch_shape(observation)
    edges = np.cumsum([actor_of(policy).state_size, *sizes])
    rows, fresh = state_rows(recalled, shape, int(edges[-1]))
    own, *parts = (part.copy() for part in np.split(rows, edges[:-1], axis=1))
    own_state = Recalled(own.reshape(*shape, edges[0]), fresh.reshape(shape))
    return read_query(policy, observation, rng, mask, own_state), parts


def carried_on(own: np.ndarray, parts: Sequence[np.ndarray]) -> np.ndarray:
    """The next state, from the policy's own and the rows of the further parts."""
    shaped = [part.reshape(*own.shape[:-1], part.shape[1]) for part in parts]
    return np.concatenate([own, *shaped], axis=-1, dtype=np.float32)
