"""Finds the C functions of the MuJoCo that the `mujoco` package has loaded."""

import ctypes
import functools
from pathlib import Path
from types import ModuleType

from fastrl._base.extras import import_extra
from fastrl._ext import mujoco_physics, mujoco_step

_FUNCTIONS = (
    *("mj_step", "mj_forward", "mj_resetData", "mj_rnePostConstraint", "mj_getState", "mj_setState", "mj_setConst"),
    *("mj_step1", "mj_kinematics", "mj_comPos", "mj_comVel", "mj_sensorPos", "mj_sensorVel", "mj_objectVelocity"),
)
# The smallest tasks take about this many multiplications' time for each call of mj_step.
COST_PER_FRAME = 200_000
UNSTABLE_MESSAGE = "the MuJoCo simulation became unstable, which ended its episode"


class NoTwinError(Exception):
    """The kernel cannot run this task exactly, for the reason given."""


def import_mujoco() -> ModuleType:
    return import_extra("mujoco", "mujoco", "a MuJoCo task")


@functools.cache
def bind() -> dict[str, int]:
    """Their addresses by name. From here on, an error inside one of our calls cannot end the process."""
    mujoco = import_mujoco()
    folder = Path(str(mujoco.__file__)).parent
    files = [file for pattern in ("libmujoco.so*", "libmujoco.*.dylib", "mujoco.dll") for file in folder.glob(pattern)]
    try:
        library = ctypes.CDLL(str(files[0]))
        addresses = {
            name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
            for name in (*_FUNCTIONS, "mju_setLogHandler")
        }
    except (IndexError, OSError, AttributeError) as error:
        raise NoTwinError(f"the library of MuJoCo {mujoco.__version__} cannot be bound ({error})") from None
    for module in (mujoco_step, mujoco_physics):
        module.guard_errors(addresses["mju_setLogHandler"])
    return addresses
