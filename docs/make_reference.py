"""Writes settings.md and api.md from the code: python docs/make_reference.py"""

import functools
import importlib
import inspect
import re
import typing
from fnmatch import fnmatchcase
from pathlib import Path

import fastrl
from fastrl import parts
from fastrl._base.overridable import overridable_property
from fastrl.algorithms.catalog import ALGORITHMS
from fastrl.training.agent import Agent
from fastrl.training.defaults import UNTRIED, all_rules
from fastrl.training.fields import Change, declared
from fastrl.training.settings import RunSettings

PUBLIC_MODULES = (
    "fastrl",
    "fastrl.arrays",
    "fastrl.arrays.batching",
    "fastrl.arrays.integers",
    "fastrl.arrays.shapes",
    "fastrl.envs.wrappers",
    "fastrl.parts",
    "fastrl.rewards",
    "fastrl.statistics",
    "fastrl.integrations.sb3",
)
NOTICE = "<!-- Written by make_reference.py. Edit the docstrings and the settings' help instead. -->"
_SPECIAL = ("__call__", "__len__")
_HOOKS = ("build", "iterate", "tasks")  # An algorithm's own business, and no promise.
_MADE_BY_FASTRL = (parts.Batch, parts.Network, fastrl.Layers, fastrl.TermBatch, fastrl.TermPolicy)
_INTERNAL_ARGUMENTS = {"Policy.__init__": "images", "Context.__init__": "runner"}

# The topic of a name in `fastrl` itself, by the folders that define it. Other modules are topics of their own.
_API_TOPICS = {
    "Algorithms": ("algorithms", "training"),
    "Environments": ("envs",),
    "Policies": ("policies",),
    "Evaluation": ("rollouts",),
    "Files": ("storage", "runs"),
    "Your own networks and losses": ("networks", "updates"),
    "Buffers and array functions": ("arrays",),
    "Errors": ("_base",),
}
# Each family shares its tables, which have a column for each member.
_FAMILIES = {
    "Policy gradients": ("PPO", "TRPO", "TNPG", "VPG", "NPO"),
    "Q-learning": ("DQN", "PQN"),
    "Off-policy actor-critics": ("SAC", "TQC", "TD3", "TD7", "DDPG"),
    "Evolution strategies": ("ES",),
    "Behaviour cloning": ("BC",),
    "Adversarial imitation": ("GAIL", "InfoGAIL", "HGAIL"),
    "Several agents": ("IPPO", "MAPPO", "SelfPlay"),
    "Learning from whole episodes": ("REPS", "HAPG", "TENPO"),
    "Diverse policies": ("Diverse",),
}
# Patterns of settings' names. The first topic that matches counts, and "Learning" has the rest.
_SETTING_TOPICS = {
    "Imitation critic": "critic* absorbing_states gradient_penalty_coef *_critic_* *_learned_* action_normalization",
    "Codes and tasks": "code* level_* recognition_* task* *latent_* inference_* encoder_recurrent encoder_entropy_coef",
    "Diversity": "policies diversity_*",
    "Steps and episodes": "total_steps num_envs rollout_* min_steps max_episode_steps episode_cutoff eval_episodes",
    "Replay": "buffer_size learning_starts train_every n_step priorit* hindsight*",
    "Trust region": "cg_* line_search_steps backtrack_ratio",
    "Exploration": "*entropy* epsilon action_noise* ou_* param_noise* initial_log_std",
    "Networks": "*hidden activation layer_norm orthogonal_init *network baseline dueling embedding_size grow_policy",
    "Observations and actions": "*observation_* *_observations policy_keys value_keys action_head clip_actions",
    "Memory": "recurrent* sequence_length burn_in",
    "Images": "conv* image_* frame_stack join_after channel_axis",
    "Demonstrations and guidance": "demonstration* offline cloning_* expert imitation_coef rl_importance",
    "Opponents": "pool_size snapshot_every past_share opponents",
    "Generalisation": "adversarial_* relearn_*",
}
_SIZES = {
    "inputs": "{} inputs or more",
    "outputs": "{} choices or more",
    "episode_steps": "a time limit of {:,} or more",
}
_CHANGED_BY = {Change.NEVER: "", Change.ON_LOAD: "`load`", Change.ANY_TIME: "`set`"}


