"""Who plays in a game, and the flat arrays that hold what they see."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import Space

AgentName = str | int
MAX_AGENTS = 1024


def checked_names(what: str, names: object) -> tuple[AgentName, ...]:
    """As Python's own text and integers, which files can hold."""
    listed = names.tolist() if isinstance(names, np.ndarray) else names
    if not isinstance(listed, list | tuple | range) or not listed:
        raise ValueError(f"{what} must be a list of one or more agents, got {reprlib.repr(names)}")
    if len(listed) > MAX_AGENTS:
        raise ValueError(f"{what} has {len(listed):,} agents, over the limit of {MAX_AGENTS:,}")
    for name in listed:
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            raise TypeError(f"{what} must name agents by text or whole numbers, got {reprlib.repr(name)}")
    plain = tuple(str.__str__(name) if isinstance(name, str) else int(name) for name in listed)
    if len(set(map(str, plain))) < len(plain):
        raise ValueError(f"{what} names an agent twice: {reprlib.repr(plain)}")
    return plain


@contextlib.contextmanager
def concerning(agent: AgentName, role: str = "agent") -> Iterator[None]:
    """Puts the agent's name before a complaint."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"{role} {agent!r:.80}: {error}",)
        raise


class Roster(NamedTuple):
    """Every agent that may take part, in a fixed order."""

    agents: tuple[AgentName, ...]
    observation_spaces: tuple[Space, ...]
    action_spaces: tuple[Space, ...]
    turn_based: bool


def common_roster(rosters: Sequence[Roster]) -> Roster:
    first = rosters[0]
    for other in rosters[1:]:
        if (other.agents, other.turn_based) != (first.agents, first.turn_based):
            raise ValueError(f"the environments must share their agents, got {first.agents} and {other.agents}")
        for agent, *spaces in zip(first.agents, *first[1:3], *other[1:3], strict=True):
            if spaces[:2] != spaces[2:]:
                raise ValueError(
                    f"agent {agent!r:.80} must have the same spaces in every environment,"
                    f" got {tuple(spaces[:2])} and {tuple(spaces[2:])}"
                )
    return first


class Sight(NamedTuple):
    """What the agents see, with a row for each game. The lists and the second axes go by agent."""

    observations: list[np.ndarray]  # zeros where not `seen`
    masks: list[np.ndarray]
    seen: np.ndarray
    acting: np.ndarray  # whose actions the next step takes
    states: np.ndarray  # of the whole game; there are no columns unless they were asked for


class Turn(NamedTuple):
    """One step of several games: a joint action in each, or one player's move."""

    rewards: np.ndarray  # (games, agents), as are both flags
    terminated: np.ndarray
    truncated: np.ndarray
    after: Sight  # what the step led to, also where that ended the game
    over: np.ndarray
    info: np.ndarray  # a column for each of info_keys, to be read where a game is over
    next: Sight  # what to act on, in a new game where the old one is over

    @property
    def involved(self) -> np.ndarray:
        """The agents that have taken part in their game, even if they never act."""
        return self.terminated | self.truncated | (self.rewards != 0)


def joined_rows(parts: Sequence) -> object:
    """Sights or turns of different games, as one."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    joined = [joined_rows(each) for each in zip(*parts, strict=True)]
    return joined if isinstance(first, list) else type(first)(*joined)
