"""Evolution strategies (Salimans et al. 2017, arXiv 1703.03864). Needs no gradients and no TensorFlow.

The weights w are played as mirrored pairs, w + sigma e and w - sigma e, where e is a slice of the noise table that the
run's seed picks. The returns become utilities u, and w descends on weight_decay w - sum((u+ - u-) e) / (2 pairs).

With `noise_rank=r`, each weight matrix W is perturbed by A B' / sqrt(r), where A and B have r columns of normal numbers
(EGGROLL, arXiv 2511.16652). The entries still have a variance of 1, so `sigma` keeps its meaning. Biases get ordinary
noise. A member computes x W + sigma (x A) B' / sqrt(r), so all share one copy of W, and a thread multiplies it with
four members at once. The step adds up the noise of all pairs, so its rank is not limited to r.

The MuJoCo presets take the step of augmented random search, whose step size is `learning_rate` / 2.
"""

import dataclasses
import functools
import math

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.errors import NonFiniteError
from fastrl._base.schedules import Schedule, check_schedule, value_at
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import UNLIMITED, Population
from fastrl.arrays import NoiseTable, centered_ranks
from fastrl.options.episode_cutoff import CutoffSettings, EpisodeCutoff
from fastrl.policies.policy import Policy
from fastrl.rollouts.episodes import play_pairs
from fastrl.rollouts.low_rank import LowRank
from fastrl.rollouts.populations import require_float_actions, unperturbed
from fastrl.storage.episodes import Ended
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.baselines import FittingSettings
from fastrl.training.fields import same_as, setting
from fastrl.training.own_code import NetworkSettings
from fastrl.training.run import Run
from fastrl.training.settings import GrowthSettings, KeySettings, RunSettings, SamplingSettings


def _standardized(scores: np.ndarray) -> np.ndarray:
    scaled = scores / (np.abs(scores).max() or 1.0)  # Squares of large scores would overflow.
    return scaled / (scaled.std() or 1.0)


TRANSFORMS = {
    "centered_rank": centered_ranks,
    "standardized": _standardized,
    # These two are given sums of the rewards' signs.
    "sign": np.asarray,
    "centered_sign_rank": centered_ranks,
}
SIGN_TRANSFORMS = ("sign", "centered_sign_rank")


def _check_population(name: str, value: object) -> int:
    population = checks.integer(name, value, 2)
    if population % 2:
        raise ValueError(f"{name} must be even, since members come in mirrored pairs; got {population}")
    return population


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchSettings:
    population: int = setting(
        128,
        _check_population,
        "The number of perturbed policies in each generation. They come in mirrored pairs.",
        change=f.ANY_TIME,
    )
    return_transform: str = setting(
        "centered_rank",
        f.one_of(TRANSFORMS),
        "How returns are weighted in the update: centered_rank, standardized, sign or centered_sign_rank.",
        change=f.ANY_TIME,
    )
    top_directions: int | None = setting(
        None,
        f.optional(f.count),
        "Update from only this many mirrored pairs, ranked by each pair's better return. None uses every pair.",
        change=f.ANY_TIME,
    )
    optimizer: str = setting(
        "adam", f.one_of(("adam", "sgd")), "The optimiser that applies the estimated gradient: adam or sgd."
    )
    momentum: float = setting(
        0.9,
        functools.partial(checks.real, minimum=0, maximum=0.9999),
        "The decay rate of the optimiser's running mean of gradients.",
        change=f.ANY_TIME,
    )
    weight_decay: float = setting(
        0.005, f.non_negative, "The coefficient of the L2 penalty on the weights.", change=f.ANY_TIME
    )
    noise_table_size: int = setting(
        25_000_000, f.count, "The length of the table of random numbers from which perturbations are taken."
    )
    noise_table_seed: int = setting(
        0,
        checks.integer,
        "The seed of the noise table. Runs with the same table seed and size share the table's memory.",
    )


