import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import fastrl
from fastrl.policies.policy import actor_of
from tests.algorithms.off_policy import NO_UPDATES, set_outputs, stored
from tests.references import off_policy as reference
from tests.tasks import off_policy as tasks
from tests.toy_envs import Counter, aim

GRID = np.linspace(-1, 1, 21)[:, None]
BEST = 2 + 3 * GRID
QUICK = {"gamma": 0.5, "learning_starts": 256, "preset": "plain"}


class Steered(Counter):
    """A Counter with continuous actions, which it remembers."""

    def __init__(self, length):
        super().__init__(length)
        self.action_space, self.actions = spaces.Box(np.float32([0, -2]), np.float32([1, 6])), []

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


def noise_alone(env, steps, **options):
    """The actions of an actor that always says 0, as (T, N, A)."""
    agent = fastrl.DDPG(env, train_every=steps, **NO_UPDATES, **options)
    set_outputs(agent, "actor", [0])
    agent.replay.warm_up.pretrained = True
    return stored(agent.learn(steps))["action"].reshape(-1, agent.settings.num_envs, *agent.policy.action_space.shape)


@pytest.fixture(scope="module")
def trained():
    return fastrl.DDPG(aim(), action_noise_std=0.5, **QUICK).learn(2500)


@pytest.mark.parametrize("algorithm", ["DDPG", "TD3", "SAC"])
def test_learns_the_best_action_within_uneven_bounds(algorithm):
    agent = getattr(fastrl, algorithm)(aim(), **QUICK).learn(2000)
    assert abs(agent.policy.act(GRID) - BEST).mean() < 0.2  # The best constant action is 1.6 away.


def test_q_scores_the_actions_supplied(trained):
    for miss in (-1, 0, 1):
        actions = BEST + miss
        # Later steps miss by little, since the actor is good, so they add almost nothing.
        assert abs(trained.q_values(GRID, actions) + miss**2).mean() < 0.2
    assert trained.q_values([0.5], [3.5]).shape == ()
    with pytest.raises(ValueError, match="actions have shape"):
        trained.q_values(GRID, BEST[:, 0])


def test_q_is_for_the_clean_action_whatever_the_noise(trained):
    clean, q = trained.act(GRID, return_q=True)
    noisy, q_beside_noise = trained.act(GRID, rng=np.random.default_rng(0), return_q=True)
    assert abs(noisy - clean).mean() > 0.5
    assert_array_equal(clean, trained.policy.act(GRID))
    assert_array_equal(q_beside_noise, q)
    assert_allclose(trained.q_values(GRID), q, atol=1e-5)


def test_warm_up_and_noisy_actions_share_one_scale_and_stay_in_bounds():
    env = Steered(5)
    agent = fastrl.DDPG(env, action_noise_std=3, param_noise=True, train_every=500, **NO_UPDATES).learn(500)
    agent.replay.warm_up.pretrained = True
    unit = stored(agent.learn(500))["action"]
    assert all(env.action_space.contains(action) for action in env.actions)
    assert_allclose(env.actions, [0.5, 2] + unit * [0.5, 4], atol=1e-6)
    assert_allclose(unit[:500].std(0), 3**-0.5, atol=0.04)
    assert (abs(unit[500:]) == 1).mean() > 0.5


def test_gaussian_noise_is_drawn_for_each_environment_and_step():
    noise = noise_alone(aim(), 10_000, num_envs=2, action_noise_std=0.2)[:, :, 0]
    assert_allclose(noise.std(0), 0.2, rtol=0.05)
    assert abs(np.corrcoef([noise[1:, 0], noise[1:, 1], noise[:-1, 0]]) - np.eye(3)).max() < 0.05


def test_ornstein_uhlenbeck_noise_follows_its_equation_and_restarts_with_each_episode():
    noise = noise_alone(aim(8), 16_000, num_envs=2, action_noise="ou", action_noise_std=0.2, ou_theta=1, ou_dt=0.25)
    episodes = noise.reshape(-1, 8, 2).swapaxes(1, 2).reshape(-1, 8)
    innovations = np.column_stack([episodes[:, 0], episodes[:, 1:] - 0.75 * episodes[:, :-1]]) / (0.2 * 0.5)
    assert abs(np.cov(innovations.T) - np.eye(8)).max() < 0.1


def test_only_the_environment_that_ends_gets_new_noise():
    lengths = iter([2, 100])
    agent = fastrl.DDPG(
        lambda: Steered(next(lengths)),
        num_envs=2,
        train_every=4,
        param_noise=True,
        action_noise="ou",
        action_noise_std=1e-9,
        ou_theta=0,
        **NO_UPDATES,
    )
    agent.replay.warm_up.pretrained = True
    state = agent.learn(4).explorer.state_dict()
    agent.explorer.load_state_dict(state | {"actions": np.full((2, 2), 0.5)})
    after = agent.learn(4).explorer.state_dict()
    assert_allclose(after["actions"], [[0, 0], [0.5, 0.5]], atol=1e-6)
    assert (after["weights"] == state["weights"]).all(axis=1).tolist() == [False, True]


def test_the_kernel_acts_with_the_stored_perturbation():
    options = {"param_noise": True, "action_noise": None, "normalize_observations": False, "layer_norm": True}
    agent = fastrl.DDPG(aim(8), train_every=3, **options, **NO_UPDATES)
    agent.replay.warm_up.pretrained = True
    rows, noise = stored(agent.learn(6)), agent.explorer.state_dict()
    weights = agent.policy.weights + noise["sigma"] * noise["weights"][0]
    assert_allclose(
        rows["action"], np.tanh(reference.outputs(actor_of(agent.policy).spec, weights, rows["obs"])), atol=1e-4
    )


