"""Hierarchical GAIL, after sisl/hgail: each higher level is a categorical policy that chooses the code of the next."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.algorithms.gail import GAIL, Critic
from fastrl.algorithms.infogail import CodedSettings, Recognition, recognize
from fastrl.algorithms.npo import chosen_optimization
from fastrl.options.cloning import Cloning
from fastrl.options.codes import CodedRollout, Codes, coded_policy_of, initial_levels
from fastrl.options.reward_sources import Rewards, trained_sources
from fastrl.policies.actor import Actor
from fastrl.policies.coded import MAX_CODES, MAX_INTERVAL, MAX_LEVELS, CodedPolicy
from fastrl.policies.policy import Policy, actor_of
from fastrl.rewards.mixer import RewardMixer
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps, on_grid, steps_of
from fastrl.rollouts.tasks import with_inputs
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.demonstrations import expert_steps_of
from fastrl.training.fields import setting
from fastrl.training.parts import Checked, Group
from fastrl.training.run import Run
from fastrl.training.sampling import Collector
from fastrl.training.warm_start import has_same_shape


def for_each_level(check: f.Check, separator: str | None = None) -> f.Check:
    """A list with a value for each level, or one value as a list of one. `separator` divides text into several."""

    def read(part: str) -> float | str:
        try:
            return float(part)
        except ValueError:
            return part.strip()

    def checked(name: str, value: object) -> tuple[object, ...]:
        if separator and isinstance(value, str):
            value = [read(part) for part in value.split(separator)]
        values = value if isinstance(value, list | tuple) else [value]
        if not 1 <= len(values) <= MAX_LEVELS:
            raise ValueError(f"{name} must have 1 to {MAX_LEVELS} values, got {reprlib.repr(value)}")
        return tuple(check(name, each) for each in values)

    return checked


_scales = for_each_level(f.schedule, ";")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HGAILSettings(CodedSettings):
    """Lists go from the lowest level up, and a single value stands for all levels."""

    codes: tuple[int, ...] = setting(
        (2,),
        for_each_level(functools.partial(f.count, maximum=MAX_CODES)),
        "The number of codes at each level but the top, from the lowest up. Each entry adds a level.",
    )
    code_interval: tuple[int, ...] = setting(
        (5,),
        for_each_level(functools.partial(f.count, maximum=MAX_INTERVAL)),
        "The number of steps for which a code holds, at each level but the top.",
    )
    level_starts: tuple[int, ...] = setting(
        (0,),
        for_each_level(checks.integer),
        "For each level, the number of iterations that pass before it starts to learn.",
        change=f.ANY_TIME,
    )
    level_ends: tuple[int, ...] | None = setting(
        None,
        f.optional(for_each_level(checks.integer)),
        "For each level, the number of iterations after which it stops learning. None means never.",
        change=f.ANY_TIME,
    )
    critic_scale: Schedule | tuple[Schedule, ...] = setting(  # type: ignore[assignment]
        (1.0,), _scales, "The weight of the critic's reward at each level, such as '1;0.5'.", change=f.ANY_TIME
    )
    recognition_scale: Schedule | tuple[Schedule, ...] = setting(  # type: ignore[assignment]
        (1.0,),
        _scales,
        "The weight of the recognition reward at each level but the top. A level with 0 has no recognition model.",
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        levels = checks.integer("the number of levels, one more than codes has", len(self.codes) + 1, 2, MAX_LEVELS)
        counts = dict.fromkeys(("level_starts", "level_ends", "critic_scale"), levels)
        for name, count in {**counts, "code_interval": levels - 1, "recognition_scale": levels - 1}.items():
            if (values := getattr(self, name)) and len(values) not in (1, count):
                raise ValueError(f"with codes={self.codes}, {name} must have one value or {count}, got {values}")
        for level in range(levels if self.level_ends else 0):
            checks.integer(
                f"level {level}'s end", self.at_level("level_ends", level), self.at_level("level_starts", level)
            )

    def check_change(self, changes: Mapping[str, object]) -> None:
        if "recognition_scale" not in changes:
            return
        changed = dataclasses.replace(self, recognition_scale=changes["recognition_scale"])  # type: ignore[arg-type]
        for level in range(len(self.codes)):
            if bool(self.at_level("recognition_scale", level)) != bool(changed.at_level("recognition_scale", level)):
                raise ValueError("recognition_scale cannot change to or from 0, at which a level has no such model")

    def at_level(self, name: str, level: int) -> Any:
        values = getattr(self, name)
        return values[level if len(values) > 1 else 0]

    def learns(self, level: int, iteration: int) -> bool:
        ended = self.level_ends is not None and iteration >= self.at_level("level_ends", level)
        return iteration >= self.at_level("level_starts", level) and not ended


def _levels_above(run: Run[HGAILSettings]) -> list[Policy]:
    """New policies, but for those of an initial policy that have the same shape."""
    settings = run.settings
    observation_space = run.envs.spaces[0]
    code_spaces = [spaces.Discrete(count) for count in settings.codes]
    seen = [*(spaces.Tuple([observation_space, space]) for space in code_spaces[1:]), observation_space]
    levels = [
        Policy(
            seen[i],
            code_space,
            hidden=settings.hidden,
            activation=settings.activation,
            layer_norm=settings.layer_norm,
            orthogonal_init=settings.orthogonal_init,
            value_head=settings.baseline == "shared",
            seed=int(run.rng("levels", i).integers(2**63)),
        )
        for i, code_space in enumerate(code_spaces)
    ]
    for i, given in enumerate(initial_levels(run, code_spaces[0])[: len(levels)]):
        if has_same_shape(given, levels[i]):
            levels[i] = given
    return levels


def _recognition_at(settings: HGAILSettings, level: int) -> list[Recognition]:
    """The level's recognition model, if it has one."""
    if level == len(settings.codes) or not (scale := settings.at_level("recognition_scale", level)):
        return []
    return [Recognition(settings, spaces.Discrete(settings.codes[level]), scale)]


