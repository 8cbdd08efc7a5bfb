"""A robot of your own: a small dog learns to trot at 0.8 m/s, whatever its masses and the floor's friction.

Its policy is a residual network that sees only what a real robot could sense. Its critic also sees what only the
simulator knows, and a loss term keeps its commands smooth.

python legged_robot.py
fastrl video runs/dog --env legged_robot:Dog-v0 --out dog.mp4
"""

import math
from pathlib import Path

import tensorflow as tf

import fastrl

SPEED = 0.8  # m/s
CADENCE = 2 * math.pi * 2.5  # 2.5 strides a second
FEET = (("front_left", 1), ("rear_right", 1), ("front_right", -1), ("rear_left", -1))  # Diagonal ones swing together.


def reset(sim):
    for joint in range(7, len(sim.qpos)):  # The first seven are the torso's position and orientation.
        sim.qpos[joint] += sim.rng.uniform(-0.1, 0.1)


def sensed(sim):
    """What a real robot knows: its encoders, its inertial unit, its last command and its clock."""
    clock = math.sin(CADENCE * sim.time), math.cos(CADENCE * sim.time)
    return sim.qpos[7:], sim.qvel[6:], sim.sensor("gyro"), sim.sensor("orientation"), sim.action, clock


def privileged(sim):
    """What only the simulator knows."""
    torso = sim.body("torso")
    return torso.linvel, torso.xpos[2], sim.geom("floor").friction[0], sim.body_mass[1:]


def speed(sim):
    return sim.body("torso").linvel[0]


def reward(sim):
    torso = sim.body("torso")
    cost = 1.5 * abs(speed(sim) - SPEED)
    cost += 5 * (1 - torso.xmat[8]) + (1 - torso.xmat[0]) + 100 * (torso.xpos[2] - 0.27) ** 2  # Level, straight, tall.
    swing = math.sin(CADENCE * sim.time)
    for foot, side in FEET:
        cost += 8 * abs(sim.site(foot).xpos[2] - 0.016 - 0.06 * max(side * swing, 0))
    return math.exp(-cost)


def has_fallen(sim):
    torso = sim.body("torso")
    return torso.xpos[2] < 0.15 or torso.xmat[8] < 0.7  # xmat[8] is the cosine of its tilt.


dog = fastrl.MujocoEnv(
    Path(__file__).with_suffix(".xml"),
    reset=reset,
    observe={"sensed": sensed, "privileged": privileged},
    reward=reward,
    terminated=has_fallen,
    info={"speed": speed},
    frame_skip=4,
    mass_scale=(0.8, 1.2),
    friction_scale=(0.6, 1.4),
    max_episode_steps=500,
)
fastrl.register("Dog-v0", dog)


def residual(layers, observation):
    x = layers.dense("in", observation, 64)
    for block in ("first", "second"):
        branch = tf.nn.elu(layers.dense(f"{block}_up", layers.layer_norm(f"{block}_norm", x), 64))
        x += layers.dense(f"{block}_down", branch, 64, gain=0.3)
    return tf.tanh(x)


def smoothness(policy, batch):
    """How far the commands move from one step to the next."""
    return tf.reduce_mean(tf.square(policy(batch.next_observations) - policy(batch.observations)), axis=-1)


def new_agent(smoothness_weight=0.3, **settings):
    return fastrl.PPO(
        "Dog-v0",
        network=residual,
        policy_keys=["sensed"],
        value_keys=["sensed", "privileged"],
        loss_terms=[fastrl.LossTerm("smoothness", smoothness, smoothness_weight)],
        learning_rate="linear:3e-4,0",
        log_info=["speed"],
        preset="plain",  # The other settings keep their listed defaults, whatever the number of steps.
        **settings,
    )


if __name__ == "__main__":
    agent = new_agent().learn(1_000_000, out="runs/dog", progress=True)
    print(fastrl.evaluate(agent.policy, dog))
