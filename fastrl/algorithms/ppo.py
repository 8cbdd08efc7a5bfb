"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import dataclasses

import numpy as np

from fastrl._base import seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core.settings import inherited, without
from fastrl.algorithms.npo import NPO, NPOSettings
from fastrl.algorithms.on_policy import adversary
from fastrl.algorithms.on_policy.adversary import AdversarySettings
from fastrl.algorithms.on_policy.learner import Update
from fastrl.algorithms.on_policy.relearning import RelearningSettings, Student
from fastrl.algorithms.on_policy.settings import TRUST_REGION
from fastrl.policies.policy import actor_of
from fastrl.storage.history import Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*TRUST_REGION, "lbfgs_iterations", "value_learning_rate")
class PPOSettings(AdversarySettings, RelearningSettings, NPOSettings):
    loss: str = inherited(NPOSettings, "loss", "surrogate_clip", fixed=True)
    optimizer: str = inherited(NPOSettings, "optimizer", "adam", fixed=True)
    log_kl: bool = inherited(NPOSettings, "log_kl", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("relearn_phases", "adversarial_iterations"):
            if getattr(self, option) and self.baseline == "linear":
                raise ValueError(f"{option} needs a value network: baseline='network' or 'shared', not 'linear'")


class PPO(NPO[PPOSettings]):
    """Proximal policy optimisation: the clipped surrogate, minimised by Adam over minibatches."""

    name = "ppo"
    _settings_class = PPOSettings

    def _set_up(self) -> None:
        super()._set_up()
        if self._settings.relearn_phases:
            self._student = Student(self._settings, self._learner, actor_of(self._policy).spec)
            self._state["student"] = self._student.initial_state()

    def _forget_episodes(self) -> None:
        super()._forget_episodes()
        for name in self._state.get("student", {}).keys() & {"memories", "value_memories"}:
            self._state["student"][name][:] = 0

    def _check_horizon(self, steps: int) -> None:
        super()._check_horizon(steps)
        self._settings._require_room_to_relearn(self._settings.rollout_steps * self._settings.num_envs)

    def _iterate(self) -> Metrics:
        if not self._settings.relearn_phases:
            return super()._iterate()
        phase, metrics = self._phase(), super()._iterate()
        if phase and self._steps >= phase[1]:
            self._hand_over()
        return metrics | {"handovers": self._state["student"]["generation"]}

    def _phase(self) -> tuple[int, int] | None:
        student = self._state.get("student")
        return self._settings._phase_under_way(student, self._steps) if student else None

    def _update(self, state: Tree, batch: Batch) -> Update:
        chosen, phase = self._settings, self._phase()
        if not (phase or chosen.adversarial_iterations):
            return super()._update(state, batch)
        learner, actor, progress = self._learner, actor_of(self._policy), self._share_done
        values, rewards = learner.baseline.values(state, batch, actor), learner.rewards(actor, batch, progress)
        columns, explained = learner.targets(batch, rewards, values)
        table, metrics = self._table(batch, **columns), {"explained_variance": explained}
        if chosen.adversarial_iterations:
            objective, flat = learner.objective(self._model(), progress)[0], learner.flat(state, actor.weights)
            rng = seeds.generator(chosen.seed, "adversarial shares", self._updates)
            blend = adversary.blend(chosen, objective, flat, table, values.now, rng)
            self._require_finite(blend.inputs, blend.values)
            baseline = blend.values if chosen.adversarial_values else values.now
            advantages = learner.adjusted(columns["returns"] - baseline, batch.valid)
            table = adversary.with_inputs(table, blend.inputs).with_columns(advantages=advantages)
            metrics["adversarial_distance"] = blend.distance
        if phase:
            table = table.with_columns(**self._student.follow(state, actor, batch, rewards))
            weight = float(np.interp(self._steps, phase, (1, 0)))
            weights, updates, figures = self._student.learn(state, actor, table, self._updates, progress, weight)
            self._require_finite(np.array([*figures.values()]))
        else:
            weights, updates, figures = learner.learn(state, actor, batch, table, self._updates, progress)
        return weights, updates, figures | metrics

    def _hand_over(self) -> None:
        memories = self._state["student"].get("memories")
        weights, self._state = self._student.successor(self._state)
        self._policy = self._policy.with_weights(weights)
        if memories is not None:  # The teacher's mean nothing to the student.
            envs = self._engine.state_dict()
            if "memories" in (running := envs.get("running", envs)):
                running["memories"] = memories
            if not self._engine.load_state_dict(envs):
                self._forget_episodes()
