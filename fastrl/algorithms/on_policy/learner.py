"""NPO's update of one policy from one batch."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fastrl._base import seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core.schedules import value_at
from fastrl.algorithms.on_policy.agent import table_of
from fastrl.algorithms.on_policy.baselines import NetworkBaseline, Values, explained_variance, new_baseline
from fastrl.arrays import RewardScaler, center_advantages, gae
from fastrl.networks.spec import NetworkSpec
from fastrl.policies import distributions
from fastrl.policies.actor import Actor
from fastrl.storage.history import Metrics

if TYPE_CHECKING:
    from fastrl.algorithms.npo import NPOSettings
    from fastrl.graphs.descent import Adam
    from fastrl.graphs.npo import PolicyModel, Surrogate
    from fastrl.graphs.tables import Table

# The new weights, the count of updates with these, and the metrics.
Update = tuple[np.ndarray, int, Metrics]


class Learner:
    """The baseline and the optimiser live in the `state` that it is given; its `reward_scaler` needs saving too.

    `progress` is the share of the run that is done, which the schedules follow.
    """

    def __init__(
        self, chosen: "NPOSettings", like: NetworkSpec, threads: int, lanes: int, require_finite: Callable[..., None]
    ) -> None:
        self._chosen, self._threads, self._require_finite = chosen, threads, require_finite
        self.baseline = new_baseline(chosen, like, threads, lanes, not chosen._fits_jointly)
        self.reward_scaler = RewardScaler(lanes, gamma=chosen.gamma)

    def initial_state(self, weights: np.ndarray, rng: np.random.Generator | None = None) -> Tree:
        state = self.baseline.initial_state(rng)
        if self._chosen.optimizer in ("adam", "batch_adam"):
            state["adam"] = np.zeros((2, len(self.flat(state, weights))), np.float32)
        elif self._chosen.optimizer == "penalized":
            state["kl_penalty"] = 1.0
        return state

    def forget_episodes(self, state: Tree) -> None:
        self.reward_scaler.reset()
        if "value_memories" in state:
            state["value_memories"][:] = 0

    def step(
        self, state: Tree, actor: Actor, batch: Batch, updates: int, progress: float, only: np.ndarray | None = None
    ) -> Update:
        """The whole update. Every valid step gets an advantage, but the policy learns `only` from those flagged."""
        values = self.baseline.values(state, batch, actor)
        columns, explained = self.targets(batch, self.rewards(actor, batch, progress), values, only)
        table = table_of(actor, batch, self._chosen.sequence_length, **columns)
        weights, updates, metrics = self.learn(state, actor, batch, table, updates, progress, only)
        return weights, updates, {**metrics, "explained_variance": explained}

    def rewards(self, actor: Actor, batch: Batch, progress: float) -> np.ndarray:
        """What the policy is trained to collect. Call it once for a batch, since the scaler learns from it."""
        chosen, rewards = self._chosen, batch.rewards
        if chosen.entropy_method == "max":
            if chosen.sampled_entropy:
                bonus = -batch.log_probs
            else:
                bonus = np.zeros(batch.valid.shape)
                bonus[batch.valid] = distributions.of_steps(actor, batch, self._threads).entropy()
            bonus = np.logaddexp(0, bonus) if chosen.softplus_entropy else bonus
            rewards = rewards + value_at(chosen.entropy_coef, progress) * bonus
        if chosen.normalize_rewards:
            return self.reward_scaler(rewards, batch.terminated, batch.truncated, valid=batch.valid)
        return rewards

    def targets(
        self, batch: Batch, rewards: np.ndarray, values: Values, only: np.ndarray | None = None
    ) -> tuple[dict[str, np.ndarray], float]:
        """The table's columns, and the share of the returns' variance that the baseline explains."""
        chosen, flags, valid = self._chosen, (batch.terminated, batch.truncated), batch.valid
        self._require_finite(values.now, values.next)
        advantages, returns = gae(
            rewards, values.now, values.next, *flags, gamma=chosen.gamma, gae_lambda=chosen.gae_lambda, valid=valid
        )
        columns = {"advantages": self.adjusted(advantages, valid if only is None else valid & only), "returns": returns}
        return columns | values.columns, explained_variance(advantages, returns, valid)

    def adjusted(self, advantages: np.ndarray, used: np.ndarray) -> np.ndarray:
        if self._chosen.normalize_advantages:
            advantages = center_advantages(advantages, valid=used)
        return advantages - advantages[used].min() + 1e-8 if self._chosen.positive_advantages else advantages

    def learn(
        self,
        state: Tree,
        actor: Actor,
        batch: Batch,
        table: "Table",
        updates: int,
        progress: float,
        only: np.ndarray | None = None,
    ) -> Update:
        """Improves the policy and the baseline."""
        from fastrl.graphs.npo import PolicyModel

        used = table if only is None else dataclasses.replace(table, valid=table.valid & only)
        old, model = self.flat(state, actor.weights), PolicyModel.of(actor)
        flat, updates, metrics = self.improve(state, used, model, old, updates, progress)
        if not self._chosen._fits_jointly:
            metrics |= self.baseline.fit(state, batch, table, self.value_rate(progress))
        self._require_finite(np.array([*metrics.values()]))
        return self.unflatten(state, flat, actor.spec.size), updates, metrics

    def value_rate(self, progress: float) -> float:
        return value_at(self._chosen.value_learning_rate or self._chosen.learning_rate, progress)

    def flat(self, state: Tree, weights: np.ndarray) -> np.ndarray:
        """What the optimiser moves."""
        if self._chosen._fits_jointly and "value_weights" in state:
            return np.concatenate([weights, state["value_weights"]])
        return weights

    def unflatten(self, state: Tree, flat: np.ndarray, size: int) -> np.ndarray:
        """The policy's weights. Any others go back into the state."""
        if len(flat) > size:
            state["value_weights"] = flat[size:]
        return flat[:size]

    def objective(self, model: "PolicyModel", progress: float) -> tuple["Surrogate", dict[str, float]]:
        """The loss and its knobs."""
        from fastrl.graphs.npo import Surrogate

        chosen, value = self._chosen, None
        if chosen._fits_jointly and isinstance(self.baseline, NetworkBaseline):
            value = self.baseline.spec if chosen.baseline == "network" else "shared"
        knobs = {
            "clip_range": value_at(chosen.clip_range, progress),
            "value_coef": chosen.value_coef,
            "entropy_coef": value_at(chosen.entropy_coef, progress) if chosen.entropy_method == "regularized" else 0.0,
        }
        return Surrogate(model, chosen.loss, chosen.sampled_entropy, chosen.softplus_entropy, value), knobs

    def adam(self, state: Tree, done: int, progress: float) -> "Adam":
        from fastrl.graphs.descent import Adam

        return Adam(state["adam"], done, value_at(self._chosen.learning_rate, progress), self._chosen.max_grad_norm)

    def minibatches(self, table: "Table", updates: int) -> np.ndarray:
        chosen = self._chosen
        return table.shuffled(seeds.generator(chosen.seed, "minibatches", updates), chosen.batch_size, chosen.epochs)

    def improve(
        self,
        state: Tree,
        table: "Table",
        model: "PolicyModel",
        old: np.ndarray,
        done: int,
        progress: float,
        **further_knobs: float,
    ) -> Update:
        """The optimiser's work on the flat vector `old`, after `done` updates."""
        from fastrl.algorithms.on_policy import updates

        chosen, (objective, knobs) = self._chosen, self.objective(model, progress)
        knobs, max_kl = further_knobs | knobs, value_at(chosen.max_kl, progress)
        if chosen.optimizer == "trust_region":
            flat, metrics = updates.natural_step(objective, table, old, knobs, chosen, max_kl)
            return flat, done + 1, metrics
        if chosen.optimizer == "penalized":
            penalty = state["kl_penalty"]
            flat, metrics = updates.penalized_step(
                objective, table, old, knobs, penalty, max_kl, chosen.lbfgs_iterations
            )
            state["kl_penalty"] = metrics["kl_penalty"]
            return flat, done + 1, metrics
        adam = self.adam(state, done, progress)
        minibatches = self.minibatches(table, done) if chosen.optimizer == "adam" else None
        flat, metrics = adam.descend(objective, table, old, knobs, minibatches)
        state["adam"] = adam.moments
        if chosen.log_kl:
            metrics |= updates.measure_kl(objective, table, old, flat)
        return flat, adam.updates, {**metrics, "learning_rate": adam.rate}
