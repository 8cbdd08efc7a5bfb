"""The forward pass of a network: its inputs, any convolutions or program, dense layers, and any recurrent cell."""

from typing import Any, NamedTuple

import numpy as np

from fastrl._ext.convolution import (
    CHANNELS,
    COLUMNS,
    FIRST_FEATURE,
    FIRST_PIXEL,
    INNER_HEIGHT,
    INNER_WIDTH,
    ROWS,
    convolve,
    pad,
)
from fastrl._ext.dense import INPUTS, LANES, OUTPUTS, apply_layer, called_layer, copy_floats, tanh
from fastrl._ext.intrinsics import (
    Vector,
    call_address,
    load,
    multiply,
    multiply_add,
    store,
)
from fastrl._ext.jit import inlined, kernel

NO_CELL, GRU, LSTM = range(3)
# The rows of `work` after the first two. Only networks with Extras have them. A program's arena takes all the rest.
MEMORY, SPARE, GATES, ARENA = range(2, 6)


class Extras(NamedTuple):
    """What a network has besides a chain of dense layers."""

    columns: np.ndarray  # the entries of an observation that are its inputs; empty where all are
    leading: int  # the first that many inputs are images of (height, width, channels), or go to a user's network
    program: np.ndarray  # of a user's network, if not empty: the address of a function, and the table that it reads
    convolutions: np.ndarray  # a row for each leading layer: those of one image, and then those of the next
    join: int  # the layer whose inputs end with the inputs that are not leading
    cell: int  # with one, the two layers before the last are its maps of the input and of the state


class Network(NamedTuple):
    """What a forward pass needs besides the weights."""

    layers: np.ndarray  # int64; a last row marks where the layers end and any free parameters begin
    shift: np.ndarray  # float32; the input is clip((observation - shift) * scale, +-clip)
    scale: np.ndarray
    clip: float
    extras: Extras | None


@inlined
def scale_inputs(network: Network, observation: np.ndarray, first: int, count: int, x: np.ndarray) -> None:
    clip = np.float32(network.clip)
    for i in range(count):
        at = np.uint64(first + i)
        value = (np.float32(observation[at]) - network.shift[at]) * network.scale[at]
        x[i] = min(max(value, -clip), clip)


@inlined
def _gate(x: np.ndarray, h: np.ndarray, at: int) -> Vector:
    """sigmoid(x + h), by way of tanh."""
    return multiply_add(tanh(multiply(multiply_add(load(x, at, LANES), 1.0, load(h, at, LANES)), 0.5)), 0.5, 0.5)


@inlined
def _remember(
    layers: np.ndarray, k: int, cell: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray, work: np.ndarray
) -> None:
    """Advance work[MEMORY], which is h or [h, c], and leave h in x."""
    size = layers[k + 1, INPUTS]
    memory = work[MEMORY]
    spare = work[SPARE]
    h = work[GATES]
    called_layer(layers, k, packed, x, y)
    copy_floats(memory, 0, spare, 0, size)
    called_layer(layers, k + 1, packed, spare, h)
    for i in range(0, size, LANES):
        if cell == GRU:  # reset, update, candidate
            new = tanh(multiply_add(_gate(y, h, i), load(h, 2 * size + i, LANES), load(y, 2 * size + i, LANES)))
            store(x, i, multiply_add(_gate(y, h, size + i), multiply_add(new, -1.0, load(memory, i, LANES)), new))
        else:  # input, forget, candidate, output
            new = tanh(multiply_add(load(y, 2 * size + i, LANES), 1.0, load(h, 2 * size + i, LANES)))
            kept = multiply(_gate(y, h, size + i), load(memory, size + i, LANES))
            store(spare, i, multiply_add(_gate(y, h, i), new, kept))
            store(x, i, multiply(_gate(y, h, 3 * size + i), tanh(load(spare, i, LANES))))
    copy_floats(x, 0, memory, 0, size)
    copy_floats(spare, 0, memory, size, size if cell == LSTM else 0)


@inlined
def _scale_chosen(
    network: Network, columns: np.ndarray, observation: np.ndarray, first: int, count: int, x: np.ndarray
) -> None:
    if len(columns) == 0:
        scale_inputs(network, observation, first, count, x)
        return
    for i in range(count):
        scale_inputs(network, observation, columns[first + i], 1, x[i:])


