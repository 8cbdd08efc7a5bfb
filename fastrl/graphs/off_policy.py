"""A run of off-policy updates in one TensorFlow call, whatever each update is."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastrl.graphs.networks import Tensor, scale_inputs
from fastrl.graphs.optimizers import adam, clip_norm
from fastrl.graphs.runtime import compiled, tf
from fastrl.networks.spec import InputScaling, NetworkSpec

Tensors = dict[str, Tensor]
Arrays = dict[str, np.ndarray]

ADAM_EPSILON = 1e-8


class Update(NamedTuple):
    changed: Tensors  # the flat vectors that have new values
    figures: list[Tensor]
    errors: Tensor  # each row's absolute TD error


class Learner(Protocol):
    def __hash__(self) -> int:
        """Agents whose learners are equal share a compiled run."""

    @property
    def figure_count(self) -> int: ...

    def update(self, nets: Tensors, rows: Tensors, knobs: Tensors) -> Update:
        """Rows named "...obs" are scaled, "raw_obs" is not, and knobs["step"] counts updates from 1."""


def gradient_of(loss: Callable[[Tensor], tuple[Tensor, Any]], flat: Tensor) -> tuple[Tensor, Tensor, Any]:
    """(gradient, value, extras) of a function that returns (value, extras)."""
    with tf.GradientTape() as tape:
        tape.watch(flat)
        value, extras = loss(flat)
    return tape.gradient(value, flat), value, extras


def descend(nets: Tensors, name: str, gradient: Tensor, knobs: Tensors, **overrides: Tensor) -> Tensors:
    """One Adam step on nets[name]. `overrides` replace the knobs "learning_rate" and "step"."""
    knobs, names = knobs | overrides, (name, f"{name}_mean", f"{name}_square")
    if "max_grad_norm" in knobs:
        gradient, _ = clip_norm(gradient, knobs["max_grad_norm"])
    weights, mean, square = (nets[each] for each in names)
    stepped = adam(weights, mean, square, gradient, knobs["step"], knobs["learning_rate"], ADAM_EPSILON)
    return dict(zip(names, stepped, strict=True))


def follow(target: Tensor, online: Tensor, tau: Tensor) -> Tensor:
    return (1 - tau) * target + tau * online  # In this form, 0 and 1 are exact.


def weighted_mean(terms: Tensor, rows: Tensors) -> Tensor:
    """Prioritised replay's weights count, where there are any."""
    return tf.reduce_mean(terms * rows["weights"] if "weights" in rows else terms)


def _suits_xla(spec: NetworkSpec, batch_size: int) -> bool:
    """On wide ReLU layers, oneDNN's fused products beat XLA, which spreads every cheap pass over its threads."""
    plain = spec.activation == "relu" and not (spec.layer_norm or spec.recurrent)
    return not (spec.convolutional or (plain and batch_size * spec.multiplications > 10_000_000))


@functools.lru_cache(maxsize=32)
def _compiled_run(
    learner: Learner,
    names: tuple[str, ...],
    net_count: int,
    packed_shapes: tuple[tuple[str, tuple[int, ...]], ...],
    knob_names: tuple[str, ...],
    xla: bool,
) -> Callable[..., list[np.ndarray]]:
    """`names` are those of the arguments after the first: the flat vectors, then any columns that are not packed."""

    def run(packed: Tensor, *arrays: Tensor) -> list[Tensor]:
        scalars, *parts = tf.split(packed, [len(knob_names), *(math.prod(shape) for _, shape in packed_shapes)])
        knobs = dict(zip(knob_names, tf.unstack(scalars), strict=True))
        table = {name: tf.reshape(part, shape) for (name, shape), part in zip(packed_shapes, parts, strict=True)}
        table |= zip(names, arrays, strict=True)
        nets, raw = {name: table.pop(name) for name in names[:net_count]}, table["obs"]
        scaling = table.pop("shift"), table.pop("scale"), knobs["clip"]
        table |= {name: scale_inputs(table[name], *scaling) for name in table if name.endswith("obs")}
        table["raw_obs"] = raw
        (length, batch_size, _), count = raw.shape, tf.cast(knobs["count"], tf.int32)

        def step(i: Tensor, nets: Tensors, totals: Tensor, errors: Tensor) -> tuple[Any, ...]:
            rows = {name: column[i] for name, column in table.items()}
            update = learner.update(nets, rows, knobs | {"step": knobs["done"] + tf.cast(i + 1, tf.float32)})
            if "weights" in rows:
                errors = tf.tensor_scatter_nd_update(errors, [[i]], [update.errors])
            return i + 1, nets | update.changed, totals + tf.stack(update.figures), errors

        errors = tf.zeros((length, batch_size * ("weights" in table)))
        start = tf.constant(0), nets, tf.zeros(learner.figure_count), errors
        # A loop would copy every vector before its first turn.
        _, nets, totals, errors = step(*start) if length == 1 else tf.while_loop(lambda i, *_: i < count, step, start)
        return [*(nets[name] for name in names[:net_count]), totals / knobs["count"], errors]

    return compiled(run, xla)


def run_updates(
    learner: Learner,
    nets: Arrays,
    rows: Arrays,
    knobs: dict[str, float],
    scaling: InputScaling,
    done: int,
    count: int,
    spec: NetworkSpec,
) -> tuple[Arrays, np.ndarray, np.ndarray]:
    """Update on the first `count` minibatches in `rows`, after `done` earlier updates. `spec` is the actor's.

    Returns the new vectors, the means of the learner's figures, and the errors if `rows` has "weights".
    """
    knobs = {**knobs, "clip": scaling.clip, "done": done, "count": count}
    # Each new argument costs as much as copying some 100 kB, so the small ones travel as one.
    packed = {name: column for name, column in rows.items() if column.dtype == np.float32 and column.nbytes < 2**17}
    apart = nets | {name: column for name, column in rows.items() if name not in packed}
    packed |= {"shift": scaling.shift, "scale": scaling.scale}
    with np.errstate(over="ignore"):
        numbers = np.concatenate([list(knobs.values()), *packed.values()], axis=None, dtype=np.float32)
    shapes = tuple((name, column.shape) for name, column in packed.items())
    run = _compiled_run(learner, tuple(apart), len(nets), shapes, tuple(knobs), _suits_xla(spec, rows["obs"].shape[1]))
    *vectors, figures, errors = run(numbers, *apart.values())
    return dict(zip(nets, vectors, strict=True)), figures, errors
