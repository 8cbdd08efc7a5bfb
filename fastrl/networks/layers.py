"""What a user's network makes its weights with."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks, user_lines
from fastrl._base.values import as_array
from fastrl._ext.dense import NORM_EPSILON
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.torso import MAX_WEIGHT_ARRAYS, Shape, Start

# ReLU has no slope at 0, so without this, zero inputs and zero biases would leave every unit dead for good.
NUDGE = 1e-30
# The names of what fastrl adds. A user's weights of such a name are stored under "network/".
_TAKEN = {"out", "log_std", "joint0", "gru_input", "gru_state", "lstm_input", "lstm_state", "network"}


class Declared(NamedTuple):
    shape: Shape
    start: Start
    tensor: Tensor
    place: str


class Applied(NamedTuple):
    """A call of `dense` or `layer_norm`."""

    kind: str
    inputs: Tensor
    outputs: Tensor


class Ledger:
    """The weights that a function has asked for. Without any `given`, they are zeros."""

    def __init__(self, given: Mapping[str, Tensor] | None = None, for_gradients: bool = False) -> None:
        self._given = given
        self.for_gradients = for_gradients
        self.declared: dict[str, Declared] = {}
        self.applied: list[Applied] = []

    def take(self, name: object, suffix: str, shape: Shape, start: Start, reuse: bool) -> Tensor:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a layer's first argument is its name, such as 'hidden'; got {reprlib.repr(name)}")
        key = f"network/{name}{suffix}" if name.partition("/")[0] in _TAKEN else name + suffix
        earlier = self.declared.get(key)
        if earlier and not checks.boolean("reuse", reuse):
            raise ValueError(f"the name {name!r} is taken{earlier.place}; choose another, or share it with reuse=True")
        if earlier and earlier.shape != shape:
            raise ValueError(f"{key!r} has the shape {earlier.shape}{earlier.place}, so it cannot be reused as {shape}")
        if earlier:
            return earlier.tensor
        checks.integer("the number of a network's arrays", len(self.declared) + 1, 1, MAX_WEIGHT_ARRAYS)
        checks.fits_in_memory(f"{key!r} of the shape {shape}", 32 * math.prod(shape))
        if self._given is None:
            tensor = tf.fill(shape, 0.0)
        elif key in self._given and self._given[key].shape == shape:
            tensor = self._given[key]
        else:
            raise ValueError(f"{key!r} of the shape {shape} is new; weights must not depend on the number of rows")
        self.declared[key] = Declared(shape, start, tensor, user_lines.place_of_caller())
        return tensor


def _floats(x: object, least_rank: int, expected: str) -> Tensor:
    if not isinstance(x, tf.Tensor):
        raise TypeError(f"a layer's second argument is its input, a tensor; got {reprlib.repr(x)}")
    tensor: Tensor = x
    if tensor.dtype != tf.float32:
        raise TypeError(f"a layer takes float32, got {tensor.dtype.name}; use tf.cast(x, tf.float32)")
    if not tensor.shape.is_fully_defined() or tensor.shape.rank < least_rank or 0 in tensor.shape:
        raise ValueError(f"this layer takes {expected}, got a tensor of the shape {tensor.shape}")
    return tensor


class Layers:
    """The first argument of a function that is given as `network` or `value_network`. It makes the function's weights.

    Each name is used once, unless a later call says `reuse=True` to share its weights. A name that fastrl uses itself,
    such as "out", is stored as "network/out". No layer has an activation.

    **Operations.** The function may use arithmetic, comparisons, `tf.where`, the usual activations, `exp`, `log`,
    `sin`, `cos`, reductions, softmax, matrix products, slices, reshapes, concatenation, convolutions and pooling. NumPy
    arrays serve as constants, and `tf.Variable` is not allowed. A plain chain of dense layers runs in the same code as
    the built-in networks, and any other function acts on one row at a time. A network with convolutions trains in
    TensorFlow, as the built-in ones do.

    **Images** come as (rows, height, width, channels), after scaling and any `image_size` and `frame_stack`. If the
    observation has several parts, `part` gives each image in that form. fastrl looks for images once a part is uint8
    with two to four axes, or has whole numbers on three or four. An array of floats might be a table, so to have it
    read as an image, name it in `image_keys` or set `convolutions=""`.

    **Further inputs.** A critic's observation has the action as its last columns. If the function does not read those,
    as with an image, the action joins the function's features in one further hidden layer. The codes of InfoGAIL and
    HGAIL, TENPO's latent and an expert's advice always join in that way. `recurrent` adds its cell after the features.

    **Limits.** `grow_policy` and `players` need the built-in layers, and the `noise_rank` of ES needs a plain chain of
    dense layers. `fastrl.load` needs the function again, except for ES, and checks that it still computes the same.
    """

    def __init__(self, ledger: Ledger, parts: Mapping[str, Tensor]) -> None:
        self._ledger = ledger
        self._parts = parts

    def part(self, key: str) -> Tensor:
        """One part of a Dict observation, or a critic's "action", scaled and in its own shape after the rows.

        Nested keys are joined by "/". An observation without parts is called "observation".
        """
        return self._parts[checks.choice("part", key, self._parts)]

    def _biased(self, name: str, x: Tensor, reuse: bool) -> Tensor:
        bias = self._ledger.take(name, "/b", (x.shape[-1],), Start(), reuse)
        return tf.nn.bias_add(x, bias + NUDGE if self._ledger.for_gradients else bias)

    def dense(self, name: str, x: Tensor, size: int, *, gain: float = 1.0, reuse: bool = False) -> Tensor:
        """x W + b along the last axis. W begins as the built-in layers' do, times `gain`, and b as 0."""
        x = _floats(x, 2, "rows of numbers")
        shape = x.shape[-1], checks.integer("size", size, 1)
        matrix = self._ledger.take(name, "/w", shape, Start(gain=checks.real("gain", gain, 0)), reuse)
        if x.shape.rank > 2:
            outputs = self._biased(name, tf.matmul(tf.reshape(x, [-1, shape[0]]), matrix), reuse)
            return tf.reshape(outputs, [*x.shape[:-1], shape[1]])
        outputs = self._biased(name, tf.matmul(x, matrix), reuse)
        self._ledger.applied.append(Applied("dense", x, outputs))
        return outputs

    def conv(
        self,
        name: str,
        x: Tensor,
        filters: int,
        size: int,
        stride: int = 1,
        *,
        padding: str = "valid",
        gain: float = 1.0,
        reuse: bool = False,
    ) -> Tensor:
        """A convolution of (rows, height, width, channels) with square filters. `padding` is "valid" or "same"."""
        expected = "(rows, height, width, channels), as `layers.part` or tf.reshape can give"
        x = _floats(x, 4, expected)
        if x.shape.rank > 4:
            raise ValueError(f"this layer takes {expected}, got a tensor of the shape {x.shape}")
        size = checks.integer("size", size, 1)
        padding = checks.choice("padding", str(padding).lower(), ("valid", "same"))
        if padding == "valid" and size > min(x.shape[1:3]):
            raise ValueError(f"a {size}x{size} filter does not fit its {x.shape[1]}x{x.shape[2]} input")
        shape = size, size, x.shape[3], checks.integer("filters", filters, 1)
        kernel = self._ledger.take(name, "/w", shape, Start(gain=checks.real("gain", gain, 0)), reuse)
        return self._biased(name, tf.nn.conv2d(x, kernel, checks.integer("stride", stride, 1), padding.upper()), reuse)

    def layer_norm(self, name: str, x: Tensor, *, reuse: bool = False) -> Tensor:
        """Standardises the last axis, and then applies a gain that begins as 1 and a shift that begins as 0."""
        x = _floats(x, 2, "rows of numbers")
        gain = self._ledger.take(name, "/gain", (x.shape[-1],), Start(1.0), reuse)
        shift = self._ledger.take(name, "/shift", (x.shape[-1],), Start(), reuse)
        outputs = tf.nn.bias_add(standardised(x) * gain, shift + NUDGE if self._ledger.for_gradients else shift)
        self._ledger.applied.append(Applied("layer_norm", x, outputs))
        return outputs

    def weight(
        self, name: str, shape: int | Sequence[int], *, init: ArrayLike = 0.0, std: float = 0.0, reuse: bool = False
    ) -> Tensor:
        """An array to be trained. It begins as `init`, a number or an array, plus normal noise of deviation `std`."""
        lengths = [shape] if isinstance(shape, int | np.integer) else shape
        if not isinstance(lengths, list | tuple | tf.TensorShape):
            raise TypeError(f"shape must be a tuple of lengths such as (64,), got {reprlib.repr(shape)}")
        sizes = tuple(checks.integer("each length in shape", length, 1) for length in lengths)
        value = as_array(init)
        if value is None or not np.isfinite(value).all():
            raise TypeError(f"init must be a finite number or a NumPy array of them, got {reprlib.repr(init)}")
        if value.shape != sizes[len(sizes) - value.ndim :]:
            raise ValueError(f"init has the shape {value.shape}, which does not fill {sizes}")
        return self._ledger.take(name, "", sizes, Start(value.copy(), checks.real("std", std, 0)), reuse)


def standardised(x: Tensor) -> Tensor:
    """Along the last axis."""
    x -= tf.reduce_mean(x, axis=-1, keepdims=True)
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), axis=-1, keepdims=True) + NORM_EPSILON)
