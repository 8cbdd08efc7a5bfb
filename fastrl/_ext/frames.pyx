"""Splits images into planes, keeps equal planes once, and puts images together again.

A plane is found by its content, so nothing is assumed about how one observation follows from another.
"""

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

from numpy import empty, float32, uint8, uintp

cdef enum:
    EMPTY = -1
    LANES = 4  # Of the hash. Their multiplications overlap.
    BLOCK = 256  # Pixels that are interleaved at a time, where there are more than four planes.

ctypedef const uint8_t* Plane


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * <uint64_t>0x9E3779B97F4A7C15ULL
    return state ^ (state >> 32)


cdef uint32_t hash_of(Plane plane, Py_ssize_t size) noexcept nogil:
    cdef uint64_t[LANES] lanes = [1, 2, 3, 4]
    cdef uint64_t word, result = 0
    cdef Py_ssize_t i, lane, rounds = size // (8 * LANES)
    for i in range(rounds):
        for lane in range(LANES):
            memcpy(&word, plane + 8 * (LANES * i + lane), 8)
            lanes[lane] = mixed(lanes[lane], word)
    for lane in range(LANES):
        result = mixed(result, lanes[lane])
    for i in range(8 * LANES * rounds, size):
        result = mixed(result, plane[i])
    return <uint32_t>mixed(result, 0)


cdef class Slots:
    """Planes of `size` bytes, one at each of the `addresses` whose slot is not `free`. The last free one is used first.

    `table` is a hash table of slots with linear probing. Its length is a power of two above their number.
    """

    cdef readonly Py_ssize_t size, free_count
    cdef const uintptr_t[::1] addresses
    cdef uint32_t[::1] hashes
    cdef int32_t[::1] table
    cdef const int32_t[::1] free

    def __init__(self, size, addresses, hashes, table, const int32_t[::1] used, free):
        self.size, self.addresses, self.hashes, self.table = size, addresses, hashes, table
        self.free, self.free_count = free, len(free)
        cdef Py_ssize_t i, place, last = self.table.shape[0] - 1
        with nogil:
            self.table[:] = EMPTY
            for i in range(used.shape[0]):
                place = self.hashes[used[i]] & last
                while self.table[place] != EMPTY:
                    place = (place + 1) & last
                self.table[place] = used[i]

    cdef inline Plane plane(self, Py_ssize_t slot) except NULL nogil:
        return <Plane>self.addresses[slot]

    cdef int32_t slot_of(self, Plane plane) except -1 nogil:
        """A new plane takes a free slot, of which there must be one."""
        cdef uint32_t code = hash_of(plane, self.size)
        cdef Py_ssize_t last = self.table.shape[0] - 1, place = code & last
        cdef int32_t slot
        while self.table[place] != EMPTY:
            slot = self.table[place]
            if self.hashes[slot] == code and memcmp(self.plane(slot), plane, self.size) == 0:
                return slot
            place = (place + 1) & last
        self.free_count -= 1
        slot = self.free[self.free_count]
        memcpy(<uint8_t*>self.plane(slot), plane, self.size)
        self.hashes[slot] = code
        self.table[place] = slot
        return slot

    def put(self, const uint8_t[:, ::1] planes, int32_t[::1] slots):
        cdef Py_ssize_t i
        with nogil:
            for i in range(planes.shape[0]):
                slots[i] = self.slot_of(&planes[i, self.size - 1] - (self.size - 1))

    def read(self, const int32_t[::1] slots, uint8_t[:, ::1] planes):
        cdef Py_ssize_t i
        with nogil:
            for i in range(slots.shape[0]):
                memcpy(&planes[i, self.size - 1] - (self.size - 1), self.plane(slots[i]), self.size)


cdef bint narrowed(const float* values, uint8_t* target, Py_ssize_t count) noexcept nogil:
    """Whether the bytes give back every value bit for bit."""
    cdef Py_ssize_t i
    cdef uint32_t given, bits, differences = 0
    cdef float value
    for i in range(count):
        # Beside 2**23 a whole number lies in the lowest bits. A cast would be undefined for large values.
        value = values[i] + <float>8388608
        memcpy(&bits, &value, 4)
        target[i] = <uint8_t>bits
        value = <int32_t>(bits & 255)
        memcpy(&bits, &value, 4)
        memcpy(&given, &values[i], 4)
        differences |= bits ^ given
    return differences == 0


