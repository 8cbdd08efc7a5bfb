"""Makes, joins and walks along the batches of steps that engines record."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.network import Trace
from fastrl._ext.rollout import Batch
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.storage.episodes import endings


def new_batch(
    actor: Actor, steps: int, num_envs: int, observation_dtype: DTypeLike, mask_size: int = 0, padded: bool = False
) -> Batch:
    """To be filled completely or, if `padded`, in part: it then starts as zeros."""
    inputs = actor.spec.inputs
    memory = actor.spec.memory_size
    shape = (steps, num_envs)
    row_bytes = (
        2 * (inputs * np.dtype(observation_dtype).itemsize + mask_size + 4 * memory) + 4 * actor.action_size + 32
    )
    checks.fits_in_memory(f"a batch of {steps} steps from {num_envs} environments", steps * num_envs * row_bytes)
    new: Callable[..., np.ndarray] = np.zeros if padded else np.empty
    return Batch(
        observations=new((*shape, inputs), observation_dtype),
        samples=new((*shape, actor.action_size), np.float32),
        log_probs=new(shape, np.float32),
        rewards=new(shape),
        next_observations=new((*shape, inputs), observation_dtype),
        terminated=new(shape, bool),
        truncated=new(shape, bool),
        valid=np.full(shape, not padded),
        episode_steps=new(shape, np.int64),
        episode_returns=new(shape),
        masks=new((*shape, mask_size), bool),
        next_masks=new((*shape, mask_size), bool),
        memories=new((*shape, memory), np.float32),
        next_memories=new((*shape, memory), np.float32),
    )


def sequence_starts(batch: Batch) -> np.ndarray:
    """Flags the steps whose predecessor is not in the batch."""
    starts = batch.episode_steps == 0
    starts[0] = True
    return starts


def trace_batch(
    spec: NetworkSpec,
    flat: np.ndarray,
    scaling: InputScaling,
    inputs: np.ndarray,
    batch: Batch,
    memories: np.ndarray | int = 0,
    threads: int = 1,
) -> Trace:
    """A network's pass along the batch's columns, as (T, N) arrays. Episodes that go on start from `memories`."""
    valid = batch.valid.T
    steps, lanes = batch.valid.shape
    before = np.zeros((lanes, steps, spec.memory_size), np.float32)
    before[:, 0] = memories * (batch.episode_steps[0] > 0)[:, None]
    follows = ~sequence_starts(batch).T[valid]
    flat_trace = spec.trace(flat, scaling, inputs.swapaxes(0, 1)[valid], threads, before[valid], follows)
    trace = Trace(*(np.zeros((steps, lanes, part.shape[1]), np.float32) for part in flat_trace))
    for grid, part in zip(trace, flat_trace, strict=True):
        grid.swapaxes(0, 1)[valid] = part
    return trace


def stored_memories(state: Tree, num_envs: int) -> np.ndarray:
    """The recurrent states in an engine's state, which has none for other policies."""
    stored = state.get("memories", np.zeros((num_envs, 0), np.float32))
    return checked_like(np.zeros((num_envs, *np.shape(stored)[-1:]), np.float32), stored, "the policy's memories")


def resumed_memories(memories: np.ndarray, actor: Actor) -> np.ndarray:
    """What the actor remembers of the running episodes: nothing, before its first step."""
    if memories.shape[1] not in (0, size := actor.spec.memory_size):
        raise ValueError(f"the stored memories have {memories.shape[1]} numbers each, but the policy has {size}")
    return memories if memories.size else np.zeros((len(memories), size), np.float32)


def joined(batches: Sequence[Batch]) -> Batch:
    """Side by side."""
    return Batch(*(np.concatenate(arrays, axis=1) for arrays in zip(*batches, strict=True)))


def joined_info(batches: Sequence[Batch], infos: Sequence[np.ndarray]) -> np.ndarray:
    """The logged info of batches that are side by side, in the order of their endings."""
    info = np.concatenate(infos)
    if not info.size:
        return info
    times = np.concatenate([endings(batch) // batch.valid.shape[1] for batch in batches])
    return info[np.argsort(times, kind="stable")]
