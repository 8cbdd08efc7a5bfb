"""An algorithm that fastrl does not ship, from public parts: Munchausen DQN (Vieillard et al. 2020, arXiv 2007.14430).

It is DQN with a soft value of the next state, and with the scaled log-probability of the action added to the reward.

    python munchausen_dqn.py
    fastrl --import munchausen_dqn train mdqn CartPole-v1 --temperature 0.1
"""

import dataclasses
from typing import NamedTuple

import fastrl
from fastrl import parts
from fastrl.parts import tf


@dataclasses.dataclass(frozen=True, kw_only=True)
class MunchausenSettings(parts.DiscreteSettings):
    temperature: float = parts.setting(0.03, "Of the softmax that stands for the policy.", minimum=1e-6)
    bonus_scale: float = parts.setting(0.9, "Weight of the log-probability in the reward.", minimum=0, maximum=1)
    bonus_limit: float = parts.setting(1.0, "The most that it may take away, before that weight.", minimum=0)

    # Other defaults for settings that fastrl brings.
    layer_norm = True
    n_step = 3
    learning_rate = "linear:1e-3,5e-5"
    batch_size = 64
    gradient_steps = 32
    max_grad_norm = 10.0


class State(NamedTuple):
    q: parts.Adam  # The first field is what acts.
    target: object


def soft_value(q, masks, temperature):
    """temperature * log(sum(exp(q / temperature))), over the actions that are allowed."""
    return temperature * tf.reduce_logsumexp(tf.where(masks, q / temperature, -1e30), axis=1)


def taken(q, batch):
    return tf.reduce_sum(q * batch.actions, axis=1)  # The actions are one-hot.


@dataclasses.dataclass(frozen=True)
class MunchausenStep:
    network: parts.Network

    def __call__(self, state, batch, settings):
        """One update. Python runs this only to trace it, and fastrl's kernel then plays it."""
        q = self.network(state.target, batch.observations)
        next_q = self.network(state.target, batch.next_observations)
        scaled_log_prob = taken(q, batch) - soft_value(q, batch.masks, settings.temperature)
        bonus = settings.bonus_scale * tf.maximum(scaled_log_prob, -settings.bonus_limit)
        targets = batch.rewards + bonus + batch.discounts * soft_value(next_q, batch.next_masks, settings.temperature)

        def errors_of(weights):
            return taken(self.network(weights, batch.observations), batch) - targets

        trained, loss = state.q.minimize(lambda weights: batch.mean(tf.square(errors_of(weights))), settings)
        target = state.target + settings.tau * (trained.weights - state.target)
        # Only prioritized_replay uses the errors. Without it they are never computed.
        metrics = {"value_loss": loss, "bonus": tf.reduce_mean(bonus), "errors": errors_of(state.q.weights)}
        return State(trained, target), metrics


@parts.register
class MunchausenDQN(parts.OffPolicyAgent):
    """Deep Q-learning that adds the policy's own log-probability to the reward."""

    name = "mdqn"
    settings_class = MunchausenSettings
    metrics = ("value_loss", "bonus")

    def define(self, network, weights):
        return MunchausenStep(network), State(parts.Adam.start(weights), target=weights)


if __name__ == "__main__":
    agent = MunchausenDQN("CartPole-v1").learn(progress=True)
    print(fastrl.evaluate(agent.policy, "CartPole-v1"))