@inlined
def _image_layer(
    network: Network, k: int, packed: np.ndarray, inputs: np.ndarray, x: np.ndarray, y: np.ndarray, work: np.ndarray
) -> None:
    """The features of several images gather in a row that a cell needs only later."""
    extras: Any = network.extras
    shape = extras.convolutions[k]
    if shape[FIRST_PIXEL] >= 0:
        pixels = shape[INNER_HEIGHT] * shape[INNER_WIDTH] * shape[CHANNELS]
        _scale_chosen(network, extras.columns, inputs, shape[FIRST_PIXEL], pixels, x)
    pad(shape, x, y)
    convolve(network.layers, k, shape, packed, x, work[SPARE], y)
    if shape[FIRST_FEATURE] >= 0:
        features = shape[ROWS] * shape[COLUMNS] * network.layers[k, OUTPUTS]
        copy_floats(y, 0, work[GATES], shape[FIRST_FEATURE], features)
        if k == len(extras.convolutions) - 1:
            copy_floats(work[GATES], 0, y, 0, shape[FIRST_FEATURE] + features)


@kernel
def forward_with_extras(network: Network, packed: np.ndarray, observation: np.ndarray, work: np.ndarray) -> None:
    extras: Any = network.extras
    layers = network.layers
    last = len(network.layers) - 2
    others = (len(extras.columns) or len(network.shift)) - extras.leading
    chain = last - 2 if extras.cell else last
    x = work[1 - chain % 2]
    y = work[chain % 2]
    if len(extras.convolutions) == 0:
        _scale_chosen(network, extras.columns, observation, 0, extras.leading, x)
    if len(extras.program):
        addresses = extras.program.ctypes.data, packed.ctypes.data, work[ARENA].ctypes.data, x.ctypes.data
        call_address(extras.program[0], addresses)
    for k in range(chain + 1):
        if k == extras.join:
            _scale_chosen(network, extras.columns, observation, extras.leading, others, x[layers[k, INPUTS] - others :])
        if k == chain:
            break
        if k < len(extras.convolutions):
            _image_layer(network, k, packed, observation, x, y, work)
        else:
            called_layer(layers, k, packed, x, y)
        x, y = y, x
    if extras.cell:
        _remember(layers, chain, extras.cell, packed, x, y, work)
    called_layer(layers, last, packed, x, y)


@inlined
def dense_layers(layers: np.ndarray, packed: np.ndarray, work: np.ndarray) -> None:
    """From scaled inputs in the row of `work` that makes the outputs end up in row 0."""
    x = work[1 - len(layers) % 2]
    y = work[len(layers) % 2]
    for k in range(len(layers) - 1):
        apply_layer(layers, k, packed, x, y)
        x, y = y, x


@inlined
def _forward(
    network: Network, extras: Extras | None, packed: np.ndarray, observation: np.ndarray, work: np.ndarray
) -> None:
    # Numba settles this by the argument's type, so that dense networks pay nothing for the others.
    if extras is None:
        scale_inputs(network, observation, 0, len(network.shift), work[1 - len(network.layers) % 2])
        dense_layers(network.layers, packed, work)
    else:
        forward_with_extras(network, packed, observation, work)


@inlined
def forward(network: Network, packed: np.ndarray, observation: np.ndarray, work: np.ndarray) -> None:
    """Leave one observation's outputs in work[0] and the last layer's inputs in work[1], and advance any memory.

    Each row of `work` fits the widest layer and its padding. The observation may go on beyond the network's inputs.
    """
    _forward(network, network.extras, packed, observation, work)


class Trace(NamedTuple):
    """What a pass over rows leaves behind. A last axis of 0 leaves that part out."""

    outputs: np.ndarray
    hidden: np.ndarray
    memories: np.ndarray
    next_memories: np.ndarray


@kernel
def trace_rows(
    network: Network, packed: np.ndarray, observations: np.ndarray, follows: np.ndarray, work: np.ndarray, trace: Trace
) -> None:
    """Each row starts from its entry in trace.memories. One that `follows` first gets that from the row before."""
    size = trace.memories.shape[1]
    for row in range(len(observations)):
        if size:
            if row and follows[row]:
                copy_floats(work[MEMORY], 0, trace.memories[row], 0, size)
            copy_floats(trace.memories[row], 0, work[MEMORY], 0, size)
        forward(network, packed, observations[row], work)
        copy_floats(work[0], 0, trace.outputs[row], 0, trace.outputs.shape[1])
        copy_floats(work[1], 0, trace.hidden[row], 0, trace.hidden.shape[1])
        if size:
            copy_floats(work[MEMORY], 0, trace.next_memories[row], 0, size)
