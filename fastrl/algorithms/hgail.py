"""Hierarchical GAIL, after sisl/hgail: each higher level is a categorical policy that chooses the code of the next."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule, check_schedule
from fastrl.algorithms.core.settings import setting
from fastrl.algorithms.imitation.coded_agent import CodedAgent, CodedSettings
from fastrl.algorithms.imitation.critic import Critic
from fastrl.algorithms.imitation.level import Level
from fastrl.algorithms.imitation.recognition import Recognition
from fastrl.algorithms.imitation.settings import for_each_level
from fastrl.algorithms.on_policy.learner import Update
from fastrl.policies.coded import MAX_CODES, MAX_INTERVAL, MAX_LEVELS, CodedPolicy
from fastrl.policies.policy import Policy
from fastrl.rewards.source import RewardSource
from fastrl.rewards.steps import on_grid
from fastrl.rollouts.tasks import with_inputs
from fastrl.storage.history import Metrics

_scales = for_each_level(check_schedule, ";")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HGAILSettings(CodedSettings):
    """Lists go from the lowest level up, and a single value stands for all levels."""

    codes: tuple[int, ...] = setting(
        (2,),
        for_each_level(functools.partial(s.count, maximum=MAX_CODES)),
        "For each level but the top, the number of its codes. Its length sets the number of levels.",
    )
    code_interval: tuple[int, ...] = setting(
        (5,), for_each_level(functools.partial(s.count, maximum=MAX_INTERVAL)), "The steps for which those codes hold."
    )
    level_starts: tuple[int, ...] = setting(
        (0,), for_each_level(checks.integer), "For each level, the iterations that pass before it learns."
    )
    level_ends: tuple[int, ...] | None = setting(
        None, s.optional(for_each_level(checks.integer)), "And those after which it stops; none means never."
    )
    critic_scale: Schedule | tuple[Schedule, ...] = setting(  # type: ignore[assignment]
        (1.0,), _scales, "Weight of the critic's reward at each level, such as '1;0.5'."
    )
    recognition_scale: Schedule | tuple[Schedule, ...] = setting(  # type: ignore[assignment]
        (1.0,), _scales, "Weight of the recognition reward at each level but the top; with 0 it has no such model."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = checks.integer("the number of levels, one more than codes has", len(self.codes) + 1, 2, MAX_LEVELS)
        counts = dict.fromkeys(("level_starts", "level_ends", "critic_scale"), levels)
        for name, count in {**counts, "code_interval": levels - 1, "recognition_scale": levels - 1}.items():
            if (values := getattr(self, name)) and len(values) not in (1, count):
                raise ValueError(f"with codes={self.codes}, {name} must have one value or {count}, got {values}")
        for level in range(levels if self.level_ends else 0):
            checks.integer(f"level {level}'s end", self._at("level_ends", level), self._at("level_starts", level))

    def _at(self, name: str, level: int) -> Any:
        values = getattr(self, name)
        return values[level if len(values) > 1 else 0]


class HGAIL(CodedAgent[HGAILSettings]):
    """Hierarchical GAIL: levels that choose the codes of the level below, all rewarded by one critic."""

    name = "hgail"
    _settings_class = HGAILSettings

    def _levels_above(self, observation_space: spaces.Space) -> tuple[list[Policy], Sequence[int | None]]:
        chosen, levels = self._settings, []
        own = [spaces.Discrete(count) for count in chosen.codes]
        seen = [*(spaces.Tuple([observation_space, space]) for space in own[1:]), observation_space]
        shape: Tree = {name: getattr(chosen, name) for name in ("hidden", "activation", "orthogonal_init")}
        for i, pair in enumerate(zip(seen, own, strict=True)):
            seed = int(seeds.generator(chosen.seed, "levels", i).integers(2**63))
            levels.append(Policy(*pair, **shape, value_head=chosen.baseline == "shared", seed=seed))
        return levels, [chosen._at("code_interval", i) for i in range(len(levels))]

    def _takes_over_levels(self) -> bool:
        return True

    def _learns(self, level: int, iteration: int) -> bool:
        chosen = self._settings
        ended = chosen.level_ends is not None and iteration >= chosen._at("level_ends", level)
        return iteration >= chosen._at("level_starts", level) and not ended

    def _recognition_for(self, level: int) -> Recognition | None:
        chosen = self._settings
        if level == len(chosen.codes) or not (scale := chosen._at("recognition_scale", level)):
            return None
        return Recognition(chosen, self._policy.levels[level + 1].action_space, scale)

    def _own_reward_sources(self) -> list[RewardSource]:
        self._critic = Critic(self._settings, self._expert, self._settings.gamma, self._settings._at("critic_scale", 0))
        self._recognition = self._recognition_for(0)
        return [self._critic, *([self._recognition] if self._recognition else [])]

    def _set_up(self) -> None:
        super()._set_up()
        chosen, context = self._settings, self._context_for_sources()
        self._levels = {
            i: Level(
                chosen, policy, context, chosen._at("critic_scale", i), self._recognition_for(i), self._require_finite
            )
            for i, policy in enumerate(self._policy.levels[1:], 1)
        }
        self._parts |= {f"level{i}": level for i, level in self._levels.items()}

    def _forget_episodes(self) -> None:
        super()._forget_episodes()
        for level in self._levels.values():
            level.forget_episodes()

    def _collect(self) -> tuple[Batch, np.ndarray]:
        self._played, info, self._decisions = self._play()
        return with_inputs(self._played, self._decisions[0].code), info

    def _update(self, state: Tree, batch: Batch) -> Update:
        iteration, policies = len(self._history), self._policy.levels
        metrics: Metrics = {}
        scores = on_grid(self._critic.score(self._steps_for_sources(batch)), batch.valid)
        self._improved: dict[int, np.ndarray] = {}
        for (i, level), own, above in zip(
            self._levels.items(), self._decisions, [*self._decisions[1:], None], strict=True
        ):
            if self._learns(i, iteration) and (own.chose & batch.valid).any():
                self._improved[i], figures = level.improve(
                    policies[i], self._played, own, above, scores, self._share_done
                )
                metrics |= _of_level(i, figures)
        learns = self._learns(0, iteration)
        if self._recognition:
            self._recognition.paused = not learns
        weights, updates, lowest = super()._update(state, batch) if learns else (policies[0].weights, self._updates, {})
        return weights, updates, lowest | metrics

    def _commit(
        self, weights: np.ndarray, state: Tree, updates: int, collected: Sequence[tuple[Batch, np.ndarray]]
    ) -> Metrics:
        metrics = super()._commit(weights, state, updates, collected)  # The critic trains first.
        policies = list(self._policy.levels)
        for i, improved in self._improved.items():
            metrics |= _of_level(i, self._levels[i].commit())
            policies[i] = policies[i].with_weights(improved)
        self._policy = CodedPolicy(policies, self._policy.intervals)
        return metrics


def _of_level(level: int, metrics: Metrics) -> Metrics:
    return {f"level{level}/{name}": value for name, value in metrics.items()}
