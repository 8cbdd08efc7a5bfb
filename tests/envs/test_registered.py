"""Our ids and vectors behave as Gymnasium's own."""

import gymnasium
import pytest

import fastrl
from tests.toy_envs import aim


@pytest.fixture(params=["object", "function"])
def env_id(request):
    """Its episodes last 8 steps."""
    fastrl.register("Aim-v0", aim() if request.param == "object" else lambda steps=8: aim(steps))
    yield "Aim-v0"
    del gymnasium.registry["Aim-v0"]


def length(env):
    env.reset(seed=0)
    return next((count for count in range(1, 70) if env.step(env.action_space.sample() * 0)[3]), None)


@pytest.mark.parametrize(("given", "steps"), [(None, 8), (3, 3), (20, 20), (-1, None)])
def test_max_episode_steps_replaces_the_limit(env_id, given, steps):
    env = gymnasium.make(env_id, max_episode_steps=given)
    assert length(env) == env.spec.max_episode_steps == steps
    assert length(gymnasium.make_vec(env_id, max_episode_steps=given)) == steps
    assert length(fastrl.make_vec(env_id, env_kwargs={"max_episode_steps": given})) == steps
    if steps:
        assert length(gymnasium.make(env.spec)) == steps


@pytest.mark.parametrize("env_id", ["function"], indirect=True)
def test_a_limit_that_follows_from_the_arguments(env_id):
    assert length(gymnasium.make(env_id, steps=30)) == 30


def test_the_built_in_id():
    assert gymnasium.spec("MultiGoal-v0").max_episode_steps == length(gymnasium.make("MultiGoal-v0")) == 50
    assert length(gymnasium.make("MultiGoal-v0", max_episode_steps=60)) == 60


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_a_render_mode_is_refused(env_id, error):
    with pytest.raises(error, match="cannot render"):
        gymnasium.make(env_id, render_mode="rgb_array")


@pytest.mark.parametrize("engine", ["compiled", "gymnasium"])
def test_a_vectors_spec_makes_the_same_task(engine):
    arguments = {"g": 3.0, "max_episode_steps": 7}
    spec = fastrl.make_vec("Pendulum-v1", 3, env_kwargs=arguments, engine=engine, autoreset_mode="same_step").spec
    assert (spec.id, spec.max_episode_steps) == ("Pendulum-v1", 7)
    again = gymnasium.make_vec(gymnasium.envs.registration.EnvSpec.from_json(spec.to_json()))
    assert again.get_attr("g") == (3.0,) * 3
    assert again.autoreset_mode == gymnasium.vector.AutoresetMode.SAME_STEP
    assert gymnasium.spec("Pendulum-v1").kwargs == {}


def test_mujoco_takes_a_number_for_a_flag():
    pytest.importorskip("mujoco")

    def falls(flag):
        envs = fastrl.make_vec("Hopper-v5", env_kwargs={"terminate_when_unhealthy": flag}, engine="compiled")
        envs.reset(seed=0)
        return any(envs.step([[1.0, 1.0, 1.0]])[2][0] for _ in range(60))

    assert falls(1)
    assert not falls(0)
