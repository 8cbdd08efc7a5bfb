"""The agent around a user's step: its policy, exploration, replay and loop."""

import abc
import dataclasses
import re
import reprlib
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, user_lines
from fastrl._base.schedules import Numbers
from fastrl.graphs import trees
from fastrl.graphs.seam import Outputs, Step
from fastrl.parts.settings import FOR_THE_STEP, ContinuousSettings, DiscreteSettings, OwnSettings, step_settings_of
from fastrl.parts.steps import OwnStep, checked_state, require_value
from fastrl.parts.tools import Network
from fastrl.policies.policy import Policy
from fastrl.training import fields as f
from fastrl.training.action_spaces import unsupported
from fastrl.training.actor_critic import squashed_policy
from fastrl.training.agent import Agent
from fastrl.training.exploration import Exploration, Explorer
from fastrl.training.nets import Nets
from fastrl.training.off_policy import OffPolicyLoop
from fastrl.training.replay import Replay
from fastrl.training.run import Run
from fastrl.training.samples import Sample

CRITIC_GAIN = 0.1
_LOGGED = r"iteration|steps|updates|episodes|seconds|steps_per_second|learning_rate|epsilon|errors|latest_return"
_LOGGED += r"|success_rate|episode_(return|length)|eval_.*"


def _check_class(algorithm: type["OffPolicyAgent"]) -> None:
    name = getattr(algorithm, "name", None)
    if not isinstance(name, str):
        raise TypeError(f'it needs a line such as `name = "mine"`, got {reprlib.repr(name)}')
    settings = getattr(algorithm, "settings_class", None)
    if not (isinstance(settings, type) and issubclass(settings, DiscreteSettings | ContinuousSettings)):
        raise TypeError("its settings_class must be parts.DiscreteSettings, parts.ContinuousSettings or a subclass")
    if "__dataclass_fields__" not in vars(settings):
        raise TypeError(
            f"its {settings.__name__} needs the decorator @dataclasses.dataclass(frozen=True, kw_only=True)"
        )
    if not (isinstance(algorithm.metrics, tuple | list) and algorithm.metrics):
        raise TypeError(
            f'its metrics must be a tuple of names such as ("loss",), got {reprlib.repr(algorithm.metrics)}'
        )
    for metric in algorithm.metrics:
        if not (isinstance(metric, str) and metric.isidentifier()) or re.fullmatch(_LOGGED, metric):
            raise ValueError(f"its metrics must be plain names that fastrl does not use, got {reprlib.repr(metric)}")


class _Learner:
    def __init__(self, run: Run[OwnSettings], step: OwnStep, state: tuple) -> None:
        self._run = run
        self._step = step
        self._nets = run.learned.add(Nets(run, state), "nets")
        self._meets_masks = False
        run.after_loading.append(self._publish)

    def _publish(self) -> None:
        self._run.weights = trees.leaves_of(self._nets.state)[0]

    def _expected(self, sample: Sample) -> tuple[str, ...]:
        settings = self._run.settings
        fields = f.declared(settings)
        chosen = [name for name in FOR_THE_STEP if getattr(settings, name) != fields[name].default]
        next_masks = sample.minibatches.columns.get("next_masks")
        self._meets_masks |= next_masks is not None and not next_masks.all()
        is_biased = settings.prioritized_replay and bool(settings.priority_beta)
        return (*chosen, *["next_masks"] * self._meets_masks, *["weights"] * is_biased)

    def learn(self, sample: Sample) -> Outputs:
        run = self._run
        values = {name: getattr(run.settings, name) for name in step_settings_of(run.settings)}
        scalars = {name: None if value is None else sample.scheduled(value) for name, value in values.items()}
        minibatches = sample.minibatches
        if not self._step.choices:
            minibatches = minibatches.with_columns(noise=sample.action_noise(1)[0])
        elif sample.masks is not None:
            minibatches = minibatches.with_columns(masks=sample.masks)
        step = dataclasses.replace(self._step, expected=self._expected(sample))
        outputs = self._nets.update(step, minibatches, scalars)
        run.require_finite(self._nets.state)
        self._publish()
        run.updates += minibatches.count
        return outputs


