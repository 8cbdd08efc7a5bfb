"""The replay buffers beside their NumPy references, at two capacities ten times apart."""

from functools import partial

import numpy as np

from fastrl import arrays
from tests.references.array_replay import Replay, joined_planes, n_step_transitions, random_steps

from .arrays import ENVS, WIDTH, _Pair

BATCH = 256
FIELDS = {"obs": ((WIDTH,), "float32"), "act": ((6,), "float32"), "next_obs": ((WIDTH,), "float32")}
FIELDS |= dict.fromkeys(["rew", "done"], ((), "float32"))
STEP_FIELDS = {"obs": FIELDS["obs"], "action": ((), "int64")}


class _Buffers(_Pair):
    params = (_Pair.params[0], [100_000, 1_000_000])

    def setup(self, implementation, rows):
        # Only one side is built, so that peak memory is that side's own.
        self.call = self.build(np.random.default_rng(0), rows, implementation == "numpy")


def random_rows(rng, count):
    return {name: rng.random((count, *shape), np.float32) for name, (shape, _) in FIELDS.items()}


def filled(kind, rng, rows):
    buffer, chunk = kind(rows, FIELDS), random_rows(rng, 10_000)
    for _ in range(rows // 10_000):
        buffer.add(**chunk)
    return buffer


class Add(_Buffers):
    def build(self, rng, rows, plain):
        buffer = filled(Replay if plain else arrays.PrioritizedReplayBuffer, rng, rows)
        return partial(buffer.add, **random_rows(rng, BATCH))


class SampleUniform(_Buffers):
    def build(self, rng, rows, plain):
        if plain:
            return partial(filled(Replay, rng, rows).sample, rng, BATCH)
        return partial(filled(arrays.ReplayBuffer, rng, rows).sample, BATCH)


class SampleAndUpdatePriorities(_Buffers):
    def build(self, rng, rows, plain):
        buffer = filled(Replay if plain else arrays.PrioritizedReplayBuffer, rng, rows)
        sample = partial(buffer.sample_by_priority, rng) if plain else buffer.sample
        priorities = rng.uniform(0.1, 2, BATCH)
        return lambda: buffer.update_priorities(sample(BATCH, beta=0.4)["indices"], priorities)


class AddTransitions(_Buffers):
    def build(self, rng, rows, plain):
        steps = random_steps(rng, BATCH, ENVS, WIDTH, end_rate=0.005)
        if plain:
            flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in steps.items()}
            buffer = Replay(rows, {name: (array.shape[1:], array.dtype) for name, array in flat.items()})
            return partial(buffer.add, **flat)
        return partial(arrays.TransitionBuffer(rows, STEP_FIELDS, num_envs=ENVS).add, **steps)


class SampleNStep(_Buffers):
    def build(self, rng, rows, plain):
        if plain:
            steps = random_steps(rng, rows // ENVS, ENVS, WIDTH, end_rate=0.005)
            return lambda: n_step_transitions(steps, *np.divmod(rng.integers(rows, size=BATCH), ENVS), 3, 0.99)
        buffer = arrays.TransitionBuffer(rows, STEP_FIELDS, num_envs=ENVS, n_step=3)
        for _ in range(rows // 10_000):
            buffer.add(**random_steps(rng, 10_000 // ENVS, ENVS, WIDTH, end_rate=0.005))
        return partial(buffer.sample, BATCH)


class SampleFrames(_Buffers):
    """Stacks of four 84x84 frames, with the channels last."""

    params = (_Pair.params[0], [500, 5000])

    def build(self, rng, rows, plain):
        planes = rng.integers(256, size=(rows + 3, 84 * 84), dtype=np.uint8)
        numbers = np.arange(rows)[:, None] + np.arange(4)
        if plain:
            return lambda: joined_planes(planes, numbers[rng.integers(rows, size=BATCH)])
        buffer = arrays.ReplayBuffer(rows, {"obs": ((84 * 84, 4), "uint8")}, frames={"obs": -1})
        for part in np.split(numbers, rows // 100):
            buffer.add(obs=joined_planes(planes, part))
        return partial(buffer.sample, BATCH)
