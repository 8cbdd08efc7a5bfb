"""What GAIL, InfoGAIL and HGAIL can imitate, each over several seeds and without the environment's reward.

    python bench/imitation.py                 # all
    python bench/imitation.py modes --seeds 3

The exit status is 1 if more than a fifth of a check's seeds fail.

No check uses cloning, and the figures are from seeds 0 to 4. `modes_sharp` uses the settings in SHARP, with which the
recognition model also recognises all of the expert's steps. In `switches` the code switches in every episode, and in
`from_scratch` it does so in 29% to 91% of them.
"""

import argparse
import functools
import sys

import numpy as np
from gymnasium import spaces

import fastrl

STEPS, SPEED = 40, 0.05
# For InfoGAIL. A linear recognition model cannot let a code mean one mode here and the other there.
SHARP = {"recognition_hidden": (), "recognition_scale": 0.5, "gradient_penalty_coef": 0.01, "gamma": 0.9}


def _reset(state, obs, rng):
    obs[0] = state[0] = rng.uniform(-0.1, 0.1)
    obs[1] = state[1] = rng.uniform(-0.5, 0.5)


def _step(state, action, obs, rng):
    for axis in range(2):
        state[axis] += SPEED * action[axis]
        obs[axis] = state[axis]
    return 0.0, False


@functools.cache
def plane():
    """A point whose velocity is the action."""
    observations, actions = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (2,))
    return fastrl.CompiledEnv(
        _reset,
        _step,
        initial_state=[0, 0],
        observation_space=observations,
        action_space=actions,
        max_episode_steps=STEPS,
    )


def walks(climb, episodes=100):
    """Demonstrations that go right, and up by `climb(episode, step, x)`, with a little noise."""
    rng, observations, actions = np.random.default_rng(0), [], []
    for episode in range(episodes):
        position = rng.uniform([-0.1, -0.5], [0.1, 0.5])
        for step in range(STEPS):
            observations.append(position)
            actions.append(np.clip(rng.normal([0.7, climb(episode, step, position[0])], 0.1), -1, 1))
            position = position + SPEED * actions[-1]
    return fastrl.Demonstrations(observations, actions, lengths=[STEPS] * episodes)


def two_modes():
    return walks(lambda episode, step, x: 0.7 if episode % 2 else -0.7)


