"""Which buffer a run's replay has, and how that holds observations.

An image is split into a plane for each channel, and equal planes are stored once. So a stack may come from
`frame_stack`, from Atari or from a wrapper, with any padding and with the channels first or last. What is drawn is bit
for bit what was stored. A plane of whole numbers from 0 to 255 takes a byte for each number, and any other plane takes
four.

An image is whatever the image settings apply to. Without those, it is any part with three or more axes, or with two
axes of bytes. An image of less than 192 bytes is stored as it is, and so is a stack that a wrapper has flattened to one
axis. Short episodes take more memory, since an episode's first frame belongs to no step.

The check of `buffer_size` counts one new frame for each step. If the channels turn out not to be a stack, a warning
says after about a thousand steps whether the full replay will be too large for the machine.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.arrays import TransitionBuffer
from fastrl.arrays.replay.frames import least_bytes
from fastrl.arrays.replay.hindsight import Goals, HindsightBuffer
from fastrl.arrays.replay.stacks import Stack, likely_stack, worth_sharing
from fastrl.envs.spaces import Leaf, ObservationCodec
from fastrl.policies.images import Image, columns_of
from fastrl.training.replay_settings import OffPolicySettings, WindowSettings
from fastrl.training.run import Run
from fastrl.training.windows import Remembering, WindowBuffer, WindowShape


def observation_field(run: Run) -> tuple[tuple[int], DTypeLike]:
    """The shape and type of a stored observation. They do not depend on the engine, so a run can resume on either."""
    dtype = np.float32 if run.actor.extend else ObservationCodec(run.policy.observation_space).dtype
    return (run.actor.spec.inputs,), dtype


def _is_image(leaf: Leaf) -> bool:
    """Two axes of floats are more often a stack of vectors."""
    return not leaf.one_hot and len(leaf.shape) >= (2 if np.dtype(leaf.space.dtype).itemsize == 1 else 3)


def _stack_of(image: Image, columns: slice) -> Stack:
    """Without a known stack, each channel may be a frame."""
    height, width, channels = image.shape
    count = image.count * image.frames
    count = count if count > 1 else channels
    return Stack(columns.start, (height, width, count, channels // count), 2)


def observation_frames(run: Run) -> dict[str, list[Stack]]:
    """Where the field "obs" has images, as a buffer's argument `frames`."""
    actor = run.actor
    if actor.images:
        stacks = [_stack_of(*place) for place in zip(actor.images, columns_of(actor.images), strict=True)]
    else:
        leaves = ObservationCodec(run.policy.observation_space).leaves
        stacks = [likely_stack(leaf.columns.start, leaf.shape) for leaf in leaves if _is_image(leaf)]
    return {"obs": worth_sharing(stacks, observation_field(run)[1])}


def new_buffer(
    run: Run[OffPolicySettings], choices: int, remembering: Callable[[], Remembering] | None, goals: Goals | None
) -> TransitionBuffer | WindowBuffer:
    settings = run.settings
    actor = run.actor
    observation = observation_field(run)
    action = (actor.action_size,), np.float32
    frames = observation_frames(run)
    if settings.buffer_size:
        others = actor.spec.inputs - sum(stack.stop - stack.start for stack in frames["obs"])
        row_bytes = least_bytes(frames) + others * np.dtype(observation[1]).itemsize + 4 * actor.action_size + 8
        checks.fits_in_memory(f"buffer_size={settings.buffer_size:,}", row_bytes * settings.buffer_size)
    shared: Tree = {
        "num_envs": settings.num_envs,
        "gamma": settings.gamma,
        "alpha": settings.priority_alpha if settings.prioritized_replay else None,
        "seed": run.derived_seed("replay"),
        "frames": frames,
    }
    states: Tree = {"obs": observation, **({"mask": ((choices,), bool)} if choices else {})}
    fields = {**states, "action": action}
    if remembering:
        windows = run.settings_of(WindowSettings)
        length = windows.sequence_length
        shape = WindowShape(length // 2 if windows.burn_in is None else windows.burn_in, length, settings.n_step)
        checks.fits_in_memory(f"sequence_length={length:,}", 64 * (actor.spec.inputs + actor.state_size) * length)
        return WindowBuffer(settings.buffer_size, fields, shape, remembering, **shared)
    shared |= {"with_next": list(states), "n_step": settings.n_step}
    if goals and settings.hindsight:
        share = settings.hindsight_goals / (settings.hindsight_goals + 1)
        return HindsightBuffer(settings.buffer_size, fields, goals, strategy=settings.hindsight, share=share, **shared)
    return TransitionBuffer(settings.buffer_size, fields, **shared)
