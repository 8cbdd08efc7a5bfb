"""policy.step and policy.query."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import fastrl
from fastrl._base import seeds
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.populations import unperturbed
from tests.references import networks as reference
from tests.tasks.perception import catch

VECTORS = spaces.Box(-np.inf, np.inf, (3,))


def random_policy(observations, actions, **arguments):
    policy = fastrl.Policy(observations, actions, hidden=(5,), **arguments)
    return policy.with_weights(np.random.default_rng(0).normal(0, 0.5, len(policy.weights)))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_step_carries_the_state_and_starts_flagged_rows_afresh(cell):
    policy, rng = random_policy(VECTORS, VECTORS, recurrent=cell, recurrent_size=4), np.random.default_rng(1)
    spec, x, starts = actor_of(policy).spec, rng.normal(size=(6, 3, 3)), rng.random((6, 3)) < 0.3
    expected = reference.unroll(spec, policy.weights, x, starts, np.zeros((6, 3, spec.memory_size)))
    state = alone = None
    for t in range(6):
        before, kept = state, np.copy(state)
        actions, state = policy.step(x[t], state, episode_start=starts[t])
        action, alone = policy.step(x[t, 1], alone, episode_start=starts[t, 1])
        np.testing.assert_allclose(actions, expected[t], atol=1e-5)
        np.testing.assert_equal((action, alone, before), (actions[1], state[1], kept))
        np.testing.assert_array_equal(
            policy.query(x[t], "state", state=before, episode_start=starts[t])["state"], state
        )


def test_any_policy_can_step():
    policy = random_policy(VECTORS, VECTORS)
    action, state = policy.step([1, 2, 3])
    assert (action.tolist(), state.shape) == (policy.act([1, 2, 3]).tolist(), (0,))
    assert policy.step([1, 2, 3], state)[0].tolist() == action.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.act(np.zeros(3)), "policy.step"),
        (lambda policy: policy.step(np.zeros(3), np.zeros(5)), r"state has shape \(5,\), expected \(4,\)"),
        (lambda policy: policy.step(np.zeros((2, 3)), np.zeros(4)), "state has shape"),
        (lambda policy: policy.step(np.zeros(3), np.full(4, np.nan)), "finite"),
        (lambda policy: policy.step(np.zeros((2, 3)), episode_start=[True]), "episode_start"),
        (lambda policy: policy.query(np.zeros(3), ["hiden"]), "did you mean 'hidden'"),
        (lambda policy: policy.query(np.zeros(3), None), "outputs must be"),
        (lambda policy: policy.query(np.zeros(3), "value"), "value_head"),
        (lambda policy: policy.query(np.zeros(3), "hidden", dropout=0.5), "dropout"),
        (lambda policy: policy.query(np.zeros(3), "hidden", action=0), "action applies"),
        (lambda policy: policy.query(np.zeros(3), "prob", action=2), "not in"),
        (lambda policy: policy.query(np.zeros((2, 3)), "prob", action=[0]), "shape"),
        (lambda policy: policy.query(np.zeros(3), "prob", mask=[0, 0]), "forbids every action"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(random_policy(VECTORS, spaces.Discrete(2), recurrent="gru", recurrent_size=4))


def test_query_of_masked_choices():
    policy = random_policy(VECTORS, spaces.MultiDiscrete([2, 3], start=[5, -1]), value_head=True)
    x, mask = np.random.default_rng(1).normal(size=(3, 3)), np.array([1, 1, 1, 0, 1], bool)
    outputs, hidden, _ = reference.forward(actor_of(policy).spec, policy.weights, x)
    expected, actions = reference.Categorical(outputs, [2, 3], mask), np.array([[5, -1], [6, 1], [6, 0]])
    found = policy.query(x, ["value", "hidden", "prob", "log_prob", "entropy"], action=actions, mask=mask)
    assert list(found) == ["value", "hidden", "prob", "log_prob", "entropy"]
    log_prob = expected.log_prob(actions - [5, -1])
    for value, truth in zip(
        found.values(), [outputs[:, -1], hidden, np.exp(log_prob), log_prob, expected.entropy()], strict=True
    ):
        np.testing.assert_allclose(value, truth, atol=1e-5)
    assert found["prob"][2] == 0
    drawn = policy.query(x, "action", rng=np.random.default_rng(2), mask=mask)["action"]
    np.testing.assert_array_equal(drawn, policy.act(x, rng=np.random.default_rng(2), mask=mask))
    assert np.shape(policy.query(x[0], "value")["value"]) == ()


def test_densities_are_over_the_environments_actions():
    policy = random_policy(
        VECTORS, spaces.Box(-2, 6, (1,)), action_head="scaled", initial_log_std=0, clip_actions=False
    )
    expected = stats.norm(policy.act(np.ones(3))[0], 4 * np.exp(policy.named_weights["log_std"][0]))
    found = policy.query(np.ones(3), ["prob", "entropy"], action=[7.5])
    assert found == pytest.approx({"prob": expected.pdf(7.5), "entropy": expected.entropy()}, rel=1e-5)
    with pytest.raises(ValueError, match="Gaussian"):
        random_policy(VECTORS, VECTORS).query(np.ones(3), "prob")


def test_binned_actions_must_be_bins():
    policy = random_policy(VECTORS, spaces.Box(0, 1, (1,)), action_head="uniform:4")
    bins = np.linspace(0, 1, 4, dtype=np.float32)[:, None]
    assert policy.query(np.ones((4, 3)), "prob", action=bins)["prob"].sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="none of the policy's"):
        policy.query(np.ones(3), "prob", action=[0.5])


def assert_acts_as_step_does(policy, batches, raw):
    """The batches' log-probabilities and memories are those of policy.step on the raw observations."""
    state, size = None, actor_of(policy).spec.memory_size
    for batch in batches:
        for t, valid in enumerate(batch.valid):
            actions, starts = batch.samples[t, :, 0] + policy.action_space.start, batch.episode_steps[t] == 0
            found = policy.query(
                raw(batch.observations[t]), ["log_prob", "state"], action=actions, state=state, episode_start=starts
            )
            if state is not None:
                np.testing.assert_array_equal(batch.memories[t, valid], (state[:, :size] * ~starts[:, None])[valid])
            state = found["state"]
            np.testing.assert_allclose(batch.log_probs[t, valid], found["log_prob"][valid], atol=1e-5)
            np.testing.assert_array_equal(batch.next_memories[t, valid], state[valid, :size])


