"""A reward source of one's own: a bonus for rarely visited cells, with which PPO gets MountainCar up its hill."""

import numpy as np

import fastrl
from fastrl.rewards import RewardSource


class CountBonus(RewardSource):
    scale = "linear:30,0,0.8"  # Fades out, and leaves the task's own reward.

    def __init__(self, bins=20):
        self.bins = bins

    def start(self, context):
        self.space = context.observation_space
        self.visits = np.zeros((self.bins,) * context.observation_size)

    def cells(self, steps):
        shares = (steps.next_observations - self.space.low) / (self.space.high - self.space.low)
        return tuple((shares * self.bins).astype(int).clip(0, self.bins - 1).T)

    def score(self, steps):
        return 1 / np.sqrt(1 + self.visits[self.cells(steps)])

    def train(self, steps):
        np.add.at(self.visits, self.cells(steps), 1)
        return {"cells": np.count_nonzero(self.visits)}  # Logged as count_bonus/cells.

    def state_dict(self):
        return {"visits": self.visits.copy()}

    def load_state_dict(self, state):
        self.visits = state["visits"].copy()


if __name__ == "__main__":
    agent = fastrl.PPO("MountainCar-v0", reward_sources=[CountBonus()], total_steps=300_000).learn(100_000)
    agent.save("counted.h5")
    agent = fastrl.load("counted.h5", reward_sources=[CountBonus()]).learn()  # The file has its state, not its code.
    print("cells visited:", agent.history[-1]["count_bonus/cells"])
    print(fastrl.evaluate(agent.policy, "MountainCar-v0"))
