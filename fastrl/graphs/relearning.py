"""Iterated relearning: a student that learns from its teacher's batches, and from the teacher itself."""

import dataclasses

from fastrl.graphs.descent import adam_on_rows, over_minibatches
from fastrl.graphs.networks import Tensor
from fastrl.graphs.npo import Surrogate
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Pieces, Rows, mean

# The columns and knobs with this prefix replace the teacher's.
STUDENT = "student_"


def _students(named: Knobs) -> dict[str, Tensor]:
    return {**named, **{name.removeprefix(STUDENT): x for name, x in named.items() if name.startswith(STUDENT)}}


@dataclasses.dataclass(frozen=True)
class StudentLoss:
    """The teacher's own loss, plus distillation_coef * (KL(teacher || student) + (V_teacher - V_student)^2 / 2).

    The teacher's flat vector is the knob "teacher", and so a constant.
    """

    surrogate: Surrogate

    @property
    def figures(self) -> tuple[str, ...]:
        return (*self.surrogate.figures, "teacher_kl", "teacher_value_loss")

    @property
    def convolutional(self) -> bool:
        return self.surrogate.convolutional

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        own_rows = _students(rows)
        total, figures = self.surrogate.loss(flat, own_rows, knobs)
        taught, taught_values = self.surrogate.predict(knobs["teacher"], rows)
        actions, values = self.surrogate.predict(flat, own_rows)
        kl, value_gap = mean(taught.kl(actions), rows), mean(0.5 * tf.square(taught_values - values), rows)
        return total + knobs["distillation_coef"] * (kl + value_gap), [*figures, kl, value_gap]


def relearning_adam(objective: StudentLoss, pieces: Pieces, state: Tensor) -> list[Tensor]:
    """As `minibatch_adam`, for the teacher's three rows and then the student's. The figures come in that order too.

    On each minibatch the student steps first, so it sees the teacher as that was before its own step.
    """

    def descend(rows: Rows, number: Tensor, state: list[Tensor]) -> list[Tensor]:
        knobs = _students(pieces.knobs) | {"teacher": state[0]}
        *student, student_figures = adam_on_rows(objective, rows, number, state[3:], knobs)
        *teacher, figures = adam_on_rows(objective.surrogate, rows, number, state[:3], pieces.knobs)
        return [*teacher, *student, tf.concat([figures, student_figures], axis=0)]

    return over_minibatches(pieces, descend, state, len(objective.surrogate.figures) + len(objective.figures) + 2)
