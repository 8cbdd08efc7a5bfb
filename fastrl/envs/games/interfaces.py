"""The one reader of PettingZoo's parallel and turn-based interfaces."""

import abc
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastrl._base.values import number, truth
from fastrl.envs.games.agents import Roster, checked_names, concerning
from fastrl.envs.several_agents import takes_turns
from fastrl.envs.spaces import Action, Info, Observation, numeric

_RESULTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


class Report(NamedTuple):
    """What a game says of one agent. It is over when no agent `acts`."""

    agent: int  # its place in the roster
    observation: Observation | None
    reward: float
    terminated: bool
    truncated: bool
    info: Info
    acts: bool


def _roster_of(env: Any) -> Roster:
    if not hasattr(env, "possible_agents"):
        raise ValueError("the environment needs possible_agents, the list of all the agents that may take part")
    agents = checked_names("possible_agents", env.possible_agents)
    both = [tuple(map(method, env.possible_agents)) for method in (env.observation_space, env.action_space)]
    for kind, given in zip(("observation", "action"), both, strict=True):
        for agent, space in zip(agents, given, strict=True):
            if not isinstance(space, Space):
                raise TypeError(f"the {kind} space of agent {agent!r:.80} is no Gymnasium space: {space!r:.80}")
    return Roster(agents, both[0], both[1], takes_turns(env))


def _info(info: object) -> Info:
    if isinstance(info, Mapping):
        return dict(info)
    if info is not None:
        warnings.warn(f"an agent's info is not read: it is a {type(info).__name__}, not a dict", stacklevel=2)
    return {}


class Game(abc.ABC):
    """One PettingZoo environment."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.roster = _roster_of(env)
        self._names = list(env.possible_agents)
        self._places = {name: place for place, name in enumerate(self._names)}

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[Report]: ...

    @abc.abstractmethod
    def step(self, actions: Mapping[int, Action]) -> list[Report]:
        """There is an action for each agent that was last reported to act."""

    def state_space(self) -> Space | None:
        """None if the environment has no `state()`. Asking begins a game."""
        self.reset(0)
        layers = self.env, getattr(self.env, "unwrapped", self.env)
        if not all(callable(getattr(layer, "state", None)) for layer in layers):  # It may be the name of a variable.
            return None
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        except AttributeError as error:
            if error.name == "metadata":  # PettingZoo's own state() looks there for the words of its refusal.
                return None
            raise
        if state is None:
            return None
        declared = getattr(self.env, "state_space", None)
        if isinstance(declared, Space):
            return declared
        return spaces.Box(-np.inf, np.inf, numeric("state(), where there is no state_space,", state).shape)

    def _place_of(self, name: object) -> int:
        if name not in self._places:
            raise ValueError(
                f"the environment has the agent {name!r:.80}, which is not among its possible_agents"
                f" {reprlib.repr(self.roster.agents)}"
            )
        return self._places[name]

    def _present(self) -> set[int]:
        return set(map(self._place_of, self.env.agents))

    def _report(self, place: int, said: Sequence[Any], may_act: bool) -> Report:
        observation, reward, terminated, truncated, info = said
        try:
            ends = truth("terminated", terminated), truth("truncated", truncated)
            return Report(place, observation, number("reward", reward), *ends, _info(info), may_act and not any(ends))
        except ValueError:
            with concerning(self.roster.agents[place]):
                raise

    def _with_ending(self, report: Report) -> Report:
        """For an agent that is gone."""
        if report.terminated or report.truncated:
            return report
        warnings.warn(
            f"agent {self.roster.agents[report.agent]!r:.80} left env.agents without a termination or a truncation;"
            " it counts as terminated",
            stacklevel=2,
        )
        return report._replace(terminated=True)


def _dicts(method: str, result: object) -> Sequence[Mapping]:
    names = _RESULTS[method]
    is_whole = isinstance(result, tuple | list) and len(result) == len(names)
    if not (is_whole and all(isinstance(part, Mapping) for part in result)):  # type: ignore[attr-defined]
        raise ValueError(
            f"the environment's {method} must return ({', '.join(names)}), each a dict by agent,"
            f" but it returned {reprlib.repr(result)}"
        )
    return result  # type: ignore[return-value]


class ParallelGame(Game):
    def reset(self, seed: int | None) -> list[Report]:
        observations, infos = _dicts("reset", self.env.reset(seed=seed))
        names = [(place, self._names[place]) for place in sorted(self._present())]
        return [self._report(i, (observations.get(name), 0, False, False, infos.get(name)), True) for i, name in names]

    def step(self, actions: Mapping[int, Action]) -> list[Report]:
        result = self.env.step({self._names[place]: action for place, action in actions.items()})
        observations, rewards, terminations, truncations, infos = _dicts("step", result)
        present = self._present()
        reports = []
        for place, name in enumerate(self._names):
            has_acted = place in actions
            if has_acted and name not in rewards:
                warnings.warn(f"step gave no reward to agent {name!r:.80}, which had acted; it gets 0", stacklevel=2)
            if not (has_acted or place in present or name in rewards):
                continue
            ends = terminations.get(name, False), truncations.get(name, False)
            said = observations.get(name), rewards.get(name, 0), *ends, infos.get(name)
            report = self._report(place, said, place in present)
            if not has_acted:  # It is yet to join, or has left before.
                report = report._replace(terminated=False, truncated=False)
            reports.append(self._with_ending(report) if has_acted and not report.acts else report)
        return reports


class TurnBasedGame(Game):
    """An agent's rewards come when it is next selected, as `last()` sums them."""

    def reset(self, seed: int | None) -> list[Report]:
        self.env.reset(seed=seed)
        self._playing: set[int] = set()
        reports = self._until_a_move()
        self._opening_reward = sum(report.reward for report in reports if report.acts)
        return reports

    def step(self, actions: Mapping[int, Action]) -> list[Report]:
        ((mover, action),) = actions.items()
        self.env.step(action)
        reports = self._until_a_move()
        if self._opening_reward:  # What the first player had before its first move, such as an ante.
            reports.append(Report(mover, None, self._opening_reward, False, False, {}, False))
            self._opening_reward = 0.0
        return reports

    def _until_a_move(self) -> list[Report]:
        """Takes the last steps of agents that are done."""
        env = self.env
        reports: list[Report] = []
        done: set[int] = set()
        while True:
            present = self._present()
            reports += map(self._vanished, sorted(self._playing - present - done))
            self._playing = present
            if not present:
                return reports
            place = self._place_of(env.agent_selection)
            if place in done or place not in present:
                raise ValueError(
                    f"agent {self.roster.agents[place]!r:.80} is selected although it is done;"
                    " step(None) must remove it from env.agents, as _was_dead_step does"
                )
            reports.append(self._report(place, env.last(), True))
            if reports[-1].acts:
                return reports
            done.add(place)
            env.step(None)

    def _vanished(self, place: int) -> Report:
        """An agent that was removed without a last turn. A loser must still learn of its loss."""
        env = self.env
        name = self._names[place]
        ends = env.terminations.get(name, False), env.truncations.get(name, False)
        return self._with_ending(
            self._report(place, (None, env.rewards.get(name, 0), *ends, env.infos.get(name)), False)
        )


def game_of(env: object) -> Game:
    return TurnBasedGame(env) if takes_turns(env) else ParallelGame(env)
