"""Draws the next trial's settings with Optuna's tree-structured Parzen estimator (TPE).

Each draw builds Optuna's study anew from ours, with a random stream of its own. So a resumed study draws what an
unbroken one would have drawn, and no state of Optuna's needs storing.
"""

import warnings
from types import ModuleType
from typing import Any

from fastrl._base import seeds
from fastrl.tuning.dimensions import Dimension, Range
from fastrl.tuning.pruning import import_optuna
from fastrl.tuning.space import Draws
from fastrl.tuning.study import Study, Trial

# So many trials are drawn at random before the estimator takes over.
RANDOM_TRIALS = 8
_TRIES_FOR_A_NEW_DRAW = 200


def _distribution(optuna: ModuleType, dimension: Dimension) -> object:
    kinds = optuna.distributions
    if isinstance(dimension, Range):
        kind = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
        return kind(dimension.low, dimension.high, log=dimension.log)
    count = len(dimension.values)
    return kinds.IntDistribution(0, count - 1) if dimension.is_ordered else kinds.CategoricalDistribution(range(count))


def _for_optuna(optuna: ModuleType, trial: Trial, draws: Draws, distributions: dict[str, object]) -> object:
    """A failed trial counts as pruned at its start. Optuna ignores failed ones, and would go on drawing their like."""
    states = optuna.trial.TrialState
    result = trial.result
    state = {"unfinished": states.RUNNING, "complete": states.COMPLETE}.get(result.state, states.PRUNED)
    return optuna.trial.create_trial(
        state=state,
        value=result.score if result.state == "complete" else None,
        intermediate_values=dict(enumerate(result.curve)) if result.state == "pruned" else {},
        params=draws,
        distributions=distributions,
    )


def next_draws(study: Study) -> Draws:
    """They differ from those of every earlier trial, unless the space is all but used up."""
    optuna = import_optuna()
    dimensions = study.space.dimensions
    distributions = {name: _distribution(optuna, dimension) for name, dimension in dimensions.items()}
    seed = int(seeds.generator(study.seeds[0], "search", len(study.trials)).integers(2**32))
    known = [(trial, draws) for trial in study.trials if (draws := trial.draws or study.space.untuned_draws())]
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        # The constant liar keeps a draw away from the trials that are still running.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=seed
        )
    theirs: Any = optuna.create_study(direction="maximize", sampler=sampler)
    theirs.add_trials(_for_optuna(optuna, trial, draws, distributions) for trial, draws in known)
    at_random = optuna.samplers.RandomSampler(seed)
    for _ in range(_TRIES_FOR_A_NEW_DRAW):
        drawn = theirs.ask(distributions).params
        drawn |= {name: each.rounded(drawn[name]) for name, each in dimensions.items() if isinstance(each, Range)}
        if all(drawn != draws for _, draws in known):
            break
        theirs.sampler = at_random
    return drawn
