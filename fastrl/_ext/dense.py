"""Dense layers and their activations, on weights packed for the vector units.

A wide layer is packed in blocks of columns: the block's biases, then one row per input, so that the
block's sums stay in registers while its weights stream past. A narrow layer would leave most lanes
idle that way, so it is packed transposed, as one dot product per output, followed by its biases.
A normalised layer ends with its gains and its shifts.
"""

import math

import numpy as np

from fastrl._ext.intrinsics import (
    Vector,
    at_least,
    at_most,
    divide,
    load,
    multiply,
    multiply_add,
    stay_scalar,
    store,
    sum_lanes,
)
from fastrl._ext.jit import Compiled, inlined, kernel

LANES = 32
BLOCK = 2 * LANES
NARROW = 8
LINEAR, TANH, RELU, ELU, LEAKY_RELU = range(5)
LEAK = 0.2
NORM_EPSILON = 1e-5
# The columns of Network.layers.
INPUTS, OUTPUTS, ACTIVATION, NORMALISED, FLAT_START, PACKED_START = range(6)


def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


in_lanes = inlined(padded)


def layer_table(layers: list[tuple[int, int, int, bool]], flat: int = 0, packed: int = 0) -> np.ndarray:
    """Network.layers, from each layer's inputs, outputs, activation and whether it is normalised.

    They start at `flat` and `packed`. Any weights before them are a program's, which reads them as they are.
    """
    rows = []
    for inputs, outputs, activation, normalised in layers:
        rows.append((inputs, outputs, activation, normalised, flat, packed))
        flat += (inputs + 1 + 2 * normalised) * outputs
        packed += 2 * normalised * padded(outputs)
        packed += padded(inputs) * outputs + LANES if outputs <= NARROW else (inputs + 1) * padded(outputs)
    return np.array([*rows, (layers[-1][1], 0, LINEAR, False, flat, packed)], np.int64)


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
    _blend(packed, 0, 1, flat, noise, sigma, layers[0, FLAT_START])
    for k in range(len(layers) - 1):
        layer = layers[k]
        inputs = layer[INPUTS]
        outputs = layer[OUTPUTS]
        to = layer[PACKED_START]
        for row in range(inputs + 1):  # The biases follow the weights as one more row.
            source = layer[FLAT_START] + row * outputs
            if outputs <= NARROW:
                first, step = (row, in_lanes(inputs)) if row < inputs else (outputs * in_lanes(inputs), 1)
                _blend(packed, to + first, step, flat[source:], noise[source:], sigma, outputs)
                continue
            for column in range(0, outputs, BLOCK):
                width = min(BLOCK, in_lanes(outputs) - column)
                first = column * (inputs + 1) + (row + 1 if row < inputs else 0) * width
                at = source + column
                count = min(BLOCK, outputs - column)
                _blend(packed, to + first, 1, flat[at:], noise[at:], sigma, count)
        for row in range(2 * layer[NORMALISED]):
            at = layer[FLAT_START] + (inputs + 1 + row) * outputs
            first = layers[k + 1, PACKED_START] - (2 - row) * in_lanes(outputs)
            _blend(packed, first, 1, flat[at:], noise[at:], sigma, outputs)
    end = layers[-1, FLAT_START]
    _blend(packed, layers[-1, PACKED_START], 1, flat[end:], noise[end:], sigma, len(flat) - end)


def _block_of(width: int) -> Compiled:
    @inlined
    def block(packed: np.ndarray, start: int, x: np.ndarray, inputs: int, y: np.ndarray, column: int) -> None:
        sums = load(packed, start, width)
        for i in range(inputs):
            stay_scalar()
            sums = multiply_add(load(packed, start + (i + 1) * width, width), x[np.uint64(i)], sums)
        store(y, column, sums)

    return block


_full_block = _block_of(BLOCK)
_half_block = _block_of(LANES)


@inlined
def _dot_products(packed: np.ndarray, start: int, x: np.ndarray, inputs: int, y: np.ndarray, outputs: int) -> None:
    length = in_lanes(inputs)
    for i in range(inputs, length):
        stay_scalar()
        x[np.uint64(i)] = 0.0
    for output in range(outputs):
        row = start + output * length
        stay_scalar()
        sums = multiply(load(packed, row, LANES), load(x, 0, LANES))
        for i in range(LANES, length, LANES):
            stay_scalar()
            sums = multiply_add(load(packed, row + i, LANES), load(x, i, LANES), sums)
        y[output] = sum_lanes(sums) + packed[start + outputs * length + output]


