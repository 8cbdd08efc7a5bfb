"""Plain NumPy replay: what the tests hold the buffers to, and the benchmarks' baseline."""

import numpy as np


class Replay:
    def __init__(self, capacity, fields, alpha=0.6):
        self.columns = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in fields.items()}
        self.masses = np.zeros(capacity)
        self.alpha, self.largest, self.added = alpha, 1.0, 0

    def __len__(self):
        return min(self.added, len(self.masses))

    def add(self, **batch):
        count, capacity = len(next(iter(batch.values()))), len(self.masses)
        indices = (self.added + np.arange(count)[-capacity:]) % capacity
        for name, column in self.columns.items():
            column[indices] = batch[name][-capacity:]
        self.masses[indices] = self.largest
        self.added += count

    def get(self, indices):
        return {name: column[indices] for name, column in self.columns.items()}

    def sample(self, rng, n):
        return self.get((rng.random(n) * len(self)).astype(int))

    def sample_by_priority(self, rng, n, beta):
        cumulative = np.cumsum(self.masses)
        indices = np.searchsorted(cumulative, (rng.random(n) + np.arange(n)) * cumulative[-1] / n, "right")
        weights = (self.masses[self.masses > 0].min() / self.masses[indices]) ** beta
        return {**self.get(indices), "indices": indices, "weights": weights}

    def update_priorities(self, indices, priorities):
        self.masses[indices] = np.float64(priorities) ** self.alpha
        self.largest = self.masses[indices].max(initial=self.largest)


def n_step_transitions(steps, times, envs, n_step, gamma):
    """The windows that start at (times, envs) in a dict of (T, N) arrays with every next_obs stored."""
    last, going = times, np.ones(len(times), bool)
    reward, discount = np.float64(steps["reward"][times, envs]), np.full(len(times), gamma)
    for _ in range(n_step - 1):
        after = np.minimum(last + 1, len(steps["reward"]) - 1)
        going &= (after > last) & steps["valid"][after, envs]
        going &= ~steps["terminated"][last, envs] & ~steps["truncated"][last, envs]
        going &= (steps["next_obs"][last, envs] == steps["obs"][after, envs]).all(axis=1)
        last = np.where(going, after, last)
        reward += going * discount * steps["reward"][last, envs]
        discount *= np.where(going, gamma, 1)
    return {
        "obs": steps["obs"][times, envs],
        "action": steps["action"][times, envs],
        "next_obs": steps["next_obs"][last, envs],
        "reward": reward,
        "discount": discount * ~steps["terminated"][last, envs],
    }


def random_steps(rng, steps, envs, width=2, end_rate=0.15, dtype=np.float32):
    """A (T, N) rollout in which each step starts where the last one led, unless that ended."""
    terminated, truncated = rng.random((2, steps, envs)) < end_rate
    states = (rng.random((steps + 1, envs, width), np.float32) * 255).astype(dtype)
    next_obs, ended = states[1:].copy(), terminated | truncated
    next_obs[ended] = 255 * rng.random((ended.sum(), width))
    return {
        "obs": states[:-1],
        "action": rng.integers(4, size=(steps, envs)),
        "reward": rng.random((steps, envs), np.float32),
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": truncated,
        "valid": np.ones((steps, envs), bool),
    }


def stacked_steps(rng, steps, envs, frame_shape, count, axis, end_rate=0.1, padding="zero"):
    """As `random_steps`, with the latest `count` frames along `axis`. Some terminations have no reset."""
    record = random_steps(rng, steps, envs, end_rate=end_rate)
    resets = record["truncated"] | (record["terminated"] & (rng.random((steps, envs)) < 0.5))

    def fresh():
        frame = rng.integers(256, size=frame_shape, dtype=np.uint8)
        return [frame * (padding != "zero")] * (count - 1) + [frame]

    latest = [fresh() for _ in range(envs)]
    before, after = [], []
    for time, env in np.ndindex(steps, envs):
        before.append(np.stack(latest[env], axis))
        latest[env] = [*latest[env][1:], fresh()[-1]]
        after.append(np.stack(latest[env], axis))
        if resets[time, env]:
            latest[env] = fresh()
    shape = (steps, envs, *before[0].shape)
    return record | {"obs": np.reshape(before, shape), "next_obs": np.reshape(after, shape)}


def distinct_frames(stacks, axis):
    """Of (n, ...) stacks, whose `axis` does not count the first."""
    frames = np.moveaxis(stacks, axis + 1, 1)
    return np.unique(frames.reshape(len(frames) * frames.shape[1], -1), axis=0)


def joined_planes(planes, numbers):
    """Channels-last images from (n, depth) numbers of (count, pixels) planes."""
    return np.ascontiguousarray(planes[numbers].transpose(0, 2, 1))
