import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base import seeds
from fastrl._ext.rollout import Population
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.episodes import play_pairs
from fastrl.rollouts.populations import unperturbed
from tests.training.support import assert_same_run, iterate, small_es

UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


def _reset(state, obs, rng):
    obs[0] = 1.0


def _step(state, action, obs, rng):
    state[0] += 1
    return action[0] + 0.2 * state[0] - 0.5, state[0] >= (5 if action[0] > 0 else 3)


def ramp(actions=UNBOUNDED):
    """A constant action a earns a - 0.3, a - 0.1, ... for five steps if it is positive, and else for three."""
    box = spaces.Box(0, 1, (1,))
    return fastrl.CompiledEnv(
        _reset, _step, initial_state=[0], observation_space=box, action_space=actions, max_episode_steps=9
    )


def ramp_rewards(action):
    return action + 0.2 * np.arange(1, 6 if action > 0 else 4) - 0.5


def average_ranks(x):
    return ((x[..., None] > x.ravel()).sum(-1) + ((x[..., None] == x.ravel()).sum(-1) - 1) / 2) / (x.size - 1) - 0.5


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
@pytest.mark.parametrize(("top", "bonus"), [(None, 0.0), (3, 0.25)])
@pytest.mark.parametrize("transform", ["centered_rank", "standardized", "sign", "centered_sign_rank"])
def test_a_step_follows_its_formula(transform, top, bonus, engine):
    plain = {"hidden": (), "normalize_observations": False, "optimizer": "sgd", "momentum": 0, "weight_decay": 0}
    options = {"return_transform": transform, "top_directions": top, "survival_bonus": bonus, "engine": engine}
    agent = small_es(ramp(), population=16, sigma=0.3, learning_rate=0.1, **plain, **options)
    table, theta = fastrl.NoiseTable(100_000), agent.policy.weights
    noise = np.array([table.get(at, 2) for at in table.sample_offsets(seeds.generator(0, "generation", 0), 8, 2)])
    rewards = [[ramp_rewards((theta + side * 0.3 * each).sum()) for side in (1, -1)] for each in noise]
    each_step = np.sign if "sign" in transform else np.asarray
    scores = np.array([[each_step(episode - bonus).sum() for episode in pair] for pair in rewards])
    kept = sorted(range(8), key=lambda pair: -scores[pair].max())[:top]
    scores = scores[kept]
    u = average_ranks(scores) if "rank" in transform else scores if transform == "sign" else scores / scores.std()
    expected = theta + 0.1 * (u[:, 0] - u[:, 1]) @ noise[kept] / u.size
    np.testing.assert_allclose(iterate(agent, 1).policy.weights, expected, atol=1e-6)
    with_bonus = np.mean([episode.sum() for pair in rewards for episode in pair])
    assert agent.history[-1]["episode_return"] == pytest.approx(with_bonus, abs=1e-5)


def test_equal_returns_standardize_to_no_step():
    agent = iterate(small_es("Pendulum-v1", sigma=1e-30, population=2, return_transform="standardized"), 1)
    assert agent.history[-1]["gradient_norm"] == 0


@pytest.mark.parametrize("quota", [0, 150, 151, 777, 3000])
def test_a_quota_takes_the_first_pairs_that_meet_it(quota):
    engine = open_engine(EnvSource("CartPole-v1"), 1, 0, 1)
    actor, table = actor_of(fastrl.Policy(*engine.spaces, hidden=(8,))), fastrl.NoiseTable(100_000)
    rng = np.random.default_rng(0)
    offsets, streams = table.sample_offsets(rng, 800, actor.spec.size), seeds.streams(rng, 800, 2)
    own, taken = (offsets, np.ones(800, np.float32), streams, rng.random(800) < 0.1), [0]

    def draw(pairs):
        taken.append(taken[-1] + 2 * pairs)
        return Population(actor.weights, table, *(array[taken[-2] : taken[-1]] for array in own))

    everyone = engine.play(actor, Population(actor.weights, table, *own), False)[0]
    count = next(n for n in range(4, 800, 2) if everyone.lengths[:n].sum() >= quota)
    members, outcomes, _ = play_pairs(engine, actor, draw, 2, quota)
    np.testing.assert_array_equal(members.offsets, offsets[:count])
    np.testing.assert_array_equal(outcomes.returns, everyone.returns[:count])
    np.testing.assert_array_equal(outcomes.means, everyone.means[: own[3][:count].sum()])


EVERY_OPTION = {"min_steps": 3000, "episode_cutoff": "adaptive:20,0.5,1.5", "action_noise_std": 0.1}
EVERY_OPTION |= {"noiseless_episodes": 2, "top_directions": 3, "observation_stats_rate": 0.3}


def test_options_resume_exactly_whatever_the_threads(tmp_path):
    unbroken = iterate(small_es("Pendulum-v1", threads=1, **EVERY_OPTION), 4)
    iterate(small_es("Pendulum-v1", threads=2, **EVERY_OPTION), 2).save(tmp_path / "es.h5")
    assert_same_run(iterate(fastrl.load(tmp_path / "es.h5", threads=1), 2), unbroken)
    assert unbroken.history[0]["steps"] == 3000


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_the_cutoff_grows_and_spares_noiseless_episodes(engine):
    agent = iterate(small_es("Pendulum-v1", engine=engine, episode_cutoff="adaptive:35,1,2.5", noiseless_episodes=1), 4)
    assert [row["episode_cutoff"] for row in agent.history] == [35, 87, 217, 217]
    assert agent.steps == 8 * (35 + 87 + 200 + 200)
    assert {row["noiseless_length"] for row in agent.history} == {200}


