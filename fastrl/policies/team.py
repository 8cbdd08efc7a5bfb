"""The policies of several agents, some of which may share a network."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.paths import FilePath
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.envs.games.agents import AgentName, checked_names, concerning
from fastrl.networks.spec import Layer, NetworkSpec
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.policy import Policy, actor_of, plain_policy_from_tree, tree_of
from fastrl.policies.variants import with_strict_masks


@functools.lru_cache(maxsize=64)
def joining_layer(spec: NetworkSpec) -> Layer:
    """The one that would read further inputs."""
    wider = dataclasses.replace(spec, inputs=spec.inputs + 1)
    return next(layer for layer, other in zip(spec.layers, wider.layers, strict=True) if layer != other)


@dataclasses.dataclass(frozen=True, eq=False)
class SharedPolicy:
    """One network for several agents. A one-hot index among its inputs comes to a bias for each of them."""

    policy: Policy
    agents: tuple[AgentName, ...]
    biases: np.ndarray  # for the joining layer, a row for each agent; there are none without an index

    @classmethod
    def without_index(cls, policy: Policy, agents: Sequence[AgentName]) -> "SharedPolicy":
        width = joining_layer(actor_of(policy).spec).shape[-1]
        return cls(policy, tuple(agents), np.zeros((0, width), np.float32))

    @functools.cached_property
    def members(self) -> list[Policy]:
        """An ordinary policy for each of the agents."""
        if len(self.biases):
            return [with_strict_masks(self._with_bias(bias)) for bias in self.biases]
        return [with_strict_masks(self.policy)] * len(self.agents)

    def _with_bias(self, bias: np.ndarray) -> Policy:
        spec = actor_of(self.policy).spec
        weights = self.policy.weights.copy()
        spec.named(weights)[f"{joining_layer(spec).name}/b"] += bias
        return self.policy.with_weights(weights)

    def to_tree(self) -> Tree:
        return {"agents": list(self.agents), "policy": tree_of(self.policy), "biases": self.biases}

    @classmethod
    def from_tree(cls, tree: Tree) -> "SharedPolicy":
        bare = cls.without_index(
            plain_policy(plain_policy_from_tree(tree["policy"])), checked_names("agents", tree["agents"])
        )
        rows = len(bare.agents) if len(tree["biases"]) else 0
        biases = checked_like(np.zeros((rows, bare.biases.shape[1]), np.float32), tree["biases"], "the agents' biases")
        return dataclasses.replace(bare, biases=frozen(biases, np.float32))


def plain_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy) or isinstance(policy, TeamPolicy | CodedPolicy) or actor_of(policy).extend:
        raise TypeError(f"an agent needs a fastrl.Policy of one agent, without codes or an expert; got {policy!r:.200}")
    return policy


class TeamPolicy(Policy):
    """What IPPO, MAPPO and SelfPlay train: a policy for each agent, which `policy_for` gives.

    Make one from a dict of policies by agent. `turn_based` says that `fastrl.evaluate` is to seat it against an
    opponent. Its spaces, weights and statistics are the first agent's.
    """

    def __init__(self, policies: Mapping[AgentName, Policy], *, turn_based: bool = False) -> None:
        if not isinstance(policies, Mapping):
            raise TypeError(f"policies must be a dict of policies by agent, got {reprlib.repr(policies)}")
        agents = checked_names("policies", list(policies))
        sharers: dict[Policy, list[AgentName]] = {}
        for agent, policy in zip(agents, policies.values(), strict=True):
            sharers.setdefault(plain_policy(policy), []).append(agent)
        shared = [SharedPolicy.without_index(policy, names) for policy, names in sharers.items()]
        vars(self).update(vars(team_of(agents, shared, checks.boolean("turn_based", turn_based))))

    _agents: tuple[AgentName, ...]
    _shared: tuple[SharedPolicy, ...]
    _places: dict[AgentName, tuple[SharedPolicy, int]]
    _turn_based: bool

    @property
    def agents(self) -> tuple[AgentName, ...]:
        """Their names."""
        return self._agents

    @property
    def turn_based(self) -> bool:
        """Whether it plays one seat of a game against an opponent, and not every agent at once."""
        return self._turn_based

    def policy_for(self, agent: AgentName) -> Policy:
        """An ordinary policy, for that agent's own observations as the environment gives them."""
        if not isinstance(agent, str | int | np.integer) or agent not in self._places:
            names = ", ".join(map(repr, self._agents[:12])) + (", ..." if len(self._agents) > 12 else "")
            raise ValueError(f"unknown agent {reprlib.repr(agent)}; expected one of {names}")
        shared, place = self._places[agent]
        return shared.members[place]

    def _is_by_agent(self, values: object) -> bool:
        return isinstance(values, Mapping) and all(name in self._places for name in values)

    def _only(self) -> Policy:
        """The policy that all the agents have, if they do."""
        if not is_uniform(self):
            raise ValueError(
                f"the agents {reprlib.repr(self._agents)} have different policies; use policy_for(agent),"
                " or give act and step a dict of observations by agent"
            )
        return self._shared[0].members[0]

    def _by_agent(self, name: str, values: Any) -> Mapping[AgentName, Any]:
        if values is not None and not self._is_by_agent(values):
            raise ValueError(f"{name} must be a dict by agent, as the observations are; got {reprlib.repr(values)}")
        return values or {}

    def act(self, observation: Any, *, rng: np.random.Generator | None = None, mask: Any = None) -> Any:
        """A dict of actions for a dict of observations by agent, with any masks likewise.

        Where all the agents have the same policy, it also takes one agent's observation.
        """
        if not self._is_by_agent(observation):
            return self._only().act(observation, rng=rng, mask=mask)
        masks = self._by_agent("mask", mask)
        actions = {}
        for agent, own in observation.items():
            with concerning(agent):
                actions[agent] = self.policy_for(agent).act(own, rng=rng, mask=masks.get(agent))
        return actions

    def step(
        self,
        observation: Any,
        state: Any = None,
        *,
        episode_start: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        mask: Any = None,
    ) -> tuple[Any, Any]:
        """As `act`, for policies that remember. The state is by agent too, and keeps those that did not act."""
        if not self._is_by_agent(observation):
            return self._only().step(observation, state, episode_start=episode_start, rng=rng, mask=mask)
        if episode_start is not None:
            raise ValueError("episode_start does not apply to a dict by agent; begin a game with state=None")
        masks = self._by_agent("mask", mask)
        states = dict(self._by_agent("state", state))
        actions = {}
        for agent, own in observation.items():
            with concerning(agent):
                policy = self.policy_for(agent)
                actions[agent], states[agent] = policy.step(own, states.get(agent), rng=rng, mask=masks.get(agent))
        return actions, states

    def query(self, observation: object, outputs: str | Sequence[str], **options: Any) -> dict[str, Any]:
        """As a Policy's, where all the agents have the same one."""
        return self._only().query(observation, outputs, **options)

    def with_weights(self, weights: ArrayLike) -> Policy:
        """An ordinary Policy, where all the agents have the same one."""
        return self._only().with_weights(weights)

    def with_observation_stats(self, mean: ArrayLike, std: ArrayLike, *, clip: float | None = 5.0) -> Policy:
        """An ordinary Policy, where all the agents have the same one."""
        return self._only().with_observation_stats(mean, std, clip=clip)

    def export(self, path: FilePath, *, mask_input: bool = False) -> None:
        """As a Policy's, where all the agents have the same one. Otherwise, export each `policy_for(agent)`."""
        if not is_uniform(self):
            raise ValueError(
                f"the agents {reprlib.repr(self._agents)} have different policies; export each policy_for(agent)"
            )
        self._only().export(path, mask_input=mask_input)

    def _to_tree(self) -> Tree:
        shared = [each.to_tree() for each in self._shared]
        return {"agents": list(self._agents), "shared": shared, "turn_based": self._turn_based}

    def __reduce__(self) -> tuple[Callable[..., Policy], tuple[object, ...]]:
        return team_from_tree, (self._to_tree(),)

    def __repr__(self) -> str:
        return f"TeamPolicy({', '.join(f'{reprlib.repr(each.agents)}: {each.policy}' for each in self._shared)})"


