"""What the trials of a study have in common, as the untuned agent shows it."""

import hashlib
import json
import warnings
from collections.abc import Sequence

from fastrl._base import checks
from fastrl.rollouts.games.players import SELF
from fastrl.training.agent import AnyAgent
from fastrl.tuning.space import Space
from fastrl.tuning.trials import FOLDER_SETTINGS, RETURN, SUCCESS_RATE, evaluated

MAX_SEEDS = 500
_SCORES = (RETURN, SUCCESS_RATE, "eval_wins", "eval_rating")
# These may differ between the commands that run one study.
_FREE_SETTINGS = ("threads", *FOLDER_SETTINGS)


def seeds_of(seed: int, for_trials: int, for_check: int) -> tuple[range, range]:
    """Apart from each other, and from the small seeds that a user will go on to train with."""
    first = 2 * MAX_SEEDS * (checks.integer("seed", seed, 0, 2**32) + 1)
    return range(first, first + for_trials), range(first + MAX_SEEDS, first + MAX_SEEDS + for_check)


def require_score(agent: AnyAgent, metric: str) -> None:
    """Plays one episode, which also finds a broken environment before any trial does."""
    if not agent.settings.eval_episodes:
        raise ValueError("eval_episodes must be at least 1, since evaluations score the trials")
    if set(getattr(agent.settings, "opponents", ())) == {SELF}:
        raise ValueError("a policy's score against itself does not show its strength; give --opponents a fixed one")
    offered = [name for name in evaluated(agent, 1) if name.partition("/")[0] in _SCORES]
    checks.choice("--metric", metric, dict.fromkeys([*offered, SUCCESS_RATE]))
    if metric not in offered:
        warnings.warn(
            'the first episode gave no info["is_success"]; without that key, all trials score 0', stacklevel=2
        )


def _name_of(code: object) -> str:
    return str(getattr(code, "__qualname__", None) or getattr(code, "name", type(code).__qualname__))


def description(agent: AnyAgent, space: Space, seeds: Sequence[int], metric: str) -> dict[str, str]:
    """All that must stay the same for the scores of two trials to compare. Of code, only the name is known."""
    source = agent.run.source
    facts = {"the algorithm": agent.name, "the environment": str(source.id), "the engine": source.engine}
    facts |= {f"the environment's {name}": repr(value) for name, value in source.kwargs.items()}
    if source.model:
        facts["the digest of the model"] = str(source.model["digest"])
    for name, value in vars(agent.settings).items():
        if name not in _FREE_SETTINGS:
            facts[name] = json.dumps(value, default=_name_of)
    for name, path in agent.run.paths.items():
        if path.is_file():
            with open(path, "rb") as stream:
                facts[f"the digest of {name}"] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    facts |= {"--trial-seeds": str(len(seeds)), "--metric": metric}
    return facts | {f"the search of {name}": str(dimension) for name, dimension in space.dimensions.items()}
