"""Deep deterministic policy gradient (Lillicrap et al. 2015, arXiv 1509.02971)."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from fastrl._base.schedules import Numbers, Schedule
from fastrl.graphs.library import Tensor
from fastrl.graphs.seam import Outputs
from fastrl.options import expert, pretraining
from fastrl.options.parameter_noise import ParameterNoise, ParameterNoiseSettings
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
from fastrl.updates.actor_critic import ActorCritic, ActorCriticScalars
from fastrl.updates.adam import AdamState
from fastrl.updates.inputs import Inputs, inputs_of
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import Transitions, polyak


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPGSettings(ParameterNoiseSettings, expert.ExpertSettings, WindowSettings, ActorCriticSettings):
    action_noise: str | None = setting(
        "gaussian",
        f.optional(f.one_of(("gaussian", "ou"))),
        "The exploration noise on actions: gaussian, ou (Ornstein-Uhlenbeck) or None.",
        change=f.ON_LOAD,
    )
    action_noise_std: Schedule = setting(
        0.1,
        f.schedule,
        "The scale (sigma) of the exploration noise, where the action bounds count as -1 and 1.",
        needs=f.when("action_noise"),
        change=f.ANY_TIME,
    )
    ou_theta: float = setting(
        0.15,
        f.non_negative,
        "How strongly Ornstein-Uhlenbeck noise is pulled back to 0.",
        needs=f.when("action_noise", "ou"),
        change=f.ANY_TIME,
    )
    ou_dt: float = setting(
        0.01,
        f.positive,
        "The time step of Ornstein-Uhlenbeck noise.",
        needs=f.when("action_noise", "ou"),
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        f.fraction("ou_theta * ou_dt", self.ou_theta * self.ou_dt)


class DDPGState(NamedTuple):
    actor: AdamState
    critics: AdamState
    actor_target: Tensor
    critics_target: Tensor

    @classmethod
    def start(cls, actor: np.ndarray, critics: np.ndarray) -> "DDPGState":
        return cls(AdamState.start(actor), AdamState.start(critics), actor, critics)


@dataclasses.dataclass(frozen=True)
class DDPGStep:
    """One update of algorithm 1."""

    model: ActorCritic

    def policy_loss(
        self, actor: Tensor, critics: Tensor, inputs: Inputs, batch: Transitions, scalars: ActorCriticScalars
    ) -> Loss:
        """-mean Q(s, actor(s)), whose gradient is the deterministic policy gradient (eq. 6)."""
        actions = self.model.action(actor, inputs)
        q = self.model.q(critics, inputs, actions)[0]
        loss = expert.imitation_loss(actions, q, batch, scalars.imitation_coef) - batch.mean(q)
        return batch.with_terms(Loss.of(loss, policy_loss=loss), actor)

    def improve_critics(
        self, state: DDPGState, inputs: Inputs, next_value: Tensor, batch: Transitions, scalars: ActorCriticScalars
    ) -> tuple[DDPGState, dict[str, Tensor]]:
        """A step towards reward + discount * next_value (eqs. 4 and 5)."""
        targets = batch.targets(next_value)
        gradient, loss = gradient_of(self.model.bellman_error, state.critics.weights, inputs, batch, targets)
        critics = self.model.step_critics(state.critics, gradient, batch.number, scalars)
        return state._replace(critics=critics), loss.metrics

    def improve_actor(
        self, state: DDPGState, inputs: Inputs, number: Tensor, batch: Transitions, scalars: ActorCriticScalars
    ) -> tuple[DDPGState, dict[str, Tensor]]:
        """The actor's step with that number, after which both targets follow. Also returns its metrics."""
        critics = state.critics.weights
        gradient, loss = gradient_of(self.policy_loss, state.actor.weights, critics, inputs, batch, scalars)
        actor = self.model.step_actor(state.actor, gradient, number, scalars.actor)
        actor_target = polyak(state.actor_target, actor.weights, scalars.tau)
        critics_target = polyak(state.critics_target, critics, scalars.tau)
        return DDPGState(actor, state.critics, actor_target, critics_target), loss.metrics

    def __call__(
        self, state: DDPGState, batch: Transitions, scalars: ActorCriticScalars
    ) -> tuple[DDPGState, dict[str, Tensor]]:
        inputs, next_inputs = inputs_of(batch)
        next_actions = self.model.action(state.actor_target, next_inputs)
        (next_value,) = self.model.q(state.critics_target, next_inputs, next_actions)
        state, metrics = self.improve_critics(state, inputs, next_value, batch, scalars)
        state, actor_metrics = self.improve_actor(state, inputs, batch.number, batch, scalars)
        return state, metrics | actor_metrics


