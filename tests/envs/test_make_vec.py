"""make_vec, and the forms in which an environment can be given."""

import concurrent.futures
import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv

import fastrl
from tests.toy_envs import Counter, aim

ZEROS = np.zeros(3, int)


def short_poles(mode, engine):
    return fastrl.make_vec("CartPole-v1", 3, env_kwargs={"max_episode_steps": 2}, engine=engine, autoreset_mode=mode)


@pytest.fixture(params=["compiled", "gymnasium"])
def engine(request):
    return request.param


def test_next_step_is_the_default(engine):
    assert fastrl.make_vec("CartPole-v1", engine=engine).metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    envs = short_poles("next_step", engine)
    assert isinstance(envs, VectorEnv)
    envs.reset(seed=0)
    steps = [envs.step(ZEROS) for _ in range(6)]
    assert [step[1][0] for step in steps] == [1, 1, 0, 1, 1, 0]
    assert [step[3][0] for step in steps] == [False, True, False] * 2
    assert [bool(np.abs(step[0]).max() <= 0.05) for step in steps] == [False, False, True] * 2
    assert all(envs.observation_space.contains(step[0]) for step in steps)


def test_same_step_keeps_the_final_observation(engine):
    envs, plain = short_poles(AutoresetMode.SAME_STEP, engine), short_poles("disabled", engine)
    for each in (envs, plain):
        each.reset(seed=0)
        assert each.step(ZEROS)[4] == {}
    observations, _, _, truncated, info = envs.step(ZEROS)
    assert truncated.all()
    assert info["_final_obs"].all()
    np.testing.assert_array_equal(np.stack(info["final_obs"]), plain.step(ZEROS)[0])
    np.testing.assert_array_equal(observations, plain.reset()[0])


def test_a_mask_resets_only_some(engine):
    envs = short_poles("disabled", engine)
    envs.reset(seed=0)
    before = envs.step(ZEROS)[0]
    after = envs.reset(options={"reset_mask": np.array([False, True, False])})[0]
    assert (before == after).all(axis=1).tolist() == [True, False, True]
    assert envs.step(ZEROS)[3].tolist() == [True, False, True]


def test_seeds_follow_gymnasium_and_arrays_are_fresh(engine):
    envs = short_poles("next_step", engine)
    first = envs.reset(seed=5)[0]
    results = first, envs.step(ZEROS)
    kept = copy.deepcopy(results)
    envs.step(ZEROS)
    np.testing.assert_array_equal(envs.reset(seed=[7, 6, 5])[0], first[::-1])
    np.testing.assert_equal(results, kept)


def test_an_env_that_overwrites_its_observation_keeps_its_final_one():
    envs = fastrl.make_vec(lambda: Counter(1, reward=np.array([2.0])), 3, autoreset_mode="same_step")
    envs.reset()
    observations, rewards, _, _, info = envs.step(ZEROS)
    assert (observations[0], info["final_obs"][0], rewards.tolist()) == (0, 1, [2, 2, 2])


def test_gymnasiums_vector_wrappers_work():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(short_poles("next_step", "compiled"))
    envs.reset(seed=0)
    envs.step(ZEROS)
    assert envs.step(ZEROS)[4]["episode"]["r"].tolist() == [2, 2, 2]


def test_a_copy_goes_on_alike():
    envs = fastrl.make_vec(aim(), 2)
    envs.reset(seed=0)
    np.testing.assert_equal(copy.deepcopy(envs).step([[0], [1]]), envs.step([[0], [1]]))