def test_parameter_noise_adapts_until_actions_change_by_the_target():
    options = {"param_noise": True, "param_noise_target": 0.1, "param_noise_adapt_every": 2, "action_noise": None}
    agent = fastrl.DDPG(aim(), **options, **QUICK).learn(1500)
    noisy = agent.act(np.broadcast_to(GRID, (20, 21, 1)), rng=np.random.default_rng(0))
    assert np.sqrt(np.mean(((noisy - agent.act(GRID)) / 4) ** 2)) == pytest.approx(0.1, rel=0.35)


def test_sac_tunes_its_entropy_to_the_target():
    agent = fastrl.SAC(aim(), target_entropy=-0.5, learning_rate=3e-3, **QUICK).learn(2500)
    assert agent.history[-1]["entropy"] == pytest.approx(-0.5, abs=0.1)
    fixed = fastrl.SAC(aim(), tune_entropy=False, entropy_coef=0.3, **QUICK).learn(320)
    assert fixed.history[-1]["entropy_coef"] == pytest.approx(0.3, rel=1e-5)


def test_cloning_fits_the_actor_and_training_starts_from_it():
    agent = fastrl.DDPG(aim(), action_noise=None, **NO_UPDATES)
    observations = np.random.default_rng(0).uniform(-1, 1, (500, 1))
    losses = agent.clone_behavior(observations, 2 + 3 * observations, epochs=40)
    assert losses.shape == (40,)
    assert losses[-1] < losses[0] / 50
    assert abs(agent.policy.act(GRID) - BEST).mean() < 0.1
    assert agent.learn(64).history[-1]["episode_return"] > -0.5  # Random actions earn -67.


@pytest.mark.parametrize("actions", [BEST[1:], BEST * np.nan, BEST[:, 0]])
def test_bad_demonstrations_change_nothing(actions):
    agent = fastrl.DDPG(aim())
    policy = agent.policy
    with pytest.raises(ValueError, match="actions"):
        agent.clone_behavior(GRID, actions)
    assert agent.policy is policy


def test_replay_holds_the_experts_advice_for_both_states():
    agent = fastrl.DDPG(aim(), num_envs=2, expert=lambda x: (2 + 3 * x, 10 * x[0]), **NO_UPDATES)
    rows = stored(agent.learn(64))
    for seen in (rows["obs"], rows["next_obs"]):
        assert_allclose(seen, seen[:, :1] * [1, 0.75, 10], atol=1e-6)


def test_a_saved_expert_gives_its_action_and_value_and_travels_with_the_policy(trained, tmp_path):
    trained.save(tmp_path / "expert.h5")
    agent = fastrl.DDPG(aim(), expert=tmp_path / "expert.h5", **QUICK).learn(640)
    seen = stored(agent)["obs"]
    action, q = trained.act(seen[:, :1], return_q=True)
    assert_allclose(seen[:, 1:], np.column_stack([(action - 2) / 4, q]), atol=1e-5)
    agent.save(tmp_path / "guided.h5")
    (tmp_path / "expert.h5").unlink()
    policy = fastrl.load_policy(tmp_path / "guided.h5")
    assert_array_equal(policy.act(GRID), agent.policy.act(GRID))
    assert fastrl.evaluate(policy, aim(), episodes=12).mean > -2  # The best constant action earns -24.
    assert fastrl.load(tmp_path / "guided.h5", env=aim()).learn(64).steps == 704


def test_a_function_as_expert_must_be_given_again(tmp_path):
    def expert(observation):
        return 2 + 3 * observation

    agent = fastrl.DDPG(aim(), expert=expert, **QUICK).learn(640)
    agent.save(tmp_path / "a.h5")
    policy = fastrl.load_policy(tmp_path / "a.h5")
    for attempt in (
        lambda: policy.act([0]),
        lambda: fastrl.evaluate(policy, aim()),
        lambda: fastrl.load(tmp_path / "a.h5", env=aim()),
    ):
        with pytest.raises(ValueError, match=r"with_expert.*expert=expert"):
            attempt()
    assert_array_equal(policy.with_expert(expert).act(GRID), agent.policy.act(GRID))
    misled = policy.with_expert(lambda observation: 2 - 3 * observation)
    assert fastrl.evaluate(misled, aim()).mean < 5 * fastrl.evaluate(policy.with_expert(expert), aim()).mean


@pytest.mark.parametrize("answer", [[1, 2, 3], ([1], [2, 3]), [np.nan], ([1], np.inf)])
def test_bad_advice_is_refused(answer):
    with pytest.raises(ValueError, match="expert"):
        fastrl.DDPG(aim(), expert=lambda _: answer).learn(1)


def test_an_expert_for_another_task_is_refused(trained):
    with pytest.raises(ValueError, match="observation space"):
        fastrl.SAC("Pendulum-v1", expert=trained)


def test_the_joint_critic_learns_the_payoff_while_each_player_sees_only_its_own_part():
    agent = fastrl.DDPG(tasks.TwoPlayers, players=2, action_noise_std=0.5, param_noise=True).learn(3000)
    error, payoff = tasks.payoff_errors(agent)
    assert error < 0.15
    assert payoff > -0.03  # Random play earns -0.83, and the best constant actions -0.17.
    actions = agent.act((np.full_like(GRID, 0.3), GRID))
    assert np.ptp(actions[:, 0]) == 0
    assert np.ptp(actions[:, 1]) > 0.7


@pytest.mark.parametrize(
    ("options", "message"), [({"players": 3}, "first axis"), ({"players": 2, "layer_norm": True}, "layer_norm")]
)
def test_players_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fastrl.TD3(tasks.TwoPlayers, **options)
