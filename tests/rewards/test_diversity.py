import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.cli import main
from fastrl.networks.spec import NetworkSpec
from fastrl.rewards import Diversity
from tests.references import networks as reference
from tests.rewards.support import TINY, assert_resumes_exactly, started, steps_to
from tests.toy_envs import Sampler
from tests.training.support import SMALL, iterate

PRIOR = (0.75, 0.25)


def labelled(rows, labels, **arrays):
    return steps_to(rows, extras={"policies": np.array(labels)}, **arrays)


def with_weights(source, rng, deviation):
    state = source.state_dict()
    state["network"]["weights"][:] = rng.normal(0, deviation, len(state["network"]["weights"]))
    source.load_state_dict(state)
    return state["network"]["weights"]


def test_the_reward_is_zero_where_q_is_p_and_never_above_minus_log_p():
    rng, source = np.random.default_rng(0), started(Diversity(policies=2, prior=PRIOR, hidden=(4,)), 3)
    steps = labelled(rng.normal(size=(50, 3)), labels := rng.integers(2, size=50))
    np.testing.assert_allclose(source.score(steps), 0, atol=1e-7)
    with_weights(source, rng, 100)
    room = -np.log(PRIOR)[labels] - source.score(steps)
    assert room.min() == 0
    assert 1000 < room.max() < np.inf


def test_classify_agrees_with_the_reference_for_any_labels():
    rng, source = np.random.default_rng(0), started(Diversity(policies=3, hidden=(4,)), 2)
    weights, rows = with_weights(source, rng, 1), rng.normal(size=(5, 2))
    logits = reference.forward(NetworkSpec(2, (4,), 3, "lrelu"), weights, (rows - rows.mean(0)) / rows.std(0))[0]
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    found = source.classify(labelled(rows, [0] * 5), labels=[2] * 5)
    expected = {"logits": logits, "probs": probs, "prob": probs[:, 2], "cross_entropy": -np.log(probs[:, 2])}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(source.score(labelled(rows, [1] * 5)), np.log(3 * probs[:, 1]), atol=1e-5)
    assert source.classify(steps_to(rows)).keys() == {"logits", "probs"}
    with pytest.raises(ValueError, match="5 policies below 3"):
        source.classify(steps_to(rows), labels=[0, 1, 2, 3, 0])
    with pytest.raises(ValueError, match=r"fastrl\.Diverse"):
        source.score(steps_to(rows))


def test_policies_that_look_alike_stay_at_the_prior_however_many_steps_each_took(eager):
    source = started(Diversity(policies=2, prior=PRIOR, hidden=()), 1)
    metrics = source.train(labelled(np.ones((6, 1)), [0, 1, 1, 1, 1, 1]))
    assert metrics == pytest.approx({"loss": -np.dot(PRIOR, np.log(PRIOR)), "accuracy": 0.75})
    np.testing.assert_allclose(source.state_dict()["network"]["moments"], 0, atol=1e-7)  # No gradient.


def test_the_last_rewarded_frame_lasts_across_batches_but_not_episodes(eager):
    source = started(Diversity(policies=2, last_rewarded=True, hidden=()), 1)
    arrays = {"envs": np.array([0, 0, 0, 0, 1, 1]), "rewards": np.array([0, 1, -1, 0, 2, 0])}
    ended = np.arange(6) == 2
    first = labelled(np.arange(1.0, 7)[:, None], [0] * 6, episode_steps=[0, 1, 2, 0, 0, 1], truncated=ended, **arrays)
    assert source._inputs(first)[0].T.tolist() == [[1, 2, 3, 4, 5, 6], [0, 2, 2, 0, 5, 5]]
    source.train(first)
    later = labelled([[7], [8], [9]], [0] * 3, envs=[0, 1, 1], episode_steps=[1, 2, 0])
    (restored := started(dataclasses.replace(source), 1)).load_state_dict(source.state_dict())
    assert restored._inputs(later)[0][:, 1].tolist() == [0, 5, 0]


def test_an_image_is_its_newest_frame_over_255_beside_the_last_rewarded_one():
    source = Diversity(policies=2, last_rewarded=True, hidden=())
    started(source, 9, image_shape=(2, 2, 2), frame_stack=2)
    rows = np.array([[9, 1, 9, 2, 9, 3, 9, 4, 50], [1, 5, 2, 6, 3, 7, 4, 8, 60]], np.uint8)
    weights = with_weights(source, np.random.default_rng(0), 1)
    pixels = np.array([[1, 1, 2, 2, 3, 3, 4, 4], [5, 1, 6, 2, 7, 3, 8, 4]]) / 255
    expected = np.hstack([pixels, [[-1, 0], [1, 0]]]) @ weights[:-2].reshape(10, 2) + weights[-2:]
    np.testing.assert_allclose(source.classify(steps_to(rows, rewards=[1, 0]))["logits"], expected, atol=1e-5)


