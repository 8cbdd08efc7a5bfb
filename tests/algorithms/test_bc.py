import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.algorithms import bc
from fastrl.algorithms.bc import held_out
from tests.storage.demonstrations.files import WRITERS
from tests.tasks.off_policy import Masked
from tests.tasks.perception import catch, catch_demonstrations, recall
from tests.toy_envs import Sampler
from tests.training.support import assert_same_run, iterate

# Tests share these shapes, and so their compiled updates.
SMALL = {"hidden": (16,), "batch_size": 32, "gradient_steps": 100, "learning_rate": "linear:0.03,0.001"}
PLANE = spaces.Box(-1, 1, (2,))
POINTS = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype(np.float32)
SIGNS = (POINTS > 0).astype(int)


def small(env, demonstrations, **settings):
    return fastrl.BC(env, demonstrations=demonstrations, preset=False, **SMALL | settings)


def on_plane(space, actions, **settings):
    return small(Sampler(PLANE, space), fastrl.Demonstrations(POINTS, actions, lengths=[20] * 20), **settings)


def cartpole_steps():
    return fastrl.Demonstrations(np.tile(POINTS, 2), SIGNS[:, 0], lengths=[20] * 20)


@pytest.mark.parametrize(
    ("space", "actions", "head"),
    [
        (spaces.Discrete(3, start=-1), SIGNS.sum(axis=1) - 1, None),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), SIGNS * [1, 2] + [5, 0], None),
        (spaces.MultiBinary(2), SIGNS, None),
        (spaces.Box(2, 10, (2, 1)), 6 + 3 * POINTS[..., None], None),
        (spaces.Box(-np.inf, np.inf, (2,)), 3 * POINTS, None),
        (spaces.Box(2, 10, (2,)), 6 + 3 * POINTS, "tanh_gaussian"),
        (spaces.Box(2, 10, (2,)), 2.0 + 8 * SIGNS, "uniform:3"),
    ],
)
def test_every_action_space_is_cloned_in_the_kernel(space, actions, head):
    agent = on_plane(space, actions, action_head=head).learn(600)
    assert np.isclose(agent.policy.act(POINTS), actions, atol=0.2).mean() > 0.95
    assert (agent.steps, agent.updates, agent.runner, len(agent.episodes)) == (600, 600, "kernel", 0)


def test_the_losses_are_those_of_the_training_and_the_held_out_episodes():
    actions = 6 + 3 * POINTS * np.repeat(np.arange(20) / 20, 20)[:, None]
    agent = on_plane(spaces.Box(2, 10, (2,)), actions, learning_rate=1e-12, validation_split=0.2).learn(100)
    errors = ((agent.policy.act(POINTS) - actions) / 4) ** 2
    is_held_out = held_out(np.full(20, 20), 0.2, agent.run.rng("validation"))
    assert agent.history[0]["validation_loss"] == pytest.approx(errors[is_held_out].mean(), rel=1e-4)
    assert agent.history[0]["cloning_loss"] == pytest.approx(errors[~is_held_out].mean(), rel=1e-4)
    assert agent.history[0]["epochs"] == 10
    np.testing.assert_allclose(agent.policy.observation_mean, POINTS[~is_held_out].mean(axis=0), atol=1e-6)


def test_held_out_steps_are_not_learned_from():
    def trained(actions):
        return on_plane(spaces.MultiBinary(2), actions).learn(100)

    agent = trained(SIGNS)
    spoilt = trained(SIGNS ^ held_out(np.full(20, 20), 0.1, agent.run.rng("validation"))[:, None])
    np.testing.assert_array_equal(spoilt.policy.weights, agent.policy.weights)
    assert spoilt.history[0]["validation_loss"] > 10 * agent.history[0]["validation_loss"]
    assert "validation_loss" not in on_plane(spaces.MultiBinary(2), SIGNS, validation_split=0).learn(1).history[0]


def test_whole_episodes_are_held_out_or_else_the_last_steps():
    rng = np.random.default_rng(0)
    assert sorted(held_out(np.full(10, 3), 0.2, rng).reshape(10, 3).sum(axis=1)) == [0] * 8 + [3] * 2
    assert held_out(np.array([3, 7]), 0.2, rng).tolist() == [False] * 8 + [True] * 2
    assert held_out(np.array([2]), 0.99, rng).tolist() == [False, True]
    assert not held_out(np.array([1]), 0, rng).any()


