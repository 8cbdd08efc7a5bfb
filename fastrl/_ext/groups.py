"""The forward pass of a few rows at once, each with the bits that it has alone.

One row's sums form a chain, in which each multiply-add waits for the last. Several rows' chains fill those waits,
and rows that share their weights load them once. Each row has a seat: its own part of `work`, as `forward` uses it.
"""

import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features

from fastrl._ext.dense import (
    ACTIVATION,
    BLOCK,
    INPUTS,
    LANES,
    LINEAR,
    NARROW,
    NORMALISED,
    OUTPUTS,
    PACKED_START,
    activate,
    activated,
    affine,
    copy_floats,
    finish_layer,
    in_lanes,
)
from fastrl._ext.intrinsics import load, multiply_add, store
from fastrl._ext.jit import Compiled, inlined, kernel
from fastrl._ext.low_rank import LowRankNoise, add_noise
from fastrl._ext.network import Extras, Network, Trace, dense_layers, forward_with_extras, scale_inputs

SEATS = 4
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# With narrower registers, one row's block of columns is enough chains, and four rows' would not fit.
_WIDE_REGISTERS = "+avx512f" in _FEATURES
_TILE = LANES if _WIDE_REGISTERS else LANES // 2


@inlined
def _row_of_each(work: np.ndarray, row: int) -> tuple[np.ndarray, ...]:
    return work[0, row], work[1, row], work[2, row], work[3, row]


@inlined
def _four_rows(layers: np.ndarray, k: int, packed: np.ndarray, work: np.ndarray, source: int, activation: int) -> None:
    """A wide layer's f(x W + b) for all four seats, with one set of weights."""
    inputs = layers[k, INPUTS]
    outputs = in_lanes(layers[k, OUTPUTS])
    a, b, c, d = _row_of_each(work, source)
    targets = _row_of_each(work, source ^ 1)
    for column in range(0, outputs, _TILE):
        block = column // BLOCK * BLOCK
        width = min(BLOCK, outputs - block)
        at = layers[k, PACKED_START] + block * inputs + column
        sums_a = sums_b = sums_c = sums_d = load(packed, at, _TILE)
        for i in range(inputs):
            at += width
            weights = load(packed, at, _TILE)
            sums_a = multiply_add(weights, a[np.uint64(i)], sums_a)
            sums_b = multiply_add(weights, b[np.uint64(i)], sums_b)
            sums_c = multiply_add(weights, c[np.uint64(i)], sums_c)
            sums_d = multiply_add(weights, d[np.uint64(i)], sums_d)
        store(targets[0], column, activated(activation, sums_a))
        store(targets[1], column, activated(activation, sums_b))
        store(targets[2], column, activated(activation, sums_c))
        store(targets[3], column, activated(activation, sums_d))


def _paired_block_of(width: int) -> Compiled:
    @inlined
    def block(packed: tuple, start: int, x: tuple, inputs: int, y: tuple, column: int, activation: int) -> None:
        first = load(packed[0], start, width)
        second = load(packed[1], start, width)
        for i in range(inputs):
            at = start + (i + 1) * width
            first = multiply_add(load(packed[0], at, width), x[0][np.uint64(i)], first)
            second = multiply_add(load(packed[1], at, width), x[1][np.uint64(i)], second)
        store(y[0], column, activated(activation, first))
        store(y[1], column, activated(activation, second))

    return block


_paired_full_block = _paired_block_of(BLOCK)
_paired_half_block = _paired_block_of(LANES)


@inlined
def _two_rows(layers: np.ndarray, k: int, packed: tuple, x: tuple, y: tuple, activation: int) -> None:
    """A wide layer's f(x W + b) for two rows, each with its own weights. The last three arguments are pairs."""
    inputs = layers[k, INPUTS]
    outputs = layers[k, OUTPUTS]
    for column in range(0, outputs, BLOCK):
        start = layers[k, PACKED_START] + column * (inputs + 1)
        if outputs - column > LANES:
            _paired_full_block(packed, start, x, inputs, y, column, activation)
        else:
            _paired_half_block(packed, start, x, inputs, y, column, activation)


@inlined
def _layer_group(
    layers: np.ndarray,
    k: int,
    packed: np.ndarray,
    shared: bool,
    work: np.ndarray,
    seats: np.ndarray,
    source: int,
    activation: int,
) -> None:
    """From the row `source` of each seat's work to the other row."""
    target = source ^ 1
    wide = layers[k, OUTPUTS] > NARROW
    if wide and shared and len(seats) == SEATS:
        _four_rows(layers, k, packed[0], work, source, activation)
        return
    paired = len(seats) // 2 * 2 if wide and _WIDE_REGISTERS else 0
    for i in range(0, paired, 2):
        a = seats[i]
        b = seats[i + 1]
        weights = (packed[0 if shared else a], packed[0 if shared else b])
        _two_rows(
            layers, k, weights, (work[a, source], work[b, source]), (work[a, target], work[b, target]), activation
        )
    for seat in seats[paired:]:
        affine(layers, k, packed[0 if shared else seat], work[seat, source], work[seat, target])
        activate(activation, work[seat, target], layers[k, OUTPUTS])


@inlined
def seat_observation(
    network: Network, extras: Extras | None, packed: np.ndarray, observation: np.ndarray, work: np.ndarray
) -> None:
    """Make a seat ready for `forward_group`. A network with extras takes its whole pass here, on its own."""
    if extras is None:
        scale_inputs(network, observation, 0, len(network.shift), work[1 - len(network.layers) % 2])
    else:
        forward_with_extras(network, packed, observation, work)


@inlined
def forward_group(
    layers: np.ndarray,
    extras: Extras | None,
    packed: np.ndarray,
    shared: bool,
    work: np.ndarray,
    seats: np.ndarray,
    noise: LowRankNoise | None,
) -> None:
    """Leave what `forward` does in each of the `seats`. They have a row of `packed` each, or have row 0 `shared`."""
    if extras is None:
        if len(seats) == 1 and (noise is None or noise.rank == 0):
            dense_layers(layers, packed[0 if shared else seats[0]], work[seats[0]])
            return
        source = 1 - len(layers) % 2
        for k in range(len(layers) - 1):
            # Where it can, the activation applies to the sums while they are still in registers.
            late = layers[k, NORMALISED] or (noise is not None and noise.rank > 0)
            _layer_group(layers, k, packed, shared, work, seats, source, LINEAR if late else layers[k, ACTIVATION])
            if late:
                if noise is not None:
                    add_noise(layers, k, noise, work, seats, source)
                for seat in seats:
                    finish_layer(layers, k, packed[0 if shared else seat], work[seat, source ^ 1])
            source ^= 1


@kernel
def trace_dense_rows(
    network: Network, packed: np.ndarray, observations: np.ndarray, work: np.ndarray, seats: np.ndarray, trace: Trace
) -> None:
    """The outputs and hidden features of a network without extras. `seats` counts up to SEATS."""
    for first in range(0, len(observations), SEATS):
        count = min(SEATS, len(observations) - first)
        for seat in range(count):
            seat_observation(network, None, packed[0], observations[first + seat], work[seat])
        forward_group(network.layers, None, packed, True, work, seats[:count], None)
        for seat in range(count):
            copy_floats(work[seat, 0], 0, trace.outputs[first + seat], 0, trace.outputs.shape[1])
            copy_floats(work[seat, 1], 0, trace.hidden[first + seat], 0, trace.hidden.shape[1])
