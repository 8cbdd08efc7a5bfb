"""Replay buffers in fastrl and in cpprb: a million rows of 42 float32, sampled 256 at a time."""

import dataclasses
import itertools

import numpy as np

ROWS, BATCH, CALLS = 1_000_000, 256, 1000
SHAPES = {"obs": (17,), "act": (6,), "rew": (1,), "next_obs": (17,), "done": (1,)}


@dataclasses.dataclass(frozen=True)
class ReplayWorkload:
    prioritized: bool

    def _rounds_of(self, library, fields, indices_key):
        buffer = (library.PrioritizedReplayBuffer if self.prioritized else library.ReplayBuffer)(ROWS, fields)
        rng, rows = np.random.default_rng(0), 0
        for _ in range(10):
            buffer.add(**{key: rng.random((ROWS // 10, *shape), np.float32) for key, shape in SHAPES.items()})
        priorities = rng.uniform(0.1, 2, ROWS).astype(np.float32)
        if self.prioritized:
            buffer.update_priorities(np.arange(ROWS), priorities)
        for call in itertools.count(1):
            batch = buffer.sample(BATCH, beta=0.4) if self.prioritized else buffer.sample(BATCH)
            if self.prioritized:
                buffer.update_priorities(batch[indices_key], priorities[:BATCH])
            rows += len(batch["obs"])
            if call % CALLS == 0:
                yield rows // BATCH, 0

    def ours(self):
        import fastrl

        return self._rounds_of(fastrl, {key: (shape, "float32") for key, shape in SHAPES.items()}, "indices")

    def cpprb(self):
        import cpprb

        fields = {key: {"shape": shape, "dtype": np.float32} for key, shape in SHAPES.items()}
        return self._rounds_of(cpprb, fields, "indexes")
