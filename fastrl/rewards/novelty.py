"""Novelty bonuses: a step earns the error that a network, trained on earlier observations, makes on its successor.

The error is the mean squared one, from before the network has trained on that batch. Observations are standardised by
the source's own running statistics, and clipped to 5 on both sides. The networks are dense, even on images.
"""

import abc
import dataclasses

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.arrays import RunningStats, center_advantages
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec, check_hidden
from fastrl.rewards.fitting import Fitted, Trained, standardising
from fastrl.rewards.source import Context
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics
from fastrl.updates.losses import Loss
from fastrl.updates.tables import Minibatch

MAX_DEFAULT_CODE = 256


@dataclasses.dataclass(frozen=True)
class SquaredError:
    """From the column of targets, as a mean over the outputs."""

    spec: NetworkSpec

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        outputs = forward(self.spec, unflatten(self.spec, weights), batch.inputs)
        error = batch.mean(tf.reduce_mean(tf.square(outputs - batch.targets), axis=1))
        return Loss.of(error, loss=error)


@dataclasses.dataclass(kw_only=True, eq=False)
class Novelty(Trained):
    """With `standardize`, a batch's errors are shifted to mean 0 and deviation 1.

    The bonus then keeps its size as the network learns, and pays nothing for merely making an episode last.
    """

    scale: float | str = "linear:0.01,0,0.8"
    standardize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.standardize = checks.boolean("standardize", self.standardize)

    @abc.abstractmethod
    def _build(self, inputs: int, rng: np.random.Generator) -> NetworkSpec:
        """The network that learns."""

    @abc.abstractmethod
    def _targets(self, rows: np.ndarray, scaling: InputScaling) -> np.ndarray:
        """What it should give for these observations."""

    def start(self, context: Context) -> None:
        self._context = context
        rng = seeds.generator(context.seed, f"{self.name} weights")
        self._spec = self._build(context.observation_size, rng)
        self._network = Fitted(self._spec.initial_weights(rng, 1.0))
        self._stats = RunningStats(context.observation_size)

    def score(self, steps: Steps) -> np.ndarray:
        rows = self._rows(steps.next_observations)
        scaling = standardising(self._stats, rows)
        outputs = self._spec.predict(self._network.weights, scaling, rows, self._require_started().threads)
        errors = np.square(outputs - self._targets(rows, scaling), dtype=np.float64).mean(axis=1)
        return center_advantages(errors) if self.standardize else errors

    def train(self, steps: Steps) -> Metrics:
        rows = self._rows(steps.next_observations)
        self._stats.update(rows)
        scaling = standardising(self._stats, rows)
        return self._fit(self._network, SquaredError(self._spec), rows, scaling, targets=self._targets(rows, scaling))

    def state_dict(self) -> Tree:
        self._require_started()
        return {"network": self._network.state_dict(), "observations": self._stats.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        state = checked_like(self.state_dict(), state, f"the state of {self.name}")
        self._stats.load_state_dict(state["observations"])
        self._network.load_state_dict(state["network"])


@dataclasses.dataclass(kw_only=True, eq=False)
class Autoencoder(Novelty):
    """The error of rebuilding the observation from `hidden` ReLU layers: by default one, of half its width.

    That default is at most 256 units. The other options are as in `RND`.
    """

    name: str = "autoencoder"
    learning_rate: float = 0.01
    hidden: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden = None if self.hidden is None else check_hidden("hidden", self.hidden)

    def _build(self, inputs: int, rng: np.random.Generator) -> NetworkSpec:
        half = min(max(inputs // 2, 1), MAX_DEFAULT_CODE)
        return NetworkSpec(inputs, (half,) if self.hidden is None else self.hidden, inputs, "relu")

    def _targets(self, rows: np.ndarray, scaling: InputScaling) -> np.ndarray:
        return ((rows - scaling.shift) * scaling.scale).clip(-scaling.clip, scaling.clip)


@dataclasses.dataclass(kw_only=True, eq=False)
class RND(Novelty):
    """Random network distillation (Burda et al. 2018, arXiv 1810.12894): the error of predicting a fixed network.

    Both networks have leaky ReLU layers. With `standardize`, each batch's errors are shifted to mean 0 and deviation 1,
    so `reward/NAME` is 0 and `NAME/loss` shows the error. Raw errors would shrink as the network learns, and would pay
    for never ending an episode. With `batch_size=None`, each of the `epochs` is one step of Adam on the whole batch.
    """

    name: str = "rnd"
    hidden: tuple[int, ...] = (64, 32, 32)
    target_hidden: tuple[int, ...] = (64,)
    outputs: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden = check_hidden("hidden", self.hidden)
        self.target_hidden = check_hidden("target_hidden", self.target_hidden)
        self.outputs = checks.integer("outputs", self.outputs, 1)

    def _build(self, inputs: int, rng: np.random.Generator) -> NetworkSpec:
        self._target = NetworkSpec(inputs, self.target_hidden, self.outputs, "lrelu")
        self._target_weights = self._target.initial_weights(rng, 1.0)
        return NetworkSpec(inputs, self.hidden, self.outputs, "lrelu")

    def _targets(self, rows: np.ndarray, scaling: InputScaling) -> np.ndarray:
        return self._target.predict(self._target_weights, scaling, rows, self._require_started().threads)

    def state_dict(self) -> Tree:
        # Stored, since another NumPy may draw other numbers from the seed.
        return {**super().state_dict(), "target": self._target_weights.copy()}

    def load_state_dict(self, state: Tree) -> None:
        super().load_state_dict(state)
        self._target_weights = state["target"].copy()
