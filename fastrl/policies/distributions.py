"""The distributions of a policy's samples, in NumPy: for questions about actions that it did not just draw."""

import math

import numpy as np

from fastrl._ext import heads
from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_BELOW_ONE = 1 - 2.0**-24


class Gaussian:
    def __init__(self, mean: np.ndarray, log_std: np.ndarray) -> None:
        self.mean = mean.astype(np.float64)
        self.log_std = np.broadcast_to(log_std.astype(np.float64), mean.shape)

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        noise = (samples - self.mean) * np.exp(-self.log_std)
        return -np.sum(0.5 * noise**2 + self.log_std + _HALF_LOG_TAU, axis=-1)

    def entropy(self) -> np.ndarray:
        return np.sum(self.log_std + 0.5 + _HALF_LOG_TAU, axis=-1)


class SquashedGaussian:
    """tanh of a Gaussian. Entries that are not `free` have equal bounds, and so no density."""

    def __init__(self, mean: np.ndarray, log_std: np.ndarray, free: np.ndarray) -> None:
        self._free = free
        self._raw = Gaussian(mean[:, free], log_std[:, free].clip(heads.MIN_LOG_STD, heads.MAX_LOG_STD))

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        samples = samples[:, self._free].astype(np.float64)
        # In float32, tanh rounds to a bound from 9 on. Such a sample counts as the last one before it.
        inside = samples.clip(-_BELOW_ONE, _BELOW_ONE)
        log_prob = self._raw.log_prob(np.arctanh(inside)) - np.sum(np.log1p(inside) + np.log1p(-inside), axis=-1)
        return np.where((np.abs(samples) <= 1).all(axis=-1), log_prob, -np.inf)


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


def squashed_of_outputs(actor: Actor, outputs: np.ndarray) -> SquashedGaussian:
    mean, log_std = np.split(outputs[:, : 2 * actor.head.edges[-1]], 2, axis=1)
    return SquashedGaussian(mean, log_std, actor.head.table[heads.RADIUS] > 0)


def of_steps(actor: Actor, batch: Batch, threads: int) -> Gaussian | Choices:
    """What the batch's valid steps were drawn from."""
    rows, memories, masks = (array[batch.valid] for array in (batch.observations, batch.memories, batch.masks))
    return of_outputs(actor, actor.spec.trace(actor.weights, actor.scaling, rows, threads, memories).outputs, masks)
