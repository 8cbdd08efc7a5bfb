"""Times `policy.act` on one observation against the same normalisation, layers and clipping in plain NumPy.

    python bench/acting.py

The exit status is 1 if any case is less than twice as fast.
"""

import sys
import timeit

import numpy as np
from gymnasium import spaces

import fastrl

TARGET = 2
CALLS = 2000
ROUNDS = 15
CLIP = 5.0
# The size and type of an observation, and the actions.
CASES = {
    "Discrete": (4, np.float32, spaces.Discrete(2)),
    "Box": (3, np.float32, spaces.Box(-2, 2, (1,))),
    "Box, float64 observations": (17, np.float64, spaces.Box(-1, 1, (6,))),
}


def in_numpy(policy):
    """With np.minimum and np.maximum, which take less time than np.clip."""
    w0, b0, w1, b1, w2, b2 = policy.named_weights.values()
    mean = policy.observation_mean
    std = policy.observation_std
    space = policy.action_space
    discrete = isinstance(space, spaces.Discrete)

    def act(observation):
        x = (np.asarray(observation, np.float32) - mean) / std
        x = np.minimum(np.maximum(x, -CLIP), CLIP)
        x = np.tanh(x @ w0 + b0)
        x = np.tanh(x @ w1 + b1)
        x = x @ w2 + b2
        return x.argmax() if discrete else np.minimum(np.maximum(x, space.low), space.high)

    return act


def microseconds(functions, observation):
    """The best round of each. They take turns, so that all meet the same load."""
    timers = [timeit.Timer("act(x)", globals={"act": act, "x": observation}) for act in functions]
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    return 1e6 * np.min(rounds, axis=0) / CALLS


def main():
    rng = np.random.default_rng(0)
    ratios = []
    for name, (size, dtype, actions) in CASES.items():
        policy = fastrl.Policy(spaces.Box(-np.inf, np.inf, (size,), dtype), actions, hidden=(64, 64))
        policy = policy.with_weights(rng.normal(0, 0.1, len(policy.weights)))
        policy = policy.with_observation_stats(rng.normal(size=size), rng.uniform(0.5, 2, size), clip=CLIP)
        observation = rng.normal(size=size).astype(dtype)
        plain = in_numpy(policy)
        np.testing.assert_allclose(policy.act(observation), plain(observation), atol=1e-5)
        ours, theirs = microseconds([policy.act, plain], observation)
        ratios.append(theirs / ours)
        print(f"{name:26} fastrl {ours:5.2f} us   NumPy {theirs:5.2f} us   {ratios[-1]:.2f} times (target {TARGET})")
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
