"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._base.schedules import Numbers
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl.algorithms import discrete_sac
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
from fastrl.training.replay import Replay
from fastrl.training.replay_settings import WindowSettings
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.updates.actor_critic import ActorCritic
from fastrl.updates.adam import AdamState
from fastrl.updates.inputs import Inputs
from fastrl.updates.losses import Loss
from fastrl.updates.soft_actor_critic import SACScalars, SACState, SoftStep
from fastrl.updates.transitions import Minibatches, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACSettings(expert.ExpertSettings, WindowSettings, ActorCriticSettings):
    entropy_coef: float = setting(
        0.2,
        f.positive,
        "The weight of the entropy bonus. With tune_entropy, this is only its first value.",
        change=f.ANY_TIME,
    )
    tune_entropy: bool = setting(
        True,
        f.flag,
        "Adjust entropy_coef during training, so that the policy's entropy approaches target_entropy.",
        change=f.ANY_TIME,
    )
    target_entropy: float | None = setting(
        None,
        f.optional(checks.real),
        "The entropy that tune_entropy aims at. None means -1 for each entry of a Box action (scaled to the range -1"
        " to 1), or 0.89 log n for Discrete(n).",
        needs=f.when("tune_entropy"),
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True)
class SACStep(SoftStep):
    """For Box actions. The batch brings standard normal `noise` and `target_noise`."""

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
        return batch.targets(self.value(critics, inputs, actions) + bonus)

    def soft_targets(self, state: SACState, alpha: Tensor, next_inputs: Inputs, batch: Transitions) -> Tensor:
        next_actions, next_log_prob = self.draw(state.actor.weights, next_inputs, batch.target_noise)
        return self.targets(state.critics_target, next_inputs, next_actions, -alpha * next_log_prob, batch)

    def policy_loss(
        self, actor: Tensor, critics: Tensor, alpha: Tensor, inputs: Inputs, batch: Transitions, scalars: SACScalars
    ) -> Loss:
        """mean(alpha log p - Q) (eq. 9)."""
        actions, log_prob = self.draw(actor, inputs, batch.noise)
        q = self.value(critics, inputs, actions)
        entropy = -batch.mean(log_prob)
        imitation = expert.imitation_loss(actions, q, batch, scalars.shared.imitation_coef)
        loss = imitation - batch.mean(q) - alpha * entropy
        return batch.with_terms(Loss.of(loss, policy_loss=loss, entropy=entropy), actor)


class SACLearner:
    networks_class: type[ActorAndCritics[SACState]] = ActorAndCritics

    def __init__(
        self,
        run: Run[SACSettings],
        new_step: Callable[[ActorCritic], SoftStep] = SACStep,
        critic_count: int = 2,
        quantiles: int | None = None,
    ) -> None:
        self.run = run
        self.networks = self.networks_class(run, critic_count, self._first_state, quantiles)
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
        scalars = SACScalars(
            self.networks.scalars(sample, expert.imitation_coef(self.run, sample)),
            target_entropy=self.target_entropy(),
            tune_entropy=settings.tune_entropy,
        )
        return self.networks.update(self.step, self.minibatches(sample), scalars)

    def target_entropy(self) -> float:
        given = self.run.settings.target_entropy
        return -self.run.actor.action_size if given is None else given

    def minibatches(self, sample: Sample) -> Minibatches:
        noise, target_noise = sample.action_noise(2)
        return sample.minibatches.with_columns(noise=noise, target_noise=target_noise)


class DiscreteSACLearner(SACLearner):
    networks_class = discrete_sac.DiscreteActorAndCritics

    def __init__(self, run: Run[SACSettings]) -> None:
        super().__init__(run, discrete_sac.DiscreteSACStep)
        run.keep_in_step(self._check_target)

    def _check_target(self) -> None:
        self.target_entropy()

    def target_entropy(self) -> float:
        return discrete_sac.checked_target_entropy(self.run.settings.target_entropy, self.run.actor.spec.outputs)

    def minibatches(self, sample: Sample) -> Minibatches:
        return sample.minibatches


class SAC(Agent[SACSettings]):
    """Soft actor-critic, for Discrete actions, and Box actions with finite bounds.

    With n Discrete actions, training draws from the actor's softmax, and `policy` takes the likeliest action.
    `target_entropy` must then be at least 0 and below log n. A mask gives forbidden actions a probability of 0 in
    acting, in the targets and in the actor's loss. Where it allows k actions, the target entropy is multiplied by log k
    / log n. `expert`, `players` and `clone_behavior` need Box actions.

    It logs DDPG's metrics, `entropy` and `entropy_coef`.
    """

    name = "sac"
    settings_class = SACSettings
    uses_clusters = False
    restored_arguments = expert.RESTORED_EXPERT
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values
    clone_behavior = pretraining.clone_behavior
    learner_class = SACLearner
    takes_discrete_actions = True

    def build(self, run: Run[SACSettings]) -> None:
        guided = expert.has_expert(run)
        engine = run.open_engine(stepped=guided)
        name = type(self).__name__
        if self.takes_discrete_actions and not isinstance(engine.spaces[1], spaces.Box):
            run.start(discrete_sac.softmax_policy(run, name))
            self.learner: SACLearner = DiscreteSACLearner(run)
        else:
            run.start(expert.with_any_expert(run, squashed_policy(run, name, "tanh_gaussian", guided)))
            self.learner = self.learner_class(run)
        self.networks = self.learner.networks
        self.estimate_q = self.networks.q
        # After the warm-up, the policy's own randomness explores.
        explorer = Explorer(run, lambda warming_up, _: Exploration(run.actor, warming_up, samples=True))
        self.explorer = run.add(explorer, "exploration")
        self.replay = Replay(run, engine, explorer, self.networks.remembering if run.actor.spec.recurrent else None)
        self.loop = OffPolicyLoop(run, self.replay, self.learner.learn)

    def iterate(self, run: Run[SACSettings]) -> dict[str, Numbers]:
        cycle = self.loop.iterate()
        metrics = cycle.means("value_loss", "policy_loss", "q_mean", "entropy", "entropy_coef")
        return metrics | {"learning_rate": cycle.learning_rate}
