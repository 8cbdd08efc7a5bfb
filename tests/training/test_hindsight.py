import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, TransformReward

import fastrl
from examples.munchausen_dqn import MunchausenDQN
from fastrl.envs.bit_flip import bit_flip
from fastrl.envs.goals import columns_of
from fastrl.envs.point_reach import point_reach
from tests.tasks.goals import GOAL, PARTS, Bits, Line, TollLine

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TINY = {"preset": False, "hidden": (4,), "batch_size": 8, "train_every": 16, "gradient_steps": 2, "n_step": 1}
TINY |= {"hindsight": "future", "total_steps": 10**6}
BITS = bit_flip(10)  # Each size takes a compilation.


def collected(env, steps=160, algorithm=fastrl.DQN, **changes):
    return algorithm(env, **TINY | {"learning_starts": 10**5} | changes).learn(steps)


def drawn_from(agent):
    """With the goals of the next observations under their names."""
    drawn = agent.replay.buffer.sample(400)
    space = agent.run.envs.spaces[0]
    return drawn | {part: drawn["next_obs"][:, columns_of(space, part)] for part in space}


def test_dqn_flips_bits_with_hindsight_and_not_without():
    def success_rate(**hindsight):
        plain = {"hidden": (64, 64), "n_step": 1, "layer_norm": False, "double_q": False, "huber_delta": 1}
        pace = {"learning_starts": 100, "train_every": 4, "gradient_steps": 4, "target_update_every": 100}
        rates = {"learning_rate": 2e-3, "epsilon": "linear:1,0.02,0.1", "normalize_observations": False}
        agent = fastrl.DQN(Bits(), batch_size=32, threads=1, **plain, **pace, **rates, **hindsight).learn(1500)
        return agent.episodes["is_success"][-50:].mean()

    assert success_rate(hindsight="future", hindsight_goals=5) > 0.9
    assert success_rate() < 0.3


def vector(mode):
    return SyncVectorEnv([TollLine] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: gymnasium.wrappers.RecordEpisodeStatistics(TollLine()), {}),
        *((functools.partial(vector, mode), {}) for mode in AutoresetMode),
        (lambda: gymnasium.wrappers.vector.DictInfoToList(vector(AutoresetMode.NEXT_STEP)), {}),
        (lambda: AsyncVectorEnv([TollLine], context="spawn"), {}),
        (lambda: TollLine, {"workers": 1, "num_envs": 2}),
    ],
)
def test_each_step_is_judged_with_its_own_info(make, arguments):
    with collected(env := make(), hindsight_info="toll", **arguments) as agent:
        drawn = drawn_from(agent)
    if not arguments:
        env.close()
    missed = (drawn["achieved_goal"] != drawn["desired_goal"]).ravel()
    assert drawn["reward"].tolist() == (missed * (-1.5 + 0.5 * drawn["action"].ravel())).tolist()
    assert drawn["discount"] == pytest.approx(0.99 * missed)
    assert np.mean(drawn["desired_goal"] == GOAL) == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("read", [lambda info: info["toll"], lambda info: info.get("toll", 0), lambda i: "toll" in i])
def test_info_that_was_not_kept_is_not_passed_off_as_absent(read):
    class Reading(gymnasium.Wrapper):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return [read(each) for each in info]

    with pytest.raises(ValueError, match=r"compute_reward failed \(.*test_hindsight.py, line.*'toll'.*hindsight_info"):
        collected(Reading(Line()))


def test_a_reward_beyond_that_for_the_goal_is_kept_and_warned_of():
    with pytest.warns(UserWarning, match="paid -4 where compute_reward gives -1"):
        drawn = drawn_from(collected(TransformReward(Line(), lambda reward: reward - 3)))
    assert drawn["reward"].tolist() == (-3 - (drawn["achieved_goal"] != drawn["desired_goal"]).ravel()).tolist()


def test_terminations_that_nothing_explains_are_kept_and_warned_of():
    class Falling(Line):
        compute_terminated = None

        def step(self, action):
            observation, reward, _, is_over, info = super().step(action)
            return observation, reward, is_over, False, info

    with pytest.warns(UserWarning, match="no compute_terminated"):
        drawn = drawn_from(collected(Falling()))
    assert (drawn["discount"] == 0).tolist() == (drawn["observation"].ravel() == 4).tolist()