class DDPGLearner:
    def __init__(self, run: Run[DDPGSettings]) -> None:
        self.run = run
        self.networks = ActorAndCritics(run, 1, DDPGState.start)
        self.step = DDPGStep(self.networks.model)

    def learn(self, sample: Sample) -> Outputs:
        scalars = self.networks.scalars(sample, expert.imitation_coef(self.run, sample))
        return self.networks.update(self.step, sample.minibatches, scalars)


def action_noise(run: Run[DDPGSettings], warming_up: bool, steps: int | np.ndarray) -> Exploration:
    settings = run.settings
    spread = run.scheduled_at(settings.action_noise_std, steps) if settings.action_noise else 0
    if settings.action_noise != "ou":
        return Exploration(run.actor, warming_up, spread=spread)
    keep = 1 - settings.ou_theta * settings.ou_dt
    return Exploration(run.actor, warming_up, keep=keep, spread=spread * math.sqrt(settings.ou_dt))


def action_distance(clean: np.ndarray, noisy: np.ndarray, masks: np.ndarray | None) -> float:
    """The root mean square change of the actions, by which parameter noise is measured."""
    return math.sqrt(np.square(np.tanh(clean) - np.tanh(noisy)).mean())


class DDPG(Agent[DDPGSettings]):
    """Deep deterministic policy gradient, for Box actions with finite bounds.

    Ornstein-Uhlenbeck noise starts at 0 in each episode, and each step adds -ou_theta x ou_dt + action_noise_std
    sqrt(ou_dt) N(0, 1) to its value x. `value_l2` adds half its value times the squared weights of the critics' hidden
    layers to their loss.

    The following also holds for TD3, SAC and TQC with Box actions:

    - With `players=n`, observations are a Tuple or Dict of n parts or a Box with n rows, and actions are a Box with n
    rows. Each layer in `hidden` is shared out among the players. `q_values((obs_1, obs_2), (action_1, action_2))`
    scores a joint action. It cannot be combined with `layer_norm` or `expert`.

    - An `expert` that is an agent, a policy or a path is copied into the policy and its files. Its value is its
    critic's Q if it is DDPG, TD3, SAC or TQC, and 0 otherwise.

    - An `expert` that is a function takes one observation, and returns an action or (action, value). After loading,
    give it again with `fastrl.load(path, expert=function)` or `policy.with_expert(function)`.

    - The metrics include `value_loss`, `policy_loss` and `q_mean`.
    """

    name = "ddpg"
    settings_class = DDPGSettings
    uses_clusters = False
    restored_arguments = expert.RESTORED_EXPERT
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values
    clone_behavior = pretraining.clone_behavior
    learner_class = DDPGLearner

    def build(self, run: Run[DDPGSettings]) -> None:
        guided = expert.has_expert(run)
        engine = run.open_engine(stepped=guided)
        run.start(expert.with_any_expert(run, squashed_policy(run, type(self).__name__, "tanh", guided)))
        self.learner = self.learner_class(run)
        self.networks = self.learner.networks
        self.estimate_q = self.networks.q
        explorer = Explorer(run, functools.partial(action_noise, run), run.settings.param_noise_std)
        self.explorer = run.add(explorer, "exploration")
        self.parameter_noise = ParameterNoise.if_enabled(run, explorer, action_distance, self.networks.connections)
        self.replay = Replay(run, engine, explorer, self.networks.remembering if run.actor.spec.recurrent else None)
        adapt = self.parameter_noise.adapt if self.parameter_noise else None
        self.loop = OffPolicyLoop(run, self.replay, self.learner.learn, after_learning=adapt)

    def iterate(self, run: Run[DDPGSettings]) -> dict[str, Numbers]:
        cycle = self.loop.iterate()
        metrics = cycle.means("value_loss", "policy_loss", "q_mean")
        if self.parameter_noise:
            metrics |= self.parameter_noise.metrics(cycle)
        return metrics | {"learning_rate": cycle.learning_rate}
