"""One update of DDPG, TD3 or SAC, and of cloning. Actions run from -1 to 1 throughout."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl.graphs.networks import Past, Tensor, forward, unflatten
from fastrl.graphs.off_policy import Tensors, Update, descend, follow, gradient_of, weighted_mean
from fastrl.graphs.runtime import tf
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.players import Players


class History(NamedTuple):
    """Stands for `inputs` in recurrent networks: sequences from their start, of which the last rows count."""

    rows: Tensor
    sequences: int
    skipped: int

    def outputs(self, spec: NetworkSpec, flat: Tensor) -> Tensor:
        count = self.rows.shape[0]
        past = Past(tf.zeros((count // self.sequences, self.sequences)), tf.zeros((count, spec.memory_size)))
        return forward(spec, unflatten(spec, flat), self.rows, past)[self.skipped :]


@dataclasses.dataclass(frozen=True)
class Networks:
    actor: NetworkSpec
    critic: NetworkSpec
    critic_count: int
    players: Players | None
    guided: bool
    summary: NetworkSpec | None = None  # with a recurrent actor; its weights follow each critic's
    sequence_length: int = 0

    @property
    def action_size(self) -> int:
        return self.critic.inputs - self.actor.inputs - self.actor.recurrent_size

    def with_histories(self, rows: Tensors) -> Tensors:
        if self.summary is None:
            return rows
        count = rows["obs"].shape[0] // self.sequence_length
        # A successor's past begins with its sequence's first observation.
        longer = tf.concat([rows["obs"][:count], rows["next_obs"]], axis=0)
        return rows | {"obs": History(rows["obs"], count, 0), "next_obs": History(longer, count, count)}

    def outputs(self, flat: Tensor, inputs: Tensor) -> Tensor:
        if self.summary:
            return inputs.outputs(self.actor, flat)
        return forward(self.actor, unflatten(self.actor, flat), inputs)

    def action(self, flat: Tensor, inputs: Tensor) -> Tensor:
        return tf.tanh(self.outputs(flat, inputs)[:, : self.action_size])

    def sample(self, flat: Tensor, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action and its log-density."""
        mean, log_std = tf.split(self.outputs(flat, inputs), 2, axis=1)
        log_std = tf.clip_by_value(log_std, MIN_LOG_STD, MAX_LOG_STD)
        raw = mean + tf.exp(log_std) * noise
        log_slope = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))  # log(1 - tanh^2), without cancellation
        return tf.tanh(raw), -tf.reduce_sum(0.5 * noise**2 + log_std + 0.5 * math.log(math.tau) + log_slope, axis=1)

    def q(self, flat: Tensor, inputs: Tensor, actions: Tensor) -> list[Tensor]:
        """Each critic's estimates, of shape (rows,)."""
        estimates = []
        for own in tf.split(flat, self.critic_count):
            seen = [inputs]
            if self.summary:
                own, summary = tf.split(own, [self.critic.size, self.summary.size])
                seen = [inputs.rows[inputs.skipped :], inputs.outputs(self.summary, summary)]
            estimates.append(
                forward(self.critic, unflatten(self.critic, own), tf.concat([*seen, actions], axis=1))[:, 0]
            )
        return estimates

    def mean(self, values: Tensor, rows: Tensors) -> Tensor:
        """Without the padding of sequences."""
        return weighted_mean(values, rows) if self.summary else tf.reduce_mean(values)

    def least_q(self, flat: Tensor, inputs: Tensor, actions: Tensor) -> Tensor:
        first, *others = self.q(flat, inputs, actions)
        return tf.minimum(first, *others) if others else first

    def fit_critics(self, nets: Tensors, rows: Tensors, knobs: Tensors, later: Tensor) -> Update:
        """A step towards reward + discount * `later`. The figures are the loss and the mean estimate."""
        targets = rows["reward"] + rows["discount"] * later

        def squared_error(flat: Tensor) -> tuple[Tensor, list[Tensor]]:
            estimates = self.q(flat, rows["obs"], rows["action"])
            return weighted_mean(tf.add_n([tf.square(q - targets) for q in estimates]), rows), estimates

        gradient, loss, estimates = gradient_of(squared_error, nets["critics"])
        if "value_l2" in knobs:
            decayed = np.zeros(nets["critics"].shape[0] // self.critic_count, np.float32)
            for layer in self.critic.layer_names[:-1]:
                self.critic.named(decayed[: self.critic.size])[f"{layer}/w"][:] = 1
            gradient += knobs["value_l2"] * np.tile(decayed, self.critic_count) * nets["critics"]
        changed = descend(nets, "critics", gradient, knobs, learning_rate=knobs["value_learning_rate"])
        errors = tf.add_n([tf.abs(q - targets) for q in estimates]) / self.critic_count
        return Update(changed, [loss / self.critic_count, self.mean(estimates[0], rows)], errors)

    def imitation_loss(self, actions: Tensor, q: Tensor, rows: Tensors, knobs: Tensors) -> Tensor:
        """The distance from the expert's action, scaled by the size of Q so that its weight suits any rewards."""
        if not self.guided:
            return 0.0
        distance = tf.reduce_mean(tf.square(actions - rows["raw_obs"][:, -self.action_size - 1 : -1]))
        return knobs["imitation_coef"] * tf.stop_gradient(tf.reduce_mean(tf.abs(q))) * distance

    def move_actor(self, nets: Tensors, gradient: Tensor, knobs: Tensors) -> Tensors:
        return descend(nets, "actor", gradient * self.players.connections() if self.players else gradient, knobs)


@dataclasses.dataclass(frozen=True)
class DeterministicLearner:
    """DDPG. With rows of "target_noise" and "actor_step" (0 where the actor waits), TD3."""

    networks: Networks
    figure_count = 3

    def update(self, nets: Tensors, rows: Tensors, knobs: Tensors) -> Update:
        networks, rows = self.networks, self.networks.with_histories(rows)
        next_action = networks.action(nets["actor_target"], rows["next_obs"])
        if "target_noise" in rows:
            next_action = tf.clip_by_value(next_action + rows["target_noise"], -1.0, 1.0)
        fit = networks.fit_critics(
            nets, rows, knobs, networks.least_q(nets["critics_target"], rows["next_obs"], next_action)
        )
        critics = fit.changed["critics"]

        def actor_loss(flat: Tensor) -> tuple[Tensor, None]:
            actions = networks.action(flat, rows["obs"])
            q = networks.q(critics, rows["obs"], actions)[0]
            return networks.imitation_loss(actions, q, rows, knobs) - networks.mean(q, rows), None

        def move() -> tuple[Tensors, Tensor]:
            gradient, loss, _ = gradient_of(actor_loss, nets["actor"])
            moved = networks.move_actor(nets, gradient, knobs | {"step": rows.get("actor_step", knobs["step"])})
            moved["actor_target"] = follow(nets["actor_target"], moved["actor"], knobs["tau"])
            return moved | {"critics_target": follow(nets["critics_target"], critics, knobs["tau"])}, loss

        def wait() -> tuple[Tensors, Tensor]:
            return {name: flat for name, flat in nets.items() if name not in fit.changed}, tf.constant(0.0)

        moved, loss = tf.cond(rows["actor_step"] > 0, move, wait) if "actor_step" in rows else move()
        loss *= knobs.get("policy_delay", 1.0)  # The figure is a mean over all updates, the waiting ones included.
        return Update(fit.changed | moved, [fit.figures[0], loss, fit.figures[1]], fit.errors)


@dataclasses.dataclass(frozen=True)
class SoftLearner:
    networks: Networks
    figure_count = 5

    def update(self, nets: Tensors, rows: Tensors, knobs: Tensors) -> Update:
        networks, coef = self.networks, tf.exp(nets["log_entropy_coef"][0])
        next_action, next_log_prob = networks.sample(nets["actor"], rows["next_obs"], rows["target_noise"])
        later = networks.least_q(nets["critics_target"], rows["next_obs"], next_action) - coef * next_log_prob
        fit = networks.fit_critics(nets, rows, knobs, later)
        critics = fit.changed["critics"]

        def actor_loss(flat: Tensor) -> tuple[Tensor, Tensor]:
            actions, log_prob = networks.sample(flat, rows["obs"], rows["noise"])
            q, entropy = networks.least_q(critics, rows["obs"], actions), -tf.reduce_mean(log_prob)
            return networks.imitation_loss(actions, q, rows, knobs) - tf.reduce_mean(q) - coef * entropy, entropy

        gradient, loss, entropy = gradient_of(actor_loss, nets["actor"])
        surplus = knobs["tune_entropy"] * (entropy - knobs["target_entropy"])
        changed = {
            **fit.changed,
            **networks.move_actor(nets, gradient, knobs),
            **descend(nets, "log_entropy_coef", surplus[None], knobs),
            "critics_target": follow(nets["critics_target"], critics, knobs["tau"]),
        }
        return Update(changed, [fit.figures[0], loss, fit.figures[1], entropy, coef], fit.errors)


@dataclasses.dataclass(frozen=True)
class Cloner:
    networks: Networks
    figure_count = 1

    def update(self, nets: Tensors, rows: Tensors, knobs: Tensors) -> Update:
        def squared_error(flat: Tensor) -> tuple[Tensor, None]:
            return tf.reduce_mean(tf.square(self.networks.action(flat, rows["obs"]) - rows["action"])), None

        gradient, loss, _ = gradient_of(squared_error, nets["actor"])
        return Update(self.networks.move_actor(nets, gradient, knobs), [loss], None)
