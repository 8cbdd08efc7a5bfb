"""Users' networks on their own: the kernel against TensorFlow, files, and the messages for mistakes."""

import functools
import math
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.graphs.library import tf
from fastrl.networks.forward import forward, scale_inputs, unflatten
from fastrl.policies.policy import actor_of
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from tests.networks import own_networks as own

VECTORS = spaces.Box(-2, 2, (5,), seed=0)
IMAGES = spaces.Box(0, 255, (9, 8, 3), np.uint8, seed=0)
ACTIONS = spaces.Box(-99, 99, (3,))
NETWORKS = [own.plain, own.mixed_chain, own.residual, own.fourier, own.attention, own.weightless, own.convolutional]


@functools.cache
def policy_of(network):
    policy = fastrl.Policy(IMAGES if network is own.convolutional else VECTORS, ACTIONS, network=network)
    return policy.with_weights(np.random.default_rng(0).normal(0, 0.3, policy.weights.size))


def observations_for(policy, count=6):
    return np.stack([policy.observation_space.sample() for _ in range(count)])


@pytest.mark.parametrize("network", NETWORKS)
def test_the_kernel_acts_as_tensorflow_computes(network):
    policy = policy_of(network)
    observations = observations_for(policy)
    actor = actor_of(policy)
    inputs = scale_inputs(observations.reshape(len(observations), -1), actor.scaling)
    expected = forward(actor.spec, unflatten(actor.spec, tf.constant(actor.weights)), inputs)
    np.testing.assert_allclose(policy.act(observations), expected, atol=2e-5)
    np.testing.assert_array_equal(policy.act(observations[2]), policy.act(observations)[2])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(policy)).act(observations), policy.act(observations))
    assert (actor.spec.torso.chain is not None) == (network in (own.plain, own.mixed_chain))


def test_a_residual_network_matches_numpy():
    policy = policy_of(own.residual)
    x = observations_for(policy)
    w = policy.named_weights
    hidden = x @ w["in/w"] + w["in/b"]
    hidden += (np.maximum(hidden, 0) @ w["skip/w"] + w["skip/b"]) * w["gate"]
    np.testing.assert_allclose(policy.act(x), hidden @ w["out/w"] + w["out/b"], atol=1e-5)
    np.testing.assert_allclose(policy.query(x, "hidden")["hidden"], hidden, atol=1e-5)


@pytest.mark.parametrize("orthogonal", [False, True])
def test_a_function_equal_to_the_built_in_network_starts_and_acts_the_same(orthogonal):
    built_in = fastrl.Policy(VECTORS, ACTIONS, orthogonal_init=orthogonal)
    written = fastrl.Policy(VECTORS, ACTIONS, orthogonal_init=orthogonal, network=tf.function(own.plain))
    np.testing.assert_equal(written.named_weights, built_in.named_weights)
    x = observations_for(built_in)
    np.testing.assert_array_equal(written.act(x), built_in.act(x))


def test_weights_start_as_the_function_says():
    def network(layers, x):
        ramp = layers.weight("ramp", 5, init=np.arange(5)) + layers.weight("noise", (500, 5), init=2, std=0.5)[0]
        return layers.dense("out", x * ramp * layers.weight("one", (), init=3), 4, gain=0.1)

    weights = fastrl.Policy(VECTORS, ACTIONS, network=network).named_weights
    assert (weights["ramp"].tolist(), weights["one"]) == ([0, 1, 2, 3, 4], 3)
    assert (weights["noise"].mean(), weights["noise"].std()) == pytest.approx((2, 0.5), abs=0.03)
    np.testing.assert_allclose(np.linalg.norm(weights["network/out/w"], axis=0), 0.1, rtol=1e-5)


def test_parts_come_in_their_own_shapes_and_images_in_the_usual_one():
    space = spaces.Dict(
        grid=spaces.Box(0, 1, (2, 3)), kind=spaces.Discrete(3), view=spaces.Box(0, 255, (1, 4, 4), "u1")
    )

    def network(layers, _):
        corner = layers.part("view")[:, 0, 1]
        return tf.concat([corner, layers.part("grid")[:, 1], layers.part("kind")], axis=1)

    view = np.zeros((1, 4, 4), np.uint8)
    view[0, 0, 1] = 51
    observation = {"grid": np.arange(6.0).reshape(2, 3), "kind": 1, "view": view}
    hidden = fastrl.Policy(space, ACTIONS, network=network).query(observation, "hidden")["hidden"]
    np.testing.assert_allclose(hidden, [0.2, 3, 4, 5, 0, 1, 0], rtol=1e-6)


