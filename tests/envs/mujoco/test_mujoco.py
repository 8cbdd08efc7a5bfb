"""The compiled MuJoCo tasks against Gymnasium's."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastrl
from fastrl.envs.mujoco import library
from fastrl.envs.source import EnvSource

mujoco = pytest.importorskip("mujoco")

NAMES = [
    "InvertedPendulum",
    "InvertedDoublePendulum",
    "Swimmer",
    "Hopper",
    "HalfCheetah",
    "Walker2d",
    "Ant",
    "Humanoid",
    "Reacher",
    "Pusher",
]
SHARED = {"frame_skip": 3, "forward_reward_weight": 2.5, "ctrl_cost_weight": 0.3, "reset_noise_scale": 0.02}
SHARED |= {"exclude_current_positions_from_observation": False}
HEALTH = SHARED | {"healthy_reward": 0.25, "terminate_when_unhealthy": False}
VARIANTS = [
    ("InvertedPendulum", {"frame_skip": 1, "reset_noise_scale": 0.1, "max_episode_steps": 7}),
    ("InvertedDoublePendulum", {"healthy_reward": 3}),
    ("Swimmer", SHARED),
    ("HalfCheetah", SHARED),
    ("Hopper", HEALTH | {"healthy_state_range": (-2, 2), "healthy_angle_range": (-1, 1)}),
    ("Walker2d", HEALTH | {"healthy_z_range": (1.1, 1.3)}),
    ("Ant", {"main_body": "aux_1", "contact_force_range": (-5, 20), "healthy_z_range": (0.45, 0.9)}),
    ("Ant", HEALTH | {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0.1}),
    ("Humanoid", HEALTH | {"include_cvel_in_observation": False, "contact_cost_range": (0.001, 0.05)}),
    ("Reacher", {"reward_dist_weight": 3, "reward_control_weight": 0.2, "frame_skip": 5}),
    ("Pusher", {"reward_near_weight": 2, "reward_dist_weight": 3, "reward_control_weight": 0.7}),
]
FOOT = '<body name="foot"'
TOE = """<body pos="0.1 0 -0.2"><joint name="toe" axis="0 1 0" range="-30 30"/><geom size="0.04"/></body>"""
TOE_MOTOR = '<actuator><motor joint="toe" gear="20" ctrlrange="-0.5 2"/>'
BEADS = '<body pos="0 0 0.3"><geom size="0.01" contype="0" conaffinity="0"/></body>' * 70
# Each is a task, replacements in its model file, and further arguments.
CHANGED = {
    "a longer leg": ("Hopper", {'size="0.04 0.25"': 'size="0.04 0.28"'}, {}),
    "a further joint": ("Hopper", {FOOT: TOE + FOOT, "<actuator>": TOE_MOTOR}, {}),
    "many bodies": ("Humanoid", {'<body name="lwaist"': BEADS + '<body name="lwaist"'}, {}),
    "another main body": (
        "Ant",
        {'<body name="aux_1"': TOE + '<body name="aux_1"', "<actuator>": TOE_MOTOR, 'integrator="RK4"': ""},
        {"main_body": "aux_2"},
    ),
    "a filtered motor": (
        "Reacher",
        {
            '<motor ctrllimited="true" ctrlrange="-1.0 1.0" gear="200.0" joint="joint0"': (
                '<general dyntype="filter" dynprm="0.05" ctrlrange="-1 1" gear="200" joint="joint0"'
            )
        },
        {},
    ),
}


def changed_file(name, replacements, path):
    text = Path(gymnasium.make(f"{name}-v5").unwrapped.fullpath).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)
    return path


def integration_state(env):
    kind = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(env.model, kind))
    mujoco.mj_getState(env.model, env.data, state, kind)
    return state


def start_like(original, twin, index):
    """Reset Gymnasium's environment to the pose that one of ours is in."""
    original.reset(seed=0)
    env = original.unwrapped
    state, nq, nv = twin._episodes.states[index], env.model.nq, env.model.nv
    mujoco.mj_resetData(env.model, env.data)
    env.set_state(state[1 : 1 + nq], state[1 + nq : 1 + nq + nv])
    return env._get_obs()


@pytest.mark.parametrize(("name", "kwargs"), [*((name, {}) for name in NAMES), *VARIANTS])
def test_steps_match_gymnasium(name, kwargs):
    assert_same_steps(name, kwargs)


@pytest.mark.parametrize("change", CHANGED)
def test_steps_match_gymnasium_on_a_changed_model(change, tmp_path):
    name, replacements, kwargs = CHANGED[change]
    assert_same_steps(name, kwargs | {"xml_file": str(changed_file(name, replacements, tmp_path / "own.xml"))})


