"""Action heads: what a network's outputs mean in an action space."""

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks
from fastrl._ext import heads as kernels
from fastrl._ext.heads import Head
from fastrl.arrays import ActionBins
from fastrl.envs.spaces import ActionCodec, boxes_of, choices_of, is_bounded

LINEAR_HEADS = ("continuous", "scaled")
SQUASHED_HEADS = {"tanh": kernels.TANH, "tanh_gaussian": kernels.TANH_GAUSSIAN}


def is_binned(name: str) -> bool:
    if not isinstance(name, str):
        raise TypeError(f"action_head must be text such as 'continuous' or 'uniform:10', got {name!r}")
    if name.startswith(("uniform:", "custom:")):
        return True
    checks.choice(
        "action_head", name.removesuffix(":"), [*LINEAR_HEADS, *SQUASHED_HEADS, "uniform:K", "custom:-1,...,1"]
    )
    return False


def has_linear_outputs(space: Space, name: str) -> bool:
    return not is_binned(name) and name in LINEAR_HEADS and bool(boxes_of(space))


def box_entries(head: Head) -> int:
    return len(head.edges) - 1 - head.discrete


def output_count(head: Head) -> int:
    return int(head.edges[-1]) + (box_entries(head) if head.kind == kernels.TANH_GAUSSIAN else 0)


def _choices(counts: np.ndarray, values: np.ndarray, discrete: int) -> Head:
    edges = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    return Head(kernels.CHOICES, edges, np.array(values, np.float64).reshape(1, -1), discrete)


def build_head(space: Space, name: str, gaussian: bool, clip: bool) -> Head:
    """The head of that `name` applies to every Box in the space."""
    if not boxes_of(space) and (is_binned(name) or name in SQUASHED_HEADS):
        raise ValueError(f"action_head {name!r} needs a Box action space, got {space}")
    parts = [leaf.space for leaf in ActionCodec(space).leaves]
    heads = [
        _box_head(part, name, gaussian, clip) if isinstance(part, spaces.Box) else _discrete_head(part)
        for part in parts
    ]
    last = heads[-1]
    counts = np.concatenate([np.diff(head.edges) for head in heads])
    tables = [np.pad(head.table, [(0, len(last.table) - len(head.table)), (0, 0)]) for head in heads]
    return Head(last.kind, np.append(0, counts.cumsum()), np.hstack(tables), sum(head.discrete for head in heads))


def _discrete_head(space: Space) -> Head:
    counts, firsts = choices_of(space)
    checks.fits_in_memory(f"the action space {space}", 64 * sum(counts.tolist()))
    starts = np.cumsum(counts) - counts
    return _choices(counts, np.arange(counts.sum()) + np.repeat(firsts - starts, counts), len(counts))


def _box_head(space: spaces.Box, name: str, gaussian: bool, clip: bool) -> Head:
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    if is_binned(name):
        values = ActionBins(name, low, high).values
        return _choices(np.full(len(values), values.shape[1]), values, 0)
    table = np.zeros((4, len(low)))
    table[kernels.RADIUS] = 1.0
    bounded = is_bounded(space)
    if name in SQUASHED_HEADS and not bounded.all():
        raise ValueError(f"actions that are squashed by tanh need finite bounds, got {space}")
    if name != "continuous":
        table[kernels.CENTER, bounded] = (low[bounded] + high[bounded]) / 2
        table[kernels.RADIUS, bounded] = (high[bounded] - low[bounded]) / 2
    table[kernels.LOW], table[kernels.HIGH] = (low, high) if clip else (-np.inf, np.inf)
    kind = SQUASHED_HEADS.get(name, kernels.GAUSSIAN if gaussian else kernels.POINT)
    return Head(kind, np.arange(len(low) + 1), table, 0)


def is_mixed(head: Head) -> bool:
    """Whether it has both choices and continuous entries."""
    return head.kind != kernels.CHOICES and head.discrete > 0


def halves(head: Head) -> tuple[Head, Head]:
    """A mixed head as one for its choices, and one for the entries that follow them."""
    entries = head.discrete
    outputs = head.edges[entries]
    choices = Head(kernels.CHOICES, head.edges[: entries + 1], head.table[:1, :outputs], entries)
    return choices, Head(head.kind, head.edges[entries:] - outputs, head.table[:, outputs:], 0)


def to_actions(head: Head, samples: np.ndarray) -> np.ndarray:
    """Rows of what the environment gets, as the kernels work them out."""
    if is_mixed(head):
        return np.hstack(list(map(to_actions, halves(head), np.hsplit(samples, [head.discrete]))))
    if head.kind == kernels.CHOICES:
        return head.table[0, head.edges[:-1] + samples.astype(np.int64)]
    values = head.table[kernels.CENTER] + head.table[kernels.RADIUS] * samples
    return values.clip(head.table[kernels.LOW], head.table[kernels.HIGH])


def to_unit(head: Head, actions: np.ndarray) -> np.ndarray:
    """Rows of continuous actions on the scale of samples, where the bounds are -1 and 1."""
    radius = head.table[kernels.RADIUS]
    return ((actions - head.table[kernels.CENTER]) / np.where(radius > 0, radius, np.inf)).astype(np.float32)
