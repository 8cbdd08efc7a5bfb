"""One MujocoEnv behind Gymnasium's interface, with pictures."""

import copy
import importlib
from typing import TYPE_CHECKING, cast

import numpy as np

from fastrl._base import checks
from fastrl.envs.compiled_vector import CompiledSingleEnv
from fastrl.envs.mujoco.library import import_mujoco
from fastrl.envs.mujoco.models import state_size
from fastrl.envs.mujoco.own_model import MujocoEnv
from fastrl.envs.spaces import Action, Info, Observation, Options

if TYPE_CHECKING:
    from mujoco import MjModel

_MODES = ("rgb_array", "human")
_CAMERA = {"azimuth": 110.0, "elevation": -15.0}
_DISTANCE = 2.2  # times the model's extent


class RenderedEnv(CompiledSingleEnv):
    def __init__(self, env: MujocoEnv, render_mode: str) -> None:
        self.render_mode = checks.choice("render_mode", render_mode, _MODES)
        super().__init__(env)
        mujoco = import_mujoco()
        self.model = cast("MjModel", copy.copy(env.model))
        self.data = mujoco.MjData(self.model)
        self.metadata = {"render_modes": list(_MODES), "render_fps": 1 / (self.model.opt.timestep * env.frame_skip)}
        buffer = self.model.vis.global_
        buffer.offwidth = max(buffer.offwidth, env.width)
        buffer.offheight = max(buffer.offheight, env.height)
        # A robot that can travel is followed. One that is bolted down is not.
        kinds = mujoco.mjtJoint
        travelling = np.isin(self.model.jnt_type[:1], (int(kinds.mjJNT_FREE), int(kinds.mjJNT_SLIDE))).any()
        self._followed = self.model.body_rootid[self.model.jnt_bodyid[0]] if travelling else None
        self._lookat = self.model.stat.center.copy()
        view = {**_CAMERA, "distance": _DISTANCE * self.model.stat.extent, "lookat": self._lookat}
        renderer = importlib.import_module("gymnasium.envs.mujoco.mujoco_rendering").MujocoRenderer
        self.mujoco_renderer = renderer(self.model, self.data, view, env.width, env.height, camera_name=env.camera)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> tuple[Observation, Info]:
        result = super().reset(seed=seed, options=options)
        if self.render_mode == "human":
            self.render()
        return result

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        result = super().step(action)
        if self.render_mode == "human":
            self.render()
        return result

    def render(self) -> np.ndarray | None:
        mujoco = import_mujoco()
        state = self._vector.states[0, : state_size(self.model)]
        mujoco.mj_setState(self.model, self.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        mujoco.mj_fwdKinematics(self.model, self.data)
        if self._followed is not None:
            viewer = self.mujoco_renderer.viewer  # The first picture makes it.
            lookat = viewer.cam.lookat if viewer else self._lookat
            lookat[:2] = self.data.subtree_com[self._followed, :2]
        return self.mujoco_renderer.render(self.render_mode)

    def close(self) -> None:
        self.mujoco_renderer.close()
