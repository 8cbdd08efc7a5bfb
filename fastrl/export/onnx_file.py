"""A model as an ONNX file of standard operators."""

from typing import Any

import numpy as np

from fastrl._base.extras import import_extra
from fastrl.export.graph import Model, Port, Tensor, join, nodes_behind
from fastrl.export.onnx_nodes import Nodes

OPSET = 17
_IR_VERSION = 8  # That of the opset, since runtimes refuse one that is newer than they are.
_FORMAT = 1
_MOST_BYTES = 2**31 - 2**24  # Protocol buffers end at 2 GiB, and the nodes need some of that.
# Integers have no NaN.
FAILED_INTEGER = np.iinfo(np.int64).min
_MASK = "1 for each allowed choice and 0 for the others, entry after entry of the action."
_STATE = "The next_state of the step before. Zeros, the default, begin an episode."


def _as_text(text: str) -> str:
    """A Python string may hold halves of surrogate pairs, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


class _Writer:
    def __init__(self, model: Model) -> None:
        self._onnx = import_extra("onnx", "onnx", "exporting to ONNX")
        self._model = model
        self._taken = {"action"}
        self._nodes = Nodes(self._onnx, self._new_name)
        self._defaults: dict[str, np.ndarray] = {}

    def _new_name(self, wanted: str) -> str:
        name = _as_text(wanted)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _declared(self, name: str, port: Port, rows: str = "batch") -> Any:
        kind = self._onnx.TensorProto.INT64 if port.is_integer else self._onnx.TensorProto.FLOAT
        shape = [rows, *port.tensor.shape]
        return self._onnx.helper.make_tensor_value_info(name, kind, shape, _as_text(port.description))

    def _input(self, name: str, port: Port) -> Any:
        """The state also has an initialiser, which makes it optional."""
        node = port.tensor.node
        is_state = port.tensor is self._model.state
        self._nodes.take_input(node, name, is_optional=is_state)
        if not is_state:
            return self._declared(name, port)
        self._defaults[name] = np.zeros((1, node.size), np.float32)
        return self._declared(name, port, "state_batch")

    def _output(self, name: str, port: Port) -> Any:
        nodes = self._nodes
        x = nodes.rows_of(port.tensor)
        if port.is_integer:
            x = nodes.add("Where", nodes.add("IsNaN", x), nodes.integers(FAILED_INTEGER), nodes.cast(x, np.int64))
        nodes.protos.append(self._onnx.helper.make_node("Identity", [x], [name]))
        return self._declared(name, port)

    def _action(self) -> Port:
        parts = self._model.actions
        if not self._model.action_has_parts:
            return parts[0]
        return Port("action", "The parts of the action, end to end.", join(part.tensor for part in parts))

    def _named(self, ports: list[Port]) -> dict[str, Port]:
        return {self._new_name(port.name): port for port in ports}

    def _graph(self) -> Any:
        model = self._model
        inputs = self._named([*model.observations, *_ports("mask", _MASK, model.mask)])
        inputs |= self._named(_ports("state", _STATE, model.state))
        outputs = {"action": self._action()} | self._named(_ports("next_state", "", model.next_state))
        outputs |= self._named(list(model.actions) if model.action_has_parts else [])
        declared_inputs = [self._input(name, port) for name, port in inputs.items()]
        for node in nodes_behind(port.tensor for port in outputs.values()):
            self._nodes.make(node)
        declared_outputs = [self._output(name, port) for name, port in outputs.items()]
        arrays = self._defaults | self._nodes.arrays
        if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
            raise ValueError(f"cannot export {size:,} bytes of weights to ONNX, whose files end at 2 GiB")
        initialisers = [self._onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
        return self._onnx.helper.make_graph(
            self._nodes.protos, "policy", declared_inputs, declared_outputs, initialisers
        )

    def file(self) -> bytes:
        helper = self._onnx.helper
        versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": _IR_VERSION}
        proto = helper.make_model(self._graph(), producer_name="fastrl", model_version=_FORMAT, **versions)
        return proto.SerializeToString()


def _ports(name: str, description: str, x: Tensor | None) -> list[Port]:
    return [Port(name, description, x)] if x else []


def onnx_model(model: Model) -> bytes:
    return _Writer(model).file()
