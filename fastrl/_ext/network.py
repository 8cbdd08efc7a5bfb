"""The forward pass of a network, on weights packed for the vector units.

A wide layer is packed in blocks of columns: the block's biases, then one row per input, so that the
block's sums stay in registers while its weights stream past. A narrow layer would leave most lanes
idle that way, so it is packed transposed, as one dot product per output, followed by its biases.
A normalised layer ends with its gains and its shifts.

A convolution is such a layer applied to each patch, and a recurrent cell is two of them and its gates.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastrl._ext.intrinsics import (
    Vector,
    at_least,
    at_most,
    call_address,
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
# The columns of Extras.convolutions: of the padded input, of the filter, of the output, and of the input within its
# padding. FIRST_PIXEL is -1 but in an image's first layer, and FIRST_FEATURE but in the last one of several images.
HEIGHT, WIDTH, CHANNELS, SIZE, STRIDE, ROWS, COLUMNS, INNER_HEIGHT, INNER_WIDTH, TOP, LEFT = range(11)
FIRST_PIXEL, FIRST_FEATURE, CONVOLUTION_COLUMNS = range(11, 14)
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
def _standardise(packed: np.ndarray, end: int, y: np.ndarray, count: int, mean: float, variance: float) -> None:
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
    _standardise(packed, end, y, count, mean, variance / count)


@inlined
def _tanh(x: Vector) -> Vector:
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
        return _tanh(x)
    if activation == RELU:
        return at_least(x, 0.0)
    if activation == LEAKY_RELU:
        return at_least(x, multiply(x, LEAK))
    if activation == ELU:  # exp(x) - 1 = 2t / (1 - t) with t = tanh(x / 2); within 1e-6
        t = _tanh(multiply(at_most(x, 0.0), 0.5))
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
def _layer(layers: np.ndarray, k: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    affine(layers, k, packed, x, y)
    finish_layer(layers, k, packed, y)


@inlined
def scale_inputs(network: Network, observation: np.ndarray, first: int, count: int, x: np.ndarray) -> None:
    clip = np.float32(network.clip)
    for i in range(count):
        at = np.uint64(first + i)
        value = (np.float32(observation[at]) - network.shift[at]) * network.scale[at]
        x[i] = min(max(value, -clip), clip)


@inlined
def copy_floats(source: np.ndarray, first: int, target: np.ndarray, to: int, count: int) -> None:
    for i in range(count):
        target[np.uint64(to + i)] = source[np.uint64(first + i)]


@kernel
def _called_layer(layers: np.ndarray, k: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """One copy of the code for the several places below."""
    _layer(layers, k, packed, x, y)


@inlined
def _corner(shape: np.ndarray, place: int) -> int:
    """Where the patch of that place in the output begins in the input."""
    row, column = divmod(place, shape[COLUMNS])
    return (row * shape[WIDTH] + column) * shape[STRIDE] * shape[CHANNELS]


@inlined
def _convolve_narrow(
    layers: np.ndarray, k: int, shape: np.ndarray, packed: np.ndarray, x: np.ndarray, patch: np.ndarray, y: np.ndarray
) -> None:
    length = shape[SIZE] * shape[CHANNELS]
    for place in range(shape[ROWS] * shape[COLUMNS]):
        corner = _corner(shape, place)
        for line in range(shape[SIZE]):
            first = corner + line * shape[WIDTH] * shape[CHANNELS]
            for i in range(0, length, NARROW):  # The next line overwrites any excess.
                store(patch, line * length + i, load(x, first + i, NARROW))
        _called_layer(layers, k, packed, patch, y[place * layers[k, OUTPUTS] :])


@inlined
def _four_places(
    shape: np.ndarray, weights: np.ndarray, step: int, x: np.ndarray, place: int, y: np.ndarray, outputs: int
) -> None:
    """LANES outputs at four places, which share each load of the weights. The rows of those lie `step` apart."""
    last = shape[ROWS] * shape[COLUMNS] - 1
    places = place, min(place + 1, last), min(place + 2, last), min(place + 3, last)
    first = x[_corner(shape, places[0]) :]
    second = x[_corner(shape, places[1]) :]
    third = x[_corner(shape, places[2]) :]
    fourth = x[_corner(shape, places[3]) :]
    a = b = c = d = load(weights, 0, LANES)
    length = shape[SIZE] * shape[CHANNELS]
    at = 0
    for line in range(shape[SIZE]):
        start = line * shape[WIDTH] * shape[CHANNELS]
        for i in range(start, start + length):
            stay_scalar()
            at += step
            row = load(weights, at, LANES)
            a = multiply_add(row, first[np.uint64(i)], a)
            b = multiply_add(row, second[np.uint64(i)], b)
            c = multiply_add(row, third[np.uint64(i)], c)
            d = multiply_add(row, fourth[np.uint64(i)], d)
    store(y, places[0] * outputs, a)
    store(y, places[1] * outputs, b)
    store(y, places[2] * outputs, c)
    store(y, places[3] * outputs, d)


@inlined
def _normalise_place(packed: np.ndarray, end: int, y: np.ndarray, count: int, spare: np.ndarray) -> None:
    """As `_normalise`, but it leaves what follows in y alone."""
    length = in_lanes(count)
    copy_floats(y, 0, spare, 0, count)
    spare[count:length] = 0.0
    mean = variance = 0.0
    for i in range(0, count, LANES):
        stay_scalar()
        mean += sum_lanes(load(spare, i, LANES)) / count
    spare[count:length] = mean
    for i in range(0, count, LANES):
        stay_scalar()
        deviations = multiply_add(load(spare, i, LANES), 1.0, -mean)
        variance += sum_lanes(multiply(deviations, deviations)) / count
    _standardise(packed, end, spare, count, mean, variance)
    copy_floats(spare, 0, y, 0, count)


@kernel
def _convolve(
    layers: np.ndarray, k: int, shape: np.ndarray, packed: np.ndarray, x: np.ndarray, spare: np.ndarray, y: np.ndarray
) -> None:
    outputs = layers[k, OUTPUTS]
    if outputs <= NARROW:
        _convolve_narrow(layers, k, shape, packed, x, spare, y)
        return
    places = shape[ROWS] * shape[COLUMNS]
    # The last lanes go first, since their padding spills into the next place.
    for column in range(in_lanes(outputs) - LANES, -1, -LANES):
        block = column // BLOCK * BLOCK
        weights = packed[layers[k, PACKED_START] + block * (layers[k, INPUTS] + 1) + column - block :]
        for place in range(0, places, 4):
            _four_places(shape, weights, min(BLOCK, in_lanes(outputs) - block), x, place, y[column:], outputs)
    for place in range(places if layers[k, NORMALISED] else 0):
        _normalise_place(packed, layers[k + 1, PACKED_START], y[place * outputs :], outputs, spare)
    activate(layers[k, ACTIVATION], y, places * outputs)


@inlined
def _pad(shape: np.ndarray, x: np.ndarray, spare: np.ndarray) -> None:
    """Surround the image in x with any zeros."""
    line = shape[INNER_WIDTH] * shape[CHANNELS]
    size = shape[HEIGHT] * shape[WIDTH] * shape[CHANNELS]
    if size == shape[INNER_HEIGHT] * line:
        return
    copy_floats(x, 0, spare, 0, shape[INNER_HEIGHT] * line)
    x[:size] = 0.0
    for row in range(shape[INNER_HEIGHT]):
        copy_floats(spare, row * line, x, ((row + shape[TOP]) * shape[WIDTH] + shape[LEFT]) * shape[CHANNELS], line)


@inlined
def _gate(x: np.ndarray, h: np.ndarray, at: int) -> Vector:
    """sigmoid(x + h), by way of tanh."""
    return multiply_add(_tanh(multiply(multiply_add(load(x, at, LANES), 1.0, load(h, at, LANES)), 0.5)), 0.5, 0.5)


@inlined
def _remember(
    layers: np.ndarray, k: int, cell: int, packed: np.ndarray, x: np.ndarray, y: np.ndarray, work: np.ndarray
) -> None:
    """Advance work[MEMORY], which is h or [h, c], and leave h in x."""
    size = layers[k + 1, INPUTS]
    memory = work[MEMORY]
    spare = work[SPARE]
    h = work[GATES]
    _called_layer(layers, k, packed, x, y)
    copy_floats(memory, 0, spare, 0, size)
    _called_layer(layers, k + 1, packed, spare, h)
    for i in range(0, size, LANES):
        if cell == GRU:  # reset, update, candidate
            new = _tanh(multiply_add(_gate(y, h, i), load(h, 2 * size + i, LANES), load(y, 2 * size + i, LANES)))
            store(x, i, multiply_add(_gate(y, h, size + i), multiply_add(new, -1.0, load(memory, i, LANES)), new))
        else:  # input, forget, candidate, output
            new = _tanh(multiply_add(load(y, 2 * size + i, LANES), 1.0, load(h, 2 * size + i, LANES)))
            kept = multiply(_gate(y, h, size + i), load(memory, size + i, LANES))
            store(spare, i, multiply_add(_gate(y, h, i), new, kept))
            store(x, i, multiply(_gate(y, h, 3 * size + i), _tanh(load(spare, i, LANES))))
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
    _pad(shape, x, y)
    _convolve(network.layers, k, shape, packed, x, work[SPARE], y)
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
            _called_layer(layers, k, packed, x, y)
        x, y = y, x
    if extras.cell:
        _remember(layers, chain, extras.cell, packed, x, y, work)
    _called_layer(layers, last, packed, x, y)


@inlined
def dense_layers(layers: np.ndarray, packed: np.ndarray, work: np.ndarray) -> None:
    """From scaled inputs in the row of `work` that makes the outputs end up in row 0."""
    x = work[1 - len(layers) % 2]
    y = work[len(layers) % 2]
    for k in range(len(layers) - 1):
        _layer(layers, k, packed, x, y)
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


@kernel
def pack_weights(layers: np.ndarray, flat: np.ndarray, noise: np.ndarray, sigma: float, packed: np.ndarray) -> None:
    pack(layers, flat, noise, sigma, packed)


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
