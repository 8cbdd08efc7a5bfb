"""MujocoEnv against MuJoCo's own bindings, and wherever a compiled environment can go."""

import copy
import ctypes.util
import dataclasses
import runpy
import warnings
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastrl
from fastrl.cli import main
from fastrl.envs.mujoco.models import arrays_of
from tests.tasks.robot import XML, robot

mujoco = pytest.importorskip("mujoco")

STATE = mujoco.mjtState.mjSTATE_INTEGRATION
SMALL = {"preset": False, "hidden": (8,), "num_envs": 2}
needs_egl = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")


def stored(env, row):
    """The arrays in one environment's state, by name."""
    plan = env._plan
    shapes = {"physical": (mujoco.mj_stateSize(env.model, STATE),)}
    shapes |= {name: plan.schema.fields[name].shape for name in plan.carried}
    shapes |= {name: getattr(env.model, name).shape for name in plan.constants}
    parts = np.split(row.copy(), np.cumsum([np.prod(shape) for shape in shapes.values()]))
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=False)}


class Reference:
    """The task in tests/tasks/robot.py on MuJoCo's bindings, from the pose and the parameters that a reset drew."""

    def __init__(self, xml, drawn):
        self.model = model = mujoco.MjModel.from_xml_string(xml)
        model.body_inertia[1:] *= (drawn["body_mass"][1:] / model.body_mass[1:])[:, None]
        model.body_mass[:] = drawn["body_mass"]
        model.geom_friction[:] *= drawn["geom_friction"][0, 0] / 0.7
        assert_allclose(model.body_inertia, drawn["body_inertia"])
        assert_allclose(model.geom_friction, drawn["geom_friction"])
        for name in ("body_inertia", "geom_friction", "dof_armature"):
            getattr(model, name)[:] = drawn[name]
        mujoco.mj_setConst(model, mujoco.MjData(model))
        self.data = mujoco.MjData(model)
        mujoco.mj_setState(model, self.data, drawn["physical"], STATE)
        mujoco.mj_forward(model, self.data)
        self.actions = [np.zeros(2), np.zeros(2)]
        self.look()

    def look(self):
        mujoco.mj_rnePostConstraint(self.model, self.data)
        self.fresh = copy.copy(self.data)
        mujoco.mj_forward(self.model, self.fresh)
        self.fresh.sensor("touch").data = self.data.sensor("touch").data
        self.gap = self.fresh.site("tip").xpos[0] - self.fresh.body("target").xpos[0]

    def step(self, action):
        data = self.data
        data.ctrl = action[0], action[1] - 1e-3 * data.sensor("touch").data[0] - self.fresh.site("tip").xpos[0]
        data.body("cart").xfrc_applied[1] = 2
        mujoco.mj_step(self.model, data, 3)
        self.actions.append(action)
        self.look()
        return 3 + data.time - abs(self.gap), data.qpos[7] < -1.2

    def observation(self):
        model, data, fresh = self.model, self.data, self.fresh
        jacobians = np.zeros((2, 3, model.nv))
        mujoco.mj_jacBody(model, fresh, *jacobians, model.body("arm").id)
        force = data.body("cart").cfrc_ext[3:] - data.body("cart").xfrc_applied[:3]
        return {
            "sensed": np.r_[data.qpos, data.qvel, fresh.sensordata, self.actions[-2], data.time],
            "hidden": np.r_[
                model.body_mass, model.geom_friction[1], *(jacobians @ data.qvel), force, fresh.xpos[1:3, 2]
            ],
        }


@pytest.mark.parametrize("more", ["", '<subtreelinvel body="cart"/><actuatorvel actuator="servo"/>'])
def test_steps_match_mujocos_own_bindings(more):
    xml = XML.replace("<!-- more -->", more)
    env = robot(xml)
    # Two environments with other masses take turns in one simulation, so nothing may linger there.
    envs = fastrl.make_vec(env, 2, threads=1)
    observations, info = envs.reset(seed=0)
    rng = np.random.default_rng(0)
    ended = True
    terminations = 0
    for _ in range(150):
        if ended:
            reference = Reference(xml, stored(env, envs.states[1]))
        for key, expected in reference.observation().items():
            assert_allclose(observations[key][1], expected, rtol=1e-5, atol=1e-9)
        assert (info["gap"][1], info["is_success"][1]) == (reference.gap, abs(reference.gap) < 0.1)
        actions = rng.uniform([-1, -2], [1, 0], (2, 2))
        observations, rewards, terminated, truncated, info = envs.step(actions)
        reward, fell = reference.step(actions[1])
        assert (rewards[1], terminated[1]) == (pytest.approx(reward, abs=1e-12), fell)
        assert_array_equal(stored(env, envs.states[1])["physical"][1:9], reference.data.qpos)
        terminations += fell
        if ended := fell or truncated[1]:
            observations, *_, info = envs.step(actions)
    assert terminations > 1


