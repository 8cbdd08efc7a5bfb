"""Stops a trial that scores below the median of the completed ones at the same stage."""

from collections.abc import Sequence
from types import ModuleType

from fastrl._base.extras import import_extra

# So many trials must be complete before any is stopped.
MIN_RIVALS = 5


def import_optuna() -> ModuleType:
    optuna = import_extra("optuna", "tune", "fastrl tune")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


class Pruner:
    """For one trial. It lives in that trial's process, and has the curves of those that were complete at its start."""

    def __init__(self, rivals: Sequence[Sequence[float]]) -> None:
        optuna = import_optuna()
        study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(MIN_RIVALS))
        for curve in rivals:
            study.add_trial(optuna.trial.create_trial(value=curve[-1], intermediate_values=dict(enumerate(curve))))
        self._trial = study.ask()

    def stops_after(self, curve: Sequence[float]) -> bool:
        """To be asked each time that the curve has grown. Optuna judges it by its highest point."""
        self._trial.report(curve[-1], len(curve) - 1)
        return bool(self._trial.should_prune())
