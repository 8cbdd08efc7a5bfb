"""Memory, images and masks in training."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from tests.tasks.perception import catch, recall
from tests.training.support import assert_same_run, iterate

MEMORY = {"hidden": (), "recurrent_size": 8, "sequence_length": 12}
SIGHT = {"hidden": (32,), "activation": "relu", "convolutions": "8:4:2"}
ON_POLICY = {"num_envs": 8, "rollout_steps": 50, "epochs": 4, "learning_rate": 0.005}
OFF_POLICY = {"num_envs": 4, "learning_starts": 200, "buffer_size": 5000, "gradient_steps": 16, "gamma": 0.9}
RECALL, AIM, CATCH = recall(), recall(continuous=True), catch()
# The algorithm, its task, its settings, and the steps in which it must learn.
RUNS = {
    "ppo-gru": (fastrl.PPO, RECALL, {**MEMORY, **ON_POLICY, "recurrent": "gru"}, 8000),
    "reps-lstm": (fastrl.REPS, RECALL, {**MEMORY, "recurrent": "lstm", "min_steps": 400, "fourier_features": 0}, 8000),
    "ddpg-gru": (
        fastrl.DDPG,
        AIM,
        {
            **MEMORY,
            **OFF_POLICY,
            "recurrent": "gru",
            "value_hidden": (32,),
            "learning_rate": 0.005,
            "sequence_length": 6,
        },
        2500,
    ),
    "ppo-frames": (fastrl.PPO, CATCH, {**SIGHT, **ON_POLICY, "frame_stack": 2, "baseline": "shared"}, 30_000),
}


@pytest.mark.parametrize("run", RUNS)
def test_learns_and_resumes_exactly(run, tmp_path):
    algorithm, env, settings, steps = RUNS[run]
    agent = iterate(algorithm(env, total_steps=steps, **settings), 5)
    agent.save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent", env=env), 2), iterate(agent, 2))
    assert fastrl.evaluate(agent.learn().policy, env).mean > 0.7  # Chance is 0 at recall and 0.3 at catch.


@pytest.mark.parametrize("algorithm", [fastrl.DQN, fastrl.DDPG, fastrl.SAC])
def test_off_policy_convolutions_train_and_resume_exactly(algorithm, tmp_path):
    """bench/abilities.py shows that they learn."""
    env = CATCH if algorithm is fastrl.DQN else catch(continuous=True)
    agent = algorithm(env, **SIGHT, **OFF_POLICY | {"learning_starts": 0, "gradient_steps": 2})
    before = agent.policy.named_weights["conv0/w"]
    iterate(agent, 1).save(tmp_path / "agent")
    assert_same_run(iterate(fastrl.load(tmp_path / "agent", env=env), 1), iterate(agent, 1))
    assert np.abs(agent.policy.named_weights["conv0/w"] - before).max() > 1e-3


def test_a_recurrent_baseline_carries_its_memory_from_batch_to_batch():
    def values(*lengths):
        agent = fastrl.PPO(RECALL, **RUNS["ppo-gru"][2])
        actor = agent.run.actor
        found = [agent.baseline.values(actor, agent.run.envs.collect(actor, n)[0]) for n in lengths]
        return np.concatenate([each.now for each in found]), np.concatenate([each.next for each in found])

    (whole, whole_next), (split, split_next) = values(9), values(4, 5)
    np.testing.assert_array_equal(split, whole)
    np.testing.assert_array_equal(split_next[3], whole_next[3])
    assert len(np.unique(whole[4])) == len(np.unique(whole[6])) == 2  # Only the cue tells the episodes apart.


class Doors(gymnasium.Env):
    """One step. Door 0 is always shut, and another at random. The higher of the two open ones pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = ~np.isin(np.arange(4), [0, self.np_random.integers(1, 4)])
        return np.zeros(1, np.float32), {"action_mask": self.open}

    def step(self, action):
        assert self.open[action]
        return np.zeros(1, np.float32), float(action == np.flatnonzero(self.open)[-1]), True, False, {}


def test_masks_hold_in_sampling_likelihood_entropy_and_evaluation():
    agent = fastrl.TRPO(Doors, hidden=(), baseline="linear", num_envs=4, rollout_steps=32, max_kl=0.05)
    first = iterate(agent, 8).history[0]
    assert first["entropy"] == pytest.approx(np.log(2))
    assert max(row["approx_kl"] for row in agent.history) < 1e-6  # The graph's likelihood is the kernel's.
    assert agent.policy.named_weights["out/b"][0] == 0
    assert fastrl.evaluate(agent.policy, Doors).mean == 1


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("TD7", AIM, {"recurrent": "gru"}, "no setting"),
        ("DQN", RECALL, {"recurrent": "gru", "feedback": max}, "feedback"),
        (
            "ES",
            RECALL,
            {"initial_policy": fastrl.Policy(RECALL.observation_space, RECALL.action_space, recurrent="gru")},
            "recurrent",
        ),
        ("DDPG", AIM, {"recurrent": "gru", "expert": abs}, "expert"),
        (
            "DDPG",
            AIM,
            {"expert": fastrl.Policy(AIM.observation_space, AIM.action_space, recurrent="gru")},
            "without memory",
        ),
        ("DQN", CATCH, {"frame_stack": 2, "feedback": max}, "feedback"),
        ("TRPO", CATCH, {"convolutions": "", "baseline": "linear"}, "images"),
    ],
)
def test_unsupported_combinations_are_refused_at_construction(algorithm, env, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(fastrl, algorithm)(env, **settings)
