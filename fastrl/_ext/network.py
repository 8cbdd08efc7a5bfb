"""The forward pass of a dense network, on weights packed for the vector units.

A wide layer is packed in blocks of columns: the block's biases, then one row per input, so that the
block's sums stay in registers while its weights stream past. A narrow layer would leave most lanes
idle that way, so it is packed transposed, as one dot product per output, followed by its biases.
A normalised layer ends with its gains and its shifts.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fastrl._ext.intrinsics import at_least, at_most, divide, load, multiply, multiply_add, store, sum_lanes
from fastrl._ext.jit import inlined, kernel

LANES = 32
BLOCK = 2 * LANES
NARROW = 8
LINEAR, TANH, RELU, ELU, LEAKY_RELU = range(5)
LEAK = 0.2
NORM_EPSILON = 1e-5
# The columns of Network.layers.
INPUTS, OUTPUTS, ACTIVATION, NORMALISED, FLAT_START, PACKED_START = range(6)


class Network(NamedTuple):
    """What a forward pass needs besides the weights."""

    layers: np.ndarray  # int64; a last row marks where the layers end and any free parameters begin
    shift: np.ndarray  # float32; the input is clip((observation - shift) * scale, +-clip)
    scale: np.ndarray
    clip: float


def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


_padded = inlined(padded)


def layer_table(sizes: list[int], activation: int, layer_norm: bool) -> np.ndarray:
    """Network.layers for sizes [inputs, hidden..., outputs]."""
    rows, flat, packed = [], 0, 0
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        is_hidden = i < len(sizes) - 2
        normalised = layer_norm and is_hidden
        rows.append((inputs, outputs, activation if is_hidden else LINEAR, normalised, flat, packed))
        flat += (inputs + 1 + 2 * normalised) * outputs
        packed += 2 * normalised * padded(outputs)
        packed += padded(inputs) * outputs + LANES if outputs <= NARROW else (inputs + 1) * padded(outputs)
    return np.array([*rows, (sizes[-1], 0, LINEAR, False, flat, packed)], np.int64)


@inlined
def _blend(
    packed: np.ndarray, to: int, step: int, flat: np.ndarray, noise: np.ndarray, sigma: float, count: int
) -> None:
    if sigma == 0:
        for i in range(count):
            packed[np.uint64(to + i * step)] = flat[i]
    else:
        for i in range(count):
            packed[np.uint64(to + i * step)] = flat[i] + sigma * noise[i]


@inlined
def pack(layers: np.ndarray, flat: np.ndarray, noise: np.ndarray, sigma: float, packed: np.ndarray) -> None:
    """Write flat + sigma * noise into `packed`, whose padding is left at zero."""
    for k in range(len(layers) - 1):
        layer = layers[k]
        inputs, outputs, to = layer[INPUTS], layer[OUTPUTS], layer[PACKED_START]
        for row in range(inputs + 1):  # The biases follow the weights as one more row.
            source = layer[FLAT_START] + row * outputs
            if outputs <= NARROW:
                first, step = (row, _padded(inputs)) if row < inputs else (outputs * _padded(inputs), 1)
                _blend(packed, to + first, step, flat[source:], noise[source:], sigma, outputs)
                continue
            for column in range(0, outputs, BLOCK):
                width = min(BLOCK, _padded(outputs) - column)
                first = column * (inputs + 1) + (row + 1 if row < inputs else 0) * width
                at, count = source + column, min(BLOCK, outputs - column)
                _blend(packed, to + first, 1, flat[at:], noise[at:], sigma, count)
        for row in range(2 * layer[NORMALISED]):
            at = layer[FLAT_START] + (inputs + 1 + row) * outputs
            first = layers[k + 1, PACKED_START] - (2 - row) * _padded(outputs)
            _blend(packed, first, 1, flat[at:], noise[at:], sigma, outputs)
    end = layers[-1, FLAT_START]
    _blend(packed, layers[-1, PACKED_START], 1, flat[end:], noise[end:], sigma, len(flat) - end)


def _block_of(width: int) -> Any:
    @inlined
    def block(packed: np.ndarray, start: int, x: np.ndarray, inputs: int, y: np.ndarray, column: int) -> None:
        sums = load(packed, start, width)
        for i in range(inputs):
            sums = multiply_add(load(packed, start + (i + 1) * width, width), x[np.uint64(i)], sums)
        store(y, column, sums)

    return block


_full_block, _half_block = _block_of(BLOCK), _block_of(LANES)


@inlined
def _dot_products(packed: np.ndarray, start: int, x: np.ndarray, inputs: int, y: np.ndarray, outputs: int) -> None:
    length = _padded(inputs)
    for i in range(inputs, length):
        x[i] = 0.0
    for output in range(outputs):
        row = start + output * length
        sums = multiply(load(packed, row, LANES), load(x, 0, LANES))
        for i in range(LANES, length, LANES):
            sums = multiply_add(load(packed, row + i, LANES), load(x, i, LANES), sums)
        y[output] = sum_lanes(sums) + packed[start + outputs * length + output]


@inlined
def _normalise(packed: np.ndarray, end: int, y: np.ndarray, count: int) -> None:
    mean = variance = 0.0
    for i in range(count):
        mean += y[i]
    mean /= count
    for i in range(count):
        variance += (y[i] - mean) ** 2
    scale, length = 1 / math.sqrt(variance / count + NORM_EPSILON), _padded(count)
    for i in range(0, count, LANES):
        standard = multiply(multiply_add(load(y, i, LANES), 1.0, -mean), scale)
        gains, shifts = load(packed, end - 2 * length + i, LANES), load(packed, end - length + i, LANES)
        store(y, i, multiply_add(standard, gains, shifts))


@inlined
def _tanh(x: Any) -> Any:
    """A minimax rational fit of degree 9 over 8, within 5e-7 of tanh in float32."""
    x = at_most(at_least(x, -7.9), 7.9)
    s = multiply(x, x)
    top = multiply_add(multiply_add(s, 1.54062327e-08, 2.20080953e-05), s, 0.00357808601)
    top = multiply_add(multiply_add(top, s, 0.134498617), s, 1.0)
    bottom = multiply_add(multiply_add(s, 8.59006107e-07, 0.000342215976), s, 0.0261888031)
    bottom = multiply_add(multiply_add(bottom, s, 0.467831902), s, 1.0)
    return divide(multiply(top, x), bottom)


@inlined
def _activate(activation: int, y: np.ndarray, count: int) -> None:
    if activation == TANH:
        for i in range(0, count, LANES):
            store(y, i, _tanh(load(y, i, LANES)))
    elif activation == RELU:
        for i in range(0, count, LANES):
            store(y, i, at_least(load(y, i, LANES), 0.0))
    elif activation == LEAKY_RELU:
        for i in range(0, count, LANES):
            values = load(y, i, LANES)
            store(y, i, at_least(values, multiply(values, LEAK)))
    elif activation == ELU:
        for i in range(count):
            if y[i] < 0:
                y[i] = math.expm1(y[i])


@inlined
def forward(network: Network, packed: np.ndarray, observation: np.ndarray, work: np.ndarray) -> None:
    """Leave one observation's outputs in work[0]. Both rows of `work` fit the widest padded layer."""
    layers = network.layers
    x, y = work[1 - len(layers) % 2], work[len(layers) % 2]
    clip = np.float32(network.clip)
    for i in range(len(observation)):
        value = (np.float32(observation[i]) - network.shift[i]) * network.scale[i]
        x[i] = min(max(value, -clip), clip)
    for k in range(len(layers) - 1):
        inputs, outputs, start = layers[k, INPUTS], layers[k, OUTPUTS], layers[k, PACKED_START]
        if outputs <= NARROW:
            _dot_products(packed, start, x, inputs, y, outputs)
        else:
            for column in range(0, outputs, BLOCK):
                if outputs - column > LANES:
                    _full_block(packed, start + column * (inputs + 1), x, inputs, y, column)
                else:
                    _half_block(packed, start + column * (inputs + 1), x, inputs, y, column)
        if layers[k, NORMALISED]:
            _normalise(packed, layers[k + 1, PACKED_START], y, outputs)
        _activate(layers[k, ACTIVATION], y, outputs)
        x, y = y, x


@kernel
def pack_weights(layers: np.ndarray, flat: np.ndarray, noise: np.ndarray, sigma: float, packed: np.ndarray) -> None:
    pack(layers, flat, noise, sigma, packed)


@kernel
def forward_rows(
    network: Network, packed: np.ndarray, observations: np.ndarray, work: np.ndarray, outputs: np.ndarray
) -> None:
    for row in range(len(observations)):
        forward(network, packed, observations[row], work)
        for i in range(outputs.shape[1]):
            outputs[row, i] = work[0, i]