def test_the_cutoff_needs_its_share():
    def cutoffs(share):
        agent = small_es(ramp(), hidden=(), sigma=1.0, episode_cutoff=f"adaptive:4,{share},2")
        return [row["episode_cutoff"] for row in iterate(agent, 2).history]

    assert (cutoffs(0.5), cutoffs(0.51)) == ([4, 8], [4, 4])  # One of each pair acts positively.


def test_noiseless_episodes_play_the_center_and_change_nothing():
    settings = {"hidden": (), "action_noise_std": 1.0, "normalize_observations": False}
    agent = small_es(ramp(), noiseless_episodes=3, **settings)
    expected = ramp_rewards(agent.policy.weights.sum()).sum()
    assert iterate(agent, 1).history[0]["noiseless_return"] == pytest.approx(expected, abs=1e-6)
    without = iterate(small_es(ramp(), **settings), 1)
    assert (agent.steps, agent.policy.weights.tolist()) == (without.steps, without.policy.weights.tolist())


@pytest.mark.parametrize("head", ["continuous", "uniform:3"])
def test_action_noise_is_normal_within_bounds_and_alike_in_both_engines(head):
    env = ramp(spaces.Box(-1, 1, (1,)))
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(), action_head=head)
    actor = actor_of(policy.with_weights([0, 0] if head == "continuous" else [0, 0, 0, 0, 1, 0]))
    population = unperturbed(actor, seeds.streams(np.random.default_rng(0), 2000, 2))
    engines = [open_engine(EnvSource(env), 100, 0, 1, stepped=stepped) for stepped in (False, True)]

    def actions(engine, std):
        return engine.play(actor, population._replace(action_noise=std, max_steps=1), False)[0].returns + 0.3

    np.testing.assert_allclose([actions(engines[0], 0.1).mean(), actions(engines[0], 0.1).std()], [0, 0.1], atol=0.007)
    wide = actions(engines[0], 2.0)
    np.testing.assert_allclose([wide.min(), wide.max()], [-1, 1])
    np.testing.assert_allclose(actions(engines[1], 2.0), wide, atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_noise_std": 0.1}, "Box"),
        ({"top_directions": 5}, "4 pairs"),
        ({"return_transform": "rank"}, "centered_rank"),
        ({"momentum": 1}, "momentum"),
        ({"noiseless_episodes": 10**14}, "at most 1000000"),
        *(({"episode_cutoff": f"adaptive:{text}"}, "episode_cutoff") for text in ("5,1", "0,1,2", "5,2,2", "5,1,1.1")),
        *(({"episode_cutoff": text}, "episode_cutoff") for text in ("", "adaptive:5,1,inf", "adaptive:5,nan,2")),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(ValueError, match=message):
        small_es(**settings)


class Sized(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space = spaces.Box(-1, 1, (observations,))
        self.action_space = spaces.Box(-1, 1, (actions,)) if isinstance(actions, int) else actions


def smaller(actions=2, **options):
    env, rng = Sized(3, actions), np.random.default_rng(0)
    policy = fastrl.Policy(env.observation_space, env.action_space, hidden=(4, 5), **options)
    return policy.with_weights(rng.normal(size=len(policy.weights))).with_observation_stats([1, 2, 3], [4, 5, 6])


@pytest.mark.parametrize("head", ["continuous", "uniform:3"])
def test_a_grown_policy_holds_the_smaller_in_its_corners(head, tmp_path):
    old = smaller(action_head=head)
    old.save(tmp_path / "old.h5")
    larger = {"env": Sized(5, 3), "num_envs": 1, "hidden": (6, 9), "min_observation_std": 1e-4}
    agent = small_es(**larger, initial_policy=tmp_path / "old.h5", grow_policy=True)
    for name, corner in old.named_weights.items():
        np.testing.assert_array_equal(agent.policy.named_weights[name][tuple(map(slice, corner.shape))], corner)
    seen = np.random.default_rng(0).normal(size=(20, 5))
    np.testing.assert_allclose(agent.policy.act(seen)[:, :2], old.act(seen[:, :3]), atol=1e-6)
    np.testing.assert_allclose(agent.policy.observation_mean, [1, 2, 3, 0, 0])
    np.testing.assert_allclose(agent.policy.observation_std, [4, 5, 6, 0.001, 0.001], rtol=1e-5)
    assert agent.run.observation_stats.count == pytest.approx(1e5)


@pytest.mark.parametrize(
    ("old", "env", "settings", "message"),
    [
        ({}, Sized(3, 2), {"hidden": (6, 9), "grow_policy": False}, "grow_policy takes"),
        ({}, Sized(3, 2), {"hidden": (3, 9)}, "shrink l0/w"),
        ({}, Sized(2, 2), {}, "shrink l0/w"),
        ({}, Sized(3, 2), {"hidden": (6, 9, 9)}, "number of layers"),
        ({}, Sized(3, spaces.Discrete(4)), {}, "scramble"),
        ({"action_head": "uniform:3"}, Sized(3, 2), {"action_head": "uniform:5"}, "action_head"),
        ({"actions": spaces.MultiDiscrete([2, 2])}, Sized(3, spaces.MultiDiscrete([3, 2])), {}, "scramble"),
    ],
)
def test_what_cannot_grow(old, env, settings, message):
    with pytest.raises(ValueError, match=message):
        small_es(env, num_envs=1, initial_policy=smaller(**old), **{"grow_policy": True, "hidden": (4, 5), **settings})