class Entry(typing.NamedTuple):
    name: str
    signature: str
    about: str
    members: tuple = ()


def _signature(function):
    """Without annotations, whose spelling is no promise."""
    hidden = "self", "cls", _INTERNAL_ARGUMENTS.get(getattr(function, "__qualname__", None))
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in hidden]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _about(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if re.match(r"\w+\(.*\)$", text) else text  # A dataclass makes one up.


def _members(kind, skipped=()):
    found = {}
    for owner in reversed(kind.__mro__):
        if owner.__module__.startswith("fastrl") and owner not in skipped:
            found |= vars(owner)
    for name, member in found.items():
        member = getattr(member, "__func__", member)
        if (name.startswith("_") and name not in _SPECIAL) or any(name in vars(owner) for owner in skipped):
            continue
        if issubclass(kind, Agent) and name in _HOOKS:
            continue
        if isinstance(member, property | functools.cached_property | overridable_property):
            yield Entry(name, "", _about(member))
        elif inspect.isfunction(member):
            yield Entry(name, _signature(member), _about(member))


def _entry(name, thing):
    if not callable(thing):
        return Entry(name, "", _about(type(thing)))
    if inspect.isclass(thing) and issubclass(thing, RunSettings):  # settings.md has the fields.
        return Entry(name, "", _about(thing))
    if not inspect.isclass(thing):
        return Entry(name, _signature(thing), _about(thing))
    if issubclass(thing, Agent) and thing is not Agent:
        return Entry(name, "(env, ...)", _about(thing), tuple(_members(thing, [Agent])))
    has_arguments = inspect.isfunction(thing.__init__) and thing not in _MADE_BY_FASTRL
    return Entry(name, _signature(thing.__init__) if has_arguments else "", _about(thing), tuple(_members(thing)))


def entries():
    """Each public function and class once, under the shortest of its names."""
    seen = {Agent: "Every algorithm"}
    yield _entry("Agent", Agent)
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.ismodule(thing):
                first = seen.setdefault(thing, path)
                yield _entry(path, thing) if first == path else Entry(path, "", f"The same as `{first}`.")


def _link(text, title):
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    return f"[{text}](#{anchor})"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _api_topic(module, name):
    if module != "fastrl":
        return f"`{module}`"
    folder = getattr(fastrl, name).__module__.split(".")[1]
    return next((topic for topic, folders in _API_TOPICS.items() if folder in folders), "Others")


def _api_contents(paths):
    links = {topic: [] for topic in _API_TOPICS}
    links["Algorithms"].append(_link("What every algorithm has", "Every algorithm"))
    for path in paths:
        module, _, name = path.rpartition(".")
        links.setdefault(_api_topic(module, name), []).append(_link(f"`{name}`", path))
    return _table(["Topic or module", "Names"], [[topic, ", ".join(each)] for topic, each in links.items()])


def api_page():
    agent, *others = entries()
    about = (
        "These names are public, and later releases keep them working. No others are. The algorithms' keyword\n"
        "arguments are in the [settings reference](settings.md)."
    )
    lines = ["# API reference", NOTICE, about, _api_contents(entry.name for entry in others)]
    for entry in (agent, *others):
        title = "Every algorithm" if entry is agent else entry.name
        call = f"`{entry.name.rpartition('.')[2]}{entry.signature}`".replace("`Agent(", "`ALGORITHM(")
        rows = [f"- `{each.name}{each.signature}` {' '.join(each.about.split())}".rstrip() for each in entry.members]
        lines += [f"## {title}", call if entry.signature else "", entry.about, "\n".join(rows)]
    return "\n\n".join(filter(None, lines)) + "\n"


def _setting_topic(name):
    for topic, patterns in _SETTING_TOPICS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return topic
    return "Learning"


def _described(field):
    return f"`{field.name}`", field.metadata["help"], _CHANGED_BY[field.metadata["change"]]


def _settings_table(columns, names):
    """`columns` has each algorithm's fields by name. A setting gets a row for each meaning that it has among them."""
    defaults = {}
    for name in sorted(names):
        for title, fields in columns.items():
            if field := fields.get(name):
                defaults.setdefault(_described(field), dict.fromkeys(columns, "-"))[title] = f"`{field.default!r}`"
    rows = [[name, *cells.values(), about, change] for (name, about, change), cells in defaults.items()]
    return _table(["Setting", *columns, "Meaning", "Changed by"], rows)


def _family_section(family, columns, common):
    names = {topic: set() for topic in ("Learning", "Steps and episodes", *_SETTING_TOPICS)}
    for name in set().union(*columns.values()) - common:
        names[_setting_topic(name)].add(name)
    yield f"## {family}"
    for topic in filter(names.get, names):
        yield f"**{topic}**"
        yield _settings_table(columns, names[topic])


def _conditions(rule):
    conditions = [_SIZES[name].format(size) for name, size in rule.at_least.items()]
    if rule.actions:
        conditions.insert(0, f"{rule.actions} actions")
    if rule.min_steps:
        conditions.append(f"{rule.min_steps:,} steps or more")
    if rule.max_steps:
        conditions.append(f"up to {rule.max_steps:,} steps")
    return ", ".join(conditions)


def _adapted_defaults_section(titles):
    rows = [
        [
            ", ".join(titles[name] for name in rule.algorithms),
            _conditions(rule),
            ", ".join(f"`{name}={value!r}`" for name, value in rule.values(8).items()),
            ", ".join(f"`{name}`" for name in rule.unless),
        ]
        for rule in all_rules().values()
    ]
    yield "## Adapted defaults"
    yield (
        "Where no preset applies, these rows replace the plain defaults of the tables below, and a later row wins.\n"
        "A row never replaces a value that you gave. `rollout_steps` is shown for 8 environments, and shrinks with\n"
        'more. No row applies with `preset="plain"`, or with any of these settings:\n'
        f"{', '.join(f'`{name}`' for name in UNTRIED)}."
    )
    yield _table(["Algorithms", "With", "Defaults", "Unless you give"], rows)


def settings_page():
    fields = {algorithm.__name__: declared(algorithm.settings_class) for algorithm in ALGORITHMS.values()}
    if unplaced := set(fields).difference(*_FAMILIES.values()):
        raise ValueError(f"add {', '.join(sorted(unplaced))} to _FAMILIES")
    shared = declared(RunSettings)
    common = {
        name for name in shared if len({(each[name].default, _described(each[name])) for each in fields.values()}) == 1
    }
    about = (
        "Each setting is a keyword argument of the agent (`total_steps=`), a flag of `fastrl train` (`--total-steps`)\n"
        "and a key of a config file. `fastrl train ALGORITHM --help` lists one algorithm's settings, and\n"
        "`vars(agent.settings)` gives the values that an agent really has. Where an environment has a\n"
        "[preset](glossary.md), that replaces some of the defaults below. Otherwise they\n"
        f"{_link('adapt to the task and the budget', 'Adapted defaults')}. Without `total_steps`, those that\n"
        "follow the budget are settled only when you call `learn`."
    )
    reading = (
        f"An algorithm has the {_link('common settings', 'Common settings')} and those of its family. Its column\n"
        'gives its defaults, and a dash means that the row does not apply to it. Under "Changed by", `set` means that\n'
        "`agent.set` can change the setting during a run. `load` means that only `fastrl.load` and `fastrl resume`\n"
        "can. The other settings are fixed for the run."
    )
    families = [[", ".join(members), _link(family, family)] for family, members in _FAMILIES.items()]
    lines = ["# Settings reference", NOTICE, about, reading, _table(["Algorithms", "Family"], families)]
    lines += _adapted_defaults_section({each.name: each.__name__ for each in ALGORITHMS.values()})
    lines += ["## Common settings", _settings_table({"Default": shared}, common)]
    for family, members in _FAMILIES.items():
        lines += _family_section(family, {name: fields[name] for name in members}, common)
    return "\n\n".join(lines) + "\n"


PAGES = {"api.md": api_page, "settings.md": settings_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), encoding="utf-8")
