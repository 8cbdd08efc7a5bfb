"""Cython and Numba kernels. Arrays in, arrays out; callers validate."""
