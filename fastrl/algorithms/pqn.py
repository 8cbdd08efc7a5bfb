"""Parallelised Q-learning (Gallici et al. 2024, arXiv 2407.04811): Q(lambda) without a replay or a target network.

Unlike the authors' code, it bootstraps through a time limit.
"""

import dataclasses

import numpy as np
from gymnasium import spaces

from fastrl._base.schedules import Schedule
from fastrl._ext.rollout import Batch
from fastrl.algorithms.dqn import DQNSettings
from fastrl.arrays import gae
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.options.reward_sources import RESTORED_SOURCES, Rewards, RewardSettings, trained_sources
from fastrl.policies.policy import Policy, Query
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.agent import Agent
from fastrl.training.baselines import BaselineSettings, FittingSettings, Values, best_allowed, greedy_values
from fastrl.training.exploration import Exploration, Explorer
from fastrl.training.fields import same_as, setting
from fastrl.training.own_code import LossTermSettings, NetworkSettings
from fastrl.training.policy_gradient import PolicyAdam
from fastrl.training.run import Run
from fastrl.training.sampling import Collector, RolloutSettings, table_of
from fastrl.training.settings import (
    GradientSettings,
    GrowthSettings,
    ImageSettings,
    KeySettings,
    MemorySettings,
    RunSettings,
    SamplingSettings,
)
from fastrl.training.valuation import Valuer
from fastrl.updates.descent import AdamStep
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss
from fastrl.updates.models import outputs_of
from fastrl.updates.policy_gradient import with_terms
from fastrl.updates.tables import Minibatch
from fastrl.updates.transitions import at_actions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQNSettings(
    RewardSettings,
    LossTermSettings,
    KeySettings,
    NetworkSettings,
    GrowthSettings,
    ImageSettings,
    MemorySettings,
    RolloutSettings,
    FittingSettings,
    GradientSettings,
    RunSettings,
):
    total_steps: int = same_as(RunSettings, "total_steps", 500_000)
    num_envs: int = same_as(RunSettings, "num_envs", 32)
    activation: str = same_as(RunSettings, "activation", "relu")
    layer_norm: bool = same_as(SamplingSettings, "layer_norm", True)
    conv_layer_norm: bool = same_as(ImageSettings, "conv_layer_norm", True)
    rollout_steps: int = same_as(RolloutSettings, "rollout_steps", 32)
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", "linear:1e-3,1e-5")
    epochs: int = same_as(FittingSettings, "epochs", 4)
    max_grad_norm: float | None = same_as(FittingSettings, "max_grad_norm", 10.0)
    gamma: float = same_as(BaselineSettings, "gamma")
    epsilon: Schedule = same_as(DQNSettings, "epsilon", "linear:1,0.05,0.2")
    q_lambda: float = setting(
        0.65,
        f.fraction,
        "The lambda of the Q(lambda) targets, which trades bias (at 0) against variance (at 1).",
        change=f.ANY_TIME,
    )
    reward_scale: float = setting(1.0, f.positive, "The factor by which rewards are multiplied for learning.")


def lambda_returns(batch: Batch, rewards: np.ndarray, values: Values, gamma: float, q_lambda: float) -> np.ndarray:
    """G = r + gamma (lambda G' + (1 - lambda) max Q(s')), which is GAE's return for the greedy values.

    A random action does not cut the trace.
    """
    ends = batch.terminated, batch.truncated
    return gae(rewards, values.now, values.next, *ends, gamma=gamma, gae_lambda=q_lambda, valid=batch.valid)[1]


@dataclasses.dataclass(frozen=True)
class PQNLoss:
    """(Q(s, a) - G)^2 / 2"""

    spec: NetworkSpec
    terms: Terms | None = None

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        q = at_actions(outputs_of(self.spec, unflatten(self.spec, weights), batch), batch.actions)
        error = 0.5 * batch.mean(tf.square(q - batch.returns))
        loss = Loss.of(error, value_loss=error, q_mean=batch.mean(q))
        return with_terms(self.terms, loss, weights, batch) if self.terms else loss


class PQN(Agent[PQNSettings]):
    """Q-learning from fresh steps of many environments, for Discrete actions. It keeps no replay.

    Each iteration plays `rollout_steps` in every environment, and then makes `epochs` passes with RAdam. Many
    environments keep a minibatch varied, as a replay would. Layer normalisation keeps Q steady, as a target network
    would.

    `q_values`, `query` and the metric `q_mean` are in the units of the rewards, whatever `reward_scale` is. A mask
    limits random and greedy actions and the target's maximum. It also logs `value_loss`, `epsilon` and `gradient_norm`.
    """

    name = "pqn"
    settings_class = PQNSettings
    uses_clusters = False
    restored_arguments = RESTORED_SOURCES
    reward_sources = property(trained_sources)
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values

    def build(self, run: Run[PQNSettings]) -> None:
        settings = run.settings
        self.collector = Collector(run)
        if not isinstance(action_space := run.envs.spaces[1], spaces.Discrete):
            raise ValueError(f"PQN needs Discrete actions, got {action_space}; use PPO, or DQN for several choices")
        run.start(Policy(*run.envs.spaces, **run.architecture, layer_norm=settings.layer_norm, seed=settings.seed))
        self.rewards = Rewards(run)
        self.explorer = run.add(Explorer(run, self._exploration), "exploration")
        self.adam = run.learned.add(PolicyAdam(run, run))
        self.estimate_q = self._estimate_q
        run.valuer = Valuer(self._expected_returns)

    def iterate(self, run: Run[PQNSettings]) -> Metrics:
        settings = run.settings
        rollout = self.collector.collect(self.explorer.behaviour())
        if not rollout.batch.valid.any():  # The environments did nothing but reset.
            return {}
        batch = self.rewards.score(rollout.batch)
        values = greedy_values(run.actor, batch, run.threads)
        run.require_finite(values.now, values.next)
        returns = lambda_returns(
            batch, settings.reward_scale * batch.rewards, values, settings.gamma, settings.q_lambda
        )
        table = table_of(run, run.actor, batch, returns=returns)
        step = AdamStep(PQNLoss(run.actor.spec, run.terms), rectified=True)
        state, updates, metrics = self.adam.descend(step, table, self.adam.state, self.adam.own_scalars)
        self.adam.adopt(state, updates, metrics)
        metrics["q_mean"] /= settings.reward_scale
        metrics["learning_rate"] = run.scheduled(settings.learning_rate)
        metrics["epsilon"] = run.scheduled(settings.epsilon)
        metrics |= self.rewards.train()
        run.count(rollout)
        return metrics

    def _exploration(self, warming_up: bool, steps: int | np.ndarray) -> Exploration:
        return Exploration(self.run.actor, self.run.scheduled_at(self.settings.epsilon, steps))

    def _every_q(self, query: Query) -> np.ndarray:
        """In the units of the rewards."""
        actor = self.run.actor
        outputs = actor.spec.trace(actor.weights, actor.scaling, query.rows, self.run.threads, query.memories).outputs
        return outputs / self.settings.reward_scale

    def _expected_returns(self, query: Query, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return best_allowed(self._every_q(query), query.masks), memories

    def _estimate_q(self, query: Query, actions: object) -> np.ndarray:
        return q_queries.of_choices(self.run, query, self._every_q(query), actions)
