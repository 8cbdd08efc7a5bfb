"""Gymnasium's CartPole and Pendulum without their velocities, for the learning rows that need memory."""

import gymnasium


def showing(env_id, entries):
    env = gymnasium.make(env_id).unwrapped
    whole = env.observation_space
    space = gymnasium.spaces.Box(whole.low[entries], whole.high[entries])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[entries], space)


gymnasium.register("CartPoleNoVelocity-v1", lambda: showing("CartPole-v1", [0, 2]), max_episode_steps=500)
gymnasium.register("PendulumNoVelocity-v1", lambda: showing("Pendulum-v1", [0, 1]), max_episode_steps=200)
