"""The settings that are a user's own code, and what `load` does about them."""

import dataclasses
import reprlib
import warnings
from collections.abc import Mapping

from fastrl._base import user_lines
from fastrl._base.schedules import Schedule, check_schedule
from fastrl._base.treefile import Tree
from fastrl.networks.own import NetworkFunction, check_network
from fastrl.networks.spec import act_alike
from fastrl.networks.torso import Torso
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.updates.loss_terms import LossTerm

CODE_SETTINGS = ("network", "value_network", "loss_terms")
# A loss term as files hold it: its name and its weight.
StoredTerm = dict[str, Schedule]


def _check_terms(name: str, value: object) -> tuple[LossTerm | StoredTerm, ...]:
    terms = tuple(value) if isinstance(value, list | tuple) else (value,)
    for term in terms:
        if isinstance(term, dict) and term.keys() == {"name", "weight"}:
            check_schedule(f"each weight in {name}", term["weight"])
        elif not isinstance(term, LossTerm):
            remedy = "; on the command line, type --loss-terms MODULE:NAME" if isinstance(term, str) else ""
            raise TypeError(f"{name} must be a list of fastrl.LossTerm, got {reprlib.repr(value)}{remedy}")
    names = [term["name"] for term in _stored_terms(terms)]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise ValueError(f"{name} has two terms with the name {repeated[0]!r}")
    return terms


def _stored_terms(terms: tuple[LossTerm | StoredTerm, ...]) -> tuple[StoredTerm, ...]:
    return tuple(term if isinstance(term, dict) else {"name": term.name, "weight": term.weight} for term in terms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    network: NetworkFunction | Torso | None = setting(
        None,
        f.optional(check_network),
        "Your own network function, in place of the hidden layers. The flag takes MODULE:FUNCTION.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueNetworkSettings:
    value_network: NetworkFunction | None = setting(
        None,
        f.optional(check_network),
        "Your own network function for the value network or the critics. None means one like the policy's.",
    )

    def check_together(self) -> None:
        if self.value_network and getattr(self, "value_hidden", None) is not None:
            raise ValueError("give either value_network or value_hidden")
        if self.value_network and (baseline := getattr(self, "baseline", "network")) != "network":
            raise ValueError(f"value_network needs baseline='network', got baseline={baseline!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossTermSettings:
    loss_terms: tuple[LossTerm, ...] = setting(
        (),
        _check_terms,
        "Your own terms to add to the policy's loss. The flag takes MODULE:NAME of a LossTerm or of a list of them.",
        change=f.ANY_TIME,
        store=_stored_terms,
    )


def require_functions(terms: tuple[LossTerm, ...]) -> None:
    for term in terms:
        if isinstance(term, dict):
            raise ValueError(f"the loss term {term['name']!r:.80} has no function; give a fastrl.LossTerm")


def places_of(settings: object) -> list[str]:
    """Where each function of the user's is."""
    functions = {name: getattr(settings, name, None) for name in ("network", "value_network")}
    functions |= {f"the loss term {term.name!r}": term.function for term in getattr(settings, "loss_terms", ())}
    return [role + user_lines.place_of_function(function) for role, function in functions.items() if callable(function)]


def _missing(name: str) -> ValueError:
    flag = name.replace("_", "-")
    return ValueError(
        f"the run's {name} is code of your own, which no file holds; pass it again as fastrl.load(path, {name}=...),"
        f" or as --{flag} MODULE:NAME"
    )


def _with_stored_weights(stored: tuple[StoredTerm, ...], given: object) -> tuple[LossTerm, ...]:
    terms = {term.name: term for term in _check_terms("loss_terms", given) if isinstance(term, LossTerm)}
    names = [str(term["name"]) for term in stored]
    if sorted(terms) != sorted(names):
        raise ValueError(f"the run has the loss terms {reprlib.repr(names)}, but loss_terms has {list(terms)}")
    for name, term in zip(names, stored, strict=True):
        if terms[name].weight != term["weight"]:
            warnings.warn(
                f"the loss term {name!r} goes on with the run's weight {term['weight']!r}, not {terms[name].weight!r};"
                " agent.set(loss_terms=...) changes it",
                stacklevel=4,
            )
    return tuple(dataclasses.replace(terms[str(term["name"])], weight=term["weight"]) for term in stored)


def restored_code(checkpoint: Tree, stored: object, torso: Torso | None, given: Mapping[str, object]) -> Tree:
    """The arguments for a run with those `stored` settings, whose policy has that `torso`."""
    stored_terms = getattr(stored, "loss_terms", ())
    # An algorithm's own torso is no setting.
    torso = torso if "network" in checkpoint["not_stored"] else None
    had = {"network": torso, "value_network": checkpoint.get("value_network"), "loss_terms": stored_terms}
    arguments: Tree = {}
    for name in CODE_SETTINGS:
        if not (had[name] and hasattr(stored, name)):
            if given[name]:
                raise ValueError(f"{name} was given, but the run had none")
        elif given[name] is not None:
            arguments[name] = _with_stored_weights(stored_terms, given[name]) if name == "loss_terms" else given[name]
        elif name == "network" and not hasattr(stored, "runner"):
            arguments[name] = torso  # Without gradients, its program is enough.
        else:
            raise _missing(name)
    return arguments


def require_same_network(name: str, function: object, stored: Torso | None, own: Torso | None) -> None:
    if not act_alike(stored, own):
        where = user_lines.place_of_function(function)
        raise ValueError(f"{name}{where} is not the function that the run was trained with, or has changed since")
