"""config.toml: what a run is, in a form that people edit and `fastrl train --config` repeats.

Keys may be spelled like flags, and settings may stand above [settings]. A file may be UTF-8 or UTF-16, with a
byte-order mark and Windows line ends.
"""

import ast
import contextlib
import dataclasses
import json
import re
import reprlib
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fastrl._base import checks
from fastrl._base.atomic import replacing
from fastrl._base.errors import FileFormatError
from fastrl._base.paths import FilePath, full_path
from fastrl._base.treefile import Tree
from fastrl.envs.source import ENGINES, MAX_WORKERS
from fastrl.envs.spaces import Options
from fastrl.runs.seed_folders import check_seeds
from fastrl.storage.environments import stored_env_kwargs

CONFIG_NAME = "config.toml"
CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**18
MAX_DEPTH = 16
# What a file must not decide, or what differs from one use of it to the next.
_ONLY_TYPED = ("cluster", "out", "quiet")
# The parser's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}""", re.MULTILINE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """None is a key that the file lacks. The values of `settings` are as TOML has them."""

    algorithm: str | None = None
    subclass: str | None = None  # The name of a user's own class. It is only compared, never imported.
    env: str | None = None
    engine: str | None = None
    workers: int | None = None
    preset: bool | str | None = None
    seeds: tuple[int, ...] | None = None
    not_stored: tuple[str, ...] = ()  # Arguments that were Python objects.
    env_kwargs: Options | None = None
    search: Tree | None = None  # Changes to the space of `fastrl tune`.
    settings: Tree = dataclasses.field(default_factory=dict)


_KEYS = ("format_version", *(field.name for field in dataclasses.fields(Config)))


def _fits_toml(value: object, sequences: Collection[type] = (list,), depth: int = 0) -> bool:
    if depth > MAX_DEPTH:
        return False
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(item, sequences, depth + 1) for key, item in value.items())
    if isinstance(value, list | tuple) and type(value) in sequences:
        return all(_fits_toml(item, sequences, depth + 1) for item in value)
    return isinstance(value, bool | int | float | str)


def parse_env_kwargs(text: str) -> Options:
    """From JSON or a Python literal. Nothing is run."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := read(text), dict):
                return value
    raise ValueError(f"""expected a JSON object such as '{{"g": 9.81}}', got {reprlib.repr(text)}""")


def _can_write(env_kwargs: Options | None) -> bool:
    if env_kwargs is None or len(text := repr(env_kwargs)) > MAX_CONFIG_BYTES // 16:  # TOML takes far more room.
        return False
    with contextlib.suppress(ValueError):
        return _fits_toml(env_kwargs) or parse_env_kwargs(text) == env_kwargs
    return False


def config_of(checkpoint: Tree) -> Config:
    """The config of the agent whose checkpoint this is. Its settings are resolved, so it needs no preset."""
    stored = checkpoint["environment"]
    not_stored = set(checkpoint["not_stored"])
    config = Config(algorithm=checkpoint["algorithm"], subclass=checkpoint.get("subclass"), preset=False)
    if stored:
        config = dataclasses.replace(config, engine=stored["engine"], workers=stored["workers"])
    if stored and stored["id"]:
        env = f"{stored['module']}:{stored['id']}" if stored["module"] else stored["id"]
        kwargs = stored_env_kwargs(stored)
        if not _can_write(kwargs):
            kwargs = None
            not_stored = not_stored | {"env_kwargs"}
        config = dataclasses.replace(config, env=env, env_kwargs=kwargs)
    else:
        not_stored.add("env")
    return dataclasses.replace(config, not_stored=tuple(sorted(not_stored)), settings=checkpoint["settings"])


def _setting_as_toml(value: object) -> object:
    """TOML has no null, so a value that holds one is written as on the command line."""
    if value is None:
        return "none"
    return value if _fits_toml(value, (list, tuple)) else json.dumps(value)


def write_config(folder: Path, config: Config, name: str = CONFIG_NAME) -> None:
    table: Tree = {"format_version": CONFIG_VERSION}
    table |= {key: value for key, value in vars(config).items() if value not in (None, ())}
    table["settings"] = {key: _setting_as_toml(value) for key, value in config.settings.items()}
    if config.env_kwargs and not _fits_toml(config.env_kwargs):
        table["env_kwargs"] = repr(config.env_kwargs)
    text = f"# Repeat this run with: fastrl train --config {name}\n" + tomli_w.dumps(table)
    with replacing(folder / name) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def config_file(path: FilePath) -> Path:
    """The file itself, or the config of a run folder."""
    path = full_path(path)
    return path / CONFIG_NAME if path.is_dir() else path


def read_config(
    path: FilePath, settings_of: Mapping[str, Collection[str]] | None = None, algorithm: str | None = None
) -> Config:
    """Given the names of each algorithm's settings, it refuses any others. `algorithm` is the one that is wanted."""
    file = config_file(path)
    try:
        config = _interpret(_load_toml(file))
        return config if settings_of is None else _for_algorithm(config, settings_of, algorithm)
    except (ValueError, TypeError) as error:
        raise FileFormatError(f"cannot read {file}: {error}") from None


