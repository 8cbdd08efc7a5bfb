"""An environment of your own at full speed: push a puck to the origin, against a gusty wind."""

import math

from gymnasium import spaces

import fastrl

DT = 0.1
PLANE = spaces.Box(-math.inf, math.inf, (2,))


def reset(state, obs, rng, info):  # The state is x, y, their rates, and the strength of the wind.
    for axis in range(2):
        obs["position"][axis] = state[axis] = rng.uniform(-1.0, 1.0)


def step(state, action, obs, rng, info):
    for axis in range(2):
        state[2 + axis] += DT * (action[axis] + rng.normal(0.0, state[4]))
        state[axis] += DT * state[2 + axis]
    obs["position"] = state[:2]
    obs["velocity"] = state[2:4]
    distance = math.hypot(state[0], state[1])
    info["is_success"] = distance < 0.1  # Its value at the episode's end counts.
    return -distance, False  # The reward, and whether the episode has terminated.


def puck(wind=0.2):
    return fastrl.CompiledEnv(
        reset,
        step,
        initial_state=[0, 0, 0, 0, wind],
        observation_space=spaces.Dict({"position": PLANE, "velocity": PLANE}),
        action_space=spaces.Box(-1, 1, (2,)),
        max_episode_steps=100,
        info_keys=["is_success"],
    )


# With an id, saved files can name the environment: fastrl train ppo compiled_env:Puck-v0
fastrl.register("Puck-v0", puck)

if __name__ == "__main__":
    agent = fastrl.ES("Puck-v0", env_kwargs={"wind": 0.1})
    before = fastrl.evaluate(agent.policy, puck(wind=0.1))
    agent.learn(1_000_000, progress=True)
    after = fastrl.evaluate(agent.policy, puck(wind=0.1))
    print(f"return {before.mean:.1f} before training, {after.mean:.1f} after")
    print(f"success {before.success_rate:.0%} before training, {after.success_rate:.0%} after")
