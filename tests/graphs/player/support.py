"""Plays a function in the kernel and in TensorFlow."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fastrl.graphs import seam
from fastrl.graphs.library import tf
from fastrl.graphs.loops import unrolled_loops
from fastrl.graphs.player.playing import compile_scan

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, 1.0, -1.0, 1e30, -1e30, 1e-20, 88.0, -90.0, 0.5, 2.5], np.float32)


@dataclasses.dataclass(frozen=True)
class Apply:
    """A step without a state, whose outputs are a function's results."""

    function: Callable

    def __call__(self, state, batch, scalars):
        results = tf.nest.flatten(self.function(*scalars))
        return state, {str(index): tf.cast(result, tf.float32) for index, result in enumerate(results)}


def applied(function, *arrays):
    return seam.prepare(Apply(function), (), (), np.zeros(1, int), tuple(arrays))


def in_kernel(signature, arguments, threads=1):
    return compile_scan(signature, threads, cached=False)(arguments)


def in_tensorflow(signature, arguments):
    state = [tf.constant(leaf) for leaf in arguments.state]
    scalars = [tf.constant(leaf) for leaf in arguments.scalars]
    rows = []
    for index, chosen in enumerate(arguments.order[: arguments.count]):
        pairs = zip(arguments.data, signature.data, strict=True)
        batch = [tf.constant(array[index if slot.per_step else chosen]) for array, slot in pairs]
        with unrolled_loops():
            state, outputs = signature.trace_step(state, batch, scalars)
        rows.append(outputs)
    return [np.asarray(leaf) for leaf in state], {name: np.array([row[name] for row in rows]) for name in rows[0]}


def arrays_of(result):
    state, outputs = result
    return dict(enumerate(state)) | outputs


def assert_agrees(signature, arguments, threads=1, rtol=2e-5, atol=2e-5):
    actual = arrays_of(in_kernel(signature, arguments, threads))
    expected = arrays_of(in_tensorflow(signature, arguments))
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array.astype("f"), rtol, atol, err_msg=f"result {name}", strict=True)


def bits_of(result):
    return {name: array.tobytes() for name, array in arrays_of(result).items()}


def with_gradients(function):
    """The function's result, and the gradients of a weighted sum of it."""

    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = tf.nest.flatten(function(*inputs))
            total = sum(tf.reduce_sum(result * uneven_weights(result.shape)) for result in results)
        return results, [tf.convert_to_tensor(each) for each in tape.gradient(total, inputs) if each is not None]

    return both


def uneven_weights(shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, tuple(shape)).astype(np.float32)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)
