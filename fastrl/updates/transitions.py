"""How sampled transitions reach an update, and what every off-policy step does with them."""

import dataclasses
import types
from collections.abc import Mapping

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.runner import Runner, State
from fastrl.graphs.seam import Outputs, Step
from fastrl.networks.forward import Weights, scale_inputs, unflatten
from fastrl.networks.spec import InputScaling
from fastrl.policies.actor import Actor
from fastrl.updates.loss_terms import Terms
from fastrl.updates.losses import Loss

ADAM_EPSILON = 1e-8


class Transitions(types.SimpleNamespace):
    """A minibatch inside a step. Each column that was drawn for it is an attribute.

    The replay gives observations, actions, rewards, next_observations and discounts (0 after a termination).
    """

    scaling: InputScaling
    number: Tensor  # of this update in the whole run, counted from 1
    weights: Tensor | None = None  # undo the bias of priorities, and leave out a window's rows that do not count
    masks: Tensor | None = None  # the choices that each of the observations allows
    next_masks: Tensor | None = None
    starts: Tensor | None = None  # in windows, (time, windows): where a row does not follow the one before
    shares: Tensor | None = None  # in windows: 0 for the rows that do not count, and 1 on average
    terms: Terms | None = None
    return_lengths: Tensor | None = None  # in windows, one-hot: how many rewards each row's sum has

    def scaled(self, observations: Tensor) -> Tensor:
        return scale_inputs(observations, self.scaling)

    def targets(self, next_value: Tensor) -> Tensor:
        """reward + discount * the value at which the rewards end. In windows, that may be a later row's.

        `next_value` has a number for each row, or several, such as quantiles.
        """

        def by_row(column: Tensor) -> Tensor:
            return column if next_value.shape.rank == 1 else column[:, None]

        if self.return_lengths is not None:
            assert self.starts is not None
            count = self.starts.shape[1]
            chosen = [by_row(flags) for flags in tf.unstack(tf.cast(self.return_lengths, tf.float32), axis=1)]
            later = [tf.concat([next_value[k * count :], next_value[: k * count]], 0) for k in range(1, len(chosen))]
            next_value = tf.add_n([flag * value for flag, value in zip(chosen, [next_value, *later], strict=True)])
        return by_row(self.rewards) + by_row(self.discounts) * next_value

    def with_terms(self, loss: Loss, weights: Tensor | Weights) -> Loss:
        """The loss of the policy with those weights, plus any `loss_terms` of the user's."""
        if self.terms is None:
            return loss
        named = weights if isinstance(weights, dict) else unflatten(self.terms.view.spec, weights)
        return self.terms.added_to(loss, named, self, tf.reduce_mean)

    def mean(self, values: Tensor) -> Tensor:
        """Over the rows that are steps to learn from, without the weights of priorities."""
        return tf.reduce_mean(values if self.shares is None else values * self.shares)

    def weighted_mean(self, values: Tensor) -> Tensor:
        return tf.reduce_mean(values if self.weights is None else values * self.weights)


def at_actions(scores: Tensor, actions: Tensor, choice_counts: tuple[int, ...] | None = None) -> Tensor:
    """Each row's score for its discrete action, from (rows, choices) or (rows, choices, quantiles).

    `actions` is (rows, entries). Several entries have `choice_counts` columns each, and their scores are summed.
    """
    counts = choice_counts or (scores.shape[1],)
    if len(counts) > 1:
        actions = tf.gather(actions, np.arange(len(counts)).repeat(counts), axis=1)
    chosen = tf.equal(actions, tf.constant(np.concatenate([np.arange(count) for count in counts]), actions.dtype))
    if scores.shape.rank == 3:
        chosen = chosen[:, :, None]
    return tf.reduce_sum(tf.where(chosen, scores, tf.zeros_like(scores)), axis=1)


def only_allowed(scores: Tensor, masks: Tensor | None) -> Tensor:
    """Forbidden choices get a score that never wins. Unlike -inf, it gives no NaN."""
    return scores if masks is None else tf.where(masks, scores, -1e30)


def polyak(target: Tensor, online: Tensor, tau: Tensor) -> Tensor:
    return (1 - tau) * target + tau * online  # In this form, 0 and 1 are exact.


@dataclasses.dataclass(frozen=True)
class OnTransitions:
    step: Step
    terms: Terms | None = None

    def __call__(
        self, state: object, columns: dict[str, Tensor], scalars: tuple[InputScaling, object]
    ) -> tuple[object, dict[str, Tensor]]:
        scaling, own_scalars = scalars
        batch = Transitions(scaling=scaling, terms=self.terms, **columns)
        state, outputs = self.step(state, batch, own_scalars)
        if batch.weights is None:  # Only priorities need each row's error.
            outputs.pop("errors", None)
        return state, outputs


def suits_xla(actor: Actor, batch_size: int) -> bool:
    """On wide ReLU layers, oneDNN's fused products beat XLA, which spreads every cheap pass over its threads."""
    spec = actor.spec
    plain = spec.activation == "relu" and not (spec.layer_norm or spec.recurrent or spec.torso)
    return not (spec.convolutional or (plain and batch_size * spec.multiplications > 10_000_000))


@dataclasses.dataclass(frozen=True, eq=False)
class Minibatches:
    """Columns of the shape (length, rows, ...). The length is fixed, so that a step compiles once."""

    columns: Mapping[str, np.ndarray]
    count: int  # the first that many are used
    updates_before: int
    terms: Terms | None = dataclasses.field(default=None, kw_only=True)

    @property
    def length(self) -> int:
        return len(self.columns["observations"])

    @property
    def numbers(self) -> np.ndarray:
        """Of each minibatch's update in the whole run, counted from 1."""
        return self.updates_before + np.arange(1, self.length + 1)

    def with_columns(self, **columns: np.ndarray) -> "Minibatches":
        return dataclasses.replace(self, columns={**self.columns, **columns})

    def scan(self, runner: Runner, step: Step, state: State, scalars: object, actor: Actor) -> tuple[State, Outputs]:
        """`step(state, transitions, scalars)` for each minibatch, with the `actor`'s scaling of observations."""
        order = np.arange(self.length, dtype=np.int32)
        order[self.count :] = -1
        columns = {**self.columns, "number": self.numbers}
        xla = suits_xla(actor, self.columns["observations"].shape[1])
        return runner.scan(OnTransitions(step, self.terms), state, columns, order, (actor.scaling, scalars), xla=xla)
