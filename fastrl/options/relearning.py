"""Iterated relearning (Igl et al., ICLR 2021, arXiv 2006.05826): a fresh student takes over from the policy.

During a phase, the teacher acts and learns as usual. On each minibatch the student steps first. Its loss is PPO's, plus
a distillation term that falls to 0 over the phase. Its advantages and returns come from its own values, and its ratios
are taken against the teacher's actions. At the phase's end it takes over with its optimiser's moments, and a new
student is drawn. A run that stops within a phase keeps the teacher.

A recurrent student keeps its own memory. When it takes over, an uncompiled environment starts new episodes.

The metrics add `handovers`. During a phase they also add `student/teacher_kl`, `student/teacher_value_loss`,
`student/distillation_coef` and the student's own PPO metrics.
"""

import dataclasses
import warnings
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.envs.spaces import ActionCodec
from fastrl.graphs.library import Tensor, tf
from fastrl.policies.carried import carried_on, read_carried
from fastrl.policies.policy import OUTPUT_GAIN, Policy, actor_of, read_query
from fastrl.policies.queries import Recalled, answer
from fastrl.rollouts.engines import Engine
from fastrl.rollouts.records import trace_batch
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.advantages import Estimate, targets
from fastrl.training.baselines import Baseline, BaselineSettings, ValueNetwork, new_baseline
from fastrl.training.fields import setting
from fastrl.training.parts import Group
from fastrl.training.policy_gradient import PolicyAdam
from fastrl.training.run import Run
from fastrl.training.settings import SamplingSettings
from fastrl.training.trainees import SidePolicy
from fastrl.updates.adam import AdamState
from fastrl.updates.descent import AdamStep, DescentScalars
from fastrl.updates.losses import Loss
from fastrl.updates.policy_gradient import PolicyLoss
from fastrl.updates.tables import Minibatch

