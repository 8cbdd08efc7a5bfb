"""A MuJoCo task as the C function that kernels call (see env_calls.py).

One function serves every task. What a task observes and pays is a table of terms, each over a run of numbers in
the simulator's mjData.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport cos, fabs, fmax, fmin, hypot, log, sin, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

cdef extern from "mujoco_guard.h" nogil:
    enum: MESSAGE_SIZE
    void install_guard(size_t set_log_handler)
    bint guarded(void (*work)(void*) noexcept nogil, void* argument, char* message)

ctypedef void (*Advance)(const void* model, void* data) noexcept nogil
ctypedef void (*Exchange)(const void* model, void* data, double* state, int signature) noexcept nogil

cdef enum:  # As in env_calls.py.
    RESET = 0
    RUNNING = 0
    TERMINATED = 1
    RESET_RAISED = 2
    STEP_RAISED = 3

# What a term does with each of its numbers x, which is a value less its origin. `clipped` is x held within [low, high].
cdef enum:
    SHOWN_ = 0  # observe clipped
    SINE_ = 1  # observe sin(x)
    COSINE_ = 2  # observe cos(x)
    HEALTHY_ = 3  # require low < x < high
    POSITION_ = 4  # add weight * x to the position whose change is paid
    COST_ = 5  # charge weight * (clipped - center)^2, the term's sum being held within [least, most]
    DISTANCE_ = 6  # charge weight * the length of all x

SHOWN, SINE, COSINE, HEALTHY, POSITION, COST, DISTANCE = range(7)

# Beyond this MuJoCo itself calls a simulation unstable.
cdef double LARGEST = 1e10

cdef struct Term:
    int role
    const double* values
    const double* origin  # or NULL
    Py_ssize_t count
    double low, high, weight, center, least, most

cdef struct Placement:  # A point drawn in a rectangle, until its distance from zero is between nearest and farthest.
    double* point  # or NULL
    double low[2]
    double high[2]
    double nearest, farthest

cdef struct Simulation:
    const void* model
    void* data
    Advance step, forward, reset_data, contact_forces
    Exchange get_state, set_state
    int signature, frame_skip
    double* qpos
    double* qvel
    double* ctrl
    Py_ssize_t nq, nv, nu, state_size, term_count
    const int* alarms[3]
    Term* terms
    const double* qpos_start
    const double* qpos_noise
    const double* qvel_noise
    Placement placement
    double healthy_reward
    bint ends_when_unhealthy, gaussian_velocities
    double* shown
    # The call in progress.
    double* state
    const double* action
    uint64_t* stream
    int64_t unstable_steps
    char message[MESSAGE_SIZE]


cdef inline double unit(uint64_t* stream) noexcept nogil:
    """The generator of streams.py, which C cannot call."""
    stream[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = stream[0]
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return ((bits ^ (bits >> 31)) >> 11) / 9007199254740992.0


cdef inline double gaussian(uint64_t* stream) noexcept nogil:
    cdef double radius = sqrt(-2 * log(1 - unit(stream)))
    return radius * cos(6.283185307179586 * unit(stream))


cdef void place(Placement* placement, uint64_t* stream) noexcept nogil:
    cdef double* point = placement.point
    cdef Py_ssize_t axis
    while True:
        for axis in range(2):
            point[axis] = placement.low[axis] + (placement.high[axis] - placement.low[axis]) * unit(stream)
        if placement.nearest < hypot(point[0], point[1]) < placement.farthest:
            return


cdef void start(void* argument) noexcept nogil:
    cdef Simulation* s = <Simulation*>argument
    cdef Py_ssize_t i
    s.reset_data(s.model, s.data)
    for i in range(s.nq):
        s.qpos[i] = s.qpos_start[i] + s.qpos_noise[i] * (2 * unit(s.stream) - 1)
    for i in range(s.nv):
        s.qvel[i] += s.qvel_noise[i] * (gaussian(s.stream) if s.gaussian_velocities else 2 * unit(s.stream) - 1)
    if s.placement.point:
        place(&s.placement, s.stream)
    s.forward(s.model, s.data)


cdef void advance(void* argument) noexcept nogil:
    cdef Simulation* s = <Simulation*>argument
    s.set_state(s.model, s.data, s.state, s.signature)
    memcpy(s.ctrl, s.action, s.nu * sizeof(double))
    for _ in range(s.frame_skip):
        s.step(s.model, s.data)
    if s.contact_forces:
        s.contact_forces(s.model, s.data)


cdef struct Reading:
    double position, cost
    bint healthy, stable


cdef Reading read(Simulation* s) noexcept nogil:
    cdef Reading result = Reading(0, 0, True, not (s.alarms[0][0] or s.alarms[1][0] or s.alarms[2][0]))
    cdef double* shown = s.shown
    cdef double x, clipped, cost
    cdef Term* term
    cdef Py_ssize_t i, k
    for k in range(s.term_count):
        term, cost = &s.terms[k], 0
        for i in range(term.count):
            x = term.values[i] - term.origin[i] if term.origin else term.values[i]
            clipped = term.low if x < term.low else term.high if x > term.high else x
            result.stable &= fabs(x) <= LARGEST
            if term.role <= COSINE_:
                shown[0] = clipped if term.role == SHOWN_ else sin(x) if term.role == SINE_ else cos(x)
                shown += 1
            elif term.role == HEALTHY_:
                result.healthy &= term.low < x < term.high
            elif term.role == POSITION_:
                result.position += term.weight * x
            elif term.role == DISTANCE_:
                cost += x * x
            else:
                cost += term.weight * (clipped - term.center) * (clipped - term.center)
        if term.role == COST_:
            result.cost += fmin(fmax(cost, term.least), term.most)
        elif term.role == DISTANCE_:
            result.cost += term.weight * sqrt(cost)
    return result


cdef int64_t call(
    int64_t operation, const int64_t* sizes, double* state, const double* action, float* observation,
    uint64_t* stream, double* scratch,
) noexcept nogil:
    """The state is MuJoCo's integration state and then the position. scratch[1] holds the Simulation's address."""
    cdef Simulation* s
    cdef Py_ssize_t i
    memcpy(&s, &scratch[1], sizeof(s))
    s.state, s.action, s.stream = state, action, stream
    if not guarded(start if operation == RESET else advance, s, s.message):
        s.reset_data(s.model, s.data)
        return RESET_RAISED if operation == RESET else STEP_RAISED
    cdef Reading reading = read(s)
    if operation != RESET and not reading.stable:
        # MuJoCo would go on from its initial pose as if nothing had happened. The episode ends where it was.
        s.reset_data(s.model, s.data)
        s.unstable_steps += 1
        scratch[0] = 0
        return TERMINATED
    for i in range(sizes[2]):
        observation[i] = <float>s.shown[i]
    scratch[0] = reading.position - state[s.state_size] + reading.healthy * s.healthy_reward - reading.cost
    s.get_state(s.model, s.data, state, s.signature)
    state[s.state_size] = reading.position
    return TERMINATED if operation != RESET and s.ends_when_unhealthy and not reading.healthy else RUNNING


CALL_ADDRESS = <size_t>&call


def guard_errors(size_t set_log_handler):
    install_guard(set_log_handler)


cdef double* address_of(array):
    return NULL if array is None else <double*><size_t>array.ctypes.data


cdef class Simulator:
    """One thread's mjData and the task's terms over it. `owners` keeps the memory behind the addresses alive."""

    cdef Simulation simulation
    cdef object owners

    def __init__(self, dict addresses, dict numbers, list terms, start, double[::1] shown, owners):
        cdef Simulation* s = &self.simulation
        cdef Py_ssize_t k
        s.terms = <Term*>PyMem_Calloc(len(terms), sizeof(Term))
        if not s.terms:
            raise MemoryError
        self.owners = owners, start, shown
        s.shown = &shown[0]
        s.model, s.data = <void*><size_t>addresses["model"], <void*><size_t>addresses["data"]
        s.step, s.forward = <Advance><size_t>addresses["mj_step"], <Advance><size_t>addresses["mj_forward"]
        s.reset_data = <Advance><size_t>addresses["mj_resetData"]
        s.contact_forces = <Advance><size_t>addresses["mj_rnePostConstraint"]
        s.get_state = <Exchange><size_t>addresses["mj_getState"]
        s.set_state = <Exchange><size_t>addresses["mj_setState"]
        s.qpos, s.qvel = <double*><size_t>addresses["qpos"], <double*><size_t>addresses["qvel"]
        s.ctrl = <double*><size_t>addresses["ctrl"]
        for k in range(3):
            s.alarms[k] = <const int*><size_t>addresses["alarms"][k]
        s.nq, s.nv, s.nu, s.state_size = numbers["nq"], numbers["nv"], numbers["nu"], numbers["state_size"]
        s.signature, s.frame_skip = numbers["signature"], numbers["frame_skip"]
        s.healthy_reward = numbers["healthy_reward"]
        s.ends_when_unhealthy, s.gaussian_velocities = numbers["ends_when_unhealthy"], numbers["gaussian_velocities"]
        s.term_count = len(terms)
        for k, (role, values, low, high, weight, center, least, most, origin) in enumerate(terms):
            s.terms[k] = Term(
                role, address_of(values), address_of(origin), values.size, low, high, weight, center, least, most
            )
        s.qpos_start = address_of(start.qpos)
        s.qpos_noise = address_of(start.qpos_noise)
        s.qvel_noise = address_of(start.qvel_noise)
        if start.placement:
            s.placement.point = address_of(start.placement.point)
            s.placement.low = start.placement.low
            s.placement.high = start.placement.high
            s.placement.nearest = start.placement.nearest
            s.placement.farthest = start.placement.farthest

    def __dealloc__(self):
        PyMem_Free(self.simulation.terms)

    @property
    def address(self):
        return <size_t>&self.simulation

    @property
    def message(self):
        return self.simulation.message.decode(errors="replace")

    def take_unstable_steps(self):
        count, self.simulation.unstable_steps = self.simulation.unstable_steps, 0
        return count
