<!-- A dog of 6 kg. Each leg has a hip and a knee, whose servos take an angle relative to the standing pose. -->
<mujoco model="dog">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual><headlight ambient="0.35 0.35 0.35"/></visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.5 0.65 0.85" rgb2="0.9 0.93 1" width="64" height="64"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.45 0.5 0.45" rgb2="0.6 0.65 0.6" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <default>
    <geom contype="0" conaffinity="0" friction="0.8" rgba="0.25 0.25 0.3 1"/>
    <joint axis="0 1 0" range="-0.9 0.9" damping="0.1" armature="0.01"/>
    <position kp="20" kv="0.5" ctrlrange="-0.6 0.6" forcerange="-8 8"/>
    <default class="thigh">
      <geom type="capsule" fromto="0 0 0 -0.09 0 -0.13" size="0.022" mass="0.3"/>
    </default>
    <default class="shin">
      <geom type="capsule" fromto="0 0 0 0.09 0 -0.13" size="0.016" mass="0.15" contype="1"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" material="tiles" rgba="1 1 1 1" conaffinity="1"/>
    <body name="torso" pos="0 0 0.28">
      <light mode="trackcom" pos="0 -0.5 2" dir="0 0.25 -1" cutoff="60" exponent="1"/>
      <freejoint/>
      <site name="imu"/>
      <geom type="box" size="0.22 0.08 0.04" mass="4" contype="1" rgba="0.9 0.55 0.15 1"/>
      <geom type="box" pos="0.25 0 0.05" size="0.05 0.04 0.03" mass="0.2" rgba="0.9 0.55 0.15 1"/>
      <body name="front_left_thigh" pos="0.18 0.11 0">
        <joint name="front_left_hip"/>
        <geom class="thigh"/>
        <body name="front_left_shin" pos="-0.09 0 -0.13">
          <joint name="front_left_knee"/>
          <geom class="shin"/>
          <site name="front_left" pos="0.09 0 -0.13"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.18 -0.11 0">
        <joint name="front_right_hip"/>
        <geom class="thigh"/>
        <body name="front_right_shin" pos="-0.09 0 -0.13">
          <joint name="front_right_knee"/>
          <geom class="shin"/>
          <site name="front_right" pos="0.09 0 -0.13"/>
        </body>
      </body>
      <body name="rear_left_thigh" pos="-0.18 0.11 0">
        <joint name="rear_left_hip"/>
        <geom class="thigh"/>
        <body name="rear_left_shin" pos="-0.09 0 -0.13">
          <joint name="rear_left_knee"/>
          <geom class="shin"/>
          <site name="rear_left" pos="0.09 0 -0.13"/>
        </body>
      </body>
      <body name="rear_right_thigh" pos="-0.18 -0.11 0">
        <joint name="rear_right_hip"/>
        <geom class="thigh"/>
        <body name="rear_right_shin" pos="-0.09 0 -0.13">
          <joint name="rear_right_knee"/>
          <geom class="shin"/>
          <site name="rear_right" pos="0.09 0 -0.13"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_hip"/>
    <position joint="front_left_knee"/>
    <position joint="front_right_hip"/>
    <position joint="front_right_knee"/>
    <position joint="rear_left_hip"/>
    <position joint="rear_left_knee"/>
    <position joint="rear_right_hip"/>
    <position joint="rear_right_knee"/>
  </actuator>
  <sensor>
    <gyro name="gyro" site="imu"/>
    <framequat name="orientation" objtype="site" objname="imu"/>
  </sensor>
</mujoco>
