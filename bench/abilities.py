"""What memory, sight, mixed actions and task embeddings make possible, over several seeds, as a Markdown table.

    python -m bench.abilities [memory] [pixels] [mixed] [skills]

A score is the deterministic policy's mean return over 200 episodes. The exit status is 1 if a row is missed.

- memory: the task shows a cue, and asks for it five steps later. A policy without memory scores 0.
- pixels: in catch, a paddle must get under a ball in a 10x10 image. In spot, the action must point at that ball. GAIL
  learns catch from 200 episodes, without the reward.
- mixed: in darts, the action is a Dict with masks. A throw pays for a continuous aim near the target, but only with the
  right one of three tools. In the two controls, the task ignores one part of the action.
- skills: TENPO, with a clipped loss, a trust region or memory, must reach four goals and infer which it was given.
"""

import argparse
import functools
import sys

import gymnasium
import numpy as np

import fastrl
from tests.tasks.mixed import darts
from tests.tasks.perception import catch, catch_demonstrations, recall, spot

ON_POLICY = {"rollout_steps": 64, "epochs": 4, "learning_rate": 0.003}
OFF_POLICY = {"num_envs": 4, "learning_starts": 500, "buffer_size": 20_000, "gradient_steps": 16, "gamma": 0.9}
MEMORY = {"hidden": (16,), "recurrent_size": 16, "sequence_length": 12}
SIGHT = {"hidden": (32,), "activation": "relu", "convolutions": "8:4:2"}


def trained(algorithm, env, steps, settings, seed):
    agent = algorithm(env, total_steps=steps, seed=seed, threads=1, preset="plain", **settings).learn()
    return fastrl.evaluate(agent.policy, env, episodes=200, seed=seed).mean


def row(label, low, high, algorithm, env, steps, *settings):
    merged = {name: value for group in settings for name, value in group.items()}
    return f"{algorithm.__name__}, {label}", steps, low, high, functools.partial(trained, algorithm, env, steps, merged)


def memory():
    choice, aim, gru, lstm = recall(), recall(continuous=True), {"recurrent": "gru"}, {"recurrent": "lstm"}
    yield row("feed-forward", -0.25, 0.25, fastrl.PPO, choice, 15_000, MEMORY, ON_POLICY)
    yield row("GRU", 0.9, 1, fastrl.PPO, choice, 15_000, MEMORY, ON_POLICY, gru)
    yield row("LSTM", 0.9, 1, fastrl.TRPO, choice, 15_000, MEMORY, ON_POLICY, lstm)
    yield row("GRU", 0.9, 1, fastrl.REPS, choice, 10_000, MEMORY, gru, {"min_steps": 500})
    off_policy = OFF_POLICY | {"sequence_length": 6, "learning_rate": 0.003, "activation": "tanh"}
    yield row("feed-forward", -0.25, 0.25, fastrl.DDPG, aim, 4000, MEMORY, off_policy)
    yield row("GRU", 0.9, 1, fastrl.DDPG, aim, 4000, MEMORY, off_policy, gru)


def pixels():
    choice = catch()
    yield row("catch", 0.8, 1, fastrl.PPO, choice, 50_000, SIGHT, ON_POLICY)
    yield row("catch", 0.8, 1, fastrl.DQN, choice, 12_000, SIGHT, OFF_POLICY, {"n_step": 3, "learning_rate": 0.003})
    yield row("spot", 0.8, 1, fastrl.DDPG, spot(), 6000, SIGHT, OFF_POLICY, {"action_noise_std": 0.5})
    # Without layer norms, DDPG's and TD3's actors saturate before their critics know where the ball is.
    steady = {"n_step": 3, "layer_norm": True, "value_hidden": (64, 64)}
    noisy = {"action_noise_std": 0.5}
    aim = catch(continuous=True)
    yield row("catch", 0.8, 1, fastrl.DDPG, aim, 30_000, SIGHT, OFF_POLICY, steady, noisy)
    yield row("catch", 0.8, 1, fastrl.TD3, aim, 30_000, SIGHT, OFF_POLICY, steady, noisy)
    yield row("catch", 0.8, 1, fastrl.SAC, aim, 12_000, SIGHT, OFF_POLICY, steady)
    yield row("catch", 0.8, 1, fastrl.GAIL, choice, 300_000, SIGHT, {"demonstrations": catch_demonstrations(200)})


def mixed():
    yield row("the tool is ignored", 0, 0.55, fastrl.PPO, darts("tool"), 100_000)
    yield row("the aim is ignored", 0, 0.45, fastrl.PPO, darts("aim"), 100_000)
    yield row("darts", 0.85, 1, fastrl.PPO, darts(), 100_000)
    yield row("darts", 0.85, 1, fastrl.TRPO, darts(), 100_000)
    yield row("darts", 0.8, 1, fastrl.ES, darts(), 1_000_000, {"hidden": (16,)})


def skills_mastered(settings, seed):
    """The share of episodes, ten for each goal, that reach it and whose inferred latent is nearest to its own."""
    agent, mastered = fastrl.TENPO("MultiGoal-v0", seed=seed, threads=1, **settings).learn(), []
    for task, kwargs in enumerate(agent.settings.tasks):
        env, policy = gymnasium.make("MultiGoal-v0", **kwargs), agent.policy_for(task)
        for episode in range(10):
            path, state, reached, cut = [env.reset(seed=episode)[0]], None, False, False
            while not (reached or cut):
                action, state = policy.step(path[-1], state)
                observation, _, reached, cut, _ = env.step(action)
                path.append(observation)
            nearest = np.linalg.norm(agent.latents - agent.infer(path).mean(axis=0), axis=1).argmin()
            mastered.append(reached and nearest == task)
    return np.mean(mastered)


def skills():
    forms = {
        "clipped": {},
        "trust region": {"loss": "surrogate", "optimizer": "trust_region", "max_kl": 0.02},
        "recurrent": {"recurrent": "gru", "inference_recurrent": "gru", "recurrent_size": 16, "sequence_length": 16},
    }
    steps = fastrl.TENPO("MultiGoal-v0").settings.total_steps
    for label, settings in forms.items():
        yield f"TENPO, {label}", steps, 0.95, 1, functools.partial(skills_mastered, settings)


def report(functions, description, seeds=3):
    groups = {group.__name__: group for group in functions}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="|".join(groups))
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    parser.add_argument("--seeds", type=int, default=seeds)
    options = parser.parse_args()
    if unknown := set(options.groups) - set(groups):
        parser.error(f"unknown group {min(unknown)!r}")
    print("| Task | Learner | Steps | Expected | Score of each seed |\n|---|---|--:|---|---|", flush=True)
    missed = False
    for name in options.groups or groups:
        for label, steps, low, high, score in groups[name]():
            scores = [score(options.first_seed + i) for i in range(options.seeds)]
            met = all(low <= each <= high + 1e-9 for each in scores)
            missed |= not met
            shown = ", ".join(f"{each:.2f}" for each in scores) + ("" if met else ", **missed**")
            print(f"| {name} | {label} | {steps:,} | {low:g} to {high:g} | {shown} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    report([memory, pixels, mixed, skills], __doc__)
