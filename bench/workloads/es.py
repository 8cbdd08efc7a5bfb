"""ES on Pendulum with 64x64 tanh networks. fastrl runs whole generations; gymnax only their rollouts, under vmap.

Every member has its own weights, so each weight that is loaded serves one multiplication, and the layers wait for the
cache. Playing members side by side hides some of that waiting. Neither prefetching nor low-rank noise helps at this
width. About half of a step is the environment and the action head, even without hidden layers.
"""

import itertools
import time

TARGET = 4
POPULATION, EPISODE_STEPS, GENERATIONS = 1024, 200, 4
SIZES = (3, 64, 64, 1)
GROUP_SIZES = (16, 32, 64, 128, POPULATION)  # of members under one vmap; gymnax gets the fastest


def ours():
    import fastrl

    network = {"hidden": SIZES[1:-1], "activation": "tanh", "normalize_observations": False}
    agent = fastrl.ES("Pendulum-v1", preset=False, population=POPULATION, **network)
    while True:
        agent.learn(GENERATIONS * POPULATION * EPISODE_STEPS)
        yield agent.steps, agent.updates


def theirs():
    import gymnax
    import jax
    import jax.numpy as jnp

    env, parameters = gymnax.make("Pendulum-v1")

    def episode(layers, key):
        def step(carry, key):
            x, state = carry
            for weights, biases in layers[:-1]:
                x = jnp.tanh(x @ weights + biases)
            observation, state, reward, _, _ = env.step_env(key, state, x @ layers[-1][0] + layers[-1][1], parameters)
            return (observation, state), reward

        return jax.lax.scan(step, env.reset(key, parameters), jax.random.split(key, EPISODE_STEPS))[1]

    def in_groups_of(size):
        return jax.jit(lambda *members: jax.lax.map(lambda member: episode(*member), members, batch_size=size))

    def seconds(play):
        started = time.perf_counter()
        jax.block_until_ready(play(members, jax.random.split(next(keys), POPULATION)))
        return time.perf_counter() - started

    keys = (jax.random.PRNGKey(seed) for seed in itertools.count())
    members = [
        [0.1 * jax.random.normal(next(keys), (POPULATION, *shape)) for shape in ((inputs, outputs), (outputs,))]
        for inputs, outputs in itertools.pairwise(SIZES)
    ]
    # One vmap over all members is slow, since their weights leave the cache at every step.
    play = min(map(in_groups_of, GROUP_SIZES), key=lambda play: min(seconds(play) for _ in range(4)))
    steps = generations = 0
    while True:
        for _ in range(GENERATIONS):
            steps += jax.block_until_ready(play(members, jax.random.split(next(keys), POPULATION))).size
            generations += 1
        yield steps, generations


PEERS = {"gymnax": theirs}
