"""Whole episodes up to a quota of steps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastrl._base import seeds
from fastrl._ext.rollout import Batch, Outcomes, Population
from fastrl.policies.actor import Actor
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.populations import PER_EPISODE, members_of, unperturbed

_MAX_WAVE_PAIRS = 2**16


def end_to_end(batch: Batch) -> Batch:
    """The valid steps, column after column, on one axis."""
    return Batch(*(array.swapaxes(0, 1)[batch.valid.T] for array in batch))


def record_at_least(
    engine: Engine, actor: Actor, steps: int, horizon: int, rng: np.random.Generator
) -> tuple[Batch, np.ndarray]:
    """Sampled episodes, end to end in one column of a fixed length, and their logged info."""
    waves = []
    infos = []
    missing = steps
    while missing > 0:
        # Few enough to fit even if all reach the horizon, so that no step is thrown away.
        population = unperturbed(actor, seeds.streams(rng, math.ceil(missing / horizon), 2))
        batch, info = engine.record(actor, population, horizon)
        lengths = batch.valid.sum(axis=0)
        waves.append(end_to_end(batch))
        infos.append(info[np.argsort(np.argsort(lengths, kind="stable"))] if info.size else info)
        missing -= int(lengths.sum())
    padding = [np.zeros((horizon - 1 + missing, *array.shape[1:]), array.dtype) for array in waves[0]]
    columns = [np.concatenate(parts)[:, None] for parts in zip(*waves, padding, strict=True)]
    return Batch(*columns), np.concatenate(infos)


def play_pairs(
    engine: Engine, actor: Actor, draw: Callable[[int], Population], pairs: int, steps: int
) -> tuple[Population, Outcomes, np.ndarray]:
    """The fewest pairs from `draw(count)`, in their order, that meet both quotas; their outcomes and logged info.

    A wave's size follows from earlier results alone, so timing plays no part.
    """
    drawn = []
    played = []
    infos = []
    taken = 0
    count = 0
    while count < pairs or taken < steps:
        wave = min(math.ceil((steps - taken) * count / taken), _MAX_WAVE_PAIRS) if count else pairs
        drawn.append(draw(wave))
        outcomes, info = engine.play(actor, drawn[-1], explore=False)
        played.append(outcomes)
        infos.append(info)
        taken += int(outcomes.lengths.sum())
        count += wave
    if len(drawn) == 1:
        return drawn[0], played[0], infos[0]
    own: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in drawn]) for name in PER_EPISODE}
    whole = Outcomes(*map(np.concatenate, zip(*played, strict=True)))
    kept = slice(2 * (np.searchsorted(whole.lengths.cumsum()[1::2], steps) + 1))
    members = members_of(drawn[0]._replace(**own), kept)
    moments = slice(np.count_nonzero(members.observed))
    outcomes = Outcomes(*(array[kept] for array in whole[:3]), *(array[moments] for array in whole[3:]))
    return members, outcomes, np.concatenate(infos)[kept]
