import numpy as np

from fastrl.rewards import RewardSource, Steps


class Spy(RewardSource):
    """Scores with a function, and keeps what it is shown."""

    def __init__(self, function=lambda steps: np.ones(len(steps)), **options):
        self.function, self.calls = function, []
        vars(self).update(options)

    def start(self, context):
        self.context = context

    def score(self, steps):
        self.calls.append(("score", steps))
        return self.function(steps)

    def train(self, steps):
        self.calls.append(("train", steps))
        return {"rows": len(steps)}


def steps_to(observations, **arrays):
    """One path that reaches these observations."""
    rows = np.asarray(observations)
    zeros, never = np.zeros(len(rows), int), np.zeros(len(rows), bool)
    defaults = {"actions": zeros, "rewards": zeros, "envs": zeros, "episode_steps": np.arange(len(rows))}
    return Steps(
        observations=rows, next_observations=rows, **defaults | {"terminated": never, "truncated": never} | arrays
    )
