"""The options of DQN, DDPG and TD3.

The memories that a recurrent replay stores make no difference on a cue that counts for 40 steps, because a cell that
learns to hold it for 4 steps often holds it for all. Over seeds 100 to 119, both arms average only about 0.7. Neither
learns a cue that is first asked for more than `sequence_length` steps later, since no gradient reaches it.
"""

import functools
import math
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

import fastrl
from bench.ideas.idea import Idea, final_return, task
from tests.tasks.off_policy import chain, push_along
from tests.tasks.perception import late_cue

RECURRENT = {"recurrent": "gru", "recurrent_size": 16, "hidden": (16,), "value_hidden": (32,), "activation": "tanh"}
RECURRENT |= {"num_envs": 4, "learning_starts": 500, "gradient_steps": 16, "learning_rate": 0.003, "gamma": 0.9}
LASTING_STEPS = 40


def _lasting_reset(state, obs, rng):
    state[0] = 2 * rng.integers(0, 2) - 1
    obs[0] = state[0]


def _lasting_step(state, action, obs, rng):
    obs[0] = 0
    return action[0] * state[0] / LASTING_STEPS, False


@functools.cache
def lasting_cue():
    """Shows -1 or 1 at the start alone, and every step pays for that sign. The best return is 1."""
    return task(_lasting_reset, _lasting_step, [0], 1, 1, LASTING_STEPS)


def cue_return(seed, make_env, forgetful=False, **settings):
    """The mean over checks at 5/8 to 8/8 of the run. A `forgetful` replay hands out empty memories."""
    env = make_env()
    agent = fastrl.TD3(env, seed=seed, threads=1, **RECURRENT | settings)
    if forgetful:
        sample = agent.replay.buffer.sample

        def without_memories(*arguments, **keywords):
            drawn = sample(*arguments, **keywords)
            return drawn | {"memories": np.zeros_like(drawn["memories"])}

        agent.replay.buffer.sample = without_memories
    eighth = agent.settings.total_steps // 8
    agent.learn(4 * eighth)
    return np.mean([fastrl.evaluate(agent.learn(eighth).policy, env, episodes=200).mean for _ in range(4)])


def _target_reset(state, obs, rng):
    for i in range(len(obs)):
        obs[i] = rng.uniform(-1.0, 1.0)


def _ripple(obs):
    return math.sin(6 * obs[0] + 5 * obs[1]) * math.cos(4 * obs[2] - 5 * obs[3])


def _aim_step(state, action, obs, rng):
    return -abs(action[0] - _ripple(obs)), True


def _windfall_step(state, action, obs, rng):
    return 10 * _ripple(obs) - abs(action[0] - obs[0] / 2), True


def knows_the_action(observation):
    return [_ripple(observation)], 0.0


def knows_the_value(observation):
    return [0.0], 10 * _ripple(observation)


def knows_nothing(observation):
    return [0.0], 0.0


def guided_error(step, expert, seed):
    """The mean distance from the best action. There is no imitation loss, so the expert is only an input."""
    env = task(_target_reset, step, [0], 4, 1, 1)
    settings = {"imitation_coef": 0.0, "action_noise_std": 0.3, "num_envs": 8, "total_steps": 4000}
    agent = fastrl.DDPG(env, expert=expert, seed=seed, threads=1, **settings).learn()
    seen = np.random.default_rng(seed).uniform(-1, 1, (1000, 4))
    best = [_ripple(each) for each in seen] if step is _aim_step else seen[:, 0] / 2
    return np.abs(agent.policy.act(seen)[:, 0] - best).mean()


PLAYERS = 4
TEAM_STEPS = 25
TEAM = {"hidden": (16, 16), "value_hidden": (64, 64), "gamma": 0.8, "action_noise_std": 0.3, "gradient_steps": 16}
TEAM |= {"preset": "plain"}


def _team_reset(state, obs, rng):
    for i in range(PLAYERS):
        obs[i] = rng.uniform(-1.0, 1.0)


def _team_step(state, action, obs, rng):
    reward = 0.0
    for i in range(PLAYERS):
        obs[i] = min(max(obs[i] + 0.3 * action[i] + rng.normal(0.0, 0.2), -2.0), 2.0)
        reward -= abs(obs[i])
    return reward, False


@functools.cache
def team():
    """Each player holds a drifting point of its own at 0, and sees only that. All share the sum of the costs."""
    return task(_team_reset, _team_step, [0], PLAYERS, PLAYERS, TEAM_STEPS)


