"""A replay that is filled from demonstrations."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.training import logged_steps
from fastrl.training.replay_settings import OffPolicySettings
from tests.algorithms.off_policy import stored
from tests.product.agents import RUNS, tiny
from tests.storage.demonstrations import files
from tests.tasks.goals import Line
from tests.tasks.off_policy import Masked
from tests.tasks.perception import catch
from tests.toy_envs import Counter, Sampler
from tests.training.support import assert_same_run, iterate

SMALL = {"preset": False, "hidden": (4,), "buffer_size": 1000, "gamma": 0.5, "n_step": 1}
WITH_REPLAY = [name for name, each in ALGORITHMS.items() if issubclass(each.settings_class, OffPolicySettings)]
SEEN = np.array([[0.0], [1], [2], [10], [11], [20], [21], [22]])
LENGTHS = [3, 2, 3]


def flags(*rows):
    return np.isin(np.arange(len(SEEN)), rows)


def demonstrated(lengths=LENGTHS, final_observations=None, **extras):
    """Each step pays its observation."""
    arguments = {"lengths": lengths, "final_observations": final_observations}
    return fastrl.Demonstrations(SEEN, np.zeros(len(SEEN)), extras={"rewards": SEEN} | extras, **arguments)


def filled(demonstrations, env=lambda: gymnasium.wrappers.TimeLimit(Counter(), 3), **settings):
    return fastrl.DQN(env, demonstrations=demonstrations, **SMALL | settings)


def steps_in(agent):
    """For each observation, its reward and discount, and its successor unless that does not count."""
    rows = stored(agent)
    columns = (rows[name].ravel().tolist() for name in ("obs", "reward", "discount", "next_obs"))
    return {
        obs: (reward, discount, later if discount else None)
        for obs, reward, discount, later in zip(*columns, strict=True)
    }


INSIDE = {0: (0, 0.5, 1), 1: (1, 0.5, 2), 10: (10, 0.5, 11), 20: (20, 0.5, 21), 21: (21, 0.5, 22)}
ENDS = {"terminated": flags(4), "truncated": flags(2, 7)}


@pytest.mark.parametrize("num_envs", [1, 2, 5])
@pytest.mark.parametrize("ends", [ENDS, {}, {"dones": flags(2, 4, 7)}, {"terminals": flags(4), "timeouts": flags(2)}])
def test_a_time_out_is_not_terminal_and_is_left_out_without_its_successor(ends, num_envs, monkeypatch):
    monkeypatch.setattr(logged_steps, "BYTES_PER_BATCH", 150)
    terminal = INSIDE | {11: (11, 0, None)}
    assert steps_in(filled(demonstrated(**ends), num_envs=num_envs)) == terminal
    whole = terminal | {2: (2, 0.5, 3), 22: (22, 0.5, 23)}
    assert steps_in(filled(demonstrated(final_observations=[[3], [12], [23]], **ends), num_envs=num_envs)) == whole
    assert steps_in(filled(demonstrated(next_observations=SEEN + 1, **ends), num_envs=num_envs)) == whole


def test_sums_of_rewards_stop_at_each_end():
    steps = steps_in(filled(demonstrated(**ENDS), n_step=3))
    assert (steps[0], steps[10], steps[20]) == ((0.5, 0.25, 2), (15.5, 0, None), (30.5, 0.25, 22))


def test_the_steps_of_a_shuffled_file_keep_their_own_successors(tmp_path):
    order = [6, 0, 4, 2, 7, 1, 5, 3]
    columns = {"obs": SEEN, "next_obs": SEEN + 1, "actions": np.zeros(8), "rewards": SEEN, "terminated": flags(4)}
    path = files.write_npz(tmp_path / "steps.npz", {name: column[order] for name, column in columns.items()})
    with pytest.warns(UserWarning, match="not in order"):
        steps = steps_in(filled(path, n_step=3))
    assert steps == INSIDE | {11: (11, 0, None), 2: (2, 0.5, 3), 22: (22, 0.5, 23)}


@pytest.mark.parametrize("write", files.WRITERS)
def test_every_layout_fills_it(write, tmp_path):
    rows = stored(filled(write(tmp_path / "steps"), gymnasium.make("CartPole-v1", max_episode_steps=5)))
    at = rows["reward"].astype(int)
    np.testing.assert_array_equal(rows["obs"], files.OBSERVATIONS[at])
    np.testing.assert_array_equal(rows["action"].ravel(), files.ACTIONS[at])
    is_last = np.isin(at, files.LENGTHS.cumsum() - 1)
    assert np.count_nonzero(~is_last) == 7
    np.testing.assert_array_equal(rows["next_obs"][~is_last], files.OBSERVATIONS[at[~is_last] + 1])
    assert (rows["next_obs"][is_last & (rows["discount"] > 0)] == -9).all()


def test_actions_have_their_bounds_at_1_and_the_statistics_follow_the_observations():
    demos = fastrl.Demonstrations(
        SEEN, SEEN / 2, lengths=LENGTHS, extras={"rewards": SEEN, "terminated": flags(2, 4, 7)}
    )
    agent = fastrl.SAC(Sampler(Counter().observation_space, spaces.Box(0, 10, (1,))), demonstrations=demos, **SMALL)
    np.testing.assert_allclose(stored(agent)["action"], np.minimum(SEEN / 10 - 1, 1), atol=1e-6)
    assert (agent.policy.observation_mean, agent.steps) == (SEEN.mean(), 0)


def recorded(env, **arguments):
    vector = fastrl.make_vec(env, 1)
    policy = fastrl.Policy(vector.single_observation_space, vector.single_action_space, hidden=(), initial_log_std=0.0)
    return fastrl.record_demonstrations(policy, env, episodes=3, deterministic=False, **arguments)


def test_frames_are_stacked_within_each_episode():
    demos = recorded(catch(), max_episode_steps=2)
    rows = stored(filled(demos, catch(), frame_stack=2))
    first, second = demos.observations[2:4]
    for name, row, frames in [("obs", 2, (first, first)), ("next_obs", 3, (second, demos.final_observations[1]))]:
        np.testing.assert_array_equal(rows[name][row], np.stack(frames, axis=-1).ravel())


def test_masks_reach_it_and_their_absence_is_warned_of():
    demos = recorded(Masked)
    rows = stored(filled(demos, Masked))
    assert rows["next_mask"][::2].tolist() == rows["mask"][1::2].tolist() == [[True, True, False]] * 3
    extras = {name: demos.extras[name] for name in ("rewards", "terminated")}
    agent = filled(fastrl.Demonstrations(demos.observations, demos.actions, extras=extras), Masked)
    with pytest.warns(UserWarning, match="demonstrations have no extra 'action_masks'"):
        agent.learn(1)


def test_the_masks_of_successors_may_come_from_the_observations():
    env = Sampler(spaces.Dict(action_mask=spaces.MultiBinary(2)), spaces.Discrete(2))
    seen, finals = ({"action_mask": np.array(rows)} for rows in ([[1, 1], [1, 0]], [[0, 1]]))
    demos = fastrl.Demonstrations(seen, [0, 0], extras={"rewards": [0, 0]}, final_observations=finals)
    assert stored(filled(demos, env))["next_mask"].tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(("has_finals", "goals"), [(True, {9, 4}), (False, {9, 3})])
def test_hindsight_takes_its_goals_only_from_true_successors(has_finals, goals):
    def observed(places):
        return {"observation": places, "achieved_goal": places, "desired_goal": np.full_like(places, 9)}

    extras = {"rewards": np.full(4, -1), "terminated": np.arange(4) == 3}
    finals = observed(np.array([[4.0]])) if has_finals else None
    demos = fastrl.Demonstrations(
        observed(np.arange(4.0)[:, None]), np.ones(4), extras=extras, final_observations=finals
    )
    agent = filled(demos, Line, hindsight="final")
    assert len(agent.replay.buffer) == 3 + has_finals
    desired = list(agent.policy.observation_space).index("desired_goal")
    assert set(agent.replay.buffer.sample(100)["obs"][:, desired]) == goals


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in WITH_REPLAY),
        ("td3", {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 3, "prioritized_replay": True}),
        ("dqn", {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2, "burn_in": 0}),
        ("ddpg", {"expert": fastrl.Policy(spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))}),
    ],
)
def test_every_algorithm_with_a_replay_takes_them_and_resumes_without_the_file(name, settings, tmp_path):
    recorded(RUNS[name][0], max_episode_steps=4).save(tmp_path / "steps.h5")
    agent = tiny(name, demonstrations=tmp_path / "steps.h5", **settings)
    assert len(agent.replay.buffer) == (15 if "recurrent" in settings else 12)
    iterate(agent, 1).save(tmp_path / "agent.h5")
    (tmp_path / "steps.h5").unlink()
    resumed = fastrl.load(tmp_path / "agent.h5")
    if "expert" in settings:
        agent.run.change_settings(expert=resumed.settings.expert)
    assert_same_run(iterate(agent, 2), iterate(resumed, 2))


def test_bursts_draw_from_them_as_single_iterations_do():
    settings = {"demonstrations": recorded("CartPole-v1"), "learning_starts": 0, "n_step": 3, "total_steps": 320}
    agents = [filled(env="CartPole-v1", **settings, gradient_steps=2, batch_size=8) for _ in range(2)]
    assert_same_run(agents[0].learn(), agents[1].learn(callback=lambda *_: True))


@pytest.mark.parametrize(
    ("demonstrations", "settings", "message"),
    [
        (fastrl.Demonstrations(SEEN, np.zeros(8), lengths=LENGTHS), {}, "needs the demonstrations' rewards"),
        (demonstrated(None), {}, "8 steps, but the environment's time limit is 3"),
        (demonstrated(None, terminals=flags(4)), {}, "seems to be several episodes"),
        (demonstrated(terminated=flags(1)), {}, "flag an end in row 1, inside"),
        (demonstrated([1] * 8, truncated=~flags()), {}, "no step of the demonstrations has a successor"),
        (demonstrated(next_observations=SEEN * np.nan), {}, "among their next or final observations"),
        (demonstrated(action_masks=np.ones((8, 3))), {}, "action_masks has shape"),
        (demonstrated(), {"buffer_size": 5}, "6 steps, but buffer_size is 5"),
    ],
)
def test_what_cannot_be_replayed_is_refused(demonstrations, settings, message):
    with pytest.raises(ValueError, match=message):
        filled(demonstrations, **settings)


def test_steps_without_any_end_are_warned_of():
    with pytest.warns(UserWarning, match="count as one episode"):
        assert len(filled(demonstrated(None), Counter).replay.buffer) == 7