def assert_same_steps(name, kwargs):
    # Two environments take turns in one simulator, so nothing may linger there between steps.
    twin = fastrl.make_vec(f"{name}-v5", 2, env_kwargs=kwargs, engine="compiled", threads=1, autoreset_mode="same_step")
    original = gymnasium.make(f"{name}-v5", **kwargs)
    assert (twin.single_observation_space, twin.single_action_space) == (
        original.observation_space,
        original.action_space,
    )
    observations, rng, ended, endings = twin.reset(seed=1)[0], np.random.default_rng(0), True, 0
    for _ in range(200):
        if ended:
            assert_allclose(observations[1], start_like(original, twin, 1), rtol=1e-6, atol=1e-30)
        actions = rng.uniform(-1.2, 1.2, twin.action_space.shape) * twin.action_space.high
        observations, rewards, terminated, truncated, info = twin.step(actions)
        expected, reward, *flags, _ = original.step(actions[1])
        assert [terminated[1], truncated[1]] == flags
        ended = any(flags)
        endings += ended
        assert_allclose(info["final_obs"][1] if ended else observations[1], expected, rtol=1e-6, atol=1e-30)
        assert rewards[1] == pytest.approx(reward, abs=1e-10)
        if not ended:
            assert_array_equal(twin._episodes.states[1, :-1], integration_state(original.unwrapped))
    if not kwargs and name not in ("Swimmer", "HalfCheetah", "Ant"):
        assert endings > 1


@pytest.mark.parametrize("name", NAMES)
def test_resets_have_gymnasiums_distribution(name):
    twin, original = fastrl.make_vec(f"{name}-v5", 300), gymnasium.make(f"{name}-v5")
    twin.reset(seed=0)
    original.reset(seed=0)
    theirs = np.array([(original.reset(), original.unwrapped.state_vector())[1] for _ in range(300)])
    ours = twin._episodes.states[:, 1 : 1 + theirs.shape[1]]
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4
    if name in ("Reacher", "Pusher"):
        point = slice(2, 4) if name == "Reacher" else slice(7, 9)
        radii = [np.linalg.norm(each[:, point], axis=1) for each in (ours, theirs)]
        assert stats.ks_2samp(*radii).pvalue > 1e-3
    velocities = slice(original.unwrapped.model.nq, None)
    assert stats.kurtosis(ours[:, velocities], None) == pytest.approx(
        stats.kurtosis(theirs[:, velocities], None), abs=0.6
    )


def test_results_do_not_depend_on_the_threads():
    runs = []
    for threads in (1, 2):
        envs = fastrl.make_vec("Hopper-v5", 16, threads=threads)
        envs.reset(seed=0)
        steps = [envs.step(actions)[0] for actions in np.random.default_rng(0).uniform(-1, 1, (40, 16, 3))]
        agent = fastrl.ES("Hopper-v5", preset=False, population=16, noise_table_size=10**5, threads=threads).learn(2000)
        runs.append((steps, agent.policy.weights))
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize(("algorithm", "name"), [("PPO", "Ant"), ("DDPG", "Humanoid")])
def test_a_resume_within_an_episode_is_exact(algorithm, name, tmp_path):
    sizes = {"rollout_steps": 10, "epochs": 1} if algorithm == "PPO" else {"train_every": 20, "buffer_size": 200}
    agent = getattr(fastrl, algorithm)(f"{name}-v5", preset=False, hidden=(8,), num_envs=2, total_steps=80, **sizes)
    agent.learn(20).save(tmp_path / "a.h5")
    resumed, unbroken = fastrl.load(tmp_path / "a.h5").learn().state_dict(), agent.learn().state_dict()
    assert agent.engine == "compiled"
    for part in ("policy", "envs", "parts"):
        np.testing.assert_equal(resumed[part], unbroken[part])


def test_es_balances_the_pendulum_in_gymnasiums_own_environment():
    agent = fastrl.ES("InvertedPendulum-v5", preset=False, hidden=(), population=32, sigma=0.1, noise_table_size=10**5)
    policy = agent.learn(60_000).policy
    assert fastrl.evaluate(policy, "InvertedPendulum-v5", episodes=3, engine="gymnasium").mean > 300  # Random: 5.


