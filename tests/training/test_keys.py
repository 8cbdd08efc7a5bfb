"""policy_keys and value_keys, and the agent's value."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.networks import own_networks as own
from tests.product.agents import REPLAY
from tests.training.support import assert_same_run, iterate, small_es, small_ppo

ONE = spaces.Box(-9, 9, (1,))
PARTS = {"aside": spaces.Box(-9, 9, (2,)), "prize": ONE, "target": ONE}
KEYS = {"policy_keys": ("target",), "value_keys": ("target", "prize")}


def _reset(state, obs, rng):
    obs["aside"][:] = 7
    obs["prize"][0] = state[0] = rng.uniform(0, 8)
    obs["target"][0] = state[1] = rng.uniform(-1, 1)


def _step(state, action, obs, rng):
    return state[0] - abs(action[0] - state[1]), True


def lottery(parts=PARTS):
    """One step, which pays a prize that only `prize` shows, less the distance from the target."""
    return fastrl.CompiledEnv(
        _reset,
        _step,
        initial_state=[0, 0],
        observation_space=spaces.Dict(parts),
        action_space=spaces.Box(-1, 1, (1,)),
        max_episode_steps=1,
    )


class WithText(gymnasium.Env):
    observation_space = spaces.Dict(mission=spaces.Text(9), target=ONE)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"mission": "go", "target": self.np_random.uniform(-1, 1, 1).astype(np.float32)}
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(float(action[0] - self.seen["target"][0])), True, False, {}


def sac(env, **settings):
    return fastrl.SAC(env, **{"hidden": (32,), "num_envs": 2} | REPLAY | settings)


def test_only_a_privileged_critic_explains_the_prize():
    blind, seeing = (
        iterate(small_ppo(lottery(), learning_rate=0.02, **keys), 40) for keys in ({"policy_keys": "target"}, KEYS)
    )
    assert blind.history[-1]["explained_variance"] < 0.2 < 0.8 < seeing.history[-1]["explained_variance"]
    values = seeing.query({"target": np.zeros((2, 1)), "prize": [[2.0], [6.0]]}, "value")["value"]
    np.testing.assert_allclose(values, [1.6, 5.6], atol=0.6)  # In the rewards' own units.
    with pytest.raises(ValueError, match=r"observation\['prize'\] is missing"):
        seeing.query({"target": np.zeros(1)}, "value")


def test_a_critic_of_q_sees_it_too():
    agent = sac(lottery(), **KEYS, buffer_size=2000, gradient_steps=16, batch_size=32, learning_rate=0.01).learn(1600)
    observations = {"target": np.zeros((2, 1)), "prize": [[2.0], [6.0]]}
    found = agent.query(observations, ["value", "action", "log_prob"])
    np.testing.assert_allclose(found["value"], [2, 6], atol=0.6)
    np.testing.assert_array_equal(found["value"], agent.q_values(observations))
    assert found["action"][0] == found["action"][1] == agent.policy.act({"target": [0.0]})


@pytest.mark.parametrize(
    "make",
    [
        lambda env: small_ppo(env, **KEYS),
        lambda env: small_ppo(env, policy_keys=("target", "aside"), value_keys="prize", baseline="linear"),
        lambda env: small_ppo(env, value_keys="prize"),
        lambda env: small_es(env, policy_keys="target"),
        lambda env: sac(env, **KEYS, network=own.residual, hidden=(64, 64)),
    ],
)
@pytest.mark.filterwarnings("ignore:hidden does nothing")
def test_the_deployed_policy_needs_only_its_own_parts_and_the_run_resumes(make, tmp_path):
    agent = iterate(make(lottery()), 2)
    agent.save(tmp_path / "agent.h5")
    policy = fastrl.load_policy(tmp_path / "agent.h5")
    keys = agent.settings.policy_keys or tuple(PARTS)
    assert tuple(policy.observation_space) == keys
    whole = lottery().observation_space.sample()
    assert policy.act({key: whole[key] for key in keys}) == agent.run.policy.act(whole) == policy.act(whole)
    scores = [fastrl.evaluate(policy, lottery(), episodes=3, engine=engine).lengths for engine in ("auto", "gymnasium")]
    np.testing.assert_equal(scores, np.ones((2, 3)))
    assert set(fastrl.record_demonstrations(policy, lottery(), episodes=1).observations) == set(keys)

    reordered = dataclasses.replace(lottery(), observation_space=spaces.Dict(list(PARTS.items())[::-1]))
    resumed = fastrl.load(tmp_path / "agent.h5", env=reordered, network=agent.settings.network)
    np.testing.assert_equal(iterate(resumed, 1).state_dict()["learner"], iterate(agent, 1).state_dict()["learner"])


def test_parts_that_nobody_sees_are_left_out_on_either_engine():
    for engine in ("compiled", "gymnasium"):
        agent = iterate(small_ppo(lottery(), **KEYS, engine=engine), 1)
        np.testing.assert_allclose(agent.run.observation_stats.mean, [0, 4], atol=1)


def test_a_policy_acts_on_the_right_columns_of_a_compiled_environment():
    policy = fastrl.Policy(spaces.Dict(PARTS), spaces.Box(-1, 1, (1,)), keys="target", hidden=()).with_weights([1, 0])
    prizes = fastrl.record_demonstrations(policy, lottery(), episodes=50).extras["rewards"]
    assert prizes.min() >= 0
    idle = fastrl.evaluate(policy.with_weights([0, 0]), lottery(), episodes=200).mean
    assert fastrl.evaluate(policy, lottery(), episodes=200).mean - idle == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("env", [WithText, gymnasium.vector.SyncVectorEnv([WithText] * 2)])
def test_text_can_be_left_out(env):
    with pytest.warns(UserWarning, match=r"leaves out observation\['mission'\]"):
        assert list(small_ppo(env).policy.observation_space) == ["target"]
    with pytest.raises(TypeError, match="policy_keys can leave out the part 'mission'"):
        small_ppo(env, policy_keys=["target", "mission"])
    agent = iterate(small_ppo(env, policy_keys=["target"], eval_every=16, eval_episodes=2), 1, eval_env=WithText)
    assert agent.history[0]["eval_length"] == 1
    assert fastrl.rollout(agent.policy, WithText()).observations["mission"] == ("go",)


def test_a_policy_with_keys_starts_another_run():
    first = iterate(small_ppo(lottery(), policy_keys="target"), 1)
    second = small_ppo(lottery(), initial_policy=first.policy, value_keys=("prize",))
    assert second.policy.act({"target": [0.5]}) == pytest.approx(first.policy.act({"target": [0.5]}), abs=1e-6)


def test_bad_keys_are_refused():
    with pytest.raises(ValueError, match="unknown part in value_keys 'price'; did you mean 'prize'"):
        small_ppo(lottery(), policy_keys="target", value_keys="price")
    with pytest.raises(ValueError, match="unknown part in value_keys 'price'"):
        small_ppo(lottery(), value_keys="price")
    with pytest.raises(ValueError, match="policy_keys names parts of a Dict observation, but the environment has Box"):
        small_ppo(policy_keys="target")
    with pytest.raises(TypeError, match="one or more parts"):
        small_ppo(lottery(), policy_keys=())
    with pytest.raises(ValueError, match="baseline='shared'"):
        small_ppo(lottery(), **KEYS, baseline="shared")


@pytest.mark.parametrize("baseline", ["network", "shared"])
def test_a_recurrent_value_follows_its_state(baseline):
    agent = small_ppo(recurrent="lstm", recurrent_size=3, baseline=baseline, normalize_rewards=False)
    batch = agent.collector.collect().batch
    expected = agent.baseline.values(agent.run.actor, batch).now[:5, 0]
    state = None
    for observation, value in zip(batch.observations[:5, 0], expected, strict=True):
        found = agent.query(observation, ["value", "state"], state=state)
        state = found["state"]
        assert found["value"] == pytest.approx(value, abs=1e-6)


def test_dqns_value_is_the_best_allowed_q_and_others_have_none(tmp_path):
    agent = fastrl.DQN("CartPole-v1", preset=False)
    q = agent.q_values(np.ones(4))
    assert agent.query(np.ones(4), "value")["value"] == q.max()
    assert agent.query(np.ones(4), "value", mask=q < q.max())["value"] == q.min()
    for other in (small_es(), small_ppo(baseline="linear")):
        with pytest.raises(ValueError, match="has no value function"):
            other.query(np.ones(4), "value")
    assert_same_run(agent, fastrl.DQN("CartPole-v1", preset=False))  # Asking changes nothing.
