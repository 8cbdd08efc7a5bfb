"""Tracing a user's function of TensorFlow operations, and questions about its graph."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastrl._base import user_lines
from fastrl.graphs.library import Tensor, tf

# Few layers have this many units, so in a trial an axis of this length is very likely the rows.
TRIAL_ROWS = 7
# TensorFlow's own words for these mistakes advise AutoGraph or eager execution, which are no remedy here.
_ADVICE = {
    "as a Python `bool`": "a tensor has no value while it is traced; choose with tf.where in place of if, and or max()",
    "to a numpy array": "NumPy cannot compute with a tensor; use TensorFlow's operation of that name",
    "has no attribute 'numpy'": "a tensor has no value while it is traced; use TensorFlow's operations on it",
    "Tensor' object cannot be interp": "Python and its math module cannot compute with a tensor; use TensorFlow",
    "not 'SymbolicTensor'": "a tensor has no value while it is traced; use TensorFlow's operations on it",
    "Iterating over a symbolic": "a tensor cannot be looped over; use tf.unstack, or operate on all its rows at once",
    "does not support item assignment": "a tensor never changes; make a new one with tf.concat or tf.where",
}


def place_of(operation: Tensor) -> str:
    """The user's line that made an operation of a graph."""
    inside = itertools.takewhile(lambda frame: frame.name != "func_graph_from_py_func", reversed(operation.traceback))
    return user_lines.place_among([*inside][::-1])


@contextlib.contextmanager
def running(role: str, function: object, instead_of_variables: str) -> Iterator[None]:
    """For calling a user's function on tensors. Its errors name its line and, where that is known, the remedy."""

    def refuse_variable(*_: object, **__: object) -> None:
        raise TypeError(f"a tf.Variable or a Keras layer would be neither trained nor saved; {instead_of_variables}")

    with user_lines.blaming(role, function), tf.variable_creator_scope(refuse_variable):
        try:
            yield
        except Exception as error:
            advice = next((advice for words, advice in _ADVICE.items() if words in str(error)), None)
            if advice is None:
                raise
            raise TypeError(advice).with_traceback(error.__traceback__) from None


def concrete(function: Callable[..., object], *shapes: Sequence[int]) -> Tensor:
    """The function, traced on float32 tensors of those shapes."""
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


def refuse_state(role: str, graph: Tensor, instead_of_variables: str, instead_of_noise: str = "") -> None:
    """A function that draws random numbers or reads variables would not give the same twice."""
    for operation in graph.get_operations():
        where = place_of(operation)
        if any(tensor.dtype == tf.resource for tensor in operation.inputs):
            raise TypeError(f"{role} reads a tf.Variable{where}, which fastrl cannot save; {instead_of_variables}")
        if operation.type.startswith(("Random", "TruncatedNormal", "Multinomial")):
            raise ValueError(f"{role} draws random numbers{where}, which no resume would repeat{instead_of_noise}")


def ancestors_of(tensor: Tensor) -> set[Tensor]:
    """The operations that it is computed from."""
    found = {tensor.op}
    for operation in reversed(tensor.graph.get_operations()):
        if operation in found:
            found.update(each.op for each in operation.inputs)
    return found


def fingerprints(graph: Tensor) -> list[str]:
    """A digest of each operation, which leaves out the names that TensorFlow numbers anew in each trace."""
    captured = {placeholder.op: tensor for tensor, placeholder in graph.captures}
    positions = {operation: index for index, operation in enumerate(graph.get_operations())}
    digests = []
    for operation in positions:
        attributes = [
            (name, value.SerializeToString(deterministic=True))
            for name, value in sorted(operation.node_def.attr.items())
            if not name.startswith("_") and not value.HasField("func")
        ]
        inputs = [(positions[tensor.op], tensor.value_index) for tensor in operation.inputs]
        digest = hashlib.sha256(repr((operation.type, attributes, inputs)).encode())
        if operation in captured:
            digest.update(np.asarray(captured[operation]).tobytes())
        digests.append(digest.hexdigest())
    return digests


def require_same(role: str, function: object, graph: Tensor, earlier: Sequence[str]) -> None:
    """`earlier` are the fingerprints of the function's first graph."""
    for operation, now, before in itertools.zip_longest(graph.get_operations(), fingerprints(graph), earlier):
        if now != before:
            where = (operation and place_of(operation)) or user_lines.place_of_function(function)
            raise ValueError(
                f"{role} computes something else than in its first call{where}; it must not draw NumPy's random"
                " numbers, or read a variable that changes"
            )


def require_gradient(role: str, function: object, value: Tensor, weights: Tensor) -> None:
    """To be called while both are being traced."""
    where = user_lines.place_of_function(function)
    with user_lines.blaming(f"the gradient of {role}", function):
        (gradient,) = tf.gradients(value, [weights])
    if gradient is None:
        raise ValueError(
            f"{role}{where} has no gradient, so it would change nothing; it must use the policy, and not only through"
            " tf.argmax, a comparison, a cast to integers or tf.stop_gradient"
        )
