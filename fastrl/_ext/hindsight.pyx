"""Gives drawn steps the goals that their episodes went on to reach.

An episode's steps are neighbours in a ring of packed rows. Goals are copied as bytes, so they may have any type.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from numpy import empty, int64, uint8, zeros


cdef packed struct Note:
    int32_t left  # steps of the episode after this one
    float surplus  # the part of the reward that no goal changes
    uint8_t ends  # whatever the goal


cdef class Relabelling:
    """The steps at `indices`, of which those with a draw of at least 0 get a new goal.

    The draw, below 1, says how far along the rest of the episode that goal is reached. Each row has a Note at the byte
    `note_at`, and right after it the `goal_bytes` of the goal that its step reached.

    `steps`, `achieved` and `desired` have an entry for each step of their n-step windows, window after window.
    """

    cdef const uint8_t[:, ::1] rows
    cdef const int64_t[::1] indices
    cdef int64_t[::1] goal_rows, lengths
    cdef Py_ssize_t note_at, goal_bytes
    cdef readonly object steps, achieved, desired

    def __init__(
        self, const uint8_t[:, ::1] rows, Py_ssize_t note_at, Py_ssize_t goal_bytes,
        const int64_t[::1] indices, const double[::1] draws, int64_t n_step,
    ):
        self.rows, self.note_at, self.goal_bytes, self.indices = rows, note_at, goal_bytes, indices
        self.goal_rows, self.lengths = zeros(len(indices), int64), zeros(len(indices), int64)
        cdef Py_ssize_t total = self.choose(draws, n_step)
        self.steps = empty(total, int64)
        self.achieved, self.desired = empty((total, goal_bytes), uint8), empty((total, goal_bytes), uint8)
        self.pair(self.steps, self.achieved, self.desired)

    cdef inline Note note(self, Py_ssize_t index) noexcept nogil:
        cdef Note note
        memcpy(&note, &self.rows[index, self.note_at], sizeof(Note))
        return note

    cdef inline const uint8_t* reached(self, Py_ssize_t index) except NULL nogil:
        # Going by the last byte lets the bounds-checked build vouch for the whole goal.
        return &self.rows[index, self.note_at + sizeof(Note) + self.goal_bytes - 1] - (self.goal_bytes - 1)

    cdef Py_ssize_t choose(self, const double[::1] draws, int64_t n_step) except -1 nogil:
        cdef Py_ssize_t i, total = 0
        cdef int64_t remaining
        for i in range(self.indices.shape[0]):
            if draws[i] >= 0:
                remaining = <int64_t>self.note(self.indices[i]).left + 1
                self.goal_rows[i] = (self.indices[i] + <int64_t>(draws[i] * remaining)) % self.rows.shape[0]
                self.lengths[i] = min(n_step, remaining)
                total += self.lengths[i]
        return total

    cdef int pair(self, int64_t[::1] steps, uint8_t[:, ::1] achieved, uint8_t[:, ::1] desired) except -1 nogil:
        cdef Py_ssize_t i, k, entry = 0
        for i in range(self.indices.shape[0]):
            for k in range(self.lengths[i]):
                steps[entry] = (self.indices[i] + k) % self.rows.shape[0]
                memcpy(&achieved[entry, 0], self.reached(steps[entry]), self.goal_bytes)
                memcpy(&desired[entry, 0], self.reached(self.goal_rows[i]), self.goal_bytes)
                entry += 1
        return 0

    def settle(
        self, const double[::1] rewards, const uint8_t[::1] terminated, double gamma,
        float[::1] returns, float[::1] discounts, int64_t[::1] last_steps,
    ):
        """Sum each relabelled window, from every entry's reward and termination under the new goal."""
        cdef Py_ssize_t i, k, first = 0
        cdef double total, discount
        cdef Note note
        with nogil:
            for i in range(self.indices.shape[0]):
                total, discount = 0, 1
                for k in range(self.lengths[i]):
                    last_steps[i] = (self.indices[i] + k) % self.rows.shape[0]
                    note = self.note(last_steps[i])
                    total += discount * (rewards[first + k] + note.surplus)
                    discount *= gamma
                    if terminated[first + k] or note.ends:
                        discount = 0
                        break
                if self.lengths[i]:
                    returns[i], discounts[i] = <float>total, <float>discount
                first += self.lengths[i]

    def write_goals(self, uint8_t[:, ::1] observations, Py_ssize_t goal_at):
        cdef Py_ssize_t i
        cdef uint8_t* goal
        with nogil:
            for i in range(self.indices.shape[0]):
                if self.lengths[i]:
                    goal = &observations[i, goal_at + self.goal_bytes - 1] - (self.goal_bytes - 1)
                    memcpy(goal, self.reached(self.goal_rows[i]), self.goal_bytes)
