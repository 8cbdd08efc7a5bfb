"""An environment of your own at full speed: push a puck to the origin, against a gusty wind."""

import math

from gymnasium import spaces

import fastrl

DT = 0.1


def reset(state, obs, rng):  # The state is x, y, their rates, and the strength of the wind.
    for axis in range(2):
        obs[axis] = state[axis] = rng.uniform(-1.0, 1.0)


def step(state, action, obs, rng):
    for axis in range(2):
        state[2 + axis] += DT * (action[axis] + rng.normal(0.0, state[4]))
        state[axis] += DT * state[2 + axis]
        obs[axis], obs[2 + axis] = state[axis], state[2 + axis]
    return -math.hypot(state[0], state[1]), False  # The reward, and whether the episode has terminated.


def puck(wind=0.2):
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, 0, 0, wind],
        observation_space=spaces.Box(-math.inf, math.inf, (4,)),
        action_space=spaces.Box(-1, 1, (2,)),
        max_episode_steps=100,
    )


# With an id, saved files can name the environment: fastrl train ppo compiled_env:Puck-v0
fastrl.register("Puck-v0", puck)

if __name__ == "__main__":
    agent = fastrl.ES("Puck-v0", env_kwargs={"wind": 0.1})
    before = fastrl.evaluate(agent.policy, puck(wind=0.1))
    agent.learn(1_000_000, progress=True)
    after = fastrl.evaluate(agent.policy, puck(wind=0.1))
    print(f"return {before.mean:.1f} before training, {after.mean:.1f} after")
