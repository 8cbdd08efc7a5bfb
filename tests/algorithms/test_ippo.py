"""IPPO and MAPPO."""

import pickle

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.rollouts.records import trace_batch
from fastrl.training.teams import actors_of
from tests.tasks.games import PAIR, Parallel, Roles, Script, Shifts, Solo

SMALL = {"hidden": (8,), "num_envs": 4, "rollout_steps": 16, "batch_size": 64, "learning_rate": 0.01, "threads": 1}
SEEN = np.array([1, 0.5], np.float32)


def altered(**methods):
    return type("Altered", (Roles,), methods)


@pytest.mark.parametrize("algorithm", [fastrl.IPPO, fastrl.MAPPO])
def test_with_one_agent_it_is_ppo(algorithm):
    settings = SMALL | {"entropy_coef": 0.01, "epochs": 2, "gamma": 0.99, "seed": 3, "total_steps": 192}
    alone = algorithm(lambda: Solo("CartPole-v1"), **settings)
    shared = {name: value for name, value in vars(alone.settings).items() if hasattr(fastrl.PPO.settings_class, name)}
    ppo = fastrl.PPO("CartPole-v1", engine="gymnasium", preset=False, **shared)
    first = ppo.policy.weights
    assert np.abs(ppo.learn().policy.weights - first).max() > 0.01
    np.testing.assert_allclose(alone.learn().policy_for("only").weights, ppo.policy.weights, atol=1e-5)
    for name in ("episode_return", "value_loss", "steps", "updates", "episodes"):
        assert alone.history[-1][name] == pytest.approx(ppo.history[-1][name], rel=1e-4)


@pytest.fixture(scope="module")
def trained():
    return fastrl.MAPPO("Roles-v0", **SMALL, log_info=["paid"], eval_every=256, eval_episodes=3).learn(768)


def test_a_shared_network_learns_roles_by_its_index(trained):
    assert [trained.policy_for(agent).act(SEEN) for agent in "ab"] == [0, 1]
    assert trained.policy.act({"b": SEEN, "a": SEEN}, mask={"a": [0, 0, 1]}) == {"a": 2, "b": 1}
    last = trained.history[-1]
    assert [last[name] for name in ("eval_return", "eval_return/a", "eval_return/b", "steps")] == [4, 4, 4, 768]
    assert min(last["episode_return/a"], last["episode_return/b"]) > 3.5
    assert 0.5 < last["success_rate"] <= last["info/paid"] <= 1
    assert fastrl.evaluate(trained.best_policy, Roles, episodes=2).mean == 4


@pytest.mark.parametrize(("settings", "score"), [({"agent_index": False}, 2), ({"sharing": "none"}, 4)])
def test_without_an_index_only_separate_networks_do(settings, score):
    agent = fastrl.IPPO(Roles, **SMALL, **settings).learn(768)
    assert fastrl.evaluate(agent.policy, Roles, episodes=2).mean == score


def test_files_give_each_agent_its_policy_without_tensorflow(trained, tmp_path, run_python):
    trained.save(tmp_path / "agent.h5")
    trained.policy.save(tmp_path / "team.h5")
    trained.policy_for("b").save(tmp_path / "b.h5")
    code = """
        import sys, fastrl
        policies = [fastrl.load_policy(name).policy_for("b") for name in ("agent.h5", "team.h5")]
        print(*{policy.weights.tobytes().hex() for policy in [*policies, fastrl.load_policy("b.h5")]})
        assert not {"tensorflow", "pettingzoo"} & sys.modules.keys()
    """
    assert run_python(code) == trained.policy_for("b").weights.tobytes().hex()
    assert pickle.loads(pickle.dumps(trained.policy)).act({"b": SEEN}) == {"b": 1}


