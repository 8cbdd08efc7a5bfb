"""Replay storage. A row's fields lie side by side, so a random row costs few cache misses."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastrl._ext.prefetch cimport prefetch

from numpy import empty

cdef enum:
    CACHE_LINE = 64
    PREFETCH_BYTES = 512  # Further into a row, the hardware has noticed the pattern.
    PREFETCH_ROWS = 16


# NumPy's public bitgen_t, spelt out so that building needs no NumPy headers.
cdef struct BitGenerator:
    void* state
    uint64_t (*next_uint64)(void*) noexcept nogil
    uint32_t (*next_uint32)(void*) noexcept nogil
    double (*next_double)(void*) noexcept nogil


def draw_indices(rng, Py_ssize_t size, int64_t[::1] indices):
    """floor(size * rng.random()), which never rounds up to `size`. No other thread may be using `rng`."""
    cdef BitGenerator* bits = <BitGenerator*>PyCapsule_GetPointer(rng.bit_generator.capsule, "BitGenerator")
    cdef Py_ssize_t i
    with nogil:
        for i in range(indices.shape[0]):
            indices[i] = <int64_t>(bits.next_double(bits.state) * size)


cdef inline void copy_bytes(uint8_t* target, const uint8_t* source, Py_ssize_t size) noexcept nogil:
    # A constant size becomes one instruction instead of a call.
    if size == 4:
        memcpy(target, source, 4)
    elif size == 8:
        memcpy(target, source, 8)
    else:
        memcpy(target, source, size)


cdef bint floats_are_finite(const void* data, Py_ssize_t size, Py_ssize_t float_size) noexcept nogil:
    # Adding 1 to the exponent reaches the sign bit only from a NaN or an infinity. This form vectorises.
    cdef Py_ssize_t i
    cdef uint16_t half = 0
    cdef uint32_t single = 0
    cdef uint64_t wide = 0, exponent = <uint64_t>0x7FF << 52
    if float_size == 2:
        for i in range(size // 2):
            half |= ((<const uint16_t*>data)[i] & 0x7C00) + 0x400
    elif float_size == 4:
        for i in range(size // 4):
            single |= ((<const uint32_t*>data)[i] & 0x7F800000U) + 0x800000U
    elif float_size == 8:
        for i in range(size // 8):
            wide |= ((<const uint64_t*>data)[i] & exponent) + (<uint64_t>1 << 52)
    return not (half >> 15 or single >> 31 or wide >> 63)


cdef class Columns:
    """Holds one contiguous array per field, each of `rows` items."""

    cdef Py_buffer* views
    cdef Py_ssize_t held

    def __cinit__(self, Layout layout not None, list arrays not None, Py_ssize_t rows, bint writable):
        self.views = <Py_buffer*>PyMem_Malloc(layout.fields * sizeof(Py_buffer))
        if self.views == NULL:
            raise MemoryError
        if len(arrays) != layout.fields:
            raise IndexError(f"expected {layout.fields} columns, got {len(arrays)}")
        for array in arrays:
            PyObject_GetBuffer(array, &self.views[self.held], PyBUF_WRITABLE if writable else PyBUF_SIMPLE)
            self.held += 1
            # Columns are reached through pointers, which not even the bounds-checked build would check.
            if self.views[self.held - 1].len != rows * layout.widths[self.held - 1]:
                raise IndexError(f"column {self.held - 1} does not hold {rows} items")

    def __dealloc__(self):
        cdef Py_ssize_t field
        for field in range(self.held):
            PyBuffer_Release(&self.views[field])
        PyMem_Free(self.views)


cdef class Layout:
    """Each field's (name, shape, dtype), its bytes in a row, and the size of its floats (else 0)."""

    cdef list declared
    cdef const int64_t[::1] widths, float_sizes
    cdef Py_ssize_t fields, row_bytes

    def __init__(self, declared, widths, float_sizes):
        self.declared, self.widths, self.float_sizes = declared, widths, float_sizes
        self.fields, self.row_bytes = len(widths), sum(widths)

    cdef inline uint8_t* row(self, uint8_t[:, ::1] rows, Py_ssize_t index) except NULL nogil:
        # Going by the last byte lets the bounds-checked build vouch for the whole row.
        return &rows[index, self.row_bytes - 1] - (self.row_bytes - 1)

    cdef inline int pack(self, uint8_t* row, Py_buffer* columns, Py_ssize_t item) except -1 nogil:
        cdef Py_ssize_t field, width
        for field in range(self.fields):
            width = self.widths[field]
            copy_bytes(row, <uint8_t*>columns[field].buf + item * width, width)
            row += width
        return 0

    def all_finite(self, list arrays, Py_ssize_t count):
        cdef Columns columns = Columns(self, arrays, count, False)
        cdef Py_ssize_t field
        cdef bint finite = True
        with nogil:
            for field in range(self.fields):
                finite &= floats_are_finite(
                    columns.views[field].buf, columns.views[field].len, self.float_sizes[field]
                )
        return finite

    def append(self, uint8_t[:, ::1] rows, int64_t added, list arrays, Py_ssize_t count):
        """Write `count` items into a ring that has taken `added` so far."""
        cdef Columns columns = Columns(self, arrays, count, False)
        cdef Py_ssize_t item = max(0, count - rows.shape[0]), index = (added + item) % rows.shape[0]
        with nogil:
            while item < count:
                self.pack(self.row(rows, index), columns.views, item)
                item += 1
                index = index + 1 if index + 1 < rows.shape[0] else 0

    def gather(self, uint8_t[:, ::1] rows, const int64_t[::1] indices, tuple leading, uint8_t[:, ::1] spare=None):
        """The chosen rows as a dict of new arrays. A negative index i means row ~i of `spare`."""
        cdef dict batch = {name: empty(leading + shape, dtype) for name, shape, dtype in self.declared}
        cdef Py_ssize_t item, field, width, line, count = indices.shape[0]
        cdef Py_ssize_t fetched = min(self.row_bytes, <Py_ssize_t>PREFETCH_BYTES)
        cdef Columns columns = Columns(self, list(batch.values()), count, True)
        cdef uint8_t* row
        with nogil:
            for item in range(-PREFETCH_ROWS, count):
                if item + PREFETCH_ROWS < count and indices[item + PREFETCH_ROWS] >= 0:
                    row = self.row(rows, indices[item + PREFETCH_ROWS])
                    for line in range((fetched + CACHE_LINE - 1) // CACHE_LINE):
                        prefetch(row + line * CACHE_LINE)
                    prefetch(row + fetched - 1)
                if item < 0:
                    continue
                if indices[item] >= 0:
                    row = self.row(rows, indices[item])
                else:
                    row = self.row(spare, ~indices[item])
                for field in range(self.fields):
                    width = self.widths[field]
                    copy_bytes(<uint8_t*>columns.views[field].buf + item * width, row, width)
                    row += width
        return batch


cdef class Chains:
    """Links each transition in a ring to the row whose state is its next state.

    A row starts with its state. If no row follows it (at an ending, or as an environment's newest step), its
    link is ~slot, and its next state lies in that slot of `finals`. A link always leads to a newer row, and
    so is overwritten before its target.
    """

    cdef Layout whole, state
    cdef uint8_t[:, ::1] rows, finals
    cdef int32_t[::1] links, free_slots
    cdef float[::1] rewards
    cdef uint8_t[::1] final_terminated
    cdef int64_t[::1] tails  # For each environment, `added` just after its newest step; 0 if that ended.
    cdef readonly int64_t added
    cdef Py_ssize_t free_count

    def __init__(self, whole, state, rows, links, rewards, tails, added):
        self.whole, self.state = whole, state
        self.rows, self.links, self.rewards, self.tails, self.added = rows, links, rewards, tails, added

    def use_finals(self, finals, final_terminated, free_slots, Py_ssize_t free_count):
        self.finals, self.final_terminated = finals, final_terminated
        self.free_slots, self.free_count = free_slots, free_count

    cdef inline int release(self, Py_ssize_t index) except -1 nogil:
        self.free_slots[self.free_count] = ~self.links[index]
        self.free_count += 1
        return 0

    cdef inline int join(self, Py_ssize_t env, Py_ssize_t index) except -1 nogil:
        """Link the environment's previous step to row `index`, if that begins where the step left off."""
        cdef Py_ssize_t capacity = self.rows.shape[0], previous
        if self.tails[env] == 0 or self.tails[env] <= self.added + 1 - capacity:
            return 0
        previous = (self.tails[env] - 1) % capacity
        if self.links[previous] < 0 and 0 == memcmp(
            self.state.row(self.finals, ~self.links[previous]),
            self.state.row(self.rows, index),
            self.state.row_bytes,
        ):
            self.release(previous)
            self.links[previous] = <int32_t>index
        return 0

    def append(
        self, list arrays, list next_arrays, const float[::1] rewards, const uint8_t[::1] terminated,
        const uint8_t[::1] truncated, const uint8_t[::1] valid, Py_ssize_t item,
    ):
        """Add flattened (T, N) steps from `item` on. Returns how far it got before `finals` was full."""
        cdef Py_ssize_t count = rewards.shape[0], capacity = self.rows.shape[0], env, index, slot
        cdef Columns columns = Columns(self.whole, arrays, count, False)
        cdef Columns next_columns = Columns(self.state, next_arrays, count, False)
        cdef bint masked = valid is not None
        with nogil:
            while item < count and self.free_count > 0:
                env = item % self.tails.shape[0]
                if masked and not valid[item]:
                    self.tails[env] = 0
                    item += 1
                    continue
                index = self.added % capacity
                if self.links[index] < 0:
                    self.release(index)
                self.whole.pack(self.whole.row(self.rows, index), columns.views, item)
                self.rewards[index] = rewards[item]
                self.join(env, index)
                self.free_count -= 1
                slot = self.free_slots[self.free_count]
                self.state.pack(self.state.row(self.finals, slot), next_columns.views, item)
                self.final_terminated[slot] = terminated[item] != 0
                self.links[index] = <int32_t>~slot
                self.added += 1
                self.tails[env] = 0 if terminated[item] or truncated[item] else self.added
                item += 1
        return item

    def follow(
        self, const int64_t[::1] indices, Py_ssize_t n_step, double gamma,
        float[::1] returns, float[::1] discounts, int64_t[::1] next_indices,
    ):
        """Walk up to `n_step` links from each index. `next_indices` are as `Layout.gather` takes them."""
        cdef Py_ssize_t i, step, index
        cdef double total, discount
        with nogil:
            for i in range(indices.shape[0]):
                if i + PREFETCH_ROWS < indices.shape[0]:
                    prefetch(&self.links[indices[i + PREFETCH_ROWS]])
                    prefetch(&self.rewards[indices[i + PREFETCH_ROWS]])
                index, total, discount = indices[i], 0, 1
                for step in range(n_step):
                    total += discount * self.rewards[index]
                    discount *= gamma
                    index = self.links[index]
                    if index < 0:
                        discount *= not self.final_terminated[~index]
                        break
                returns[i], discounts[i], next_indices[i] = <float>total, <float>discount, index
