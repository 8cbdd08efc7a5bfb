"""Tells environments with several agents from others, and finds PettingZoo's by their ids."""

import contextlib
import importlib
import sys
from typing import Any, NoReturn, Protocol

from gymnasium import Space


class PettingZooEnv(Protocol):
    """In either of its interfaces."""

    def observation_space(self, agent: Any) -> Space: ...
    def action_space(self, agent: Any) -> Space: ...


class SeveralAgentsError(TypeError):
    """Such an environment came where one with a single agent is needed."""


def refuse_several_agents(name: str) -> NoReturn:
    raise SeveralAgentsError(
        f"{name} has several agents, where one is needed; IPPO or MAPPO train those, or SelfPlay if they take turns"
    )


def is_pettingzoo(env: object) -> bool:
    """Its spaces are methods. Asking so spares importing PettingZoo."""
    return not isinstance(env, type) and callable(getattr(env, "observation_space", None)) and hasattr(env, "step")


def takes_turns(env: object) -> bool:
    return hasattr(env, "agent_iter")


def pettingzoo_ids() -> list[str]:
    """Those that are registered by now. None are before PettingZoo has been imported."""
    registries = (getattr(sys.modules.get("pettingzoo"), name, ()) for name in ("parallel_registry", "aec_registry"))
    return sorted({env_id for registry in registries for env_id in registry})


def installed_games() -> list[str]:
    """The same, once the packages that fastrl knows have registered theirs."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pettingzoo")
        importlib.import_module("mpe2")
    return pettingzoo_ids()


def pettingzoo_spec(env_id: str, turn_based: bool = False) -> Any:
    """The spec in that interface, or else in the other. None if PettingZoo does not know the id."""
    if not pettingzoo_ids():
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    unknown = importlib.import_module("pettingzoo.env_registry.exceptions").PettingZooRegistryError
    for interface in ("aec", "parallel") if turn_based else ("parallel", "aec"):
        try:
            return pettingzoo.spec(interface, env_id)
        except unknown:
            continue
    return None
