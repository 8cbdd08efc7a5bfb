"""The vanilla policy gradient: REINFORCE with a baseline."""

import dataclasses

from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import inherited, without
from fastrl.algorithms.npo import NPO, NPOSettings
from fastrl.algorithms.on_policy.settings import TRUST_REGION


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*TRUST_REGION, "lbfgs_iterations", "clip_range", "value_coef")
class VPGSettings(NPOSettings):
    loss: str = inherited(NPOSettings, "loss", "vanilla", fixed=True)
    optimizer: str = inherited(NPOSettings, "optimizer", "batch_adam", fixed=True)
    learning_rate: Schedule = inherited(NPOSettings, "learning_rate", 3e-3)
    value_learning_rate: Schedule | None = inherited(NPOSettings, "value_learning_rate", 1e-3)


class VPG(NPO[VPGSettings]):
    """Vanilla policy gradient: one Adam step on mean(A log p) for each batch."""

    name = "vpg"
    _settings_class = VPGSettings
