"""Walks a TensorFlow graph, computing what is constant and applying a rule to each other node."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastrl.graphs.library import tf
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel.codes import Code
from fastrl.graphs.player.lowering import arithmetic, arrangement, reductions, sorting, windows
from fastrl.graphs.player.lowering.builder import Builder
from fastrl.graphs.player.lowering.nodes import Array, Node, Rule, definition_of, evaluate
from fastrl.graphs.player.lowering.views import View, allocate, long_axes

_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape")
_CONDITIONS = ("If", "StatelessIf")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# These need only the shapes of their inputs.
_MEASURES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
# The arena's floats can stand for these. Bytes may be moved and cast, but their arithmetic would wrap around.
_TYPES = ("float32", "bool", "int32", "int64", "uint8")
_LARGEST_EXACT_INTEGER = 2**24
_PHILOX_OR_AUTOMATIC = (1, 3)


def _uniform(builder: Builder, node: Node) -> Array:
    shape = tuple(node.known(0))
    if not isinstance(node.inputs[1], View) or node.known(3) not in _PHILOX_OR_AUTOMATIC or 0 in shape:
        raise NotLowered(node.kind, "with this key, algorithm or shape")
    return builder.uniform(shape, node.inputs[1])


_RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **reductions.RULES,
    **arrangement.RULES,
    **sorting.RULES,
    **windows.RULES,
    # The seeds stand for the key and the counter, which the kernel derives itself.
    "StatelessRandomGetKeyCounter": lambda _, node: [node.inputs[0], node.inputs[0]],
    "StatelessRandomUniformV2": _uniform,
}


def _check_types(node: Node) -> None:
    for name in ("T", "DstT", "dtype"):
        kind = node.attribute(name).name if name in node.definition.attr else "float32"
        if kind not in _TYPES or (kind == "uint8" and node.kind not in arrangement.RULES):
            raise NotLowered(node.kind, f"on {kind}")
    for value in node.inputs:
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "iu"
            and np.abs(value).max(initial=0) > _LARGEST_EXACT_INTEGER
        ):
            raise NotLowered(node.kind, f"on integers above {_LARGEST_EXACT_INTEGER}")


def _is_empty_data(value: Array) -> bool:
    """An empty array of integers is a shape or a list of axes."""
    return isinstance(value, np.ndarray) and value.size == 0 and value.dtype.kind != "i"


def _producer(name: str) -> str:
    return name.partition(":")[0]


def _needed(nodes: Sequence[Any], results: Sequence[str]) -> list[Any]:
    """The nodes that the results depend on. They come, and stay, in the order of their making."""
    names = set(map(_producer, results))
    needed = []
    for node in reversed(nodes):
        if node.name in names or definition_of(node.op).is_stateful:
            names.update(map(_producer, node.input))
            needed.append(node)
    return needed[::-1]


class Translator:
    def __init__(self, builder: Builder, functions: Sequence[Any]) -> None:
        self._builder = builder
        self._functions = {function.signature.name: function for function in functions}
        self._folded: dict[Hashable, list[Array]] = {}

    def translate(self, nodes: Sequence[Any], arguments: dict[str, Array], results: Sequence[str]) -> list[Array]:
        """The values of the tensors named in `results`, given those of the placeholders."""
        values = {name: [value] for name, value in arguments.items()}
        kinds = {node.name: node.op for node in nodes}

        def look_up(name: str) -> Array:
            # It is "node", "node:index", or in a function "node:output:index".
            producer, *rest = name.split(":")
            index = int(rest[-1]) if rest else 0
            if len(rest) == 2:
                index += [output.name for output in definition_of(kinds[producer]).output_arg].index(rest[0])
            return values[producer][index]

        for node in _needed(nodes, results):
            if node.name not in values:
                inputs = [look_up(name) for name in node.input if not name.startswith("^")]
                try:
                    values[node.name] = self._outputs(Node(node, inputs))
                except NotLowered as error:
                    error.node = node.name
                    raise
        return list(map(look_up, results))

    def _outputs(self, node: Node) -> list[Array]:
        if node.kind == "Const":
            return [np.asarray(tf.make_ndarray(node.attribute("value")))]
        if node.kind in _IDENTITIES:
            return node.inputs
        if node.kind in _CALLS:
            return self._call(node.attribute("f").name, node.inputs)
        if node.kind in _CONDITIONS:
            return self._condition(node)
        if node.kind in _MEASURES:
            dtype = node.attribute("T").as_numpy_dtype
            return self._measure(node, [np.broadcast_to(dtype(0), value.shape) for value in node.inputs])
        is_constant = all(isinstance(value, np.ndarray) for value in node.inputs)
        if is_constant and self._can_fold(node):
            return self._fold(node)
        if node.kind not in _RULES:
            raise NotLowered(node.kind)
        _check_types(node)
        if node.kind != "ConcatV2" and any(map(_is_empty_data, node.inputs)):
            return self._fold_empty(node)
        outputs = _RULES[node.kind](self._builder, node)
        return outputs if isinstance(outputs, list) else [outputs]

    def _measure(self, node: Node, stand_ins: list[np.ndarray]) -> list[Array]:
        if node.kind in ("ZerosLike", "OnesLike"):
            return [np.full_like(stand_ins[0], node.kind == "OnesLike")]
        dtype = np.int32 if node.kind == "Rank" else node.attribute("out_type").as_numpy_dtype
        measure = {"Size": np.size, "Rank": np.ndim}.get(node.kind, np.shape)
        return [np.array(measure(stand_in), dtype) for stand_in in stand_ins]

    def _can_fold(self, node: Node) -> bool:
        definition = definition_of(node.kind)
        is_plain = all(each.type not in ("func", "list(type)", "shape") for each in definition.attr)
        return is_plain and not definition.is_stateful and not node.kind.startswith("TensorList")

    def _fold(self, node: Node) -> list[Array]:
        attributes = [(name, value.SerializeToString()) for name, value in sorted(node.definition.attr.items())]
        inputs = [(value.dtype, value.shape, value.tobytes()) for value in node.inputs if isinstance(value, np.ndarray)]
        key = node.kind, *attributes, *inputs
        if key not in self._folded:
            self._folded[key] = evaluate(node)
        return self._folded[key]

    def _fold_empty(self, node: Node) -> list[Array]:
        """Beside an empty array, the values of the others do not matter."""
        if node.kind not in (*arithmetic.RULES, "MatMul", "StridedSliceGrad") or node.kind.startswith("Select"):
            raise NotLowered(node.kind, "on an empty array")
        dtype = node.attribute("T").as_numpy_dtype if "T" in node.definition.attr else bool
        inputs = [np.zeros(value.shape, dtype) if isinstance(value, View) else value for value in node.inputs]
        return self._fold(Node(node.definition, list(inputs)))

    def _call(self, name: str, inputs: list[Array]) -> list[Array]:
        function = self._functions[name]
        arguments = {argument.name: value for argument, value in zip(function.signature.input_arg, inputs, strict=True)}
        results = [function.ret[output.name] for output in function.signature.output_arg]
        return self.translate(function.node_def, arguments, results)

    def _condition(self, node: Node) -> list[Array]:
        """Each branch is guarded, and ends by copying its results to where the other puts its own."""
        condition, *inputs = node.inputs
        names = [node.attribute(branch).name for branch in ("then_branch", "else_branch")]
        if isinstance(condition, np.ndarray):
            return self._call(names[0] if condition else names[1], inputs)
        guards = [condition.picked([]), self._builder.apply(Code.EQUAL, condition.picked([]), 0.0)]
        merged: list[View] = []
        for name, guard in zip(names, guards, strict=True):
            with self._builder.only_if(guard):
                results = self._call(name, inputs)
                merged = merged or [allocate(result.shape, long_axes(result.shape)) for result in results]
                for target, result in zip(merged, results, strict=True):
                    if target.shape != result.shape or not result.size:
                        raise NotLowered(node.kind, "with results that are empty or differ in shape")
                    self._builder.assign(target, result)
        return list(merged)
