"""Many off-policy iterations at a time, without Python between them.

A burst gives exactly what its iterations would give one by one. So it is tried whenever nothing needs to see the run in
between, and if anything goes wrong in it, the same iterations are taken singly, and the right one fails.
"""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from fastrl._base.errors import EnvError, NonFiniteError
from fastrl._ext import bursts as kernels
from fastrl._ext.rollout import Batch
from fastrl.arrays.replay.transitions import TransitionBuffer, drawn_ahead
from fastrl.graphs import seam, trees
from fastrl.graphs.player.bytecode import Place
from fastrl.graphs.runner import Runner, State
from fastrl.graphs.seam import Outputs, Step
from fastrl.policies.actor import Actor
from fastrl.rollouts.compiled_engine import CompiledEngine
from fastrl.storage.episodes import Ended
from fastrl.training.exploration import Explorer
from fastrl.training.replay import COLUMNS, Replay
from fastrl.training.replay_buffers import observation_field
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.training.samples import Cycle, Sample
from fastrl.updates.transitions import Minibatches, OnTransitions

# Of a burst's minibatches, which should stay in the cache.
MAX_BYTES = 2**22
# Minibatch rows times the multiplications of the actor: some 0.2 s, which is how long a signal may have to wait.
MAX_WORK = 2 * 10**9
MAX_ITERATIONS = 1024


class _NotInKernel(Exception):
    """TensorFlow runs the step."""


def _table(arrays: Iterable[np.ndarray], places: Iterable[Place], length: int) -> kernels.Table:
    rows = np.concatenate([array.reshape(length, -1) for array in arrays], axis=1, dtype=np.float32)
    return kernels.Table(rows, _parts(places))


def _parts(places: Iterable[Place]) -> np.ndarray:
    return np.array([(place.offset, place.size) for place in places], np.int64)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclasses.dataclass(frozen=True, eq=False)
class _MinibatchesAhead(Minibatches):
    """Drawn before all their steps are taken. Scanning them takes those steps."""

    burst: "_Burst"

    def scan(self, runner: Runner, step: Step, state: State, scalars: object, actor: Actor) -> tuple[State, Outputs]:
        return self.burst.play(
            OnTransitions(step, self.terms), state, {**self.columns, "number": self.numbers}, scalars
        )


