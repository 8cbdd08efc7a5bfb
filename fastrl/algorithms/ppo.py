"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import dataclasses

from fastrl.algorithms.architecture import without
from fastrl.algorithms.core.settings import inherited
from fastrl.algorithms.npo import NPO, NPOSettings
from fastrl.algorithms.on_policy.settings import TRUST_REGION


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*TRUST_REGION, "lbfgs_iterations", "value_learning_rate")
class PPOSettings(NPOSettings):
    loss: str = inherited(NPOSettings, "loss", "surrogate_clip", fixed=True)
    optimizer: str = inherited(NPOSettings, "optimizer", "adam", fixed=True)
    log_kl: bool = inherited(NPOSettings, "log_kl", False)


class PPO(NPO[PPOSettings]):
    """Proximal policy optimisation: the clipped surrogate, minimised by Adam over minibatches."""

    name = "ppo"
    settings_class = PPOSettings