# The paper's run: 50M plain steps, then phases of 70M.
PLAIN_PARTS = 5
PHASE_PARTS = 7
# In the student's loss, the columns with this prefix replace the teacher's.
STUDENT = "student_"
Mask = ArrayLike | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelearningSettings:
    relearn_phases: int = setting(
        0,
        checks.integer,
        "The number of relearning phases. In each, a fresh student learns from the policy and then replaces it.",
    )
    relearn_start: int | None = setting(
        None,
        f.optional(checks.integer),
        "The number of steps before the first relearning phase. None means 5/7 of a phase's default length.",
    )
    relearn_steps: int | None = setting(
        None,
        f.optional(f.count),
        "The number of steps in each relearning phase. None divides the rest of total_steps among the phases.",
    )
    relearn_distillation_coef: float = setting(
        1.0,
        f.non_negative,
        "The weight of the student's distance from its teacher at the start of a phase. It then falls to 0.",
        needs=f.when("relearn_phases"),
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        if not self.relearn_phases and (self.relearn_start, self.relearn_steps) != (None, None):
            raise ValueError("relearn_start and relearn_steps need relearn_phases, which is 0")
        if self.relearn_phases and isinstance(self, BaselineSettings) and self.baseline == "linear":
            raise ValueError("relearn_phases needs a value network: baseline='network' or 'shared', not 'linear'")


class Phase(NamedTuple):
    """The steps at which it begins and ends."""

    start: int
    end: int


def phase_of(settings: RelearningSettings, total_steps: int, index: int) -> Phase:
    start = settings.relearn_start
    if start is None:
        start = total_steps * PLAIN_PARTS // (PLAIN_PARTS + PHASE_PARTS * settings.relearn_phases)
    if settings.relearn_steps:
        return Phase(start + index * settings.relearn_steps, start + (index + 1) * settings.relearn_steps)
    rest = total_steps - start
    count = settings.relearn_phases
    return Phase(start + index * rest // count, start + (index + 1) * rest // count)


class StudentScalars(NamedTuple):
    loss: object  # those of the teacher's loss
    distillation_coef: float
    teacher: Tensor = None  # its weights, which are constants to the student


@dataclasses.dataclass(frozen=True)
class StudentLoss:
    """The teacher's own loss, plus distillation_coef * (KL(teacher || student) + (V_teacher - V_student)^2 / 2)."""

    loss: PolicyLoss

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: StudentScalars) -> Loss:
        columns = {name.removeprefix(STUDENT): x for name, x in vars(batch).items() if name.startswith(STUDENT)}
        own_batch = batch.replace(**columns)
        own = self.loss(weights, own_batch, scalars.loss)
        taught, taught_values = self.loss.model(scalars.teacher, batch)
        actions, values = self.loss.model(weights, own_batch)
        kl = batch.mean(taught.kl(actions))  # type: ignore[arg-type]
        value_gap = batch.mean(0.5 * tf.square(taught_values - values))  # type: ignore[operator]
        total = own.total + scalars.distillation_coef * (kl + value_gap)
        return Loss.of(total, **own.metrics, teacher_kl=kl, teacher_value_loss=value_gap)


@dataclasses.dataclass(frozen=True)
class RelearningStep:
    """The student steps first, so it sees the teacher as that was before its own step."""

    loss: PolicyLoss

    def __call__(
        self, state: tuple[AdamState, AdamState], batch: Minibatch, scalars: tuple[DescentScalars, DescentScalars]
    ) -> tuple[tuple[AdamState, AdamState], dict[str, Tensor]]:
        teacher, student = state
        teacher_scalars, student_scalars = scalars
        taught = student_scalars._replace(loss=student_scalars.loss._replace(teacher=teacher.weights))  # type: ignore[attr-defined]
        student, student_metrics = AdamStep(StudentLoss(self.loss))(student, batch, taught)
        teacher, metrics = AdamStep(self.loss)(teacher, batch, teacher_scalars)
        return (teacher, student), metrics | {f"student/{name}": value for name, value in student_metrics.items()}


def _answers(
    policy: Policy,
    baseline: Baseline,
    observation: object,
    recalled: Recalled,
    rng: np.random.Generator | None,
    mask: Mask,
) -> Tree:
    """The state holds the memory of any value network too."""
    actor = actor_of(policy)
    codec = ActionCodec(policy.action_space)
    names = ["action", "log_prob", "hidden", "state"]
    if not isinstance(baseline, ValueNetwork):
        return answer(actor, codec, read_query(policy, observation, rng, mask, recalled), [*names, "value"], None)
    query, (memories,) = read_carried(policy, observation, rng, mask, recalled, [baseline.spec.memory_size])
    found = answer(actor, codec, query, names, None)
    trace = baseline.spec.trace(baseline.weights, actor.scaling, query.rows, 1, memories)
    value = trace.outputs.reshape(query.batch_shape)[()]
    return found | {"value": value, "state": carried_on(found["state"], [trace.next_memories])}


class Student:
    """Learns beside a teacher, which is the run's policy with its `baseline`, `loss` and `adam`."""

    def __init__(self, run: Run, engine: Engine, baseline: Baseline, loss: PolicyLoss, adam: PolicyAdam) -> None:
        self._run = run
        self._engine = engine
        self._loss = loss
        self._teacher_baseline = baseline
        self._teacher_adam = adam
        self.generation = 0
        self._phase_index = 0
        self._start_afresh()
        run.horizon_checks.append(self._require_room)

    @classmethod
    def if_enabled(
        cls, run: Run, engine: Engine, baseline: Baseline, loss: PolicyLoss, adam: PolicyAdam
    ) -> "Student | None":
        if not run.settings_of(RelearningSettings).relearn_phases:
            return None
        return run.learned.add(cls(run, engine, baseline, loss, adam), "student")

    def _start_afresh(self) -> None:
        run = self._run
        spec = run.actor.spec
        sampling = run.settings_of(SamplingSettings)
        rng = run.rng("student weights", self.generation)
        weights = spec.initial_weights(rng, OUTPUT_GAIN, sampling.initial_log_std, sampling.orthogonal_init)
        self._parts = Group()
        self._policy = self._parts.add(SidePolicy(run, weights, run.settings.seed))
        self._baseline = self._parts.add(new_baseline(run, self._policy, jointly=True, rng=rng))
        self._adam = self._parts.add(PolicyAdam(run, self._policy, self._baseline))
        self._memories = np.zeros((run.settings.num_envs, spec.memory_size), np.float32)

    def _phase(self, index: int) -> Phase:
        return phase_of(self._run.settings_of(RelearningSettings), self._run.settings.total_steps, index)

    def _require_room(self) -> None:
        """A student that took over after next to no lessons would throw the policy away."""
        start, end = self._phase(0)
        total_steps = self._run.settings.total_steps
        if end - start < (iteration := self._run.steps_per_iteration or 0):
            raise ValueError(
                f"a phase of relearning would last {max(end - start, 0):,} steps, less than an iteration's"
                f" {iteration:,}; raise relearn_steps or total_steps, or lower relearn_start"
            )
        if start >= total_steps:
            warnings.warn(f"relearning would begin only after total_steps={total_steps:,}", stacklevel=2)

    def in_phase(self) -> bool:
        """A new total_steps can move a phase: one that has begun then goes on, and one that was missed is skipped."""
        if self._policy.updates:
            return True
        while self._phase_index < self._run.settings_of(RelearningSettings).relearn_phases:
            start, end = self._phase(self._phase_index)
            if self._run.steps < end:
                return start <= self._run.steps
            self._phase_index += 1
        return False

    def _own_columns(self, batch: Batch, rewards: np.ndarray) -> dict[str, np.ndarray]:
        """For the teacher's batch: advantages and returns from the student's own values, and any memories."""
        actor = self._policy.actor
        columns = {}
        if actor.spec.recurrent:
            trace = trace_batch(actor.spec, actor.weights, actor.scaling, batch.observations, batch, self._memories)
            batch = batch._replace(memories=trace.memories, next_memories=trace.next_memories)
            self._memories = trace.next_memories[-1] * ~(batch.terminated[-1] | batch.truncated[-1])[:, None]
            columns["memories"] = trace.memories
        columns |= targets(self._run, batch, rewards, self._baseline.values(actor, batch))[0]
        return {STUDENT + name: column for name, column in columns.items()}

    def learn_with_teacher(self, batch: Batch, estimate: Estimate) -> Metrics:
        """Both take a step on each of the teacher's minibatches. The distillation fades out over the phase."""
        run = self._run
        teacher = self._teacher_adam
        table = estimate.table.with_columns(**self._own_columns(batch, estimate.rewards))
        first_coef = run.settings_of(RelearningSettings).relearn_distillation_coef
        coef = float(np.interp(run.steps, self._phase(self._phase_index), (first_coef, 0)))

        def scalars_after(taken: int) -> tuple[DescentScalars, DescentScalars]:
            own = self._adam.scalars(self._loss, taken)
            return teacher.scalars(self._loss, taken), own._replace(loss=StudentScalars(own.loss, coef))

        (teacher_state, state), updates, metrics = teacher.descend(
            RelearningStep(self._loss), table, (teacher.state, self._adam.state), scalars_after
        )
        metrics |= teacher.report(self._loss, table, teacher_state)
        teacher.adopt(teacher_state, updates, metrics)
        self._adam.adopt(state, updates, metrics)
        return metrics | {"student/distillation_coef": coef}

    def take_over_when_due(self) -> Metrics:
        """At the end of its phase, it becomes the teacher of a fresh student."""
        run = self._run
        if self._policy.updates and run.steps >= self._phase(self._phase_index).end:
            run.weights = self._policy.weights
            self._teacher_baseline.load_state_dict(self._baseline.state_dict())
            self._teacher_adam.load_state_dict(self._adam.state_dict())
            memories = self._memories
            self.generation += 1
            self._phase_index += 1
            self._start_afresh()
            # The teacher's memories mean nothing to the student.
            if memories.size and not self._engine.set_memories(memories):
                run.end_episodes()
        return {"handovers": self.generation}

    def query(
        self, observation: object, own: Recalled, teachers: Recalled, rng: np.random.Generator | None, mask: Mask
    ) -> Tree:
        policy = self._run.policy
        taught = _answers(policy, self._teacher_baseline, observation, teachers, rng, mask)
        learned = _answers(policy.with_weights(self._policy.weights), self._baseline, observation, own, rng, mask)
        return taught | {STUDENT + name: value for name, value in learned.items()}

    def end_episodes(self) -> None:
        self._parts.end_episodes()
        self._memories = np.zeros_like(self._memories)

    def state_dict(self) -> Tree:
        memories = {"memories": self._memories} if self._memories.size else {}
        return {**self._parts.state_dict(), "generation": self.generation, "phase": self._phase_index, **memories}

    def load_state_dict(self, state: Tree) -> None:
        self._parts.load_state_dict(state)
        self.generation = state["generation"]
        self._phase_index = state["phase"]
        self._memories = state.get("memories", self._memories)


class _Relearning(Protocol):
    student: Student | None


def query_with_student(
    self: _Relearning,
    observation: object,
    *,
    state: ArrayLike | None = None,
    student_state: ArrayLike | None = None,
    episode_start: ArrayLike | None = None,
    rng: np.random.Generator | None = None,
    mask: Mask = None,
) -> Tree:
    """The teacher's "action", "log_prob", "value", "hidden" and "state", and the student's under "student_...".

    The arguments are those of `Policy.query`. Outside a phase of relearning, the student is an untrained one.

    With memory, pass the two states back as `state` and `student_state`.
    """
    if self.student is None:
        raise ValueError("there is no student without relearn_phases; agent.policy.query asks the policy alone")
    own = Recalled(student_state, episode_start)
    return self.student.query(observation, own, Recalled(state, episode_start), rng, mask)
