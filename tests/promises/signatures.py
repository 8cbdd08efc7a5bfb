"""Whether one signature, given as text, accepts every call that another did."""

import ast
from typing import NamedTuple


class Signature(NamedTuple):
    positional: list[str]
    by_keyword: set[str]
    defaults: dict[str, str]
    stars: set[str]


def parsed(text):
    arguments = ast.parse(f"def function{text.replace('<factory>', 'factory')}: pass").body[0].args
    positional = [each.arg for each in arguments.posonlyargs + arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)}
    return Signature(
        positional,
        {each.arg for each in arguments.args + arguments.kwonlyargs},
        {name: ast.unparse(value) for name, value in defaults.items() if value},
        {star for star, present in (("*", arguments.vararg), ("**", arguments.kwarg)) if present},
    )


def extends(new_text, old_text):
    """Whether the new one is the old one, with at most further optional arguments."""
    if new_text == old_text:
        return True
    if any(not text or text.endswith("...)") for text in (new_text, old_text)):
        return False
    new = parsed(new_text)
    old = parsed(old_text)
    added = {*new.positional, *new.by_keyword} - {*old.positional, *old.by_keyword}
    leading = new.positional if "*" in old.stars else new.positional[: len(old.positional)]
    return (
        leading == old.positional
        and new.by_keyword >= old.by_keyword
        and new.defaults.items() >= old.defaults.items()
        and new.stars >= old.stars
        and added <= new.defaults.keys()
    )
