"""PPO in PyTorch for discrete actions, with fastrl's environments and kernels.

python examples/torch_ppo.py
"""

import numpy as np
import torch
from torch import nn

import fastrl
from fastrl.arrays import RunningStats, center_advantages, gae, sample_categorical


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(env="CartPole-v1", *, iterations=40, num_envs=32, steps=64, gamma=0.98, seed=0):
    """Returns two functions of a batch of observations: the best actions, and the values."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = fastrl.make_vec(env, num_envs)
    (width,) = envs.single_observation_space.shape
    actor, critic = network(width, envs.single_action_space.n), network(width, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 2e-3)
    stats = RunningStats(width)

    def inputs(observations):
        return torch.as_tensor(stats.normalize(observations, clip=5), dtype=torch.float32)

    def log_likelihood(x, actions):
        return actor(x).log_softmax(-1).gather(-1, actions[..., None])[..., 0]

    obs, _ = envs.reset(seed=seed)
    ended = np.zeros(num_envs, bool)
    for iteration in range(iterations):
        record = []
        with torch.no_grad():
            for _ in range(steps):
                action = sample_categorical(rng, logits=actor(inputs(obs)))
                next_obs, reward, terminated, truncated, _ = envs.step(action)
                # The step after an ending only resets. So next_obs is always the true successor.
                record.append((obs, action, reward, next_obs, terminated, truncated, ~ended))
                obs, ended = next_obs, terminated | truncated
            seen, actions, rewards, successors, terminated, truncated, valid = map(np.stack, zip(*record, strict=True))
            values, next_values = critic(inputs(seen))[..., 0], critic(inputs(successors))[..., 0]
            advantages, returns = gae(rewards, values, next_values, terminated, truncated, gamma=gamma, valid=valid)
            x, actions = inputs(seen[valid]), torch.as_tensor(actions[valid])
            advantages = torch.as_tensor(center_advantages(advantages[valid]), dtype=torch.float32)
            returns = torch.as_tensor(returns[valid], dtype=torch.float32)
            old = log_likelihood(x, actions)

        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - iteration / iterations)
        for _ in range(4):
            for rows in torch.randperm(len(x)).chunk(8):
                ratio = (log_likelihood(x[rows], actions[rows]) - old[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
                error = critic(x[rows])[:, 0] - returns[rows]
                optimizer.zero_grad()
                (0.5 * error.square() - gain).mean().backward()
                optimizer.step()
        if iteration + 1 < iterations:  # The networks that are returned keep the statistics they trained on.
            stats.update(seen, valid=valid)

    envs.close()
    return (
        lambda observations: actor(inputs(observations)).argmax(-1).numpy(),
        lambda observations: critic(inputs(observations))[:, 0].detach().numpy(),
    )


def mean_return(act, env="CartPole-v1", episodes=20):
    envs = fastrl.make_vec(env, episodes)
    obs, _ = envs.reset(seed=10_000)
    totals, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(act(obs))
        totals += reward * running
        running &= ~(terminated | truncated)
    return totals.mean()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("mean return:", mean_return(train()[0]))
