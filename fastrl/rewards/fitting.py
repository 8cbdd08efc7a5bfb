"""Training a reward source's network on rows whose number varies."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.errors import NonFiniteError
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.arrays import RunningStats
from fastrl.graphs.runner import Runner
from fastrl.networks.spec import InputScaling
from fastrl.rewards.source import Context, RewardSource
from fastrl.storage.history import Metrics
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.descent import DescentScalars, adam_scalars, descend, moments_of, new_moments
from fastrl.updates.losses import LossFunction
from fastrl.updates.tables import Pieces, Table

INPUT_CLIP = 5.0
MIN_INPUT_STD = 1e-4


def standardising(stats: RunningStats, rows: np.ndarray) -> InputScaling:
    """By the statistics or, before they have seen anything, by the rows' own."""
    mean, std = (stats.mean, stats.std) if stats.count else (rows.mean(0, np.float64), rows.std(0, np.float64))
    return InputScaling(frozen(mean, np.float32), frozen(1 / np.maximum(std, MIN_INPUT_STD), np.float32), INPUT_CLIP)


def padded_table(inputs: np.ndarray, scaling: InputScaling, columns: Mapping[str, np.ndarray]) -> Table:
    """The rows, padded to a power of two so that few shapes are ever compiled."""
    count = len(inputs)
    room = 1 << (count - 1).bit_length()

    def column(rows: np.ndarray) -> np.ndarray:
        padding = np.zeros((room - count, *rows.shape[1:]), rows.dtype)
        return (np.concatenate([rows, padding]) if len(padding) else rows)[:, None]

    padded = {name: column(rows) for name, rows in columns.items()}
    return Table(column(inputs), scaling, column(np.ones(count, bool)), padded)


class Fitted:
    """A flat vector and the state of its Adam."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights
        self.moments = new_moments(len(weights))
        self.updates = 0

    def fit(
        self,
        runner: Runner,
        loss: LossFunction,
        table: Table,
        minibatches: Pieces,
        adam: AdamScalars,
        scalars: object = None,
    ) -> Metrics:
        """A step for each minibatch. `scalars` are the loss's own."""
        state = AdamState(self.weights, *self.moments)
        state, metrics = descend(runner, loss, table, minibatches, state, DescentScalars(adam, self.updates, scalars))
        if not all(np.isfinite(array).all() for array in state):
            raise NonFiniteError(
                "an update made a reward source's weights NaN or infinite, and was discarded; lower its learning rate"
            )
        self.weights = state.weights
        self.moments = moments_of(state)
        self.updates += minibatches.count
        del metrics["gradient_norm"]
        return metrics

    def state_dict(self) -> Tree:
        return {"weights": self.weights.copy(), "moments": self.moments.copy(), "updates": self.updates}

    def load_state_dict(self, state: Tree) -> None:
        vars(self).update(checked_like(self.state_dict(), state, "a reward source's network"))


@dataclasses.dataclass(kw_only=True, eq=False)
class Trained(RewardSource):
    """The options that the built-in sources share. Without a `batch_size`, each of the `epochs` is one Adam step."""

    name: str
    scale: float | str = 1.0
    clip_low: float | None = None
    clip_high: float | None = None
    normalize: bool = False
    trains_first: bool = False
    learning_rate: float = 1e-3
    batch_size: int | None = 256
    epochs: int = 1

    def __post_init__(self) -> None:
        self.learning_rate = checks.real("learning_rate", self.learning_rate, positive=True)
        self.batch_size = None if self.batch_size is None else checks.integer("batch_size", self.batch_size, 1)
        self.epochs = checks.integer("epochs", self.epochs, 1, 10_000)
        self._context: Context | None = None

    def _require_started(self) -> Context:
        if self._context is None:
            raise ValueError(
                f"this {type(self).__name__} was not started; an agent's own is agent.reward_sources[{self.name!r}]"
            )
        return self._context

    def _rows(self, observations: np.ndarray) -> np.ndarray:
        """As the kernels take them."""
        if observations.shape[1:] != (size := self._require_started().observation_size,) or not len(observations):
            raise ValueError(
                f"{self.name} takes rows of {size} numbers, got observations of shape {observations.shape}"
            )
        return np.array(observations, np.uint8 if observations.dtype == np.uint8 else np.float32, order="C")

    def _fit(
        self, network: Fitted, loss: LossFunction, rows: np.ndarray, scaling: InputScaling, **columns: np.ndarray
    ) -> Metrics:
        context = self._require_started()
        table = padded_table(rows, scaling, columns)
        rng = seeds.generator(context.seed, f"{self.name} minibatches", network.updates)
        minibatches = table.shuffled(rng, self.batch_size or table.valid.size, self.epochs)
        return network.fit(context.runner, loss, table, minibatches, adam_scalars(self.learning_rate, None))
