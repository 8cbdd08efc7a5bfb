"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl._base.schedules import Numbers
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.seam import Outputs
from fastrl.options import expert, pretraining
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.actor_critic import ActorAndCritics, ActorCriticSettings, squashed_policy
from fastrl.training.agent import Agent
from fastrl.training.exploration import Exploration, Explorer
from fastrl.training.fields import setting
from fastrl.training.off_policy import OffPolicyLoop
from fastrl.training.replay import Replay, Sample
from fastrl.training.run import Run
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars, Inputs
from fastrl.updates.adam import AdamState
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import ADAM_EPSILON, Transitions, polyak


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(expert.ExpertSettings, ActorCriticSettings):
    entropy_coef: float = setting(
        0.2, f.positive, "Weight of the entropy bonus; with tune_entropy, its first value.", change=f.ANY_TIME
    )
    tune_entropy: bool = setting(
        True, f.flag, "Adjust entropy_coef until the policy has target_entropy.", change=f.ANY_TIME
    )
    target_entropy: float | None = setting(
        None,
        f.optional(checks.real),
        "Entropy to aim at, with bounds at -1 and 1; none means -1 per action entry.",
        needs=f.when("tune_entropy"),
        change=f.ANY_TIME,
    )


class SACState(NamedTuple):
    actor: AdamState
    critics: AdamState
    critics_target: Tensor
    log_entropy_coef: AdamState  # the log of the paper's temperature alpha


class SACScalars(NamedTuple):
    shared: ActorCriticScalars
    target_entropy: float
    tune_entropy: float  # 1 or 0