class _SharedCritic(RewardSource):
    """Passes on what the one critic made of the lowest level's steps."""

    name = Critic.name

    def __init__(self, scale: Schedule, normalize: bool) -> None:
        self.scale = scale
        self.normalize = normalize

    def score(self, steps: Steps) -> np.ndarray:
        return steps.extras["critic"]


class LevelPolicy:
    """One of the higher levels of the run's policy, as a learner's trainee."""

    def __init__(self, run: Run, index: int) -> None:
        self._run = run
        self._index = index
        self.updates = 0

    @property
    def policy(self) -> Policy:
        return coded_policy_of(self._run).levels[self._index]

    @property
    def actor(self) -> Actor:
        return actor_of(self.policy)

    @property
    def weights(self) -> np.ndarray:
        return self.policy.weights

    @weights.setter
    def weights(self, weights: np.ndarray) -> None:
        whole = coded_policy_of(self._run)
        levels = list(whole.levels)
        levels[self._index] = self.policy.with_weights(weights)
        self._run.policy = CodedPolicy(levels, whole.intervals)

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        return self._run.rng(purpose, index)

    def state_dict(self) -> Tree:
        return {"updates": self.updates}

    def load_state_dict(self, state: Tree) -> None:
        self.updates = state["updates"]


class Level:
    """A level above the lowest. Its actions are codes, and it learns only from the steps where it chose."""

    def __init__(self, run: Run[HGAILSettings], index: int, context: Context) -> None:
        settings = run.settings
        self._run = run
        self._index = index
        learned = Group()
        run.undo_too(learned)
        self._trainee = learned.add(LevelPolicy(run, index))
        self._optimization = chosen_optimization(run, self._trainee, learned.add(Group(), "learner"))
        self._critic = _SharedCritic(settings.at_level("critic_scale", index), settings.normalize_learned_rewards)
        context = dataclasses.replace(context, action_space=self._trainee.policy.action_space)
        self._recognition = _recognition_at(settings, index)
        self._mixer = RewardMixer([self._critic, *self._recognition], context, settings.use_env_rewards)
        run.keep_in_step(self._follow_settings)

        stored = run.add(Group(), f"level{index}")
        stored.add(Checked(learned, "a level's state"), "own")
        stored.add(self._optimization.advantages, "reward_scaler")
        stored.add(self._mixer, "mixer")

    def _follow_settings(self) -> None:
        settings = self._run.settings
        self._critic.scale = settings.at_level("critic_scale", self._index)
        for model in self._recognition:
            model.follow(settings, settings.at_level("recognition_scale", self._index))
        self._mixer.read_scales()

    def learns_from(self, played: CodedRollout) -> bool:
        chose = played.decisions[self._index - 1].chose & played.without_codes.valid
        return self._run.settings.learns(self._index, len(self._run.history)) and bool(chose.any())

    def improve(self, played: CodedRollout, scores: np.ndarray) -> Metrics:
        """`scores` are the critic's, as (T, N)."""
        own, *higher = played.decisions[self._index - 1 :]
        batch = played.without_codes
        no_masks = batch.masks[..., :0]
        batch = batch._replace(samples=own.samples, log_probs=own.log_probs, masks=no_masks, next_masks=no_masks)
        extras = {"critic": scores, **({"latents": higher[0].code} if higher else {})}
        steps = steps_of(batch, self._trainee.actor, self._trainee.policy.action_space, **extras)
        batch = batch._replace(rewards=on_grid(self._mixer.merge(steps, self._run.progress), batch.valid))
        if higher:
            batch = with_inputs(batch, higher[0].code)
        metrics = self._optimization.improve(batch, only=own.chose)
        return self._named(metrics | {"choices": int((own.chose & batch.valid).sum())})

    def train_rewards(self) -> Metrics:
        return self._named(self._mixer.train())

    def _named(self, metrics: Metrics) -> Metrics:
        return {f"level{self._index}/{name}": value for name, value in metrics.items()}


