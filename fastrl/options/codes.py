"""A policy that also sees a code, which the levels above it choose. InfoGAIL and HGAIL train one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from gymnasium import spaces

from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch, Workspace
from fastrl.envs.spaces import layout
from fastrl.options.cloning import CloningSettings
from fastrl.policies.actor import Acts
from fastrl.policies.coded import CodedPolicy
from fastrl.policies.coded_actor import CodedActor, Decision
from fastrl.policies.policy import Policy
from fastrl.rollouts.tasks import with_inputs, with_latent
from fastrl.training.run import Rollout, Run
from fastrl.training.sampling import Collector, sampling_policy


def coded_policy_of(run: Run) -> CodedPolicy:
    return cast(CodedPolicy, run.policy)


def initial_levels(run: Run, code_space: spaces.Space) -> Sequence[Policy]:
    """Those above the lowest of any initial policy, which must take the same codes."""
    initial = run.initial_policy
    if initial is None:
        return ()
    if not isinstance(initial, CodedPolicy) or layout(initial.code_space) != layout(code_space):
        raise ValueError(f"initial_policy must take codes from {code_space}, got {initial}")
    return initial.levels[1:]


class CodedRollout(NamedTuple):
    rollout: Rollout  # with the lowest level's codes after the observations
    without_codes: Batch
    decisions: list[Decision]  # of each higher level, as (T, N) arrays


class Codes:
    """Starts the run with new weights beneath the levels `above`, which choose at those `intervals`.

    `learns(level, iteration)` says when a level trains. Its state is each environment's present codes.
    """

    def __init__(
        self,
        run: Run,
        collector: Collector,
        above: Sequence[Policy],
        intervals: Sequence[int | None],
        learns: Callable[[int, int], bool],
    ) -> None:
        self._run = run
        self._collector = collector
        self._learns = learns
        self._space = above[0].action_space
        self.size = spaces.flatdim(self._space)
        observation_space, action_space = run.envs.spaces
        lowest = sampling_policy(run, (spaces.Tuple([observation_space, self._space]), action_space))
        run.start(CodedPolicy([lowest, *above], intervals), self._standardized)
        self._codes = np.zeros((run.settings.num_envs, run.actor.state_size), np.float32)

    def _standardized(self, policy: Policy) -> CodedPolicy:
        """Codes are not scaled, and a level that is not learning keeps the statistics that it has."""
        run = self._run
        policy = cast(CodedPolicy, policy)
        stats = run.observation_stats
        size = stats.mean.size - self.size
        upcoming = len(run.history) + (run.steps > 0)
        levels = list(policy.levels)
        for i, level in enumerate(levels):
            may_be_cloned = i == 0 and run.settings_of(CloningSettings).cloning_epochs and not run.steps
            if may_be_cloned or self._learns(i, upcoming):
                mean = np.zeros_like(level.observation_mean)
                std = np.ones_like(level.observation_std)
                mean[:size] = stats.mean[:size]
                std[:size] = np.maximum(stats.std[:size], run.settings.min_observation_std)
                levels[i] = level.with_observation_stats(mean, std, clip=run.settings.observation_clip)
        return CodedPolicy(levels, policy.intervals)

    def with_random_codes(self, observations: np.ndarray) -> np.ndarray:
        """For an expert's observations, whose codes are unknown."""
        draws = self._run.rng("cloning codes").standard_normal((len(observations), self.size))
        codes = draws if isinstance(self._space, spaces.Box) else draws == draws.max(axis=1, keepdims=True)
        return np.concatenate([observations, codes], axis=1, dtype=np.float32)

    def collect(self) -> CodedRollout:
        actor = cast(CodedActor, self._run.actor)
        workspace = actor.new_workspace()._replace(memories=self._codes.copy())
        made = []

        def act(rows: np.ndarray, masks: np.ndarray, ages: np.ndarray, streams: np.ndarray, _: Workspace) -> Acts:
            workspace.memories[ages == 0] = 0
            acts, decisions = actor.decide(rows, masks, streams, workspace)
            made.append(decisions)
            return acts

        bare = with_latent(actor, np.zeros(self.size))
        batch, info = self._collector.engine.collect(bare, self._collector.steps, bare.sampling._replace(act=act))
        self._codes = workspace.memories
        decisions = [Decision(*map(np.stack, zip(*level, strict=True))) for level in zip(*made, strict=True)]
        return CodedRollout(Rollout(with_inputs(batch, decisions[0].code), info), batch, decisions)

    def state_dict(self) -> Tree:
        return {"codes": self._codes}

    def load_state_dict(self, state: Tree) -> None:
        self._codes = state["codes"]
