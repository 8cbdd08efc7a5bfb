"""The off-policy networks and losses in plain float64 NumPy."""

import numpy as np

ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0), "elu": lambda x: np.where(x > 0, x, np.expm1(x))}


def layers(spec, flat, x):
    """The last hidden layer, and the named weights."""
    weights = spec.named(np.asarray(flat, np.float64))
    for name in spec.layer_names[:-1]:
        x = x @ weights[f"{name}/w"] + weights[f"{name}/b"]
        if spec.layer_norm:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x * weights[f"{name}/gain"] + weights[f"{name}/shift"]
        x = ACTIVATIONS[spec.activation](x)
    return x, weights


def outputs(spec, flat, x):
    x, weights = layers(spec, flat, x)
    return x @ weights["out/w"] + weights["out/b"]


def dueling_q(spec, flat, x):
    x, weights = layers(spec, flat, x)
    half = x.shape[1] // 2
    value, advantages = x[:, :half] @ weights["out/w"][:half].mean(1), x[:, half:] @ weights["out/w"][half:]
    return value[:, None] + advantages - advantages.mean(1, keepdims=True) + weights["out/b"]


def critics(spec, flat, x, actions):
    return np.array([outputs(spec, part, np.hstack([x, actions]))[:, 0] for part in flat.reshape(-1, spec.size)])


def squashed_sample(spec, flat, x, noise):
    mean, log_std = np.split(outputs(spec, flat, x), 2, axis=1)
    std = np.exp(log_std.clip(-10, 2))
    action = np.tanh(mean + std * noise)
    density = np.exp(-(noise**2) / 2) / (std * np.sqrt(2 * np.pi)) / (1 - action**2)
    return action, np.log(density).sum(1)


def quantile_huber(quantiles, targets):
    """For each row, summed over its quantiles and averaged over its targets."""
    levels = (np.arange(quantiles.shape[1])[:, None] + 0.5) / quantiles.shape[1]
    errors = targets[:, None, :] - quantiles[:, :, None]
    huber = np.where(abs(errors) <= 1, errors**2 / 2, abs(errors) - 0.5)
    return (abs(levels - (errors < 0)) * huber).mean(2).sum(1)


def finite_differences(loss, flat, step=1e-6):
    flat = np.asarray(flat, np.float64)
    return np.array([(loss(flat + step * unit) - loss(flat - step * unit)) / (2 * step) for unit in np.eye(len(flat))])
