"""What a user's step works with. Each piece checks its arguments, where TensorFlow would broadcast or say little."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks, user_lines
from fastrl._base.values import as_array
from fastrl.graphs import user_graphs
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.losses import Loss
from fastrl.updates.transitions import ADAM_EPSILON, Transitions


def described(value: object) -> str:
    if isinstance(value, tf.Tensor):
        return f"{value.dtype.name} of the shape {value.shape}"
    return "an Adam, whose `weights` may be meant" if isinstance(value, Adam) else reprlib.repr(value)


def has_shape(value: object, *shape: int) -> bool:
    """Whether it is a float32 tensor of that shape."""
    return isinstance(value, tf.Tensor) and (value.dtype, value.shape) == (tf.float32, shape)


class Attributes:
    """Named values that remember which of them were read."""

    _HINT = ""

    def __init__(self, values: Mapping[str, Tensor], read: set[str]) -> None:
        self._values = values
        self._read = read

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._values:
            raise AttributeError(f"there is no {name!r}, only {', '.join(self._values)}{self._HINT}")
        self._read.add(name)
        return self._values[name]


class StepSettings(Attributes):
    _HINT = "; any other setting shapes the graph, so `define` passes it as a field of the step"

    def __init__(self, values: Mapping[str, Tensor], read: set[str], acting: Tensor, batch: Transitions) -> None:
        super().__init__(values, read)
        self._acting = acting
        self._batch = batch

    def with_terms(self, loss: Tensor, of: Tensor, weights: Tensor) -> Tensor:
        """The loss at `weights` of the vector `of`, with the run's loss_terms if that is the one that acts."""
        if of is not self._acting:
            return loss
        self._read.add("loss_terms")
        return self._batch.with_terms(Loss.of(loss), weights).total


class Batch(Attributes):
    """A step's minibatch, which fastrl makes. Its attributes are tensors whose first axis is the rows.

    They are `observations` and `next_observations`, prepared for the networks, `actions`, `rewards` and `discounts`,
    which are 0 after a termination. Discrete actions are one-hot, and come with `masks` and `next_masks`, which are
    true for what is allowed. Box actions run from -1 to 1, and come with standard normal `noise` of their shape.
    `rewards` are summed over `n_step` steps. `number` has no rows, and counts the run's updates from 1.
    """

    def mean(self, values: Tensor) -> Tensor:
        """The mean of one value for each row, with the weights that undo the bias of `prioritized_replay`."""
        rows = self._values["rewards"].shape[0]
        if not has_shape(values, rows):
            raise ValueError(
                f"batch.mean takes one number for each row, of the shape ({rows},), but got {described(values)};"
                f" note that ({rows}, 1) and ({rows},) broadcast to ({rows}, {rows})"
            )
        return tf.reduce_mean(values * self.weights if "weights" in self._values else values)


@dataclasses.dataclass(frozen=True)
class Network:
    """A network without its weights, which fastrl makes. It may be a field of a step."""

    _spec: NetworkSpec
    _action_size: int = 0

    def __call__(self, weights: Tensor, observations: Tensor, actions: Tensor | None = None) -> Tensor:
        """The outputs, of the shape (rows, outputs), for a flat vector of weights. Only a critic takes `actions`."""
        spec = self._spec
        if not has_shape(weights, spec.size):
            raise ValueError(f"this network's weights are a vector of {spec.size}, but got {described(weights)}")
        rows = observations.shape[0] if isinstance(observations, tf.Tensor) and observations.shape else 0
        width = spec.inputs - self._action_size
        if not has_shape(observations, rows, width):
            raise ValueError(f"observations must have the shape (rows, {width}), but got {described(observations)}")
        if not self._action_size:
            if actions is not None:
                raise TypeError("this network takes no actions")
            return forward(spec, unflatten(spec, weights), observations)
        if not has_shape(actions, rows, self._action_size):
            raise ValueError(f"actions must have the shape ({rows}, {self._action_size}), but got {described(actions)}")
        return forward(spec, unflatten(spec, weights), tf.concat([observations, actions], axis=1))


class Adam(NamedTuple):
    """A flat vector of `weights` that is being trained, with the state of its optimiser."""

    weights: Tensor
    mean: Tensor
    square: Tensor
    updates: Tensor

    @classmethod
    def start(cls, weights: ArrayLike) -> "Adam":
        """From the first weights."""
        array = as_array(weights)
        if array is None or array.ndim != 1 or not array.size:
            where = user_lines.place_of_caller()
            raise TypeError(f"Adam.start takes a flat vector of weights, got {reprlib.repr(weights)}{where}")
        return cls(*AdamState.start(array.astype(np.float32)), np.zeros((), np.float32))

    def minimize(
        self, loss: Callable[[Tensor], Tensor], settings: StepSettings, *, learning_rate: Tensor | None = None
    ) -> tuple["Adam", Tensor]:
        """Inside a step: the state after one update down the gradient of `loss(weights)`, and that loss.

        It follows the settings `max_grad_norm` and, unless another is given, `learning_rate`. For the weights that
        act, it also follows any `loss_terms`.
        """
        if not callable(loss):
            raise TypeError(f"minimize takes a function from weights to their loss, but got {described(loss)}")
        if not isinstance(settings, StepSettings):
            raise TypeError(f"minimize's second argument is the step's settings, but got {described(settings)}")
        # A tensor of its own, so that `weights` read from the state, as for a target, count as constants.
        weights = tf.identity(self.weights)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(weights)
            value = loss(weights)
            where = user_lines.place_of_return(loss)
            if not has_shape(value):
                raise ValueError(f"the loss{where} must be one number, such as a batch.mean, but is {described(value)}")
            total = settings.with_terms(value, self.weights, weights)
        if tape.gradient(value, weights) is None:
            raise ValueError(
                f"the loss{user_graphs.place_of(value.op) or where} has no gradient: it must use its argument, and"
                " not only through tf.stop_gradient, tf.argmax, a comparison or a cast to integers"
            )
        if isinstance(learning_rate, float):
            checks.real("learning_rate", learning_rate, positive=True)
        scalars = AdamScalars(
            settings.learning_rate if learning_rate is None else learning_rate, settings.max_grad_norm
        )
        number = self.updates + 1
        gradient = tape.gradient(total, weights)
        return Adam(*AdamState(*self[:3]).step(gradient, number, scalars, ADAM_EPSILON), number), value