class _Burst:
    """The first array of a step's state must be the weights that act."""

    def __init__(
        self,
        run: Run[OffPolicySettings],
        engine: CompiledEngine,
        explorer: Explorer,
        starts: np.ndarray,
        window: kernels.Window,
        window_rows: np.ndarray,
    ) -> None:
        self._run = run
        self._engine = engine
        self._explorer = explorer
        self._starts = starts
        self._window = window
        self._window_rows = window_rows

    def play(self, step: Step, state: State, columns: dict[str, np.ndarray], scalars: object) -> tuple[State, Outputs]:
        """Each of the `scalars` is one number, or one for each iteration. A failure changes nothing."""
        run = self._run
        iterations = len(self._starts)
        count = len(self._window_rows)
        leaves: list[float | np.ndarray] = []
        structure = trees.flatten(scalars, leaves)
        by_iteration = [np.broadcast_to(leaf, iterations) for leaf in leaves]

        # The program is that of a single iteration.
        order = np.arange(count // iterations)
        first_columns = {name: column[: len(order)] for name, column in columns.items()}
        first_scalars = run.actor.scaling, trees.unflatten(structure, (leaf[0] for leaf in by_iteration))
        signature, arguments = seam.prepare(step, state, first_columns, order, first_scalars)
        if (scan := run.runner.kernel_scan(signature)) is None:
            raise _NotInKernel
        places = scan.bytecode.places
        scaling_size = len(run.actor.scaling)
        outputs = np.empty((count, sum(place.size for place in places.outputs.values())), np.float32)

        with scan.staged(arguments) as stage, np.errstate(over="ignore"):
            updates = kernels.Updates(
                stage.step_function,
                stage.control_address,
                stage.arena,
                _parts(places.state),
                _read_only(stage.state[0]),
                shift=stage.scalars[0],
                scale=stage.scalars[1],
                scalars=_table(by_iteration, places.scalars[scaling_size:], iterations),
                minibatches=_table(columns.values(), places.batch, count),
                window_rows=self._window_rows,
                outputs=kernels.Table(outputs, _parts(places.outputs.values())),
            )
            with stage.helped(count):
                self._collect(updates)
            state = trees.unflatten(signature.state_structure, (array.copy() for array in stage.state))
        ends = np.cumsum([place.size for place in places.outputs.values()])
        return state, dict(zip(places.outputs, np.split(outputs, ends[:-1], axis=1), strict=True))

    def _collect(self, updates: kernels.Updates) -> None:
        run = self._run
        actor = run.actor
        stats = run.observation_stats.state_dict()
        scaling = kernels.Scaling(
            np.array([stats["count"]] if run.settings.normalize_observations else [], float),
            stats["mean"],
            stats["squared_deviations"],
            run.settings.min_observation_std,
            actor.scaling.shift.copy(),
            actor.scaling.scale.copy(),
        )
        behaviour = self._explorer.behaviour()
        present: kernels.Explorer = behaviour.argument  # type: ignore[assignment]
        # The kernel writes to these.
        explorer = present._replace(
            network=present.network._replace(shift=_read_only(scaling.shift), scale=_read_only(scaling.scale)),
            packed=actor.spec.new_packed(1),
            action_noise=present.action_noise.copy(),
        )
        explorer.packed[:] = present.packed
        exploration = self._explorer.exploration(False, self._starts)
        random_shares = np.full(len(self._starts), exploration.random_share, float)
        spreads = np.full(len(self._starts), exploration.spread, float)
        burst = kernels.Burst(explorer, random_shares, spreads, self._window, scaling, updates)
        behaviour = behaviour._replace(kernel=kernels.collect_and_update, argument=burst, single_threaded=True)
        length = (len(self._window.rewards) - self._window.earlier) // self._window.num_envs
        self.batch, self.info = self._engine.collect(actor, length, behaviour)

        present.action_noise[:] = explorer.action_noise
        if run.settings.normalize_observations:
            run.observation_stats.load_state_dict(stats | {"count": scaling.weight[0]})
            run.adopt_observation_stats()


class Bursts:
    """`wanted` is False where the algorithm needs Python between its iterations."""

    def __init__(self, run: Run[OffPolicySettings], replay: Replay, explorer: Explorer, wanted: bool = True) -> None:
        self._run = run
        self._replay = replay
        self._explorer = explorer
        self._wanted = wanted
        self._paused_until = 0
        run.keep_in_step(self._follow_settings)

    def _follow_settings(self) -> None:
        settings = self._run.settings
        self._steps = max(settings.train_every, settings.num_envs)  # of one iteration
        self._updates = self._steps // settings.train_every * settings.gradient_steps
        self._longest = self._most_iterations() if self._wanted and self._are_possible() else 0

    def _are_possible(self) -> bool:
        run = self._run
        settings = run.settings
        if not isinstance(run.envs, CompiledEngine) or not isinstance(self._replay.buffer, TransitionBuffer):
            return False
        iterations_are_alike = self._steps % settings.train_every == self._steps % settings.num_envs == 0
        one_thread_collects = run.envs.threads_for(run.actor, settings.num_envs, self._steps // settings.num_envs) == 1
        holds_floats = np.dtype(observation_field(run)[1]) == np.float32
        holds_returns = not settings.buffer_size or settings.buffer_size > settings.n_step * settings.num_envs
        is_uniform = not settings.prioritized_replay
        return iterations_are_alike and one_thread_collects and holds_floats and holds_returns and is_uniform

    def _most_iterations(self) -> int:
        actor = self._run.actor
        rows = self._updates * self._run.settings.batch_size
        row_bytes = 8 * (actor.spec.inputs + actor.action_size + 1)
        by_size = MAX_BYTES // ((rows + self._steps) * row_bytes)
        return min(MAX_ITERATIONS, by_size, MAX_WORK // (rows * actor.spec.multiplications))

    def _iterations_now(self) -> int:
        run = self._run
        is_under_way = run.steps >= max(run.settings.learning_starts, self._paused_until, 1)
        if not is_under_way or run.steps % self._steps or run.runner.in_use != "kernel":
            return 0
        return min(self._longest, (run.undisturbed_until - run.steps) // self._steps)

    def play(self, learn: Callable[[Sample], Outputs]) -> Cycle | None:
        """As many iterations as may be taken at once, with `learn` for their updates. None if that is under two."""
        run = self._run
        iterations = self._iterations_now()
        if iterations < 2 or (window := self._new_window(iterations * self._steps)) is None:
            return None
        assert isinstance(run.envs, CompiledEngine)
        assert isinstance(self._replay.buffer, TransitionBuffer)
        cycle = Cycle(run, run.steps + self._steps * np.arange(iterations))
        count = iterations * self._updates
        positions = run.steps + np.arange(count + 1) * self._steps // self._updates
        updates_before = run.updates + self._updates * np.arange(iterations)
        added = window.earlier + self._steps * np.arange(1, iterations + 1).repeat(self._updates)
        try:
            with drawn_ahead(self._replay.buffer, run.settings.batch_size, window.earlier, added) as (drawn, rows):
                burst = _Burst(run, run.envs, self._explorer, np.asarray(cycle.start), window, rows)
                columns = {column: drawn[field] for field, column in COLUMNS.items() if field in drawn}
                if not run.source.may_give_masks:
                    columns = {name: column for name, column in columns.items() if not name.endswith("masks")}
                minibatches = _MinibatchesAhead(columns, count, run.updates, burst)
                cycle.record(learn(Sample(run, minibatches, positions, cycle, updates_before.tolist())))
        except (EnvError, NonFiniteError, _NotInKernel):
            self._paused_until = int(positions[-1])
            return None
        self._replay.store(burst.batch)
        run.episodes.add(Ended.in_batch(burst.batch, burst.info), run.recent.count, run.steps)
        run.steps = int(positions[-1])
        cycle.end = cycle.start + self._steps
        cycle.counters = {"steps": cycle.end, "updates": updates_before + self._updates}
        cycle.counters |= self._count_episodes(burst.batch, burst.info, iterations)
        return cycle

    def _new_window(self, room: int) -> kernels.Window | None:
        """None while the steps before it are not known, as after a resume."""
        settings = self._run.settings
        earlier = self._replay.unfinished.rows()
        if earlier is None:
            return None
        arrays = [np.concatenate([rows, np.zeros((room, *rows.shape[1:]), rows.dtype)]) for rows in earlier]
        return kernels.Window(*arrays, len(earlier[0]), settings.num_envs, settings.n_step, settings.gamma)  # type: ignore[call-arg, arg-type]

    def _count_episodes(self, batch: Batch, info: np.ndarray, iterations: int) -> dict[str, np.ndarray]:
        """The metrics of the latest episodes after each iteration."""
        recent = self._run.recent
        ended = (batch.terminated | batch.truncated).reshape(iterations, -1)
        returns = batch.episode_returns.reshape(ended.shape)
        lengths = batch.episode_steps.reshape(ended.shape) + 1
        # The iteration after an ending matters too, since it drops what is beyond the usual number of episodes.
        has_endings = ended.any(axis=1)
        may_change = has_endings | np.append(True, has_endings[:-1])
        edges = np.append(0, ended.sum(axis=1).cumsum())  # between the iterations' rows of info
        stages = []
        for i in np.flatnonzero(may_change):
            recent.begin_iteration()
            recent.add(returns[i, ended[i]], lengths[i, ended[i]], info[edges[i] : edges[i + 1]])
            stages.append(recent.metrics())
        latest = may_change.cumsum() - 1
        return {name: np.array([stage[name] for stage in stages])[latest] for name in stages[0]}
