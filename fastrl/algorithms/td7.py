"""TD3 with learned embeddings, prioritised replay and policy checkpoints (Fujimoto et al. 2023, arXiv 2306.02451).

Two encoders learn to predict the embedding of the next state from a state and an action. The actor and the critics read
a copy of them, which is renewed with the target networks. Transitions are drawn by max(error, 1) to the power 0.4.
Priorities change after each round of updates, whereas the paper changes them after each update.

At the same width, an update costs about four times as much as SAC's.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastrl._base.buffers import frozen
from fastrl._base.schedules import Numbers, Schedule
from fastrl._base.treefile import Tree
from fastrl.algorithms.ddpg import DDPGSettings
from fastrl.algorithms.td3 import DelaySettings, despite_waiting, while_waiting, with_delay_and_smoothing
from fastrl.envs.source import EnvLike
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.player.rows import RowProgram
from fastrl.graphs.seam import Outputs
from fastrl.networks.embeddings import EmbeddingNetworks, uniform_weights
from fastrl.networks.spec import NetworkSpec, check_hidden
from fastrl.networks.torso import Torso
from fastrl.options.policy_checkpoints import PolicyCheckpoints, PolicyCheckpointSettings
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, Query, actor_of, architecture_of
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.actor_critic import ActorCriticSettings, squashed_policy, unit_actions_for
from fastrl.training.agent import Agent
from fastrl.training.exploration import Exploration, Explorer
from fastrl.training.fields import same_as, setting
from fastrl.training.nets import Nets
from fastrl.training.off_policy import OffPolicyLoop
from fastrl.training.offline import OfflineSettings, cloning_error, with_cloning_coef
from fastrl.training.replay import Replay
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.training.valuation import Valuer
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import ADAM_EPSILON, Transitions, polyak

# The least and the greatest of no targets at all.
_NO_RANGE = (1e30, -1e30)
# The keyword by which `load` passes the stored policy's program, so that it needs no TensorFlow.
_PROGRAM = "_stored_program"


def _no_network(name: str, value: object) -> None:
    """That of an initial policy is TD7's own encoder, which the sizes describe."""
    if not isinstance(value, Torso | None):
        raise ValueError(f"TD7 is made of its own encoders and networks, so it takes no {name}; use TD3, SAC or TQC")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD7Settings(OfflineSettings, PolicyCheckpointSettings, DelaySettings, OffPolicySettings):
    hidden: tuple[int, ...] = same_as(OffPolicySettings, "hidden", (256, 256))
    network: None = setting(None, _no_network, "This must be None, since TD7 cannot use a network of your own.")
    normalize_observations: bool = same_as(OffPolicySettings, "normalize_observations", False)
    learning_rate: Schedule = same_as(OffPolicySettings, "learning_rate", 3e-4)
    learning_starts: int = same_as(OffPolicySettings, "learning_starts", 25_000)
    train_every: int = same_as(OffPolicySettings, "train_every", 25)
    gradient_steps: int = same_as(OffPolicySettings, "gradient_steps", 25)
    batch_size: int = same_as(OffPolicySettings, "batch_size", 256)
    tau: float = same_as(OffPolicySettings, "tau", 1.0)
    prioritized_replay: bool = same_as(OffPolicySettings, "prioritized_replay", True)
    priority_alpha: float = same_as(OffPolicySettings, "priority_alpha", 0.4)
    priority_beta: Schedule = same_as(OffPolicySettings, "priority_beta", 0.0)
    action_noise_std: Schedule = same_as(DDPGSettings, "action_noise_std")
    value_hidden: tuple[int, ...] | None = same_as(ActorCriticSettings, "value_hidden")
    value_learning_rate: Schedule | None = same_as(ActorCriticSettings, "value_learning_rate")
    cloning_coef: Schedule = same_as(OfflineSettings, "cloning_coef", 0.1)
    embedding_size: int = setting(
        256, f.count, "The length of the learned embeddings of states and of state-action pairs."
    )
    encoder_hidden: tuple[int, ...] | None = setting(
        None, f.optional(check_hidden), "The sizes of each encoder's hidden layers. None means the same as hidden."
    )
    target_update_every: int = setting(
        250,
        f.count,
        "The number of updates between renewals of the target networks and the fixed encoders.",
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        if self.convolutions or self.join_after:
            raise ValueError("TD7's encoders are dense, so it takes neither convolutions nor join_after")


class TD7State(NamedTuple):
    actor: AdamState
    critics: AdamState
    encoders: AdamState
    actor_target: Tensor
    critics_target: Tensor
    fixed_encoders: Tensor  # which the actor and the critics read
    older_encoders: Tensor  # which their targets read
    target_range: Tensor  # the least and the greatest Bellman target so far
    value_range: Tensor  # that range when the targets last moved, which limits their values


class TD7Scalars(NamedTuple):
    actor: AdamScalars  # also for the encoders
    critics: AdamScalars
    tau: float


def lap_loss(errors: Tensor) -> Tensor:
    """Huber's loss of absolute errors, up to a constant. With priorities of max(error, 1), it needs no correction."""
    return tf.where(errors < 1, 0.5 * tf.square(errors), errors)


@dataclasses.dataclass(frozen=True)
class TD7Step:
    """One update. The batch brings TD3's `target_noise` and `actor_number`, and whether `targets_move` after it."""

    model: EmbeddingNetworks
    offline: bool = False

    def seen(self, rows: Tensor) -> Tensor:
        """Without any last parts that only the replay needs, such as an achieved goal."""
        width = self.model.state_encoder.inputs
        return rows if rows.shape[1] == width else rows[:, :width]

    def encoder_loss(self, encoders: Tensor, inputs: Tensor, actions: Tensor, next_embedding: Tensor) -> Loss:
        """The embedding of a state and an action predicts that of the next state."""
        predicted = self.model.embed_pair(encoders, self.model.embed(encoders, inputs), actions)
        loss = tf.reduce_mean(tf.square(predicted - next_embedding))
        return Loss.of(loss, encoder_loss=loss)

    def targets(self, state: TD7State, next_inputs: Tensor, batch: Transitions) -> Tensor:
        """TD3's, with the next value limited to the range of earlier targets."""
        model = self.model
        embedding = model.embed(state.older_encoders, next_inputs)
        actions = model.action(state.actor_target, next_inputs, embedding)
        actions = tf.clip_by_value(actions + batch.target_noise, -1.0, 1.0)
        next_value = tf.minimum(*model.q(state.critics_target, state.older_encoders, next_inputs, embedding, actions))
        return batch.targets(tf.clip_by_value(next_value, state.value_range[0], state.value_range[1]))

    def value_loss(
        self, critics: Tensor, encoders: Tensor, inputs: Tensor, embedding: Tensor, batch: Transitions, targets: Tensor
    ) -> Loss:
        estimates = self.model.q(critics, encoders, inputs, embedding, batch.actions)
        first, second = (tf.abs(q - targets) for q in estimates)
        loss = batch.weighted_mean(lap_loss(first) + lap_loss(second))
        priorities = tf.maximum(tf.maximum(first, second), 1.0)
        return Loss.of(loss, value_loss=loss / 2, q_mean=tf.reduce_mean(estimates[0]), errors=priorities)

    def policy_loss(
        self, actor: Tensor, critics: Tensor, encoders: Tensor, inputs: Tensor, embedding: Tensor, batch: Transitions
    ) -> Loss:
        """Minus the mean of both critics. The gradient also flows through the embedding of the action.

        Offline, the distance from the demonstrated actions joins it, scaled by the size of Q.
        """
        actions = self.model.action(actor, inputs, embedding)
        estimates = self.model.q(critics, encoders, inputs, embedding, actions)
        loss = -tf.reduce_mean(tf.add_n(estimates)) / 2
        if self.offline:
            size = tf.stop_gradient(tf.reduce_mean(tf.abs(tf.concat(estimates, axis=0))))
            loss += batch.cloning_coef * size * tf.reduce_mean(cloning_error(actions, batch))
        acting = tf.concat([encoders[: self.model.state_encoder.size], actor], axis=0)
        return batch.with_terms(Loss.of(loss, policy_loss=loss), acting)

    def with_moved_targets(self, state: TD7State, tau: Tensor) -> TD7State:
        return state._replace(
            actor_target=polyak(state.actor_target, state.actor.weights, tau),
            critics_target=polyak(state.critics_target, state.critics.weights, tau),
            older_encoders=state.fixed_encoders,
            fixed_encoders=state.encoders.weights,
            value_range=state.target_range,
        )

    def __call__(self, state: TD7State, batch: Transitions, scalars: TD7Scalars) -> tuple[TD7State, dict[str, Tensor]]:
        inputs = self.seen(batch.scaled(batch.observations))
        next_inputs = self.seen(batch.scaled(batch.next_observations))
        live = state.encoders.weights
        next_embedding = self.model.embed(live, next_inputs)
        gradient, encoder_loss = gradient_of(self.encoder_loss, live, inputs, batch.actions, next_embedding)
        encoders = state.encoders.step(gradient, batch.number, scalars.actor, ADAM_EPSILON)

        targets = self.targets(state, next_inputs, batch)
        least = tf.minimum(state.target_range[0], tf.reduce_min(targets))
        greatest = tf.maximum(state.target_range[1], tf.reduce_max(targets))
        fixed = state.fixed_encoders
        embedding = self.model.embed(fixed, inputs)
        gradient, value_loss = gradient_of(
            self.value_loss, state.critics.weights, fixed, inputs, embedding, batch, targets
        )
        critics = state.critics.step(gradient, batch.number, scalars.critics, ADAM_EPSILON)

        def improve_actor() -> tuple[AdamState, dict[str, Tensor]]:
            slope, loss = gradient_of(
                self.policy_loss, state.actor.weights, critics.weights, fixed, inputs, embedding, batch
            )
            return state.actor.step(slope, batch.actor_number, scalars.actor, ADAM_EPSILON), loss.metrics

        actor, actor_metrics = tf.cond(
            batch.actor_number > 0, improve_actor, lambda: (state.actor, while_waiting(batch))
        )
        new = state._replace(actor=actor, critics=critics, encoders=encoders, target_range=tf.stack([least, greatest]))
        # Only what may move goes through the condition, since all that does is copied.
        moved = tf.cond(batch.targets_move, lambda: self.with_moved_targets(new, scalars.tau)[3:], lambda: new[3:])
        metrics = encoder_loss.metrics | value_loss.metrics | actor_metrics
        return TD7State(actor, critics, encoders, *moved), metrics


def _require_same_encoder(initial: Policy, own: NetworkSpec) -> None:
    """A policy does not name the settings that shaped its encoder, so they must be given again."""
    torso = actor_of(initial).spec.torso
    shapes = dict(torso.shapes) if torso else {}
    if "encoder/out/w" not in shapes:
        raise ValueError("TD7's policy holds an encoder, so initial_policy must come from TD7 too")
    *hidden, size = (shape[1] for name, shape in shapes.items() if name.startswith("encoder/") and name.endswith("/w"))
    if (tuple(hidden), size) != (own.hidden, own.outputs):
        raise ValueError(f"initial_policy needs embedding_size={size} and encoder_hidden={tuple(hidden)}, as it had")


def _new_policy(run: Run[TD7Settings], program: RowProgram | None) -> tuple[Policy, EmbeddingNetworks]:
    """It holds a fixed state encoder beside the actor."""
    settings = run.settings
    plain = squashed_policy(run, "TD7", "tanh", guided=False)
    model = EmbeddingNetworks.like(
        actor_of(plain).spec,
        settings.embedding_size,
        settings.hidden if settings.encoder_hidden is None else settings.encoder_hidden,
        settings.hidden if settings.value_hidden is None else settings.value_hidden,
    )
    if run.initial_policy:
        _require_same_encoder(run.initial_policy, model.state_encoder)
    architecture = architecture_of(plain)
    architecture["network"] = model.torso(program)
    policy = Policy(*run.envs.spaces, **architecture)
    weights = uniform_weights([model.state_encoder, *model.actor_specs], run.rng("policy weights"))
    return policy.with_weights(weights), model


class TD7Learner:
    def __init__(self, run: Run[TD7Settings], model: EmbeddingNetworks) -> None:
        self.run = run
        self.step = TD7Step(model, run.settings.offline)
        rng = run.rng("value weights")
        state_encoder, actor = np.split(run.weights, [model.state_encoder.size])
        encoders = np.concatenate([state_encoder, uniform_weights([model.pair_encoder], rng)])
        critics = uniform_weights(model.critic_specs, rng)
        state = TD7State(
            actor=AdamState.start(actor),
            critics=AdamState.start(critics),
            encoders=AdamState.start(encoders),
            actor_target=actor,
            critics_target=critics,
            fixed_encoders=encoders,
            older_encoders=encoders,
            target_range=np.array(_NO_RANGE, np.float32),
            value_range=np.zeros(2, np.float32),
        )
        self.nets = run.learned.add(Nets(run, state), "nets")

    def targets_move(self, sample: Sample) -> np.ndarray:
        """Whether they do, after each of its minibatches."""
        return sample.minibatches.numbers % self.run.settings.target_update_every == 0

    def learn(self, sample: Sample) -> Outputs:
        settings = self.run.settings
        minibatches = with_delay_and_smoothing(sample).with_columns(targets_move=self.targets_move(sample))
        minibatches = with_cloning_coef(sample, minibatches)
        critic_rate = sample.scheduled(settings.value_learning_rate or settings.learning_rate)
        scalars = TD7Scalars(
            AdamScalars(sample.learning_rate, settings.max_grad_norm),
            AdamScalars(critic_rate, settings.max_grad_norm),
            settings.tau,
        )
        outputs = self.nets.update(self.step, minibatches, scalars)
        self.run.updates += minibatches.count
        return despite_waiting(sample, outputs)

    def acting_weights(self) -> np.ndarray:
        state = self.nets.state
        return np.concatenate([state.fixed_encoders[: self.step.model.state_encoder.size], state.actor.weights])

    def q(self, query: Query, actions: object) -> np.ndarray:
        """Of the given actions, or else of the policy's own."""
        state = self.nets.state
        shift, scale, clip = self.run.actor.scaling
        inputs = self.step.seen(np.clip((query.rows - shift) * scale, -clip, clip))
        unit = unit_actions_for(self.run, query, actions)
        q = self.step.model.least_q(state.critics.weights, state.fixed_encoders, inputs, unit)
        return q.reshape(query.batch_shape)


def _stored_program(checkpoint: Tree, policy: Policy, given: None) -> Tree:
    torso = actor_of(policy).spec.torso
    return {_PROGRAM: torso and torso.program}


class TD7(Agent[TD7Settings]):
    """TD3 on learned embeddings, for Box actions with finite bounds. It needs the fewest steps, and the most time.

    With `policy_checkpoints`, `policy` is not the one that explores, but the one that has done best in training.

    Updates then wait for the end of an episode, and make up for all its steps. They belong to one iteration, so Ctrl-C
    waits for them. After `assessment_after` updates, an actor must reach the return to beat in each of
    `assessment_episodes` episodes, and its assessment stops at the first that falls short. With several environments,
    only episodes that one actor played from their start are assessed.

    It takes `loss_terms`, but no convolutions, memory, expert or `network`. A saved policy holds its encoder. An
    `initial_policy` must be TD7's, with the same `embedding_size` and `encoder_hidden`.

    It logs TD3's metrics, `encoder_loss`, and the return to beat as `checkpoint_return`.
    """

    name = "td7"
    settings_class = TD7Settings
    uses_clusters = False
    restored_arguments: ClassVar = {_PROGRAM: _stored_program}
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values

    def __init__(self, env: EnvLike, **rest: Any) -> None:
        self._program: RowProgram | None = rest.pop(_PROGRAM, None)
        super().__init__(env, **rest)

    def build(self, run: Run[TD7Settings]) -> None:
        engine = run.open_engine()
        policy, model = _new_policy(run, self._program)
        run.start(policy)
        self.learner = TD7Learner(run, model)
        self.estimate_q = self.learner.q
        run.valuer = Valuer(lambda query, memories: (self.learner.q(query, None).ravel(), memories))
        self._explored_with: tuple[TD7State, Actor] | None = None
        self.explorer = run.add(Explorer(run, self._exploration), "exploration")
        self.replay = Replay(run, engine, self.explorer)
        self.checkpoints = None
        if run.settings.policy_checkpoints and not run.settings.offline:
            self.checkpoints = run.learned.add(PolicyCheckpoints(run, self._publish), "assessment")
        self.loop = OffPolicyLoop(
            run, self.replay, self.learner.learn, after_learning=self._after_learning, pacer=self.checkpoints
        )

    def iterate(self, run: Run[TD7Settings]) -> dict[str, Numbers]:
        cycle = self.loop.iterate()
        metrics = cycle.means("value_loss", "policy_loss", "encoder_loss", "q_mean")
        if self.checkpoints:
            metrics["checkpoint_return"] = self.checkpoints.best_return
        return metrics | {"learning_rate": cycle.learning_rate}

    def _publish(self) -> None:
        self.run.weights = self.learner.acting_weights()

    def _after_learning(self, sample: Sample) -> Metrics:
        if self.learner.targets_move(sample)[: sample.minibatches.count].any():
            self.replay.refresh_largest_priority()
        if not self.checkpoints:
            self._publish()
        return {}

    def _exploration(self, warming_up: bool, steps: int | np.ndarray) -> Exploration:
        """By the latest actor. It is kept, since it packs its weights anew whenever it is made."""
        run = self.run
        state = self.learner.nets.state
        if not self._explored_with or self._explored_with[0] is not state:
            weights = frozen(self.learner.acting_weights(), np.float32)
            self._explored_with = state, dataclasses.replace(run.actor, weights=weights)
        actor = self._explored_with[1]
        if actor.scaling is not run.actor.scaling:
            actor = dataclasses.replace(actor, scaling=run.actor.scaling)
        return Exploration(actor, warming_up, spread=run.scheduled_at(run.settings.action_noise_std, steps))
