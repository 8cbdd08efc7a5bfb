"""Each Numba kernel beside its NumPy reference, with one thread for the kernel, at two sizes ten times apart."""

from functools import partial

import numpy as np

import fastrl
from fastrl._ext.rollout import Population
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.engines import open_engine
from tests.references import kernels as reference

SIZES = (3, 64, 64, 1)
STEPS = 200


def pendulum(num_envs=1, **arguments):
    engine = open_engine(EnvSource("Pendulum-v1"), num_envs, seed=0, threads=1)
    return engine, fastrl.Policy(*engine.spaces, hidden=SIZES[1:-1], activation="tanh", **arguments)


class _Kernel:
    """`compiled` and `plain` each prepare the same work, and return the call that does it."""

    param_names = ("implementation", "size")

    def setup_cache(self):
        """Fill Numba's cache in a process of its own, so that the compiler counts in no peak of memory."""
        for kernel in _Kernel.__subclasses__():
            kernel().setup("fastrl", 1)

    setup_cache.timeout = 600

    def setup(self, implementation, size):
        self.call = (self.compiled if implementation == "fastrl" else self.plain)(np.random.default_rng(0), size)
        self.call()

    def time_call(self, *_):
        self.call()

    def peakmem_call(self, *_):
        self.call()


class Forward(_Kernel):
    """A network's outputs for `size` observations."""

    params = (["fastrl", "numpy"], [1_000, 10_000])

    def compiled(self, rng, size):
        actor = actor_of(pendulum()[1])
        return partial(actor.spec.predict, actor.weights, actor.scaling, rng.random((size, 3), np.float32), 1)

    def plain(self, rng, size):
        return partial(reference.forward, pendulum()[1].weights, SIZES, "tanh", rng.random((size, 3), np.float32))


class Act(_Kernel):
    """Clipped actions for `size` observations, with the checks of `Policy.act`."""

    params = (["fastrl", "numpy"], [10, 100])

    def compiled(self, rng, size):
        return partial(pendulum()[1].act, rng.random((size, 3), np.float32))

    def plain(self, rng, size):
        weights, observations = pendulum()[1].weights, rng.random((size, 3), np.float32)
        return lambda: np.clip(reference.forward(weights, SIZES, "tanh", observations), -2, 2)


class StepEnvs(_Kernel):
    """One step of `size` pendulums."""

    params = (["fastrl", "numpy"], [1_000, 10_000])

    def compiled(self, rng, size):
        envs = fastrl.make_vec("Pendulum-v1", size)
        envs.reset(seed=0)
        return partial(envs.step, rng.uniform(-2, 2, (size, 1)))

    def plain(self, rng, size):
        state = rng.uniform(-2, 2, (3, size))
        return lambda: reference.pendulum_observe(*reference.pendulum_step(*state)[:2])


class Collect(_Kernel):
    """200 steps of `size` pendulums under one Gaussian policy."""

    params = (["fastrl", "numpy"], [8, 80])

    def compiled(self, rng, size):
        engine, policy = pendulum(size, initial_log_std=0)
        return partial(engine.collect, actor_of(policy), STEPS)

    def plain(self, rng, size):
        return partial(
            reference.collect_pendulum, pendulum(initial_log_std=0)[1].weights, SIZES, "tanh", size, STEPS, rng
        )


class Play(_Kernel):
    """An episode of 200 steps for each of `size` perturbed policies."""

    params = (["fastrl", "numpy"], [100, 1_000])

    def population(self, rng, size):
        weights, table = pendulum()[1].weights, fastrl.NoiseTable(1_000_000)
        offsets, sigmas = table.sample_offsets(rng, size, len(weights)), np.full(size, 0.1, np.float32)
        streams = rng.bit_generator.random_raw((size, 2))
        return Population(weights, table.noise, offsets, sigmas, streams, np.zeros(size, bool))

    def compiled(self, rng, size):
        engine, policy = pendulum()
        return partial(engine.play, actor_of(policy), self.population(rng, size), False)

    def plain(self, rng, size):
        center, noise, offsets, sigmas, streams = self.population(rng, size)[:5]

        def play():
            members = center + sigmas[:, None] * np.stack([noise[start : start + len(center)] for start in offsets])
            return reference.play_pendulum(members, SIZES, "tanh", streams[:, 0], STEPS)

        return play
