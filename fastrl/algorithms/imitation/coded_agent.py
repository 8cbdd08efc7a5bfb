"""GAIL for a policy that also sees a code: what InfoGAIL and HGAIL have in common."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces

from fastrl._base import seeds
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Workspace
from fastrl.algorithms.architecture import MEMORY
from fastrl.algorithms.core import warm_start
from fastrl.algorithms.core.settings import without
from fastrl.algorithms.gail import GAIL, GAILSettings
from fastrl.algorithms.imitation.recognition import Recognition
from fastrl.algorithms.imitation.settings import RecognitionSettings
from fastrl.envs.spaces import ActionCodec, ObservationCodec, layout
from fastrl.policies.actor import Acts
from fastrl.policies.coded import CodedActor, CodedPolicy, Decision
from fastrl.policies.policy import Policy, actor_of, architecture_of
from fastrl.policies.serialization import policy_from_tree
from fastrl.rollouts.stepped_engine import SteppedEngine
from fastrl.rollouts.tasks import with_inputs, with_latent


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*MEMORY, "grow_policy")
class CodedSettings(RecognitionSettings, GAILSettings):
    pass


SettingsT = TypeVar("SettingsT", bound=CodedSettings)


def _same_shape(given: Policy, own: Policy) -> bool:
    same_spaces = layout(given.observation_space) == layout(own.observation_space) and (
        layout(given.action_space) == layout(own.action_space)
    )
    return same_spaces and architecture_of(given) == architecture_of(own)


class CodedAgent(GAIL[SettingsT]):
    _policy: CodedPolicy
    _uses_clusters = False

    @abc.abstractmethod
    def _levels_above(self, observation_space: spaces.Space) -> tuple[list[Policy], Sequence[int | None]]:
        """New policies that choose the codes, and how often they do."""

    def _learns(self, level: int, iteration: int) -> bool:
        return level == 0

    @property
    def policy(self) -> CodedPolicy:
        return self._policy

    def _calls_python_each_step(self) -> bool:
        return True

    def _new_policy(self) -> Policy:
        chosen, (observation_space, action_space) = self._settings, self._engine.spaces
        above, intervals = self._levels_above(observation_space)
        seen, code_space = spaces.Tuple([observation_space, above[0].action_space]), above[0].action_space
        if initial := warm_start.policy_named_by(chosen.initial_policy):
            if not isinstance(initial, CodedPolicy) or layout(initial.code_space) != layout(code_space):
                raise ValueError(f"initial_policy must take codes from {code_space}, got {initial}")
            for i, (given, fresh) in enumerate(zip(initial.levels[1:], above, strict=False)):
                above[i] = given if _same_shape(given, fresh) and self._takes_over_levels() else fresh
        lowest = chosen._new_policy(seen, action_space, value_head=chosen.baseline == "shared")
        return CodedPolicy([lowest, *above], intervals)

    def _takes_over_levels(self) -> bool:
        """Whether the higher levels of an initial_policy replace new ones of their shape."""
        return False

    def _set_up(self) -> None:
        super()._set_up()
        self._state["codes"] = np.zeros((self._settings.num_envs, actor_of(self._policy).state_size), np.float32)

    def _latent_size(self) -> int:
        return spaces.flatdim(self._policy.code_space)

    def _adopt_observation_stats(self) -> None:
        """Codes are not scaled, and a level that is not learning keeps the statistics that it has."""
        chosen, stats, levels = self._settings, self._observation_stats, list(self._policy.levels)
        size, upcoming = stats.mean.size - self._latent_size(), len(self._history) + (self._steps > 0)
        for i, level in enumerate(levels):
            may_be_cloned = i == 0 and chosen.cloning_epochs and not self._steps
            if chosen.normalize_observations and (may_be_cloned or self._learns(i, upcoming)):
                mean, std = np.zeros_like(level.observation_mean), np.ones_like(level.observation_std)
                mean[:size], std[:size] = stats.mean[:size], np.maximum(stats.std[:size], chosen.min_observation_std)
                levels[i] = level.with_observation_stats(mean, std, clip=chosen.observation_clip)
        self._policy = CodedPolicy(levels, self._policy.intervals)

    def _expert_inputs(self) -> np.ndarray:
        """With codes at random, since the expert's are unknown."""
        rng, size = seeds.generator(self._settings.seed, "cloning codes"), self._latent_size()
        draws = rng.standard_normal((len(self._expert.actions), size))
        gaussian = isinstance(self._policy.code_space, spaces.Box)
        codes = draws if gaussian else draws == draws.max(axis=1, keepdims=True)
        return np.concatenate([self._expert.observations, codes], axis=1, dtype=np.float32)

    def _play(self) -> tuple[Batch, np.ndarray, list[Decision]]:
        """A batch without codes, its logged info, and the (T, N) decisions of each higher level."""
        actor, made = cast(CodedActor, actor_of(self._policy)), []
        workspace = actor.new_workspace()._replace(memories=self._state["codes"].copy())

        def act(rows: np.ndarray, masks: np.ndarray, ages: np.ndarray, streams: np.ndarray, _: Workspace) -> Acts:
            workspace.memories[ages == 0] = 0
            acts, decisions = actor.decide(rows, masks, streams, workspace)
            made.append(decisions)
            return acts

        bare = with_latent(actor, np.zeros(self._latent_size()))
        batch, info = cast(SteppedEngine, self._engine).collect(
            bare, self._settings.rollout_steps, bare.sampling._replace(act=act)
        )
        self._state["codes"] = workspace.memories
        return batch, info, [Decision(*map(np.stack, zip(*level, strict=True))) for level in zip(*made, strict=True)]

    def _collect(self) -> tuple[Batch, np.ndarray]:
        batch, info, decisions = self._play()
        return with_inputs(batch, decisions[0].code), info

    def load_state_dict(self, state: Tree) -> None:
        given, own = policy_from_tree(state["policy"]) if "policy" in state else None, self._policy
        if not (isinstance(given, CodedPolicy) and given.intervals == own.intervals) or not all(
            map(_same_shape, given.levels, own.levels)
        ):
            raise ValueError(f"the given policy's levels are not like this agent's: {given}, against {own}")
        super().load_state_dict(state)

    def recognize(self, observations: Any, actions: Any) -> np.ndarray:
        """The recognition model's guess at the code behind one step or a batch of them: the probability of each
        categorical code, or the mean of a Gaussian one."""
        if not isinstance(model := self.reward_sources.get(Recognition.name), Recognition):
            raise ValueError("this agent has no recognition model, since its recognition_scale is 0")
        codec = ObservationCodec(self._policy.observation_space)
        shape = codec.batch_shape(observations)
        rows, done = codec.encode(observations, shape), ActionCodec(self._policy.action_space).encode(actions, shape)
        if not (len(rows) and np.isfinite(rows).all()):
            raise ValueError("observations must be finite, and at least one")
        return model.recognize(rows, done).reshape(*shape, -1)
