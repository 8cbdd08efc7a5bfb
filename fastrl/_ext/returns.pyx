"""Sums along time. Arrays are (T, N); sums are carried in float64."""

from cython cimport floating
from libc.stdint cimport uint8_t


def gae(
    const floating[:, ::1] rewards, const floating[:, ::1] values, const floating[:, ::1] next_values,
    const uint8_t[:, ::1] terminated, const uint8_t[:, ::1] truncated, const uint8_t[:, ::1] valid,
    double gamma, double gae_lambda, double[::1] carried,
    floating[:, ::1] advantages, floating[:, ::1] returns,
):
    cdef Py_ssize_t t, env
    cdef double advantage, decay = gamma * gae_lambda
    with nogil:
        for t in range(rewards.shape[0] - 1, -1, -1):
            for env in range(rewards.shape[1]):
                if not valid[t, env]:
                    carried[env] = advantages[t, env] = returns[t, env] = 0
                    continue
                advantage = <double>rewards[t, env] - values[t, env]
                if not terminated[t, env]:
                    advantage += gamma * next_values[t, env]
                    if not truncated[t, env]:
                        advantage += decay * carried[env]
                carried[env] = advantage
                advantages[t, env] = <floating>advantage
                returns[t, env] = <floating>(advantage + values[t, env])


def discounted_sums(
    const floating[:, ::1] x, const uint8_t[:, ::1] ends, const uint8_t[:, ::1] valid,
    double gamma, double[::1] carried, floating[:, ::1] sums,
):
    cdef Py_ssize_t t, env
    with nogil:
        for t in range(x.shape[0] - 1, -1, -1):
            for env in range(x.shape[1]):
                if not valid[t, env]:
                    carried[env] = 0
                elif ends[t, env]:
                    carried[env] = x[t, env]
                else:
                    carried[env] = x[t, env] + gamma * carried[env]
                sums[t, env] = <floating>carried[env]


def n_step_returns(
    const floating[:, ::1] rewards, const floating[:, ::1] next_values,
    const uint8_t[:, ::1] terminated, const uint8_t[:, ::1] truncated, const uint8_t[:, ::1] valid,
    double gamma, Py_ssize_t n_step, floating[:, ::1] returns,
):
    cdef Py_ssize_t t, env, last, steps = rewards.shape[0]
    cdef double total, discount
    with nogil:
        for t in range(steps):
            for env in range(rewards.shape[1]):
                if not valid[t, env]:
                    returns[t, env] = 0
                    continue
                last = t
                total = rewards[t, env]
                discount = gamma
                while (
                    last + 1 < steps and last + 1 - t < n_step and valid[last + 1, env]
                    and not (terminated[last, env] or truncated[last, env])
                ):
                    last += 1
                    total += discount * rewards[last, env]
                    discount *= gamma
                if not terminated[last, env]:
                    total += discount * next_values[last, env]
                returns[t, env] = <floating>total


def running_returns(
    const floating[:, ::1] rewards, const uint8_t[:, ::1] ends, const uint8_t[:, ::1] valid,
    double gamma, double[::1] carried, double[::1] seen,
):
    """Run R = gamma R + r forwards, pack the valid steps' R into `seen`, and return how many there are."""
    cdef Py_ssize_t t, env, count = 0
    with nogil:
        for t in range(rewards.shape[0]):
            for env in range(rewards.shape[1]):
                if valid[t, env]:
                    seen[count] = gamma * carried[env] + rewards[t, env]
                    carried[env] = 0 if ends[t, env] else seen[count]
                    count += 1
    return count
