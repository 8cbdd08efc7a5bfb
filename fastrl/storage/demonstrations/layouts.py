"""How other projects lay out demonstrations in arrays. Each reader returns the entries of our own files."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np

from fastrl._base.errors import FileFormatError, explained
from fastrl._base.treefile import Tree
from fastrl.storage.archives import Archive
from fastrl.storage.demonstrations.endings import END_FLAGS, TIMED_OUT, any_flag, at_ends, lengths_between
from fastrl.storage.demonstrations.steps import SUCCESSORS, whole_lengths, with_finals
from fastrl.storage.demonstrations.wanted import EVERYTHING, Wanted

# What projects call each column. The first name that a file has counts.
_OBSERVATIONS = ("observations", "obs", "obs_old")
_ACTIONS = ("actions", "acs", "acts", "act")
_REWARDS = ("rewards", "rews", "rew", "reward")
_SUCCESSORS = ("next_observations", "next_obs", "obs_new")
_LENGTHS = ("episode_lengths", "lengths", "ep_lens", "lens")
_EPISODE_IDS = ("episode_ids", "episode_id", "episode_index")
_LISTED_KEYS = 12


def _lengths(name: str, values: object, longest: int) -> np.ndarray:
    with explained():
        return whole_lengths(f"its {name}", values, longest)


def _first(archive: Archive, names: Iterable[str], rows: int | None = None) -> str | None:
    """The first of those names that is an array of numbers in the file, with that many rows."""
    found = archive.names()
    arrays = (name for name in names if name in found and archive.holds_numbers(name))
    return next((name for name in arrays if rows in (None, archive.shape(name)[0])), None)


def _present(archive: Archive, **names: str) -> dict[str, str]:
    """Our names with the file's, for the arrays that it has."""
    found = archive.names()
    return {ours: theirs for ours, theirs in names.items() if theirs in found}