@pytest.mark.filterwarnings("ignore:.*new episodes")
def test_a_run_goes_on_with_other_environments_or_starts_another(trained, tmp_path):
    trained.save(path := tmp_path / "agent.h5")
    for num_envs in (4, 2):
        state = fastrl.load(path, num_envs=num_envs).state_dict()
        np.testing.assert_equal(
            [state[key] for key in ("policy", "learner")], [trained.state_dict()[key] for key in ("policy", "learner")]
        )
    for settings in ({}, {"sharing": "none"}):
        assert fastrl.IPPO(Roles, initial_policy=path, **settings).policy.act({"a": SEEN, "b": SEEN}) == {
            "a": 0,
            "b": 1,
        }
    with pytest.raises(ValueError, match="tells the agents"):
        fastrl.IPPO(Roles, initial_policy=path, agent_index=False)
    with pytest.raises(ValueError, match=r"agents \('a', 'b'\).*\('a', 'c'\)"):
        fastrl.load(path, env=altered(possible_agents=["a", "c"]))


@pytest.mark.parametrize(
    "damage",
    [
        {"biases": np.zeros((1, 8), "f")},
        {"biases": np.full((2, 8), np.nan, "f")},
        {"agents": ["a", "a"]},
        {"agents": 2},
    ],
)
def test_a_damaged_team_is_refused(trained, tmp_path, damage):
    trained.policy.save(path := tmp_path / "team.h5")
    tree = read_tree(path, ["policy"])
    tree["policy"]["shared"][0] |= damage
    write_tree(path, "policy", tree)
    with pytest.raises(fastrl.FileFormatError, match="agent"):
        fastrl.load_policy(path)


class Pictures(Shifts):
    def observation_space(self, agent):
        return spaces.Dict({"clock": PAIR, "picture": spaces.Box(0, 255, (4, 4, 1), np.uint8)})

    def observe(self, agent):
        return {"clock": super().observe(agent), "picture": np.full((4, 4, 1), 50 * self.time, np.uint8)}


@pytest.mark.parametrize(
    "settings",
    [
        {"observation_clip": 0.5},
        {"hidden": (), "recurrent": "lstm", "recurrent_size": 3},
        {"convolutions": "2:2:1", "frame_stack": 2, "join_after": 1, "layer_norm": True},
        {"policy_keys": ["clock"], "network": lambda layers, seen: layers.dense("own", seen, 4)},
    ],
    ids=["clipped", "memory", "images", "own"],
)
def test_the_network_in_training_is_the_one_that_each_agent_gets(settings):
    agent = fastrl.MAPPO(Pictures, num_envs=2, **settings)
    (trainee,), (network,) = agent.learner.team.trainees, agent.learner.networks
    trainee.weights = weights = np.random.default_rng(0).normal(0, 0.3, trainee.weights.shape).astype("f")
    np.testing.assert_allclose(trainee.weights, weights, rtol=1e-6)
    batch = trainee.batch_of(agent.run.envs.collect([actors_of(agent.policy)], 7)[0])
    actor = trainee.actor
    scores = trace_batch(actor.spec, actor.weights, actor.scaling, batch.observations, batch).outputs
    chosen = np.take_along_axis(scores, batch.samples.astype(int), axis=2)[:, :, 0]
    log_probs = chosen - np.log(np.exp(scores).sum(axis=2))
    np.testing.assert_allclose(log_probs[batch.valid], batch.log_probs[batch.valid], atol=1e-5)

    other_state = batch.observations.copy()
    other_state[:, :, -5] = -100
    values = [network.baseline.values(actor, each).now for each in (batch, batch._replace(observations=other_state))]
    assert np.abs(values[0] - values[1]).max() > 1e-3
    np.testing.assert_equal(trace_batch(actor.spec, actor.weights, actor.scaling, other_state, batch).outputs, scores)


def test_a_recurrent_critic_keeps_its_memory_over_a_pause():
    def values(*lengths):
        agent = fastrl.IPPO(Shifts, num_envs=1, recurrent="gru", recurrent_size=3)
        (trainee,), (network,) = agent.learner.team.trainees, agent.learner.networks
        batches = [trainee.batch_of(agent.run.envs.collect([actors_of(agent.policy)], steps)[0]) for steps in lengths]
        return np.concatenate(
            [network.baseline.values(trainee.actor, each).now[each.valid[:, 2], 2] for each in batches]
        )

    np.testing.assert_array_equal(values(3, 2), values(5))


