"""From a batch to a table of advantages and returns, by generalised advantage estimation (arXiv 1506.02438)."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.arrays import RewardScaler, center_advantages, gae
from fastrl.arrays.statistics import VARIANCE_EPSILON
from fastrl.policies import distributions
from fastrl.policies.actor import Actor
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.queries import Query
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.baselines import Baseline, BaselineSettings, LinearBaseline, ValueNetwork, Values
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.sampling import table_of
from fastrl.training.trainees import Trainee
from fastrl.training.valuation import Valuer
from fastrl.updates.policy_gradient import EntropyBonus
from fastrl.updates.tables import Table


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvantageSettings:
    gae_lambda: float = setting(
        0.95,
        f.fraction,
        "The lambda of generalised advantage estimation, which trades bias (at 0) against variance (at 1).",
        change=f.ANY_TIME,
    )
    normalize_advantages: bool = setting(True, f.flag, "Standardise each iteration's advantages.", change=f.ANY_TIME)
    positive_advantages: bool = setting(
        False,
        f.flag,
        "Shift each iteration's advantages so that all are above 0, after any standardising.",
        change=f.ANY_TIME,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntropySettings:
    entropy_coef: Schedule = setting(0.0, f.schedule, "The weight of the entropy bonus.", change=f.ANY_TIME)
    entropy_method: str = setting(
        "regularized",
        f.one_of(("regularized", "max", "no_entropy")),
        "Where the entropy bonus is added: regularized (to the objective), max (to the reward) or no_entropy.",
        change=f.ANY_TIME,
    )
    sampled_entropy: bool = setting(
        False,
        f.flag,
        "Estimate the entropy as the negative log-probability of the action that was drawn.",
        needs=f.when("entropy_coef"),
        change=f.ON_LOAD,
    )
    softplus_entropy: bool = setting(
        False,
        f.flag,
        "Pass the entropy through softplus, which keeps the bonus positive.",
        needs=f.when("entropy_coef"),
        change=f.ON_LOAD,
    )

    def check_together(self) -> None:
        if self.entropy_method == "no_entropy" and self.entropy_coef != 0:
            raise ValueError(f"entropy_method='no_entropy' needs entropy_coef=0, got {self.entropy_coef!r}")
        if self.entropy_method == "max" and isinstance(self, AdvantageSettings) and self.normalize_advantages:
            raise ValueError("entropy_method='max' needs normalize_advantages=False")


def entropy_bonus(settings: EntropySettings) -> EntropyBonus:
    return EntropyBonus(settings.sampled_entropy, settings.softplus_entropy)


def explained_variance(errors: np.ndarray, returns: np.ndarray, valid: np.ndarray) -> float:
    spread = returns[valid].var()
    return float(1 - errors[valid].var() / spread) if spread else math.nan


def adjusted(run: Run, advantages: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Standardised and shifted over the steps that are `used`, as far as the settings ask."""
    settings = run.settings_of(AdvantageSettings)
    if settings.normalize_advantages:
        advantages = center_advantages(advantages, valid=used)
    return advantages - advantages[used].min() + 1e-8 if settings.positive_advantages else advantages


def targets(
    run: Run, batch: Batch, rewards: np.ndarray, values: Values, only: np.ndarray | None = None
) -> tuple[dict[str, np.ndarray], Metrics]:
    """A table's columns. Every valid step gets an advantage, but they are adjusted over `only` those flagged."""
    run.require_finite(values.now, values.next)
    advantages, returns = gae(
        rewards,
        values.now,
        values.next,
        batch.terminated,
        batch.truncated,
        gamma=run.settings_of(BaselineSettings).gamma,
        gae_lambda=run.settings_of(AdvantageSettings).gae_lambda,
        valid=batch.valid,
    )
    used = batch.valid if only is None else batch.valid & only
    columns = {"advantages": adjusted(run, advantages, used), "returns": returns, **values.columns}
    return columns, {"explained_variance": explained_variance(advantages, returns, batch.valid)}


class Estimate(NamedTuple):
    table: Table
    rewards: np.ndarray  # as the advantages count them
    values: np.ndarray
    metrics: Metrics


class Advantages:
    """Its state is the scale of the rewards. By default a batch has num_envs `lanes`."""

    def __init__(self, run: Run, trainee: Trainee, baseline: Baseline, lanes: int | None = None) -> None:
        self._run = run
        self._trainee = trainee
        self._baseline = baseline
        self._scaler = RewardScaler(lanes or run.settings.num_envs)
        run.keep_in_step(self._follow_settings)
        takes_codes = isinstance(run.policy, CodedPolicy) or run.policy.observation_space != run.observation_space
        if trainee is run and not takes_codes and not isinstance(baseline, LinearBaseline):
            memory_size = baseline.spec.memory_size if isinstance(baseline, ValueNetwork) else 0
            run.valuer = Valuer(self._expected_returns, memory_size)

    def _expected_returns(self, query: Query, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the scaling of the rewards undone."""
        actor = self._trainee.actor
        if isinstance(self._baseline, ValueNetwork):
            trace = self._baseline.spec.trace(self._baseline.weights, actor.scaling, query.rows, 1, memories)
            memories = trace.next_memories
        else:
            trace = actor.spec.trace(actor.weights, actor.scaling, query.rows, 1, query.memories)
        is_scaled = self._run.settings_of(BaselineSettings).normalize_rewards
        unit = math.sqrt(self._scaler.stats.var + VARIANCE_EPSILON) if is_scaled else 1.0
        return trace.outputs[:, -1] * unit, memories

    def _follow_settings(self) -> None:
        self._scaler.gamma = self._run.settings_of(BaselineSettings).gamma

    def estimate(self, batch: Batch, only: np.ndarray | None = None) -> Estimate:
        """Call it once for a batch, since the scale of the rewards learns from it."""
        actor = self._trainee.actor
        values = self._baseline.values(actor, batch)
        rewards = self.scaled(batch, self._with_entropy(actor, batch))
        columns, metrics = targets(self._run, batch, rewards, values, only)
        return Estimate(table_of(self._run, actor, batch, **columns), rewards, values.now, metrics)

    def _with_entropy(self, actor: Actor, batch: Batch) -> np.ndarray:
        settings = self._run.settings_of(EntropySettings)
        if settings.entropy_method != "max":
            return batch.rewards
        if settings.sampled_entropy:
            bonus = -batch.log_probs
        else:
            bonus = np.zeros(batch.valid.shape)
            bonus[batch.valid] = distributions.of_steps(actor, batch, self._run.threads).entropy()
        if settings.softplus_entropy:
            bonus = np.logaddexp(0, bonus)
        return batch.rewards + self._run.scheduled(settings.entropy_coef) * bonus

    def scaled(self, batch: Batch, rewards: np.ndarray) -> np.ndarray:
        if not self._run.settings_of(BaselineSettings).normalize_rewards:
            return rewards
        return self._scaler(rewards, batch.terminated, batch.truncated, valid=batch.valid)

    def end_episodes(self) -> None:
        self._scaler.reset()

    def state_dict(self) -> Tree:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Tree) -> None:
        self._scaler.load_state_dict(state)
