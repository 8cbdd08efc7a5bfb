"""The update of the NPO family: a policy loss and a value loss, minimised over every minibatch in one call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastrl.graphs.distributions import distribution
from fastrl.graphs.networks import Tensor, forward, scale_inputs, unflatten
from fastrl.graphs.optimizers import adam, clip_norm
from fastrl.graphs.runtime import compiled, tf
from fastrl.policies.network import NetworkSpec

ADAM_EPSILON = 1e-5
METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")


class Knobs(NamedTuple):
    """Numbers that may change between calls without a new compilation."""

    learning_rate: float
    clip_range: float
    entropy_coef: float
    value_coef: float
    max_grad_norm: float
    observation_clip: float
    updates_before: float


class Rows(NamedTuple):
    """A minibatch. Rows of weight 0 are padding."""

    inputs: Tensor
    samples: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor


def _clipped_surrogate(log_prob: Tensor, ratio: Tensor, advantages: Tensor, knobs: Knobs) -> Tensor:
    clipped = tf.clip_by_value(ratio, 1 - knobs.clip_range, 1 + knobs.clip_range)
    return tf.minimum(ratio * advantages, clipped * advantages)


OBJECTIVES = {
    "vanilla": lambda log_prob, ratio, advantages, knobs: log_prob * advantages,
    "surrogate": lambda log_prob, ratio, advantages, knobs: ratio * advantages,
    "surrogate_clip": _clipped_surrogate,
}


@dataclasses.dataclass(frozen=True)
class Model:
    """All that shapes the graph. Its flat vector is the policy's weights, then the value network's."""

    policy: NetworkSpec
    value: NetworkSpec
    choice_counts: tuple[int, ...]
    objective: str

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        """The total, and the figures of METRICS but the last."""
        policy_flat, value_flat = tf.split(flat, [self.policy.size, self.value.size])
        weights = unflatten(self.policy, policy_flat)
        actions = distribution(forward(self.policy, weights, rows.inputs), weights, self.choice_counts)
        values = forward(self.value, unflatten(self.value, value_flat), rows.inputs)[:, 0]
        log_prob = actions.log_prob(rows.samples)
        log_ratio = log_prob - rows.log_probs
        ratio = tf.exp(log_ratio)
        terms = [
            -OBJECTIVES[self.objective](log_prob, ratio, rows.advantages, knobs),
            tf.square(values - rows.returns),
            actions.entropy(),
            ratio - 1 - log_ratio,
            tf.cast(tf.abs(ratio - 1) > knobs.clip_range, ratio.dtype),
        ]
        means = [tf.reduce_sum(term * rows.weights) for term in terms]
        return means[0] + knobs.value_coef * means[1] - knobs.entropy_coef * means[2], means


@functools.lru_cache(maxsize=32)
def minibatch_update(model: Model) -> Callable[..., list[np.ndarray]]:
    """(state, observations, table, order, numbers) -> (state, metrics).

    state: the flat vector and Adam's two moments, as rows.
    table: for each observation its sample, log-probability, advantage and return.
    order: a row of indices for each update. -1 is padding, and rows of nothing else come last.
    numbers: the Knobs, then the observations' shift and scale.
    """
    inputs = model.policy.inputs

    def update(state: Tensor, observations: Tensor, table: Tensor, order: Tensor, numbers: Tensor) -> list[Tensor]:
        scalars, shift, scale = tf.split(numbers, [len(Knobs._fields), inputs, inputs])
        knobs = Knobs(*tf.unstack(scalars))
        used = tf.cast(order >= 0, tf.float32)
        row_weights = used / tf.maximum(tf.reduce_sum(used, axis=1, keepdims=True), 1.0)
        # Padding repeats a real row, so that it cannot overflow where the real ones do not.
        indices = tf.where(order >= 0, order, order[:, :1])
        count = tf.reduce_sum(tf.cast(order[:, 0] >= 0, tf.int32))

        def step(i: Tensor, flat: Tensor, mean: Tensor, square: Tensor, totals: Tensor) -> tuple[Tensor, ...]:
            picked = indices[i]
            columns = tf.gather(table, picked)
            x = scale_inputs(tf.gather(observations, picked), shift, scale, knobs.observation_clip)
            rows = Rows(x, columns[:, :-3], columns[:, -3], columns[:, -2], columns[:, -1], row_weights[i])
            with tf.GradientTape() as tape:
                tape.watch(flat)
                loss, figures = model.loss(flat, rows, knobs)
            gradient, norm = clip_norm(tape.gradient(loss, flat), knobs.max_grad_norm)
            number = knobs.updates_before + tf.cast(i + 1, tf.float32)
            stepped = adam(flat, mean, square, gradient, number, knobs.learning_rate, ADAM_EPSILON)
            return i + 1, *stepped, totals + tf.stack([*figures, norm])

        start = (tf.constant(0), *tf.unstack(state), tf.zeros(len(METRICS)))
        _, *stepped, totals = tf.while_loop(lambda i, *_: i < count, step, start)
        return [tf.stack(stepped), totals / tf.cast(count, tf.float32)]

    return compiled(update)
