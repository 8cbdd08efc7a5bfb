"""Questions put to a policy from outside: the state that callers carry, and the outputs that they can ask for."""

import reprlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._ext import heads
from fastrl._ext.heads import Head
from fastrl.envs.spaces import Action, ActionCodec, numeric
from fastrl.policies import distributions
from fastrl.policies.actor import Actor, new_acts, require_finite_output
from fastrl.policies.heads import halves, is_mixed, to_unit

OUTPUTS = ("action", "log_prob", "prob", "entropy", "value", "hidden", "state")
_LIKELIHOODS = {"log_prob", "prob"}


class Query(NamedTuple):
    """The checked arguments of a call, as rows."""

    batch_shape: tuple[int, ...]
    rows: np.ndarray
    masks: np.ndarray
    streams: np.ndarray | None
    memories: np.ndarray


class Recalled(NamedTuple):
    """A caller's `state` and `episode_start`, unchecked."""

    state: ArrayLike | None
    episode_start: ArrayLike | None


def state_rows(recalled: Recalled, batch_shape: tuple[int, ...], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The states, and the flags of those that begin anew."""
    flags = numeric("episode_start", False if recalled.episode_start is None else recalled.episode_start)
    if flags.shape not in ((), batch_shape) or ((flags != 0) & (flags != 1)).any():
        raise ValueError(f"episode_start must be one flag or flags of shape {batch_shape}, got {reprlib.repr(flags)}")
    fresh = np.broadcast_to(flags == 1, batch_shape).ravel()
    if recalled.state is None:
        return np.zeros((len(fresh), size), np.float32), np.ones(len(fresh), bool)
    state = numeric("state", recalled.state)
    if state.shape != (*batch_shape, size):
        raise ValueError(f"state has shape {state.shape}, expected {(*batch_shape, size)}")
    with np.errstate(over="ignore"):
        rows = np.where(fresh[:, None], 0, state.reshape(len(fresh), size)).astype(np.float32)
    if not np.isfinite(rows).all():
        raise ValueError(f"state must be finite, got {rows[~np.isfinite(rows)][0]}")
    return rows, fresh


def inputs_and_memories(
    actor: Actor, rows: np.ndarray, batch_shape: tuple[int, ...], recalled: Recalled | None
) -> tuple[np.ndarray, np.ndarray]:
    """What the network reads for rows of flat observations."""
    if recalled is None and actor.state_size:
        raise ValueError("this policy remembers earlier steps; use action, state = policy.step(observation, state)")
    state, fresh = state_rows(recalled, batch_shape, actor.state_size) if recalled else (rows[:, :0], None)
    size = actor.spec.memory_size if actor.frames else actor.state_size
    if actor.frames:
        inputs = actor.frames.first(rows)
        if fresh is not None and actor.frames.count > 1:
            stacks = state[~fresh, size:]
            stacks = stacks.clip(0, 255) if inputs.dtype == np.uint8 else stacks
            inputs[~fresh] = actor.frames.following(stacks, rows[~fresh])
        rows = inputs
    return actor.extend(rows) if actor.extend else rows, state[:, :size]


def next_state(actor: Actor, query: Query, memories: np.ndarray) -> np.ndarray:
    stacks = query.rows[:, : actor.state_size - memories.shape[1]]
    return np.concatenate([memories, stacks], axis=1, dtype=np.float32).reshape(*query.batch_shape, actor.state_size)


def output_names(outputs: object) -> list[str]:
    if not isinstance(outputs, str | list | tuple):
        raise TypeError(f"outputs must be a name or a list of names, got {reprlib.repr(outputs)}")
    return [checks.choice("output", name, OUTPUTS) for name in ([outputs] if isinstance(outputs, str) else outputs)]


def check_outputs(actor: Actor, outputs: object, action_given: bool) -> list[str]:
    names = output_names(outputs)
    if "value" in names and not actor.spec.value_head:
        raise ValueError(
            "the output 'value' needs a policy with value_head=True, as baseline='shared' trains;"
            " agent.query gives that of any value network"
        )
    if "entropy" in names and actor.head.kind == heads.TANH_GAUSSIAN:
        raise ValueError(
            "the output 'entropy' needs a categorical or a Gaussian policy; a tanh_gaussian's has no closed form,"
            " so take the mean of -log_prob over actions drawn with rng="
        )
    if {*_LIKELIHOODS, "entropy"} & set(names) and actor.head.kind in (heads.POINT, heads.TANH):
        raise ValueError("the outputs 'log_prob', 'prob' and 'entropy' need a categorical or a Gaussian policy")
    if action_given and not _LIKELIHOODS & set(names):
        raise ValueError("action applies only to the outputs 'log_prob' and 'prob'")
    return names


def samples_of(head: Head, actions: np.ndarray, nearest: bool = False) -> np.ndarray:
    """What the policy must draw to act so, or as `nearest` to that as its bins allow."""
    if is_mixed(head):
        pairs = zip(halves(head), np.hsplit(actions, [head.discrete]), strict=True)
        return np.hstack([samples_of(half, own, nearest) for half, own in pairs])
    if head.kind != heads.CHOICES:
        return to_unit(head, actions)
    samples = np.empty(actions.shape)
    for i, values in enumerate(np.split(head.table[0], head.edges[1:-1])):
        samples[:, i] = closest = np.abs(actions[:, i, None] - values).argmin(axis=1)
        if not nearest and not (fits := np.isclose(actions[:, i], values[closest], 1e-6, 1e-6 * np.ptp(values))).all():
            raise ValueError(f"action holds {actions[~fits, i][0]:g}, which is none of the policy's {values}")
    return samples


def _likelihoods(actor: Actor, outputs: np.ndarray, masks: np.ndarray, samples: np.ndarray) -> dict[str, np.ndarray]:
    head = actor.head
    # Densities are over actions, which may be stretched samples. Choices and entries with equal bounds have no radius.
    radii = np.ones(0) if head.kind == heads.CHOICES else head.table[heads.RADIUS]
    stretch = np.log(radii[radii > 0]).sum()
    drawn = distributions.of_outputs(actor, outputs, masks)
    log_prob = drawn.log_prob(samples) - stretch
    found = {"log_prob": log_prob, "prob": np.exp(log_prob)}
    return found if head.kind == heads.TANH_GAUSSIAN else found | {"entropy": drawn.entropy() + stretch}


def answer(actor: Actor, codec: ActionCodec, query: Query, names: list[str], action: Action | None) -> dict[str, Any]:
    head = actor.head
    count = len(query.rows)
    shape = query.batch_shape
    given = None if action is None else samples_of(head, codec.encode(action, shape))
    trace = actor.spec.trace(actor.weights, actor.scaling, query.rows, 1, query.memories, hidden="hidden" in names)
    acts = new_acts(count, actor.action_size)
    log_stds = actor.weights[actor.spec.size - actor.spec.log_stds :]
    streams = np.zeros(count, np.uint64) if query.streams is None else query.streams
    explores = query.streams is not None
    require_finite_output(heads.pick_rows(head, trace.outputs.copy(), log_stds, query.masks, explores, streams, *acts))
    results = {"value": trace.outputs[:, -1], "hidden": trace.hidden}
    if {*_LIKELIHOODS, "entropy"} & set(names):
        results |= _likelihoods(actor, trace.outputs, query.masks, acts.samples if given is None else given)
    results = {name: rows.reshape(shape + rows.shape[1:])[()] for name, rows in results.items() if name in names}
    results |= {"action": codec.decode(acts.actions, shape), "state": next_state(actor, query, trace.next_memories)}
    return {name: results[name] for name in names}