def test_a_fixed_goal_is_scaled_for_the_goals_that_replace_it():
    agent = collected(Line())
    shift, scale, _ = agent.run.actor.scaling
    column = columns_of(Line.observation_space, "desired_goal")
    assert np.abs((drawn_from(agent)["desired_goal"] - shift[column]) * scale[column]).max() < 2


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_the_policy_need_not_see_the_achieved_goal(engine):
    keys = ("desired_goal", "observation")
    agent = collected(BITS, engine=engine, policy_keys=keys, learning_starts=100)
    drawn = drawn_from(agent)
    assert agent.updates
    assert tuple(agent.policy.observation_space)[:2] == keys
    assert (drawn["reward"] == 0).tolist() == (drawn["observation"] == drawn["desired_goal"]).all(axis=1).tolist()


def test_a_mask_stays_with_its_step_when_a_goal_ends_the_window_early():
    class Masked(Line):
        def action_masks(self):
            return [self.time != 2, True]

    drawn = drawn_from(collected(Masked(), n_step=3))
    assert drawn["next_mask"][:, 0].tolist() == (drawn["observation"].ravel() != 2).tolist()
    assert (drawn["reward"] == 0).any()


@pytest.mark.parametrize("name", ["DQN", "DDPG", "TD3", "SAC", "TQC", "TD7", "own"])
def test_it_resumes_bit_for_bit_in_the_middle_of_episodes(name, tmp_path):
    env = BITS if name in ("DQN", "own") else "PointReach-v0"
    changes = {"num_envs": 2, "n_step": 2, "buffer_size": None if name == "SAC" else 150, "learning_starts": 0}
    changes |= {"embedding_size": 4, "policy_checkpoints": False} if name == "TD7" else {}
    changes |= {"policy_keys": ("observation", "desired_goal")} if name in ("TD7", "TQC", "own") else {}
    agent = collected(env, 176, getattr(fastrl, name, MunchausenDQN), **changes)
    assert len(agent.state_dict()["parts"]["replay"]["content"]["waiting"]["obs"])
    agent.save(tmp_path / "agent.h5")
    resumed = fastrl.load(tmp_path / "agent.h5", env=env).learn(160)
    agent.learn(160)
    assert agent.runner == "kernel"
    assert name == "own" or np.isfinite(agent.q_values(agent.run.envs.spaces[0].sample())).all()
    for part in ("learner", "parts"):
        np.testing.assert_equal(resumed.state_dict()[part], agent.state_dict()[part])


def test_waiting_steps_are_kept_when_their_episodes_cannot_go_on(tmp_path):
    collected("PointReach-v0", 64, fastrl.SAC, num_envs=2).save(tmp_path / "agent.h5")
    assert len(fastrl.load(tmp_path / "agent.h5", num_envs=4).replay.buffer) == 64


def test_demonstrations_are_relabelled_too():
    places = np.array([0, 1, 2, 3])[:, None]
    parts = dict(zip(PARTS, (places, places, places * 0 + GOAL), strict=True))
    logged = fastrl.Demonstrations(
        {name: rows[:-1] for name, rows in parts.items()},
        [1, 1, 1],
        lengths=[3],
        final_observations={name: rows[-1:] for name, rows in parts.items()},
        extras={"rewards": [-1, -1, -1], "truncated": [False, False, True]},
    )
    arguments = TINY | {"demonstrations": logged, "policy_keys": ("observation", "desired_goal")}
    drawn = drawn_from(fastrl.DQN(Line(), **arguments))
    middle = drawn["achieved_goal"].ravel() == 2
    outcomes = zip(drawn["desired_goal"][middle, 0], drawn["reward"][middle], strict=True)
    assert set(outcomes) == {(2, 0), (3, -1), (GOAL, -1)}
    with pytest.raises(ValueError, match="have no info"):
        fastrl.DQN(Line(), hindsight_info="toll", **arguments)


def test_offline_td3_learns_to_reach_goals_from_aimless_play_only_with_hindsight():
    env = point_reach()
    aimless = fastrl.Policy(env.observation_space, env.action_space, hidden=(), action_head="uniform:21")
    logs = fastrl.record_demonstrations(aimless, "PointReach-v0", episodes=100, deterministic=False)

    def success_rate(hindsight):
        settings = {"offline": True, "cloning_coef": 0.05, "total_steps": 3000, "threads": 1}
        agent = fastrl.TD3("PointReach-v0", demonstrations=logs, hindsight=hindsight, **settings).learn()
        return fastrl.evaluate(agent.policy, "PointReach-v0", episodes=50).success_rate

    assert success_rate("future") > 0.8
    assert success_rate(None) < 0.3