def team_of(agents: Sequence[AgentName], shared: Sequence[SharedPolicy], turn_based: bool) -> TeamPolicy:
    places = {agent: (each, place) for each in shared for place, agent in enumerate(each.agents)}
    if places.keys() != set(agents) or sum(len(each.agents) for each in shared) != len(agents):
        raise ValueError(f"each of the agents {reprlib.repr(agents)} must have one policy")
    team = object.__new__(TeamPolicy)
    first, place = places[agents[0]]
    vars(team).update(vars(first.members[place]))
    vars(team).update(_agents=tuple(agents), _shared=tuple(shared), _places=places, _turn_based=turn_based)
    return team


def policy_in_seat(policy: Policy, agent: AgentName) -> Policy:
    """What plays that agent. Self-play's one policy also suits a game that has other names for its players."""
    if not isinstance(policy, TeamPolicy):
        return plain_policy(policy)
    return policy._only() if policy.turn_based and agent not in policy.agents else policy.policy_for(agent)


def is_uniform(team: TeamPolicy) -> bool:
    """Whether all its agents have the same policy."""
    return len(team._shared) == 1 and not len(team._shared[0].biases)


def shared_policies(team: TeamPolicy) -> tuple[SharedPolicy, ...]:
    return team._shared


def with_shared(team: TeamPolicy, shared: Sequence[SharedPolicy]) -> TeamPolicy:
    return team_of(team.agents, shared, team.turn_based)


def team_from_tree(tree: Tree) -> TeamPolicy:
    agents = checked_names("agents", tree["agents"])
    checks.integer("the number of a team's networks", len(tree["shared"]), 1, len(agents))
    shared = [SharedPolicy.from_tree(each) for each in tree["shared"]]
    return team_of(agents, shared, checks.boolean("turn_based", tree["turn_based"]))