def test_misuse_of_a_compiled_vector_changes_nothing():
    envs, untouched = short_poles("disabled", "compiled"), short_poles("disabled", "compiled")
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ZEROS)
    envs.reset(seed=0)
    untouched.reset(seed=0)
    for actions in ([0, 0], [0, 0, 2], [0, 0.5, 0], [0, np.nan, 0], [[0, 0, 0]], ["a"] * 3, None):
        with pytest.raises((TypeError, ValueError), match="actions"):
            envs.step(actions)
    for mask in (np.zeros(3, bool), np.ones(2, bool), np.ones(3)):
        with pytest.raises(ValueError, match="reset_mask"):
            envs.reset(options={"reset_mask": mask})
    with pytest.raises(ValueError, match="no reset option 'low'"):
        envs.reset(options={"low": 0})
    for seed in ([1, 2], -1, 1.5, [1, 2, -3], object()):
        with pytest.raises((TypeError, ValueError), match="seed"):
            envs.reset(seed=seed)
    for _ in range(2):
        np.testing.assert_equal(envs.step(ZEROS), untouched.step(ZEROS))
    with pytest.raises(gymnasium.error.ResetNeeded, match="reset_mask"):
        envs.step(ZEROS)


def test_an_id_can_name_its_module_and_take_arguments():
    envs = fastrl.make_vec("tests.toy_envs:Counter-v0", 2, env_kwargs={"length": 7})
    assert envs.get_attr("length") == (7, 7)


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("Cartpole-v1", {}, "did you mean 'CartPole-v1'"),
        ("", {}, "unknown environment"),
        ("no_such_module:Id-v0", {}, "cannot import 'no_such_module'"),
        (".relative:Id-v0", {}, "cannot import"),
        ("CartPole-v1", {"env_kwargs": {"gravity": 1}}, "gravity"),
        ("Pendulum-v1", {"env_kwargs": {"g": "strong"}}, "g must be a number"),
        ("CartPole-v1", {"env_kwargs": [1]}, "env_kwargs must be a dict"),
        ("CartPole-v1", {"engine": "gym"}, "did you mean 'gymnasium'"),
        ("CartPole-v1", {"autoreset_mode": "samestep"}, "did you mean 'same_step'"),
        ("CartPole-v1", {"num_envs": 0}, "num_envs"),
        ("CartPole-v1", {"num_envs": 10**12}, "num_envs"),
        (Counter, {"env_kwargs": {"length": 1}}, "only to an environment id"),
        (SHARED, {"num_envs": 2}, "factory"),
        (SHARED, {"workers": 1}, "id or a factory"),
        (lambda: SHARED, {"num_envs": 2}, "same object"),
        (lambda: 3, {}, "must return a gymnasium.Env"),
        (3, {}, "env must be"),
    ],
)
def test_bad_arguments_are_explained(env, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.make_vec(env, **arguments)


def _count(state, obs, rng):
    obs[0] = 0.0


def _count_on(state, action, obs, rng):
    for _ in range(2000):  # Long enough for threads to overlap.
        obs[0] = rng.uniform(0.0, 1.0)
    return (np.nan if action[0] > 1 else action[0]), obs[0] < 0.1


def test_helper_threads_change_nothing_and_pass_on_faults(monkeypatch):
    monkeypatch.setattr("fastrl.envs.lockstep.worthwhile_threads", lambda threads, *_, least: threads)
    box = gymnasium.spaces.Box(0, 2, (1,))
    env = fastrl.CompiledEnv(
        _count, _count_on, initial_state=[0], observation_space=box, action_space=box, max_episode_steps=9
    )
    both, rng = [fastrl.make_vec(env, 16, threads=threads) for threads in (1, 4)], np.random.default_rng(0)
    for faulty in range(16):
        np.testing.assert_equal(*(envs.reset(seed=faulty) for envs in both))
        actions = rng.random((16, 1))
        actions[faulty] = 2
        for envs in both:
            with pytest.raises(fastrl.NonFiniteError, match=f"env {faulty} returned"):
                envs.step(actions)
            envs.reset(seed=faulty)
        for actions in rng.random((30, 16, 1)):
            np.testing.assert_equal(*(envs.step(actions) for envs in both))
    concurrent.futures.wait(both[1]._lockstep._helpers.values(), timeout=60)
    assert all(helper.done() for helper in both[1]._lockstep._helpers.values())  # None spins for ever.
