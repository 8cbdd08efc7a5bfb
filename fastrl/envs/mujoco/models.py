"""Finding a user's MuJoCo model, and telling it from another."""

import copy
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import numpy as np

from fastrl._base.paths import full_path
from fastrl.envs.mujoco.library import import_mujoco

if TYPE_CHECKING:
    from mujoco import MjModel

_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
# The arrays of an mjModel that only name or show things.
_COSMETIC = re.compile(r"(cam|light|mat|name|skin|tex|text)_|.*(rgba|matid|pathadr|group)$|names")


def xml_path(xml_file: object) -> Path:
    """Gymnasium looks for a bare name among its own models. Failing that, it is in the working folder."""
    if not isinstance(xml_file, str | os.PathLike):
        raise TypeError(f"xml_file must be the path of an MJCF file, got {xml_file!r:.80}")
    is_asset = isinstance(xml_file, str) and not xml_file.startswith(".") and os.path.isfile(_ASSETS / xml_file)
    return _ASSETS / xml_file if is_asset else full_path(xml_file)


def with_usable_xml_file(kwargs: Mapping[str, object]) -> dict[str, object]:
    """Gymnasium takes no Path, and a relative path only if it starts with a dot. What it does take stays as it is."""
    if "xml_file" not in kwargs:
        return dict(kwargs)
    given = kwargs["xml_file"]
    path = xml_path(given)
    is_taken = isinstance(given, str) and (given.startswith((".", "~")) or path == _ASSETS / given)
    return {**kwargs, "xml_file": given if is_taken else str(path)}


def loaded(model: object) -> "MjModel":
    """A model of one's own, from the path of an MJCF file, from MJCF text, or from an MjModel or an MjSpec."""
    mujoco = import_mujoco()
    if isinstance(model, mujoco.MjModel):
        return copy.copy(model)
    if not isinstance(model, str | os.PathLike | mujoco.MjSpec):
        raise TypeError(
            f"model must be the path of an MJCF file, MJCF text, an MjModel or an MjSpec, got {model!r:.80}"
        )
    is_text = isinstance(model, str) and model.lstrip().startswith("<")
    try:
        if isinstance(model, mujoco.MjSpec):
            return model.compile()
        if is_text:
            return mujoco.MjModel.from_xml_string(model)
        path = full_path(model)
        path.open("rb").close()  # MuJoCo would not say why it cannot.
        return mujoco.MjModel.from_xml_path(str(path))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model: {' '.join(str(error).split())}") from None


def state_size(model: "MjModel") -> int:
    mujoco = import_mujoco()
    return mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION)


def sleeps(model: "MjModel") -> bool:
    """Which bodies are asleep is no part of the state that MuJoCo hands out."""
    return bool(model.opt.enableflags & import_mujoco().mjtEnableBit.mjENBL_SLEEP)


def arrays_of(struct: object) -> dict[str, np.ndarray]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def digest_of(model: "MjModel", extra: str = "") -> str:
    """Of all that bears on the physics, wherever the files are. It covers included files and meshes.

    Colours, cameras, lights and comments do not change it. Another version of MuJoCo may, if it builds the model
    differently.
    """
    digest = hashlib.sha256(f"{model.opt!r}{extra}".encode())
    for name, array in arrays_of(model).items():
        if not _COSMETIC.match(name):
            digest.update(array.tobytes())
    return digest.hexdigest()
