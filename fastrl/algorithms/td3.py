"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv 1802.09477), and offline TD3+BC (arXiv 2106.06860)."""

import dataclasses

import numpy as np

from fastrl.algorithms.ddpg import DDPG, DDPGSettings, DDPGState, DDPGStep
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.seam import Outputs
from fastrl.options import expert, pretraining
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.actor_critic import ActorAndCritics
from fastrl.training.agent import Agent
from fastrl.training.fields import setting
from fastrl.training.offline import OfflineSettings, cloning_error, with_cloning_coef
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamState
from fastrl.updates.inputs import Inputs, inputs_of
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss
from fastrl.updates.transitions import Minibatches, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelaySettings:
    """For a delayed actor and a smoothed target."""

    policy_delay: int = setting(
        2,
        f.count,
        "The number of critic updates for each update of the actor and, in TD3, of the target networks.",
        change=f.ANY_TIME,
    )
    target_noise_std: float = setting(
        0.2,
        f.non_negative,
        "The standard deviation of the noise that is added to the target policy's action.",
        change=f.ANY_TIME,
    )
    target_noise_clip: float = setting(
        0.5,
        f.non_negative,
        "The limit on the size of the noise that is added to the target policy's action.",
        needs=f.when("target_noise_std"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Settings(OfflineSettings, DelaySettings, DDPGSettings):
    pass


def with_delay_and_smoothing(sample: Sample) -> Minibatches:
    """Its minibatches with `target_noise`, and with `actor_number`, which is 0 where the actor waits."""
    settings = sample.run.settings_of(DelaySettings)
    noise = settings.target_noise_std * sample.action_noise(1)[0]
    turns, waits = np.divmod(sample.minibatches.numbers, settings.policy_delay)
    return sample.minibatches.with_columns(
        target_noise=noise.clip(-settings.target_noise_clip, settings.target_noise_clip),
        actor_number=np.where(waits == 0, turns, 0),
    )


def _actor_metric_names(terms: Terms | None) -> list[str]:
    return ["policy_loss", *(terms.metric_names if terms else ())]


def while_waiting(batch: Transitions) -> dict[str, Tensor]:
    """The actor's metrics in an update that leaves it alone."""
    return {name: tf.constant(0.0) for name in _actor_metric_names(batch.terms)}


def despite_waiting(sample: Sample, outputs: Outputs) -> Outputs:
    """Means are taken over all updates, the waiting ones included, so the actor's metrics make up for those."""
    delay = sample.run.settings_of(DelaySettings).policy_delay
    return outputs | {name: outputs[name] * delay for name in _actor_metric_names(sample.run.terms)}


@dataclasses.dataclass(frozen=True)
class OfflineStep(DDPGStep):
    """DDPG's, with an actor that stays near the demonstrated actions. The batch brings `cloning_coef`."""

    def policy_loss(
        self, actor: Tensor, critics: Tensor, inputs: Inputs, batch: Transitions, scalars: ActorCriticScalars
    ) -> Loss:
        """-lambda mean Q + mean (actor(s) - a)^2, where lambda = alpha / mean |Q| and alpha = 1 / cloning_coef."""
        actions = self.model.action(actor, inputs)
        q = self.model.q(critics, inputs, actions)[0]
        size = tf.stop_gradient(tf.maximum(batch.mean(tf.abs(q)), 1e-8))
        online = expert.imitation_loss(actions, q, batch, scalars.imitation_coef) - batch.mean(q)
        loss = online / (batch.cloning_coef * size) + batch.mean(cloning_error(actions, batch))
        return batch.with_terms(Loss.of(loss, policy_loss=loss), actor)


@dataclasses.dataclass(frozen=True)
class TD3Step:
    """One update of algorithm 1. The batch brings `target_noise` and `actor_number`."""

    model: ActorCritic
    offline: bool = False

    def __call__(
        self, state: DDPGState, batch: Transitions, scalars: ActorCriticScalars
    ) -> tuple[DDPGState, dict[str, Tensor]]:
        ddpg = OfflineStep(self.model) if self.offline else DDPGStep(self.model)
        inputs, next_inputs = inputs_of(batch)
        # The lesser of two critics (eq. 10), at a smoothed action (eq. 14).
        next_actions = self.model.action(state.actor_target, next_inputs)
        next_actions = tf.clip_by_value(next_actions + batch.target_noise, -1.0, 1.0)
        next_value = self.model.least_q(state.critics_target, next_inputs, next_actions)
        state, metrics = ddpg.improve_critics(state, inputs, next_value, batch, scalars)

        def move() -> tuple[AdamState, Tensor, Tensor, dict[str, Tensor]]:
            moved, actor_metrics = ddpg.improve_actor(state, inputs, batch.actor_number, batch, scalars)
            return moved.actor, moved.actor_target, moved.critics_target, actor_metrics

        def wait() -> tuple[AdamState, Tensor, Tensor, dict[str, Tensor]]:
            return state.actor, state.actor_target, state.critics_target, while_waiting(batch)

        actor, actor_target, critics_target, actor_metrics = tf.cond(batch.actor_number > 0, move, wait)
        return DDPGState(actor, state.critics, actor_target, critics_target), metrics | actor_metrics


class TD3Learner:
    def __init__(self, run: Run[TD3Settings]) -> None:
        self.run = run
        self.networks = ActorAndCritics(run, 2, DDPGState.start)
        self.step = TD3Step(self.networks.model, run.settings.offline)

    def learn(self, sample: Sample) -> Outputs:
        scalars = self.networks.scalars(sample, expert.imitation_coef(self.run, sample))
        minibatches = with_cloning_coef(sample, with_delay_and_smoothing(sample))
        return despite_waiting(sample, self.networks.update(self.step, minibatches, scalars))


@DDPG.register
class TD3(Agent[TD3Settings]):
    """DDPG with the lesser of two critics, a smoothed target and a delayed actor.

    With `offline=True` it is TD3+BC, whose alpha is 1 / `cloning_coef`. Settings that concern playing then do nothing,
    and get a warning. A preset that is named "ID/offline" takes the place of the environment's own, and
    `preset="offline"` has the paper's network and learning rates for D4RL.
    """

    name = "td3"
    settings_class = TD3Settings
    uses_clusters = False
    restored_arguments = expert.RESTORED_EXPERT
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values
    clone_behavior = pretraining.clone_behavior
    # All but the learner is DDPG's.
    learner_class = TD3Learner
    build = DDPG.build
    iterate = DDPG.iterate