def test_a_saved_policy_acts_without_tensorflow_or_the_code(tmp_path, run_python):
    policy = policy_of(own.fourier)
    policy.save(tmp_path / "policy.h5")
    code = """
        import sys, numpy, fastrl
        action = fastrl.load_policy("policy.h5", observation_clip=9.0).act(numpy.linspace(-1, 1, 5))
        print(action.tolist(), "tensorflow" in sys.modules, "tests" in sys.modules)
    """
    assert run_python(code) == f"{policy.act(np.linspace(-1, 1, 5)).tolist()} False False"


@pytest.mark.parametrize("network", [own.residual, own.mixed_chain])
def test_an_altered_network_is_refused_or_stays_in_its_memory(network, tmp_path):
    policy_of(network).save(tmp_path / "policy.h5")
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(40):
        tree = read_tree(tmp_path / "policy.h5", ["policy"])
        stored = tree["policy"]["architecture"]["network"]
        number = int(rng.choice([-1, 0, 1, 7, 64, 10**4, 2**29, 2**40]))
        if program := stored["program"]:
            lists = [program[name] for name in ("weights", "inputs", "outputs")]
            lists += [program[name].reshape(-1) for name in ("instructions", "operands", "operands")]
        else:
            lists = [*stored["chain"], *(shape for _, shape in stored["shapes"])]
        chosen = lists[rng.integers(len(lists))]
        chosen[rng.integers(len(chosen))] = number
        write_tree(tmp_path / "altered.h5", "policy", tree)
        try:
            fastrl.load_policy(tmp_path / "altered.h5").act(np.zeros((2, 5)))
        except (fastrl.FileFormatError, fastrl.NonFiniteError):
            refused += 1
    assert refused >= 20


def test_a_stored_name_cannot_hide_the_output_layer():
    tree = policy_to_tree(policy_of(own.residual))
    tree["architecture"]["network"]["shapes"][0][0] = "out/w"
    with pytest.raises(ValueError, match="have the name of a layer that follows it"):
        policy_from_tree(tree)


VARIABLE = functools.cache(lambda: tf.Variable(1.0))
SHARED = {"size": 4}


# Each is a mistake on the line that ends in "# here".
def branches(layers, x):
    return x if x[0, 0] > 0 else -x  # here


def uses_numpy(layers, x):
    return np.tanh(layers.dense("a", x, 4))  # here


def uses_math(layers, x):
    return x * math.sqrt(x[0, 0])  # here


def assigns(layers, x):
    x[:, 0] = 1  # here


def repeats_a_name(layers, x):
    for _ in range(2):
        x = layers.dense("a", x, 4)  # here
    return x


def reuses_another_shape(layers, x):
    x = layers.dense("a", x, 4)
    return layers.dense("a", x, 4, reuse=True)  # here


def forgets_the_name(layers, x):
    return layers.dense(x, 4, 4)  # here


def misnames(layers, x):
    return layers.dense(1, x, 4)  # here


def misspells(layers, x):
    return layers.linear("a", x, 4)  # here


def wants_no_units(layers, x):
    return layers.dense("a", x, 0)  # here


def adds_other_sizes(layers, x):
    return x + layers.dense("a", x, 4)  # here


def mixes_types(layers, x):
    return x + tf.constant(np.ones(5))  # here


def convolves_a_vector(layers, x):
    return layers.conv("a", x, 4, 3)  # here


def asks_for_no_part(layers, x):
    return layers.part("joints")  # here


def fills_badly(layers, x):
    return x * layers.weight("a", (5,), init=[1, 2])  # here


def makes_a_variable(layers, x):
    return x * tf.Variable(1.0)  # here


def uses_keras(layers, x):
    return tf.keras.layers.Dense(4)(x)  # here


def reads_a_variable(layers, x):
    return x * VARIABLE()  # here


def drops_out(layers, x):
    return tf.nn.dropout(x, 0.5)  # here


def draws_with_numpy(layers, x):
    return x * np.random.default_rng().random(5, np.float32)  # here


def normalises_the_batch(layers, x):
    x = layers.dense("a", x, 4)
    x -= tf.reduce_mean(x, axis=0)  # here
    return tf.tanh(x)


def drops_a_layer(layers, x):
    layers.dense("a", x, 4)  # here
    return layers.dense("b", x, 4)


def nests_a_graph(layers, x):
    return tf.function(lambda y: layers.dense("a", y, 4), autograph=False)(x)  # here


