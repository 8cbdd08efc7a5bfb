"""The kernel and the graph against NumPy, for networks with images and memory."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrl
from fastrl.networks import forward as graph
from fastrl.networks.encoder import Encoder
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.policy import actor_of
from tests.references import networks as reference

# Around the limits of the narrow layout, of a vector and of a block.
widths = st.sampled_from([1, 2, 8, 9, 31, 32, 33, 65, 100])


@st.composite
def specs(draw):
    hidden, encoder, inputs = tuple(draw(st.lists(widths, max_size=2))), None, draw(widths)
    if draw(st.booleans()):
        image = st.tuples(st.integers(5, 9), st.integers(5, 9), st.integers(1, 4))
        images = tuple(draw(st.lists(image, min_size=1, max_size=3)))
        paddings = st.sampled_from([0, 1, 2, "same"])
        first = st.tuples(widths, st.integers(1, 3), st.integers(1, 2), paddings)
        second = st.tuples(widths, st.integers(1, 2), st.integers(1, 3), paddings)
        layers = draw(st.tuples(first, second))[: draw(st.integers(0, 2))]
        normalised = draw(st.booleans()) and all(filters != 2 for filters, *_ in layers)
        encoder = Encoder(images, layers, draw(st.integers(0, len(hidden))), normalised)
        inputs = encoder.pixels + draw(st.sampled_from([0, 1, 40]))
    cell = draw(st.sampled_from([None, "gru", "lstm"] if encoder else ["gru", "lstm"]))
    activation, norm = draw(st.sampled_from(sorted(reference.ACTIVATIONS))), draw(st.booleans()) and 2 not in hidden
    return NetworkSpec(inputs, hidden, draw(widths), activation, 0, norm, encoder, cell, draw(widths) if cell else 0)


def randomised(spec, rng):
    flat = spec.initial_weights(rng, 1.0)
    return flat + rng.normal(0, 0.05, spec.size).astype(np.float32)


@settings(max_examples=80)
@given(spec=specs(), seed=st.integers(0, 99))
def test_kernel(spec, seed):
    rng = np.random.default_rng(seed)
    flat, x = randomised(spec, rng), rng.normal(size=(4, spec.inputs)).astype(np.float32)
    shift, scale = (rng.uniform(0.5, 1, spec.inputs).astype(np.float32) for _ in range(2))
    shift.flags.writeable = scale.flags.writeable = False
    stored, follows = rng.normal(size=(4, spec.memory_size)), np.array([False, True, True, False])
    trace = spec.trace(flat, InputScaling(shift, scale, 1.5), x, 1, stored, follows, hidden=True)
    memory = None
    for row, scaled in enumerate(((x - shift) * scale).clip(-1.5, 1.5)):
        before = memory if follows[row] else stored[row, None]
        outputs, hidden, memory = reference.forward(spec, flat, scaled[None], before)
        for found, expected in zip(trace, (outputs, hidden, before, memory), strict=True):
            np.testing.assert_allclose(found[row], expected[0], atol=1e-4)


@given(spec=specs(), seed=st.integers(0, 99))
def test_graph(spec, seed):
    rng = np.random.default_rng(seed)
    flat, x = randomised(spec, rng), rng.normal(size=(3, 2, spec.inputs)).astype(np.float32)
    starts, stored = rng.random((3, 2)) < 0.3, rng.normal(size=(3, 2, spec.memory_size)).astype(np.float32)
    past = graph.Past(starts.astype(np.float32), stored.reshape(6, spec.memory_size))
    outputs = graph.forward(spec, graph.unflatten(spec, flat), x.reshape(6, -1), past).numpy()
    np.testing.assert_allclose(outputs.reshape(3, 2, -1), reference.unroll(spec, flat, x, starts, stored), atol=1e-4)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def frames_of(space, **arguments):
    return actor_of(fastrl.Policy(space, spaces.Discrete(2), hidden=(), **arguments)).frames


@given(old=st.tuples(st.integers(3, 7), st.integers(3, 7)), new=st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_resizing_averages_areas_and_keeps_height_and_width_apart(old, new):
    pixels = np.random.default_rng(0).integers(256, size=(*old, 3), dtype=np.uint8)
    fine = pixels.repeat(new[0], axis=0).repeat(new[1], axis=1)
    expected = fine.reshape(new[0], old[0], new[1], old[1], 3).mean(axis=(1, 3))
    resized = frames_of(image(*old, 3), image_size=new, frame_stack=2, channel_axis="last").first(pixels.reshape(1, -1))
    assert resized.dtype == np.uint8
    np.testing.assert_array_equal(resized.reshape(*new, 6)[..., 3:], np.rint(expected))


def test_frames_are_stacked_oldest_first_and_the_rest_follows():
    space = spaces.Tuple([spaces.Box(0, 9, (1,)), image(2, 3, 4), spaces.Discrete(2)])  # Channels first.
    frames, pictures = frames_of(space, frame_stack=3), np.arange(72).reshape(3, 2, 3, 4)
    rows = [np.concatenate([[7], picture.ravel(), [0, 1]])[None] for picture in pictures]
    stacked = frames.first(rows[0])
    for newest, shown in enumerate([[0, 0, 0], [0, 0, 1], [0, 1, 2]]):
        stacked = frames.following(stacked, rows[newest]) if newest else stacked
        expected = np.concatenate(pictures[shown]).transpose(1, 2, 0)
        assert stacked[0].tolist() == [*expected.ravel(), 7, 0, 1]


def test_cnn_policy_without_convolutions():
    space = spaces.Dict({"picture": image(6, 5, 3), "speeds": spaces.Box(-9, 9, (4,))})
    policy = fastrl.Policy(
        space,
        spaces.Discrete(7),
        hidden=(20, 15, 10, 10),
        activation="relu",
        join_after=2,
        value_head=True,
        orthogonal_init=True,
    )
    w = {name: part.astype(float) for name, part in policy.named_weights.items()}
    matrices = [w["l0/w"], w["l1/w"], w["l2/w"], w["l3/w"], w["out/w"][:, :7], w["out/w"][:, 7:]]
    assert [matrix.shape for matrix in matrices] == [(90, 20), (20, 15), (19, 10), (10, 10), (10, 7), (10, 1)]
    assert len(policy.weights) == sum(matrix.size + matrix.shape[1] for matrix in matrices)
    for matrix, gain in zip(matrices, [*[2**0.5] * 4, 0.01, 1], strict=True):
        np.testing.assert_allclose(matrix.T @ matrix / gain**2, np.eye(matrix.shape[1]), atol=1e-5)

    rng = np.random.default_rng(0)
    seen = {"picture": rng.integers(256, size=(9, 6, 5, 3), dtype=np.uint8), "speeds": rng.normal(size=(9, 4))}
    x = np.maximum(np.maximum(seen["picture"].reshape(9, -1) / 255 @ matrices[0], 0) @ matrices[1], 0)
    hidden = np.maximum(np.maximum(np.hstack([x, seen["speeds"]]) @ matrices[2], 0) @ matrices[3], 0)
    found = policy.query(seen, ["action", "value", "log_prob", "hidden"], rng=rng)
    np.testing.assert_allclose(found["hidden"], hidden, atol=1e-5)
    np.testing.assert_allclose(found["value"], (hidden @ matrices[5])[:, 0], atol=1e-5)
    expected = reference.Categorical(hidden @ matrices[4], [7]).log_prob(found["action"][:, None])
    np.testing.assert_allclose(found["log_prob"], expected, atol=1e-5)


def test_pixels_are_divided_by_255_whatever_the_statistics():
    space = spaces.Tuple([image(2, 2), spaces.Box(-9, 9, (1,))])
    policy = fastrl.Policy(space, spaces.Discrete(2), convolutions="").with_observation_stats([3] * 5, [2] * 5)
    assert policy.observation_mean.tolist() == [0, 0, 0, 0, 3]
    assert policy.observation_std.tolist() == [255, 255, 255, 255, 2]


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (spaces.Box(0, 1, (64,)), {"convolutions": "4:3:1"}, "one image"),
        (image(8, 8), {"convolutions": "4:3:1:-1"}, "padding in convolutions must be at least 0"),
        (image(8, 8), {"convolutions": "4:3:1:sane"}, "did you mean 'same'"),
        (image(8, 8), {"convolutions": "4:3:1:1:1"}, "filters, size, stride"),
        (image(8, 8), {"convolutions": "4:3:1:999999"}, "memory"),
        (image(8, 8), {"convolutions": "nature"}, "4x4 filter does not fit its 1x1"),
        (image(8, 8), {"convolutions": "4:3"}, "filters, size, stride"),
        (image(8, 8), {"convolutions": "large"}, "filters, size, stride"),
        (image(8, 8), {"convolutions": 3}, "filters, size, stride"),
        (image(8, 8), {"convolutions": [(4, 3, 0)]}, "at least 1"),
        (image(8, 8), {"join_after": 3}, "join_after=3"),
        (image(8, 8), {"image_size": 4}, "height, width"),
        (image(8, 8), {"image_size": (10**6, 10**6)}, "memory"),
        (image(8, 8), {"frame_stack": 0}, "frame_stack"),
        (image(8, 8), {"recurrent": "grus"}, "did you mean 'gru'"),
        (image(8, 8), {"recurrent": "gru", "recurrent_size": 0}, "recurrent_size"),
        (image(8, 8), {"recurrent": "gru", "recurrent_size": 10**7}, "memory"),
    ],
)
def test_impossible_architectures_are_refused(space, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.Policy(space, spaces.Discrete(2), **arguments)


@pytest.mark.parametrize("chance", [0, 0.002, 0.3])
def test_threads_keep_a_chain_of_rows_together(chance):
    rng = np.random.default_rng(0)
    actor = actor_of(fastrl.Policy(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,)), recurrent="gru"))
    rows = rng.normal(size=(1000, 3)).astype(np.float32)
    stored = rng.normal(size=(1000, actor.spec.memory_size))
    follows = rng.random(1000) >= chance
    alone, shared = (actor.spec.trace(actor.weights, actor.scaling, rows, n, stored, follows) for n in (1, 5))
    np.testing.assert_equal(shared, alone)
