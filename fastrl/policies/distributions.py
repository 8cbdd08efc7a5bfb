"""The distributions of a policy's samples, in NumPy: for questions about actions that it did not just draw."""

import math

import numpy as np

from fastrl._ext import heads
from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor
from fastrl.policies.heads import output_count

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

    def entropy(self) -> np.ndarray:
        raise ValueError("a tanh_gaussian's entropy has no closed form")


class Choices:
    """Independent categorical choices: choice i is among the scores edges[i]:edges[i + 1]."""

    def __init__(self, scores: np.ndarray, edges: np.ndarray, masks: np.ndarray) -> None:
        self._firsts = edges[:-1]
        counts = np.diff(edges)
        logits = scores.astype(np.float64)
        if masks.size:  # The bins of a Box come last, and have no flags.
            logits[:, : masks.shape[1]][np.logical_not(masks)] = -np.inf
        self.log_probs = logits - np.logaddexp.reduceat(logits, self._firsts, axis=1).repeat(counts, axis=1)

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.log_probs, self._firsts + samples.astype(np.int64), axis=1).sum(axis=1)

    def entropy(self) -> np.ndarray:
        return -np.sum(np.exp(self.log_probs) * np.nan_to_num(self.log_probs), axis=1)


class Mixed:
    """That many `entries` of choices, and then continuous ones that are independent of them."""

    def __init__(self, choices: Choices, rest: Gaussian | SquashedGaussian, entries: int) -> None:
        self._choices = choices
        self._rest = rest
        self._entries = entries

    def log_prob(self, samples: np.ndarray) -> np.ndarray:
        chosen, rest = np.hsplit(samples, [self._entries])
        return self._choices.log_prob(chosen) + self._rest.log_prob(rest)

    def entropy(self) -> np.ndarray:
        return self._choices.entropy() + self._rest.entropy()


Distribution = Gaussian | SquashedGaussian | Choices | Mixed


def of_outputs(actor: Actor, outputs: np.ndarray, masks: np.ndarray) -> Distribution:
    head = actor.head
    if head.kind == heads.CHOICES:
        return Choices(outputs[:, : head.edges[-1]], head.edges, masks)
    first = head.edges[head.discrete]
    rest: Gaussian | SquashedGaussian
    if head.kind == heads.TANH_GAUSSIAN:
        mean, log_std = np.hsplit(outputs[:, first : output_count(head)], 2)
        rest = SquashedGaussian(mean, log_std, head.table[heads.RADIUS, first:] > 0)
    else:
        rest = Gaussian(outputs[:, first : head.edges[-1]], actor.spec.named(actor.weights)["log_std"])
    if not head.discrete:
        return rest
    return Mixed(Choices(outputs[:, :first], head.edges[: head.discrete + 1], masks), rest, head.discrete)


def of_steps(actor: Actor, batch: Batch, threads: int) -> Distribution:
    """What the batch's valid steps were drawn from."""
    rows, memories, masks = (array[batch.valid] for array in (batch.observations, batch.memories, batch.masks))
    return of_outputs(actor, actor.spec.trace(actor.weights, actor.scaling, rows, threads, memories).outputs, masks)
