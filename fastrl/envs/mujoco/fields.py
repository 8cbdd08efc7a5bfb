"""What the functions of a MujocoEnv can read and write. The names are MuJoCo's wherever it has one."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space

from fastrl._ext.mujoco_sim import IN_RESET, READ_ONLY, WRITABLE, Field, Kind, Schema, Share
from fastrl.envs.layout import action_parts

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

# In the mjData, and part of MuJoCo's state.
INPUTS = ("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat")
# In the mjModel.
NONNEGATIVE = (
    *("body_mass", "body_inertia", "geom_friction", "pair_friction"),
    *("dof_damping", "dof_armature", "dof_frictionloss"),
)
PARAMETERS = (*NONNEGATIVE, "actuator_gainprm", "actuator_biasprm", "gravity")
CONSTANTS = ("qpos0", "jnt_range", "actuator_ctrlrange")
# What MuJoCo works out from those.
POSES = ("xpos", "xquat", "xmat", "xipos", "subtree_com", "site_xpos", "site_xmat", "geom_xpos", "geom_xmat")
VELOCITIES = ("linvel", "angvel")
CONTACTS = ("cfrc_ext", "contact_force")
DERIVED = (*POSES, *VELOCITIES, *CONTACTS, "sensordata", "qacc", "qfrc_actuator", "actuator_force")
# What an episode remembers beside MuJoCo's state.
MEMORIES = ("state", "action", "previous_action")

# For each kind of element, its attributes and the field that holds each.
_SHARES = {
    "body": {
        **{name: name for name in ("xpos", "xquat", "xmat", "xipos", "subtree_com", *VELOCITIES, *CONTACTS)},
        "xfrc_applied": "xfrc_applied",
        "mocap_pos": "mocap_pos",
        "mocap_quat": "mocap_quat",
        "mass": "body_mass",
        "inertia": "body_inertia",
    },
    "joint": {
        **{name: name for name in ("qpos", "qvel", "qacc", "qfrc_applied", "qfrc_actuator", "qpos0")},
        **{name: f"dof_{name}" for name in ("damping", "armature", "frictionloss")},
        "range": "jnt_range",
    },
    "actuator": {
        "ctrl": "ctrl",
        "act": "act",
        **{name: f"actuator_{name}" for name in ("force", "ctrlrange", "gainprm", "biasprm")},
    },
    "geom": {name: f"geom_{name}" for name in ("xpos", "xmat", "friction")},
    "site": {name: f"site_{name}" for name in ("xpos", "xmat")},
    "sensor": {"": "sensordata"},
}


def new_arrays(model: "MjModel", data: "MjData", state_size: int, action_size: int) -> dict[str, np.ndarray]:
    """Every field: a view of MuJoCo's memory, or zeros for those that fastrl adds."""
    added = {name: np.zeros((model.nbody, 3)) for name in (*VELOCITIES, "contact_force")}
    added |= {"state": np.zeros(state_size), "action": np.zeros(action_size), "previous_action": np.zeros(action_size)}
    added |= {"time": np.zeros(()), "dt": np.zeros(())}
    in_data = {name: getattr(data, name) for name in (*INPUTS, *DERIVED) if name not in added}
    in_model = {name: getattr(model.opt if name == "gravity" else model, name) for name in (*PARAMETERS, *CONSTANTS)}
    return in_data | in_model | added


def fields_among(names: Collection[str]) -> frozenset[str]:
    """Those that code can reach whose attributes have these names."""
    shared = {
        field
        for kind, shares in _SHARES.items()
        for name, field in shares.items()
        if kind in names and (not name or name in names)
    }
    return frozenset(shared.union({*INPUTS, *PARAMETERS, *CONSTANTS, *DERIVED, *MEMORIES, "time", "dt"} & set(names)))


def _rows(model: "MjModel", kind: str, field: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row that each element has in a field, and how many it has."""
    if kind == "joint" and field in ("qpos", "qpos0"):
        return model.jnt_qposadr, np.diff(model.jnt_qposadr, append=model.nq)
    if kind == "joint" and field != "jnt_range":
        return model.jnt_dofadr, np.diff(model.jnt_dofadr, append=model.nv)
    if field.startswith("mocap_"):
        return model.body_mocapid, model.body_mocapid >= 0
    return {
        "ctrl": (model.actuator_ctrladr, model.actuator_ctrlnum),
        "actuator_ctrlrange": (model.actuator_ctrladr, model.actuator_ctrlnum),
        "act": (model.actuator_actadr, model.actuator_actnum),
        "actuator_force": (model.actuator_outadr, model.actuator_outnum),
        "sensordata": (model.sensor_adr, model.sensor_dim),
    }.get(field, (np.arange(count), np.ones(count, int)))


def _kind(model: "MjModel", kind: str, arrays: dict[str, np.ndarray]) -> Kind:
    count = getattr(model, "njnt" if kind == "joint" else f"n{kind}")
    shares = {}
    for name, field in _SHARES[kind].items():
        first, rows = _rows(model, kind, field, count)
        width = arrays[field].shape[1] if arrays[field].ndim == 2 else 1
        shares[name] = Share(field, tuple((first.clip(0) * width).tolist()), tuple((rows * width).tolist()))
    return Kind(kind, tuple(getattr(model, kind)(index).name for index in range(count)), shares)


def schema_of(model: "MjModel", arrays: dict[str, np.ndarray], mentioned: frozenset[str], actions: Space) -> Schema:
    access = dict.fromkeys((*INPUTS, "state"), WRITABLE) | dict.fromkeys(PARAMETERS, IN_RESET)
    parts = {name: action_parts(f"sim.{name}", actions) for name in ("action", "previous_action")}
    fields = {name: Field(array.shape, access.get(name, READ_ONLY), parts.get(name)) for name, array in arrays.items()}
    return Schema(fields, {kind: _kind(model, kind, arrays) for kind in _SHARES}, mentioned)
