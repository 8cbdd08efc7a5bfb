"""Convolutions: a packed dense layer, applied to each patch of an image of (height, width, channels)."""

import numpy as np

from fastrl._ext.dense import (
    ACTIVATION,
    BLOCK,
    INPUTS,
    LANES,
    NARROW,
    NORMALISED,
    OUTPUTS,
    PACKED_START,
    activate,
    called_layer,
    copy_floats,
    in_lanes,
    standardise,
)
from fastrl._ext.intrinsics import (
    load,
    multiply,
    multiply_add,
    stay_scalar,
    store,
    sum_lanes,
)
from fastrl._ext.jit import inlined, kernel

# The columns of Extras.convolutions: of the padded input, of the filter, of the output, and of the input within its
# padding. FIRST_PIXEL is -1 but in an image's first layer, and FIRST_FEATURE but in the last one of several images.
HEIGHT, WIDTH, CHANNELS, SIZE, STRIDE, ROWS, COLUMNS, INNER_HEIGHT, INNER_WIDTH, TOP, LEFT = range(11)
FIRST_PIXEL, FIRST_FEATURE, CONVOLUTION_COLUMNS = range(11, 14)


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
        called_layer(layers, k, packed, patch, y[place * layers[k, OUTPUTS] :])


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
    standardise(packed, end, spare, count, mean, variance)
    copy_floats(spare, 0, y, 0, count)


@kernel
def convolve(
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
def pad(shape: np.ndarray, x: np.ndarray, spare: np.ndarray) -> None:
    """Surround the image in x with any zeros."""
    line = shape[INNER_WIDTH] * shape[CHANNELS]
    size = shape[HEIGHT] * shape[WIDTH] * shape[CHANNELS]
    if size == shape[INNER_HEIGHT] * line:
        return
    copy_floats(x, 0, spare, 0, shape[INNER_HEIGHT] * line)
    x[:size] = 0.0
    for row in range(shape[INNER_HEIGHT]):
        copy_floats(spare, row * line, x, ((row + shape[TOP]) * shape[WIDTH] + shape[LEFT]) * shape[CHANNELS], line)
