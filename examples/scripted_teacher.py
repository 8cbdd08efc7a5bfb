"""DQN on MountainCar, with a teacher who comments on one step in ten."""

import numpy as np

import fastrl

rng = np.random.default_rng(0)


def teacher(observation, action):
    """Approves of pushing the way that the car is already moving."""
    if rng.random() > 0.1:
        return None
    return 1.0 if action == (2 if observation[1] > 0 else 0) else -1.0


agent = fastrl.DQN("MountainCar-v0", feedback=teacher, rl_importance=0, total_steps=30_000)
agent.learn(5_000)
print("following the teacher:", fastrl.evaluate(agent.policy, "MountainCar-v0"))

agent.rl_importance = 0.3  # Q now chooses three actions in ten, and has learned from every step so far.
agent.learn()
agent.rl_importance = 1
print("following Q:", fastrl.evaluate(agent.policy, "MountainCar-v0"))
