"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347)."""

import dataclasses

from fastrl.algorithms.core.settings import inherited
from fastrl.algorithms.npo import NPO, NPOSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(NPOSettings):
    loss: str = inherited(NPOSettings, "loss", "surrogate_clip", fixed=True)


class PPO(NPO):
    """Proximal policy optimisation: the clipped surrogate, minimised by Adam over minibatches."""

    name = "ppo"
    settings_class = PPOSettings
