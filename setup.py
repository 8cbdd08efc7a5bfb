"""Builds the Cython kernels. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

BOUNDS_CHECKS = os.environ.get("FASTRL_BOUNDS_CHECKS") == "1"
# No -march=native and no fast-math: wheels stay portable, and NaN checks stay in.
# Without fused multiply-adds, the Numba kernels that repeat some of this arithmetic get the same bits on every CPU.
FLAGS = [] if sys.platform == "win32" else ["-O0" if BOUNDS_CHECKS else "-O3", "-g0", "-ffp-contract=off"]

# Cython's own code for memoryviews, which would otherwise be most of each module, and of the time to build it.
SHARED = "fastrl._ext._cython_shared"

extensions = [
    Extension(SHARED, ["fastrl/_ext/_cython_shared.c"], extra_compile_args=FLAGS),
    *(
        Extension(f"fastrl._ext.{source.stem}", [source.as_posix()], extra_compile_args=FLAGS)
        for source in sorted(Path("fastrl/_ext").glob("*.pyx"))
    ),
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/checked" if BOUNDS_CHECKS else "build/unchecked",
        shared_utility_qualified_name=SHARED,
        compiler_directives={
            "language_level": 3,
            "boundscheck": BOUNDS_CHECKS,
            "initializedcheck": BOUNDS_CHECKS,
            "wraparound": False,
            "cdivision": True,
            "show_performance_hints": not BOUNDS_CHECKS,
        },
    ),
    # Forced, so that a checked build is never mistaken for an up-to-date unchecked one.
    options={"build_ext": {"force": True, "parallel": os.cpu_count()}},
)
