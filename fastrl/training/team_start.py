"""A team's first policies: which agents share one, and what they take over from an initial policy."""

import dataclasses
import reprlib
from collections.abc import Sequence

import numpy as np
from gymnasium import Space

from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl.envs.games.agents import AgentName, concerning
from fastrl.envs.spaces import layout
from fastrl.networks.own import joint_layers
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.team import SharedPolicy, TeamPolicy, joining_layer, policy_in_seat, shared_policies
from fastrl.training import architecture, warm_start
from fastrl.training.run import Run
from fastrl.training.sampling import sampling_policy

SHARINGS = ("alike", "all", "none")
MAX_NETWORKS = 64  # A checkpoint has room for some thousand arrays.
Spaces = tuple[Space, Space]


def _are_alike(first: Spaces, second: Spaces) -> bool:
    """The bounds of observations do not matter to a network, but those of actions do."""
    return layout(first[0]) == layout(second[0]) and first[1] == second[1]


def sharing_groups(spaces: dict[AgentName, Spaces], sharing: str, rule: str) -> list[list[AgentName]]:
    """The agents of each network. `rule` says, for an error, why they must all share one."""
    groups: list[list[AgentName]] = []
    for agent, own in spaces.items():
        alike = (group for group in groups if _are_alike(spaces[group[0]], own))
        if sharing != "none" and (group := next(alike, None)):
            group.append(agent)
        elif sharing == "all" and groups:
            first = groups[0][0]
            raise ValueError(
                f"{rule}, but agent {agent!r:.80} observes {own[0]} and acts in {own[1]},"
                f" while agent {first!r:.80} observes {spaces[first][0]} and acts in {spaces[first][1]}"
            )
        else:
            groups.append([agent])
    if len(groups) > MAX_NETWORKS:
        raise ValueError(f"sharing={sharing!r} needs {len(groups)} networks here, over the limit of {MAX_NETWORKS}")
    return groups


def _policy_of(agent: AgentName, policy: Policy | None) -> Policy | None:
    return policy.policy_for(agent) if isinstance(policy, TeamPolicy) and agent in policy.agents else policy


def new_shared_policy(
    run: Run, agents: Sequence[AgentName], spaces: Spaces, has_index: bool, seed: int
) -> SharedPolicy:
    with concerning(agents[0]):
        trained = (_policy_of(agents[0], each) for each in (run.stored_policy, run.initial_policy))
        images = architecture.images_in(run.settings, spaces[0], *trained)
        shape = architecture.policy_arguments(run.settings, spaces[0], images)
        if has_index and (torso := shape["network"]):
            shape["hidden"] = joint_layers(torso, torso.inputs + len(agents))
        shared = SharedPolicy.without_index(sampling_policy(run, spaces, seed, shape), agents)
        if has_index:
            layer = shared.policy.named_weights[f"{joining_layer(actor_of(shared.policy).spec).name}/w"]
            biases = seeds.generator(seed, "agent index").normal(0, layer.std(), (len(agents), layer.shape[1]))
            shared = dataclasses.replace(shared, biases=frozen(biases, np.float32))
        return _taking_over(run.initial_policy, shared) if run.initial_policy else shared


def _taking_over(initial: Policy, fresh: SharedPolicy) -> SharedPolicy:
    biases = np.zeros_like(fresh.biases)
    if isinstance(initial, TeamPolicy):
        first = policy_in_seat(initial, fresh.agents[0])
        if any(policy_in_seat(initial, agent) is not first for agent in fresh.agents):
            source = next(each for each in shared_policies(initial) if fresh.agents[0] in each.agents)
            if not (len(biases) and set(fresh.agents) <= set(source.agents)):
                raise ValueError(
                    f"initial_policy tells the agents {reprlib.repr(fresh.agents)} apart in a way that their shared"
                    " network cannot; keep its sharing and agent_index, or give one agent's policy_for(...)"
                )
            first = source.policy
            biases = source.biases[[source.agents.index(agent) for agent in fresh.agents]]
        initial = first
    return SharedPolicy(warm_start.transfer(initial, fresh.policy), fresh.agents, frozen(biases, np.float32))