def _jumps(observations: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """For each step, whether the next row does not go on from it."""
    with np.errstate(over="ignore"):  # The two may have been stored with different precision.
        differs = successors[:-1].astype(np.float32) != observations[1:].astype(np.float32)
    return np.append(differs.any(axis=tuple(range(1, differs.ndim))), False)


def _listed_lengths(archive: Archive, actions: str) -> np.ndarray | None:
    steps = archive.shape(actions)[0]
    if "timesteps" in archive.names():
        lengths = _lengths("timesteps", archive.read({"timesteps": ()})[0], steps)
        archive.require_rows({actions: sum(lengths.tolist())}, "its timesteps, the episodes' lengths,")
        return lengths
    if "episode_starts" in archive.names() and not _first(archive, ["episode_starts"], steps):
        (starts,) = archive.read({"episode_starts": ()})
        if starts.dtype == bool or starts.ndim != 1 or starts[:1].tolist() != [0]:
            raise FileFormatError(f"its episode_starts must be a flag for each of {steps:,} steps, or positions from 0")
        return _lengths("episode_starts' differences", np.diff(starts.astype(float), append=steps), steps)
    # With a row for each step, they are the lengths of something else, such as cars.
    if (name := _first(archive, _LENGTHS)) and archive.shape(name)[0] < steps:
        (values,) = archive.read({name: ()})
        if values.sum() == steps:
            return _lengths(name, values, steps)
        warnings.warn(
            f"the demonstrations' {name} do not add up to their {steps:,} steps, and are ignored", stacklevel=2
        )
    return None


def _marked_lengths(archive: Archive, observations: str, steps: int, rows: int) -> np.ndarray:
    """Of the episodes in the leading rows, by whatever marks their ends."""
    names = [name for name in (*END_FLAGS, "episode_starts") if _first(archive, [name], steps)]
    flags = dict(zip(names, archive.read(dict.fromkeys(names, (rows,))), strict=True))
    ended = any_flag(flags, END_FLAGS)
    ended = np.zeros(rows, bool) if ended is None else ended
    if (starts := flags.get("episode_starts")) is not None:
        if starts.size != rows or not ((starts == 0) | (starts == 1)).all():
            raise FileFormatError("its episode_starts must be a flag for each of one or more steps")
        return lengths_between(np.roll(starts.ravel() != 0, -1))
    if name := _first(archive, _EPISODE_IDS, steps):
        ids = archive.read({name: (rows,)})[0].reshape(rows, -1)
        return lengths_between(ended | np.append((ids[1:] != ids[:-1]).any(axis=1), False))
    name = _first(archive, _SUCCESSORS)
    if name is None or archive.shape(name) != archive.shape(observations) or any_flag(flags, TIMED_OUT) is not None:
        return lengths_between(ended)
    jumps = _jumps(*archive.peek({observations: (rows,), name: (rows,)}))
    if np.count_nonzero(jumps & ~ended) > max(rows / 2, 1):
        warnings.warn(
            f"the demonstrations' rows are not in order, since {name} is seldom the next row of {observations};"
            " only their flags end an episode",
            stacklevel=2,
        )
        return lengths_between(ended)
    return lengths_between(ended | jumps)


def _row_for_each_step(archive: Archive, wanted: Wanted) -> Tree:
    """As hgail, D4RL, stable-baselines and most scripts write them."""
    found = archive.names()
    observations = next(name for name in _OBSERVATIONS if name in found)
    actions = next(name for name in _ACTIONS if name in found)
    steps = archive.shape(actions)[0]
    archive.require_rows({observations: steps}, "its actions")
    _lengths("actions' rows", [steps], EVERYTHING)
    lengths = _listed_lengths(archive, actions)
    if lengths is None:
        lengths = _marked_lengths(archive, observations, steps, min(steps, wanted.steps))
    kept = wanted.of(lengths)

    names = {"observations": observations, "actions": actions}
    # hgail's files hold further features. Those of other projects hold copies and totals.
    others = found if observations == "observations" else END_FLAGS
    taken = (observations, actions, *names, "timesteps")
    names |= {name: name for name in others if name not in taken and _first(archive, [name], steps)}
    if (rewards := _first(archive, _REWARDS, steps)) and np.prod(archive.shape(rewards)) == steps:
        names.setdefault("rewards", rewards)
    if (successors := _first(archive, _SUCCESSORS)) and archive.shape(successors) == archive.shape(observations):
        names.setdefault(SUCCESSORS, successors)
    arrays = archive.read(dict.fromkeys(names.values(), (int(kept.sum()),)))
    columns = dict(zip(dict.fromkeys(names.values()), arrays, strict=True))
    tree = {ours: columns[theirs] for ours, theirs in names.items()}

    for name in (*END_FLAGS, *_REWARDS):
        if name not in found or name in columns or (name in _REWARDS and "rewards" in tree):
            continue
        if name in END_FLAGS and _first(archive, [name], len(lengths)):
            tree[name] = _episode_flags(archive, name, lengths, kept)
        else:
            message = (
                f"the demonstrations' {name} are left out, since they are not one number for each of {steps:,} steps"
            )
            warnings.warn(message, stacklevel=2)
    return tree | {"timesteps": kept}


def _episode_flags(archive: Archive, name: str, lengths: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A flag for each episode, as one for each step. An episode that is read in part does not reach its end."""
    (flags,) = archive.read({name: (len(kept),)})
    return at_ends(kept, flags.reshape(len(kept), -1).any(axis=1) & (kept == lengths[: len(kept)]))


def _row_for_each_episode(archive: Archive, wanted: Wanted, names: dict[str, str], lengths_name: str | None) -> Tree:
    """Arrays of episodes by steps, whose shorter episodes are padded."""
    if len(shape := archive.shape(names["actions"])) < 2:
        raise FileFormatError(
            f"its {names['actions']} must have axes for episodes and steps, but has the shape {shape}"
        )
    archive.require_rows(dict.fromkeys(names.values(), shape[0]), "its actions")
    count = min(shape[0], wanted.episodes)
    if lengths_name:
        archive.require_rows({lengths_name: shape[0]}, "its actions")
        (stored,) = archive.read({lengths_name: (count,)})
    else:
        stored = np.broadcast_to(shape[1], count)
    lengths = wanted.of(_lengths(lengths_name or "episodes' lengths", stored, shape[1]))
    padded = archive.read(dict.fromkeys(names.values(), (len(lengths), int(lengths.max()))))
    valid = np.arange(lengths.max()) < lengths[:, None]
    return {**{name: array[valid] for name, array in zip(names, padded, strict=True)}, "timesteps": lengths}


def _openai_imitation(archive: Archive, wanted: Wanted) -> Tree:
    names = _present(archive, observations="obs_B_T_Do", actions="a_B_T_Da", rewards="r_B_T")
    return _row_for_each_episode(archive, wanted, names, "len_B")


def _openai_baselines(archive: Archive, wanted: Wanted) -> Tree:
    """Its files have a row for each episode, or else for each step."""
    shape = archive.shape("acs")
    has_total_for_each_row = _first(archive, ["ep_rets"], shape[0])
    has_rewards_in_rows = _first(archive, ["rews"]) and np.prod(archive.shape("rews")) > shape[0]
    if not (has_total_for_each_row or has_rewards_in_rows or len(shape) > 2) or shape[:2] != archive.shape("obs")[:2]:
        return _row_for_each_step(archive, wanted)
    names = _present(archive, observations="obs", actions="acs", rewards="rews", **{flag: flag for flag in END_FLAGS})
    return _row_for_each_episode(archive, wanted, names, _first(archive, _LENGTHS))


def _human_compatible(archive: Archive, wanted: Wanted) -> Tree:
    names = _present(archive, actions="acts", rewards="rews")
    steps = archive.shape("acts")[0]
    (indices,) = archive.read({"indices": ()})
    if indices.ndim != 1:
        raise FileFormatError(f"its indices must be a list of positions, but have the shape {indices.shape}")
    with np.errstate(all="ignore"):
        lengths = _lengths("indices' differences", np.diff(indices.astype(float), prepend=0, append=steps), steps)
    archive.require_rows({**dict.fromkeys(names.values(), steps), "obs": steps + len(lengths)}, "its acts and indices")
    kept = wanted.of(lengths)
    rows = int(kept.sum())
    observations, *rest = archive.read({"obs": (rows + len(kept),), **dict.fromkeys(names.values(), (rows,))})
    finals = (kept + 1).cumsum() - 1
    tree = {"observations": np.delete(observations, finals, axis=0), **dict(zip(names, rest, strict=True))}
    tree = with_finals(tree | {"timesteps": kept}, observations[finals])
    if _first(archive, ["terminal"], len(lengths)):
        tree["terminal"] = _episode_flags(archive, "terminal", lengths, kept)
    return tree


_LAYOUTS: dict[tuple[str, ...], Callable[[Archive, Wanted], Tree]] = {
    ("observations", "actions"): _row_for_each_step,
    ("obs", "actions", "episode_starts"): _row_for_each_step,
    ("obs_B_T_Do", "a_B_T_Da", "len_B"): _openai_imitation,
    ("obs", "acts", "indices"): _human_compatible,
    ("obs", "acs"): _openai_baselines,
    ("obs_old", "act"): _row_for_each_step,
}


def read_layout(archive: Archive, wanted: Wanted) -> Tree:
    names = archive.names()
    for keys, read in _LAYOUTS.items():
        if set(keys) <= set(names):
            return read(archive, wanted)
    if set(_OBSERVATIONS) & set(names) and set(_ACTIONS) & set(names):
        return _row_for_each_step(archive, wanted)
    found = ", ".join(f"{name!r:.40}" for name in names[:_LISTED_KEYS]) + ", ..." * (len(names) > _LISTED_KEYS)
    known = "; or ".join(", ".join(keys) for keys in _LAYOUTS)
    raise FileFormatError(
        f"its layout is unknown: it has {f'the keys {found}' if names else 'no keys'}. Known: {known}; or Minari's"
    )