def test_a_large_image_gets_the_originals_network():
    shapes = started(Diversity(policies=5), 84 * 84 * 4, image_shape=(84, 84, 4), frame_stack=4)._spec.shapes
    expected = [(8, 8, 1, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512), (512, 512), (512, 5)]
    assert [shape for name, shape in shapes.items() if name.endswith("/w")] == expected


def test_a_set_trains_on_stacked_images_in_gymnasium(eager):
    def env():
        return Sampler(spaces.Box(0, 255, (4, 4), np.uint8), spaces.Discrete(2))

    images = {"frame_stack": 2, "diversity_convolutions": "2:3:1", "diversity_hidden": ()}
    agent = fastrl.Diverse(env, policies=2, diversity_last_rewarded=True, **images, **TINY)
    before = agent.reward_sources["diversity"].state_dict()["network"]["weights"]
    assert iterate(agent, 1).steps == 32
    assert agent.history[0]["diversity/loss"] == pytest.approx(np.log(2))
    assert (agent.reward_sources["diversity"].state_dict()["network"]["weights"] != before).any()


def test_two_policies_part_ways_and_resume_exactly(tmp_path):
    def new_agent():
        options = {"use_env_rewards": False, "learning_rate": 0.01, "diversity_learning_rate": 0.01}
        return fastrl.Diverse("MultiGoal-v0", policies=2, gamma=0.9, **options, **SMALL["PPO"])

    agent, ends = iterate(assert_resumes_exactly(new_agent, tmp_path / "agent", 3, 3), 150), []
    for policy in agent.policies:
        env = gymnasium.make("MultiGoal-v0", goal=(3, 3))
        observation = env.reset(seed=0)[0]
        for _ in range(30):
            observation = env.step(policy.act(observation))[0]
        ends.append(observation)
    assert np.linalg.norm(ends[0] - ends[1]) > 2  # Untrained ones stay within 0.1 of each other.
    assert np.mean([row["diversity/accuracy"] for row in agent.history[-20:]]) > 0.85


def test_command_line(tmp_path, capsys, eager):
    flags = "--policies 2 --hidden 4 --num-envs 1 --rollout-steps 8 --epochs 1 --diversity-prior 0.75,0.25 --quiet"
    main([*f"train diverse CartPole-v1 {flags} --total-steps 16 --eval-episodes 1 --out".split(), str(tmp_path)])
    assert "task 1: return" in capsys.readouterr().out
    assert fastrl.load(tmp_path).settings.diversity_prior == PRIOR


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": 1}, "policies must be at least 2"),
        ({"policies": 2, "diversity_prior": (1, 0)}, "must be above 0"),
        ({"policies": 2, "diversity_prior": (0.5, 0.6)}, "add up to 1"),
        ({"policies": 3, "diversity_prior": PRIOR}, "each of 3 policies"),
        ({"diversity_prior": "even"}, "a probability for each"),
        ({"diversity_convolutions": "nature"}, "sees images"),
        ({"env": gymnasium.make("CartPole-v1")}, "a factory"),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastrl.Diverse(**{"env": "CartPole-v1"} | settings)


def test_a_prior_for_each_step():
    source = started(Diversity(policies=2, hidden=(4,)), 1)  # q starts at a half for each.
    steps = labelled(np.zeros((2, 1)), [0, 1])
    expected = np.log([0.5 / 0.25, 0.5 / 0.1])
    np.testing.assert_allclose(source.score(steps, priors=[0.25, 0.1]), expected, rtol=1e-6)
    with_extras = dataclasses.replace(steps, extras={**steps.extras, "priors": np.array([[0.25, 0.75], [0.9, 0.1]])})
    np.testing.assert_allclose(source.score(with_extras), expected, rtol=1e-6)
    for priors in ([0.5, 0], [0.5], [[0.5, 0.6], [0.5, 0.5]], [0.5, np.nan]):
        with pytest.raises(ValueError, match="priors must"):
            source.score(steps, priors=priors)


def test_labels_apart_from_the_acting_policy_and_steps_without_one():
    source = started(Diversity(policies=2, hidden=(4,), learning_rate=0.05, epochs=40), 1)
    rows = np.array([[-1.0], [1.0], [1.0], [1.0]])
    steps = labelled(rows, [0, 1, 1, 1])
    source.train(steps, labels=[1, 0, -1, -1])
    assert (source.classify(steps)["probs"][:2].argmax(axis=1) == [1, 0]).all()
    assert (source.score(steps) < -1).all()  # The reward is still that of the policy which acted.
    assert source.train(dataclasses.replace(steps, extras={"labels": np.array([1, 0, -1, -1])}))["accuracy"] == 1