def _check_sigma(name: str, value: object) -> Schedule:
    schedule = check_schedule(name, value, positive=True)
    checks.real(f"the end of {name}", value_at(schedule, 1.0), positive=True)  # At 0 nothing is left to compare.
    return schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESSettings(CutoffSettings, KeySettings, NetworkSettings, GrowthSettings, SearchSettings, RunSettings):
    total_steps: int = same_as(RunSettings, "total_steps", 10_000_000)
    num_envs: int = same_as(RunSettings, "num_envs", 16)
    activation: str = same_as(RunSettings, "activation", "relu")  # With tanh, Pendulum stays in a local optimum.
    learning_rate: Schedule = same_as(FittingSettings, "learning_rate", 0.03)
    observation_clip: float = same_as(RunSettings, "observation_clip", 5.0)
    min_observation_std: float = same_as(RunSettings, "min_observation_std", 0.01)
    sigma: Schedule = setting(
        0.1, _check_sigma, "The standard deviation of the perturbations of the weights.", change=f.ANY_TIME
    )
    noise_rank: int | None = setting(
        None,
        f.optional(f.count),
        "Perturb each weight matrix by noise of this rank, which is faster for wide layers. None means full rank.",
    )
    action_head: str = same_as(SamplingSettings, "action_head")
    clip_actions: bool = same_as(SamplingSettings, "clip_actions")
    max_episode_steps: int | None = setting(
        None, f.optional(f.count), "Cut training episodes at this many steps.", change=f.ON_LOAD
    )
    min_steps: int = setting(
        0,
        functools.partial(checks.integer, maximum=10**8),
        "Add mirrored pairs to a generation until it has played this many steps.",
        change=f.ANY_TIME,
    )
    action_noise_std: float = setting(
        0.0,
        f.non_negative,
        "The standard deviation of the noise that is added to Box actions in training.",
        change=f.ANY_TIME,
    )
    survival_bonus: float = setting(
        0.0,
        checks.real,
        "An amount to subtract from each step's reward before the perturbed policies are compared.",
        change=f.ANY_TIME,
    )
    noiseless_episodes: int = setting(
        0,
        f.repeats_or_0,
        "The number of episodes that the unperturbed policy plays in each generation, only for the log.",
        change=f.ANY_TIME,
    )
    observation_stats_rate: float = setting(
        1.0,
        f.fraction,
        "The share of episodes that update the observation statistics.",
        needs=f.when("normalize_observations"),
        change=f.ANY_TIME,
    )


