"""A MuJoCo task of Gymnasium's, on its own model or another, as a compiled environment.

Another model may have other sizes, such as a further joint, or be another quadruped in Ant-v5 with `main_body`. One on
which Gymnasium's task cannot run is refused. Observations pass through float32, but `make_vec` returns them as float64,
as the space says. An unstable step ends the episode with its last good observation.

A checkpoint finds its model at the path as it was given, or where the file was when the run began. Periodic evaluations
keep the model that the run loaded.
"""

import dataclasses
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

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
from fastrl.envs.mujoco.library import COST_PER_FRAME, UNSTABLE_MESSAGE, NoTwinError, bind, import_mujoco
from fastrl.envs.mujoco.models import digest_of, sleeps, state_size, with_usable_xml_file
from fastrl.envs.mujoco.tasks import TASKS, Task, noisy_start

if TYPE_CHECKING:
    from gymnasium.envs.mujoco import MujocoEnv as Original
    from mujoco import MjModel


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
    if name in ("main_body", "default_camera_config", "xml_file"):
        return value
    return checks.real(name, float(value) if isinstance(value, bool) else value)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MujocoTwin(EnvDefinition):
    model: "MjModel"
    task: Task
    options: types.SimpleNamespace
    model_digest: str | None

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
    options = {name: each.default for name, each in parameters.items() if name != "kwargs"}
    for name in sorted(kwargs.keys() - options.keys()):
        raise NoTwinError(f"the compiled task does not take {name}")
    options |= {name: _as_default(name, value, options[name]) for name, value in kwargs.items()}
    kwargs = with_usable_xml_file(kwargs)
    own_model = options["xml_file"] != parameters["xml_file"].default
    with _made(original, kwargs) as env:
        if own_model:
            _require_fitting(env)
        twin = MujocoTwin(
            model=env.model,
            task=TASKS[entry_point],
            options=types.SimpleNamespace(**options),
            model_digest=digest_of(env.model) if own_model else None,
            initial_state=np.zeros(state_size(env.model) + 1),
            observation_space=cast(gymnasium.spaces.Box, env.observation_space),
            action_space=env.action_space,
            max_episode_steps=max_episode_steps,
        )
        try:
            terms = twin.task(env.model, env.data, twin.options).terms
        except LookupError as error:
            raise ValueError(f"env_kwargs name a body that the model lacks: {error}") from None
    if any(term.role == mujoco_step.HEALTHY and not term.values.size for term in terms):
        raise ValueError(f"the xml_file {env.fullpath} does not fit {original.__name__}: it has too few joints")
    shown = sum(term.values.size for term in terms if term.role <= mujoco_step.COSINE)
    if env.observation_space.shape != (shown,) or any(term.values.dtype != np.float64 for term in terms):
        raise NoTwinError("this version of Gymnasium or MuJoCo has other observations than the compiled task")
    return twin


def _made(original: Callable[..., "Original"], kwargs: Mapping[str, object]) -> "Original":
    try:
        return original(**kwargs)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the xml_file {kwargs.get('xml_file')}: {error}") from None


def _require_fitting(env: "Original") -> None:
    """The terms take the joints, sites and bodies that Gymnasium's code does. So where that runs, they exist."""
    start = f"the xml_file {env.fullpath} does not fit {type(env).__name__}"
    try:
        env.reset(seed=0)
        observation = env.step(np.zeros(env.model.nu))[0]
    except (LookupError, ValueError) as error:
        raise ValueError(f"{start}, which raised {type(error).__name__}: {error}") from error
    if observation.shape != env.observation_space.shape:
        raise ValueError(
            f"{start}, whose observations must have the shape {env.observation_space.shape} and would have"
            f" {observation.shape}; fastrl.MujocoEnv takes any model"
        )
    if sleeps(env.model):
        raise NoTwinError("MuJoCo cannot store the state of a model whose bodies may sleep")
    if not env.model.actuator_ctrlrange.any(axis=1).all():
        message = f"an actuator in {env.fullpath} has no ctrlrange, so Gymnasium holds its action at 0"
        warnings.warn(message, stacklevel=2)


class MujocoProgram:
    """Gives each slot a simulator. The model is shared, and an environment's state moves between simulators."""

    address = mujoco_step.CALL_ADDRESS

    def __init__(self, twin: MujocoTwin) -> None:
        self._twin = twin
        self._simulators: dict[int, mujoco_step.Simulator] = {}
        self.step_cost = COST_PER_FRAME * twin.options.frame_skip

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
        }
        start = rules.start or noisy_start(model, twin.options.reset_noise_scale, twin.options.reset_noise_scale)
        shown = np.zeros(len(slot.observation))
        simulator = mujoco_step.Simulator(addresses, numbers, rules.terms, start, shown, owners=(model, data))
        slot.scratch[1:2].view(np.uint64)[0] = simulator.address
        self._simulators[id(slot.scratch)] = simulator
        weakref.finalize(slot.scratch, self._simulators.pop, id(slot.scratch))

    def report(self, slot: Slot) -> None:
        if self._simulators[id(slot.scratch)].take_unstable_steps():
            warnings.warn(UNSTABLE_MESSAGE, stacklevel=2)

    def failure(self, operation: str, where: str, slot: Slot) -> EnvError:
        return EnvError(f"MuJoCo failed in a {operation} of {where}: {self._simulators[id(slot.scratch)].message}")