class OffPolicyAgent(Agent[Any]):
    """The base class for an algorithm of your own that learns from a replay buffer.

    A subclass sets `name`, `settings_class` and `metrics`, and implements `define`. `metrics` has the names of the
    numbers that its step returns. The algorithm then also takes `network` and `loss_terms`.

    The step's third argument, `settings`, has the current values of your float settings, and of `learning_rate`,
    `max_grad_norm`, `tau` and `gamma`. Anything else that the step needs must be one of its fields: its networks, and
    any int, bool or str from `self.settings`.

    To support `prioritized_replay`, average the loss with `batch.mean`, and add each row's error to the step's metrics
    as "errors".

    fastrl tries the step at the first update. If it uses an operation that the player lacks, you get a warning and the
    step runs in TensorFlow. You also get a warning if you set `tau`, or the environment gives masks, and the step never
    reads them. On a compiled environment without masks, many iterations run in one call, as they do for DQN.

    The step is traced again in each process, which imports TensorFlow, because fastrl cannot tell whether your code has
    changed. To cache it on disk, give the classes of the step and the state an attribute such as `cache_version = "1"`.
    Change that value whenever you change the step or anything that it calls.
    """

    uses_clusters = False
    metrics: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if getattr(cls.define, "__isabstractmethod__", False) and not hasattr(cls, "name"):
            return  # It is only a base of others.
        try:
            if getattr(cls.define, "__isabstractmethod__", False):
                raise TypeError("it needs the method define(self, network, weights)")
            _check_class(cls)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{cls.__name__}{user_lines.place_of_caller()}: {error}") from None

    @abc.abstractmethod
    def define(self, network: Network, weights: np.ndarray) -> tuple[Step, tuple]:
        """Given the policy's network and its first weights, returns the step and its first state.

        The step is a frozen dataclass that is called as `step(state, batch, settings)`, and returns the next state
        and a dict of metrics. The state is a NamedTuple of `Adam`s and arrays, and its first field is what acts.
        """

    def new_critic(self, outputs: int = 1) -> tuple[Network, np.ndarray]:
        """Make a further network inside `define`, and return it with its first weights.

        With continuous actions, it is called as `critic(weights, observations, actions)`, and follows the settings
        `value_hidden`, `value_network` and `value_keys`.
        """
        run = self.run
        outputs = checks.integer("outputs", outputs, 1)
        action_size = 0 if isinstance(run.settings, DiscreteSettings) else run.actor.action_size
        spec = run.value_spec(run.actor.spec, getattr(run.settings, "value_hidden", None), actions=action_size)
        spec = dataclasses.replace(spec, outputs=outputs)
        self._critic_count += 1
        weights = spec.initial_weights(run.rng("value weights", self._critic_count), CRITIC_GAIN)
        return Network(spec, action_size), weights

    def _new_policy(self, run: Run[Any]) -> Policy:
        if isinstance(run.settings, ContinuousSettings):
            return squashed_policy(run, type(self).__name__, "tanh", guided=False)
        if not isinstance(action_space := run.envs.spaces[1], spaces.Discrete):
            raise unsupported(type(self).__name__, "Discrete actions", action_space)
        return Policy(*run.envs.spaces, **run.architecture, layer_norm=run.settings.layer_norm, seed=run.settings.seed)

    def _new_learner(self, run: Run[Any]) -> _Learner:
        self._critic_count = 0
        with user_lines.blaming("define", self.define):
            defined = self.define(Network(run.actor.spec), run.weights.copy())
        where = user_lines.place_of_return(self.define)
        if type(defined) is not tuple or len(defined) != 2:
            raise TypeError(f"define{where} must return a step and its first state, got {reprlib.repr(defined)}")
        for name in ("value_hidden", "value_network", "value_keys"):
            if getattr(run.settings, name, None) is not None and not self._critic_count:
                raise ValueError(f"{name} is for critics, but define{where} never calls new_critic")
        step, state = defined
        require_value(step, where)
        choices = run.actor.spec.outputs if isinstance(run.settings, DiscreteSettings) else 0
        return _Learner(run, OwnStep(step, tuple(self.metrics), choices, ()), checked_state(state, run.weights, where))

    def _exploration(self, warming_up: bool, steps: int | np.ndarray) -> Exploration:
        run = self.run
        if isinstance(run.settings, ContinuousSettings):
            return Exploration(run.actor, warming_up, spread=run.scheduled_at(run.settings.action_noise_std, steps))
        return Exploration(run.actor, 1.0 if warming_up else run.scheduled_at(run.settings.epsilon, steps))

    def build(self, run: Run[Any]) -> None:
        engine = run.open_engine()
        run.start(self._new_policy(run))
        learner = self._new_learner(run)
        explorer = run.add(Explorer(run, self._exploration), "exploration")
        # A burst's minibatches have only the successors' masks.
        in_bursts = not run.source.may_give_masks
        self._loop = OffPolicyLoop(run, Replay(run, engine, explorer), learner.learn, in_bursts=in_bursts)

    def iterate(self, run: Run[Any]) -> dict[str, Numbers]:
        cycle = self._loop.iterate()
        metrics = cycle.means(*self.metrics) | {"learning_rate": cycle.learning_rate}
        if isinstance(run.settings, DiscreteSettings):
            metrics["epsilon"] = run.scheduled_at(run.settings.epsilon, cycle.start)
        return metrics
