"""Several players' actors as one network, in which each player's units connect only to each other."""

import dataclasses

import numpy as np
from gymnasium import spaces

from fastrl.envs.spaces import ObservationCodec
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.policy import Policy, actor_of


@dataclasses.dataclass(frozen=True)
class Players:
    spec: NetworkSpec
    observation_sizes: tuple[int, ...]
    action_size: int

    def connections(self) -> np.ndarray:
        """1 for each weight within a player, and 0 for each between two."""
        count = len(self.observation_sizes)
        owners = [np.repeat(np.arange(count), self.observation_sizes)]
        owners += [np.arange(units) * count // units for units in self.spec.hidden]
        owners.append(np.resize(np.arange(self.action_size) * count // self.action_size, self.spec.outputs))
        mask = np.ones(self.spec.size, np.float32)
        for name, sources, targets in zip(self.spec.layer_names, owners, owners[1:], strict=False):
            self.spec.named(mask)[f"{name}/w"][:] = sources[:, None] == targets
        return mask


def players_of(policy: Policy, count: int) -> Players | None:
    if count == 1:
        return None
    actor = actor_of(policy)
    space = policy.observation_space
    if actor.spec.layer_norm or actor.extend:
        raise ValueError(
            "players cannot be combined with layer_norm or expert, which would show each the others' inputs"
        )
    if actor.spec.encoder or actor.spec.recurrent:
        raise ValueError("players cannot be combined with a recurrent or an image policy")
    if actor.spec.torso or actor.spec.spans:
        raise ValueError("players cannot be combined with network, or with parts that only the critic sees")
    if min(actor.spec.hidden, default=count) < count:
        raise ValueError(f"each layer in hidden is shared out among {count} players, got {actor.spec.hidden}")
    if (policy.action_space.shape or (0,))[0] != count:
        raise ValueError(f"players={count} needs actions whose first axis has that length, got {policy.action_space}")
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space) == count:
        parts = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
        sizes = tuple(ObservationCodec(part).size for part in parts)
    elif isinstance(space, spaces.Box) and space.shape[:1] == (count,):
        sizes = (actor.spec.inputs // count,) * count
    else:
        raise ValueError(f"players={count} needs observations with that many parts or rows, got {space}")
    return Players(actor.spec, sizes, actor.action_size)