def needs_another_operation(layers, x):
    x = tf.math.lgamma(tf.square(x) + 1)  # here
    return layers.dense("a", x, 4)


def loops(layers, x):
    return tf.while_loop(lambda y: tf.constant(False), lambda y: [y * 2], [x])[0]  # here


def keeps_three_axes(layers, x):
    return layers.dense("a", x[:, :, None], 4)  # here


def fixes_the_batch(layers, x):
    return tf.reshape(x, [64, 5])  # here


def counts_the_rows(layers, x):  # here
    return x / x.shape[0]


def returns_nothing(layers, x):  # here
    layers.dense("a", x, 4)


def ignores_the_observation(layers, x):  # here
    return tf.ones((x.shape[0], 3)) * layers.weight("a", 3)


def takes_one_argument(x):  # here
    return x


MISTAKES = {
    branches: "tf.where in place of if",
    uses_numpy: "NumPy cannot compute with a tensor",
    uses_math: "math module cannot",
    assigns: "a tensor never changes",
    repeats_a_name: "'a' is taken.*reuse=True",
    reuses_another_shape: r"shape \(5, 4\).*reused as \(4, 4\)",
    forgets_the_name: "second argument is its input",
    misnames: "first argument is its name",
    misspells: "no attribute 'linear'",
    wants_no_units: "size must be at least 1",
    adds_other_sizes: "Dimensions must be equal",
    mixes_types: "float64",
    convolves_a_vector: "rows, height, width, channels",
    asks_for_no_part: "unknown part 'joints'",
    fills_badly: r"does not fill \(5,\)",
    makes_a_variable: "neither trained nor saved.*layers.weight",
    uses_keras: "neither trained nor saved",
    reads_a_variable: "reads a tf.Variable",
    drops_out: "draws random numbers",
    draws_with_numpy: "something else than in its first call",
    normalises_the_batch: "mixes the rows",
    drops_a_layer: "'a/w'.* has no part in the result",
    nests_a_graph: "must be made outside tf.function",
    needs_another_operation: "cannot play TensorFlow's operation Lgamma",
    loops: "cannot play TensorFlow's operation .*While",
    keeps_three_axes: "flatten it",
    fixes_the_batch: "reshape",
    counts_the_rows: "other features alone than in a batch",
    returns_nothing: "returned None",
    ignores_the_observation: "does not depend on the observation",
    takes_one_argument: "takes 1 positional argument",
}


@pytest.mark.parametrize("network", MISTAKES)
def test_a_mistake_is_named_with_its_line(network, monkeypatch):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")  # So that tf.keras is the one that comes with TensorFlow.
    VARIABLE()
    with pytest.raises((TypeError, ValueError), match=f"(?s){MISTAKES[network]}") as caught:
        fastrl.Policy(VECTORS, ACTIONS, network=network)
    assert own.blames(caught.value, network)


def takes_a_log(layers, x):
    x = tf.math.log(x)  # here
    return layers.dense("a", x, 4)


def test_what_is_probably_a_mistake_is_warned_of():
    with pytest.warns(UserWarning, match="gives NaN or infinity") as caught:
        fastrl.Policy(VECTORS, ACTIONS, network=takes_a_log)
    assert own.blames(caught[0].message, takes_a_log)
    with pytest.warns(UserWarning, match="does not read the observation's goal"):
        fastrl.Policy(spaces.Dict(goal=VECTORS, place=VECTORS), ACTIONS, network=lambda layers, _: layers.part("place"))
    with pytest.warns(UserWarning, match="hidden does nothing"):
        fastrl.Policy(VECTORS, ACTIONS, network=own.weightless, hidden=(8,))


def test_a_function_that_changes_later_is_not_trained_as_another():
    def network(layers, x):
        return layers.dense("a", x, 4) * SHARED["size"]

    actor = actor_of(fastrl.Policy(VECTORS, ACTIONS, network=network))
    SHARED["size"] += 1
    with pytest.raises(ValueError, match="something else than in its first call"):
        forward(actor.spec, unflatten(actor.spec, tf.constant(actor.weights)), tf.zeros((2, 5)))


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match=r"function of \(layers, observation\).*--network MODULE:FUNCTION"):
        fastrl.Policy(VECTORS, ACTIONS, network="os:system")
    with pytest.raises(ValueError, match="network replaces convolutions"):
        fastrl.Policy(IMAGES, ACTIONS, network=lambda _, image: image[:, 0, 0], convolutions="2:2:1")
