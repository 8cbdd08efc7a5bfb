"""A MuJoCo task of Gymnasium's, on its own model, as a compiled environment."""

import dataclasses
import inspect
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from fastrl._base import checks
from fastrl._base.errors import EnvError
from fastrl._base.extras import how_to_install
from fastrl._base.values import as_array, truth
from fastrl._ext import mujoco_step
from fastrl._ext.env_calls import Slot
from fastrl.envs.compiled import EnvDefinition
from fastrl.envs.mujoco.library import NoTwinError, bind, import_mujoco
from fastrl.envs.mujoco.tasks import TASKS, Task

if TYPE_CHECKING:
    from mujoco import MjModel

# The smallest tasks take about this many multiplications' time for each call of mj_step.
_COST_PER_FRAME = 200_000


def _as_default(name: str, value: object, default: object) -> object:
    """A keyword argument, checked to be the kind of thing that its default is."""
    if isinstance(default, bool):
        return truth(name, value)
    if isinstance(default, tuple):
        pair = as_array(value)
        if pair is None or pair.shape != (2,) or pair.dtype.kind not in "iuf" or not pair[0] <= pair[1]:
            raise ValueError(f"{name} must be a pair (low, high), got {value!r}")
        return pair.tolist()
    if name == "frame_skip":
        return checks.integer(name, value, 1, 10_000)
    if name in ("main_body", "default_camera_config"):
        return value
    return checks.real(name, float(value) if isinstance(value, bool) else value)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MujocoTwin(EnvDefinition):
    model: "MjModel"
    task: Task
    options: types.SimpleNamespace

    def _program(self) -> "MujocoProgram":
        return MujocoProgram(self)


def mujoco_twin(entry_point: str, kwargs: Mapping[str, object], max_episode_steps: int) -> MujocoTwin:
    """Raises NoTwinError where only Gymnasium's environment can be the task."""
    try:
        original: Any = load_env_creator(entry_point)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise ValueError(f"MuJoCo tasks need the mujoco extra: {how_to_install('mujoco')} ({error})") from None
    bind()
    parameters = inspect.signature(original).parameters
    options = {name: each.default for name, each in parameters.items() if name not in ("xml_file", "kwargs")}
    for name in sorted(kwargs.keys() - options.keys()):
        raise NoTwinError(f"the compiled task does not take {name}")
    options |= {name: _as_default(name, value, options[name]) for name, value in kwargs.items()}
    with original(**kwargs) as env:
        twin = MujocoTwin(
            model=env.model,
            task=TASKS[entry_point],
            options=types.SimpleNamespace(**options),
            initial_state=np.zeros(_state_size(env.model) + 1),
            observation_space=env.observation_space,
            action_space=env.action_space,
            max_episode_steps=max_episode_steps,
        )
        try:
            terms = twin.task(env.model, env.data, twin.options).terms
        except LookupError as error:
            raise ValueError(f"env_kwargs name a body that the model lacks: {error}") from None
    shown = sum(term.values.size for term in terms if term.role <= mujoco_step.COSINE)
    if env.observation_space.shape != (shown,) or any(term.values.dtype != np.float64 for term in terms):
        raise NoTwinError("this version of Gymnasium or MuJoCo has other observations than the compiled task")
    return twin


def _state_size(model: "MjModel") -> int:
    mujoco = import_mujoco()
    return mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION)


class MujocoProgram:
    """Gives each slot a simulator. The model is shared, and an environment's state moves between simulators."""

    address = mujoco_step.CALL_ADDRESS

    def __init__(self, twin: MujocoTwin) -> None:
        self._twin = twin
        self._simulators: dict[int, mujoco_step.Simulator] = {}
        self.step_cost = _COST_PER_FRAME * twin.options.frame_skip

    def equip(self, slot: Slot) -> None:
        mujoco = import_mujoco()
        twin = self._twin
        model = self._twin.model
        data = mujoco.MjData(model)
        rules = twin.task(model, data, twin.options)
        counts = data.warning.number
        kinds = mujoco.mjtWarning
        alarms = (kinds.mjWARN_BADQPOS, kinds.mjWARN_BADQVEL, kinds.mjWARN_BADQACC)
        addresses = {
            **bind(),
            **({} if rules.reads_contact_forces else {"mj_rnePostConstraint": 0}),
            **{name: getattr(data, name).ctypes.data for name in ("qpos", "qvel", "ctrl")},
            "model": model._address,
            "data": data._address,
            "alarms": [counts[int(alarm) :].ctypes.data for alarm in alarms],
        }
        numbers = {
            **rules._asdict(),
            **{name: getattr(model, name) for name in ("nq", "nv", "nu")},
            "state_size": len(slot.state) - 1,
            "signature": int(mujoco.mjtState.mjSTATE_INTEGRATION),
            "frame_skip": twin.options.frame_skip,
            "reset_noise": twin.options.reset_noise_scale,
        }
        shown = np.zeros(len(slot.observation))
        simulator = mujoco_step.Simulator(addresses, numbers, rules.terms, shown, owners=(model, data))
        slot.scratch[1:2].view(np.uint64)[0] = simulator.address
        self._simulators[id(slot.scratch)] = simulator
        weakref.finalize(slot.scratch, self._simulators.pop, id(slot.scratch))

    def report(self, slot: Slot) -> None:
        if self._simulators[id(slot.scratch)].take_unstable_steps():
            warnings.warn("the MuJoCo simulation became unstable, which ended its episode", stacklevel=2)

    def failure(self, operation: str, where: str, slot: Slot) -> EnvError:
        return EnvError(f"MuJoCo failed in a {operation} of {where}: {self._simulators[id(slot.scratch)].message}")
