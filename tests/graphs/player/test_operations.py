"""Every operation that lowers, against TensorFlow."""

import numpy as np
import pytest

from fastrl.graphs.library import tf
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.lowering import arithmetic, arrangement, reductions
from fastrl.graphs.player.playing import compile_scan
from tests.graphs.player.support import SPECIAL, applied, assert_agrees, in_kernel, normal, with_gradients

SMOOTH = ["abs", "negative", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "tanh"]
SMOOTH += ["sigmoid", "softplus", "softsign", "sin", "cos", "erf", "erfc", "atan", "atanh"]
ACTIVATIONS = ["relu", "relu6", "elu", "selu", "leaky_relu", "silu", "gelu"]
STEPWISE = ["sign", "floor", "ceil", "round", "rint", "is_nan", "is_inf", "is_finite"]
PAIRED = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "squared_difference", "pow", "atan2"]
PAIRED += ["divide_no_nan", "multiply_no_nan", "xlogy", "xdivy"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]


def named(name):
    return getattr(tf.nn if name in ACTIVATIONS else tf.math, name)


def unary(x):
    return [named(name)(x) for name in SMOOTH + ACTIVATIONS + STEPWISE]


def binary(x, y):
    return [named(name)(x, y) for name in PAIRED + COMPARISONS]


def slopes(x, y):
    names = "TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad"
    results = [getattr(tf.raw_ops, name)(y=x, dy=y) for name in names.split()]
    names = "ReluGrad Relu6Grad LeakyReluGrad SoftplusGrad SoftsignGrad"
    results += [getattr(tf.raw_ops, name)(features=x, gradients=y) for name in names.split()]
    return results + [function(outputs=x, gradients=y) for function in (tf.raw_ops.EluGrad, tf.raw_ops.SeluGrad)]


def logic(x, y):
    first = x > 0
    second = tf.cast(tf.nn.relu(y), tf.bool)
    choices = [tf.where(first, x, y), tf.where(first, 0.0, y), tf.where(second, x, 0.0), tf.raw_ops.Add(x=x, y=y)]
    return [first & second, first | second, ~first, tf.cast(x * 3, tf.int32) + 1, x**2, x**3, *choices]


def reduced(x):
    results = []
    for axis in [None, *range(x.shape.rank), (0, -1)]:
        results += [each(x, axis) for each in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)]
        results += [tf.reduce_any(x > 1, axis, keepdims=True), tf.reduce_all(x > -1, axis)]
    return results


ARRANGEMENTS = {
    "reshape": lambda x: [tf.reshape(x, [-1, 5]), tf.reshape(tf.transpose(x, [2, 0, 1]) + 1, [35, -1])],
    "axes": lambda x: [tf.squeeze(tf.expand_dims(x, -2)), tf.squeeze(x[:1, :1], [1]), tf.transpose(x)],
    "slices": lambda x: [x[1], x[..., -1], x[::-2, None, 1:, 4:0:-3], x[:, None, ..., 2:], x[3:3], x[2, 1, 0]],
    "slice": lambda x: [tf.slice(x, [1, 0, 2], [3, -1, 2]), tf.reverse(x, [0, -1])],
    "split": lambda x: [*tf.split(x, 3, axis=1), *tf.split(x, [2, 0, -1], axis=-1), *tf.unstack(x, axis=2)[1:]],
    "join": lambda x: [tf.concat([x, x[:, :0], tf.exp(x), x], 1), tf.stack([x, -x], -1)],
    "repeat": lambda x: [tf.tile(x, [2, 1, 3]), tf.broadcast_to(x[0, 0], [4, 5]), tf.fill([2, 3], x[0, 0, 0])],
    "pad": lambda x: [tf.pad(x, [[1, 0], [0, 0], [2, 3]]), tf.pad(x, [[0, 0], [0, 1], [0, 0]], constant_values=-4.0)],
    "gather": lambda x: [
        tf.gather(x, [2, 3, 4, 0, 4], axis=2),
        tf.gather(x, [[1, 0], [6, 6]]),
        tf.gather(x, 1, axis=1),
    ],
    "softmax": lambda x: [tf.nn.softmax(x), tf.nn.log_softmax(x), tf.reduce_logsumexp(x, 1)],
    "cumsum": lambda x: [tf.cumsum(x, 1), tf.cumsum(x, -1, exclusive=True, reverse=True)],
    "batches": lambda x: [tf.matmul(x, x, transpose_b=True), tf.matmul(x, x[0], adjoint_a=True)],
    "bias": lambda x: [tf.nn.bias_add(x, x[0, 0]), tf.add_n([x, x * x, x]), tf.clip_by_value(x, -0.5, 0.5)],
    "rows": lambda x: tf.compat.v1.where(x[:, 0, 0] > 0, x, -x),
    "five axes": lambda x: tf.reduce_sum(x[:, None, :, None] * x[None, :, None, :2, ::-1][..., :1, :, :], [1, 3]),
    "calls": lambda x: tf.function(lambda y: tf.function(tf.tanh)(y) * x)(x + 1),
}


