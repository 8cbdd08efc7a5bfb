"""Iterated relearning (Igl et al., ICLR 2021, arXiv 2006.05826): a fresh student takes over from the policy."""

import dataclasses
import warnings
from typing import TYPE_CHECKING

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.settings import Settings, setting
from fastrl.algorithms.on_policy.learner import Learner, Update
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor
from fastrl.policies.policy import OUTPUT_GAIN
from fastrl.rollouts.records import trace_batch

if TYPE_CHECKING:
    from fastrl.algorithms.ppo import PPOSettings
    from fastrl.graphs.tables import Table

# The paper's run: 50M plain steps, then phases of 70M.
PLAIN_PARTS, PHASE_PARTS = 5, 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelearningSettings(Settings):
    relearn_phases: int = setting(0, checks.integer, "Times that a fresh student is taught and takes over.")
    relearn_start: int | None = setting(
        None, s.optional(checks.integer), "Steps before the first phase; none means 5/7 of a phase's default length."
    )
    relearn_steps: int | None = setting(
        None, s.optional(s.count), "Steps in each phase; none divides the rest of total_steps among them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.relearn_phases and (self.relearn_start, self.relearn_steps) != (None, None):
            raise ValueError("relearn_start and relearn_steps need relearn_phases, which is 0")

    def _phase(self, index: int) -> tuple[int, int]:
        """The steps at which it begins and ends."""
        start = self.relearn_start
        if start is None:
            start = self.total_steps * PLAIN_PARTS // (PLAIN_PARTS + PHASE_PARTS * self.relearn_phases)
        if self.relearn_steps:
            return start + index * self.relearn_steps, start + (index + 1) * self.relearn_steps
        rest, count = self.total_steps - start, self.relearn_phases
        return start + index * rest // count, start + (index + 1) * rest // count

    def _phase_under_way(self, student: Tree, steps: int) -> tuple[int, int] | None:
        """A new total_steps can move a phase: one that has begun then goes on, and one that was missed is skipped."""
        while not student["updates"] and student["phase"] < self.relearn_phases:
            start, end = self._phase(student["phase"])
            if steps < end:
                return (start, end) if start <= steps else None
            student["phase"] += 1
        return self._phase(student["phase"]) if student["updates"] else None

    def _require_room_to_relearn(self, iteration_steps: int) -> None:
        """A student that took over after next to no lessons would throw the policy away."""
        if self.relearn_phases and (steps := (phase := self._phase(0))[1] - phase[0]) < iteration_steps:
            raise ValueError(
                f"a phase of relearning would last {max(steps, 0):,} steps, less than an iteration's"
                f" {iteration_steps:,}; raise relearn_steps or total_steps, or lower relearn_start"
            )
        if self.relearn_phases and self._phase(0)[0] >= self.total_steps:
            warnings.warn(f"relearning would begin only after total_steps={self.total_steps:,}", stacklevel=2)


class Student:
    """Its networks and optimiser live in state["student"], under the names that the teacher's have in `state`."""

    def __init__(self, chosen: "PPOSettings", learner: Learner, spec: NetworkSpec) -> None:
        self._chosen, self._learner, self._spec = chosen, learner, spec

    def initial_state(self, generation: int = 0, phase: int = 0) -> Tree:
        chosen, rng = self._chosen, seeds.generator(self._chosen.seed, "student weights", generation)
        weights = self._spec.initial_weights(rng, OUTPUT_GAIN, chosen.initial_log_std, chosen.orthogonal_init)
        own = {"weights": weights, "updates": 0, "generation": generation, "phase": phase}
        if self._spec.recurrent:
            own["memories"] = np.zeros((chosen.num_envs, self._spec.memory_size), np.float32)
        return own | self._learner.initial_state(weights, rng)

    def follow(self, state: Tree, teacher: Actor, batch: Batch, rewards: np.ndarray) -> dict[str, np.ndarray]:
        """Its own columns for the teacher's batch: advantages and returns from its own values, and any memories."""
        own = state["student"] = dict(state["student"])
        actor, columns = dataclasses.replace(teacher, weights=frozen(own["weights"], np.float32)), {}
        if self._spec.recurrent:
            trace = trace_batch(actor.spec, actor.weights, actor.scaling, batch.observations, batch, own["memories"])
            batch = batch._replace(memories=trace.memories, next_memories=trace.next_memories)
            own["memories"] = trace.next_memories[-1] * ~(batch.terminated[-1] | batch.truncated[-1])[:, None]
            columns["memories"] = trace.memories
        columns |= self._learner.targets(batch, rewards, self._learner.baseline.values(own, batch, actor))[0]
        return {f"student_{name}": column for name, column in columns.items()}

    def learn(self, state: Tree, teacher: Actor, table: "Table", done: int, progress: float, weight: float) -> Update:
        """As `Learner.learn`, for both. The distillation has that `weight`."""
        from fastrl.algorithms.on_policy.updates import measure_kl
        from fastrl.graphs.descent import named
        from fastrl.graphs.npo import PolicyModel
        from fastrl.graphs.relearning import StudentLoss, relearning_adam

        learner, own, size = self._learner, state["student"], self._spec.size
        surrogate, knobs = learner.objective(PolicyModel.of(teacher), progress)
        objective, adam, order = (
            StudentLoss(surrogate),
            learner.adam(state, done, progress),
            learner.minibatches(table, done),
        )
        knobs |= {**adam.knobs, "student_updates_before": own["updates"], "distillation_coef": weight}
        old = learner.flat(state, teacher.weights)
        rows = np.vstack([old, state["adam"], learner.flat(own, own["weights"]), own["adam"]])
        rows, figures = table.run(relearning_adam, objective, order, knobs, rows)
        count, split = int((order[:, 0, 0] >= 0).sum()), len(surrogate.figures) + 1
        state["adam"] = rows[1:3]
        own |= {"weights": learner.unflatten(own, rows[3], size), "adam": rows[4:], "updates": own["updates"] + count}
        metrics = named(surrogate, figures[:split])
        if self._chosen.log_kl:
            metrics |= measure_kl(surrogate, table, old, rows[0])
        metrics |= {"learning_rate": adam.rate, "student/distillation_coef": weight}
        metrics |= {f"student/{name}": value for name, value in named(objective, figures[split:]).items()}
        return learner.unflatten(state, rows[0], size), done + count, metrics

    def successor(self, state: Tree) -> tuple[np.ndarray, Tree]:
        """Its weights, and the state in which it is the teacher of a fresh student."""
        own = state["student"]
        inherited = {name: own[name] for name in state if name != "student"}
        return own["weights"], inherited | {"student": self.initial_state(own["generation"] + 1, own["phase"] + 1)}