class Watched(Line):
    observation_space = spaces.Dict({**Line.observation_space, "observation": spaces.Box(0, 255, (6, 6, 1), np.uint8)})


class Goalless(gymnasium.Env):
    observation_space = Line.observation_space
    action_space = Line.action_space


class Lopsided(Line):
    observation_space = spaces.Dict({part: spaces.Box(0, 1, (1 + i,)) for i, part in enumerate(PARTS)})


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        (FlattenObservation(Line()), {}, "needs Dict observations"),
        ("CartPole-v1", {}, "needs Dict observations"),
        (Goalless(), {}, "method compute_reward"),
        (Lopsided(), {}, "one shape and kind"),
        (dataclasses.replace(BITS, compute_reward=None, compute_terminated=None), {}, "be given compute_reward"),
        (Watched(), {"frame_stack": 2}, "hindsight cannot be used with images"),
        (Watched(), {"image_size": (3, 3)}, "hindsight cannot be used with images"),
        (BITS, {"hindsight": "episode"}, "future"),
        (BITS, {"hindsight_info": "toll"}, "takes no info"),
        (BITS, {"policy_keys": ["observation"]}, "policy_keys must have that part"),
        ("PointReach-v0", {"algorithm": fastrl.DDPG, "recurrent": "gru"}, "stored memories"),
        ("PointReach-v0", {"algorithm": fastrl.DDPG, "expert": lambda _: np.zeros(3)}, "with an expert"),
    ],
)
def test_what_cannot_work_is_refused(env, changes, message):
    with pytest.raises(ValueError, match=message):
        collected(env, **changes)


def each_coordinate(achieved_goal, desired_goal):
    return achieved_goal - desired_goal


def too_far(achieved_goal, desired_goal):
    return achieved_goal[3]


def unsupported(achieved_goal, desired_goal):
    return achieved_goal.distance_to(desired_goal)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda achieved, desired, info: 0, TypeError, r"takes \(achieved, desired, info\)"),
        (each_coordinate, TypeError, "returns array"),
        (unsupported, TypeError, "return achieved_goal.distance_to"),
        (too_far, fastrl.EnvError, r"return achieved_goal\[3\].*IndexError"),
        (lambda achieved, desired: np.inf, fastrl.NonFiniteError, "returned inf"),
    ],
)
def test_a_compiled_function_s_mistake_is_shown_at_its_line(function, error, message):
    with pytest.raises(error, match=f"(?s)test_hindsight.py, line .*{message}"):
        collected(dataclasses.replace(point_reach(), compute_reward=function), algorithm=fastrl.SAC)


def test_a_compiled_task_has_gymnasium_s_interface():
    env = gymnasium.make("BitFlip-v0", bits=10)
    goals = np.eye(2, 10)
    assert env.get_wrapper_attr("compute_reward")(*goals, {}) == -1
    assert env.get_wrapper_attr("compute_terminated")(goals, goals[[0, 0]], [{}] * 2).tolist() == [True, False]
    assert not gymnasium.make("PointReach-v0").has_wrapper_attr("compute_terminated")


def test_a_compiled_goal_may_be_discrete():
    def reset(state, obs, rng):
        obs["desired_goal"] = 8

    def step(state, action, obs, rng):
        state[0] += action[0]
        obs["achieved_goal"] = 2 + int(state[0])
        return state[0] - 6, False

    env = fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[0],
        observation_space=spaces.Dict({part: spaces.Discrete(7, start=2) for part in PARTS[1:]}),
        action_space=spaces.Discrete(2),
        max_episode_steps=4,
        compute_reward=lambda achieved, desired: achieved - desired,
    )
    drawn = drawn_from(collected(env))
    assert drawn["reward"].tolist() == (drawn["achieved_goal"].argmax(1) - drawn["desired_goal"].argmax(1)).tolist()


def test_a_mujoco_model_may_have_goals():
    pytest.importorskip("mujoco")
    model = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.05"/></body>
    </worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
    env = fastrl.MujocoEnv(
        model,
        observe={"achieved_goal": lambda sim: sim.qpos, "desired_goal": lambda sim: 1.0},
        reward=lambda sim: sim.qpos[0] - 1,
        compute_reward=lambda achieved, desired: achieved[0] - desired[0],
        frame_skip=20,
        max_episode_steps=8,
    )
    drawn = drawn_from(collected(env, algorithm=fastrl.SAC))
    assert drawn["reward"] == pytest.approx((drawn["achieved_goal"] - drawn["desired_goal"]).ravel(), abs=1e-6)
    assert (drawn["reward"] == 0).any()
