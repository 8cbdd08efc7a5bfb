"""Whole episodes up to a quota of steps."""

import math

import numpy as np

from fastrl._base import seeds
from fastrl._ext.rollout import Batch
from fastrl.policies.actor import Actor
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.records import unperturbed


def end_to_end(batch: Batch) -> Batch:
    """The valid steps, column after column, on one axis."""
    return Batch(*(array.swapaxes(0, 1)[batch.valid.T] for array in batch))


def record_at_least(
    engine: Engine, actor: Actor, steps: int, horizon: int, rng: np.random.Generator
) -> tuple[Batch, np.ndarray]:
    """Sampled episodes, end to end in one column of a fixed length, and their logged info."""
    waves, infos, missing = [], [], steps
    while missing > 0:
        # Few enough to fit even if all reach the horizon, so that no step is thrown away.
        population = unperturbed(actor, seeds.streams(rng, math.ceil(missing / horizon), 2))
        batch, info = engine.record(actor, population, horizon)
        lengths = batch.valid.sum(axis=0)
        waves.append(end_to_end(batch))
        infos.append(info[np.argsort(np.argsort(lengths, kind="stable"))] if info.size else info)
        missing -= int(lengths.sum())
    padding = [np.zeros((horizon - 1 + missing, *array.shape[1:]), array.dtype) for array in waves[0]]
    return Batch(*(np.concatenate(parts)[:, None] for parts in zip(*waves, padding, strict=True))), np.concatenate(
        infos
    )
