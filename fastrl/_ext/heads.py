"""From a network's outputs to a sample, its log-probability and the action that the environment gets."""

import math
from typing import NamedTuple

import numpy as np

from fastrl._ext.dense import INPUTS, PACKED_START, copy_floats
from fastrl._ext.intrinsics import stay_scalar
from fastrl._ext.jit import inlined, kernel
from fastrl._ext.network import MEMORY, Network, forward
from fastrl._ext.streams import gaussian, unit

CHOICES, POINT, GAUSSIAN, TANH, TANH_GAUSSIAN = range(5)
# A TANH_GAUSSIAN network gives the means, then the log deviations, which are held within these limits.
MIN_LOG_STD = -10.0
MAX_LOG_STD = 2.0
# The rows of Head.table for continuous actions.
CENTER, RADIUS, LOW, HIGH = range(4)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Head(NamedTuple):
    """An action's first entries are `discrete`. The rest are those of a Box, and `kind` says how they are drawn.

    Entry i has the outputs edges[i]:edges[i + 1], and those columns of the table. A choice means what table[0] holds
    there. Any other entry is clip(center + radius * sample, low, high).
    """

    kind: int  # CHOICES if every entry is a choice, also between the bins of a Box
    edges: np.ndarray
    table: np.ndarray
    discrete: int


@inlined
def all_finite(values: np.ndarray) -> bool:
    finite = True
    for value in values:
        stay_scalar()
        finite &= math.isfinite(value)
    return finite


@inlined
def _choice_entries(head: Head, size: int) -> int:
    return size if head.kind == CHOICES else head.discrete


@inlined
def _draw_choice(scores: np.ndarray, best: int, stream: np.ndarray) -> tuple[int, float]:
    """A draw from softmax(scores), which are overwritten, and its log-probability."""
    top = scores[best]
    total = 0.0
    for j in range(len(scores)):
        scores[j] = 1.0 if j == best else math.exp(scores[j] - top)
        total += scores[j]
    mass = unit(stream) * total
    chosen = best
    for j in range(len(scores)):
        mass -= scores[j]
        if mass < 0:
            chosen = j
            break
    return chosen, math.log(scores[chosen] / total)


@inlined
def _choose(
    head: Head, outputs: np.ndarray, mask: np.ndarray, explore: bool, stream: np.ndarray, sample: np.ndarray
) -> float:
    for j in range(len(mask)):
        stay_scalar()
        if not mask[j]:
            outputs[j] = -math.inf
    log_prob = 0.0
    for i in range(_choice_entries(head, len(sample))):
        scores = outputs[head.edges[i] : head.edges[i + 1]]
        chosen = 0
        for j in range(1, len(scores)):
            stay_scalar()
            if scores[j] > scores[chosen]:
                chosen = j
        if explore:
            chosen, term = _draw_choice(scores, chosen, stream)
            log_prob += term
        sample[i] = chosen
    return log_prob


@inlined
def _draw_point(
    head: Head, outputs: np.ndarray, log_stds: np.ndarray, explore: bool, stream: np.ndarray, sample: np.ndarray
) -> float:
    log_prob = 0.0
    size = len(sample) - head.discrete
    first = head.edges[head.discrete]
    for entry in range(size):
        stay_scalar()
        i = head.discrete + entry
        sample[i] = outputs[first + entry]
        if explore and head.kind == GAUSSIAN:
            noise = gaussian(stream)
            sample[i] += math.exp(log_stds[entry]) * noise
            log_prob -= 0.5 * noise * noise + log_stds[entry] + _HALF_LOG_TAU
        elif explore and head.kind == TANH_GAUSSIAN:
            log_std = min(max(outputs[first + size + entry], MIN_LOG_STD), MAX_LOG_STD)
            sample[i] += math.exp(log_std) * gaussian(stream)
        if head.kind >= TANH:
            sample[i] = math.tanh(sample[i])
    return log_prob if all_finite(sample) else math.nan


@inlined
def to_action(head: Head, sample: np.ndarray, action: np.ndarray) -> None:
    choices = _choice_entries(head, len(action))
    for i in range(len(action)):
        stay_scalar()
        column = head.edges[i]
        if i < choices:
            action[i] = head.table[0, column + int(sample[i])]
        else:
            value = head.table[CENTER, column] + head.table[RADIUS, column] * sample[i]
            action[i] = min(max(value, head.table[LOW, column]), head.table[HIGH, column])


@inlined
def shake(head: Head, std: float, stream: np.ndarray, action: np.ndarray) -> None:
    """Add normal noise to the entries of a Box, within the head's limits."""
    for i in range(head.discrete, len(action)):
        if head.kind == CHOICES:
            low = head.table[0, head.edges[i]]
            high = head.table[0, head.edges[i + 1] - 1]
        else:
            low = head.table[LOW, head.edges[i]]
            high = head.table[HIGH, head.edges[i]]
        action[i] = min(max(action[i] + std * gaussian(stream), low), high)


