"""A user's model in one thread's memory, with as little to work out and to store as their functions allow."""

import copy
import dataclasses
import re
from typing import TYPE_CHECKING

import numpy as np

from fastrl._ext import mujoco_physics
from fastrl._ext.env_calls import Slot
from fastrl._ext.mujoco_sim import Schema
from fastrl.envs.mujoco import fields
from fastrl.envs.mujoco.library import bind, import_mujoco
from fastrl.envs.mujoco.models import arrays_of, state_size

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

# Beyond this MuJoCo itself calls a simulation unstable.
_LARGEST = 1e10
# The sensors of positions and velocities that need nothing but the bodies' own.
_PLAIN_SENSORS = re.compile(r"mjSENS_(FRAME.*|JOINT(POS|VEL)|BALL.*|GYRO|VELOCIMETER|MAGNETOMETER|SUBTREECOM|CLOCK)")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all the simulations of an environment have in common."""

    model: "MjModel"
    frame_skip: int
    schema: Schema
    varied: tuple[str, ...]  # the parameters of the model that a reset may change
    constants: tuple[str, ...]  # the arrays of the model that follow from those
    carried: tuple[str, ...]  # the fields that the state holds after MuJoCo's own, and before the constants
    after_steps: tuple[str, ...]  # the functions of MuJoCo's that bring the derived fields up to date


def new_plan(
    model: "MjModel", frame_skip: int, schema: Schema, in_reset: frozenset[str], in_control: frozenset[str]
) -> Plan:
    """The sets are the fields that those functions mention. `control` runs before MuJoCo has worked out anything."""
    varied = tuple(name for name in fields.PARAMETERS if name in in_reset)
    carried = (*fields.MEMORIES, *(name for name in fields.DERIVED if name in in_control), *varied)
    constants = _constants_of(model) if varied else ()
    return Plan(model, frame_skip, schema, varied, constants, carried, _after_steps(model, schema.computed))


def _constants_of(model: "MjModel") -> tuple[str, ...]:
    """The arrays that mj_setConst changes when the masses do. They are found by trying it."""
    mujoco = import_mujoco()
    changed = copy.copy(model)
    rng = np.random.default_rng(0)
    for masses in (changed.body_mass, changed.body_inertia, changed.dof_armature):
        masses *= rng.uniform(1.1, 1.5, masses.shape)
    changed.dof_armature += 0.01
    before = {name: array.copy() for name, array in arrays_of(changed).items() if array.dtype == np.float64}
    mujoco.mj_setConst(changed, mujoco.MjData(changed))
    return tuple(name for name, array in before.items() if array.tobytes() != getattr(changed, name).tobytes())


def _after_steps(model: "MjModel", mentioned: frozenset[str]) -> tuple[str, ...]:
    """mj_step leaves poses, velocities and sensors as they were before its last integration."""
    mujoco = import_mujoco()
    forces = ("mj_rnePostConstraint",) if mentioned.intersection(fields.CONTACTS) else ()
    early = model.sensor_type[model.sensor_needstage < int(mujoco.mjtStage.mjSTAGE_ACC)]
    sensors = [mujoco.mjtSensor(kind).name for kind in early] if "sensordata" in mentioned else []
    if not all(map(_PLAIN_SENSORS.fullmatch, sensors)):
        return (*forces, "mj_step1")
    if sensors or mentioned.intersection(fields.VELOCITIES):
        return (*forces, "mj_kinematics", "mj_comPos", "mj_comVel", *(("mj_sensorPos", "mj_sensorVel") * bool(sensors)))
    return (*forces, *(("mj_kinematics", "mj_comPos") * bool(mentioned.intersection(fields.POSES))))


def starting_state(plan: Plan, keyframe: int | None, own_state: np.ndarray) -> np.ndarray:
    mujoco = import_mujoco()
    model = plan.model
    data = mujoco.MjData(model)
    if keyframe is not None:
        mujoco.mj_resetDataKeyframe(model, data, keyframe)
    physical = np.zeros(state_size(model))
    mujoco.mj_getState(model, data, physical, mujoco.mjtState.mjSTATE_INTEGRATION)
    arrays = _new_arrays(plan, model, data) | {"state": own_state}
    return np.concatenate([physical, *(array.ravel() for array in _carried(plan, model, arrays))])


def _new_arrays(plan: Plan, model: "MjModel", data: "MjData") -> dict[str, np.ndarray]:
    known = plan.schema.fields
    return fields.new_arrays(model, data, known["state"].shape[0], known["action"].shape[0])


def _carried(plan: Plan, model: "MjModel", arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    return [*(arrays[name] for name in plan.carried), *(getattr(model, name) for name in plan.constants)]


def _limits(name: str, nominal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest values that MuJoCo can use, or that a checkpoint can hold."""
    ceilings = np.full(nominal.shape, np.finfo(np.float64).max if name == "state" else _LARGEST)
    if name in ("body_mass", "body_inertia"):
        return np.where(nominal > 0, np.finfo(np.float64).tiny, 0), ceilings
    return np.zeros(nominal.shape) if name in fields.NONNEGATIVE else -ceilings, ceilings


class Simulation:
    """Serves one slot. Episodes move between simulations, each with its own masses and friction in its state."""

    def __init__(self, plan: Plan, slot: Slot) -> None:
        mujoco = import_mujoco()
        model = copy.copy(plan.model) if plan.varied else plan.model
        data = mujoco.MjData(model)
        mentioned = plan.schema.computed
        self.schema = plan.schema
        self.stream = slot.stream
        self.arrays = arrays = _new_arrays(plan, model, data)
        arrays["dt"][()] = plan.frame_skip * model.opt.timestep
        written = (*(name for name in (*fields.INPUTS, "state") if name in mentioned), *plan.varied)
        self.limits = {name: _limits(name, arrays[name]) for name in written}
        functions = bind() | ({} if plan.varied else {"mj_setConst": 0})
        forward = ("mj_forward", "mj_rnePostConstraint")
        stages = {"forward": forward, "after_steps": plan.after_steps}
        spans: dict[str, list[tuple[np.ndarray | None, ...]]] = {
            "carried": [(array, None, None) for array in _carried(plan, model, arrays)],
            "checked": [(arrays[name], *limits) for name, limits in self.limits.items()],
            "motion": [(arrays[name], *_limits(name, arrays[name])) for name in ("qpos", "qvel")],
        }
        unread = [
            *(() if mentioned.intersection(fields.VELOCITIES) else fields.VELOCITIES),
            *{"contact_force"} - mentioned,
        ]
        self.physics = mujoco_physics.Physics(
            model,
            data,
            functions,
            {name: [functions[stage] for stage in listed] for name, listed in stages.items()},
            spans,
            arrays | dict.fromkeys(unread) | {"whole_state": slot.state, "next_action": slot.action},
            {
                "signature": int(mujoco.mjtState.mjSTATE_INTEGRATION),
                "frame_skip": plan.frame_skip,
                "state_size": state_size(model),
            },
        )
        header = (mujoco_physics.OPERATE_ADDRESS, self.physics.address, slot.stream.ctypes.data)
        self.table = np.array([*header, *(arrays[name].ctypes.data for name in self.schema.fields)], np.uint64)
