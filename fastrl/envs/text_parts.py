"""Parts of a Dict observation that are text, such as MiniGrid's mission. No network reads them."""

import warnings
from collections.abc import Collection

from gymnasium import Space, spaces


def _is_text(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _only_text(space: Space) -> bool:
    return all(map(_only_text, space.values())) and bool(space) if isinstance(space, spaces.Dict) else _is_text(space)


def without_text(space: Space, named: Collection[str] = ()) -> Space:
    """Parts that the user has `named` stay, as does a space with nothing else, so that they are refused."""
    if not isinstance(space, spaces.Dict) or _only_text(space):
        return space
    parts = [(key, without_text(part)) for key, part in space.items() if key in named or not _only_text(part)]
    is_whole = len(parts) == len(space) and all(part is space[key] for key, part in parts)
    return space if is_whole else spaces.Dict(parts)


def _missing(whole: Space, kept: Space, name: str) -> list[str]:
    if not (isinstance(whole, spaces.Dict) and isinstance(kept, spaces.Dict)):
        return []
    names = {key: f"{name}[{key!r}]" for key in whole}
    within = [each for key in kept for each in _missing(whole[key], kept[key], names[key])]
    return [*(names[key] for key in whole if key not in kept.spaces), *within]


def warn_of_text(space: Space, named: Collection[str] = ()) -> None:
    """If `without_text` leaves any out."""
    if missing := _missing(space, without_text(space, named), "observation"):
        warnings.warn(
            f"a policy cannot read text, so it leaves out {' and '.join(missing)};"
            " if the text varies and the task depends on it, turn it into numbers with a wrapper",
            stacklevel=3,
        )
