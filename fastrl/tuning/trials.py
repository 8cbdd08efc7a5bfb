"""Trains and scores one set of settings on some seeds."""

import contextlib
import dataclasses
import math
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

from fastrl._base.errors import NonFiniteError
from fastrl._base.treefile import Tree
from fastrl.storage.history import Metrics
from fastrl.training.agent import AnyAgent
from fastrl.tuning.pruning import Pruner

# Each run is evaluated so many times, at equal steps.
STAGES = 4
RETURN = "eval_return"
SUCCESS_RATE = "eval_success_rate"
# Trials have no run folder and evaluate at their own steps, so they use these values whatever was given.
FOLDER_SETTINGS: Tree = {
    "eval_every": None,
    "checkpoint_every": None,
    "keep_checkpoints": None,
    "tensorboard": False,
    "checkpoint_seconds": 60.0,
}
State = Literal["unfinished", "complete", "pruned", "failed"]


@dataclasses.dataclass(frozen=True)
class Order:
    """What a trial, or one run of the final check, is to train."""

    trial: int
    settings: Tree
    seeds: tuple[int, ...]
    # The curves that it is pruned against. Without them, it is evaluated only at the end of each run.
    rivals: list[list[float]] | None = None


@dataclasses.dataclass
class Result:
    """The `curve` has a point for each evaluation: the mean of its score and of the final ones of earlier seeds."""

    state: State = "unfinished"
    scores: list[float] = dataclasses.field(default_factory=list)  # of the seeds that trained to the end
    curve: list[float] = dataclasses.field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    error: str = ""

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)


@dataclasses.dataclass(frozen=True)
class Report:
    result: Result
    warnings: tuple[str, ...] = ()
    traceback: str = ""  # of a failure that no check of fastrl's explains


def evaluated(agent: AnyAgent, episodes: int) -> Metrics:
    """What the setting eval_every would log now."""
    run = agent.run
    evaluation = run.evaluation(dataclasses.replace(run.settings, eval_episodes=episodes), run.source, None)
    return evaluation.run(agent.tasks(run) or [(agent.policy, run.env, run.source.kwargs)])


def _scores(agent: AnyAgent, metric: str, stages: int) -> Iterator[float]:
    """Trains up to each stage in turn, which gives the same policy as one unbroken run."""
    score = math.nan
    for stage in range(1, stages + 1):
        target = math.ceil(agent.settings.total_steps * stage / stages)
        if agent.steps < target:  # One long iteration can pass several stages.
            agent.learn(target - agent.steps)
            # An environment may give the key of success only in episodes that succeed.
            score = ({SUCCESS_RATE: 0.0} | evaluated(agent, agent.settings.eval_episodes))[metric]
        if not math.isfinite(score):
            raise NonFiniteError(f"{metric} is {score} after {agent.steps:,} steps")
        yield score


def _train(make_agent: Callable[..., AnyAgent], metric: str, order: Order, result: Result) -> State:
    pruner = None if order.rivals is None else Pruner(order.rivals)
    stages = STAGES if pruner else 1
    for seed in order.seeds:
        steps_before = result.steps
        with make_agent(**order.settings, **FOLDER_SETTINGS, seed=seed) as agent:
            for score in _scores(agent, metric, stages):
                result.steps = steps_before + agent.steps
                result.curve.append(statistics.fmean([*result.scores, score]))
                is_last = len(result.curve) == stages * len(order.seeds)
                if pruner and not is_last and pruner.stops_after(result.curve):
                    return "pruned"
        result.scores.append(score)
        del agent  # Its replay memory may be large.
    return "complete"


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    texts: list[str] = []
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: texts.append(str(message))
        yield texts


def perform(make_agent: Callable[..., AnyAgent], metric: str, order: Order) -> Report:
    """A failure is part of the result, since some settings are bound to diverge or not to go together."""
    result = Result()
    trace = ""
    started = time.monotonic()
    with recorded_warnings() as texts:
        try:
            result.state = _train(make_agent, metric, order, result)
        except Exception as error:
            result.state = "failed"
            result.error = " ".join(f"{type(error).__name__}: {error}".split())[:1000]
            if not isinstance(error, ValueError | TypeError):
                trace = "".join(traceback.format_exception(error))
    result.seconds = round(time.monotonic() - started, 2)
    return Report(result, tuple(dict.fromkeys(texts)), trace)