def choices(x):
    return [tf.argmax(x, 1), tf.argmin(x, 0, tf.int32), tf.one_hot(tf.argmax(x, 1), 4, 2.0, -1.0, axis=0)]


def test_functions_and_their_gradients():
    rng = np.random.default_rng(0)
    assert_agrees(*applied(unary, normal(rng, 67, 3) * 3), rtol=1e-5, atol=1e-6)
    assert_agrees(*applied(with_gradients(lambda x: unary(x)[: -len(STEPWISE)]), rng.uniform(0.1, 0.9, (1, 70))))
    assert_agrees(*applied(slopes, *normal(rng, 2, 131)))


def test_functions_keep_their_precision_over_all_magnitudes():
    x = np.geomspace(1e-30, 1e30, 3000) * np.resize([1, -1], 3000)
    names = ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "sigmoid", "softplus"]
    assert_agrees(*applied(lambda x: [named(name)(x) for name in names], x), rtol=5e-6, atol=1e-37)
    # TensorFlow's ELU is exp(x) - 1, which loses the digits of a small x.
    assert_agrees(*applied(lambda x: [named("elu")(x)], x), rtol=5e-6, atol=1e-7)


@pytest.mark.parametrize("shapes", [[(1,), ()], [(65, 3), (3,)], [(5, 1), (1, 130)], [(3, 1, 17), (70, 1)]])
def test_pairs_broadcast(shapes):
    rng = np.random.default_rng(1)
    x, y = (normal(rng, *shape) for shape in shapes)
    assert_agrees(*applied(lambda x, y: binary(x, y) + logic(x, y), x, y), atol=1e-6)


def test_nan_and_infinities_go_where_they_do_in_tensorflow():
    # A multiple of any vector width, since TensorFlow treats the rest with other code.
    x, y = (np.resize(each, 192) for each in np.meshgrid(SPECIAL, SPECIAL))
    assert_agrees(*applied(unary, x), atol=1e-6)
    assert_agrees(*applied(binary, x, y))
    assert_agrees(
        *applied(lambda x: [*reduced(x), tf.nn.log_softmax(x), x @ tf.ones((2, 3))], np.stack([x, y], 1)[:39])
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (131, 3), (3, 5, 67), (260, 65), (2, 3, 4, 5)])
def test_reductions(shape):
    assert_agrees(*applied(reduced, normal(np.random.default_rng(2), *shape)), atol=2e-4)


@pytest.mark.parametrize("shape", [(1, 1), (70, 3), (5, 70)])
def test_the_first_of_equals_is_chosen(shape):
    assert_agrees(*applied(choices, np.random.default_rng(3).integers(-2, 2, shape)))


@pytest.mark.parametrize("shape", [(1, 1), (2,), (70, 3), (64, 50), (3, 2, 16), (5, 65)])
def test_sorting_keeps_equals_in_order(shape):
    def sorts(x):
        return tf.sort(x), tf.sort(x, axis=0), tf.argsort(x, direction="DESCENDING"), *tf.math.top_k(x, shape[-1] // 2)

    values = np.random.default_rng(9).choice([-np.inf, np.inf, *np.linspace(-2, 2, 30)], shape)
    assert_agrees(*applied(sorts, values), threads=2, rtol=0, atol=0)


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_arrangements_and_their_gradients(name):
    assert_agrees(*applied(with_gradients(ARRANGEMENTS[name]), normal(np.random.default_rng(4), 7, 3, 5)), atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_products_of_any_size(seed):
    def products(*arrays):
        results = []
        for left, right, bias in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True):
            turned = tf.matmul(right, left, transpose_a=True, transpose_b=True)
            results += [tf.nn.relu(left @ right + bias), turned, tf.matmul(left, left, transpose_a=True)]
        return results

    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 7, 8, 16, 17, 33, 49, 64, 65, 100, 270], (8, 3))
    arrays = [normal(rng, *shape) for m, k, n in sizes for shape in ((m, k), (k, n), (n,))]
    assert_agrees(*applied(products, *arrays), atol=2e-4)