class Search:
    """From the scores of mirrored perturbations to the next center (algorithm 2)."""

    def __init__(self, settings: SearchSettings, size: int, low_rank: LowRank | None = None) -> None:
        self._slice_size = low_rank.slice_size if low_rank else size
        if settings.noise_table_size <= self._slice_size:
            needed = f"{self._slice_size:,} numbers of noise_rank={low_rank.rank}" if low_rank else f"{size:,} weights"
            raise ValueError(f"noise_table_size must exceed the {needed}, got {settings.noise_table_size:,}")
        self.follow(settings)
        self._size = size
        self._low_rank = low_rank
        self.table = NoiseTable(settings.noise_table_size, seed=settings.noise_table_seed)

    def follow(self, settings: SearchSettings) -> None:
        if (settings.top_directions or 0) > settings.population // 2:
            raise ValueError(
                f"top_directions must be at most the {settings.population // 2} pairs, got {settings.top_directions}"
            )
        checks.fits_in_memory(f"population={settings.population}", 128 * settings.population)
        self._settings = settings

    def initial_moments(self) -> Tree:
        return {"mean": np.zeros(self._size), "square": np.zeros(self._size)}

    def sample_offsets(self, rng: np.random.Generator, pairs: int) -> np.ndarray:
        return self.table.sample_offsets(rng, pairs, self._slice_size)

    def gradient(self, offsets: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Uphill. Each offset has two scores in a row: for adding its noise, and for subtracting it."""
        pairs = scores.astype(np.float64).reshape(-1, 2)
        if top := self._settings.top_directions:
            kept = np.argsort(-pairs.max(axis=1), kind="stable")[:top]
            offsets = offsets[kept]
            pairs = pairs[kept]
        utilities = TRANSFORMS[self._settings.return_transform](pairs)  # type: ignore[operator]
        differences = utilities[:, 0] - utilities[:, 1]
        if self._low_rank:
            return self._low_rank.weighted_sum(self.table.noise, offsets, differences) / pairs.size
        return self.table.weighted_sum(offsets, differences, self._size) / pairs.size

    @np.errstate(over="ignore", invalid="ignore")
    def climb(
        self, center: np.ndarray, gradient: np.ndarray, moments: Tree, number: int, rate: float
    ) -> tuple[np.ndarray, Tree]:
        """The center and the moments after step `number`, counted from 1."""
        momentum = self._settings.momentum
        descent = self._settings.weight_decay * center.astype(np.float64) - gradient
        step = mean = momentum * moments["mean"] + (1 - momentum) * descent
        square = moments["square"]
        if self._settings.optimizer == "adam":
            square = 0.999 * square + 0.001 * descent**2
            step = math.sqrt(1 - 0.999**number) / (1 - momentum**number) * mean / (np.sqrt(square) + 1e-8)
        return (center - rate * step).astype(center.dtype), {"mean": mean, "square": square}


class ESLearner:
    def __init__(self, run: Run[ESSettings]) -> None:
        self.run = run
        rank = run.settings.noise_rank
        self.search = Search(run.settings, len(run.weights), LowRank(run.actor, rank) if rank else None)
        self.moments = self.search.initial_moments()
        self.max_episode_return = -math.inf

    def draw(self, rng: np.random.Generator, sigma: float, max_steps: int, pairs: int) -> Population:
        settings = self.run.settings
        return Population(
            center=self.run.actor.weights,
            noise=self.search.table,
            offsets=self.search.sample_offsets(rng, pairs).repeat(2),
            sigmas=np.tile(np.array([sigma, -sigma], np.float32), pairs),
            # A pair meets the same episode, so its difference is due to the weights alone.
            streams=seeds.streams(rng, pairs, 2).repeat(2, axis=0),
            observed=(rng.random(2 * pairs) < settings.observation_stats_rate) & settings.normalize_observations,
            max_steps=max_steps,
            action_noise=settings.action_noise_std,
            survival_bonus=settings.survival_bonus,
            rank=settings.noise_rank or 0,
        )

    def learn(self, members: Population, scores: np.ndarray) -> Metrics:
        run = self.run
        rate = run.scheduled(run.settings.learning_rate)
        gradient = self.search.gradient(members.offsets[::2], scores)
        weights, self.moments = self.search.climb(run.weights, gradient, self.moments, run.updates + 1, rate)
        run.require_finite(weights, self.moments["square"])
        run.weights = weights
        run.updates += 1
        return {"gradient_norm": math.sqrt(np.square(gradient).sum()), "learning_rate": rate}

    def state_dict(self) -> Tree:
        return {**self.moments, "max_episode_return": self.max_episode_return}

    def load_state_dict(self, state: Tree) -> None:
        self.moments = {name: state[name] for name in self.moments}
        self.max_episode_return = state["max_episode_return"]


class ES(Agent[ESSettings]):
    """Evolution strategies: mirrored perturbations of the weights, ranked by their episodes' returns.

    - `return_transform`: "centered_rank" uses ranks from -1/2 to 1/2, and "standardized" divides the returns by their
    deviation. "sign" uses the sum of the rewards' signs, and "centered_sign_rank" the ranks of that sum. With
    `top_directions`, the transform sees only the pairs that are kept.

    - `min_steps`: any pairs that were played beyond it are dropped and not counted.

    - `action_noise_std` is in the actions' own units. Binned and clipped actions stay within their bounds.

    - `survival_bonus` does not change the logged returns. `noiseless_episodes` ignore `episode_cutoff`, and count as no
    steps.

    - On a compiled environment, each thread takes the next episode when it is free, and `num_envs` has no effect.

    It also logs `max_episode_return` (the best episode so far), `return_std` and `sigma`. Where they apply, it logs
    `episode_cutoff`, `noiseless_return` and `noiseless_length`.

    It differs from OpenAI's evolution-strategies-starter in these ways:

    - Quotas are filled in the pairs' order, not by whichever episodes finish first, so timing changes nothing.

    - Both members of a pair get the same random numbers, except in a VectorEnv object.

    - Tied returns share their average rank, and the number of evaluation episodes is fixed.

    - By default all episodes feed the observation statistics, since populations are small. The starter uses 1% for
    Humanoid.

    - The default `min_observation_std` is below the starter's 0.1, since MountainCar's speed never exceeds 0.07.

    - The default network is 64x64 with ReLU, and actions are scaled and clipped. For Humanoid the starter has 256x256
    with tanh, and does not clip.
    """

    name = "es"
    settings_class = ESSettings

    def build(self, run: Run[ESSettings]) -> None:
        settings = run.settings
        self._engine = run.open_engine(max_episode_steps=settings.max_episode_steps)
        policy = Policy(
            *self._engine.spaces,
            **run.architecture,
            action_head=settings.action_head,
            clip_actions=settings.clip_actions,
            seed=settings.seed,
        )
        run.start(policy)
        self.learner = run.learned.add(ESLearner(run))
        self.cutoff = EpisodeCutoff.if_enabled(run)
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        settings = self.settings
        require_float_actions(settings.action_noise_std, self.run.policy.action_space)
        checks.fits_in_memory(f"noiseless_episodes={settings.noiseless_episodes}", 128 * settings.noiseless_episodes)
        self.learner.search.follow(settings)

    def iterate(self, run: Run[ESSettings]) -> Metrics:
        settings = run.settings
        learner = self.learner
        sigma = run.scheduled(settings.sigma)
        max_steps = self.cutoff.steps if self.cutoff else UNLIMITED
        draw = functools.partial(learner.draw, run.rng("generation", run.updates), sigma, max_steps)
        members, outcomes, info = play_pairs(
            self._engine, run.actor, draw, settings.population // 2, settings.min_steps
        )
        scores = outcomes.returns - settings.survival_bonus * outcomes.lengths
        if not np.isfinite(scores).all():
            raise NonFiniteError("an episode's rewards add up to infinity; scale them down")
        noiseless = self._play_center()

        learner.max_episode_return = max(learner.max_episode_return, float(outcomes.returns.max()))
        metrics = {"max_episode_return": learner.max_episode_return, "return_std": float(outcomes.returns.std())}
        metrics |= learner.learn(members, outcomes.signs if settings.return_transform in SIGN_TRANSFORMS else scores)
        metrics |= {"sigma": sigma, **noiseless}
        if self.cutoff:
            metrics |= self.cutoff.adapt(outcomes.lengths)

        if members.observed.any():
            counts = outcomes.lengths[members.observed]
            run.observation_stats.merge_moments(counts, outcomes.means, outcomes.squared_deviations)
            run.adopt_observation_stats()
        run.count_episodes(Ended.in_turn(outcomes.returns, outcomes.lengths, info))
        run.steps += int(outcomes.lengths.sum())
        return metrics

    def _play_center(self) -> Metrics:
        run = self.run
        if not run.settings.noiseless_episodes:
            return {}
        streams = seeds.streams(run.rng("noiseless", run.updates), run.settings.noiseless_episodes, 2)
        outcomes, _ = self._engine.play(run.actor, unperturbed(run.actor, streams), explore=False)
        return {"noiseless_return": float(outcomes.returns.mean()), "noiseless_length": float(outcomes.lengths.mean())}
