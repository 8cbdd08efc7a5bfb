"""Behaviour cloning before adversarial imitation: the policy's weights, fitted to the expert's actions."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Choices, Gaussian, Product
from fastrl.policies.queries import samples_of
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.baselines import FittingSettings
from fastrl.training.demonstrations import ExpertSteps
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.settings import MemorySettings
from fastrl.training.warm_start import INHERITED_COUNT
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import DescentScalars, adam_scalars, descend
from fastrl.updates.losses import Loss
from fastrl.updates.models import PolicyModel
from fastrl.updates.tables import Minibatch, Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloningSettings:
    cloning_epochs: int = setting(
        0,
        f.repeats_or_0,
        "The number of passes of behaviour cloning over the demonstrations before the first iteration.",
    )
    cloning_learning_rate: float = setting(
        1e-3, f.positive, "The learning rate of behaviour cloning.", needs=f.when("cloning_epochs")
    )


def _with_fixed_deviation(actions: Gaussian | Choices) -> Gaussian | Choices:
    return Gaussian(actions.mean, tf.stop_gradient(actions.log_std)) if isinstance(actions, Gaussian) else actions


@dataclasses.dataclass(frozen=True)
class CloningLoss:
    """-log p of the expert's actions. Any deviation stays, since the policy must go on exploring."""

    policy: PolicyModel

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        actions, _ = self.policy(weights, batch)
        if isinstance(actions, Product):
            actions = Product([_with_fixed_deviation(factor) for factor in actions.factors])
        else:
            actions = _with_fixed_deviation(actions)
        loss = -batch.mean(actions.log_prob(batch.actions))
        return Loss.of(loss, cloning_loss=loss)


class Cloning:
    """`inputs(observations)` gives what the policy would have seen at the expert's steps."""

    def __init__(self, run: Run, expert: ExpertSteps, inputs: Callable[[np.ndarray], np.ndarray] = np.array) -> None:
        self._run = run
        self._expert = expert
        self._inputs = inputs
        self._done = False

    def clone_if_due(self) -> Metrics:
        """Once in a run, if the settings ask for it. The metric is the last epoch's loss."""
        run = self._run
        settings = run.settings_of(CloningSettings)
        if self._done or not settings.cloning_epochs:
            return {}
        inputs = self._inputs(self._expert.observations)
        if run.settings.normalize_observations and not run.observation_stats.count:
            mean = inputs.mean(axis=0, dtype=np.float64)
            variance = inputs.var(axis=0, dtype=np.float64)
            run.observation_stats.merge_moments([INHERITED_COUNT], [mean], [INHERITED_COUNT * variance])
        run.adopt_observation_stats()

        fitting = run.settings_of(FittingSettings)
        adam = adam_scalars(settings.cloning_learning_rate, fitting.max_grad_norm)
        loss = CloningLoss(PolicyModel.of(run.actor))
        state = AdamState.start(run.weights)
        updates = 0
        for epoch in range(settings.cloning_epochs):
            table = self._table(inputs, state.weights)
            minibatches = table.shuffled(run.rng("cloning", epoch), fitting.batch_size, 1)
            state, metrics = descend(run.runner, loss, table, minibatches, state, DescentScalars(adam, updates, None))
            updates += minibatches.count
        run.require_finite(state.weights)
        run.weights = state.weights
        self._done = True
        return {"cloning_loss": metrics["cloning_loss"]}

    def _table(self, inputs: np.ndarray, weights: np.ndarray) -> Table:
        """The expert's steps as one environment's, with the memories that these weights would have."""
        actor = self._run.actor
        columns = {"actions": samples_of(actor.head, self._expert.actions, nearest=True)}
        length = None
        if actor.spec.recurrent:
            starts = self._expert.episode_steps == 0
            memories = actor.spec.trace(weights, actor.scaling, inputs, 1, None, ~starts).memories
            columns |= {"memories": memories, "starts": starts}
            length = self._run.settings_of(MemorySettings).sequence_length
        columns = {name: column[:, None] for name, column in columns.items()}
        return Table(inputs[:, None], actor.scaling, np.ones((len(inputs), 1), bool), columns, length)

    def state_dict(self) -> Tree:
        return {"cloned": self._done}

    def load_state_dict(self, state: Tree) -> None:
        self._done = state["cloned"]
