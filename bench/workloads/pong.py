"""Whole PPO training on Pong. Both sides step ale-py's vector environment, which is the fastest way for either."""

import numpy as np
from workloads._ppo import adam_steps

TARGET = 1.5
IN_RELEASE = False
WARM_UP_ROUNDS = 1
NUM_ENVS, ROLLOUT_STEPS, BATCH_SIZE, EPOCHS = 8, 128, 256, 4


def ours():
    import fastrl

    sizes = {"num_envs": NUM_ENVS, "rollout_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "epochs": EPOCHS}
    agent = fastrl.PPO("ALE/Pong-v5", **sizes)
    while True:
        agent.learn(NUM_ENVS * ROLLOUT_STEPS)
        yield agent.steps, agent.updates


def _games():
    from ale_py.vector_env import AtariVectorEnv
    from stable_baselines3.common.vec_env import VecEnv

    games = AtariVectorEnv("pong", NUM_ENVS, repeat_action_probability=0.25, autoreset_mode="SameStep")

    class Games(VecEnv):
        def reset(self):
            return games.reset(seed=0)[0]

        def step_async(self, actions):
            games.send(actions)

        def step_wait(self):
            frames, rewards, terminated, truncated, info = games.recv()
            ended = terminated | truncated
            infos = [{} for _ in ended]
            for env in np.flatnonzero(ended):
                infos[env] = {"terminal_observation": info["final_obs"][env], "TimeLimit.truncated": truncated[env]}
            return frames, rewards.astype(np.float32), ended, infos

        def get_attr(self, attr_name, indices=None):
            return [None] * NUM_ENVS

        close = set_attr = env_method = env_is_wrapped = None

    return Games(NUM_ENVS, games.single_observation_space, games.single_action_space)


def with_sb3():
    """With PyTorch on every core, its default."""
    import stable_baselines3

    sizes = {"n_steps": ROLLOUT_STEPS, "batch_size": BATCH_SIZE, "n_epochs": EPOCHS}
    model = stable_baselines3.PPO("CnnPolicy", _games(), policy_kwargs={"net_arch": []}, **sizes)
    while True:
        model.learn(NUM_ENVS * ROLLOUT_STEPS, reset_num_timesteps=False)
        yield model.num_timesteps, adam_steps(model.policy)


PEERS = {"stable_baselines3": with_sb3}
