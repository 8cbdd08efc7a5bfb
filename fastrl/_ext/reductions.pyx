"""Moments, choices among scores, and sums of noise."""

from cython cimport floating
from libc.math cimport INFINITY, exp, isfinite, sqrt
from libc.stdint cimport int64_t, uint8_t

ctypedef fused sample_t:
    uint8_t
    float
    double

cdef enum:
    NOISE_BLOCK = 2048  # This many float64 sums stay in the first-level cache.


def moments(const sample_t[:, ::1] rows, double[::1] mean, double[::1] squared_deviations):
    """Two passes over at least one row, into outputs that start at zero."""
    cdef Py_ssize_t row, column, count = rows.shape[0], width = rows.shape[1]
    cdef double deviation
    with nogil:
        # Summing offsets from the first row makes the variance of a constant exactly 0.
        for row in range(count):
            for column in range(width):
                mean[column] += <double>rows[row, column] - <double>rows[0, column]
        for column in range(width):
            mean[column] = rows[0, column] + mean[column] / count
        for row in range(count):
            for column in range(width):
                deviation = rows[row, column] - mean[column]
                squared_deviations[column] += deviation * deviation


def merge_moments(
    double count, double[::1] mean, double[::1] squared_deviations,
    const double[::1] group_counts, const double[:, ::1] group_means, const double[:, ::1] group_deviations,
):
    """Fold each group in by Chan's formula. Returns the new count, and whether all stayed finite."""
    cdef Py_ssize_t group, column
    cdef double share, gap
    cdef bint finite
    with nogil:
        for group in range(group_counts.shape[0]):
            if group_counts[group] == 0:
                continue
            share = group_counts[group] / (count + group_counts[group])
            for column in range(mean.shape[0]):
                gap = group_means[group, column] - mean[column]
                mean[column] += share * gap
                squared_deviations[column] += group_deviations[group, column] + count * share * gap * gap
            count += group_counts[group]
        finite = isfinite(count)
        for column in range(mean.shape[0]):
            finite = finite and isfinite(mean[column]) and isfinite(squared_deviations[column])
    return count, finite


def standardize(
    const floating[:, ::1] rows, const double[::1] mean, const double[::1] scale, double clip,
    floating[:, ::1] out,
):
    cdef Py_ssize_t row, column
    cdef double value
    with nogil:
        for row in range(rows.shape[0]):
            for column in range(rows.shape[1]):
                value = (rows[row, column] - mean[column]) * scale[column]
                out[row, column] = <floating>max(-clip, min(clip, value))


def center(const floating[::1] x, const uint8_t[::1] valid, bint scale, floating[::1] out):
    """Standardise the valid entries among themselves. Returns their variance."""
    cdef Py_ssize_t i, count = 0
    cdef double first = 0, total = 0, squares = 0, mean, factor
    with nogil:
        # Offsets from one of the entries make equal entries give exact zeros.
        for i in range(x.shape[0]):
            if valid[i]:
                first = x[i]
                break
        for i in range(x.shape[0]):
            if valid[i]:
                total += x[i] - first
                count += 1
        count = max(count, 1)
        mean = first + total / count
        for i in range(x.shape[0]):
            if valid[i]:
                squares += (x[i] - mean) * (x[i] - mean)
        factor = 1 / (sqrt(squares / count) + 1e-8) if scale else 1
        for i in range(x.shape[0]):
            out[i] = <floating>((x[i] - mean) * factor) if valid[i] else 0
    return squares / count


def divide_by_moving_deviation(
    double[::1] rewards, const int64_t[::1] lengths, double alpha, double mean, double variance
):
    """Path by path, move the mean and variance and then divide in place. Returns the last of both."""
    cdef Py_ssize_t path, t, start = 0, length
    cdef double total, squares, deviation
    with nogil:
        for path in range(lengths.shape[0]):
            length = lengths[path]
            if length == 0:
                continue
            total = squares = 0
            for t in range(start, start + length):
                total += rewards[t]
                squares += (rewards[t] - mean) * (rewards[t] - mean)
            variance = (1 - alpha) * variance + alpha * squares / length
            mean = (1 - alpha) * mean + alpha * total / length
            deviation = sqrt(variance) + 1e-8
            for t in range(start, start + length):
                rewards[t] /= deviation
            start += length
    return mean, variance


def softmax(double[:, ::1] rows):
    """In place. Returns the first row with a NaN, with +inf or with nothing above -inf; else -1."""
    cdef Py_ssize_t row, column, failed = -1
    cdef double top, total
    with nogil:
        for row in range(rows.shape[0]):
            top, total = -INFINITY, 0
            for column in range(rows.shape[1]):
                top = max(top, rows[row, column])
            for column in range(rows.shape[1]):
                rows[row, column] = exp(rows[row, column] - top)
                total += rows[row, column]
            if not total >= 1:
                failed = row
                break
            for column in range(rows.shape[1]):
                rows[row, column] /= total
    return failed


def best_bins(const floating[:, :, ::1] scores, const double[:, ::1] values, double[:, ::1] actions):
    """For (B, A, K) scores, the value of each action's first best bin."""
    cdef Py_ssize_t row, action, candidate, best
    cdef floating top, score
    with nogil:
        for row in range(scores.shape[0]):
            for action in range(scores.shape[1]):
                best = 0
                top = scores[row, action, 0]
                for candidate in range(1, scores.shape[2]):
                    score = scores[row, action, candidate]
                    best += (candidate - best) * (score > top)  # A branch here would be unpredictable.
                    top = max(top, score)
                actions[row, action] = values[action, best]


def draw_categories(const double[:, ::1] weights, const double[::1] uniforms, int64_t[::1] choices):
    """Invert each row's cumulative weights. A category of weight 0 is never drawn."""
    cdef Py_ssize_t row, category, choice, last
    cdef double mass, cumulative
    with nogil:
        for row in range(weights.shape[0]):
            mass = cumulative = 0
            choice = last = 0
            for category in range(weights.shape[1]):
                mass += weights[row, category]
                last = category if weights[row, category] > 0 else last
            mass *= uniforms[row]
            for category in range(weights.shape[1]):
                cumulative += weights[row, category]
                choice += cumulative <= mass
            choices[row] = min(choice, last)


def weighted_slices(
    const float[::1] noise, const int64_t[::1] offsets, const double[::1] weights, double[::1] total
):
    """total += sum over i of weights[i] * noise[offsets[i]:][:len(total)]."""
    cdef Py_ssize_t block, start, stop, i, j, a, b, c, d, count = offsets.shape[0]
    cdef double wa, wb, wc, wd
    with nogil:
        for block in range((total.shape[0] + NOISE_BLOCK - 1) // NOISE_BLOCK):
            start = block * NOISE_BLOCK
            stop = min(start + NOISE_BLOCK, total.shape[0])
            # Four slices at a time, for a quarter of the loads and stores of the sums.
            for i in range(0, count - 3, 4):
                a, b, c, d = offsets[i], offsets[i + 1], offsets[i + 2], offsets[i + 3]
                wa, wb, wc, wd = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
                for j in range(start, stop):
                    total[j] += (wa * noise[a + j] + wb * noise[b + j]) + (wc * noise[c + j] + wd * noise[d + j])
            for i in range(count - count % 4, count):
                a, wa = offsets[i], weights[i]
                for j in range(start, stop):
                    total[j] += wa * noise[a + j]
