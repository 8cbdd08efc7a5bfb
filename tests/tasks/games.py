"""Small games with several agents, whose right answers are known."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

import fastrl

PAIR = spaces.Box(-np.inf, np.inf, (2,))


class Parallel(pettingzoo.ParallelEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    possible_agents = ["a", "b"]  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return PAIR

    def action_space(self, agent):
        return spaces.Discrete(3)

    def each(self, value):
        return {agent: value(agent) if callable(value) else value for agent in self.agents}


class Roles(Parallel):
    """All see the same, but each is paid for an action of its own: only an index or separate networks can win."""

    def __init__(self, length=4, render_mode=None):
        self.length = length

    def observe(self, agent):
        return np.array([self.time, self.coin], np.float32)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time, self.coin = list(self.possible_agents), 0, self.rng.random()
        return self.each(self.observe), self.each({})

    def step(self, actions):
        self.time += 1
        rewards = self.each(lambda agent: float(actions[agent] == self.possible_agents.index(agent)))
        is_last = self.time == self.length
        infos = self.each(lambda agent: {"paid": rewards[agent], "is_success": rewards[agent] > 0})
        result = self.each(self.observe), rewards, self.each(False), self.each(is_last), infos
        self.agents = [] if is_last else self.agents
        return result

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


class Shifts(Parallel):
    """Agents come and go by a timetable. Each sees the time and its number, and gets 10 * number + time."""

    possible_agents = ["early", "cut", "late", "never"]  # noqa: RUF012
    HOURS = {"early": (0, 2), "cut": (0, 3), "late": (1, 5)}  # noqa: RUF012

    def observe(self, agent):
        return np.array([self.time, self.possible_agents.index(agent)], np.float32)

    def state(self):
        return np.array([100.0 + self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["cut", "early"]
        return self.each(self.observe), self.each({})

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time += 1
        rewards = self.each(lambda agent: 10 * self.possible_agents.index(agent) + self.time)
        self.agents += [agent for agent, (start, _) in self.HOURS.items() if start == self.time]
        leaves = self.each(lambda agent: self.HOURS[agent][1] == self.time)
        terminated = self.each(lambda agent: leaves[agent] and agent == "early")
        truncated = self.each(lambda agent: leaves[agent] and agent != "early")
        result = self.each(self.observe), rewards, terminated, truncated, self.each({})
        self.agents = [agent for agent in self.agents if not leaves[agent]]
        return result


class Solo(Parallel):
    """A Gymnasium environment as a game of one."""

    possible_agents = ["only"]  # noqa: RUF012

    def __init__(self, env_id):
        self.env = gymnasium.make(env_id)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": each} for each in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["only"])
        self.agents = [] if any(result[2:4]) else self.agents
        return tuple({"only": each} for each in result)


class Script(pettingzoo.AECEnv):
    """Each line of the script is a mover and everybody's rewards. A player sees the time and its number."""

    metadata = {}  # noqa: RUF012

    def __init__(self, script, truncates=False):
        self.script, self.truncates = script, truncates
        self.possible_agents = list(range(len(script[0][1])))

    def observation_space(self, agent):
        return PAIR

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.time, agent], np.float32)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, list(self.possible_agents), self.script[0][0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict(enumerate(self.script[self.time][1]))
        self._accumulate_rewards()
        self.time += 1
        if self.time < len(self.script):
            self.agent_selection = self.script[self.time][0]
        else:
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))


def _show(state, obs, info):
    obs[0] = state[0]
    obs[1] = info["player"]
    for take in range(3):
        info["action_mask"][take] = take < state[0]


def _deal(state, obs, rng, info):
    state[0] = rng.integers(3, 12)
    _show(state, obs, info)


def _take(state, action, obs, rng, info):
    state[0] -= action[0] + 1
    if action[0] < 2:
        info["player"] = state[1] - info["player"]
    _show(state, obs, info)
    return (1.0, True) if state[0] == 0 else (0.125 * action[0], False)


def nim(max_episode_steps=6, player_sum=1):
    """Take one to three stones, for a small reward, and win with the last. Whoever takes three moves again."""
    return fastrl.CompiledGame(
        _deal,
        _take,
        initial_state=[0, player_sum],
        observation_space=PAIR,
        action_space=spaces.Discrete(3),
        max_episode_steps=max_episode_steps,
        info_keys=["action_mask"],
    )


fastrl.register("Nim-v0", nim)
pettingzoo.register("parallel", "Roles-v0", Roles)
