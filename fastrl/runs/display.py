"""Lets environments draw their pictures on a machine without a screen."""

import contextlib
import ctypes.util
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_display() -> Iterator[None]:
    """Variables that the user has set stay as they are."""
    wanted = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        # Left to itself, MuJoCo tries a window first, which can abort the process.
        wanted["MUJOCO_GL"] = "osmesa" if ctypes.util.find_library("OSMesa") else "egl"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def require_opengl() -> None:
    """For MuJoCo, whose own failures here do not say what is missing."""
    try:
        from mujoco.gl_context import GLContext

        GLContext(1, 1).free()
    except Exception as error:  # Each backend fails in a way of its own.
        raise ValueError(
            f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', 'glfw')} ({error});"
            " on Debian or Ubuntu, run: apt install libegl1 libgl1 libgl1-mesa-dri"
        ) from None