cdef void widen(Plane values, float* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = values[i]


cdef inline void separate(Plane image, uint8_t* planes, Py_ssize_t pixels, Py_ssize_t depth) noexcept nogil:
    cdef Py_ssize_t i, k
    if depth == 4:  # The usual stack, in a form that vectorises.
        for i in range(pixels):
            planes[i], planes[pixels + i] = image[4 * i], image[4 * i + 1]
            planes[2 * pixels + i], planes[3 * pixels + i] = image[4 * i + 2], image[4 * i + 3]
        return
    for k in range(depth):
        for i in range(pixels):
            planes[k * pixels + i] = image[i * depth + k]


cdef inline void interleave_four(Plane* planes, Py_ssize_t first, Py_ssize_t count, uint8_t* image) noexcept nogil:
    cdef Plane a = planes[0] + first, b = planes[1] + first, c = planes[2] + first, d = planes[3] + first
    cdef Py_ssize_t i
    for i in range(count):
        image[4 * i], image[4 * i + 1], image[4 * i + 2], image[4 * i + 3] = a[i], b[i], c[i], d[i]


cdef void interleave(Plane* planes, uint8_t* image, Py_ssize_t pixels, Py_ssize_t depth) noexcept nogil:
    cdef uint8_t[4 * BLOCK] fours
    cdef Py_ssize_t i, block, group, first, count, k
    cdef Plane a = planes[0], b = planes[min(1, depth - 1)], c = planes[depth - 1]
    if depth == 1:
        memcpy(image, a, pixels)
    elif depth == 2:
        for i in range(pixels):
            image[2 * i], image[2 * i + 1] = a[i], b[i]
    elif depth == 3:
        for i in range(pixels):
            image[3 * i], image[3 * i + 1], image[3 * i + 2] = a[i], b[i], c[i]
    elif depth == 4:
        interleave_four(planes, 0, pixels, image)
    else:
        for block in range((pixels + BLOCK - 1) // BLOCK):
            first = block * BLOCK
            count = min(<Py_ssize_t>BLOCK, pixels - first)
            for group in range((depth + 3) // 4):
                k = min(4 * group, depth - 4)  # The last group may overlap the one before.
                interleave_four(planes + k, first, count, fours)
                for i in range(count):
                    memcpy(image + (first + i) * depth + k, fours + 4 * i, 4)


cdef class Planes:
    """An image of the shape (groups, pixels, depth), in bytes or in floats, as groups * depth planes of pixels.

    A plane's number is its slot among the `narrow` ones, which are bytes. One of floats that bytes cannot hold
    has ~slot among the `wide` ones. So two images are equal exactly if their numbers are.
    """

    cdef Py_ssize_t groups, pixels, depth, width
    cdef bint has_floats
    cdef uint8_t[::1] image, separated
    cdef float[::1] floats
    cdef uintptr_t[::1] sources

    def __init__(self, Py_ssize_t groups, Py_ssize_t pixels, Py_ssize_t depth, bint has_floats):
        self.groups, self.pixels, self.depth, self.has_floats = groups, pixels, depth, has_floats
        self.width = pixels * depth * (4 if has_floats else 1)
        self.image, self.separated = empty((2, pixels * depth), uint8)
        self.floats, self.sources = empty(pixels, float32), empty(depth, uintp)

    cdef inline uint8_t* group(self, const uint8_t[:, :] images, Py_ssize_t item, Py_ssize_t index) except NULL nogil:
        # Going by the last byte lets the bounds-checked build vouch for the whole group.
        return <uint8_t*>&images[item, (index + 1) * self.width - 1] - (self.width - 1)

    cdef int split_bytes(self, Plane image, int32_t[::1] numbers, Slots narrow) except -1 nogil:
        cdef Py_ssize_t k
        if self.depth > 1:
            separate(image, &self.separated[0], self.pixels, self.depth)
            image = &self.separated[0]
        for k in range(self.depth):
            numbers[k] = narrow.slot_of(image + k * self.pixels)
        return 0

    cdef int split_floats(
        self, const float* image, int32_t[::1] numbers, Slots narrow, Slots wide
    ) except -1 nogil:
        cdef Py_ssize_t i, k
        cdef float* plane = &self.floats[0]
        if narrowed(image, &self.image[0], self.pixels * self.depth):
            return self.split_bytes(&self.image[0], numbers, narrow)
        for k in range(self.depth):
            for i in range(self.pixels):
                plane[i] = image[i * self.depth + k]
            if narrowed(plane, &self.image[0], self.pixels):
                numbers[k] = narrow.slot_of(&self.image[0])
            else:
                numbers[k] = ~wide.slot_of(<Plane>plane)
        return 0

    def split(
        self, const uint8_t[:, :] images, int32_t[:, :, ::1] numbers, Slots narrow not None, Slots wide not None,
        Py_ssize_t item,
    ):
        """From `item` on. Returns how far it got before the free slots were too few for another image."""
        cdef Py_ssize_t index, count = self.groups * self.depth
        cdef Plane group
        with nogil:
            while item < images.shape[0] and narrow.free_count >= count:
                if self.has_floats and wide.free_count < count:
                    break
                for index in range(self.groups):
                    group = self.group(images, item, index)
                    if self.has_floats:
                        self.split_floats(<const float*>group, numbers[item, index], narrow, wide)
                    else:
                        self.split_bytes(group, numbers[item, index], narrow)
                item += 1
        return item

    cdef int join_floats(self, const int32_t[::1] numbers, float* image, Slots narrow, Slots wide) except -1 nogil:
        cdef Py_ssize_t i, k
        cdef const float* plane
        for k in range(self.depth):
            if numbers[k] < 0:
                plane = <const float*>wide.plane(~numbers[k])
            else:
                widen(narrow.plane(numbers[k]), &self.floats[0], self.pixels)
                plane = &self.floats[0]
            for i in range(self.pixels):
                image[i * self.depth + k] = plane[i]
        return 0

    def join(self, const int32_t[:, :, ::1] numbers, uint8_t[:, :] images, Slots narrow not None, Slots wide not None):
        cdef Py_ssize_t item, index, k
        cdef Plane* sources = <Plane*>&self.sources[0]
        cdef uint8_t* group
        cdef bint has_wide
        with nogil:
            for item in range(images.shape[0]):
                for index in range(self.groups):
                    group = self.group(images, item, index)
                    has_wide = False
                    for k in range(self.depth):
                        if numbers[item, index, k] < 0:
                            has_wide = True
                        else:
                            sources[k] = narrow.plane(numbers[item, index, k])
                    if has_wide:
                        self.join_floats(numbers[item, index], <float*>group, narrow, wide)
                    elif self.has_floats:
                        interleave(sources, &self.image[0], self.pixels, self.depth)
                        widen(&self.image[0], <float*>group, self.pixels * self.depth)
                    else:
                        interleave(sources, group, self.pixels, self.depth)
