"""MuJoCo's part in a step of a user's own model, as a C function that Numba and Python both call."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

import numpy as np

cdef extern from "mujoco_guard.h" nogil:
    enum: MESSAGE_SIZE
    void install_guard(size_t set_log_handler)
    bint guarded(void (*work)(void*) noexcept nogil, void* argument, char* message)

ctypedef void (*Stage)(void* model, void* data) noexcept nogil
ctypedef void (*Exchange)(const void* model, void* data, double* state, int signature) noexcept nogil
ctypedef void (*Velocity)(const void* model, void* data, int kind, int index, double* result, int local) noexcept nogil

cdef enum:
    CLEAR_ = 0  # empty the simulation, and take on the state
    RESTORE_ = 1  # take on the state and the next action
    PREPARE_ = 2  # work out the model's constants, then FORWARD
    FORWARD_ = 3  # work out all that follows from the positions and velocities
    ADVANCE_ = 4  # take the physics steps
    STORE_ = 5  # write the state

cdef enum:
    DONE_ = 0
    UNSTABLE_ = 1
    OUT_OF_RANGE_ = 2  # The user has written a value that MuJoCo cannot use.
    FAILED_ = 3

CLEAR, RESTORE, PREPARE, FORWARD, ADVANCE, STORE = range(6)
DONE, UNSTABLE, OUT_OF_RANGE, FAILED = range(4)

cdef enum:  # MuJoCo's own numbers.
    STATE_TIME = 1
    BODY_FRAME = 2
    WARNING_KINDS = 7
    BAD_QPOS = 3
    BAD_QVEL = 4
    BAD_QACC = 5

cdef struct Span:
    size_t count
    double* values
    const double* floors
    const double* ceilings

cdef struct Spans:
    const Span* items
    size_t count

cdef struct Stages:
    const Stage* items
    size_t count

cdef struct World:
    void* model
    void* data
    Stage step, reset_data, set_constants
    Exchange get_state, set_state
    Velocity velocity
    Stages forward, after_steps
    Spans carried, checked, motion
    int signature, frame_skip
    size_t state_size, action_size, bodies
    const int* warnings[WARNING_KINDS]
    double* state
    const double* next_action
    double* action
    double* previous_action
    double* time
    double* spare_state
    # Each is NULL where nobody reads it.
    double* linvel
    double* angvel
    double* contact_force
    const double* cfrc_ext
    const double* xfrc_applied
    int64_t operation  # the one in progress
    int warned  # a bit for each kind of warning
    bint was_unstable
    char message[MESSAGE_SIZE]


cdef bint in_range(Spans spans) noexcept nogil:
    cdef size_t i, k
    cdef bint result = True
    for k in range(spans.count):
        for i in range(spans.items[k].count):
            result &= spans.items[k].floors[i] <= spans.items[k].values[i] <= spans.items[k].ceilings[i]
    return result


cdef void exchange(World* w, bint outwards) noexcept nogil:
    """The state is MuJoCo's integration state, and then each carried array."""
    cdef double* stored = w.state + w.state_size
    cdef const Span* span
    cdef size_t k
    (w.get_state if outwards else w.set_state)(w.model, w.data, w.state, w.signature)
    for k in range(w.carried.count):
        span = &w.carried.items[k]
        memcpy(stored if outwards else span.values, span.values if outwards else stored, span.count * sizeof(double))
        stored += span.count


cdef void derive(World* w, Stages stages) noexcept nogil:
    cdef double velocity[6]
    cdef size_t axis, body, k
    for k in range(stages.count):
        stages.items[k](w.model, w.data)
    for body in range(w.bodies):
        if w.linvel:
            w.velocity(w.model, w.data, BODY_FRAME, <int>body, velocity, 0)
            memcpy(&w.angvel[3 * body], &velocity[0], 3 * sizeof(double))
            memcpy(&w.linvel[3 * body], &velocity[3], 3 * sizeof(double))
        if w.contact_force and body:  # MuJoCo sums no forces on the world.
            for axis in range(3):
                w.contact_force[3 * body + axis] = w.cfrc_ext[6 * body + 3 + axis] - w.xfrc_applied[6 * body + axis]


cdef void work(void* argument) noexcept nogil:
    cdef World* w = <World*>argument
    if w.operation == CLEAR_:
        w.reset_data(w.model, w.data)
    if w.operation == PREPARE_ and w.set_constants:  # It takes the simulation for scratch space.
        w.get_state(w.model, w.data, w.spare_state, w.signature)
        w.reset_data(w.model, w.data)
        w.set_constants(w.model, w.data)
        w.set_state(w.model, w.data, w.spare_state, w.signature)
    if w.operation == ADVANCE_:
        for _ in range(w.frame_skip):
            w.step(w.model, w.data)
        derive(w, w.after_steps)
    elif w.operation == PREPARE_ or w.operation == FORWARD_:
        derive(w, w.forward)
    else:
        exchange(w, w.operation == STORE_)
    if w.operation == RESTORE_:
        memcpy(w.previous_action, w.action, w.action_size * sizeof(double))
        memcpy(w.action, w.next_action, w.action_size * sizeof(double))
    w.get_state(w.model, w.data, w.time, STATE_TIME)