@pytest.mark.parametrize("kind", ["compiled", "gymnasium", "next-step"])
def test_engines_carry_memory_across_batches_and_reset_it_with_episodes(kind):
    source = (
        EnvSource(gymnasium.make_vec("CartPole-v1", 3, "sync"))
        if kind == "next-step"
        else EnvSource("CartPole-v1", engine=kind)
    )
    engine = open_engine(source, 3, 0, 1)
    policy = random_policy(*engine.spaces, recurrent="lstm", recurrent_size=4)
    batches = [engine.collect(actor_of(policy), 20)[0] for _ in range(3)]
    assert sum(batch.terminated.sum() for batch in batches) > 2
    assert_acts_as_step_does(policy, batches, lambda rows: rows)
    population = unperturbed(actor_of(policy), seeds.streams(np.random.default_rng(0), 5, 2))
    assert_acts_as_step_does(policy, [engine.record(actor_of(policy), population, 15)[0]], lambda rows: rows)


@pytest.mark.parametrize("kind", ["compiled", "next-step"])
def test_engines_stack_frames_as_step_does(kind):
    engine = open_engine(EnvSource(CATCH if kind == "compiled" else fastrl.make_vec(CATCH, 2)), 2, 0, 1, stepped=True)
    policy = random_policy(*engine.spaces, convolutions="3:4:3", frame_stack=3)
    batches = [engine.collect(actor_of(policy), 13)[0] for _ in range(2)]
    assert_acts_as_step_does(policy, batches, lambda rows: rows.reshape(-1, 10, 10, 3)[..., -1])
    ended = batches[0].terminated
    balls = (batches[0].next_observations[ended].reshape(-1, 10, 10, 3) == 255).any(axis=2).argmax(axis=1)
    assert balls.tolist() == [[7, 8, 9]] * 2  # The successor is the episode's own, not the next one's first.


CATCH = catch()


def test_a_saved_policy_keeps_its_architecture_and_acts_without_tensorflow(tmp_path, run_python):
    space = spaces.Dict({"angle": VECTORS, "view": spaces.Box(0, 255, (8, 6, 3), np.uint8)})
    shape = {"convolutions": "3:2:1", "image_size": (4, 3), "frame_stack": 2, "join_after": 1, "value_head": True}
    policy = random_policy(space, VECTORS, recurrent="gru", recurrent_size=4, **shape)
    policy.save(tmp_path / "policy.h5")
    seen = {"angle": [1, 2, 3], "view": np.arange(144).reshape(8, 6, 3).tolist()}
    script = f"""
        import sys, fastrl
        policy = fastrl.load_policy("policy.h5")
        print(policy.step({seen}, policy.step({seen})[1])[0], "tensorflow" in sys.modules)
    """
    assert run_python(script) == f"{policy.step(seen, policy.step(seen)[1])[0]} False"
