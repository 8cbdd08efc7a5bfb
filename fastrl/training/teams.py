"""A run's games and the team that plays them: all that methods for several agents share, but for their learner."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import RunningStats
from fastrl.envs.games.agents import AgentName
from fastrl.envs.games.source import GameSource
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.scaling import warn_of_unsuited_scales
from fastrl.policies.team import SharedPolicy, TeamPolicy, joining_layer, shared_policies, team_of, with_shared
from fastrl.rollouts.games.compiled_engine import open_game_engine
from fastrl.rollouts.games.engine import Finished, GameEngine
from fastrl.rollouts.records import joined
from fastrl.rollouts.tasks import with_inputs
from fastrl.storage.episodes import Ended
from fastrl.training import warm_start
from fastrl.training.agent import AnyAgent
from fastrl.training.own_code import ValueNetworkSettings
from fastrl.training.run import Run
from fastrl.training.sampling import RolloutSettings, require_room_for_epochs
from fastrl.training.team_start import new_shared_policy, sharing_groups


def open_games(run: Run, algorithm: str, turn_based: bool) -> GameEngine:
    """The run's environments, provided that they have the interface that the algorithm needs."""
    assert isinstance(run.source, GameSource)
    num_envs = run.source.check_num_envs(run.settings.num_envs)
    run.envs = engine = open_game_engine(run.source, num_envs, run.settings.seed, run.threads, run.info_keys)
    if engine.roster.turn_based and not turn_based:
        raise TypeError(
            f"{algorithm} needs PettingZoo's parallel interface, but the agents of {run.source.name} take turns;"
            " give its parallel_env or wrap it in pettingzoo.utils.aec_to_parallel, or train it with SelfPlay"
        )
    if turn_based and not engine.roster.turn_based:
        raise TypeError(
            f"{algorithm} needs PettingZoo's turn-based (AEC) interface, but {run.source.name} is a parallel one;"
            " wrap it in pettingzoo.utils.parallel_to_aec, or train it with IPPO or MAPPO"
        )
    return engine


def team_in(run: Run) -> TeamPolicy:
    assert isinstance(run.policy, TeamPolicy)
    return run.policy


def actors_of(team: TeamPolicy) -> list[Actor]:
    return [actor_of(team.policy_for(agent)) for agent in team.agents]


