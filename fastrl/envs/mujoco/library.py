"""Finds the C functions of the MuJoCo that the `mujoco` package has loaded."""

import ctypes
import functools
from pathlib import Path
from types import ModuleType

from fastrl._base.extras import import_extra
from fastrl._ext.mujoco_step import guard_errors

_FUNCTIONS = ("mj_step", "mj_forward", "mj_resetData", "mj_rnePostConstraint", "mj_getState", "mj_setState")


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
    guard_errors(addresses.pop("mju_setLogHandler"))
    return addresses
