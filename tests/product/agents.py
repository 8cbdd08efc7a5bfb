"""A tiny agent of every algorithm, with its schedules and its rarer kinds of state switched on."""

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl
from fastrl.algorithms.catalog import ALGORITHMS
from tests.tasks import games  # noqa: F401  It registers ids.
from tests.toy_envs import Sampler

gymnasium.register("Entries-v0", lambda: Sampler(spaces.Box(0, 1), spaces.MultiDiscrete([3, 2], start=[-1, 0])))

SHARED = {"preset": False, "hidden": (4,), "num_envs": 2, "total_steps": 10**6, "checkpoint_seconds": 0}
FALLING = {"learning_rate": "linear:1e-3,1e-4"}
STEPS = {"rollout_steps": 16, "batch_size": 32, "epochs": 1, **FALLING}
REPLAY = {"buffer_size": 40, "learning_starts": 0, "train_every": 16, "gradient_steps": 2, "batch_size": 8, **FALLING}
IMITATION = {**STEPS, "learner": "ppo", "critic_hidden": (4,), "critic_epochs": 1}
CODED = {**IMITATION, "recognition_hidden": (4,), "recognition_epochs": 1}
BRIEF = {"env_kwargs": {"max_episode_steps": 5}}
GOALS = [{"goal": [2, 0]}, {"goal": [0, 2]}]
RUNS = {
    "es": ("Pendulum-v1", {"population": 4, "noise_table_size": 1000, "sigma": "linear:0.1,0.01"}),
    "npo": ("Pendulum-v1", {**STEPS, "optimizer": "penalized", "loss": "surrogate", "lbfgs_iterations": 2}),
    "vpg": ("CartPole-v1", {"rollout_steps": 16, "baseline": "linear"}),
    "trpo": ("CartPole-v1", {**STEPS, "cg_iterations": 2}),
    "tnpg": ("Pendulum-v1", {**STEPS, "cg_iterations": 2}),
    "ppo": ("CartPole-v1", {**STEPS, "eval_every": 64, "eval_episodes": 2, "keep_checkpoints": 2}),
    "reps": ("CartPole-v1", {"min_steps": 30, "max_episode_steps": 20, "lbfgs_iterations": 2}),
    "hapg": ("CartPole-v1", {"max_episode_steps": 20, "rollout_episodes": 2, "inner_episodes": 1, "inner_updates": 1}),
    "tenpo": ("MultiGoal-v0", {"max_episode_steps": 10, "epochs": 1, "rollout_episodes": 2, "tasks": GOALS}),
    "diverse": ("CartPole-v1", {**STEPS, "policies": 2, "diversity_hidden": (4,)}),
    "dqn": ("CartPole-v1", {**REPLAY, "prioritized_replay": True, "n_step": 2}),
    "pqn": ("CartPole-v1", STEPS),
    "ddpg": ("Pendulum-v1", {**REPLAY, "action_noise": "ou", "param_noise": True}),
    "td3": ("Pendulum-v1", REPLAY),
    "td7": ("Pendulum-v1", {**REPLAY, **BRIEF, "embedding_size": 3, "target_update_every": 3, "assessment_after": 8}),
    "sac": ("Pendulum-v1", REPLAY),
    "tqc": ("Pendulum-v1", {**REPLAY, "quantiles": 3, "dropped_quantiles": 1, "prioritized_replay": True}),
    "bc": ("CartPole-v1", {"batch_size": 8, "gradient_steps": 2, **FALLING}),
    "gail": ("CartPole-v1", {**IMITATION, "critic_buffer_size": 40}),
    "infogail": ("CartPole-v1", CODED),
    "hgail": ("CartPole-v1", CODED),
    "ippo": ("Roles-v0", {**STEPS, "sharing": "none"}),
    "mappo": ("Roles-v0", {**STEPS, "eval_every": 64, "eval_episodes": 2}),
    "selfplay": ("Nim-v0", {**STEPS, "pool_size": 2, "snapshot_every": 64, "agent_index": True}),
}
# Further ones, as ALGORITHM-VARIANT.
MEMORY = {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2, "burn_in": 0}
OFFLINE = {"offline": True, "buffer_size": 40, "gradient_steps": 2, "batch_size": 8, **FALLING}
VARIANTS = {
    "dqn-quantiles-memory": ("CartPole-v1", {**REPLAY, **MEMORY, "quantiles": 3, "n_step": 1}),
    "sac-discrete": ("CartPole-v1", REPLAY),
    "sac-memory": ("Pendulum-v1", {**REPLAY, **MEMORY}),
    "dqn-entries": ("Entries-v0", REPLAY),
    "td3-offline": ("Pendulum-v1", OFFLINE),
    "td7-offline": ("Pendulum-v1", {**OFFLINE, "embedding_size": 3, "target_update_every": 3}),
    "dqn-hindsight": ("BitFlip-v0", {**REPLAY, "hindsight": "future"}),
}


def one_agents(policy):
    return policy.policy_for(policy.agents[-1]) if isinstance(policy, fastrl.TeamPolicy) else policy


def tiny(name, **changes):
    env, settings = (RUNS | VARIANTS)[name]
    if "offline" in name:
        rows = np.random.default_rng(0).normal(size=(20, 3))
        steps = fastrl.Demonstrations(rows, rows[:, 2], lengths=[12, 8], extras={"rewards": rows[:, 0]})
        settings = settings | {"demonstrations": steps}
    if "gail" in name or name == "bc":
        rows = np.random.default_rng(0).normal(0, 0.1, (20, 4))
        settings = settings | {"demonstrations": fastrl.Demonstrations(rows, rows[:, 2] > 0, lengths=[12, 8])}
    return ALGORITHMS[name.partition("-")[0]](env, **SHARED | settings | changes)
