"""An expert whose action and value are further inputs of an actor and its critics, and whom the actor imitates.

The actor's loss gains the squared distance from the expert's action, weighted by `imitation_coef` times the mean size
of Q. Once a schedule has brought that weight to 0, the agent may improve on the expert. An expert runs in Python
between steps. A compiled environment is then stepped one call at a time, and still resumes exactly.
"""

import dataclasses
import os
from collections.abc import Callable

from fastrl._base.schedules import Numbers, Schedule
from fastrl._base.treefile import Tree
from fastrl.graphs.library import Tensor, tf
from fastrl.policies.guidance import Advisor, Guide, missing_expert
from fastrl.policies.policy import Policy, actor_of, advisor_of
from fastrl.policies.serialization import policy_from_tree
from fastrl.storage.checkpoints import interpreting, read_checkpoint
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.updates.transitions import Transitions


def _check_expert(name: str, value: object) -> object:
    if not (callable(value) or isinstance(value, str | os.PathLike | Policy | Agent | Advisor)):
        raise TypeError(f"{name} must be an agent, a policy, the path of one, or a function; got {value!r}")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertSettings:
    expert: str | Agent | Policy | Advisor | Callable[..., object] | None = setting(
        None,
        f.optional(_check_expert),
        "A saved agent or policy whose action and value are further inputs of the actor and the critics.",
    )
    imitation_coef: Schedule = setting(
        "linear:1,0,0.5",
        f.schedule,
        "The weight of the loss on the distance between the actor's action and the expert's.",
        needs=f.when("expert"),
        change=f.ANY_TIME,
    )


def _restore(checkpoint: Tree, policy: Policy, given: object) -> Tree:
    guide = actor_of(policy).extend
    if guide is None and given is not None:
        raise ValueError("expert was given, but the run had none")
    if guide and given is None:
        given = guide.expert if isinstance(guide, Guide) else missing_expert()
    return {"expert": given}


RESTORED_EXPERT = {"expert": _restore}


def has_expert(run: Run) -> bool:
    return run.settings_of(ExpertSettings).expert is not None


def with_any_expert(run: Run, policy: Policy) -> Policy:
    """The policy, consulting the expert if the settings name one."""
    expert = run.settings_of(ExpertSettings).expert
    if isinstance(expert, str):
        stored = read_checkpoint(run.paths["expert"], ["policy", "critic"])
        with interpreting(expert):
            expert = advisor_of(policy_from_tree(stored["policy"]), stored.get("critic"))
    elif isinstance(expert, Agent):
        critic = expert.run.attachments.get("critic")
        expert = advisor_of(expert.policy, critic() if critic else None)
    return policy if expert is None else policy.with_expert(expert)


def imitation_coef(run: Run, sample: Sample) -> Numbers | None:
    settings = run.settings_of(ExpertSettings)
    return None if settings.expert is None else sample.scheduled(settings.imitation_coef)


def imitation_loss(actions: Tensor, q: Tensor, batch: Transitions, coef: Tensor | None) -> Tensor:
    """The distance from the expert's action, scaled by the size of Q so that its weight suits any rewards."""
    if coef is None:
        return 0.0
    advised = batch.observations[:, -actions.shape[1] - 1 : -1]
    return coef * tf.stop_gradient(tf.reduce_mean(tf.abs(q))) * tf.reduce_mean(tf.square(actions - advised))
