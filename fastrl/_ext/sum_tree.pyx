"""Sums and minima over priorities. A node has eight children, which share one cache line."""

from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t

from fastrl._ext.prefetch cimport prefetch

cdef enum:
    FAN = 8


cdef inline double positive(double value) noexcept nogil:
    return value if value > 0 else INFINITY


def level_starts(Py_ssize_t leaves):
    """Where each level's sums and minima begin in the node array, leaves first, and that array's length."""
    sizes = [leaves]
    while len(sizes) == 1 or sizes[len(sizes) - 1] > 1:
        leaves = (leaves + FAN - 1) // FAN
        sizes.append(leaves)
    starts = [0]
    for size in sizes + sizes[1:]:
        starts.append(starts[len(starts) - 1] + (size + FAN - 1) // FAN * FAN)
    length = starts.pop()
    return starts[: len(sizes)], [0] + starts[len(sizes) :], length


cdef class SumTree:
    """A tree in `nodes`, which start at zero. Minima are over positive leaves; 0 stands for none."""

    cdef double[::1] nodes
    cdef const int64_t[::1] sums, minima
    cdef Py_ssize_t top

    def __init__(self, nodes, sums, minima):
        self.nodes, self.sums, self.minima = nodes, sums, minima
        self.top = len(sums) - 1

    @property
    def total(self):
        return self.nodes[self.sums[self.top]]

    cdef inline int rebuild(self, Py_ssize_t level, Py_ssize_t node) except -1 nogil:
        # From the children, never by adding a difference, which would drift.
        cdef Py_ssize_t child, sums = self.sums[level - 1] + node * FAN, minima = self.minima[level - 1] + node * FAN
        cdef double total[4]
        cdef double least[4]
        # In pairs, so that the operations need not wait for each other.
        for child in range(FAN // 2):
            total[child] = self.nodes[sums + child] + self.nodes[sums + child + FAN // 2]
            least[child] = min(positive(self.nodes[minima + child]), positive(self.nodes[minima + child + FAN // 2]))
        self.nodes[self.sums[level] + node] = (total[0] + total[2]) + (total[1] + total[3])
        self.nodes[self.minima[level] + node] = min(min(least[0], least[2]), min(least[1], least[3]))
        return 0

    def fill(self, Py_ssize_t start, Py_ssize_t stop, double mass):
        """Set the leaves from `start` up to `stop`."""
        cdef Py_ssize_t level, node
        with nogil:
            for node in range(start, stop):
                self.nodes[node] = mass
            for level in range(1, self.top + 1):
                start, stop = start // FAN, (stop + FAN - 1) // FAN
                for node in range(start, stop):
                    self.rebuild(level, node)

    def update(self, int64_t[::1] indices, const double[::1] masses):
        """Set leaves, the last of a repeated index winning. Returns the largest, and uses up `indices`."""
        cdef Py_ssize_t level, i
        cdef double largest = 0
        with nogil:
            for i in range(indices.shape[0]):
                self.nodes[indices[i]] = masses[i]
                prefetch(&self.nodes[self.minima[1] + indices[i] // FAN])
            for i in range(indices.shape[0]):
                largest = max(largest, self.nodes[indices[i]])
            for level in range(1, self.top + 1):
                for i in range(indices.shape[0]):
                    indices[i] //= FAN
                    if i == 0 or indices[i] != indices[i - 1]:
                        self.rebuild(level, indices[i])
        return largest

    cpdef find(self, double[::1] masses, int64_t[::1] indices):
        """The positive leaf at each cumulative mass. Uses up `masses`."""
        cdef Py_ssize_t level, i, first, child, choice, start
        cdef double mass
        cdef double below[FAN + 1]
        below[0] = 0
        with nogil:
            indices[:] = 0
            # Level by level, so that the cache misses of different draws overlap.
            for level in range(self.top - 1, -1, -1):
                start = self.sums[level]
                for i in range(indices.shape[0]):
                    first, mass, choice = start + indices[i] * FAN, masses[i], 0
                    for child in range(FAN):
                        below[child + 1] = below[child] + self.nodes[first + child]
                        choice += below[child + 1] <= mass
                    if choice == FAN:  # The mass has reached the node's total.
                        choice -= 1
                        while choice > 0 and self.nodes[first + choice] == 0:
                            choice -= 1
                    masses[i] = mass - below[choice]
                    indices[i] = indices[i] * FAN + choice
                    if level > 0:
                        prefetch(&self.nodes[self.sums[level - 1] + indices[i] * FAN])

    def draw(self, double[::1] uniforms, Py_ssize_t n, double beta, int64_t[::1] indices, float[::1] weights):
        """Each run of `n` takes one leaf from each of n equal parts of the total. Uses up `uniforms`."""
        cdef Py_ssize_t i, part = 0
        cdef double share = self.nodes[self.sums[self.top]] / n, least = self.nodes[self.minima[self.top]]
        with nogil:
            for i in range(uniforms.shape[0]):
                uniforms[i] = (uniforms[i] + part) * share
                part = part + 1 if part + 1 < n else 0
        self.find(uniforms, indices)
        with nogil:
            for i in range(indices.shape[0]):
                weights[i] = <float>pow(least / self.nodes[indices[i]], beta)