@kernel
def shake_rows(head: Head, std: float, streams: np.ndarray, actions: np.ndarray) -> None:
    for row in range(len(actions)):
        shake(head, std, streams[row:], actions[row])


@inlined
def _pick(
    head: Head,
    outputs: np.ndarray,
    log_stds: np.ndarray,
    mask: np.ndarray,
    explore: bool,
    stream: np.ndarray,
    sample: np.ndarray,
) -> float:
    if not all_finite(outputs):
        return math.nan
    log_prob = 0.0
    if _choice_entries(head, len(sample)):
        log_prob = _choose(head, outputs, mask, explore, stream, sample)
    if head.kind != CHOICES:
        log_prob += _draw_point(head, outputs, log_stds, explore, stream, sample)
    return log_prob


@inlined
def draw_from_outputs(
    network: Network,
    head: Head,
    packed: np.ndarray,
    mask: np.ndarray,
    explore: bool,
    stream: np.ndarray,
    work: np.ndarray,
    sample: np.ndarray,
) -> float:
    """The rest of `draw`, after the forward pass."""
    outputs = work[0][: network.layers[-1, INPUTS]]
    log_stds = packed[network.layers[-1, PACKED_START] :]
    return _pick(head, outputs, log_stds, mask, explore, stream, sample)


@inlined
def draw(
    network: Network,
    head: Head,
    packed: np.ndarray,
    observation: np.ndarray,
    mask: np.ndarray,
    explore: bool,
    stream: np.ndarray,
    work: np.ndarray,
    sample: np.ndarray,
) -> float:
    """Fill `sample`. Returns NaN on overflow, else the log-probability of an explored CHOICES or GAUSSIAN sample.

    `mask` is empty, or says for each choice of the discrete entries whether it is allowed.
    """
    forward(network, packed, observation, work)
    return draw_from_outputs(network, head, packed, mask, explore, stream, work, sample)


@inlined
def recall(memory: np.ndarray, work: np.ndarray) -> None:
    if len(memory):
        copy_floats(memory, 0, work[MEMORY], 0, len(memory))


@inlined
def retain(work: np.ndarray, memory: np.ndarray) -> None:
    if len(memory):
        copy_floats(work[MEMORY], 0, memory, 0, len(memory))


@kernel
def act_rows(
    network: Network,
    head: Head,
    packed: np.ndarray,
    observations: np.ndarray,
    masks: np.ndarray,
    explore: bool,
    streams: np.ndarray,
    work: np.ndarray,
    memories: np.ndarray,
    samples: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> bool:
    """Act on each row, with one shared row of `packed` or one each, and advance any memories.

    False if a network overflowed.
    """
    for row in range(len(observations)):
        weights = packed[row if len(packed) > 1 else 0]
        sample = samples[row]
        if len(memories):
            recall(memories[row], work)
        log_probs[row] = draw(
            network, head, weights, observations[row], masks[row], explore, streams[row:], work, sample
        )
        if math.isnan(log_probs[row]):
            return False
        if len(memories):
            retain(work, memories[row])
        to_action(head, sample, actions[row])
    return True


@kernel
def pick_rows(
    head: Head,
    outputs: np.ndarray,
    log_stds: np.ndarray,
    masks: np.ndarray,
    explore: bool,
    streams: np.ndarray,
    samples: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
) -> bool:
    """As `act_rows`, from a network's outputs, which it overwrites."""
    for row in range(len(outputs)):
        log_probs[row] = _pick(head, outputs[row], log_stds, masks[row], explore, streams[row:], samples[row])
        if math.isnan(log_probs[row]):
            return False
        to_action(head, samples[row], actions[row])
    return True


@kernel
def act_once(
    layers: np.ndarray,
    shift: np.ndarray,
    scale: np.ndarray,
    clip: float,
    kind: int,
    edges: np.ndarray,
    table: np.ndarray,
    discrete: int,
    packed: np.ndarray,
    observation: np.ndarray,
    stream: np.ndarray,
    work: np.ndarray,
    action: np.ndarray,
) -> bool:
    """One action of a network without extras, drawn unless `stream` is empty. False if anything is not finite.

    The fields of Network and Head come loose, since Numba takes longer to unpack the two than to act. `work` has a
    third row, for the sample.
    """
    for value in observation:
        if not math.isfinite(np.float32(value)):
            return False
    network = Network(layers, shift, scale, clip, None)
    head = Head(kind, edges, table, discrete)
    sample = work[2, : len(action)]
    no_mask = edges[:0]  # Any empty array will do.
    if math.isnan(draw(network, head, packed, observation, no_mask, len(stream) > 0, stream, work, sample)):
        return False
    to_action(head, sample, action)
    return True