def test_a_recurrent_policy_learns_to_remember():
    cues = np.random.default_rng(0).integers(2, size=40)
    observations = np.zeros((40, 6, 2))
    observations[:, 0, 0] = 2 * cues - 1
    observations[:, 5, 1] = 1
    demos = fastrl.Demonstrations(observations.reshape(-1, 2), cues.repeat(6), lengths=[6] * 40)
    agent = small(recall(), demos, recurrent="gru", recurrent_size=4, sequence_length=4).learn(300)
    assert fastrl.evaluate(agent.policy, recall(), episodes=20).mean == 1
    assert agent.history[-1]["validation_loss"] < 0.02


def test_it_learns_from_stacked_images_in_several_tables(plain_graphs, monkeypatch):
    monkeypatch.setattr(bc, "BYTES_PER_TABLE", 50 * 32 * 4 * 208)
    agent = small(catch(), catch_demonstrations(150), frame_stack=2, hidden=(32,)).learn(1000)
    assert fastrl.evaluate(agent.policy, catch(), episodes=50).mean > 0.8
    assert agent.updates == 1000


def test_masks_leave_the_forbidden_choices_out_of_the_likelihood(tmp_path):
    policy = fastrl.Policy(Masked.observation_space, Masked.action_space)
    demos = fastrl.record_demonstrations(policy, Masked, episodes=20, deterministic=False)
    small(Masked, demos, learning_rate=1e-12).save(tmp_path / "agent.h5")
    loss = fastrl.load(tmp_path / "agent.h5", env=Masked).learn(1).history[0]["validation_loss"]
    assert loss == pytest.approx((np.log(3) + np.log(2)) / 2, abs=0.03)
    wrong = fastrl.Demonstrations(demos.observations, np.full(40, 2), extras=demos.extras)
    with pytest.raises(ValueError, match="action in row 1 is one that its mask forbids"):
        small(Masked, wrong)


def test_the_policy_may_see_fewer_parts_than_were_recorded():
    env = Sampler(spaces.Dict(seen=PLANE, secret=spaces.Discrete(2)), spaces.MultiBinary(2))
    demos = fastrl.Demonstrations({"seen": POINTS, "secret": SIGNS[:, 0]}, SIGNS, lengths=[20] * 20)
    agent = small(env, demos, policy_keys=["seen"]).learn(100)
    assert (agent.policy.act({"seen": POINTS}) == SIGNS).mean() > 0.95


@pytest.mark.parametrize("write", WRITERS)
def test_it_reads_every_layout_and_resumes_exactly_without_the_file(write, tmp_path):
    agent = iterate(small("CartPole-v1", write(tmp_path / "steps"), total_steps=1000), 1)
    agent.save(tmp_path / "agent.h5")
    (tmp_path / "steps").unlink()
    assert_same_run(iterate(agent, 1), iterate(fastrl.load(tmp_path / "agent.h5"), 1))


def test_evaluations_play_the_environment_and_ppo_can_go_on():
    agent = small("CartPole-v1", cartpole_steps(), eval_every=200, eval_episodes=2).learn(200)
    assert np.isfinite([row["eval_return"] for row in agent.history]).tolist() == [False, True]
    later = fastrl.PPO("CartPole-v1", preset=False, initial_policy=agent.best_policy)
    np.testing.assert_array_equal(later.policy.weights, agent.policy.weights)


def test_a_loss_term_counts_unless_it_reads_what_is_missing():
    def term(function):
        return {"loss_terms": [fastrl.LossTerm("own", function, 100)]}

    calm = term(lambda policy, batch: policy(batch.perturbed(0.1))[:, 0] ** 2)
    actions = on_plane(PLANE, POINTS, **calm).learn(300).policy.act(POINTS)
    assert np.abs(actions[:, 0]).max() < 0.1 < 0.4 < actions[:, 1].std()
    with pytest.raises(ValueError, match="BC's batches have no rewards"):
        on_plane(PLANE, POINTS, **term(lambda policy, batch: policy(batch.observations)[:, 0] * batch.rewards))


@pytest.mark.parametrize(
    ("env", "demonstrations", "settings", "message"),
    [
        ("CartPole-v1", None, {}, "BC needs demonstrations="),
        ("Pendulum-v1", cartpole_steps(), {}, "do not fit the environment"),
        ("CartPole-v1", cartpole_steps(), {"validation_split": 1}, "below 1"),
        ("CartPole-v1", cartpole_steps(), {"action_head": "tanh"}, "needs a Box action space"),
        ("CartPole-v1", fastrl.Demonstrations(np.zeros((1, 4)), [0]), {}, "a single step cannot be split"),
    ],
)
def test_what_cannot_work_is_refused(env, demonstrations, settings, message):
    with pytest.raises(ValueError, match=message):
        small(gymnasium.make(env), demonstrations, **settings)