@GAIL.register
class HGAIL(Agent[HGAILSettings]):
    """Hierarchical GAIL: levels that choose the codes of the level below, all rewarded by one critic.

    There may be up to eight levels. Each has its own baseline and reward merging and, except for the top, a recognition
    model. Advantages are computed at every step, and a higher level learns from the steps where it chose. A level
    learns, and updates its observation statistics, from iteration `level_starts` up to but not including `level_ends`,
    counted from 0.

    Higher levels log under `level1/`, `level2/` and so on. Further `reward_sources` reward only the lowest level.
    """

    name = "hgail"
    settings_class = HGAILSettings
    uses_clusters = False
    restored_arguments = GAIL.restored_arguments
    reward_sources = property(trained_sources)
    recognize = recognize

    @property
    def policy(self) -> CodedPolicy:
        return coded_policy_of(self.run)

    def build(self, run: Run[HGAILSettings]) -> None:
        settings = run.settings
        collector = Collector(run, stepped=True)
        above = _levels_above(run)
        intervals = [settings.at_level("code_interval", i) for i in range(len(above))]
        self.codes = run.learned.add(Codes(run, collector, above, intervals, self._learns))
        expert = expert_steps_of(run, type(self).__name__)
        self.cloning = run.learned.add(Cloning(run, expert, self.codes.with_random_codes))
        self.critic = Critic(settings, expert, settings.gamma, settings.at_level("critic_scale", 0))
        self.recognition = _recognition_at(settings, 0)
        self.rewards = Rewards(run, [self.critic, *self.recognition], self.codes.size)
        self.rewards.keep_in_step(self._follow_settings)
        self.optimization = chosen_optimization(run, run, run.learned)
        run.add(self.optimization.advantages, "reward_scaler")
        self.levels = [Level(run, index, self.rewards.context) for index in range(1, len(above) + 1)]

    def _learns(self, level: int, iteration: int) -> bool:
        return self.settings.learns(level, iteration)

    def _follow_settings(self) -> None:
        settings = self.settings
        self.critic.follow(settings, settings.gamma, settings.at_level("critic_scale", 0))
        for model in self.recognition:
            model.follow(settings, settings.at_level("recognition_scale", 0))

    def iterate(self, run: Run[HGAILSettings]) -> Metrics:
        cloning = self.cloning.clone_if_due()
        played = self.codes.collect()
        if not played.rollout.batch.valid.any():  # The environments did nothing but reset.
            return cloning
        batch = self.rewards.score(played.rollout.batch)
        lowest_learns = run.settings.learns(0, len(run.history))
        metrics = self.optimization.improve(batch) if lowest_learns else {}

        scores = on_grid(self.critic.score(self.rewards.steps_of(batch)), batch.valid)
        learning = [level for level in self.levels if level.learns_from(played)]
        for level in learning:
            metrics |= level.improve(played, scores)

        for model in self.recognition:
            model.paused = not lowest_learns
        metrics |= self.rewards.train()
        for level in learning:
            metrics |= level.train_rewards()
        run.count(played.rollout)
        return metrics | cloning
