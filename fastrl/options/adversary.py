"""Policy-aware adversarial observations (after arXiv 2106.15587): each is moved to where the objective is worse.

Before the update, each observation s0 moves down the gradient of

    log p(a | s) (R - V(s)) + adversarial_penalty |s - s0|^2

for its stored action a and return R. The update sees a blend of s0 and s, and measures the advantages from the same
blend of their values. The returns and the old likelihoods stay as they are. Distances are between the scaled
observations that the network sees. The product of `adversarial_step_size` and `adversarial_penalty` must be below 1.

The adversary lowers V most where the action was unlikely, so blended values also act as an entropy bonus. The metric
`adversarial_distance` is the mean of |s - s0|. Pendulum-v1 stops learning when that reaches about 0.3.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from fastrl._base import checks
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.spec import InputScaling
from fastrl.training import fields as f
from fastrl.training.advantages import Estimate, adjusted
from fastrl.training.baselines import BaselineSettings
from fastrl.training.fields import setting
from fastrl.training.policy_gradient import PolicyAdam
from fastrl.training.run import Run
from fastrl.updates.models import PolicyAndValue
from fastrl.updates.tables import Minibatch, Table


def _has_fixed_share(settings: "AdversarySettings") -> bool:
    return settings.adversarial_iterations > 0 and settings.adversarial_beta is None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarySettings:
    adversarial_iterations: int = setting(
        0,
        functools.partial(checks.integer, maximum=10_000),
        "The largest number of gradient steps that make each observation adversarial. 0 turns this off.",
        change=f.ON_LOAD,
    )
    adversarial_step_size: float = setting(
        0.01,
        f.positive,
        "The size of each adversarial gradient step, on standardised observations.",
        needs=f.when("adversarial_iterations"),
        change=f.ANY_TIME,
    )
    adversarial_penalty: float = setting(
        20.0,
        f.non_negative,
        "The weight of the penalty on an adversarial observation's squared distance from the original.",
        needs=f.when("adversarial_iterations"),
        change=f.ANY_TIME,
    )
    adversarial_tolerance: float = setting(
        1e-4,
        f.non_negative,
        "Stop moving an adversarial observation once its mean absolute gradient is below this.",
        needs=f.when("adversarial_iterations"),
        change=f.ANY_TIME,
    )
    adversarial_share: float = setting(
        0.5,
        f.fraction,
        "The weight of the adversarial observation where it is blended with the original.",
        needs=f.Need("adversarial_iterations, and no adversarial_beta", _has_fixed_share),
        change=f.ANY_TIME,
    )
    adversarial_beta: float | None = setting(
        None,
        f.optional(f.positive),
        "In place of adversarial_share, draw each step's share from a Beta distribution with this as both parameters.",
        needs=f.when("adversarial_iterations"),
        change=f.ANY_TIME,
    )
    adversarial_values: bool = setting(
        True,
        f.flag,
        "Measure advantages from a blend of the adversarial and the original observation's values.",
        needs=f.when("adversarial_iterations"),
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        if self.adversarial_step_size * self.adversarial_penalty >= 1:
            raise ValueError(
                "adversarial_step_size * adversarial_penalty must be below 1, or the descent swings ever wider;"
                f" got {self.adversarial_step_size} * {self.adversarial_penalty}"
            )
        if self.adversarial_iterations and isinstance(self, BaselineSettings) and self.baseline == "linear":
            raise ValueError(
                "adversarial_iterations needs a value network: baseline='network' or 'shared', not 'linear'"
            )


class AdversaryScalars(NamedTuple):
    weights: Tensor
    step_size: float
    penalty: float
    tolerance: float
    limit: float  # on scaled inputs


def adversarial_gradient(
    model: PolicyAndValue, weights: Tensor, batch: Minibatch, inputs: Tensor, penalty: Tensor
) -> Tensor:
    """For each row, that of log p(stored action | s) (return - V(s)) + penalty |s - its own inputs|^2 at s = inputs."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        actions, values = model(weights, batch.replace(inputs=inputs))
        gain = tf.reduce_sum(actions.log_prob(batch.actions) * (batch.returns - values))
    return tape.gradient(gain, inputs) + 2 * penalty * (inputs - batch.inputs)


