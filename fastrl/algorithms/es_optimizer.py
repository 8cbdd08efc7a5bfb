"""Evolution strategies for any objective."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks, seeds
from fastrl._base.errors import NonFiniteError
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.algorithms.es import SIGN_TRANSFORMS, Search, SearchSettings
from fastrl.envs.spaces import numeric
from fastrl.training.fields import fields_of


def _finite_vector(name: str, values: ArrayLike) -> np.ndarray:
    vector = numeric(name, values).astype(np.float64)
    if vector.ndim != 1 or not vector.size:
        raise ValueError(f"{name} must be a flat list of numbers, got shape {vector.shape}")
    if not (finite := np.isfinite(vector)).all():
        raise ValueError(f"{name} must be finite, got {vector[finite.argmin()]} at index {finite.argmin()}")
    return vector


class ESOptimizer:
    """Maximises a function of a vector, from `center` on: `ask` for candidates, then `tell` their scores.

    The other settings are ES's: population, return_transform, top_directions, optimizer, momentum, weight_decay
    (here 0 by default), noise_table_size and noise_table_seed. `sigma` and `learning_rate` can be set at any time.

    The two sign transforms need rewards, so they are refused. `best_score` is the score of `best`, and `generations`
    counts the calls of `tell`.
    """

    def __init__(
        self, center: ArrayLike, *, sigma: float = 0.1, learning_rate: float = 0.03, seed: int = 0, **settings: Any
    ) -> None:
        fields = {field.name: field for field in fields_of(SearchSettings)}
        for name in sorted(settings.keys() - fields.keys()):
            hint = checks.suggestion(name, [*fields, "sigma", "learning_rate", "seed"])
            raise TypeError(f"ESOptimizer has no setting {name!r}; {hint}")
        given = {name: fields[name].metadata["check"](name, value) for name, value in settings.items()}
        self._options = options = SearchSettings(**{"weight_decay": 0.0, **given})
        if options.return_transform in SIGN_TRANSFORMS:
            raise ValueError(
                f"return_transform={options.return_transform!r} needs each step's reward, which only ES has"
            )
        self.sigma = sigma
        self.learning_rate = learning_rate
        self._seed = seeds.check_seed(seed)
        self._check_step_sizes()
        center = _finite_vector("center", center)
        checks.fits_in_memory(f"{options.population} candidates of {len(center)}", 8 * options.population * len(center))
        self._search = Search(options, len(center))
        self._state: Tree = {
            "center": center,
            "moments": self._search.initial_moments(),
            "generations": 0,
            "asked_sigma": 0.0,  # 0 while no candidates are out
            "best": center,
            "best_score": -math.inf,
        }

    @property
    def center(self) -> np.ndarray:
        """The current estimate of the maximum."""
        return self._state["center"].copy()

    @property
    def best(self) -> np.ndarray:
        """The candidate with the highest score so far."""
        return self._state["best"].copy()

    @property
    def best_score(self) -> float:
        return self._state["best_score"]

    @property
    def generations(self) -> int:
        return self._state["generations"]

    def _check_step_sizes(self) -> tuple[float, ...]:
        return tuple(checks.real(name, getattr(self, name), positive=True) for name in ("sigma", "learning_rate"))

    def _offsets(self) -> np.ndarray:
        rng = seeds.generator(self._seed, "generation", self.generations)
        return self._search.sample_offsets(rng, self._options.population // 2)

    def _candidates(self, offsets: np.ndarray) -> np.ndarray:
        center = self._state["center"]
        noise = np.lib.stride_tricks.sliding_window_view(self._search.table.noise, len(center))[offsets]
        sigmas = np.array([[1.0], [-1.0]]) * self._state["asked_sigma"]
        return (center + sigmas * noise[:, None]).reshape(-1, len(center))

    def ask(self) -> np.ndarray:
        """(population, size) candidates, each followed by its mirror image. Only `tell` moves on to new ones."""
        self._state["asked_sigma"] = self._check_step_sizes()[0]
        return self._candidates(self._offsets())

    def tell(self, scores: ArrayLike) -> None:
        """Take a step, given a score for each candidate of the last `ask`. Higher is better."""
        state = self._state
        _, rate = self._check_step_sizes()
        if not state["asked_sigma"]:
            raise ValueError("tell needs the candidates of an ask that has not been answered")
        values = _finite_vector("scores", scores)
        if len(values) != self._options.population:
            raise ValueError(
                f"scores must have one for each of {self._options.population} candidates, got {len(values)}"
            )
        offsets = self._offsets()
        number = self.generations + 1
        gradient = self._search.gradient(offsets, values)
        center, moments = self._search.climb(state["center"], gradient, state["moments"], number, rate)
        if not (np.isfinite(center).all() and np.isfinite(moments["square"]).all()):
            raise NonFiniteError("the step made the center NaN or infinite, and was discarded; lower learning_rate")
        if values.max() > self.best_score:
            pair, side = divmod(values.argmax(), 2)
            state |= {"best": self._candidates(offsets[[pair]])[side], "best_score": float(values.max())}
        state |= {"center": center, "moments": moments, "generations": number, "asked_sigma": 0.0}

    def state_dict(self) -> Tree:
        sigma, rate = self._check_step_sizes()
        return checked_like(self._state, self._state) | {"sigma": sigma, "learning_rate": rate}

    def load_state_dict(self, state: Tree) -> None:
        """Take over the state of an optimiser with the same settings. On an error nothing changes."""
        state = checked_like(self.state_dict(), state)
        _finite_vector("state's center", state["center"])
        checks.integer("state's generations", state["generations"])
        self.sigma = state.pop("sigma")
        self.learning_rate = state.pop("learning_rate")
        self._state = state
