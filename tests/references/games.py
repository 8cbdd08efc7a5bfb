"""Plain loops for what games do in kernels and in array operations."""

import numpy as np


def transitions(made, rewards, closes):
    """Of one agent in one game: the time of each move, that of its closing, and the rewards in between."""
    found, move = [], None
    for time, (is_made, reward, is_closed) in enumerate(zip(made, rewards, closes, strict=True)):
        if is_made:
            move, total = time, 0.0
        if move is not None:
            total += reward
            if is_closed:
                found.append((move, time, total))
                move = None
    return found


def masked_log_prob(policy, observation, mask, action):
    """For two-layer tanh networks, from their weights alone."""
    weights = policy.named_weights
    x = np.clip((observation - policy.observation_mean) / policy.observation_std, -10, 10)
    scores = np.tanh(x @ weights["l0/w"] + weights["l0/b"]) @ weights["out/w"] + weights["out/b"]
    return scores[action] - np.log(np.exp(scores[mask]).sum())