def test_the_whole_model_is_as_mujoco_would_have_it_after_a_change_of_masses():
    env = robot()
    envs = fastrl.make_vec(env, 1)
    envs.reset(seed=3)
    drawn = stored(env, envs.states[0])
    expected = Reference(XML, drawn).model
    for name, array in arrays_of(expected).items():
        assert_array_equal(drawn.get(name, getattr(env.model, name)), array, name)
    assert repr(expected.stat) == repr(env.model.stat)
    assert drawn["body_subtreemass"][1] == pytest.approx(drawn["body_mass"][1:3].sum())
    assert drawn["body_subtreemass"][1] != env.model.body_subtreemass[1]


def test_each_episode_draws_from_the_nominal_model_and_starts_at_the_keyframe():
    env = robot()
    envs = fastrl.make_vec(env, 200)
    envs.reset(seed=0)
    observations = envs.reset()[0]
    factors = observations["hidden"][:, 1:3] / env.model.body_mass[1:3]
    assert stats.kstest(factors.ravel(), stats.uniform(0.5, 1.5).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.25
    assert stats.kstest(observations["hidden"][:, 4] / 0.5, stats.uniform(0.5, 1).cdf).pvalue > 1e-3
    assert stats.kstest(observations["sensed"][:, 7], stats.uniform(0.4, 0.2).cdf).pvalue > 1e-3
    assert stored(env, envs.states[0])["physical"][-7] == pytest.approx(0.3 * np.sin(0.5) + 0.2)  # The target's x.


def test_results_do_not_depend_on_the_threads_or_the_process():
    runs = []
    for threads, env in ((1, robot()), (2, cloudpickle.loads(cloudpickle.dumps(robot())))):
        envs = fastrl.make_vec(env, 8, threads=threads)
        envs.reset(seed=0)
        steps = [envs.step(actions)[:2] for actions in np.random.default_rng(0).uniform(-1, 1, (40, 8, 2))]
        agent = fastrl.ES(env, population=16, noise_table_size=10**5, threads=threads).learn(1000)
        runs.append((steps, agent.policy.weights))
    np.testing.assert_equal(*runs)


def test_a_resume_within_an_episode_is_exact(tmp_path):
    agent = fastrl.PPO("Robot-v0", total_steps=160, rollout_steps=10, epochs=1, **SMALL)
    agent.learn(20).save(tmp_path / "a.h5")
    resumed = fastrl.load(tmp_path / "a.h5").learn().state_dict()
    unbroken = agent.learn().state_dict()
    assert agent.engine == "compiled"
    for part in ("policy", "envs", "parts"):
        np.testing.assert_equal(resumed[part], unbroken[part])


def test_success_is_evaluated_on_both_engines():
    env = robot()
    policy = fastrl.Policy(env.observation_space, env.action_space)
    for engine in ("compiled", "gymnasium"):  # After one step the target is still 0.2 away. The arm may fall to it.
        rates = [
            fastrl.evaluate(policy, "Robot-v0", episodes=8, engine=engine, max_episode_steps=steps).success_rate
            for steps in (1, 30)
        ]
        assert rates[0] == 0 < rates[1]


def test_an_unstable_simulation_ends_its_episode_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where MuJoCo would write its log.
    envs = fastrl.make_vec(robot(), 2, threads=1)
    before = envs.reset(seed=0)[0]
    envs.states[0, 9:16] = 1e9
    with pytest.warns(UserWarning, match="unstable"):
        observations, rewards, terminated, *_ = envs.step(np.zeros((2, 2)))
    assert (terminated.tolist(), rewards[0]) == ([True, False], 0)
    assert_array_equal(observations["sensed"][0], before["sensed"][0])
    assert not envs.step(np.zeros((2, 2)))[2].any()
    assert not list(tmp_path.iterdir())


def test_contacts_that_mujoco_drops_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envs = fastrl.make_vec(robot(XML.replace("<worldbody>", '<size memory="4K"/><worldbody>')))
    envs.reset(seed=0)
    with pytest.warns(UserWarning, match="too many con.*size memory"):
        envs.step(np.zeros((1, 2)))
    with pytest.raises(ValueError, match=r"MuJoCo failed.*out of memory"):  # Which would end the process.
        robot(XML.replace("<worldbody>", '<size memory="6K"/><worldbody>'))


def test_a_discrete_action_follows_its_mask():
    def push(sim):
        sim.qfrc_applied[0] = sim.action[0]

    env = fastrl.MujocoEnv(
        '<mujoco><worldbody><body><joint type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody></mujoco>',
        observe=lambda sim: sim.qfrc_applied,
        reward=lambda sim: 0,
        control=push,
        info={"action_mask": lambda sim: (sim.time < 0.009, False, False)},
        action_space=gymnasium.spaces.Discrete(3, start=-1),
        max_episode_steps=5,
    )
    policy = fastrl.Policy(env.observation_space, env.action_space)
    assert fastrl.rollout(policy, env, deterministic=False).actions.tolist() == [-1] * 5
    envs = fastrl.make_vec(dataclasses.replace(env, frame_skip=5, max_episode_steps=2))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=r"test_own_model.py, line \d+.*forbids every action"):
        envs.step([-1])


