"""Policies whose actions are Dicts and Tuples, against NumPy."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl._ext.heads import shake_rows
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ActionCodec
from fastrl.policies.policy import actor_of
from tests.references import networks as reference
from tests.tasks.mixed import nested_actions

SEEN = spaces.Box(-1, 1, (2,))
SPACE = nested_actions()
COUNTS = (2, 2, 2, 3, 3)  # The bits and the entries in "hands", and then "tool". "aim" and the grip follow.
CENTER, RADIUS = np.array([1, 0, 0]), np.array([1, 4, 1])
MASK = {
    "tool": np.int8([1, 0, 1]),
    "aim": None,
    "hands": (np.int8([1, 2]), None, (np.int8([1, 1]), np.int8([0, 1, 1]))),
}
ALLOWED = np.array([0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 1], bool)
FIXTURE = Path(__file__).parents[1] / "storage" / "fixtures" / "policy-action-parts-format2.h5"

LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[0, 1], [-2, 7]]),
        spaces.MultiBinary((2, 1)),
        spaces.Box(np.float32([0, 3]), np.float32([0.1, 3])),
        spaces.Box(-2, 2, (1, 2), np.float64),
        spaces.Box(0, 5, (1,), np.uint8),
    ]
)


def containers(inner):
    named = st.dictionaries(st.sampled_from("zyab"), inner, min_size=1, max_size=3)
    return st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple) | named.map(lambda d: spaces.Dict([*d.items()]))


def random_policy(space=SPACE, seed=0, **arguments):
    arguments = {"hidden": (4,), "action_head": "scaled", "initial_log_std": 0.0} | arguments
    policy = fastrl.Policy(SEEN, space, **arguments)
    return policy.with_weights(np.random.default_rng(seed).normal(0, 0.7, len(policy.weights)))


def observations(count):
    return np.random.default_rng(1).uniform(-1, 1, (count, 2)).astype(np.float32)


def outputs_of(policy, seen):
    return reference.forward(actor_of(policy).spec, policy.weights, seen.astype(float))[0]


def samples_of(actions):
    bits, grip, entries = actions["hands"]
    boxes = (np.column_stack([actions["aim"], grip[:, 0]]) - CENTER) / RADIUS
    return np.column_stack([bits, entries - [-1, 5], actions["tool"] - 1, boxes])


@given(containers(st.recursive(LEAVES, containers, max_leaves=4)))
def test_actions_belong_to_any_space(space):
    policy = random_policy(space)
    seen = observations(3)
    codec = ActionCodec(space)
    for rng in (None, np.random.default_rng(0)):
        batch = policy.act(seen, rng=rng)
        assert all(action in space for action in iterate(batch_space(space, 3), batch))
        assert policy.act(seen[0], rng=rng) in space
    rows = codec.encode(policy.act(seen), (3,))
    assert_allclose(codec.encode(policy.act(seen[1]), ()), rows[1:2], atol=1e-6)
    assert_array_equal(codec.encode(policy.act(seen.reshape(3, 1, 2)), (3, 1)), rows)


def test_the_kernel_draws_from_the_reference_distribution():
    policy = random_policy(clip_actions=False)
    seen = observations(1).repeat(20_000, axis=0)
    expected = reference.Product(outputs_of(policy, seen), COUNTS, policy.weights[-3:], ALLOWED)
    actor = actor_of(policy)
    masks = MaskCodec(SPACE).rows("mask", MASK, (len(seen),))
    acts = actor.act(
        seen, masks, np.random.default_rng(0).integers(2**63, size=len(seen), dtype=np.uint64), actor.new_workspace()
    )
    assert_allclose(acts.log_probs, expected.log_prob(acts.samples), atol=1e-4)
    assert_allclose(samples_of(ActionCodec(SPACE).decode(acts.actions, (len(seen),))), acts.samples, atol=1e-5)
    for entry, group in enumerate(expected.choices.groups):
        shares = np.bincount(acts.samples[:, entry].astype(int), minlength=COUNTS[entry]) / len(seen)
        assert_allclose(shares, np.exp(group[0]), atol=0.015)
        assert_array_equal(shares == 0, np.isinf(group[0]))
    noise = (acts.samples[:, 5:] - expected.normal.mean) / expected.normal.std
    assert_allclose(np.cov(noise.T), np.eye(3), atol=0.04)
    assert_allclose(noise.mean(axis=0), 0, atol=0.03)


def test_queries_give_the_references_likelihood_in_the_environments_units():
    policy = random_policy(value_head=True)
    seen = observations(6)
    expected = reference.Product(outputs_of(policy, seen), COUNTS, policy.weights[-3:], ALLOWED)
    actions = policy.act(seen, rng=np.random.default_rng(0), mask=MASK)
    found = policy.query(seen, ["log_prob", "entropy"], action=actions, mask=MASK)
    assert_allclose(found["log_prob"], expected.log_prob(samples_of(actions)) - np.log(4), atol=1e-4)
    assert_allclose(found["entropy"], expected.entropy() + np.log(4), atol=1e-5)
    assert not policy.query(seen, "prob", action=actions | {"tool": np.full(6, 2)}, mask=MASK)["prob"].any()


@pytest.mark.parametrize("head", ["continuous", "scaled", "tanh", "tanh_gaussian", "uniform:3"])
@pytest.mark.parametrize("clip", [True, False])
def test_each_part_acts_as_it_would_alone(head, clip):
    whole = random_policy(action_head=head, clip_actions=clip, hidden=())
    seen = 3 * observations(50)
    actions = whole.act(seen, mask=MASK)
    scores = outputs_of(whole, seen)
    likeliest = [group.argmax(axis=1) for group in reference.log_softmaxes(scores, COUNTS, ALLOWED)]
    assert_array_equal(samples_of(actions)[:, :5], np.column_stack(likeliest))

    box = spaces.Box(np.float32([0, -4, -1]), np.float32([2, 4, 1]))
    parts = [part[..., 12:] if name != "log_std" else part for name, part in whole.named_weights.items()]
    alone = random_policy(box, action_head=head, clip_actions=clip, hidden=())
    alone = alone.with_weights(np.concatenate(parts, axis=None))
    assert_allclose(np.column_stack([actions["aim"], actions["hands"][1][:, 0]]), alone.act(seen), atol=1e-5)
    if head != "tanh":
        seen = seen / 30
        drawn = whole.act(seen, rng=np.random.default_rng(0), mask=MASK)
        of_choices = reference.Categorical(outputs_of(whole, seen), COUNTS, ALLOWED).log_prob(samples_of(drawn))
        of_boxes = alone.query(seen, "log_prob", action=np.column_stack([drawn["aim"], drawn["hands"][1][:, 0]]))
        found = whole.query(seen, "log_prob", action=drawn, mask=MASK)
        assert_allclose(found["log_prob"], of_choices + of_boxes["log_prob"], atol=1e-4)


def test_a_squashed_part_draws_with_its_own_deviation():
    policy = random_policy(action_head="tanh_gaussian", hidden=())
    log_stds = np.array([-1.0, -2.0, -3.0])
    policy = policy.with_weights(np.concatenate([np.zeros(2 * 18 + 15), log_stds]))
    drawn = samples_of(policy.act(observations(4000), rng=np.random.default_rng(0)))
    assert_allclose(np.log(np.arctanh(drawn[:, 5:]).std(axis=0)), log_stds, atol=0.05)


@pytest.mark.parametrize("head", ["scaled", "uniform:3"])
def test_action_noise_moves_only_the_boxes_and_keeps_their_bounds(head):
    policy = random_policy(action_head=head)
    before = ActionCodec(SPACE).encode(policy.act(observations(200)), (200,))
    after = before.copy()
    shake_rows(actor_of(policy).head, 50.0, np.arange(200, dtype=np.uint64), after)
    assert_array_equal(after[:, :5], before[:, :5])
    assert_array_equal([after[:, 5:].min(axis=0), after[:, 5:].max(axis=0)], [CENTER - RADIUS, CENTER + RADIUS])


FLAT = [1, 0, 1, 0, 1, 1, 1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("space", "mask", "shape"),
    [
        (SPACE, MASK, ()),
        (SPACE, MASK, (2,)),
        (SPACE, FLAT, ()),
        (SPACE, tuple(FLAT), (2,)),
        (SPACE, [FLAT, FLAT], (2,)),
        (nested_actions(reverse=True), FLAT[3:] + FLAT[:3], ()),
        (SPACE, {"hands": FLAT[3:], "tool": [FLAT[:3], FLAT[:3]]}, (2,)),
        (SPACE, {"hands": [FLAT[3:7], FLAT[7:]], "tool": FLAT[:3]}, ()),
        (SPACE, MaskCodec(SPACE).by_part(np.stack([ALLOWED, ALLOWED]), (2,)), (2,)),
    ],
)
def test_every_form_of_a_mask_means_the_same(space, mask, shape):
    assert MaskCodec(space).rows("mask", mask, shape).tolist() == [ALLOWED.tolist()] * int(np.prod(shape))


def test_a_mask_allows_what_gymnasium_samples_with_it():
    space = nested_actions()
    space.seed(0)
    drawn = [ActionCodec(space).encode(space.sample(mask=MASK), ())[0, :5] - [0, 0, -1, 5, 1] for _ in range(50)]
    assert np.flatnonzero(ALLOWED).tolist() == np.unique(np.add(drawn, [0, 2, 4, 6, 9])).tolist()
    assert MaskCodec(SPACE).rows("mask", {"tool": [0, 1, 0]}, ()).tolist() == [[True] * 9 + [False, True, False]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"tool": [0, 0, 0]}, r"forbids every action, by leaving action\['tool'\] no choice"),
        ({"hands": (None, None, ([1, 1], [0, 0, 0]))}, r"leaving action\['hands'\]\[2\] no choice"),
        ({"tol": [1, 1, 1]}, r"parts among \['tool', 'aim', 'hands'\]; got the parts \['tol'\]"),
        ({"aim": [1, 0]}, r"mask.*\['aim'\] needs a Discrete"),
        ({"tool": [1, 1]}, r"\['tool'\] has shape \(2,\), expected \(3,\)"),
        ({"tool": [1, 2, 1]}, "only 0 and 1"),
        ({"hands": (None,)}, "a tuple of 3 parts"),
        ([1, 1, 1], r"has shape \(3,\), expected \(12,\)"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused_also_in_an_observation(mask, message):
    with pytest.raises(ValueError, match=message):
        random_policy().act(np.zeros(2), mask=mask)
    with pytest.raises(ValueError, match=message):
        fastrl.Policy(spaces.Dict(x=SEEN), SPACE).act({"x": np.zeros(2), "action_mask": mask})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"more": 1}, "must be a dict of the parts"),
        ({"tool": 0}, r"actions\['tool'\] hold 0, which is not in Discrete"),
        ({"hands": np.zeros(3)}, r"actions\['hands'\] must be a tuple of 3 parts"),
        ({"aim": [1.0]}, r"actions\['aim'\] have shape \(1,\)"),
    ],
)
def test_a_wrong_action_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        random_policy().query(np.zeros(2), "prob", action=SPACE.sample() | changes)


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (spaces.Dict(a=spaces.Discrete(2)), {"action_head": "uniform:3"}, "needs a Box"),
        (spaces.Tuple([SEEN, spaces.Box(0, np.inf)]), {"action_head": "uniform:3"}, "bounds must be finite"),
        (spaces.Tuple([SEEN, spaces.Box(0, np.inf)]), {"action_head": "tanh"}, "need finite bounds"),
        (SPACE, {"action_head": "tanh", "guided": True}, "needs Box actions"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(space, arguments, message):
    with pytest.raises(ValueError, match=message):
        fastrl.Policy(SEEN, space, **arguments)


def test_the_order_of_a_dict_does_not_matter_and_stored_policies_act_the_same(tmp_path):
    policy = random_policy()
    policy.save(tmp_path / "policy.h5")
    turned = random_policy(nested_actions(reverse=True))
    others = turned, fastrl.load_policy(tmp_path / "policy.h5"), fastrl.load_policy(FIXTURE)
    seen = observations(4)
    for other in (*others, pickle.loads(pickle.dumps(policy))):
        actions = other.act(seen, rng=np.random.default_rng(0))
        assert list(actions) == list(other.action_space.keys())
        assert_array_equal(samples_of(actions), samples_of(policy.act(seen, rng=np.random.default_rng(0))))
