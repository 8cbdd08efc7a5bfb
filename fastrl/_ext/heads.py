"""From a network's outputs to a sample, its log-probability and the action that the environment gets."""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.jit import inlined, kernel
from fastrl._ext.network import PACKED_START, Network, forward
from fastrl._ext.streams import gaussian, unit

CHOICES, POINT, GAUSSIAN = range(3)
# The rows of Head.table for continuous actions.
CENTER, RADIUS, LOW, HIGH = range(4)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Head(NamedTuple):
    kind: int
    # CHOICES: action i picks among outputs edges[i]:edges[i + 1], and table[0] holds what each one means.
    # Otherwise action i is clip(center + radius * sample, low, high).
    edges: np.ndarray
    table: np.ndarray


@inlined
def all_finite(values: np.ndarray) -> bool:
    finite = True
    for value in values:
        finite &= math.isfinite(value)
    return finite


@inlined
def _draw_choice(scores: np.ndarray, best: int, stream: np.ndarray) -> tuple[int, float]:
    """A draw from softmax(scores), which are overwritten, and its log-probability."""
    top, total = scores[best], 0.0
    for j in range(len(scores)):
        scores[j] = 1.0 if j == best else math.exp(scores[j] - top)
        total += scores[j]
    mass, chosen = unit(stream) * total, best
    for j in range(len(scores)):
        mass -= scores[j]
        if mass < 0:
            chosen = j
            break
    return chosen, math.log(scores[chosen] / total)


@inlined
def act(
    network: Network,
    head: Head,
    packed: np.ndarray,
    observation: np.ndarray,
    explore: bool,
    stream: np.ndarray,
    work: np.ndarray,
    sample: np.ndarray,
    action: np.ndarray,
) -> float:
    """Fill `sample` and `action`. Returns the log-probability when exploring, and NaN on overflow."""
    forward(network, packed, observation, work)
    outputs = work[0][: head.edges[-1]]
    if not all_finite(outputs):
        return math.nan
    log_prob = 0.0
    for i in range(len(action)):
        if head.kind == CHOICES:
            scores = outputs[head.edges[i] : head.edges[i + 1]]
            chosen = 0
            for j in range(1, len(scores)):
                if scores[j] > scores[chosen]:
                    chosen = j
            if explore:
                chosen, term = _draw_choice(scores, chosen, stream)
                log_prob += term
            sample[i] = chosen
            action[i] = head.table[0, head.edges[i] + chosen]
            continue
        sample[i] = outputs[i]
        if explore and head.kind == GAUSSIAN:
            log_std, noise = packed[network.layers[-1, PACKED_START] + i], gaussian(stream)
            sample[i] += math.exp(log_std) * noise
            log_prob -= 0.5 * noise * noise + log_std + _HALF_LOG_TAU
            if not math.isfinite(sample[i]):
                return math.nan
        value = head.table[CENTER, i] + head.table[RADIUS, i] * sample[i]
        action[i] = min(max(value, head.table[LOW, i]), head.table[HIGH, i])
    return log_prob


@kernel
def act_rows(
    network: Network,
    head: Head,
    packed: np.ndarray,
    observations: np.ndarray,
    explore: bool,
    streams: np.ndarray,
    work: np.ndarray,
    samples: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> bool:
    """Act on each row, with one shared row of `packed` or one each. False if a network overflowed."""
    for row in range(len(observations)):
        weights = packed[row if len(packed) > 1 else 0]
        log_probs[row] = act(
            network, head, weights, observations[row], explore, streams[row:], work, samples[row], actions[row]
        )
    return all_finite(log_probs)
