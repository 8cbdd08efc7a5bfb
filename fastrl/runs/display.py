"""Gets pictures from environments on a machine without a screen or a graphics card."""

import contextlib
import ctypes.util
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium


@contextlib.contextmanager
def without_display() -> Iterator[None]:
    """Variables that the user has set stay as they are."""
    wanted = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        # Left to itself, MuJoCo tries to open a window.
        wanted["MUJOCO_GL"] = "osmesa" if ctypes.util.find_library("OSMesa") else "egl"
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def prepare_mujoco(env: gymnasium.Env) -> None:
    """Draws once, since MuJoCo's own failures do not say what is missing. Other environments need nothing."""
    simulator: Any = env.unwrapped
    if not hasattr(simulator, "mujoco_renderer"):
        return
    if type(simulator).__module__.startswith(("gymnasium.", "fastrl.")):  # Whose observations are never pictures.
        # Three times as fast without a graphics card.
        quality = simulator.model.vis.quality
        quality.shadowsize = 1024
        quality.offsamples = 0
    env.reset(seed=0)
    hook = sys.unraisablehook
    sys.unraisablehook = lambda _: None  # A half-made context fails again as it is freed.
    try:
        with warnings.catch_warnings(action="ignore"):
            simulator.render()
        return
    except Exception as error:  # Each backend fails in a way of its own.
        reason = f"{error}"[:200]
    finally:
        sys.unraisablehook = hook
    raise ValueError(
        f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', 'glfw')} ({reason}); without a display it"
        " needs MUJOCO_GL=egl and, on Debian or Ubuntu: apt install libegl1 libgl1 libgl1-mesa-dri"
    )


def every(stride: int) -> Iterator[bool]:
    """Whether to draw each picture."""
    return itertools.cycle([True] + [False] * (stride - 1))


class Thinned(gymnasium.Wrapper):
    """Draws only every `stride`-th picture, since drawing costs far more than stepping."""

    def __init__(self, env: gymnasium.Env, stride: int) -> None:
        super().__init__(env)
        self._wanted = every(stride)

    def render(self) -> Any:
        return self.env.render() if next(self._wanted) else None