class OneSeat(gymnasium.Env):
    """The team's task for one player. The others act by their latest `policies`, with their training noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, seat, policies):
        self.seat = seat
        self.policies = policies
        self.envs = fastrl.make_vec(team(), 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.envs.reset(seed=int(self.np_random.integers(2**31)))[0][0]
        return self.seen[self.seat, None], {}

    def step(self, action):
        actions = np.concatenate(
            [policy.act(own) for policy, own in zip(self.policies, self.seen[:, None], strict=True)]
        )
        actions = (actions + self.np_random.normal(0, TEAM["action_noise_std"], PLAYERS)).clip(-1, 1)
        actions[self.seat] = action[0]
        (self.seen,), (reward,), _, (truncated,), _ = self.envs.step(actions[None])
        return self.seen[self.seat, None], reward, False, truncated, {}


def team_return(act, seed):
    envs = fastrl.make_vec(team(), 200)
    seen, _ = envs.reset(seed=seed)
    total = 0
    for _ in range(TEAM_STEPS):
        seen, rewards, *_ = envs.step(act(seen))
        total += rewards.mean()
    return total


def joint_critic(seed, steps):
    hidden = tuple(PLAYERS * units for units in TEAM["hidden"])
    agent = fastrl.DDPG(team(), players=PLAYERS, seed=seed, threads=1, total_steps=steps, **TEAM | {"hidden": hidden})
    return team_return(agent.learn().policy.act, seed)


def own_critics(seed, steps):
    """Each player is a DDPG of its own, with as many steps and updates as the team above. They learn in turn."""
    policies = []
    agents = [
        fastrl.DDPG(OneSeat(seat, policies), seed=PLAYERS * seed + seat, threads=1, total_steps=steps, **TEAM)
        for seat in range(PLAYERS)
    ]
    policies += [agent.policy for agent in agents]
    while agents[0].steps < steps:
        for seat, agent in enumerate(agents):
            policies[seat] = agent.learn(256).policy
    return team_return(lambda seen: np.hstack([each.act(seen[:, i, None]) for i, each in enumerate(policies)]), seed)


def q_return(seed, **settings):
    """Of the policy that follows Q, which never sees the feedback: the mean over checks every 2,048 steps."""
    agent = fastrl.DQN("MountainCar-v0", seed=seed, threads=1, total_steps=20_480, **settings)
    returns = []
    for _ in range(10):
        agent.learn(2048).rl_importance = 1
        returns.append(fastrl.evaluate(agent.policy, "MountainCar-v0", episodes=20, seed=seed).mean)
        agent.rl_importance = None
    return np.mean(returns)


_late = partial(cue_return, make_env=late_cue, sequence_length=6, total_steps=4000)
_far = partial(cue_return, make_env=lasting_cue, sequence_length=4, burn_in=2, total_steps=8000)
_chain = partial(
    final_return, "DQN", partial(chain, 60), hidden=(16, 16), total_steps=40_000, train_every=128, learning_rate=1e-3
)
_ERROR = "distance from the best action"
IDEAS = {
    "memory": Idea(
        _late,
        partial(final_return, "TD3", late_cue, total_steps=4000, gamma=0.9),
        "No recurrent cell",
        "Cue at step 5, question at 6, `sequence_length=6`: return",
    ),
    "memory-stored": Idea(
        _far,
        partial(_far, forgetful=True),
        "Windows start empty",
        "A cue that counts for 40 steps, `sequence_length=4`: return",
    ),
    "parameter-noise": Idea(
        partial(_chain, param_noise=True, param_noise_target=0.05, param_noise_adapt_every=4),
        _chain,
        "Epsilon-greedy",
        "Chain: return",
    ),
    "expert-action": Idea(
        partial(guided_error, _aim_step, knows_the_action),
        partial(guided_error, _aim_step, knows_nothing),
        "The input is 0",
        f"Rippled target: {_ERROR}",
        lower_is_better=True,
    ),
    "expert-value": Idea(
        partial(guided_error, _windfall_step, knows_the_value),
        partial(guided_error, _windfall_step, knows_nothing),
        "The input is 0",
        f"Rippled reward: {_ERROR}",
        lower_is_better=True,
    ),
    "players": Idea(
        partial(joint_critic, steps=4096), partial(own_critics, steps=4096), "A critic for each player", "Team: return"
    ),
    "feedback": Idea(
        partial(q_return, feedback=push_along),
        q_return,
        "Plain DQN",
        "MountainCar-v0: mean return of Q's policy over a run",
    ),
}
