"""Sums and minima over priorities. A node has eight children, which share one cache line."""

from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t

from fastrl._ext.prefetch cimport prefetch

cdef enum:
    FAN = 8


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
        cdef Py_ssize_t child
        cdef double total = 0, least = INFINITY, value
        for child in range(node * FAN, node * FAN + FAN):
            total += self.nodes[self.sums[level - 1] + child]
            value = self.nodes[self.minima[level - 1] + child]
            least = min(least, value if value > 0 else INFINITY)
        self.nodes[self.sums[level] + node] = total
        self.nodes[self.minima[level] + node] = least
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
            for i in range(indices.shape[0]):
                largest = max(largest, self.nodes[indices[i]])
            for level in range(1, self.top + 1):
                for i in range(indices.shape[0]):
                    indices[i] //= FAN
                    if i == 0 or indices[i] != indices[i - 1]:
                        self.rebuild(level, indices[i])
                        if level < self.top:
                            prefetch(&self.nodes[self.minima[level] + indices[i]])
        return largest

    def find(self, double[::1] masses, int64_t[::1] indices):
        """The positive leaf at each cumulative mass. Uses up `masses`."""
        cdef Py_ssize_t level, i, first, child, choice
        cdef double below[FAN + 1]
        below[0] = 0
        with nogil:
            indices[:] = 0
            # Level by level, so that the cache misses of different draws overlap.
            for level in range(self.top - 1, -1, -1):
                for i in range(indices.shape[0]):
                    first = self.sums[level] + indices[i] * FAN
                    choice = 0
                    for child in range(FAN):
                        below[child + 1] = below[child] + self.nodes[first + child]
                        choice += below[child + 1] <= masses[i]
                    if choice == FAN:  # The mass has reached the node's total.
                        choice -= 1
                        while choice > 0 and self.nodes[first + choice] == 0:
                            choice -= 1
                    masses[i] -= below[choice]
                    indices[i] = indices[i] * FAN + choice
                    if level > 0:
                        prefetch(&self.nodes[self.sums[level - 1] + indices[i] * FAN])

    def importance_weights(self, const int64_t[::1] indices, double beta, float[::1] weights):
        cdef Py_ssize_t i
        cdef double least = self.nodes[self.minima[self.top]]
        with nogil:
            for i in range(indices.shape[0]):
                weights[i] = <float>pow(least / self.nodes[indices[i]], beta)
