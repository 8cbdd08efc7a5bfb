"""A run of off-policy updates in one XLA call, whatever each update is."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastrl.graphs.networks import Tensor, scale_inputs
from fastrl.graphs.optimizers import adam, clip_norm
from fastrl.graphs.runtime import compiled, fused, tf
from fastrl.policies.network import InputScaling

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


@functools.lru_cache(maxsize=32)
def _compiled_run(
    learner: Learner,
    sizes: tuple[tuple[str, int], ...],
    row_names: tuple[str, ...],
    knob_names: tuple[str, ...],
    convolutional: bool,
) -> Callable[..., list[np.ndarray]]:
    def run(packed: Tensor, numbers: Tensor, *columns: Tensor) -> list[Tensor]:
        table = dict(zip(row_names, columns, strict=True))
        length, batch_size, inputs = table["obs"].shape
        scalars, shift, scale = tf.split(numbers, [len(knob_names), inputs, inputs])
        knobs = dict(zip(knob_names, tf.unstack(scalars), strict=True))
        table |= {
            name: scale_inputs(table[name], shift, scale, knobs["clip"]) for name in table if name.endswith("obs")
        }
        table["raw_obs"] = columns[row_names.index("obs")]
        count = tf.cast(knobs["count"], tf.int32)

        def step(i: Tensor, nets: Tensors, totals: Tensor, errors: Tensor) -> tuple[Any, ...]:
            rows = {name: column[i] for name, column in table.items()}
            update = learner.update(nets, rows, knobs | {"step": knobs["done"] + tf.cast(i + 1, tf.float32)})
            if "weights" in rows:
                errors = tf.tensor_scatter_nd_update(errors, [[i]], [update.errors])
            return i + 1, nets | update.changed, totals + tf.stack(update.figures), errors

        nets = dict(zip(dict(sizes), tf.split(packed, [size for _, size in sizes]), strict=True))
        start = (
            tf.constant(0),
            nets,
            tf.zeros(learner.figure_count),
            tf.zeros((length, batch_size * ("weights" in table))),
        )
        _, nets, totals, errors = tf.while_loop(lambda i, *_: i < count, fused(step) if convolutional else step, start)
        return [tf.concat([nets[name] for name, _ in sizes], 0), totals / knobs["count"], errors]

    return compiled(run, whole=not convolutional)


def run_updates(
    learner: Learner,
    nets: Arrays,
    rows: Arrays,
    knobs: dict[str, float],
    scaling: InputScaling,
    done: int,
    count: int,
    convolutional: bool = False,
) -> tuple[Arrays, np.ndarray, np.ndarray]:
    """Update on the first `count` minibatches in `rows`, after `done` earlier updates.

    Returns the new vectors, the means of the learner's figures, and the errors if `rows` has "weights".
    """
    knobs = {**knobs, "clip": scaling.clip, "done": done, "count": count}
    sizes = tuple((name, len(flat)) for name, flat in nets.items())
    with np.errstate(over="ignore"):
        numbers = np.concatenate([list(knobs.values()), scaling.shift, scaling.scale], dtype=np.float32)
    run = _compiled_run(learner, sizes, tuple(rows), tuple(knobs), convolutional)
    packed, figures, errors = run(np.concatenate(list(nets.values())), numbers, *rows.values())
    parts = np.split(packed, np.cumsum([size for _, size in sizes[:-1]]))
    return dict(zip(nets, parts, strict=True)), figures, errors
