"""A small MujocoEnv that reads and writes a little of everything."""

import numpy as np

import fastrl

XML = """
<mujoco>
  <option timestep="0.005"/>
  <worldbody>
    <light pos="0 0 2"/>
    <camera name="above" pos="0 0 2"/>
    <geom name="floor" type="plane" size="2 2 1" friction="0.7"/>
    <body name="cart" pos="0 0 0.05">
      <freejoint name="free"/>
      <geom name="hull" type="box" size="0.15 0.1 0.05" friction="0.5" rgba="1 0 0 1"/>
      <site name="skin" type="box" size="0.16 0.11 0.06" rgba="0 0 0 0"/>
      <body name="arm" pos="0 0 0.1">
        <joint name="shoulder" axis="0 1 0" range="-80 80" damping="0.1"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.3" size="0.03"/>
        <site name="tip" pos="0 0 0.3"/>
      </body>
    </body>
    <body name="target" mocap="true" pos="0.5 0 0.3"><geom size="0.02" contype="0" conaffinity="0"/></body>
  </worldbody>
  <actuator>
    <motor site="skin" gear="60 0 0 0 0 0" ctrlrange="-1 1"/>
    <general name="servo" joint="shoulder" dyntype="filter" dynprm="0.02" gear="3" ctrlrange="-2 1"/>
  </actuator>
  <sensor>
    <touch name="touch" site="skin"/>
    <gyro name="gyro" site="tip"/>
    <!-- more -->
  </sensor>
  <keyframe><key name="bent" qpos="0 0 0.05 1 0 0 0 0.5"/></keyframe>
</mujoco>
"""


def reset(sim):
    sim.joint("shoulder").qpos += sim.rng.uniform(-0.1, 0.1)
    sim.body("target").mocap_pos[0] = sim.site("tip").xpos[0] + 0.2
    sim.joint("shoulder").armature = sim.rng.uniform(0.0, 0.05)


def control(sim):
    sim.ctrl[0] = sim.action[0]
    sim.actuator("servo").ctrl = sim.action[1] - 1e-3 * sim.sensor("touch")[0] - sim.site("tip").xpos[0]
    sim.body("cart").xfrc_applied[1] = 2.0


def sensed(sim):
    return sim.qpos, sim.qvel, sim.sensordata, sim.previous_action, sim.time


def hidden(sim):
    arm = sim.body("arm")
    heights = [sim.body(name).xpos[2] for name in ("cart", "arm")]
    return sim.body_mass, sim.geom(1).friction, arm.linvel, arm.angvel, sim.body("cart").contact_force, heights


def gap(sim):
    return sim.site("tip").xpos[0] - sim.body("target").xpos[0]


def reward(sim):
    sim.state[0] += sim.dt
    return sim.state[0] - abs(gap(sim))


def robot(xml=XML, **changes):
    arguments = {
        "reset": reset,
        "control": control,
        "observe": {"sensed": sensed, "hidden": hidden},
        "reward": reward,
        "terminated": lambda sim: sim.qpos[7] < -1.2,
        "info": {"is_success": lambda sim: np.abs(gap(sim)) < 0.1, "gap": gap},
        "state": [3.0],
        "frame_skip": 3,
        "mass_scale": (0.5, 2),
        "friction_scale": (0.5, 1.5),
        "keyframe": "bent",
        "max_episode_steps": 30,
    }
    return fastrl.MujocoEnv(xml, **arguments | changes)


fastrl.register("Robot-v0", robot)
