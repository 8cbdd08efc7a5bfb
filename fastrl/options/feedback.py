"""Learning from feedback: a function rates each step, a network predicts its ratings, and DQN acts on those too.

The function runs in Python between steps. A compiled environment is then stepped one call at a time, and still resumes
exactly.
"""

import dataclasses
import math
import reprlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from fastrl._base.buffers import frozen
from fastrl._base.errors import NonFiniteError
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl._base.values import as_array
from fastrl.arrays import ReplayBuffer
from fastrl.envs.spaces import ActionCodec
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.seam import Outputs
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import NetworkSpec
from fastrl.policies.actor import Actor, Acts
from fastrl.policies.policy import OUTPUT_GAIN, Policy
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.nets import Nets
from fastrl.training.parts import Group
from fastrl.training.replay_buffers import observation_field, observation_frames
from fastrl.training.replay_settings import OffPolicySettings
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.losses import Loss, gradient_of
from fastrl.updates.transitions import ADAM_EPSILON, Minibatches, Transitions, at_actions

# Actions are drawn from softmax(SHARPNESS * predicted feedback).
SHARPNESS = 10.0
# From an observation and an action to a rating, or to None for none.
Rate = Callable[..., float | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeedbackSettings:
    rl_importance: Schedule = setting(
        "linear:0,1,0.5",
        f.share_schedule,
        "With a feedback function, the share of actions that Q chooses. The predicted feedback chooses the rest.",
        change=f.ANY_TIME,
    )


def _restore(checkpoint: Tree, policy: Policy, given: Rate | None) -> Tree:
    parts = checkpoint.get("parts")
    if (isinstance(parts, dict) and "feedback" in parts) != (given is not None):
        missing = "the run learned from a function; pass it again as fastrl.load(path, feedback=...)"
        raise ValueError(missing if given is None else "feedback was given, but the run had none")
    return {"feedback": given} if given else {"rl_importance": 1}


RESTORED_FEEDBACK = {"feedback": _restore}


class FeedbackState(NamedTuple):
    feedback: AdamState


class FeedbackScalars(NamedTuple):
    adam: AdamScalars
    has_feedback: float  # 0 while the minibatches are only zeros


@dataclasses.dataclass(frozen=True)
class FeedbackStep:
    """The predicted rating of an action with several entries is the sum of its choices' outputs."""

    spec: NetworkSpec
    choice_counts: tuple[int, ...] | None = None

    def loss(self, weights: Tensor, batch: Transitions, has_feedback: Tensor) -> Loss:
        predictions = forward(self.spec, unflatten(self.spec, weights), batch.scaled(batch.observations))
        predicted = at_actions(predictions, batch.actions, self.choice_counts)
        error = has_feedback * tf.reduce_mean(tf.square(predicted - batch.scores))
        return Loss.of(error, feedback_loss=error)

    def __call__(
        self, state: FeedbackState, batch: Transitions, scalars: FeedbackScalars
    ) -> tuple[FeedbackState, dict[str, Tensor]]:
        gradient, loss = gradient_of(self.loss, state.feedback.weights, batch, scalars.has_feedback)
        return FeedbackState(state.feedback.step(gradient, batch.number, scalars.adam, ADAM_EPSILON)), loss.metrics


class Feedback:
    """The ratings are kept apart from the main replay, where rare ones would hardly ever be drawn."""

    def __init__(self, run: Run[OffPolicySettings], rate: Rate, nets: Group) -> None:
        if run.actor.frames:
            raise ValueError(
                "feedback rates observations as they came, so images cannot be resized, stacked or reordered"
            )
        if run.actor.spec.recurrent:
            raise ValueError("feedback rates single observations, so it cannot be combined with recurrent")
        self._run = run
        self._rate = rate
        self._actions = ActionCodec(run.envs.spaces[1])
        action = (run.actor.action_size,), "f4"
        self._fields: Tree = {"obs": observation_field(run), "action": action, "score": ((), "f4")}
        seed = run.derived_seed("feedback")
        ratings = ReplayBuffer(run.settings.buffer_size, self._fields, seed=seed, frames=observation_frames(run))
        self.ratings = run.add(ratings, "feedback")
        weights = run.actor.spec.initial_weights(run.rng("feedback weights"), OUTPUT_GAIN)
        self._nets = nets.add(Nets(run, FeedbackState(AdamState.start(weights))))
        run.objects_given.add("feedback")

    def watch(self, rows: np.ndarray, acts: Acts, valid: np.ndarray) -> None:
        """Asks about a step of each environment."""
        actions = self._actions.decode(acts.actions, valid.shape)
        for env in np.flatnonzero(valid):
            answer = self._rate(spaces.unflatten(self._run.envs.spaces[0], rows[env].copy()), actions[env])
            if answer is None:
                continue
            score = as_array(answer)
            if score is None or score.size != 1:
                raise TypeError(f"feedback must return a number or None, got {reprlib.repr(answer)}")
            if not math.isfinite(score.item()):
                raise NonFiniteError(f"feedback returned {answer} for env {env}; return None where there is none")
            self.ratings.add_one(obs=rows[env], action=acts.samples[env], score=score.item())

    @property
    def mentor(self) -> Actor:
        """The actor that follows the predicted ratings."""
        actor = self._run.actor
        weights = self._nets.state.feedback.weights.copy()
        parts = actor.spec.named(weights)
        parts["out/w"] *= SHARPNESS
        parts["out/b"] *= SHARPNESS
        return dataclasses.replace(actor, weights=frozen(weights, np.float32))

    def learn(self, sample: Sample) -> Outputs:
        """As many steps as Q takes on the sample, on minibatches of ratings."""
        settings = self._run.settings
        like = sample.minibatches
        if len(self.ratings):
            drawn = self.ratings.sample(settings.batch_size, batches=like.length)
        else:
            size = like.length, settings.batch_size
            drawn = {name: np.zeros((*size, *shape), dtype) for name, (shape, dtype) in self._fields.items()}
        columns = {"observations": drawn["obs"], "actions": drawn["action"], "scores": drawn["score"]}
        scalars = FeedbackScalars(AdamScalars(sample.learning_rate, settings.max_grad_norm), len(self.ratings) > 0)
        step = FeedbackStep(self._run.actor.spec, self._run.actor.choice_counts)
        return self._nets.update(step, Minibatches(columns, like.count, like.updates_before), scalars)
