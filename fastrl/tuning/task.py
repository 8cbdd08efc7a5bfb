"""What the trials of a study have in common, as the untuned agent shows it."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastrl._base import checks
from fastrl.rollouts.games.players import SELF
from fastrl.training.agent import AnyAgent
from fastrl.training.fields import fields_of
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


def _as_text(value: object) -> str:
    return json.dumps(value, default=_name_of)


@dataclasses.dataclass(frozen=True)
class Task:
    """`facts` has, as text, all that must stay the same for the scores of two trials to compare."""

    facts: dict[str, str]
    defaults: dict[str, str]  # They stand in for settings that did not exist when a study began.

    def require_same(self, stored: Mapping[str, object], folder: Path) -> None:
        earlier = {**self.defaults, **stored}
        if changed := [key for key in {**self.facts, **earlier} if earlier.get(key) != self.facts.get(key)]:
            was, now = (str(each.get(changed[0], "absent"))[:200] for each in (earlier, self.facts))
            others = f" (and {len(changed) - 1} more)" if len(changed) > 1 else ""
            raise ValueError(
                f"{folder} holds another study: {changed[0]:.80} was {was} and is now {now}{others};"
                " repeat that study's command, or choose another --out"
            )


def task_of(agent: AnyAgent, space: Space, seeds: Sequence[int], metric: str) -> Task:
    """Of a user's code, it knows only the name."""
    source = agent.run.source
    env = f"{source.module}:{source.id}" if source.module else str(source.id)
    facts = {"the algorithm": agent.name, "the environment": env, "the engine": source.engine}
    facts |= {f"the environment's {name}": repr(value) for name, value in source.kwargs.items()}
    if source.model:
        facts["the digest of the model"] = str(source.model["digest"])
    fields = [field for field in fields_of(agent.settings) if field.name not in _FREE_SETTINGS]
    facts |= {field.name: _as_text(getattr(agent.settings, field.name)) for field in fields}
    for name, path in agent.run.paths.items():
        if path.is_file():
            with open(path, "rb") as stream:
                facts[f"the digest of {name}"] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    facts |= {"--trial-seeds": str(len(seeds)), "--metric": metric}
    facts |= {f"the search of {name}": str(dimension) for name, dimension in space.dimensions.items()}
    return Task(facts, {field.name: _as_text(field.default) for field in fields})