def _for_algorithm(config: Config, settings_of: Mapping[str, Collection[str]], wanted: str | None) -> Config:
    name = wanted if config.algorithm is None else checks.choice("algorithm", config.algorithm, settings_of)
    if wanted not in (None, name):
        raise ValueError(f"it is for {name}, not {wanted}")
    known = [*_KEYS, *(key for each, keys in settings_of.items() if name in (None, each) for key in keys)]
    for key in config.settings:
        if key == "search" and not any(key in keys for keys in settings_of.values()):
            raise TypeError(f"search must be a table, begun by [search]; got {reprlib.repr(config.settings[key])}")
        if key not in known:
            owners = [each for each, keys in settings_of.items() if key in keys]
            hint = f"it belongs to {', '.join(owners)}" if owners else checks.suggestion(key, known)
            raise ValueError(f"unknown key {key[:80]!r}{f' for {name}' if name else ''}; {hint}")
    if name is None:
        raise ValueError('it names no algorithm; add a line such as algorithm = "ppo"')
    return dataclasses.replace(config, algorithm=name)


def _load_toml(file: Path) -> Tree:
    if file.exists() and not file.is_file():  # Opening a pipe could wait for ever.
        raise ValueError("it is not a regular file")
    with open(file, "rb") as stream:
        data = stream.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {MAX_CONFIG_BYTES // 1024} KiB for a config file")
    try:
        text = re.sub(r"\r+\n?", "\n", data.decode(json.detect_encoding(data)))
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}{_advice(str(error), text)}") from None
    except RecursionError:
        raise ValueError(f"its values are nested more than {MAX_DEPTH} deep") from None


def _advice(problem: str, text: str) -> str:
    """The faulty line, and the rule of TOML that it most likely breaks."""
    if not (place := re.search(r"at line (\d+)", problem)):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip()
    if "\\" in line:
        rule = "; put a path with backslashes in single quotes"
    elif problem.startswith("Invalid value"):
        rule = '; text needs straight quotes, and the other words are true, false and "none"'
    else:
        rule = ""
    return f", in {line[:80]!r}{rule}"


def _flattened(table: Tree) -> Tree:
    """All keys in one table. They may be spelled as flags are, and stand on either side of [settings]."""
    nested = table.pop("settings", {})
    if not isinstance(nested, dict):
        raise TypeError(f"settings must be a table, begun by [settings]; got {reprlib.repr(nested)}")
    flat: Tree = {}
    for key, value in (*table.items(), *nested.items()):
        name = key.replace("-", "_").lower()
        if name in flat:
            raise ValueError(f"the key {name[:80]!r} is given twice")
        if name == "settings":
            raise ValueError("the settings belong in one table, begun by [settings]")
        if name in _ONLY_TYPED:
            raise ValueError(f"{name} cannot come from a file; type --{name} on the command line")
        if not _fits_toml(value):
            raise ValueError(f"{name[:80]!r} holds a date or a time, or is nested more than {MAX_DEPTH} deep")
        # Otherwise "runs\best.h5" would name a file with a backspace in it.
        if isinstance(value, str) and re.search(r"[\b\f\n\r\t]\w", value) and not value.lstrip().startswith(("[", "{")):
            raise ValueError(f"{name[:80]} is {value!r:.80}; put a path with backslashes in single quotes")
        flat[name] = value
    return flat


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text in quotes, got {reprlib.repr(value)}")
    return value.strip()


def _texts(name: str, value: object) -> tuple[str, ...]:
    return tuple(_text(name, each) for each in (value if isinstance(value, list) else [value]))


def _unquoted(value: object) -> object:
    """A whole number or a truth value that was written in quotes."""
    if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,8}|true|false", value.lower()):
        return json.loads(value.lower())
    return value


def _preset(name: str, value: object) -> bool | str:
    """Whether to use one, or the name of the one to use."""
    value = _unquoted(value.strip() if isinstance(value, str) else value)
    return value if isinstance(value, str) else checks.boolean(name, value)


def _env_kwargs(name: str, value: object) -> Options:
    try:
        return value if isinstance(value, dict) else parse_env_kwargs(str(value))
    except ValueError:
        raise TypeError(f"{name} must be a table, begun by [{name}]; got {reprlib.repr(value)}") from None


_READERS: dict[str, Callable[[str, object], Any]] = {
    "algorithm": lambda name, value: _text(name, value).lower(),
    "subclass": _text,
    "env": _text,
    "engine": lambda name, value: checks.choice(name, value, ENGINES),
    "workers": lambda name, value: checks.integer(name, _unquoted(value), 0, MAX_WORKERS),
    "preset": _preset,
    "seeds": check_seeds,
    "not_stored": _texts,
    "env_kwargs": _env_kwargs,
}


def _interpret(table: Tree) -> Config:
    version = checks.integer("format_version", _unquoted(table.get("format_version", CONFIG_VERSION)), 1)
    if version > CONFIG_VERSION:
        raise ValueError(
            f"it has format version {version}, and this fastrl reads 1 to {CONFIG_VERSION}; upgrade fastrl"
        )
    flat = _flattened(table)
    flat.pop("format_version", None)
    if not flat:
        raise ValueError('it is empty; expected keys such as algorithm = "ppo"')
    known = {key: read(key, flat.pop(key)) for key, read in _READERS.items() if key in flat}
    if "seeds" in known and "seed" in flat:
        raise ValueError("it has both seed and seeds; keep one")
    if isinstance(flat.get("search"), dict):  # Any other value may be a setting of a user's algorithm.
        known["search"] = flat.pop("search")
    return Config(**known, settings=flat)