def test_an_unstable_simulation_ends_its_episode_with_a_warning(tmp_path, monkeypatch):
    envs = fastrl.make_vec("HalfCheetah-v5", 2)
    monkeypatch.chdir(tmp_path)  # Where MuJoCo would write its log.
    before = envs.reset(seed=0)[0]
    envs._episodes.states[0, 10:19] = 1e9
    with pytest.warns(UserWarning, match="unstable"):
        observations, rewards, terminated, *_ = envs.step(np.zeros((2, 6)))
    assert (terminated.tolist(), rewards[0]) == ([True, False], 0)
    assert_array_equal(observations[0], before[0])
    assert not envs.step(np.zeros((2, 6)))[2].any()
    assert not list(tmp_path.iterdir())


def test_an_engine_error_is_an_exception_on_any_thread(run_python):
    printed = run_python("""
        import mujoco
        import numpy as np
        import fastrl

        envs = fastrl.make_vec("HalfCheetah-v5", 16, threads=2)
        envs.reset(seed=0)
        options = envs._lockstep._runtime.env.model.opt
        integrator, options.integrator = options.integrator, 99
        for _ in range(20):
            try:
                envs.step(np.zeros((16, 6)))
            except fastrl.EnvError as error:
                print(error)
        try:  # MuJoCo's own bindings still report errors as they did.
            mujoco.mj_step(envs._lockstep._runtime.env.model, mujoco.MjData(envs._lockstep._runtime.env.model))
        except mujoco.FatalError:
            options.integrator = integrator
        print(envs.step(np.zeros((16, 6)))[0].shape)
    """).splitlines()
    assert len(printed) == 21
    assert all("MuJoCo failed in a step" in line and "integrator" in line for line in printed[:20])
    assert printed[-1] == "(16, 17)"


def test_an_argument_that_the_twin_lacks_runs_gymnasiums_environment_and_says_so():
    kwargs = {"max_geom": 10}
    with pytest.warns(UserWarning, match="Gymnasium's own environment.*max_geom"):
        assert EnvSource("Walker2d-v5", kwargs).engine == "gymnasium"
    with pytest.raises(ValueError, match="max_geom"):
        fastrl.make_vec("Walker2d-v5", env_kwargs=kwargs, engine="compiled")


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
@pytest.mark.parametrize("given", ["own.xml", "./own.xml", Path("own.xml"), "~/own.xml"])
def test_every_way_to_name_a_file_finds_it(given, engine, tmp_path, monkeypatch):
    changed_file(*CHANGED["a further joint"][:2], tmp_path / "own.xml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert fastrl.make_vec("Hopper-v5", env_kwargs={"xml_file": given}, engine=engine).action_space.shape == (1, 4)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("Hopper", "nowhere.xml", "cannot load the xml_file .*nowhere.xml"),
        ("Hopper", __file__, "cannot load the xml_file .*test_mujoco.py"),
        ("Ant", "inverted_pendulum.xml", "does not fit AntEnv"),
        ("Pusher", "hopper.xml", "does not fit PusherEnv"),
        ("InvertedPendulum", "hopper.xml", r"shape \(4,\) and would have \(12,\)"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(name, file, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        fastrl.make_vec(f"{name}-v5", env_kwargs={"xml_file": file})


def test_what_a_changed_model_cannot_do_is_said(tmp_path):
    sleepy = {'<option integrator="RK4" timestep="0.002"/>': '<option><flag sleep="enable"/></option>'}
    with pytest.warns(UserWarning, match="Gymnasium's own environment.*sleep"):
        EnvSource("Hopper-v5", {"xml_file": changed_file("Hopper", sleepy, tmp_path / "a.xml")})
    unlimited = {"<actuator>": '<actuator><general joint="foot_joint" ctrllimited="false" ctrlrange="0 0"/>'}
    with pytest.warns(UserWarning, match="no ctrlrange"):
        EnvSource("Hopper-v5", {"xml_file": changed_file("Hopper", unlimited, tmp_path / "a.xml")})


def test_a_mujoco_that_cannot_be_bound_runs_gymnasiums_environment_and_says_so(monkeypatch):
    monkeypatch.setattr(library, "_FUNCTIONS", ("mj_no_such_function",))
    library.bind.cache_clear()
    with pytest.warns(UserWarning, match="cannot be bound"):
        envs = fastrl.make_vec("Swimmer-v5", 2)
    assert isinstance(envs, gymnasium.vector.SyncVectorEnv)


@pytest.mark.parametrize(
    "kwargs", [{"frame_skip": 0}, {"healthy_z_range": (1,)}, {"healthy_reward": np.nan}, {"main_body": 99}]
)
def test_bad_arguments_are_named(kwargs):
    with pytest.raises(ValueError, match=f"{next(iter(kwargs))}|body"):
        fastrl.make_vec("Ant-v5", env_kwargs=kwargs)
