"""The distributions of a policy's samples, in NumPy: for questions about actions that it did not just draw."""

import math

import numpy as np

from fastrl._ext import heads
from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Gaussian:
    def __init__(self, mean: np.ndarray, log_std: np.ndarray) -> None:
        self.mean = mean.astype(np.float64)
        self.log_std = np.broadcast_to(log_std.astype(np.float64), mean.shape)

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        noise = (samples - self.mean) * np.exp(-self.log_std)
        return -np.sum(0.5 * noise**2 + self.log_std + _HALF_LOG_TAU, axis=-1)

    def entropy(self) -> np.ndarray:
        return np.sum(self.log_std + 0.5 + _HALF_LOG_TAU, axis=-1)


class Choices:
    """Independent categorical choices: choice i is among the scores edges[i]:edges[i + 1]."""

    def __init__(self, scores: np.ndarray, edges: np.ndarray, masks: np.ndarray) -> None:
        self._firsts = edges[:-1]
        counts = np.diff(edges)
        logits = np.where(masks if masks.size else True, scores.astype(np.float64), -np.inf)
        self.log_probs = logits - np.logaddexp.reduceat(logits, self._firsts, axis=1).repeat(counts, axis=1)

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.log_probs, self._firsts + samples.astype(np.int64), axis=1).sum(axis=1)

    def entropy(self) -> np.ndarray:
        return -np.sum(np.exp(self.log_probs) * np.nan_to_num(self.log_probs), axis=1)


def of_outputs(actor: Actor, outputs: np.ndarray, masks: np.ndarray) -> Gaussian | Choices:
    scores = outputs[:, : actor.head.edges[-1]]
    if actor.head.kind == heads.CHOICES:
        return Choices(scores, actor.head.edges, masks)
    return Gaussian(scores, actor.spec.named(actor.weights)["log_std"])


def of_steps(actor: Actor, batch: Batch, threads: int) -> Gaussian | Choices:
    """What the batch's valid steps were drawn from."""
    rows, memories, masks = (array[batch.valid] for array in (batch.observations, batch.memories, batch.masks))
    return of_outputs(actor, actor.spec.trace(actor.weights, actor.scaling, rows, threads, memories).outputs, masks)
