"""The PyTorch modules of a Stable-Baselines3 policy, read as a list of layers for each part of the observation."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import fx, nn

from fastrl._ext.dense import LEAK
from fastrl.graphs.library import Tensor, tf


class Dense(NamedTuple):
    matrix: np.ndarray  # (inputs, outputs)
    bias: np.ndarray


class Convolution(NamedTuple):
    matrix: np.ndarray  # (height, width, channels, filters)
    bias: np.ndarray
    stride: int
    padding: int


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    built_in: str | None = None  # its name, if the setting `activation` has it


class Flatten:
    """From (channels, height, width) to a vector."""


class ClippedMean(NamedTuple):
    """Puts the clipped outputs of a dense layer before its inputs, which a deviation or a critic can still use."""

    matrix: np.ndarray
    bias: np.ndarray
    limit: float


Layer = Dense | Convolution | Activation | Flatten | ClippedMean


class Branch(NamedTuple):
    key: str | None  # of the part of a Dict observation that it reads
    layers: list[Layer]


_FUNCTIONS = {
    torch.relu: nn.ReLU,
    torch.tanh: nn.Tanh,
    torch.sigmoid: nn.Sigmoid,
    nn.functional.relu: nn.ReLU,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


def refusal(what: str) -> ValueError:
    return ValueError(f"cannot import {what}")


def array_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float32)


def _bias_of(module: nn.Linear | nn.Conv2d) -> np.ndarray:
    return np.zeros(len(module.weight), np.float32) if module.bias is None else array_of(module.bias)


def dense_of(module: nn.Module) -> Dense:
    if type(module) is not nn.Linear:
        raise refusal(f"the output layer {type(module).__name__}, which is not a Linear")
    return Dense(array_of(module.weight).T, _bias_of(module))


def _convolution_of(module: nn.Conv2d) -> Convolution:
    is_square = all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
    if not is_square or (module.dilation, module.groups, module.padding_mode) != ((1, 1), 1, "zeros"):
        raise refusal(f"{module}: it must be square, without dilation or groups, and padded by a number of zeros")
    matrix = array_of(module.weight).transpose(2, 3, 1, 0)
    return Convolution(matrix, _bias_of(module), module.stride[0], int(module.padding[0]))


def clipping(low: float, high: float) -> Activation:
    return Activation(lambda x: tf.clip_by_value(x, low, high))


def _activation_of(module: nn.Module) -> Activation | None:
    match module:
        case nn.Tanh():
            return Activation(lambda x: tf.tanh(x), "tanh")
        case nn.ReLU():
            return Activation(lambda x: tf.nn.relu(x), "relu")
        case nn.ELU(alpha=1):
            return Activation(lambda x: tf.nn.elu(x), "elu")
        case nn.LeakyReLU(negative_slope=slope):
            return Activation(lambda x: tf.nn.leaky_relu(x, slope), "lrelu" if slope == LEAK else None)
        case nn.Hardtanh(min_val=low, max_val=high):
            return clipping(low, high)
        case nn.Sigmoid():
            return Activation(lambda x: tf.sigmoid(x))
        case nn.SiLU():
            return Activation(lambda x: x * tf.sigmoid(x))
        case nn.GELU(approximate=form):
            return Activation(lambda x: tf.nn.gelu(x, approximate=form == "tanh"))
        case nn.Softplus(beta=1, threshold=20):
            return Activation(lambda x: tf.nn.softplus(x))
        case nn.Mish():
            return Activation(lambda x: x * tf.tanh(tf.nn.softplus(x)))
    return None


def layers_of(modules: Iterable[nn.Module]) -> list[Layer]:
    layers: list[Layer] = []
    for module in modules:
        kind = type(module)
        if kind is nn.Linear:
            layers.append(dense_of(module))
        elif kind is nn.Conv2d:
            layers.append(_convolution_of(module))
        elif kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            layers.append(Flatten())
        elif kind.__module__.startswith("torch.") and (activation := _activation_of(module)):
            layers.append(activation)
        elif kind not in (nn.Identity, nn.Dropout, nn.Dropout2d):  # These do nothing to a prediction.
            raise refusal(
                f"the layer {module!r:.80}: only Linear, Conv2d, Flatten and the usual activations carry over"
            )
    return layers


def _is_flattening(node: fx.Node) -> bool:
    if node.target in (torch.flatten, "flatten"):
        return [*node.args[1:], *node.kwargs.values()] == [1]
    # As in x.view(x.size(0), -1).
    return node.target in ("view", "reshape") and node.args[2:] == (-1,) and isinstance(node.args[1], fx.Node)


def _chain_before(node: fx.Node, traced: fx.GraphModule) -> tuple[fx.Node, list[Layer]]:
    """The layers that lead to the node one after another, and the node that they start from."""
    modules = []
    while True:
        if node.op == "call_module":
            modules.append(traced.get_submodule(node.target))
        elif node.target in _FUNCTIONS:
            modules.append(_FUNCTIONS[node.target]())
        elif _is_flattening(node):
            modules.append(nn.Flatten())
        else:
            return node, layers_of(reversed(modules))
        node = node.all_input_nodes[0]


def _branch_to(node: fx.Node, traced: fx.GraphModule, name: str) -> Branch:
    start, layers = _chain_before(node, traced)
    if start.op == "placeholder":
        return Branch(None, layers)
    if start.target is operator.getitem and start.args[0].op == "placeholder" and isinstance(start.args[1], str):
        return Branch(start.args[1], layers)
    operation = getattr(start.target, "__name__", start.target)
    raise refusal(
        f"the features extractor {name}, which uses {operation!r}: it must be a chain of layers, or a chain for each"
        " part of a Dict that torch.cat joins"
    )


def read_extractor(extractor: nn.Module) -> tuple[list[Branch], list[Layer]]:
    """Its branches in the order in which they are joined, and the layers that follow."""
    name = type(extractor).__name__
    try:
        traced = fx.symbolic_trace(extractor)
    except Exception as error:  # It runs the user's own forward method.
        raise refusal(f"the features extractor {name}, since torch.fx cannot trace it: {error}") from error
    last = traced.graph.output_node().args[0]
    start, joint = _chain_before(last, traced)
    if start.target is torch.cat and [*start.args[1:], *start.kwargs.values()] in ([1], [-1]):
        return [_branch_to(node, traced, name) for node in start.args[0]], joint
    return [_branch_to(last, traced, name)], []
