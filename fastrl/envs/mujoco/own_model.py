"""A user's own MuJoCo model as a compiled environment."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space, spaces

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.paths import FilePath
from fastrl._ext.env_calls import Slot
from fastrl.envs.compiled import EnvDefinition, layout_for
from fastrl.envs.masks import MASK_KEY
from fastrl.envs.mujoco import fields, functions
from fastrl.envs.mujoco.functions import NOTHING, NUMBER, NUMBERS, TRUTH, Functions, Role, SimFunction, fields_mentioned
from fastrl.envs.mujoco.library import NoTwinError, bind, import_mujoco
from fastrl.envs.mujoco.models import digest_of, loaded, sleeps
from fastrl.envs.mujoco.program import Output, RobotProgram
from fastrl.envs.mujoco.rehearsal import MistakeError, Rehearsal
from fastrl.envs.mujoco.simulation import Plan, new_plan, starting_state
from fastrl.envs.spaces import ActionCodec, choices_of, has_parts, numeric
from fastrl.envs.user_functions import defined_at, python_function

if TYPE_CHECKING:
    from mujoco import MjModel, MjSpec

MAX_PICTURE_SIDE = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class MujocoEnv(EnvDefinition):
    """An environment made of your own MuJoCo model and short functions of `sim`, which fastrl compiles with Numba.

    It works wherever a `CompiledEnv` does. `model` is the path of an MJCF file, MJCF text, an MjModel or an MjSpec. A
    model with sleeping enabled is refused, because MuJoCo cannot store which bodies sleep.

    **An episode** starts from the model's own pose, or from the `keyframe` of that name. Each body's mass and inertia
    are multiplied by a factor drawn from the range `mass_scale`, and all friction by one factor from `friction_scale`.
    Then `reset(sim)` may change the start.

    **A step** runs `control(sim)`, which by default copies the action to `sim.ctrl`, and then `frame_skip` steps of
    physics. After that, `reward(sim)` returns a number and `terminated(sim)` returns True or False. An unstable
    simulation ends the episode with a warning. Contacts that MuJoCo drops for lack of memory also get a warning.

    **Observations** are made after every reset and step. `observe(sim)` returns a number, an array or a tuple of these,
    which are joined. A dict of such functions makes a Dict observation. `info` is a dict of functions whose numbers are
    logged, such as "is_success". One named "action_mask" returns a flag for each choice. `compute_reward` and
    `compute_terminated` are as in `CompiledEnv`.

    **The spaces** are by default an unbounded Box of the size that `observe` returns, and the actuators' `ctrlrange`.
    With a `control` function, the action space may also be discrete, a Dict or a Tuple.

    **Pictures** have `width` by `height` pixels. They come from the model's `camera` of that name, or else from one
    that follows the robot.

    **`sim`** has these arrays, under MuJoCo's names wherever it has one:

    - Any function can write `qpos`, `qvel`, `act`, `ctrl`, `qfrc_applied`, `xfrc_applied`, `mocap_pos` and
      `mocap_quat`. It can also write `state`, which holds numbers of your own and starts each episode as the `state`
      given here.
    - `reset` can also write `body_mass`, `body_inertia`, `geom_friction`, `pair_friction`, `dof_damping`,
      `dof_armature`, `dof_frictionloss`, `actuator_gainprm`, `actuator_biasprm` and `gravity`. Such a change lasts for
      one episode, and makes each thread keep its own copy of the model. MuJoCo's derived constants follow the change,
      but setting a mass does not change the inertia.
    - The poses are `xpos`, `xquat`, `xmat`, `xipos`, `subtree_com`, `site_xpos`, `site_xmat`, `geom_xpos` and
      `geom_xmat`. The velocities of bodies, in the world's axes, are `linvel` and `angvel`.
    - The forces and accelerations are `contact_force`, `cfrc_ext`, `qacc`, `qfrc_actuator` and `actuator_force`.
      `contact_force` sums the forces on a body from contacts and from connect or weld constraints. To measure the
      contact between two given things, add a `<contact>` sensor to the model.
    - `sensordata` has the sensors' readings. The constants are `qpos0`, `jnt_range`, `actuator_ctrlrange` and `dt`.
    - `time` is the episode's time, and `rng` is as in `CompiledEnv`. `action` is the action that is being taken or was
      just taken, and `previous_action` is the one before it. Both start at 0, and have parts if the space does.

    An element is found by its name or its number, as in `sim.body("foot").xpos`, and has its number as `id`:

    - `body` has `xpos`, `xquat`, `xmat`, `xipos`, `subtree_com`, `linvel`, `angvel`, `contact_force`, `cfrc_ext`,
      `xfrc_applied`, `mocap_pos`, `mocap_quat`, `mass` and `inertia`.
    - `joint` has `qpos`, `qvel`, `qacc`, `qfrc_applied`, `qfrc_actuator`, `qpos0`, `range`, `damping`, `armature` and
      `frictionloss`.
    - `actuator` has `ctrl`, `act`, `force`, `ctrlrange`, `gainprm` and `biasprm`.
    - `geom` has `xpos`, `xmat` and `friction`, and `site` has `xpos` and `xmat`.
    - `sensor` returns the array of readings itself.

    Poses, velocities and their sensors are up to date after a step, whereas `mj_step` leaves them one physics step
    behind. Forces, accelerations and their sensors are those of the last physics step. If a function changes `qpos` and
    then reads poses, it must call `sim.forward()` in between.

    fastrl computes and stores only the fields that your functions mention. If you edit the model, or edit the functions
    so that an episode stores other fields, `fastrl.load` warns and starts new episodes.
    """

    model: "FilePath | MjModel | MjSpec"
    _: dataclasses.KW_ONLY
    observe: SimFunction | Mapping[str, SimFunction]
    reward: SimFunction
    terminated: SimFunction | None = None
    reset: SimFunction | None = None
    control: SimFunction | None = None
    info: Mapping[str, SimFunction] | None = None
    state: Sequence[float] | np.ndarray = ()
    frame_skip: int = 1
    mass_scale: tuple[float, float] | None = None
    friction_scale: tuple[float, float] | None = None
    keyframe: str | None = None
    camera: str | None = None
    width: int = 480
    height: int = 480
    observation_space: Space = None  # type: ignore[assignment]  # These two are filled in.
    action_space: Space = None  # type: ignore[assignment]
    max_episode_steps: int = 1000
    initial_state: np.ndarray = dataclasses.field(init=False, repr=False)
    info_keys: Sequence[str] = dataclasses.field(init=False, repr=False)
    _plan: Plan = dataclasses.field(init=False, repr=False)
    _functions: Functions = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        roles = _functions_of(self)
        state = numeric("state", self.state).astype(np.float64)
        if state.ndim != 1 or not np.isfinite(state).all():
            raise ValueError(f"state must be a flat list of finite numbers, got {self.state!r:.80}")
        frame_skip = checks.integer("frame_skip", self.frame_skip, 1, 10_000)
        for name in ("width", "height"):
            checks.integer(name, getattr(self, name), 1, MAX_PICTURE_SIDE)
        model = _usable(loaded(self.model))
        keyframe = _index_of("keyframe", self.keyframe, [model.key(i).name for i in range(model.nkey)])
        _index_of("camera", self.camera, [model.camera(i).name for i in range(model.ncam)])
        action_space = _action_space(model, self.action_space, self.control is not None)
        action = _first_action(action_space)

        arrays = fields.new_arrays(model, import_mujoco().MjData(model), len(state), len(action))
        schema = fields.schema_of(model, arrays, fields_mentioned(*roles.each), action_space)
        plan = new_plan(model, frame_skip, schema, fields_mentioned(*roles.resets), fields_mentioned(roles.control))
        initial_state = starting_state(plan, keyframe, state)
        sizes = _measured(plan, roles, initial_state, action)
        resolved = {
            "model": model,
            "state": frozen(state, np.float64),
            "action_space": action_space,
            "observation_space": _observation_space(roles, sizes, self.observation_space),
            "initial_state": initial_state,
            "info_keys": tuple(roles.logged),
            "model_digest": digest_of(model, repr((plan.carried, len(state), len(action)))),
            "_plan": plan,
            "_functions": roles,
        }
        for name, value in resolved.items():
            object.__setattr__(self, name, value)
        super().__post_init__()
        for role, _, start, stop in self._outputs():
            if sizes[role.title] != stop - start:
                raise ValueError(
                    f"{role.title} {defined_at(role.function)} returned {sizes[role.title]} numbers, where its space"
                    f" needs {stop - start}"
                )

    def _outputs(self) -> list[Output]:
        layout = layout_for(self)
        space = self.observation_space
        outputs = []
        start = 0
        for key, part in space.items() if isinstance(space, spaces.Dict) else [("", space)]:
            outputs.append(Output(self._functions.observed[key], False, start, start + spaces.flatdim(part)))
            start = outputs[-1].stop
        for column, key in enumerate(layout.logged, layout.logged_columns.start):
            outputs.append(Output(self._functions.logged[key], True, column, column + 1))
        if layout.gives_mask:
            mask = layout.given_mask_columns
            outputs.append(Output(self._functions.logged[MASK_KEY], True, mask.start, mask.stop))
        return outputs

    def _program(self) -> RobotProgram:
        return RobotProgram(self._plan, self._functions, self._outputs(), layout_for(self))


def _role(title: str, function: object, returns: str) -> Role:
    if not hasattr(function, "__code__") or hasattr(function, "__self__"):
        raise TypeError(f"{title} must be a plain function of sim, got {function!r:.80}")
    plain = python_function(function)
    signature = inspect.signature(plain, follow_wrapped=False)
    try:
        signature.bind("sim")
    except TypeError:
        raise TypeError(
            f"{title} {defined_at(plain)} takes {signature}, but is given sim alone, which has action, rng and state"
        ) from None
    return Role(title, plain, returns)


def _named_roles(name: str, given: object, returns: Callable[[str], str]) -> dict[str, Role]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) and key for key in given):
        raise TypeError(f"{name} must be a dict of functions by name, got {given!r:.80}")
    return {key: _role(f"{name}[{key!r}]", function, returns(key)) for key, function in given.items()}


def _scale(name: str, pair: object, may_be_zero: bool) -> tuple[float, float]:
    factors = numeric(name, pair)
    if factors.shape != (2,) or not 0 <= factors[0] <= factors[1] < math.inf or not (may_be_zero or factors[0]):
        raise ValueError(f"{name} must be a pair of positive factors (low, high) such as (0.8, 1.2), got {pair!r:.80}")
    return float(factors[0]), float(factors[1])


def _functions_of(env: MujocoEnv) -> Functions:
    resets = []
    if env.mass_scale is not None:
        resets.append(Role("mass_scale", functions.mass_scaler(*_scale("mass_scale", env.mass_scale, False)), NOTHING))
    if env.friction_scale is not None:
        scaler = functions.friction_scaler(*_scale("friction_scale", env.friction_scale, True))
        resets.append(Role("friction_scale", scaler, NOTHING))
    if isinstance(env.observe, Mapping) and env.observe:
        observed = _named_roles("observe", env.observe, lambda _: NUMBERS)
    else:
        observed = {"": _role("observe", env.observe, NUMBERS)}
    return Functions(
        resets=(*resets, _role("reset", functions.do_nothing if env.reset is None else env.reset, NOTHING)),
        control=_role("control", functions.drive_actuators if env.control is None else env.control, NOTHING),
        reward=_role("reward", env.reward, NUMBER),
        terminated=_role("terminated", functions.never if env.terminated is None else env.terminated, TRUTH),
        observed=observed,
        logged=_named_roles("info", env.info or {}, lambda key: NUMBERS if key == MASK_KEY else NUMBER),
    )


def _usable(model: "MjModel") -> "MjModel":
    try:
        bind()
    except NoTwinError as error:
        raise ValueError(f"a MujocoEnv cannot run, since {error}") from None
    if sleeps(model):
        raise ValueError('the model has <flag sleep="enable"/>, but MuJoCo cannot store which bodies sleep; remove it')
    return model


def _index_of(name: str, value: str | None, names: list[str]) -> int | None:
    if value is not None and not any(names):
        raise ValueError(f"{name} is {value!r:.80}, but the model has no {name} with a name")
    return None if value is None else names.index(checks.choice(name, value, filter(None, names)))


def _action_space(model: "MjModel", given: Space | None, has_control: bool) -> Space:
    if not model.nu and (given is None or not has_control):
        raise ValueError("the model has no actuator; add one, or pass action_space and a control that applies forces")
    if given is not None:
        ActionCodec(given)
        if not has_control and not (isinstance(given, spaces.Box) and math.prod(given.shape) == model.nu):
            raise ValueError(f"action_space is {given}, which needs a control function to set the {model.nu} controls")
        return given
    low, high = model.actuator_ctrlrange.astype(np.float32).T
    for control in np.flatnonzero(~(low < high)):
        actuator = np.searchsorted(model.actuator_ctrladr, control, "right") - 1
        raise ValueError(
            f"the actuator {model.actuator(actuator).name or actuator} has no ctrlrange; give it one, or pass"
            " action_space"
        )
    return spaces.Box(low, high)


def _first_action(space: Space) -> np.ndarray:
    if has_parts(space):
        return np.concatenate([_first_action(leaf.space) for leaf in ActionCodec(space).leaves])
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros(space.shape), space.low, space.high).ravel()
    return choices_of(space)[1].astype(np.float64).ravel()


def _measured(plan: Plan, roles: Functions, initial_state: np.ndarray, action: np.ndarray) -> dict[str, int]:
    """The length of each function's result in a reset and a step, which also brings out most mistakes."""
    nothing = np.zeros(0)
    slot = Slot(initial_state.copy(), action, nothing, seeds.streams(np.random.default_rng(0), 1), nothing, nothing)
    rehearsal = Rehearsal(plan, roles, slot, {})
    try:
        rehearsal.reset()
        rehearsal.step()
    except MistakeError as mistake:
        raise mistake.kind(str(mistake)) from mistake.__cause__
    return rehearsal.sizes


def _observation_space(roles: Functions, sizes: Mapping[str, int], given: Space | None) -> Space:
    for role in roles.observed.values():
        if not sizes[role.title]:
            raise ValueError(f"{role.title} {defined_at(role.function)} returned no numbers")
    parts = {key: spaces.Box(-np.inf, np.inf, (sizes[role.title],)) for key, role in roles.observed.items()}
    if given is None:
        return parts[""] if "" in parts else spaces.Dict(list(parts.items()))
    named = given.spaces if isinstance(given, spaces.Dict) else {"": given}
    if named.keys() != parts.keys() or not all(
        isinstance(each, spaces.Box | spaces.MultiBinary) for each in named.values()
    ):
        expected = "a Box" if "" in parts else f"a Dict with a Box for each of {', '.join(parts)}"
        raise ValueError(f"observation_space must be {expected}, as observe gives; got {given}")
    return given
