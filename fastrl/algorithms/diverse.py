"""A set of policies, each rewarded for reaching observations that tell it apart from the others."""

import dataclasses
import functools

import numpy as np

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._ext.rollout import Batch
from fastrl.algorithms.npo import NPOSettings, chosen_optimization
from fastrl.networks.encoder import Convolutions, check_convolutions
from fastrl.networks.spec import check_hidden
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, trained_sources
from fastrl.policies.policy import Policy
from fastrl.rewards.diversity import MAX_POLICIES, Diversity, check_prior
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.policy_engines import PolicyEngines
from fastrl.rollouts.records import joined
from fastrl.storage.episodes import endings
from fastrl.storage.history import Metrics, pooled_metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.fields import same_as, setting
from fastrl.training.parts import Group
from fastrl.training.periodic_evaluation import Task
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import sampling_policy
from fastrl.training.trainees import SidePolicy


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiverseSettings(NPOSettings):
    policies: int = setting(
        4,
        functools.partial(checks.integer, minimum=2, maximum=MAX_POLICIES),
        "The number of policies to train. Each has num_envs environments of its own.",
    )
    diversity_scale: Schedule = setting(
        1.0,
        f.schedule,
        "The weight of the diversity reward, log q(policy | observation) - log p(policy), where q is a classifier and"
        " p is diversity_prior.",
        change=f.ANY_TIME,
    )
    diversity_prior: str | tuple[float, ...] | None = setting(
        None,
        f.optional(check_prior),
        "The prior probability of each policy, such as 0.75,0.25. None means equal probabilities.",
    )
    diversity_last_rewarded: bool = setting(
        False, f.flag, "Also show the diversity classifier the observation after the episode's latest positive reward."
    )
    diversity_hidden: tuple[int, ...] | None = setting(
        None,
        f.optional(check_hidden),
        "The sizes of the diversity classifier's hidden layers. None means 512,512 for images of 36x36 or more, and"
        " otherwise 64,64.",
    )
    diversity_convolutions: str | Convolutions | None = setting(
        None,
        f.optional(check_convolutions),
        "The diversity classifier's convolutions. None means nature for images of 36x36 or more.",
    )
    diversity_learning_rate: float = setting(
        1e-3, f.positive, "The learning rate of the diversity classifier.", change=f.ANY_TIME
    )
    diversity_epochs: int = setting(
        1,
        f.repeats,
        "The number of passes that the diversity classifier makes over each iteration's steps.",
        change=f.ANY_TIME,
    )
    log_kl: bool = same_as(NPOSettings, "log_kl", False)


def _classifier(settings: DiverseSettings) -> Diversity:
    prefix = "diversity_"
    options = {name.removeprefix(prefix): value for name, value in vars(settings).items() if name.startswith(prefix)}
    return Diversity(policies=settings.policies, **options)


def _mean_return(batch: Batch) -> float:
    """Of the episodes that ended in it."""
    returns = batch.episode_returns.take(endings(batch))
    return float(returns.mean()) if len(returns) else np.nan


class Member:
    """One policy of the set, and what improves it."""

    def __init__(self, run: Run[DiverseSettings], index: int, weights: np.ndarray, seed: int) -> None:
        learned = run.learned.add(Group(), str(index))
        self.policy = learned.add(SidePolicy(run, weights, seed))
        self.optimization = chosen_optimization(run, self.policy, learned)
        run.add(self.optimization.advantages, f"reward_scaler{index}")


class Diverse(Agent[DiverseSettings]):
    """A set of policies that a classifier rewards for going to different places. By default each learns as in PPO.

    They are `policies`, and `policy` is the first.

    Policy k earns log q(k | next observation) - log p(k), where q is the classifier and p is `diversity_prior`. That is
    0 while q knows no more than p, and never above -log p(k). All policies take equally many steps, and q's loss weighs
    them by p. The classifier is `reward_sources["diversity"]`. It has leaky ReLU layers, and trains on minibatches of
    256.

    Each policy has its own environments, baseline and optimiser. They share the observation statistics and any other
    reward sources. The metrics add `diversity/accuracy`, `diversity/loss` and `episode_return/K`. The learners' own
    metrics are means over the set, except for `largest_kl`.
    """

    name = "diverse"
    settings_class = DiverseSettings
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)

    def build(self, run: Run[DiverseSettings]) -> None:
        settings = run.settings
        if run.source.fixed_num_envs:
            raise ValueError(
                "each policy needs environments of its own; pass an id, or a factory such as lambda: MyEnv()"
            )
        run.envs = self.engines = PolicyEngines([run.open_engine()])
        run.start(sampling_policy(run))
        self._classifier = _classifier(settings)
        self.rewards = Rewards(run, [self._classifier])
        self.rewards.keep_in_step(self._follow_settings)
        self.members = [Member(run, 0, run.weights, settings.seed)]
        for index in range(1, settings.policies):
            seed = int(run.rng("policies", index).integers(2**63))
            weights = run.weights if run.initial_policy else sampling_policy(run, seed=seed).weights
            self.members.append(Member(run, index, weights, seed))
            engine = open_engine(
                run.source, settings.num_envs, seed, run.threads, run.info_keys, None, run.needs_frames, run.cluster
            )
            self.engines.each.append(engine)

    def _follow_settings(self) -> None:
        run = self.run
        settings = run.settings
        run.steps_per_iteration = settings.policies * settings.rollout_steps * settings.num_envs
        step_bytes = 32 * settings.epochs + 8 * run.actor.spec.inputs
        checks.fits_in_memory("policies * rollout_steps * num_envs", run.steps_per_iteration * step_bytes)
        self._classifier.scale = settings.diversity_scale
        self._classifier.learning_rate = settings.diversity_learning_rate
        self._classifier.epochs = settings.diversity_epochs

    def iterate(self, run: Run[DiverseSettings]) -> Metrics:
        actors = [member.policy.actor for member in self.members]
        rollouts = [Rollout(*each) for each in self.engines.collect(actors, run.settings.rollout_steps)]
        together = joined([rollout.batch for rollout in rollouts])
        if not together.valid.any():  # The environments did nothing but reset.
            return {}
        labels = np.broadcast_to(np.arange(len(actors)).repeat(run.settings.num_envs), together.valid.shape)
        rewards = np.split(self.rewards.score(together, policies=labels).rewards, len(actors), axis=1)
        each = [
            member.optimization.improve(rollout.batch._replace(rewards=own))
            for member, rollout, own in zip(self.members, rollouts, rewards, strict=True)
            if rollout.batch.valid.any()
        ]
        metrics = pooled_metrics(each)
        run.weights = self.members[0].policy.weights
        run.updates = sum(member.policy.updates for member in self.members)
        metrics |= self.rewards.train()
        run.count(*rollouts)
        return metrics | {f"episode_return/{i}": _mean_return(rollout.batch) for i, rollout in enumerate(rollouts)}

    def tasks(self, run: Run[DiverseSettings]) -> list[Task]:
        policies: list[Policy] = [self.policy.with_weights(member.policy.weights) for member in self.members]
        return [(policy, run.env, run.source.kwargs) for policy in policies]
