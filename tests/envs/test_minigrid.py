"""MiniGrid from its ids. bench/learning.py shows that PPO solves DoorKey."""

import importlib.util
import sys

import gymnasium
import pytest

import fastrl
from tests.training.support import iterate, small_ppo

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("minigrid"), reason="needs the minigrid extra")
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
MISSION = r"leaves out observation\['mission'\]"


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*new episodes")
def test_it_trains_evaluates_resumes_and_acts_on_raw_observations(tmp_path):
    with pytest.warns(UserWarning, match=MISSION) as caught:
        agent = small_ppo(DOOR_KEY, env_kwargs={"max_steps": 9}, eval_every=64, eval_episodes=2)
    assert len(caught) == 1
    iterate(agent, 1, out=tmp_path / "run")
    assert agent.history[0]["eval_length"] == 9
    assert iterate(fastrl.load(tmp_path / "run"), 1).steps == 128
    policy = fastrl.load_policy(tmp_path / "run")
    observation, _ = gymnasium.make(DOOR_KEY).reset(seed=0)
    assert policy.act(observation) == agent.policy.act({key: observation[key] for key in ("image", "direction")})
    episode = fastrl.rollout(policy, DOOR_KEY, max_episode_steps=2, render=True)
    assert [frame.shape for frame in episode.frames] == [(160, 160, 3)] * 3


@pytest.mark.parametrize("env", ["MiniGrid-GoToDoor-5x5-v0", "BabyAI-GoToRedBall-v0"])
def test_other_ids_have_a_preset_and_their_codes_are_not_taken_for_pixels(env):
    with pytest.warns(UserWarning, match=MISSION):
        agent = fastrl.PPO(env, convolutions="4:2:1", num_envs=1)
    assert agent.preset == "minigrid"
    assert set(agent.policy.observation_std[:147].tolist()) == {10}


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    monkeypatch.delitem(gymnasium.registry, DOOR_KEY, raising=False)
    with pytest.raises(ValueError, match="needs minigrid, from the minigrid extra: pip install"):
        fastrl.PPO(DOOR_KEY)
