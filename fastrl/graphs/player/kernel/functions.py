"""Elementary functions of vectors, right to a few units in the last place, and at NaN and the infinities."""

import math

from fastrl._ext.intrinsics import at_least, at_most, multiply_add
from fastrl._ext.jit import inlined
from fastrl.graphs.player.kernel.vectors import Block, absolute, exponent, mantissa, power_of_two, where

# Adding this rounds to a whole number, and leaves that plus 127 in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# log(2) in two parts, of which the first has so few bits that its multiples are exact.
_LOG_2_HIGH = 0.693359375
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_LOG2_E = 1 / math.log(2)
_SQRT_2 = math.sqrt(2)
_TANH_IS_ONE = 7.90531110763549805


@inlined
def maximum(x: Block, y: Block) -> Block:
    return where(y != y, y, at_least(x, y))


@inlined
def minimum(x: Block, y: Block) -> Block:
    return where(y != y, y, at_most(x, y))


@inlined
def _small_expm1(x: Block) -> Block:
    """Taylor's series, for x up to log(2) / 2 in size."""
    series = multiply_add(x, 1 / 5040, 1 / 720)
    series = multiply_add(x, series, 1 / 120)
    series = multiply_add(x, series, 1 / 24)
    series = multiply_add(x, series, 1 / 6)
    series = multiply_add(x, series, 1 / 2)
    return multiply_add(x * x, series, x)


@inlined
def exp(x: Block) -> Block:
    x = at_most(at_least(x, -104.0), 89.0)
    twos = multiply_add(x, _LOG2_E, _ROUNDER) - _ROUNDER
    rest = multiply_add(twos, -_LOG_2_LOW, multiply_add(twos, -_LOG_2_HIGH, x))
    # In two factors, since 2 ** twos may be out of range where the result is not.
    first = multiply_add(twos, 0.5, _ROUNDER)
    second = twos - (first - _ROUNDER) + _ROUNDER
    return (_small_expm1(rest) + 1.0) * power_of_two(first) * power_of_two(second)


@inlined
def expm1(x: Block) -> Block:
    return where(absolute(x) < 0.35, _small_expm1(x), exp(x) - 1.0)


@inlined
def elu(x: Block) -> Block:
    negative = at_most(at_least(x, -20.0), 0.0)
    rounded = multiply_add(negative, _LOG2_E, _ROUNDER)
    twos = rounded - _ROUNDER
    rest = multiply_add(twos, -_LOG_2_LOW, multiply_add(twos, -_LOG_2_HIGH, negative))
    scale = power_of_two(rounded)
    return multiply_add(scale, _small_expm1(rest), scale - 1.0) + at_least(x, 0.0)


@inlined
def log(x: Block) -> Block:
    fraction = mantissa(x)
    is_high = fraction > _SQRT_2
    fraction = where(is_high, fraction * 0.5, fraction)
    twos = exponent(x) + is_high
    # log(fraction) = 2 atanh(ratio)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    square = ratio * ratio
    series = multiply_add(square, 2 / 9, 2 / 7)
    series = multiply_add(square, series, 2 / 5)
    series = multiply_add(square, series, 2 / 3)
    series = multiply_add(square, series, 2.0)
    result = multiply_add(twos, _LOG_2_HIGH, multiply_add(twos, _LOG_2_LOW, ratio * series))
    result = where(x < math.inf, result, x)
    return where(x == 0.0, -math.inf, where(x < 0.0, math.nan, result))


@inlined
def log1p(x: Block) -> Block:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1.0
    result = where(x == math.inf, x, log(rounded) * (x / (rounded - 1.0)))
    return where(rounded == 1.0, x, result)


@inlined
def tanh(x: Block) -> Block:
    """The rational approximation that Eigen, and so TensorFlow, has long used."""
    x = at_most(at_least(x, -_TANH_IS_ONE), _TANH_IS_ONE)
    square = x * x
    above = multiply_add(square, -2.76076847742355e-16, 2.00018790482477e-13)
    above = multiply_add(square, above, -8.60467152213735e-11)
    above = multiply_add(square, above, 5.12229709037114e-08)
    above = multiply_add(square, above, 1.48572235717979e-05)
    above = multiply_add(square, above, 6.37261928875436e-04)
    above = multiply_add(square, above, 4.89352455891786e-03)
    below = multiply_add(square, 1.19825839466702e-06, 1.18534705686654e-04)
    below = multiply_add(square, below, 2.26843463243900e-03)
    below = multiply_add(square, below, 4.89352518554385e-03)
    return x * above / below


@inlined
def sigmoid(x: Block) -> Block:
    return 1.0 / (exp(0.0 - x) + 1.0)
