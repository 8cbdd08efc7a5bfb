"""The nodes of a TensorFlow graph, as the rules see them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastrl.graphs.library import tf
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.lowering.builder import Builder
from fastrl.graphs.player.lowering.views import View

# What is known while lowering, or is empty, is a NumPy array. A view holds floats, whatever TensorFlow's type.
Array = View | np.ndarray


class Node(NamedTuple):
    definition: Any  # a NodeDef
    inputs: list[Array]

    @property
    def kind(self) -> str:
        return self.definition.op

    def attribute(self, name: str) -> Any:
        value = self.definition.attr[name]
        field = value.WhichOneof("value")
        if field == "type":
            return tf.as_dtype(value.type)
        if field == "list":
            return [*value.list.i, *value.list.f, *value.list.s]
        return field and getattr(value, field)

    def known(self, index: int) -> Any:
        """An input that decides a shape, as a Python number or list."""
        value = self.inputs[index]
        if isinstance(value, View):
            raise NotLowered(self.kind, "with a shape or an index that depends on the data")
        return value.tolist()


Rule = Callable[[Builder, Node], Array | list[Array]]


@functools.cache
def definition_of(kind: str) -> Any:
    """The OpDef of a kind of operation."""
    return tf.Graph().op_def_for_type(kind)


@functools.cache
def _parameters(kind: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, kind)).parameters)


def evaluate(node: Node) -> list[Array]:
    """Has TensorFlow compute a node whose inputs are all known."""
    definition = definition_of(node.kind)
    parameters = _parameters(node.kind)
    arguments = {name: node.attribute(name) for name in node.definition.attr if name in parameters}
    with tf.device("/CPU:0"):
        tensors = map(tf.constant, node.inputs)
        for name, argument in zip(parameters, definition.input_arg, strict=False):
            count = node.attribute(argument.number_attr) if argument.number_attr else None
            arguments[name] = next(tensors) if count is None else [next(tensors) for _ in range(count)]
        results = getattr(tf.raw_ops, node.kind)(**arguments)
    return [np.asarray(tensor) for tensor in tf.nest.flatten(results)]
