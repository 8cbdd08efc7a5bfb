"""Plain NumPy versions of the array kernels: what the tests hold them to, and the benchmarks' baseline."""

import numpy as np


def gae(rewards, values, next_values, terminated, truncated, *, gamma=0.99, gae_lambda=0.95, valid=None):
    valid = np.ones(np.shape(rewards), bool) if valid is None else valid
    errors = np.float64(rewards) + gamma * np.where(terminated, 0, np.float64(next_values)) - values
    advantages = discounted_sums(errors, terminated | truncated, gamma=gamma * gae_lambda, valid=valid)
    return advantages, np.where(valid, advantages + values, 0)


def discounted_sums(x, ends, *, gamma=0.99, valid=None):
    valid = np.ones(x.shape, bool) if valid is None else valid
    sums = np.zeros((len(x) + 1, *x.shape[1:]))
    for t in reversed(range(len(x))):
        sums[t] = np.where(valid[t], x[t] + gamma * np.where(ends[t], 0, sums[t + 1]), 0)
    return sums[:-1]


def n_step_returns(rewards, next_values, terminated, truncated, *, n_step, gamma=0.99, valid=None):
    valid = np.ones(rewards.shape, bool) if valid is None else valid
    goes_on = ~truncated & np.concatenate([valid[1:], np.zeros_like(valid[:1])])
    successors = np.float64(next_values)
    for _ in range(n_step):
        returns = rewards + gamma * np.where(terminated, 0, successors)
        successors = np.where(goes_on, np.roll(returns, -1, axis=0), next_values)
    return np.where(valid, returns, 0)


def center_advantages(advantages, valid):
    chosen = np.float64(advantages[valid])
    return np.where(valid, (advantages - chosen.mean()) / (chosen.std() + 1e-8), 0)


def running_returns(rewards, ends, valid, gamma):
    """What a reward scaler's statistics see."""
    running, seen = np.zeros(rewards.shape[1]), [np.zeros(0)]
    for reward, ended, real in zip(rewards, ends, valid, strict=True):
        running = np.where(real, gamma * running + reward, running)
        seen.append(running[real])
        running = np.where(ended & real, 0, running)
    return np.concatenate(seen)


def moments(rows):
    return rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64)


def merge_moments(counts, means, squared_deviations):
    """The mean and variance of (K, D) groups taken together."""
    shares = counts / counts.sum()
    mean = shares @ means
    return mean, squared_deviations.sum(axis=0) / counts.sum() + shares @ (means - mean) ** 2


def normalize(x, mean, var, clip):
    return np.clip((x - mean) / np.sqrt(var + 1e-8), -clip, clip)


def divide_by_moving_deviation(rewards, lengths, alpha, mean=0.0, variance=1.0):
    scaled = [np.zeros(0)]
    for path in split_paths(np.float64(rewards), lengths):
        if len(path):
            variance = (1 - alpha) * variance + alpha * np.mean((path - mean) ** 2)
            mean = (1 - alpha) * mean + alpha * path.mean()
            scaled.append(path / (np.sqrt(variance) + 1e-8))
    return np.concatenate(scaled), mean, variance


def uniform_bins(scores, low, high, bins):
    best = scores.reshape(len(scores), len(low), bins).argmax(axis=2)
    return low + best * (high - low) / (bins - 1)


def weighted_sum(noise, offsets, weights, n):
    total = np.zeros(n)
    for offset, weight in zip(offsets, np.float64(weights), strict=True):
        total += weight * noise[offset : offset + n]
    return total


def centered_ranks(x):
    ordered = np.sort(x, axis=None)
    ranks = (np.searchsorted(ordered, x, "left") + np.searchsorted(ordered, x, "right") - 1) / 2
    return ranks / (x.size - 1) - 0.5


def softmax(logits, mask=True, axis=-1):
    logits = np.where(mask, np.float64(logits), -np.inf)
    weights = np.exp(logits - logits.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def sample_categorical(rng, logits, mask=True):
    cumulative = softmax(logits, mask).cumsum(axis=1)
    return (cumulative > rng.random((len(logits), 1)) * cumulative[:, -1:]).argmax(axis=1)


def split_paths(flat, lengths):
    return np.split(flat, np.cumsum(lengths))[:-1] if len(lengths) else []


def pad_paths(flat, lengths):
    valid = np.arange(max(lengths, default=0)) < np.reshape(lengths, (-1, 1))
    padded = np.zeros(valid.shape + flat.shape[1:], flat.dtype)
    padded[valid] = flat
    return padded, valid


def history_windows(x, past, stride, ends):
    """For (T, N, D) steps and (T, N) flags."""
    episode = np.cumsum(ends, axis=0) - ends
    blocks = []
    for lag in range(past, -1, -1):
        earlier = np.arange(len(x)) - lag * stride
        source = np.maximum(earlier, 0)
        same_episode = (earlier >= 0)[:, None] & (episode[source] == episode)
        blocks.append(np.where(same_episode[..., None], x[source], 0))
    return np.concatenate(blocks, axis=-1)
