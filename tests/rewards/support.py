import numpy as np
from gymnasium import spaces

import fastrl
from fastrl.rewards import Context, RewardSource, Steps
from tests.training.support import assert_same_run, iterate

# Small enough to run without XLA.
TINY = {"preset": False, "hidden": (4,), "num_envs": 2, "rollout_steps": 8, "epochs": 1}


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


def started(source, size, **context):
    space = spaces.Box(-np.inf, np.inf, (size,))
    source.start(Context(observation_space=space, action_space=spaces.Discrete(2), observation_size=size, **context))
    return source


def steps_to(observations, **arrays):
    """One path that reaches these observations."""
    rows = np.asarray(observations)
    zeros, never = np.zeros(len(rows), int), np.zeros(len(rows), bool)
    defaults = {"actions": zeros, "rewards": zeros, "envs": zeros, "episode_steps": np.arange(len(rows))}
    return Steps(
        observations=rows, next_observations=rows, **defaults | {"terminated": never, "truncated": never} | arrays
    )


def assert_resumes_exactly(new_agent, path, before=1, after=1):
    unbroken = iterate(new_agent(), before)
    unbroken.save(path)
    assert_same_run(iterate(fastrl.load(path), after), iterate(unbroken, after))
    return unbroken
