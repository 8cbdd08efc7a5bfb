"""One step of a policy, from an observation and a state to an action and the next state."""

import math

import numpy as np
from gymnasium import Space

from fastrl._ext import heads as kernels
from fastrl.envs.masks import MaskCodec
from fastrl.envs.spaces import ActionCodec, columns_like
from fastrl.export.graph import Input, Model, Tensor, any_of, apply, clip, constant, join, reduce, where
from fastrl.export.networks import Network, scaled
from fastrl.policies.actor import Actor
from fastrl.policies.coded_actor import CodedActor
from fastrl.policies.critic import Critic
from fastrl.policies.exporting.actions import actions_of, ports_of, samples_of
from fastrl.policies.exporting.masks import allowed_by
from fastrl.policies.exporting.observations import Observation
from fastrl.policies.guidance import Advisor, Guide


def _stacks_frames(actor: Actor) -> bool:
    return actor.frames is not None and actor.frames.count > 1


def _value(critic: Critic, row: Tensor, samples: Tensor) -> Tensor:
    """As `Critic.q`."""
    inputs = join([scaled(row, critic.scaling), samples])
    estimates = join(Network(critic.spec, weights)(inputs)[0] for weights in critic.weights)
    if critic.quantiles:
        return reduce("sum", estimates) / estimates.size
    return reduce("max", estimates * -1.0) * -1.0


class _Step:
    """The state is that of `Policy.step`. After a stack of frames, it also has a flag that the episode has begun."""

    def __init__(self, actor: Actor, observation: Observation) -> None:
        self._actor = actor
        self._observation = observation
        self.state = Input((actor.state_size + _stacks_frames(actor),), (), 0.0).whole()
        self.next_state: list[Tensor] = []
        self.faults = [observation.is_faulty]
        if self.state.size:
            self.faults.append(apply("not_finite", self.state))

    def samples(self, allowed: Tensor | None) -> Tensor:
        actor = self._actor
        inputs = self._frames() if actor.frames else self._observation.row()
        if isinstance(actor, CodedActor):
            inputs = self._with_code(actor, inputs)
        return self._samples(actor, self._with_advice(actor, inputs), allowed)

    def _samples(self, actor: Actor, inputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        network = Network(actor.spec, actor.weights)
        outputs, memory = network(scaled(inputs, actor.scaling), self.state[: actor.spec.memory_size])
        self.next_state[:0] = memory
        self.faults.append(apply("not_finite", outputs))
        return samples_of(actor.head, outputs, allowed)

    def _frames(self) -> Tensor:
        images = self._actor.images
        if _stacks_frames(self._actor):
            pixels = self._observation.stacks(images, self.state[self._actor.spec.memory_size : -1], self.state[-1])
            self.next_state += [pixels, constant([1.0])]
        else:
            pixels = self._observation.pixels(images)
        return join([pixels, *self._observation.beside(images)])

    def _with_code(self, actor: CodedActor, row: Tensor) -> Tensor:
        """As `CodedActor.decide`."""
        code = row[:0]
        for level, interval, start in reversed(list(zip(actor.above, actor.intervals, actor.starts, strict=False))):
            wait = self.state[start : start + 1]
            chooses = apply("less_equal", wait, 0.0)
            chosen = self._samples(level, join([row, code]))
            held = where(chooses, chosen, self.state[start + 1 : start + 1 + level.action_size])
            self.next_state[:0] = [where(chooses, interval or 1, wait) - (interval is not None), held]
            code = held if level.spec.log_stds else apply("equal", held, np.arange(level.head.edges[-1]))
        return join([row, code])

    def _with_advice(self, actor: Actor, row: Tensor) -> Tensor:
        """As `Guide`."""
        guide = actor.extend
        if guide is None:
            return row
        if not (isinstance(guide, Guide) and isinstance(guide.expert, Advisor)):
            raise ValueError(
                "cannot export a policy whose expert is a Python function; give it a policy with with_expert(expert)"
            )
        expert = guide.expert
        columns = columns_like(guide.observation_space, expert.policy.observation_space)
        seen = self._with_advice(expert.actor, row[columns])
        samples = self._samples(expert.actor, seen)
        centre, radius = guide.head.table[[kernels.CENTER, kernels.RADIUS]]
        advice = (actions_of(expert.actor.head, samples) - centre) / np.where(radius > 0, radius, np.inf)
        value = _value(expert.critic, seen, samples) if expert.critic else constant([0.0])
        self.faults.append(apply("not_finite", value))
        return join([row, clip(advice, -1.0, 1.0), value])


def model_of(actor: Actor, observation_space: Space, actions: ActionCodec, masks: MaskCodec, takes_mask: bool) -> Model:
    observation = Observation(observation_space)
    mask = Input((masks.size,), (), 1.0).whole() if takes_mask and masks.size else None
    allowed = allowed_by(masks, mask, observation)
    step = _Step(actor, observation)
    action = actions_of(actor.head, step.samples(allowed and allowed.flags))
    failed = any_of(*step.faults, *([allowed.is_faulty] if allowed else []))
    remembers = step.state.size > 0
    return Model(
        observations=observation.ports,
        actions=ports_of(actions, where(failed, math.nan, action)),
        action_has_parts=actions.has_parts,
        failed=failed,
        mask=mask,
        state=step.state if remembers else None,
        next_state=where(failed, step.state, join(step.next_state)) if remembers else None,
    )