class SharedTrainee:
    """One network of the run's team, as a learner sees it. Its weights live in the run's policy.

    A row of its inputs is an agent's observation, then any view of the whole game, which only the critic reads, and
    then any one-hot index of the agent.
    """

    def __init__(self, run: Run, number: int, shared: SharedPolicy, engine: GameEngine, seed: int) -> None:
        self._run = run
        self._number = number
        self._seed = seed
        self._view_space = engine.view_space
        self._places = [engine.roster.agents.index(agent) for agent in shared.agents]
        self.updates = 0
        self.lanes = len(shared.agents) * run.settings.num_envs
        own = actor_of(shared.policy).spec
        self._layer = f"{joining_layer(own).name}/w"
        self._view = slice(own.inputs, own.inputs + engine.view_size)
        self._index = slice(self._view.stop, self._view.stop + len(shared.biases))
        spans = _spans(slice(0, own.inputs), self._index) if engine.view_size else None
        self._spec = dataclasses.replace(own, inputs=self._index.stop, spans=spans)
        self._own_stats = run.add(RunningStats(own.inputs), f"observations{number}")
        self._view_stats = run.add(RunningStats(engine.view_size), f"views{number}") if engine.view_size else None
        if run.initial_policy:
            warm_start.inherit_statistics(shared.policy, self._own_stats)

    @property
    def _shared(self) -> SharedPolicy:
        return shared_policies(team_in(self._run))[self._number]

    @property
    def _index_input(self) -> float:
        """What is left of a 1 once the inputs are clipped."""
        return min(1.0, actor_of(self._shared.policy).scaling.clip)

    @property
    def weights(self) -> np.ndarray:
        parts = self._shared.policy.named_weights
        parts[self._layer] = np.concatenate([parts[self._layer], self._shared.biases / self._index_input])
        return np.concatenate(list(parts.values()), axis=None)

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        shared = self._shared
        parts = self._spec.named(weights)
        parts[self._layer], rows = np.split(parts[self._layer], [len(parts[self._layer]) - len(shared.biases)])
        policy = shared.policy.with_weights(np.concatenate(list(parts.values()), axis=None))
        networks = list(shared_policies(team := team_in(self._run)))
        networks[self._number] = SharedPolicy(policy, shared.agents, frozen(rows * self._index_input, np.float32))
        self._run.policy = with_shared(team, networks)

    @property
    def actor(self) -> Actor:
        own = actor_of(self._shared.policy)
        further = self._spec.inputs - own.spec.inputs
        shift = np.pad(own.scaling.shift, (0, further))
        scale = np.pad(own.scaling.scale, (0, further), constant_values=1)
        if self._view_stats:
            shift[self._view] = self._view_stats.mean
            std = np.maximum(self._view_stats.std, self._run.settings.min_observation_std)
            scale[self._view] = 1 / std.astype(np.float32)
        scaling = InputScaling(frozen(shift, np.float32), frozen(scale, np.float32), own.scaling.clip)
        return Actor(self._spec, own.head, frozen(self.weights, np.float32), scaling, images=own.images)

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        return seeds.generator(self._seed, purpose, index)

    def value_spec(self, like: NetworkSpec, hidden: tuple[int, ...] | None) -> NetworkSpec:
        """A critic reads any view in place of the observation, or beside it if it has the policy's own first layers."""
        run = self._run
        like = dataclasses.replace(like, spans=None)
        has_own_layers = (like.encoder or like.torso) and not run.settings_of(ValueNetworkSettings).value_network
        if self._view_space is None or has_own_layers:
            policy = self._shared.policy
            return run.value_spec(like, hidden, space=policy.observation_space, images=actor_of(policy).images)
        seen = slice(self._view.start, self._index.stop)
        like = dataclasses.replace(like, inputs=seen.stop - seen.start, encoder=None, torso=None)
        spec = run.value_spec(like, hidden, space=self._view_space)
        return dataclasses.replace(spec, inputs=self._spec.inputs, spans=_spans(seen))

    def batch_of(self, by_agent: Sequence[Batch]) -> Batch:
        """Its agents' batches side by side."""
        batch = joined([by_agent[place] for place in self._places])
        count = self._index.stop - self._index.start
        return with_inputs(batch, np.eye(count).repeat(self.lanes // count, axis=0)) if count else batch

    def observe(self, batch: Batch) -> None:
        """Lets the statistics follow it."""
        valid = None if batch.valid.all() else batch.valid
        self._own_stats.update(batch.observations[:, :, : self._view.start], valid=valid)
        if self._view_stats:
            self._view_stats.update(batch.observations[:, :, self._view], valid=valid)

    def standardized(self, shared: SharedPolicy) -> SharedPolicy:
        return dataclasses.replace(shared, policy=self._run.standardized(shared.policy, self._own_stats))

    def state_dict(self) -> Tree:
        return {"updates": self.updates}

    def load_state_dict(self, state: Tree) -> None:
        self.updates = state["updates"]


def _spans(*parts: slice) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in parts if part.stop > part.start)


class Team:
    """Starts the run's policy, with a trainee for each network. `rule` is as in `sharing_groups`."""

    def __init__(self, run: Run, engine: GameEngine, sharing: str, agent_index: bool, rule: str) -> None:
        self._run = run
        self.engine = engine
        roster = engine.roster
        spaces = dict(
            zip(roster.agents, zip(engine.observation_spaces, roster.action_spaces, strict=True), strict=True)
        )
        groups = sharing_groups(spaces, sharing, rule)
        own_seeds = [run.settings.seed, *(run.derived_seed(f"network {number}") for number in range(1, len(groups)))]
        networks = [
            new_shared_policy(run, agents, spaces[agents[0]], agent_index and len(agents) > 1, seed)
            for agents, seed in zip(groups, own_seeds, strict=True)
        ]
        team = team_of(roster.agents, networks, roster.turn_based)
        engine.seat(actors_of(team))
        self.trainees = [
            SharedTrainee(run, number, shared, engine, seed)
            for number, (shared, seed) in enumerate(zip(networks, own_seeds, strict=True))
        ]
        run.adopt(team, self._standardized)
        run.keep_in_step(self._follow_settings)

    def _standardized(self, policy: Policy) -> Policy:
        assert isinstance(policy, TeamPolicy)
        pairs = zip(self.trainees, shared_policies(policy), strict=True)
        return with_shared(policy, [trainee.standardized(shared) for trainee, shared in pairs])

    def _follow_settings(self) -> None:
        run = self._run
        self.steps = run.settings_of(RolloutSettings).rollout_steps
        run.steps_per_iteration = self.steps * run.settings.num_envs
        require_room_for_epochs(run, run.steps_per_iteration * len(self.engine.roster.agents))

    def count(self, batches: Sequence[Batch], finished: Finished) -> None:
        """As `Run.count`, with a batch for each trainee. A game's return is the mean over the seats in training."""
        run = self._run
        for trainee, batch in zip(self.trainees, batches, strict=True):
            if not run.steps:
                warn_of_unsuited_scales(trainee.actor, batch)
            if run.settings.normalize_observations:
                trainee.observe(batch)
        counted = (finished.lineups == 0) & ~np.isnan(finished.returns)
        returns = finished.returns.sum(axis=1, where=counted) / np.maximum(counted.sum(axis=1), 1)
        run.count_episodes(Ended(finished.steps, finished.envs, finished.lengths, returns, finished.info))
        run.steps += self.steps * run.settings.num_envs
        run.updates = sum(trainee.updates for trainee in self.trainees)
        run.adopt_observation_stats()


def policy_for(self: AnyAgent, agent: AgentName) -> Policy:
    """That agent's policy as it is now, for its own observations as the environment gives them."""
    return team_in(self.run).policy_for(agent)
