"""What the exploration rewards and PPO's two options achieve, over several seeds, as a Markdown table.

    python -m bench.rewards [novelty] [diversity] [relearning] [adversarial]

Scores are those of deterministic policies. The exit status is 1 if a row is missed.
"""

import functools

import numpy as np

import fastrl
from bench.abilities import report, row
from tests.tasks.exploration import SIDE, field, maze

QUICK = {"epochs": 4, "batch_size": 256, "learning_rate": 1e-3}


def novelty():
    env = maze()
    yield row("maze, plain", 0, 0, fastrl.PPO, env, 200_000, QUICK)
    for kind in ("rnd", "autoencoder"):
        yield row(f"maze, {kind}", 1, 1, fastrl.PPO, env, 200_000, QUICK, {"reward_sources": kind})


def last_cells(policy, env, seed):
    """Where each of 100 episodes of sampled actions ends."""
    envs, rng = fastrl.make_vec(env, 100), np.random.default_rng(seed)
    observations, ended = envs.reset(seed=seed)[0], np.zeros(100, bool)
    while not ended.all():
        observations, _, _, ended, _ = envs.step(policy.act(observations, rng=rng))
    if observations.ndim == 2:
        return observations
    return np.column_stack(np.divmod(observations.reshape(100, -1).argmax(axis=1), SIDE))


def told_apart(env, steps, settings, seed):
    """The share of episodes that end nearest to their own policy's mean end, as measured on other episodes."""
    agent = fastrl.Diverse(env, total_steps=steps, seed=seed, threads=1, rollout_steps=64, **QUICK, **settings).learn()
    ends = np.array([last_cells(policy, env, seed + index) for index, policy in enumerate(agent.policies)])
    nearest = np.linalg.norm(ends[:, 50:, None] - ends[:, :50].mean(axis=1), axis=3).argmin(axis=2)
    return np.mean(nearest == np.arange(len(ends))[:, None])


def diversity():
    vectors, images = field(), field(image=True)
    sight = {"convolutions": "8:3:2", "hidden": (32,), "diversity_convolutions": "8:3:2"}
    forms = [
        ("vectors, diversity_scale=0", 0, 0.6, vectors, {"diversity_scale": 0}),
        ("vectors", 0.9, 1, vectors, {}),
        ("images", 0.9, 1, images, sight),
        ("images, last rewarded frame", 0.9, 1, images, sight | {"diversity_last_rewarded": True}),
    ]
    for label, low, high, env, settings in forms:
        yield f"Diverse, {label}", 150_000, low, high, functools.partial(told_apart, env, 150_000, settings)


@functools.cache
def around_the_hand_over(env, steps, seed):
    """The scores of the teacher's last policy, and of the student one iteration later, before it has ever acted."""
    agent = fastrl.PPO(env, total_steps=steps, relearn_phases=1, relearn_start=steps // 2, seed=seed, threads=1)
    policies = []
    agent.learn(callback=lambda agent, _: policies.append(agent.policy))
    assert [row["handovers"] for row in agent.history[-2:]] == [0, 1]
    return [fastrl.evaluate(policy, env, episodes=200, seed=seed).mean for policy in policies[-2:]]


def relearning():
    def score(env, steps, role, seed):
        return around_the_hand_over(env, steps, seed)[role]

    def lost(env, steps, seed):
        return np.subtract(*around_the_hand_over(env, steps, seed))

    # A random policy scores about 22 and -1,200.
    for env, steps, low, high in (("CartPole-v1", 200_000, 475, 500), ("Pendulum-v1", 600_000, -250, 0)):
        for role, label in enumerate(("teacher", "student")):
            yield f"PPO, {env}, {label}", steps, low, high, functools.partial(score, env, steps, role)
        yield f"PPO, {env}, teacher less student", steps, -np.inf, 5, functools.partial(lost, env, steps)


def adversarial():
    yield row("CartPole-v1", 475, 500, fastrl.PPO, "CartPole-v1", 100_000, {"adversarial_iterations": 5})
    yield row("Pendulum-v1", -200, 0, fastrl.PPO, "Pendulum-v1", 300_000, {"adversarial_iterations": 5})


if __name__ == "__main__":
    report([novelty, diversity, relearning, adversarial], __doc__, seeds=5)