def test_an_agent_that_never_acts_keeps_its_network():
    agent = fastrl.IPPO(Shifts, **SMALL, sharing="none")
    before = agent.policy
    agent.learn(64)
    moved = [(agent.policy_for(name).weights != before.policy_for(name).weights).any() for name in before.agents]
    assert moved == [True, True, True, False]
    assert agent.history[-1]["episode_return"] == pytest.approx(133 / 3)


class Unlike(Roles):
    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "a" else spaces.Box(0, 2, ())


def test_unlike_agents_get_networks_of_their_own():
    team = fastrl.MAPPO(Unlike).policy
    assert [type(team.policy_for(agent).action_space) for agent in "ab"] == [spaces.Discrete, spaces.Box]
    with pytest.raises(ValueError, match="different policies; use policy_for"):
        team.act(SEEN)
    with pytest.raises(ValueError, match=r"sharing='all'.*agent 'b'.*Box.*agent 'a'.*Discrete"):
        fastrl.MAPPO(Unlike, sharing="all")


def masked(where, mask):
    """Agent b has that mask from the second step on."""

    def allowed(self, agent):
        return np.array(mask if agent == "b" and self.time else [1, 1, 1], np.int8)

    class InInfo(Roles):
        def step(self, actions):
            assert allowed(self, "b")[actions["b"]]
            *result, infos = super().step(actions)
            return *result, {agent: {"action_mask": allowed(self, agent)} for agent in infos if where == "info"}

    class InObservation(InInfo):
        def observation_space(self, agent):
            return spaces.Dict({"observation": PAIR, "action_mask": spaces.MultiBinary(3)})

        def observe(self, agent):
            return {"observation": super().observe(agent), "action_mask": allowed(self, agent)}

    return InInfo if where == "info" else InObservation


@pytest.mark.parametrize("where", ["info", "observation"])
def test_masks_hold_when_acting_and_when_updating(where):
    keys = {"policy_keys": ["observation"]} if where == "observation" else {}
    agent = fastrl.IPPO(masked(where, [0, 0, 1]), **SMALL | keys | {"learning_rate": 1e-9}).learn(64)
    assert agent.history[-1]["entropy"] == pytest.approx(np.log(3) * 5 / 8, abs=0.01)
    assert fastrl.evaluate(agent.policy, masked(where, [0, 0, 1]), deterministic=False).agent_means["b"] < 1
    with pytest.raises(ValueError, match=rf"agent 'b': {where}\['action_mask'\] forbids every action"):
        fastrl.IPPO(masked(where, [0, 0, 0])).learn(1)


def test_text_is_left_out_with_a_warning_and_the_order_of_parts_does_not_matter():
    parts = [("first", PAIR), ("second", spaces.Discrete(2)), ("mission", spaces.Text(3))]
    env = altered(
        observation_space=lambda self, agent: spaces.Dict(parts if agent == "a" else parts[::-1]),
        observe=lambda self, agent: {"first": SEEN, "second": 1, "mission": "go"},
    )
    with pytest.warns(UserWarning, match=r"leaves out observation\['mission'\]"):
        team = fastrl.IPPO(env, sharing="all").policy
    seen = []
    fastrl.evaluate(team, env, episodes=2, opponent=lambda observation, mask: seen.append(observation["second"]) or 0)
    assert seen == [1] * 8


def test_a_checkpoint_holds_the_most_networks_that_are_allowed(tmp_path):
    fastrl.MAPPO(crowd := altered(possible_agents=list(range(64))), sharing="none", num_envs=1).save(tmp_path / "a.h5")
    assert fastrl.load(tmp_path / "a.h5", env=crowd).policy.agents == tuple(range(64))
    with pytest.raises(ValueError, match="65 networks"):
        fastrl.IPPO(altered(possible_agents=list(range(65))), sharing="none")


