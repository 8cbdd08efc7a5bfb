"""Nested tuples, NamedTuples and dicts of arrays, taken apart and put together again."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    kind: type
    keys: tuple[str, ...]  # of a dict
    children: tuple["Structure", ...]


LEAF = "leaf"
# All of a tree but its leaves. None stands for itself. It is hashable.
Structure = Branch | str | None


def flatten(tree: object, leaves: list[Any]) -> Structure:
    """Appends the tree's leaves to `leaves`."""
    if tree is None:
        return None
    if isinstance(tree, tuple):
        return Branch(type(tree), (), tuple([flatten(child, leaves) for child in tree]))
    if isinstance(tree, dict):
        return Branch(dict, tuple(tree), tuple([flatten(child, leaves) for child in tree.values()]))
    leaves.append(tree)
    return LEAF


def unflatten(structure: Structure, leaves: Iterator[object]) -> Any:
    """Takes as many of the `leaves` as the structure has room for."""
    if structure is None:
        return None
    if isinstance(structure, str):
        return next(leaves)
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.kind is dict:
        return dict(zip(structure.keys, children, strict=True))
    return tuple(children) if structure.kind is tuple else structure.kind(*children)


def leaves_of(tree: object) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves
