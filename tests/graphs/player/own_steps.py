"""Steps that the cache takes for fastrl's own."""

import dataclasses

import numpy as np

from fastrl.graphs import seam


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, state, batch, scalars):
        return state * self.factor, {}


@dataclasses.dataclass(frozen=True)
class Twice:
    step: seam.Step

    def __call__(self, state, batch, scalars):
        return self.step(self.step(state, batch, scalars)[0], batch, scalars)


Scale.__module__ = Twice.__module__ = "fastrl.tests"


def doubling(factor=2.0, size=3):
    return seam.prepare(Twice(Scale(factor)), np.ones(size), (), np.zeros(1), ())
