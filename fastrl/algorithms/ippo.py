"""Independent PPO: each agent of a parallel game is a stream of PPO's steps (Yu et al. 2022, arXiv 2103.01955)."""

import dataclasses
from collections.abc import Sequence

from fastrl._base.schedules import Schedule
from fastrl._ext.rollout import Batch
from fastrl.algorithms.ppo import PPOLearner, PPOLoss, PPOLossSettings
from fastrl.envs.games.source import GameSource
from fastrl.rollouts.games.engine import Finished, GameEngine
from fastrl.rollouts.scores import known_mean
from fastrl.storage.history import Metrics, pooled_metrics
from fastrl.training import fields as f
from fastrl.training.advantages import Advantages, EntropySettings, entropy_bonus
from fastrl.training.agent import Agent
from fastrl.training.baselines import new_baseline
from fastrl.training.fields import same_as, setting
from fastrl.training.parts import Group
from fastrl.training.policy_gradient import KLSettings, PolicyGradientSettings, TargetKLSettings, model_of
from fastrl.training.run import Run
from fastrl.training.sampling import RolloutSettings
from fastrl.training.settings import ImageSettings, KeySettings, MemorySettings
from fastrl.training.team_evaluation import PeriodicGames
from fastrl.training.team_start import SHARINGS
from fastrl.training.teams import SharedTrainee, Team, actors_of, open_games, policy_for, team_in


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeamSettings(
    PPOLossSettings,
    KeySettings,
    ImageSettings,
    MemorySettings,
    TargetKLSettings,
    KLSettings,
    EntropySettings,
    RolloutSettings,
    PolicyGradientSettings,
):
    """Those of PPO that IPPO, MAPPO and SelfPlay have too."""

    agent_index: bool = setting(
        True,
        f.flag,
        "Give a shared network the index of the agent that it acts for.",
        needs=f.when("sharing", "alike", "all"),
    )
    log_kl: bool = same_as(KLSettings, "log_kl", False)
    num_envs: int = same_as(PolicyGradientSettings, "num_envs", 16)
    rollout_steps: int = same_as(RolloutSettings, "rollout_steps", 128)
    batch_size: int = same_as(PolicyGradientSettings, "batch_size", 512)
    learning_rate: Schedule = same_as(PolicyGradientSettings, "learning_rate", 7e-4)
    entropy_coef: Schedule = same_as(EntropySettings, "entropy_coef", 0.01)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IPPOSettings(TeamSettings):
    sharing: str = setting(
        "alike", f.one_of(SHARINGS), "Which agents share a network: alike (those with equal spaces), all or none."
    )
    # The other agents' draws make distant rewards mostly noise.
    gamma: float = same_as(TeamSettings, "gamma", 0.95)


class NetworkLearner:
    """PPO for one network, on the steps of all the agents that share it. Each has its own ratio and advantages."""

    def __init__(self, run: Run[TeamSettings], trainee: SharedTrainee, number: int) -> None:
        learned = run.learned.add(Group(), str(number))
        learned.add(trainee)
        baseline = new_baseline(run, trainee, jointly=True, lanes=trainee.lanes, spec_of=trainee.value_spec)
        self.baseline = learned.add(baseline)
        self.advantages = run.add(Advantages(run, trainee, baseline, trainee.lanes), f"reward_scaler{number}")
        loss = PPOLoss(model_of(trainee, baseline), entropy_bonus(run.settings))
        self.learner = learned.add(PPOLearner(run, trainee, baseline, loss))

    def learn(self, batch: Batch) -> Metrics:
        estimate = self.advantages.estimate(batch)
        metrics = self.learner.learn(estimate.table)
        return metrics | self.baseline.fit(batch, estimate.table) | estimate.metrics


class TeamLearner:
    def __init__(self, run: Run[TeamSettings], team: Team) -> None:
        self.team = team
        self.networks = [NetworkLearner(run, trainee, number) for number, trainee in enumerate(team.trainees)]

    def learn(self, by_agent: Sequence[Batch], finished: Finished) -> Metrics:
        """A network whose agents have not acted stays as it is."""
        batches = [trainee.batch_of(by_agent) for trainee in self.team.trainees]
        each = [network.learn(own) for network, own in zip(self.networks, batches, strict=True) if own.valid.any()]
        self.team.count(batches, finished)
        return pooled_metrics(each)


def parallel_learner(run: Run[IPPOSettings], engine: GameEngine) -> TeamLearner:
    settings = run.settings
    run.evaluation = PeriodicGames
    rule = "sharing='all' needs agents with equal spaces, which 'alike' and 'none' do not"
    return TeamLearner(run, Team(run, engine, settings.sharing, settings.agent_index, rule))


def play_and_learn(run: Run[IPPOSettings], learner: TeamLearner) -> Metrics:
    team = learner.team
    by_agent, finished = team.engine.collect([actors_of(team_in(run))], team.steps)
    metrics = learner.learn(by_agent, finished)
    returns = zip(team.engine.roster.agents, finished.returns.T, strict=True)
    return metrics | {f"episode_return/{agent}": known_mean(own) for agent, own in returns}


class IPPO(Agent[IPPOSettings]):
    """PPO for each agent of a parallel PettingZoo environment, with a critic that sees that agent's observation.

    The following also holds for MAPPO and SelfPlay:

    - Every agent must be among `possible_agents`, and its name must be text or a whole number.

    - If an agent terminates before the others, the game goes on. Its later rewards count in its return, but teach
    nothing.

    - If an agent is truncated, its last step bootstraps from its last observation.

    - An agent that joins late or comes back learns from the steps that it takes, with a new memory each time.

    - An `action_mask` in an agent's observation or info must allow some action, unless the agent is done.

    - A key of `log_info` is logged as the mean over the agents' last infos. `is_success` must be true for all that give
    it.

    - `initial_policy` takes a team, or one policy for all the agents.

    `sharing="none"` works for up to 64 agents, and "all" is an error unless all agents have equal spaces.

    `episode_return` is the mean over the agents that took part in a game. `episode_return/AGENT` and
    `eval_return/AGENT` are each agent's own. Losses are means over the networks.
    """

    name = "ippo"
    settings_class = IPPOSettings
    source_class = GameSource
    uses_clusters = False
    policy_for = policy_for

    def build(self, run: Run[IPPOSettings]) -> None:
        self.learner = parallel_learner(run, open_games(run, "IPPO", turn_based=False))

    def iterate(self, run: Run[IPPOSettings]) -> Metrics:
        return play_and_learn(run, self.learner)
