"""Has TensorFlow trace one step, and translates its graph."""

from typing import NamedTuple

import numpy as np

from fastrl.graphs import user_graphs
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.loops import unrolled_loops
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.lowering.builder import Builder
from fastrl.graphs.player.lowering.nodes import Array
from fastrl.graphs.player.lowering.operations import Operation
from fastrl.graphs.player.lowering.translation import Translator
from fastrl.graphs.player.lowering.views import Role, Shape, View, allocate, long_axes
from fastrl.graphs.seam import Signature


class Traced(NamedTuple):
    """The operations leave the state alone, and put each leaf of the next one in a buffer of its own."""

    operations: list[Operation]
    state: list[View]
    batch: list[View]
    scalars: list[View]
    outputs: dict[str, View]
    next_state: list[View]  # the state's own view where a leaf does not change


def _fixed(shape: Shape) -> View:
    return allocate(shape, long_axes(shape), Role.FIXED)


def _next_leaf(builder: Builder, leaf: View, value: Array, taken: list[View]) -> View:
    if value.shape != leaf.shape:
        raise ValueError(f"a step must keep the shapes of its state, but turned {leaf.shape} into {value.shape}")
    if not leaf.size:
        return leaf
    view = builder.view(value)
    is_whole = view.buffer.role is Role.TEMPORARY and view.buffer.size == leaf.size and view.strides == leaf.strides
    if view == leaf or (is_whole and all(view.buffer is not other.buffer for other in taken)):
        return view
    return builder.copy(view, long_axes(leaf.shape))


def trace(signature: Signature) -> Traced:
    state = [_fixed(slot.shape) for slot in signature.state]
    batch = [_fixed(signature.batch_shape(slot)) for slot in signature.data]
    scalars = [_fixed(slot.shape) for slot in signature.scalars]
    views = [*state, *batch, *scalars]
    dtypes = [slot.dtype for slot in (*signature.state, *signature.data, *signature.scalars)]
    names: list[str] = []

    def step(*leaves: Tensor) -> list[Tensor]:
        split = len(state) + len(batch)
        next_state, outputs = signature.trace_step(leaves[: len(state)], leaves[len(state) : split], leaves[split:])
        if len(next_state) != len(state):
            raise ValueError(f"a step must return a state of {len(state)} arrays, not {len(next_state)}")
        names.extend(outputs)
        return [tf.convert_to_tensor(leaf, tf.float32) for leaf in (*next_state, *outputs.values())]

    with unrolled_loops():
        specs = [tf.TensorSpec(view.shape, dtype) for view, dtype in zip(views, dtypes, strict=True)]
        graph = tf.function(step, autograph=False).get_concrete_function(*specs).graph

    arguments: dict[str, Array] = {}
    for placeholder, view, dtype in zip(graph.inputs, views, dtypes, strict=False):
        arguments[placeholder.op.name] = view if view.size else np.zeros(view.shape, dtype)
    for captured, placeholder in graph.captures:
        if captured.dtype == tf.resource:
            raise NotLowered("ReadVariableOp")
        arguments[placeholder.op.name] = np.asarray(captured)
    builder = Builder()
    definition = graph.as_graph_def()
    translator = Translator(builder, definition.library.function)
    try:
        results = translator.translate(definition.node, arguments, [tensor.name for tensor in graph.outputs])
    except NotLowered as error:
        error.place = user_graphs.place_of(graph.get_operation_by_name(error.node))
        raise

    outputs = {}
    for name, result in zip(names, results[len(state) :], strict=True):
        outputs[name] = _fixed(result.shape)
        if result.size:
            builder.assign(outputs[name], result)
    next_state: list[View] = []
    for leaf, result in zip(state, results, strict=False):
        next_state.append(_next_leaf(builder, leaf, result, next_state))
    return Traced(builder.operations, state, batch, scalars, outputs, next_state)