cdef int64_t operate(World* w, int64_t operation) noexcept nogil:
    cdef int kind
    if operation > RESTORE_ and not in_range(w.checked):
        return OUT_OF_RANGE_
    w.operation = operation
    if not guarded(work, w, w.message):
        w.reset_data(w.model, w.data)
        return FAILED_
    if operation != ADVANCE_:
        return DONE_
    if w.warnings[BAD_QPOS][0] or w.warnings[BAD_QVEL][0] or w.warnings[BAD_QACC][0] or not in_range(w.motion):
        w.reset_data(w.model, w.data)
        w.was_unstable = True
        return UNSTABLE_
    for kind in range(WARNING_KINDS):
        w.warned |= (w.warnings[kind][0] > 0) << kind
    return DONE_


OPERATE_ADDRESS = <size_t>&operate


def guard_errors(size_t set_log_handler):
    install_guard(set_log_handler)


cdef double* address_of(array):
    return NULL if array is None else <double*><size_t>array.ctypes.data


cdef class Physics:
    """One thread's mjData, and the state that it takes on and writes.

    `stages` has lists of MuJoCo's functions, and `spans` lists of (values, floors, ceilings). Arrays are contiguous.
    """

    cdef World world
    cdef list owners

    def __init__(self, model, data, dict functions, dict stages, dict spans, dict arrays, dict numbers):
        cdef World* w = &self.world
        cdef int kind
        self.owners = [model, data, spans, arrays]
        w.model = <void*><size_t>model._address
        w.data = <void*><size_t>data._address
        w.step = <Stage><size_t>functions["mj_step"]
        w.reset_data = <Stage><size_t>functions["mj_resetData"]
        w.set_constants = <Stage><size_t>functions["mj_setConst"]
        w.get_state = <Exchange><size_t>functions["mj_getState"]
        w.set_state = <Exchange><size_t>functions["mj_setState"]
        w.velocity = <Velocity><size_t>functions["mj_objectVelocity"]
        w.forward = self.stages(stages["forward"])
        w.after_steps = self.stages(stages["after_steps"])
        w.carried = self.spans(spans["carried"])
        w.checked = self.spans(spans["checked"])
        w.motion = self.spans(spans["motion"])
        w.signature = numbers["signature"]
        w.frame_skip = numbers["frame_skip"]
        w.state_size = numbers["state_size"]
        w.bodies = model.nbody
        for kind in range(WARNING_KINDS):
            w.warnings[kind] = <const int*><size_t>data.warning.number[kind:].ctypes.data
        w.state = address_of(arrays["whole_state"])
        w.action_size = arrays["action"].size
        w.next_action = address_of(arrays["next_action"])
        w.action = address_of(arrays["action"])
        w.previous_action = address_of(arrays["previous_action"])
        w.time = address_of(arrays["time"])
        w.spare_state = <double*>self.kept(np.zeros(w.state_size))
        w.linvel = address_of(arrays["linvel"])
        w.angvel = address_of(arrays["angvel"])
        w.contact_force = address_of(arrays["contact_force"])
        w.cfrc_ext = address_of(data.cfrc_ext)
        w.xfrc_applied = address_of(data.xfrc_applied)

    cdef void* kept(self, array):
        self.owners.append(array)
        return address_of(array)

    cdef Stages stages(self, list addresses):
        return Stages(<const Stage*>self.kept(np.array(addresses, np.uintp)), len(addresses))

    cdef Spans spans(self, list triples):
        rows = [[triple[0].size] + [<size_t>address_of(array) for array in triple] for triple in triples]
        return Spans(<const Span*>self.kept(np.array(rows, np.uintp)), len(triples))

    def operate(self, int64_t operation):
        return operate(&self.world, operation)

    @property
    def address(self):
        return <size_t>&self.world

    @property
    def message(self):
        return self.world.message.decode(errors="replace")

    def take_warnings(self):
        """Whether the simulation has been unstable since the last call, and MuJoCo's other kinds of warning."""
        result = self.world.was_unstable, [kind for kind in range(WARNING_KINDS) if self.world.warned >> kind & 1]
        self.world.was_unstable = False
        self.world.warned = 0
        return result