@dataclasses.dataclass(frozen=True)
class Descend:
    """One step from the column of `moved` inputs. A row stays once the mean size of its gradient is small."""

    model: PolicyAndValue

    def __call__(self, state: None, batch: Minibatch, scalars: AdversaryScalars) -> tuple[None, dict[str, Tensor]]:
        gradient = adversarial_gradient(self.model, scalars.weights, batch, batch.moved, scalars.penalty)
        moves = tf.reduce_mean(tf.abs(gradient), axis=1, keepdims=True) >= scalars.tolerance
        moved = tf.clip_by_value(batch.moved - scalars.step_size * gradient, -scalars.limit, scalars.limit)
        return None, {"moved": tf.where(moves, moved, batch.moved)}


@dataclasses.dataclass(frozen=True)
class Evaluate:
    model: PolicyAndValue

    def __call__(self, state: None, batch: Minibatch, weights: Tensor) -> tuple[None, dict[str, Tensor]]:
        return None, {"values": self.model(weights, batch.replace(inputs=batch.moved))[1]}


def _on_grid(table: Table, pieces: np.ndarray) -> np.ndarray:
    """Outputs for the table's whole pieces as a (T, N) array, with 0 where it is not valid."""
    whole = table.whole
    used = whole.shares[: whole.count] > 0
    grid = np.zeros((table.valid.size, *pieces.shape[2:]), np.float32)
    grid[whole.order[: whole.count][used]] = pieces[used]
    return grid.reshape(*table.valid.shape, *pieces.shape[2:])


class Adversary:
    def __init__(self, run: Run, model: PolicyAndValue, adam: PolicyAdam) -> None:
        self._run = run
        self._model = model
        self._adam = adam

    @classmethod
    def if_enabled(cls, run: Run, model: PolicyAndValue, adam: PolicyAdam) -> "Adversary | None":
        return cls(run, model, adam) if run.settings_of(AdversarySettings).adversarial_iterations else None

    def search(self, table: Table, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The adversarial inputs, starting from the table's scaled `inputs`, and their values."""
        settings = self._run.settings_of(AdversarySettings)
        runner = self._run.runner
        weights = self._adam.state.weights
        scalars = AdversaryScalars(
            weights,
            settings.adversarial_step_size,
            settings.adversarial_penalty,
            settings.adversarial_tolerance,
            table.scaling.clip,
        )
        if table.sequence_length:  # Each step on its own, from the memory that it had.
            table = dataclasses.replace(table, sequence_length=1).with_columns(starts=np.ones_like(table.valid))
        pieces = table.whole
        for _ in range(settings.adversarial_iterations):
            _, outputs = table.with_columns(moved=inputs).scan(runner, Descend(self._model), None, pieces, scalars)
            moved = _on_grid(table, outputs["moved"])
            if np.array_equal(moved, inputs):
                break
            inputs = moved
        _, outputs = table.with_columns(moved=inputs).scan(runner, Evaluate(self._model), None, pieces, weights)
        return inputs, _on_grid(table, outputs["values"])

    def perturb(self, estimate: Estimate) -> Estimate:
        """With a blend of the original and the adversarial inputs and values, and advantages to match."""
        run = self._run
        settings = run.settings_of(AdversarySettings)
        table = estimate.table
        shift, scale, limit = table.scaling
        inputs = np.zeros(table.observations.shape, np.float32)
        inputs[table.valid] = ((table.observations[table.valid] - shift) * scale).clip(-limit, limit)
        moved, moved_values = self.search(table, inputs)

        shares = np.full(table.valid.shape, settings.adversarial_share, np.float32)
        if beta := settings.adversarial_beta:
            shares[:] = run.rng("adversarial shares", run.updates).beta(beta, beta, shares.shape)
        blended = inputs + shares[..., None] * (moved - inputs)
        values = estimate.values + shares * (moved_values - estimate.values)
        run.require_finite(blended, values)

        baseline = values if settings.adversarial_values else estimate.values
        advantages = adjusted(run, table.columns["returns"] - baseline, table.valid)
        table = dataclasses.replace(table, observations=blended, scaling=InputScaling.identity(len(shift)))
        distance = float(np.linalg.norm((moved - inputs)[table.valid], axis=1).mean())
        metrics = estimate.metrics | {"adversarial_distance": distance}
        return estimate._replace(table=table.with_columns(advantages=advantages), metrics=metrics)
