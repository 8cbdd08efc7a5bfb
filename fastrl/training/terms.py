"""A run's loss terms: what their steps need to know, and the columns that they read."""

from collections.abc import Collection

from fastrl.envs.spaces import ActionCodec, has_parts
from fastrl.policies.inputs import parts_of
from fastrl.policies.policy import Policy, actor_of
from fastrl.updates.loss_terms import LossTerm, Terms, View


def terms_for(policy: Policy, terms: tuple[LossTerm, ...], is_sampling: bool, further: Collection[str] = ()) -> Terms:
    """`further` names the algorithm's columns besides those that all have."""
    actor = actor_of(policy)
    if actor.extend:
        raise ValueError("loss_terms cannot be combined with an expert")
    if actor.spec.recurrent and not is_sampling:
        raise ValueError("loss_terms can be combined with recurrent only in the on-policy algorithms")
    space = policy.observation_space
    parts = tuple(parts_of(space, actor.images))
    actions = ActionCodec(policy.action_space)
    view = View(actor.spec, parts, has_parts(space), actions, actor.head.kind, actor.choice_counts, is_sampling)
    available = frozenset({"observations", "next_observations", "term_noise", "actions", "rewards", *further})
    return Terms.checked(terms, view, available)


def require_same_terms(first: Terms | None, now: tuple[LossTerm, ...]) -> None:
    before = [(term.name, term.function) for term in first.terms] if first else []
    if before != [(term.name, term.function) for term in now]:
        raise ValueError("of loss_terms, only the weights can change once a run has begun")