@pytest.mark.parametrize("missing", [{}, {"state": np.zeros(3)}, {"state": lambda self: None}])
def test_a_state_can_be_missing_in_several_ways(missing):
    own = {
        name: value for name, value in (vars(Parallel) | vars(Roles)).items() if name not in ("metadata", "__dict__")
    }
    bare = type("Bare", (pettingzoo.ParallelEnv,), own | missing)
    assert fastrl.MAPPO(bare).run.envs.view_size == 2 + 2 + 2


def test_workers_change_nothing():
    here = fastrl.MAPPO(Roles, **SMALL).learn(128)
    with fastrl.MAPPO(Roles, workers=2, **SMALL) as apart:
        np.testing.assert_equal(apart.learn(128).state_dict()["policy"], here.state_dict()["policy"])


def test_an_object_is_one_environment_that_evaluations_leave_alone():
    agent = fastrl.IPPO(env := Roles(), eval_every=10)
    assert agent.num_envs == 1
    for eval_env in (None, env):
        with pytest.raises(ValueError, match="apart from the one in training"):
            agent.learn(eval_env=eval_env)
    with pytest.raises(ValueError, match="the same object each time"):
        fastrl.IPPO(lambda: env)


def stepping(change):
    return altered(step=lambda self, actions: change(self, list(Roles.step(self, actions))))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Script([(0, (0, 0))]), "parallel interface.*take turns.*SelfPlay"),
        ("Nim-v0", "take turns"),
        ("CartPole-v1", "single agent; PPO"),
        ("Role-v0", "unknown environment 'Role-v0'; did you mean 'Roles-v0'"),
        ("tictactoe_v3", "did you mean 'classic/tictactoe-v3'"),
        (3, "must be a PettingZoo environment"),
        (altered(possible_agents=[]), "possible_agents must be a list of one or more"),
        (altered(possible_agents=[("a", 1)]), "by text or whole numbers"),
        (altered(observation_space=lambda self, agent: PAIR if agent == "a" else spaces.Text(3)), "agent 'b'.*Text"),
        (altered(action_space=lambda self, agent: spaces.Text(3)), "agent 'a': actions must be"),
        (altered(action_space=lambda self, agent: None), "action space of agent 'a' is no Gymnasium space"),
        (
            altered(observe=lambda self, agent: np.zeros(2 + (agent == "b"))),
            r"agent 'b'.*shape \(3,\), expected \(2,\)",
        ),
        (altered(observe=lambda self, agent: np.full(2, np.nan)), "NaN or infinite observation for 'a'"),
        (altered(state=lambda self: np.zeros(self.time + 1)), r"state\(\) does not fit"),
        (altered(reset=lambda self, seed: Roles.reset(self, seed)[0]), r"reset must return \(observations, infos\)"),
        (stepping(lambda env, result: result[:4]), "step must return"),
        (stepping(lambda env, result: [{}, *result[1:]]), "agent 'a': it is to act, but has no observation"),
        (stepping(lambda env, result: [result[0], env.each("1"), *result[2:]]), "agent 'a': reward must be one number"),
        (stepping(lambda env, result: env.agents.append("c") or result), "'c', which is not among its possible_agents"),
    ],
)
def test_a_bad_environment_gets_a_clear_error(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrl.MAPPO(env).learn(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda env, result: env.agents.clear() or result, "left env.agents without a termination"),
        (lambda env, result: [result[0], {}, *result[2:]], "no reward to agent"),
    ],
)
def test_what_an_environment_leaves_out_is_warned_of(change, message):
    with pytest.warns(UserWarning, match=message):
        fastrl.evaluate(fastrl.IPPO(Roles).policy, stepping(change), episodes=1)


@pytest.mark.parametrize("env", [Roles, Roles(), "Roles-v0", "classic/tictactoe-v3"])
def test_the_methods_for_one_agent_point_to_these(env):
    with pytest.raises(TypeError, match="several agents, where one is needed; IPPO or MAPPO"):
        fastrl.PPO(env)
