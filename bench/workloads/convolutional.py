"""PPO with the Nature CNN, shared by policy and value, on 84x84x4 images."""

import gymnasium
import numpy as np
from workloads._ppo import adam_steps

TARGET = 1
NUM_ENVS, ROLLOUT_STEPS, BATCH_SIZE, EPOCHS = 8, 64, 256, 4


class Slides(gymnasium.Env):
    """Shows stored noise, so that the environment itself costs next to nothing."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)
    slides = np.random.default_rng(0).integers(256, size=(101, 84, 84, 4), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self.shown = 0
        return self.slides[0], {}

    def step(self, action):
        self.shown += 1
        return self.slides[self.shown], float(action == self.shown % 6), self.shown == 100, False, {}


def ours():
    import fastrl

    network = {"convolutions": "nature", "hidden": (512,), "activation": "relu", "baseline": "shared"}
    sizes = {"num_envs": NUM_ENVS, "rollout_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "epochs": EPOCHS}
    agent = fastrl.PPO(Slides, normalize_observations=False, normalize_rewards=False, **network, **sizes)
    while True:
        agent.learn(NUM_ENVS * ROLLOUT_STEPS)
        yield agent.steps, agent.updates


def _rounds_of(library, updates_of):
    from stable_baselines3.common.env_util import make_vec_env

    sizes = {"n_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "n_epochs": EPOCHS}
    model = library.PPO("CnnPolicy", make_vec_env(Slides, NUM_ENVS), policy_kwargs={"net_arch": []}, **sizes)
    while True:
        model.learn(NUM_ENVS * ROLLOUT_STEPS, reset_num_timesteps=False)
        yield model.num_timesteps, updates_of(model.policy)


def with_sbx():
    """It shares the convolutions too, but passes through them once for each of its two losses."""
    import sbx

    return _rounds_of(sbx, lambda policy: policy.actor_state.step)


def with_sb3():
    """With PyTorch on every core, its default."""
    import stable_baselines3

    return _rounds_of(stable_baselines3, adam_steps)


PEERS = {"sbx": with_sbx, "stable_baselines3": with_sb3}