@pytest.mark.parametrize("depth", [48, 77])
def test_narrow_products_read_nothing_of_the_next_row(depth):
    rng = np.random.default_rng(7)
    rows = normal(rng, 70, depth)
    rows[1::2, 0] = np.nan
    signature, arguments = applied(lambda x, w: [x @ w, x @ w[:, :1]], rows, normal(rng, depth, 2))
    routines = compile_scan(signature, 1, cached=False).bytecode.instructions[:, codes.ROUTINE]
    assert np.count_nonzero(routines == codes.Routine.DOT) == 2
    assert_agrees(signature, arguments)


def test_a_leak_may_have_any_slope():
    x = normal(np.random.default_rng(8), 70)
    assert_agrees(*applied(with_gradients(lambda x: [tf.nn.leaky_relu(x, leak) for leak in (-0.5, 0.0, 3.0)]), x))


def test_second_derivatives():
    def penalty(x, weights):
        with tf.GradientTape() as tape:
            tape.watch(x)
            hidden = [named(name)(x @ weights) for name in ("tanh", "sigmoid", "softplus", "elu", "relu", "leaky_relu")]
            scores = tf.nn.log_softmax(tf.add_n(hidden))[:, 0]
        return tf.norm(tape.gradient(scores, x), axis=1)

    rng = np.random.default_rng(5)
    assert_agrees(*applied(with_gradients(penalty), normal(rng, 19, 4), normal(rng, 4, 6)), atol=2e-4)


@pytest.mark.parametrize("seed", [0, -3, 2**23 + 1])
def test_stateless_random_numbers_are_tensorflows_own(seed):
    def draw(seed):
        return tf.random.stateless_uniform((7, 9), tf.stack([tf.cast(seed, tf.int32), 2]))

    assert_agrees(*applied(draw, seed), rtol=0, atol=0)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_conditions_nest(signs):
    def branch(a, b, x):
        shared = tf.exp(x)
        inner = lambda: tf.cond(b > 0, lambda: (shared, x * b), lambda: (tf.tanh(x) @ x, shared))  # noqa: E731
        return tf.cond(a > 0, inner, lambda: (tf.tanh(x), tf.ones_like(x))), tf.tanh(x) + shared

    assert_agrees(*applied(branch, *signs, normal(np.random.default_rng(6), 3, 3)))


def test_denormals_are_flushed_only_in_the_kernel():
    _, outputs = in_kernel(*applied(lambda x: x * x, 1e-20))
    assert outputs["0"] == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("Conv2D", lambda x: tf.nn.conv2d(x[None, ..., None], tf.ones((2, 2, 1, 1)), 1, "VALID", dilations=2)),
        ("Cast", lambda x: tf.cast(x, tf.float64) / 3),
        ("RandomUniform", lambda x: x + tf.random.uniform([3])),
        ("GatherV2", lambda x: tf.gather(x, tf.argmax(x))),
        ("AddV2", lambda x: tf.cast(x, tf.int32) + (2**24 + 1)),
        ("CheckNumerics", lambda x: [tf.debugging.check_numerics(x, "x"), x][1]),
        ("StatelessWhile", lambda x: tf.while_loop(lambda y: y[0, 0] < 9, lambda y: [y + 1], [x])),
    ],
)
def test_what_does_not_lower_is_named(operation, function):
    with pytest.raises(NotLowered, match=operation) as raised:
        in_kernel(*applied(function, np.ones((3, 3))))
    assert raised.value.operation == operation


def test_these_tests_reach_every_rule():
    def everything(x):
        matrix = x[0]
        results = [function(x) for function in map(with_gradients, ARRANGEMENTS.values())]
        return (
            results,
            unary(x),
            binary(x, x),
            slopes(x, x),
            logic(x, x),
            reduced(x),
            choices(x),
            matrix @ matrix[:1, :, None][0],
        )

    graph = tf.function(everything, autograph=False).get_concrete_function(tf.TensorSpec((7, 3, 5))).graph
    kinds = {operation.type for operation in graph.get_operations()}
    assert not {*arithmetic.RULES, *arrangement.RULES, *reductions.RULES} - kinds


@pytest.mark.parametrize("seed", range(4))
def test_convolutions_and_pooling(seed):
    rng = np.random.default_rng(seed)
    count, height, width, channels, filters = rng.integers((1, 4, 4, 1, 1), (3, 10, 10, 5, 70)).tolist()
    size, strides = rng.integers(1, (5, 5, 4, 4)).reshape(2, 2).tolist()

    def windows(x, kernel):
        results = []
        for padding in ("VALID", "SAME"):
            results.append(tf.nn.conv2d(x, kernel, strides, padding))
            results += [pool(x, size, strides, padding) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]
        return results

    assert_agrees(*applied(windows, normal(rng, count, height, width, channels), normal(rng, *size, channels, filters)))
