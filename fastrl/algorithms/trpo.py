"""Trust-region policy optimisation (Schulman et al. 2015, arXiv 1502.05477), and its one-try form TNPG."""

import dataclasses

from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import inherited, setting, without
from fastrl.algorithms.npo import NPO, NPOSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
@without("clip_range", "value_coef", "log_kl")
class TRPOSettings(NPOSettings):
    loss: str = inherited(NPOSettings, "loss", "surrogate", fixed=True)
    optimizer: str = setting(
        "trust_region",
        s.one_of(("trust_region", "penalized")),
        "trust_region, or penalized (L-BFGS with a KL penalty).",
    )
    learning_rate: Schedule = setting(1e-3, s.positive_schedule, "Step size of the value network's fit.")


class TRPO(NPO[TRPOSettings]):
    """Trust-region policy optimisation: natural-gradient steps, shortened until they gain and keep max_kl."""

    name = "trpo"
    _settings_class = TRPOSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
@without("backtrack_ratio", "lbfgs_iterations", "optimizer")
class TNPGSettings(TRPOSettings):
    line_search_steps: int = inherited(TRPOSettings, "line_search_steps", 1, fixed=True)
    # Damping keeps the one step that is tried below the bound.
    cg_damping: float = inherited(TRPOSettings, "cg_damping", 0.1)


class TNPG(NPO[TNPGSettings]):
    """Truncated natural policy gradient: TRPO that tries the full step only."""

    name = "tnpg"
    _settings_class = TNPGSettings
