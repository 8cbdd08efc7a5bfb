"""Plain NumPy versions of the Numba kernels: the tests' references and the benchmarks' baselines."""

import numpy as np

ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "lrelu": lambda x: np.where(x > 0, x, 0.2 * x),
}


def forward(flat, sizes, activation, x):
    """Outputs for rows `x`, with one flat vector for all or one for each. `sizes` is (inputs, hidden..., outputs)."""
    start = 0
    for layer in range(len(sizes) - 1):
        inputs, outputs = sizes[layer : layer + 2]
        middle, end = start + inputs * outputs, start + (inputs + 1) * outputs
        weights = flat[..., start:middle].reshape(*flat.shape[:-1], inputs, outputs)
        x = (x @ weights if flat.ndim == 1 else (x[:, None] @ weights)[:, 0]) + flat[..., middle:end]
        x, start = (x if layer == len(sizes) - 2 else ACTIVATIONS[activation](x)), end
    return x


def log_softmax(scores):
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def choice_log_prob(outputs, counts, samples):
    groups = np.split(outputs, np.cumsum(counts)[:-1], axis=-1)
    rows = np.arange(len(outputs))
    return sum(log_softmax(group)[rows, samples[:, i].astype(int)] for i, group in enumerate(groups))


def gaussian_log_prob(mean, log_std, samples):
    return (-0.5 * ((samples - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)).sum(axis=-1)


def splitmix_units(state, count):
    """SplitMix64's next numbers in [0, 1)."""
    bits = np.uint64(state) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


def pendulum_observe(angle, speed):
    return np.stack([np.cos(angle), np.sin(angle), speed], axis=-1).astype(np.float32)


def pendulum_step(angle, speed, torque):
    torque = np.clip(torque, -2, 2)
    reward = -(((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = np.clip(speed + (15 * np.sin(angle) + 3 * torque) * 0.05, -8, 8)
    return angle + 0.05 * speed, speed, reward


def pendulum_starts(streams):
    draws = np.array([splitmix_units(stream, 2) for stream in streams])
    return np.pi * (2 * draws[:, 0] - 1), 2 * draws[:, 1] - 1


def play_pendulum(members, sizes, activation, streams, steps):
    """The return and the observations of one episode for each row of weights, with unscaled actions."""
    angle, speed = pendulum_starts(streams)
    returns, seen = np.zeros(len(streams)), []
    for _ in range(steps):
        seen.append(pendulum_observe(angle, speed))
        angle, speed, reward = pendulum_step(angle, speed, forward(members, sizes, activation, seen[-1])[:, 0])
        returns += reward
    return returns, np.stack(seen, axis=1)


def collect_pendulum(flat, sizes, activation, num_envs, steps, rng):
    """(observations, samples, log-probabilities, rewards) of a Gaussian policy whose log_std ends `flat`."""
    rows = []
    for t in range(steps):
        if t % 200 == 0:
            angle, speed = rng.uniform(-np.pi, np.pi, num_envs), rng.uniform(-1, 1, num_envs)
        observations = pendulum_observe(angle, speed)
        mean = forward(flat, sizes, activation, observations)
        samples = mean + np.exp(flat[-1]) * rng.standard_normal(mean.shape)
        angle, speed, rewards = pendulum_step(angle, speed, samples[:, 0])
        rows.append((observations, samples, gaussian_log_prob(mean, flat[-1:], samples), rewards))
    return [np.stack(column) for column in zip(*rows, strict=True)]