@pytest.mark.parametrize("form", ["path", "text path", "MjModel", "MjSpec"])
def test_every_form_of_a_model_is_the_same_task(form, tmp_path):
    path = tmp_path / "robot.xml"
    path.write_text(XML)
    forms = {"path": path, "text path": str(path), "MjModel": mujoco.MjModel.from_xml_string(XML)}
    assert robot(forms.get(form) or mujoco.MjSpec.from_string(XML)).model_digest == robot().model_digest


class TestFilesWhoseModelHasChanged:
    @pytest.fixture
    def saved(self, tmp_path, monkeypatch):
        """A run on ./own.xml, which is then left from another folder."""
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / "first")
        Path("own.xml").write_text(Path(gymnasium.make("Hopper-v5").unwrapped.fullpath).read_text())
        agent = fastrl.PPO("Hopper-v5", env_kwargs={"xml_file": "./own.xml"}, rollout_steps=10, epochs=1, **SMALL)
        agent.learn(20, out=tmp_path / "run")
        monkeypatch.chdir(tmp_path / "second")
        return agent

    def test_it_is_found_from_another_folder_and_after_a_move(self, saved, tmp_path):
        np.testing.assert_equal(fastrl.load("../run").state_dict()["envs"], saved.state_dict()["envs"])
        Path("../first/own.xml").rename("moved.xml")
        with pytest.raises(ValueError, match=r"first.own\.xml, which is gone.*xml_file"):
            fastrl.load("../run")
        resumed = fastrl.load("../run", env_kwargs={"xml_file": Path("moved.xml")}).learn(20, out="../run")
        assert_array_equal(resumed.policy.weights, saved.learn(20).policy.weights)

    def test_other_physics_are_said_and_begin_new_episodes(self, saved, capsys):
        file = Path("../first/own.xml")
        file.write_text(file.read_text().replace("0.8 0.9 0.8 1", "1 0 0 1") + "<!-- Only colours differ. -->")
        assert fastrl.load("../run").state_dict()["envs"]["started"]
        file.write_text(file.read_text().replace('gear="200.0"', 'gear="100"'))
        with pytest.warns(UserWarning, match=r"own\.xml has changed.*new episodes"):
            assert not fastrl.load("../run").state_dict()["envs"]["started"]
        with warnings.catch_warnings(action="always"):
            main(["eval", "../run", "--episodes", "1"])
        assert "has changed" in capsys.readouterr().err

    def test_evaluations_keep_the_model_that_the_run_began_with(self, saved):
        file = Path("../first/own.xml")
        agent = fastrl.PPO("Hopper-v5", env_kwargs={"xml_file": file}, rollout_steps=10, eval_every=20, **SMALL)
        file.unlink()
        assert agent.learn(20).best_policy

    def test_a_robot_that_stores_other_things_begins_new_episodes(self, tmp_path):
        fastrl.PPO(robot(), rollout_steps=10, epochs=1, **SMALL).learn(20).save(tmp_path / "a.h5")
        with pytest.warns(UserWarning, match="has changed.*new episodes"):
            assert fastrl.load(tmp_path / "a.h5", env=robot(XML.replace("0.005", "0.004"))).learn(20).steps == 40


@needs_egl
def test_pictures_show_the_robot_as_it_moves(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    with gymnasium.make("Robot-v0", render_mode="rgb_array", camera="above", width=64, height=48) as env:
        env.reset(seed=0)
        frames = [env.render()]
        for _ in range(29):
            env.step(np.array([1.0, 0.0]))
        frames.append(env.render())
    red = [np.nonzero(frame[..., 0] > 2.0 * frame[..., 1] + 20)[1].mean() for frame in frames]
    assert frames[0].shape == (48, 64, 3)
    assert red[0] == pytest.approx(32, abs=2)
    assert red[1] > red[0] + 2


@needs_egl
def test_the_command_line_trains_and_films_it(tmp_path, monkeypatch):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    monkeypatch.chdir(tmp_path)
    kwargs = '{"width":64,"height":48}'
    main(["train", "es", "tests.tasks.robot:Robot-v0", "--total-steps", "100", "--population", "4", "--out", "run"])
    main(["video", "run", "--env-kwargs", kwargs, "--max-episode-steps", "5", "--out", "a.mp4"])
    assert ffmpeg.count_frames_and_secs("a.mp4")[0] == 3


def test_the_example_stands_and_is_paid_for_it():
    dog = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "legged_robot.py"))["dog"]
    result = fastrl.evaluate(fastrl.Policy(dog.observation_space, dog.action_space), dog, episodes=2)
    assert result.lengths.tolist() == [500, 500]
    assert result.mean > 50


def test_fastrl_runs_without_mujoco(run_python):
    printed = run_python("""
        import sys
        sys.modules["mujoco"] = None
        import fastrl

        try:
            fastrl.MujocoEnv("robot.xml", observe=lambda sim: 0, reward=lambda sim: 0)
        except ValueError as error:
            print(error)
    """)
    assert "mujoco extra" in printed