@dataclasses.dataclass(frozen=True)
class SACStep:
    """One gradient step of algorithm 1. The batch brings standard normal `noise` and `target_noise`."""

    model: ActorCritic

    def draw(self, actor: Tensor, inputs: Inputs, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action (eq. 8) and its log-density (appendix C)."""
        mean, log_std = tf.split(inputs.outputs(self.model.actor, actor), 2, axis=1)
        log_std = tf.clip_by_value(log_std, MIN_LOG_STD, MAX_LOG_STD)
        raw = mean + tf.exp(log_std) * noise
        log_slope = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))  # log(1 - tanh^2), without cancellation
        return tf.tanh(raw), -tf.reduce_sum(0.5 * noise**2 + log_std + 0.5 * math.log(math.tau) + log_slope, axis=1)

    def value(self, critics: Tensor, inputs: Inputs, actions: Tensor) -> Tensor:
        return self.model.least_q(critics, inputs, actions)

    def targets(self, critics: Tensor, inputs: Inputs, actions: Tensor, bonus: Tensor, batch: Transitions) -> Tensor:
        """The soft Bellman target (eqs. 3 and 5), from the successors' inputs, actions and entropy `bonus`."""
        return batch.rewards + batch.discounts * (self.value(critics, inputs, actions) + bonus)

    def value_loss(self, critics: Tensor, inputs: Inputs, batch: Transitions, targets: Tensor) -> Loss:
        return self.model.bellman_error(critics, inputs, batch, targets)

    def policy_loss(
        self, actor: Tensor, critics: Tensor, alpha: Tensor, inputs: Inputs, batch: Transitions, scalars: SACScalars
    ) -> Loss:
        """mean(alpha log p - Q) (eq. 9)."""
        actions, log_prob = self.draw(actor, inputs, batch.noise)
        q = self.value(critics, inputs, actions)
        entropy = -tf.reduce_mean(log_prob)
        imitation = expert.imitation_loss(actions, q, batch, scalars.shared.imitation_coef)
        loss = imitation - tf.reduce_mean(q) - alpha * entropy
        return batch.with_terms(Loss.of(loss, policy_loss=loss, entropy=entropy), actor)

    def __call__(self, state: SACState, batch: Transitions, scalars: SACScalars) -> tuple[SACState, dict[str, Tensor]]:
        model = self.model
        shared = scalars.shared
        inputs, next_inputs = model.inputs(batch)
        alpha = tf.exp(state.log_entropy_coef.weights[0])

        next_actions, next_log_prob = self.draw(state.actor.weights, next_inputs, batch.target_noise)
        targets = self.targets(state.critics_target, next_inputs, next_actions, -alpha * next_log_prob, batch)
        gradient, value_loss = gradient_of(self.value_loss, state.critics.weights, inputs, batch, targets)
        critics = model.step_critics(state.critics, gradient, batch.number, shared)

        gradient, policy_loss = gradient_of(
            self.policy_loss, state.actor.weights, critics.weights, alpha, inputs, batch, scalars
        )
        actor = model.step_actor(state.actor, gradient, batch.number, shared.actor)

        # The temperature falls while the entropy is above its target (eq. 18, by log alpha).
        surplus = scalars.tune_entropy * (policy_loss.metrics["entropy"] - scalars.target_entropy)
        log_alpha = state.log_entropy_coef.step(surplus[None], batch.number, shared.actor, ADAM_EPSILON)

        critics_target = polyak(state.critics_target, critics.weights, shared.tau)
        metrics = value_loss.metrics | policy_loss.metrics | {"entropy_coef": alpha}
        return SACState(actor, critics, critics_target, log_alpha), metrics


class SACLearner:
    def __init__(
        self,
        run: Run[SACSettings],
        new_step: Callable[[ActorCritic], SACStep] = SACStep,
        critic_count: int = 2,
        quantiles: int | None = None,
    ) -> None:
        self.run = run
        self.networks = ActorAndCritics(run, critic_count, self._first_state, quantiles)
        self.step = new_step(self.networks.model)
        run.after_changes.append(self._restart_temperature)

    def _restart_temperature(self, old: Tree) -> None:
        """While it is tuned, the same first value again leaves it where tuning has taken it."""
        settings = self.run.settings
        if "entropy_coef" in old and (old["entropy_coef"] != settings.entropy_coef or not settings.tune_entropy):
            nets = self.networks.nets
            nets.state = nets.state._replace(log_entropy_coef=self._first_temperature())

    def _first_temperature(self) -> AdamState:
        return AdamState.start(np.array([math.log(self.run.settings.entropy_coef)], np.float32))

    def _first_state(self, actor: np.ndarray, critics: np.ndarray) -> SACState:
        return SACState(AdamState.start(actor), AdamState.start(critics), critics, self._first_temperature())

    def learn(self, sample: Sample) -> Outputs:
        settings = self.run.settings
        noise, target_noise = sample.action_noise(2)
        scalars = SACScalars(
            self.networks.scalars(sample, expert.imitation_coef(self.run, sample)),
            target_entropy=-noise.shape[-1] if settings.target_entropy is None else settings.target_entropy,
            tune_entropy=settings.tune_entropy,
        )
        minibatches = sample.minibatches.with_columns(noise=noise, target_noise=target_noise)
        return self.networks.update(self.step, minibatches, scalars)


class SAC(Agent[SACSettings]):
    """Soft actor-critic, for Box actions with finite bounds."""

    name = "sac"
    settings_class = SACSettings
    uses_clusters = False
    restored_arguments = expert.RESTORED_EXPERT
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values
    clone_behavior = pretraining.clone_behavior
    _new_learner = SACLearner

    def build(self, run: Run[SACSettings]) -> None:
        guided = expert.has_expert(run)
        engine = run.open_engine(stepped=guided)
        run.start(expert.with_any_expert(run, squashed_policy(run, type(self).__name__, "tanh_gaussian", guided)))
        self.learner = self._new_learner(run)
        self.networks = self.learner.networks
        self.estimate_q = self.networks.q
        # After the warm-up, the policy's own randomness explores.
        explorer = Explorer(run, lambda warming_up, _: Exploration(run.actor, warming_up))
        self.explorer = run.add(explorer, "exploration")
        self.replay = Replay(run, engine, explorer)
        self.loop = OffPolicyLoop(run, self.replay, self.learner.learn)

    def iterate(self, run: Run[SACSettings]) -> dict[str, Numbers]:
        cycle = self.loop.iterate()
        metrics = cycle.means("value_loss", "policy_loss", "q_mean", "entropy", "entropy_coef")
        return metrics | {"learning_rate": cycle.learning_rate}