def zigzags():
    climbs = np.random.default_rng(1).choice([-0.7, 0.7], (100, STEPS // 10))
    return walks(lambda episode, step, x: climbs[episode, step // 10])


def up_then_down():
    return walks(lambda episode, step, x: 0.7 if x < 0.7 else -0.7)


def linear(env, weights, biases):
    vector = fastrl.make_vec(env, 1)
    policy = fastrl.Policy(vector.single_observation_space, vector.single_action_space, hidden=())
    return policy.with_weights(np.concatenate([np.ravel(weights), biases]))


def last_rows(demos):
    return demos.observations[demos.lengths.cumsum() - 1]


def leaves_the_track(seed, **settings):
    """CartPole pays for lasting 500 steps. This expert keeps the pole up but drives off the right end."""
    push = np.array([0, 1.0, 10, 2])
    expert = linear("CartPole-v1", np.column_stack([0 * push, push]), [0, -1.2])
    demos = fastrl.record_demonstrations(expert, "CartPole-v1")
    agent = fastrl.GAIL("CartPole-v1", demonstrations=demos, seed=seed, threads=1, preset=False, **settings)
    played = fastrl.record_demonstrations(agent.learn(200_000).policy, "CartPole-v1", seed=1)
    share, length, wanted = np.mean(last_rows(played)[:, 0] > 2.3), played.lengths.mean(), demos.lengths.mean()
    text = f"{share:.0%} of episodes leave at the right, after {length:.0f} steps (expert {wanted:.0f})"
    return share >= 0.9 and abs(length / wanted - 1) < 0.2, text


def spins(seed):
    """Pendulum pays for standing still at the top. This expert spins it anticlockwise as fast as it goes."""
    pump = fastrl.record_demonstrations(linear("Pendulum-v1", [0, 0, 4.0], [0]), "Pendulum-v1", episodes=200)
    kept = np.repeat(last_rows(pump)[:, 2] > 0, 200)
    demos = fastrl.Demonstrations(pump.observations[kept], pump.actions[kept], lengths=[200] * (kept.sum() // 200))
    agent = fastrl.GAIL("Pendulum-v1", demonstrations=demos, seed=seed, threads=1, preset=False).learn(200_000)
    played = fastrl.record_demonstrations(agent.policy, "Pendulum-v1", seed=1)
    speed, wanted = (each.observations[:, 2].reshape(-1, 200)[:, 100:].mean() for each in (played, demos))
    return speed > 0.9 * wanted, f"turns at {speed:.1f} rad/s (expert {wanted:.1f}), return {played.returns.mean():.0f}"


def on_the_plane(algorithm, demos, seed, **settings):
    return algorithm(plane(), demonstrations=demos, seed=seed, threads=1, num_envs=32, rollout_steps=64, **settings)


def modes(seed, **settings):
    """Half of the expert's episodes go up and half go down, without labels."""
    demos = two_modes()
    agent = on_the_plane(fastrl.InfoGAIL, demos, seed, **settings).learn(300_000)
    played = [fastrl.record_demonstrations(agent.policy.with_code(code), plane()) for code in (0, 1)]
    climbs = [each.actions[:, 1].mean() for each in played]
    guesses = agent.recognize(demos.observations, demos.actions).argmax(axis=1)
    right = np.mean((guesses == np.argmax(climbs)) == np.repeat(np.arange(100) % 2 == 1, STEPS))
    text = (
        f"the codes climb at {climbs[0]:+.2f} and {climbs[1]:+.2f} (expert +-0.70); {right:.0%} of its steps recognised"
    )
    return np.allclose(sorted(climbs), [-0.7, 0.7], atol=0.15) and right >= 0.95, text


def _turns(policy):
    """The climbs before and after the turn, and the share of episodes in which the code differs between the two."""
    played = fastrl.record_demonstrations(policy, plane())
    observations, climbs = played.observations.reshape(-1, STEPS, 2), played.actions[:, 1].reshape(-1, STEPS)
    before, after = climbs[:, :15].mean(), climbs[:, -15:].mean()
    switched = np.mean(policy.levels[1].act(observations[:, 5]) != policy.levels[1].act(observations[:, -5]))
    return [before, after], switched, f"climbs at {before:+.2f}, then {after:+.2f}; {switched:.0%} switch code"


def switches(seed):
    """The expert climbs at +0.7, then at -0.7. The lowest level is frozen, so only the code can turn it.

    That level is InfoGAIL's, from an expert that changes mode at random, so that both codes work at any position.
    """
    skills = on_the_plane(fastrl.InfoGAIL, zigzags(), seed, code_interval=10, **SHARP).learn(250_000).policy
    agent = on_the_plane(fastrl.HGAIL, up_then_down(), seed, initial_policy=skills, level_ends=(0, 1000))
    climbs, switched, text = _turns(agent.learn(60_000).policy)
    return np.allclose(climbs, [0.7, -0.7], atol=0.15) and switched >= 0.9, text


def from_scratch(seed):
    """The same expert, with both levels learning from the start. The lowest can then also turn by itself."""
    climbs, _, text = _turns(on_the_plane(fastrl.HGAIL, up_then_down(), seed).learn(300_000).policy)
    return np.allclose(climbs, [0.7, -0.7], atol=0.15), text


CHECKS = {
    "leaves_the_track": leaves_the_track,
    "leaves_the_track_wasserstein_ppo": functools.partial(leaves_the_track, critic="wasserstein", learner="ppo"),
    "spins": spins,
    "modes": modes,
    "modes_sharp": functools.partial(modes, **SHARP),
    "switches": switches,
    "from_scratch": from_scratch,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CHECKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0, help="reported figures use 0; tune on others")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"no check is named {unknown.pop()!r}")
    missed = False
    for name in options.names or CHECKS:
        failures = 0
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            passed, text = CHECKS[name](seed)
            failures += not passed
            print(f"{name}, seed {seed}: {text}{'' if passed else ': FAILED'}", flush=True)
        missed |= 5 * failures > options.seeds
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