@inlined
def standardise(packed: np.ndarray, end: int, y: np.ndarray, count: int, mean: float, variance: float) -> None:
    """And apply the gains and shifts that lie before `end`."""
    scale = 1 / math.sqrt(variance + NORM_EPSILON)
    length = in_lanes(count)
    for i in range(0, count, LANES):
        standard = multiply(multiply_add(load(y, i, LANES), 1.0, -mean), scale)
        gains = load(packed, end - 2 * length + i, LANES)
        shifts = load(packed, end - length + i, LANES)
        store(y, i, multiply_add(standard, gains, shifts))


@inlined
def _normalise(packed: np.ndarray, end: int, y: np.ndarray, count: int) -> None:
    mean = variance = 0.0
    for i in range(count):
        mean += y[i]
    mean /= count
    for i in range(count):
        variance += (y[i] - mean) ** 2
    standardise(packed, end, y, count, mean, variance / count)


@inlined
def tanh(x: Vector) -> Vector:
    """A minimax rational fit of degree 9 over 8, within 5e-7 of tanh in float32."""
    x = at_most(at_least(x, -7.9), 7.9)
    s = multiply(x, x)
    top = multiply_add(multiply_add(s, 1.54062327e-08, 2.20080953e-05), s, 0.00357808601)
    top = multiply_add(multiply_add(top, s, 0.134498617), s, 1.0)
    bottom = multiply_add(multiply_add(s, 8.59006107e-07, 0.000342215976), s, 0.0261888031)
    bottom = multiply_add(multiply_add(bottom, s, 0.467831902), s, 1.0)
    return divide(multiply(top, x), bottom)


@inlined
def activated(activation: int, x: Vector) -> Vector:
    if activation == TANH:
        return tanh(x)
    if activation == RELU:
        return at_least(x, 0.0)
    if activation == LEAKY_RELU:
        return at_least(x, multiply(x, LEAK))
    if activation == ELU:  # exp(x) - 1 = 2t / (1 - t) with t = tanh(x / 2); within 1e-6
        t = tanh(multiply(at_most(x, 0.0), 0.5))
        return multiply_add(divide(t, multiply_add(t, -1.0, 1.0)), 2.0, at_least(x, 0.0))
    return x


@inlined
def activate(activation: int, y: np.ndarray, count: int) -> None:
    if activation != LINEAR:
        for i in range(0, count, LANES):
            stay_scalar()
            store(y, i, activated(activation, load(y, i, LANES)))


@inlined
def affine(layers: np.ndarray, k: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """y = x W + b. It may overwrite the padding of both x and y."""
    inputs = layers[k, INPUTS]
    outputs = layers[k, OUTPUTS]
    start = layers[k, PACKED_START]
    if outputs <= NARROW:
        _dot_products(packed, start, x, inputs, y, outputs)
    else:
        for column in range(0, outputs, BLOCK):
            stay_scalar()
            if outputs - column > LANES:
                _full_block(packed, start + column * (inputs + 1), x, inputs, y, column)
            else:
                _half_block(packed, start + column * (inputs + 1), x, inputs, y, column)


@inlined
def finish_layer(layers: np.ndarray, k: int, packed: np.ndarray, y: np.ndarray) -> None:
    if layers[k, NORMALISED]:
        _normalise(packed, layers[k + 1, PACKED_START], y, layers[k, OUTPUTS])
    activate(layers[k, ACTIVATION], y, layers[k, OUTPUTS])


@inlined
def apply_layer(layers: np.ndarray, k: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    affine(layers, k, packed, x, y)
    finish_layer(layers, k, packed, y)


@inlined
def copy_floats(source: np.ndarray, first: int, target: np.ndarray, to: int, count: int) -> None:
    for i in range(count):
        target[np.uint64(to + i)] = source[np.uint64(first + i)]


@kernel
def called_layer(layers: np.ndarray, k: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """One copy of the code for the several places below."""
    apply_layer(layers, k, packed, x, y)


@kernel
def pack_weights(layers: np.ndarray, flat: np.ndarray, noise: np.ndarray, sigma: float, packed: np.ndarray) -> None:
    pack(layers, flat, noise, sigma, packed)
