"""Double DQN in PyTorch, with fastrl's environments and its prioritised n-step replay.

python examples/torch_dqn.py
"""

import copy

import numpy as np
import torch
from torch import nn

import fastrl
from fastrl.arrays import TransitionBuffer


def train(env="CartPole-v1", *, steps=4000, num_envs=16, gamma=0.98, seed=0):
    """Returns two functions of a batch of observations: the best actions, and the values."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = fastrl.make_vec(env, num_envs)
    (width,), choices = envs.single_observation_space.shape, envs.single_action_space.n
    q = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, choices))
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 4e-3)
    fields = {"obs": (width, "float32"), "action": ((), "int64")}
    replay = TransitionBuffer(50_000, fields, num_envs=num_envs, n_step=10, gamma=gamma, alpha=0.6, seed=seed)

    @torch.no_grad()
    def best(observations):
        return q(torch.as_tensor(observations, dtype=torch.float32)).max(-1)

    obs, _ = envs.reset(seed=seed)
    ended = np.zeros(num_envs, bool)
    for step in range(steps):
        progress = step / steps
        explore = rng.random(num_envs) < max(0.05, 1 - 5 * progress)
        action = np.where(explore, rng.integers(choices, size=num_envs), best(obs).indices.numpy())
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        # The step after an ending only resets, so it is not valid.
        replay.add(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            valid=~ended,
        )
        obs, ended = next_obs, terminated | truncated

        sample = replay.sample(128, beta=0.4 + 0.6 * progress)
        batch = {name: torch.from_numpy(array) for name, array in sample.items()}
        with torch.no_grad():
            ahead = target(batch["next_obs"]).gather(1, best(batch["next_obs"]).indices[:, None])[:, 0]
            # The discount is 0 after a termination, but not at a time limit.
            wanted = batch["reward"] + batch["discount"] * ahead
        predicted = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - progress)
        optimizer.zero_grad()
        (batch["weights"] * nn.functional.huber_loss(predicted, wanted, reduction="none")).mean().backward()
        optimizer.step()
        replay.update_priorities(sample["indices"], (predicted.detach() - wanted).abs() + 1e-2)
        if step % 20 == 0:
            target.load_state_dict(q.state_dict())

    envs.close()
    return lambda x: best(x).indices.numpy(), lambda x: best(x).values.numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    act, _ = train()
    cartpole = fastrl.make_vec("CartPole-v1")
    observation, _ = cartpole.reset(seed=10_000)
    length, over = 0, False
    while not over:
        observation, _, fell, timed_out, _ = cartpole.step(act(observation))
        length, over = length + 1, fell[0] or timed_out[0]
    print("balanced for", length, "steps")
