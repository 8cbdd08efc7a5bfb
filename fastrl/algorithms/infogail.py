"""InfoGAIL (Li, Song and Ermon 2017, arXiv 1703.08840): GAIL with a code that tells the expert's modes apart."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.periodic_evaluation import Task
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.imitation.coded_agent import CodedAgent, CodedSettings
from fastrl.algorithms.imitation.recognition import Recognition
from fastrl.policies.coded import MAX_CODES, MAX_INTERVAL
from fastrl.policies.policy import Policy
from fastrl.rewards.source import RewardSource

MAX_EVALUATED_CODES = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class InfoGAILSettings(CodedSettings):
    codes: int = setting(
        2, functools.partial(s.count, maximum=MAX_CODES), "The number of categorical codes, or a Gaussian one's length."
    )
    code_distribution: str = setting(
        "categorical", s.one_of(("categorical", "gaussian")), "categorical (uniform) or gaussian (standard)."
    )
    code_interval: int | None = setting(
        None,
        s.optional(functools.partial(s.count, maximum=MAX_INTERVAL)),
        "Steps until the code is drawn again; none means once an episode.",
    )


class InfoGAIL(CodedAgent[InfoGAILSettings]):
    """GAIL with a random code, and a reward for acting so that the code can be recognised."""

    name = "infogail"
    _settings_class = InfoGAILSettings

    def _levels_above(self, observation_space: spaces.Space) -> tuple[list[Policy], Sequence[int | None]]:
        chosen = self._settings
        categorical = chosen.code_distribution == "categorical"
        space = spaces.Discrete(chosen.codes) if categorical else spaces.Box(-np.inf, np.inf, (chosen.codes,))
        prior = Policy(observation_space, space, hidden=(), initial_log_std=0.0)
        # With no weights, it draws uniformly or from the standard Gaussian whatever it sees.
        return [prior.with_weights(np.zeros_like(prior.weights))], [chosen.code_interval]

    def _task_policies(self) -> list[Task]:
        """Evaluations play each of a few categorical codes, where the policy alone would always take the first."""
        chosen = self._settings
        few = chosen.code_distribution == "categorical" and chosen.codes <= MAX_EVALUATED_CODES
        return [(self._policy.with_code(code), self._env, self._source.kwargs) for code in range(chosen.codes * few)]

    def _own_reward_sources(self) -> list[RewardSource]:
        recognition = Recognition(self._settings, self._policy.code_space, self._settings.recognition_scale)
        return [*super()._own_reward_sources(), recognition]
