"""What a policy makes of images and boards: which parts, which axes, and which scale."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.policies.policy import actor_of

pytestmark = pytest.mark.filterwarnings("error")
MOVES = spaces.Discrete(3)


def box(*shape, high=255, low=0, dtype=np.uint8):
    return spaces.Box(low, high, shape, dtype)


def plain(space, **arguments):
    """Its "hidden" output is what its network gets."""
    return fastrl.Policy(space, MOVES, **{"hidden": (), "convolutions": ""} | arguments)


def seen_by(policy, *observations):
    state = None
    for observation in observations:
        found = policy.query(observation, ["hidden", "state"], state=state)
        state = found["state"]
    return found["hidden"]


def shapes_of(policy):
    return actor_of(policy).spec.encoder.images


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((84, 84), (84, 84, 1)),
        ((210, 160, 3), (210, 160, 3)),
        ((3, 210, 160), (210, 160, 3)),
        ((4, 84, 84), (84, 84, 4)),
        ((4, 84, 84, 3), (84, 84, 12)),
        ((4, 3, 84, 84), (84, 84, 12)),
        ((3, 3, 2), (3, 3, 2)),
        ((6, 7, 2), (6, 7, 2)),
        ((19, 19, 17), (19, 19, 17)),
    ],
)
def test_usual_shapes_need_no_setting(shape, read):
    assert shapes_of(plain(box(*shape))) == (read,)


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((8, 8, 20), (8, 8, 20)),
        ((8, 8, 111), (8, 8, 111)),
        ((20, 8, 8), (8, 8, 20)),
        ((8, 8, 8), (8, 8, 8)),
        ((6, 7, 8), (7, 8, 6)),
    ],
)
def test_a_doubtful_axis_is_reported_until_it_is_given(shape, read):
    with pytest.warns(UserWarning, match=f"read as {read[2]} channels of {read[0]}x{read[1]}.*channel_axis"):
        assert shapes_of(plain(box(*shape))) == (read,)
    assert shapes_of(plain(box(*shape), channel_axis="last")) == shapes_of(plain(box(*shape), channel_axis=-1))
    assert shapes_of(plain(box(*shape), channel_axis="last")) == (shape,)
    assert shapes_of(plain(box(*shape), channel_axis="first")) == ((*shape[1:], shape[0]),)


@pytest.mark.parametrize(
    ("space", "scale"),
    [
        (box(3, 3, 2, high=1), 1),
        (box(3, 3, 2, high=1, dtype=np.int8), 1),
        (box(3, 3, 2, high=1, dtype=bool), 1),
        (spaces.MultiBinary((3, 3, 2)), 1),
        (box(3, 3, 2, low=-2, high=1, dtype=np.int8), 2),
        (box(3, 3, 2, high=1, dtype=np.float64), 1),
        (box(3, 3, 2, dtype=np.float32), 255),
        (box(3, 3, 2), 255),
        (box(3, 3, 2, high=np.tile([1, 100], (3, 3, 1))), [1, 100]),
    ],
)
def test_each_channel_is_divided_by_its_bound_whatever_the_statistics(space, scale):
    policy = plain(space).with_observation_stats(np.full(18, 3), np.full(18, 7))
    space.seed(0)
    board = space.sample()
    np.testing.assert_allclose(seen_by(policy, board), (board / scale).ravel(), rtol=1e-6)


def test_channels_without_bounds_pool_their_pixels_statistics():
    depths = np.random.default_rng(0).normal([50, -3], [20, 1], (100, 3, 3, 2)) + np.arange(3)[:, None]
    unbounded = plain(box(3, 3, 2, low=-np.inf, high=np.inf, dtype=np.float32))
    for policy in unbounded, plain(box(3, 3, 2, low=-999, high=999, dtype=np.float32), image_scale="statistics"):
        policy = policy.with_observation_stats(depths.mean(axis=0), depths.std(axis=0), clip=None)
        expected = (depths - depths.mean(axis=(0, 1, 2))) / depths.std(axis=(0, 1, 2))
        np.testing.assert_allclose(seen_by(policy, depths), expected.reshape(100, 18), atol=1e-5)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(policy)).observation_std, policy.observation_std)


def test_frames_at_the_wrong_end_and_an_idle_axis_are_reported():
    with pytest.warns(UserWarning, match="read as 84 frames of 3 channels of 84x4"):
        plain(box(84, 84, 4, 3))
    with pytest.warns(UserWarning, match="channel_axis does nothing"):
        plain(box(8, 8), channel_axis="first")


@given(
    shapes=st.lists(st.lists(st.integers(1, 4), min_size=2, max_size=4), min_size=1, max_size=3),
    axis=st.sampled_from(["first", "last"]),
    dtype=st.sampled_from([np.uint8, np.int8, np.float32]),
    count=st.integers(1, 3),
    halved=st.booleans(),
)
def test_images_are_moved_resized_and_stacked_as_numpy_does_it(shapes, axis, dtype, count, halved):
    """Each pixel is repeated down the rows, so that halving the height is exact."""
    rng = np.random.default_rng(0)
    low = 0 if dtype == np.uint8 else -5
    episode = [{"between": rng.integers(2)} for _ in range(3)]
    parts = {}
    expected = []
    for key, shape in zip("acd", shapes, strict=False):
        height, width, colours, frames = (*shape, 1, 1)[:4] if not halved else (2, 3, *shape[2:], 1, 1)[:4]
        pixels = rng.integers(low, 6, (3, frames, height, width, colours)).astype(dtype)
        shown = pixels.repeat(1 + halved, axis=2)
        shown = shown.transpose(0, 1, 4, 2, 3) if axis == "first" and len(shape) > 2 else shown
        shown = {2: shown[:, 0, ..., 0], 3: shown[:, 0], 4: shown}[len(shape)]
        parts[key] = box(*shown.shape[1:], low=low, high=5, dtype=dtype)
        for step, image in zip(episode, shown, strict=True):
            step[key] = image
        expected.append(np.concatenate(np.concatenate(pixels[-count:]), axis=-1).ravel() / 5)
    space = spaces.Dict({**parts, "between": spaces.Discrete(2)})
    size = (2, 3) if halved else None
    axis = axis if max(map(len, shapes)) > 2 else None
    policy = plain(space, image_keys=list(parts), channel_axis=axis, frame_stack=count, image_size=size)
    expected.append(np.eye(2)[episode[-1]["between"]])
    np.testing.assert_allclose(seen_by(policy, *episode), np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_one_stone_survives_resizing(dtype):
    board = np.zeros((4, 4), dtype)
    board[0, 1] = 1
    found = seen_by(plain(box(4, 4, high=1, dtype=dtype), image_size=(2, 2)), board)
    np.testing.assert_allclose(found, [0.25, 0, 0, 0], atol=1 / 255)


def test_which_parts_are_images():
    floats = {"high": 1, "dtype": np.float32}
    mask = box(8, 8, high=1, dtype=np.int8)
    parts = {"action_mask": mask, "depth": box(8, 8, **floats), "front": box(8, 8, 3), "rear": box(3, 6, 6)}
    space = spaces.Dict({**parts, "joints": box(4, 7, **floats)})
    assert shapes_of(plain(space)) == ((8, 8, 1), (8, 8, 3), (6, 6, 3))
    assert shapes_of(plain(space, image_keys=["rear", "joints"])) == ((4, 7, 1), (6, 6, 3))
    assert shapes_of(plain(spaces.Dict(action_mask=mask, grid=box(5, 5, **floats)))) == ((5, 5, 1),)


@pytest.mark.parametrize("layers", ["2:3:1,2:3:1", "2:3:2,2:2:1", "2:3:2:same,2:3:1", "2:7:1:1"])
def test_a_board_beside_a_camera_is_an_image_if_the_convolutions_fit_it(layers):
    def beside_camera(side):
        return plain(spaces.Tuple([box(8, 8), spaces.MultiBinary((side, side, 2))]), convolutions=layers)

    assert shapes_of(beside_camera(5)) == ((8, 8, 1), (5, 5, 2))
    with pytest.warns(UserWarning, match=r"observation\[1\] is read as a vector.*image_keys"):
        assert shapes_of(beside_camera(4)) == ((8, 8, 1),)


def test_settings_for_each_image_follow_the_order_of_their_keys():
    space = spaces.Dict(a=box(2, 2, 3), b=box(2, 2, 3))
    policy = plain(space, image_keys=["b", "a"], channel_axis="first,last", image_scale=(10, "bounds"))
    assert shapes_of(policy) == ((2, 2, 3), (2, 3, 2))
    assert policy.observation_std.tolist() == [255] * 12 + [10] * 12


def test_padding_keeps_a_small_board_from_shrinking():
    board = box(3, 3, 2, high=1, dtype=np.int8)
    for layers in ("4:3:1:same,5:3:1:1", [(4, 3, 1, 1), (5, 3, 1, "same")]):
        assert plain(board, convolutions=layers).named_weights["out/w"].shape == (45, 3)
    with pytest.raises(ValueError, match="'5:3:1:same'"):
        plain(board, convolutions="4:3:1,5:3:1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"channel_axis": "middle"}, "unknown channel_axis"),
        ({"channel_axis": 1}, "unknown channel_axis"),
        ({"channel_axis": []}, "unknown channel_axis"),
        ({"channel_axis": "first,last"}, r"one for each of \['board'\]"),
        ({"image_scale": 0}, "image_scale must be at least"),
        ({"image_scale": "nan"}, "image_scale must be finite"),
        ({"image_scale": "bound"}, "did you mean 'bounds'"),
        ({"image_keys": "bord"}, "did you mean 'board'"),
        ({"image_keys": "turn"}, "image_keys names 'turn'"),
        ({"keys": "turn"}, "at least one image"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plain(spaces.Dict(board=box(3, 3, 2), turn=spaces.Discrete(2)), **arguments)


def test_a_file_holds_the_readings_and_damaged_ones_are_refused(tmp_path):
    space = spaces.Dict(a=box(8, 8, 20, high=1), b=spaces.Discrete(2), c=box(2, 5, 5, low=-3, high=3, dtype=np.int8))
    with pytest.warns(UserWarning, match="channel_axis"):
        policy = plain(space, convolutions="2:3:2:same", frame_stack=2)
    path = tmp_path / "policy.h5"
    policy.save(path)
    episode = [space.sample() for _ in range(2)]
    np.testing.assert_array_equal(seen_by(fastrl.load_policy(path), *episode), seen_by(policy, *episode))

    tree = read_tree(path, ["policy"])
    first, last = tree["policy"]["architecture"]["images"]
    assert (first, last) == ([0, False, [1]], [2, True, [3]])
    wrong = [3, True, [3]], [1, True, [3]], [2, 1, [3]], [2, True, []], [2, True, [1, 2, 3]], [2, True, [-1]], first, 7
    for damaged in wrong:
        tree["policy"]["architecture"]["images"] = [first, damaged]
        write_tree(path, "policy", tree)
        with pytest.raises(fastrl.FileFormatError):
            fastrl.load_policy(path)


def test_text_is_left_out_with_a_warning():
    space = spaces.Dict(
        view=spaces.Dict(label=spaces.Text(3), at=spaces.Discrete(2)), words=spaces.Dict(a=spaces.Text(3))
    )
    with pytest.warns(UserWarning, match=r"leaves out observation\['words'\] and observation\['view'\]\['label'\]"):
        policy = fastrl.Policy(space, MOVES)
    assert policy.observation_space == spaces.Dict(view=spaces.Dict(at=spaces.Discrete(2)))
    assert policy.act(space.sample()) in MOVES
    with pytest.raises(TypeError, match="observations must be"):
        fastrl.Policy(space["words"], MOVES)
