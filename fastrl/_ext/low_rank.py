"""Low-rank weight noise (arXiv 2511.16652), which lets the members of a population share one product x W.

A member's layer computes x W + b + sigma (x A B' / sqrt(rank) + c). For each layer in turn, its slice of the noise
table holds the columns of A, the columns of B, and c.
"""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.dense import FLAT_START, INPUTS, OUTPUTS
from fastrl._ext.intrinsics import load, multiply, multiply_add, stay_scalar, store, sum_lanes
from fastrl._ext.jit import inlined, kernel

# The factors are read where they lie, without padding, so what does not fill a vector is done one by one.
_WIDTH = 32


class LowRankNoise(NamedTuple):
    rank: int  # 0 for none
    table: np.ndarray
    offsets: np.ndarray  # for each seat
    sigmas: np.ndarray


@inlined
def noise_before(layers: np.ndarray, k: int, rank: int) -> int:
    """How many numbers of a member's slice the layers before k take."""
    count = 0
    for earlier in range(k):
        count += rank * layers[earlier, INPUTS] + (rank + 1) * layers[earlier, OUTPUTS]
    return count


@inlined
def _dot(x: np.ndarray, table: np.ndarray, at: int, count: int) -> np.float32:
    whole = count // _WIDTH * _WIDTH
    total = np.float32(0.0)
    if whole:
        sums = multiply(load(x, 0, _WIDTH), load(table, at, _WIDTH))
        for i in range(_WIDTH, whole, _WIDTH):
            stay_scalar()
            sums = multiply_add(load(x, i, _WIDTH), load(table, at + i, _WIDTH), sums)
        total = sum_lanes(sums)
    for i in range(whole, count):
        stay_scalar()
        total += x[np.uint64(i)] * table[np.uint64(at + i)]
    return total


@inlined
def _add_scaled(y: np.ndarray, factor: np.float32, table: np.ndarray, at: int, count: int) -> None:
    whole = count // _WIDTH * _WIDTH
    for i in range(0, whole, _WIDTH):
        stay_scalar()
        store(y, i, multiply_add(load(table, at + i, _WIDTH), factor, load(y, i, _WIDTH)))
    for i in range(whole, count):
        stay_scalar()
        y[np.uint64(i)] += factor * table[np.uint64(at + i)]


@inlined
def add_noise(
    layers: np.ndarray, k: int, noise: LowRankNoise, work: np.ndarray, seats: np.ndarray, source: int
) -> None:
    """Add each seat's own term to layer k's x W + b. Its x is the row `source` of its work, and the sum the other."""
    rank = noise.rank
    if rank == 0:
        return
    start = noise_before(layers, k, rank)
    inputs = layers[k, INPUTS]
    outputs = layers[k, OUTPUTS]
    shrink = np.float32(1 / math.sqrt(rank))
    for seat in seats:
        x = work[seat, source]
        y = work[seat, 1 - source]
        sigma = noise.sigmas[seat]
        a = noise.offsets[seat] + start
        b = a + rank * inputs
        for column in range(rank):
            projection = _dot(x, noise.table, a + column * inputs, inputs)
            _add_scaled(y, sigma * shrink * projection, noise.table, b + column * outputs, outputs)
        _add_scaled(y, sigma, noise.table, b + rank * outputs, outputs)


@kernel
def sum_perturbations(
    layers: np.ndarray, rank: int, table: np.ndarray, offsets: np.ndarray, weights: np.ndarray, total: np.ndarray
) -> None:
    """Add weights[i] times the perturbation at offsets[i], multiplied out, to the flat vector `total`."""
    shrink = np.float32(1 / math.sqrt(rank))
    for k in range(len(layers) - 1):
        inputs = layers[k, INPUTS]
        outputs = layers[k, OUTPUTS]
        matrix = total[layers[k, FLAT_START] :]
        for i in range(len(offsets)):
            a = offsets[i] + noise_before(layers, k, rank)
            b = a + rank * inputs
            for row in range(inputs):
                for column in range(rank):
                    factor = weights[i] * shrink * table[a + column * inputs + row]
                    _add_scaled(matrix[row * outputs :], factor, table, b + column * outputs, outputs)
            _add_scaled(matrix[inputs * outputs :], weights[i], table, b + rank * outputs, outputs)
