"""Moving whole steps about. Data arrives as bytes, so one kernel serves every dtype."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy


cdef inline int copy_span(
    uint8_t[::1] target, Py_ssize_t to, const uint8_t[::1] source, Py_ssize_t start, Py_ssize_t size
) except -1 nogil:
    # Going by the last byte lets the bounds-checked build vouch for the whole span.
    if size > 0:
        memcpy(&target[to + size - 1] - (size - 1), &source[start + size - 1] - (size - 1), size)
    return 0


def split(flat, const int64_t[::1] lengths):
    cdef Py_ssize_t path, start = 0
    cdef list views = []
    for path in range(lengths.shape[0]):
        views.append(flat[start : start + lengths[path]])
        start += lengths[path]
    return views


def copy_runs(
    const uint8_t[::1] source, const int64_t[::1] source_starts,
    uint8_t[::1] target, const int64_t[::1] target_starts,
    const int64_t[::1] lengths, Py_ssize_t step_bytes,
):
    cdef Py_ssize_t run
    with nogil:
        for run in range(lengths.shape[0]):
            copy_span(
                target, target_starts[run] * step_bytes,
                source, source_starts[run] * step_bytes, lengths[run] * step_bytes,
            )


def history_windows(
    const uint8_t[::1] steps, const uint8_t[:, ::1] ends, Py_ssize_t step_bytes,
    Py_ssize_t past, Py_ssize_t stride, int64_t[::1] ages, uint8_t[::1] windows,
):
    """Fill zeroed windows. `ages` counts each environment's earlier steps in its episode, from zero."""
    cdef Py_ssize_t t, env, lag, item, envs = ends.shape[1]
    with nogil:
        for t in range(ends.shape[0]):
            for env in range(envs):
                item = t * envs + env
                for lag in range(min(past, <Py_ssize_t>(ages[env] // stride)) + 1):
                    copy_span(
                        windows, (item * (past + 1) + past - lag) * step_bytes,
                        steps, (item - lag * stride * envs) * step_bytes, step_bytes,
                    )
                ages[env] = 0 if ends[t, env] else ages[env] + 1
