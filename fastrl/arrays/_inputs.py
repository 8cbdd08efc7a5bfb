"""From whatever the user passed to the arrays that kernels take, or to an error that names the argument."""

import math
import numbers
import reprlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.errors import NonFiniteError
from fastrl._base.values import as_array

Shape = tuple[int, ...]
MAX_AXES = 32


def numeric(name: str, value: object, shape: Shape | None = None) -> np.ndarray:
    """An array of booleans, integers or floats. It may be the caller's own memory."""
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain array, got a masked array, whose mask would be ignored")
    elif (converted := as_array(value)) is not None:
        array = converted
    else:
        try:  # For the cause.
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"{name} must convert to an array, got a {type(value).__name__}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(value)} of dtype {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if 0 in array.strides:  # A broadcast view can stand for more than memory holds.
        checks.fits_in_memory(name, array.nbytes)
    return array


def with_rows(name: str, value: object, axes: int = 1) -> np.ndarray:
    array = numeric(name, value)
    if array.ndim < axes:
        raise ValueError(f"{name} must have at least {axes} axes, got shape {array.shape}")
    return array


def dense(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Contiguous, aligned and in native byte order; copied only if need be."""
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


def float_type(*arrays: np.ndarray) -> type[np.floating]:
    """float32 if that holds every input exactly, else float64."""
    narrow = all(array.itemsize <= (4 if array.dtype.kind == "f" else 2) for array in arrays)
    return np.float32 if narrow else np.float64


def first_of(array: np.ndarray, wrong: np.ndarray) -> str:
    """The first wrong value and its place, for an error message."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), array.shape))
    return f"{array[index]}" + (f" at index {index}" if index else "")


def among_valid(wrong: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """`valid` covers the leading axes; what it leaves out may hold anything."""
    return wrong if valid is None else wrong & valid.reshape(valid.shape + (1,) * (wrong.ndim - valid.ndim))


def require_finite(name: str, array: np.ndarray, valid: np.ndarray | None = None) -> None:
    if array.dtype.kind == "f" and np.count_nonzero(fine := np.isfinite(array)) < array.size:
        wrong = among_valid(~fine, valid)
        if wrong.any():
            raise NonFiniteError(f"{name} must be finite, got {first_of(array, wrong)}")


def floats(
    name: str,
    value: object,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    valid: np.ndarray | None = None,
) -> np.ndarray:
    """Dense and finite, in `dtype` or else in `float_type`."""
    array = numeric(name, value, shape)
    array = dense(array, dtype or float_type(array))
    require_finite(name, array, valid)
    return array


def non_negative(name: str, value: object, shape: Shape | None = None) -> np.ndarray:
    array = floats(name, value, shape, np.float64)
    if array.size and array.min() < 0:
        raise ValueError(f"{name} must not be negative, got {first_of(array, array < 0)}")
    return array


def flags(name: str, value: object, shape: Shape | None = None) -> np.ndarray:
    """Dense booleans, from booleans or from zeros and ones."""
    array = numeric(name, value, shape)
    result = dense(array, np.bool_)
    if array.dtype.kind != "b" and (result != array).any():
        raise ValueError(f"{name} must hold booleans, or 0 and 1, got {first_of(array, result != array)}")
    return result


def mask(name: str, value: object, shape: Shape) -> np.ndarray:
    """Flags that are all set when `value` is None."""
    return np.ones(shape, np.bool_) if value is None else flags(name, value, shape)


def integers(name: str, value: object, low: int = 0, high: int = 2**62, ndim: int | None = None) -> np.ndarray:
    """int64 within inclusive bounds. A copy, so that no other thread can change it after the check."""
    array = numeric(name, value).copy()
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, got shape {array.shape}")
    if array.size and np.count_nonzero(wrong := (array < low) | (array > high)):
        raise ValueError(f"{name} must be from {low} to {high}, got {first_of(array, wrong)}")
    return dense(array, np.int64)


def lengths_of(value: object, steps: int) -> np.ndarray:
    """Path lengths that add up to `steps`."""
    lengths = integers("lengths", value, ndim=1)
    # The float sum cannot wrap around, and the integer sum cannot round.
    if lengths.sum(dtype=np.float64) > 2**62 or lengths.sum() != steps:
        raise ValueError(f"lengths must add up to the {steps} steps given, got {sum(lengths.tolist())}")
    return lengths


def shape_of(name: str, value: object, minimum: int = 0) -> Shape:
    sizes = (value,) if isinstance(value, numbers.Integral) else value
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or len(sizes) > MAX_AXES:
        raise TypeError(f"{name} must be an integer or a tuple of integers, got {reprlib.repr(value)}")
    return tuple(checks.integer(f"each size in {name}", size, minimum) for size in sizes)


def leading_shape(name: str, array: np.ndarray, item_shape: Shape) -> Shape:
    """The axes of `array` before those of one item."""
    split = array.ndim - len(item_shape)
    if split < 0 or array.shape[split:] != item_shape:
        raise ValueError(f"{name} must have a shape that ends in {item_shape}, got {array.shape}")
    return array.shape[:split]


def zeros(what: str, shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An array whose size the user chose."""
    checks.fits_in_memory(what, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.zeros(shape, dtype)


def generator(rng: object) -> np.random.Generator:
    if not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a numpy.random.Generator, got {reprlib.repr(rng)}")
    return rng


def seeded(seed: object) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(checks.integer("seed", seed)))
