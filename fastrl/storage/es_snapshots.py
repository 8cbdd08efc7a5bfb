"""Policies saved by OpenAI's evolution-strategies-starter and Uber's deep-neuroevolution.

Every action head and nonlinearity of their MujocoPolicy is read. Observation statistics that are still NaN become a
mean of 0 and a deviation of 1.

Their settings are a pickle, which is interpreted as data and never unpickled. It may hold numbers, text, lists, dicts,
numeric arrays and gym's Box, whose random generator is ignored. A pickle that names anything else, is over 1 MiB, or
uses protocol 0 or 1 is refused.
"""

import h5py
import numpy as np
from gymnasium import spaces

from fastrl._base.errors import FileFormatError
from fastrl._base.treefile import Tree, plain_datasets
from fastrl.policies.policy import Policy
from fastrl.storage.inert_pickle import Record, array_of, decode

_METADATA = "args_and_kwargs"
_GROUP = "MujocoPolicy"
_BOXES = ("gym.spaces.box.Box", "gymnasium.spaces.box.Box")
_ARGUMENTS = ("ob_space", "ac_space", "ac_bins", "ac_noise_std", "nonlin_type", "hidden_dims", "connection_type")


def is_snapshot(file: h5py.File) -> bool:
    return _METADATA in file.attrs and "fastrl_format_version" not in file.attrs


def _box(record: Record) -> spaces.Box:
    low = array_of(record.state["low"])
    high = array_of(record.state["high"])
    return spaces.Box(low, high, low.shape, low.dtype)


def _arguments(file: h5py.File) -> Tree:
    attribute = file.attrs.get_id(_METADATA)
    if attribute.shape != () or attribute.dtype.kind != "V" or attribute.dtype.hasobject:
        raise FileFormatError(f"its attribute {_METADATA} is not a block of bytes")
    positional, named = decode(file.attrs[_METADATA].tobytes(), _BOXES)
    return {**dict(zip(_ARGUMENTS, positional, strict=False)), **named}


def read_snapshot(file: h5py.File) -> Policy:
    """The policy acts as the original does without a random stream: no action noise, and no clipping."""
    datasets = plain_datasets(file)
    if f"{_GROUP}/out/w:0" not in datasets:
        raise FileFormatError(f"it is an ES snapshot, but not of a {_GROUP}, the only kind that fastrl reads")

    def stored(name: str, shape: tuple[int, ...]) -> np.ndarray:
        dataset = datasets[f"{_GROUP}/{name}:0"]
        if dataset.shape != shape:
            raise FileFormatError(f"its {name} has shape {dataset.shape}, but its metadata calls for {shape}")
        return dataset[...].ravel()

    try:
        given = _arguments(file)
        names = [given[key] for key in ("ac_bins", "nonlin_type", "connection_type")]
        hidden = given["hidden_dims"]
        if not all(type(name) is str for name in names) or not all(type(size) is int for size in hidden):
            raise FileFormatError("its metadata does not describe a network")
        head, activation, connections = names
        if connections != "ff":
            raise FileFormatError(f"its connection_type is {connections!r:.40}, and only 'ff' exists")
        for i, size in enumerate(hidden):  # Before a network of the claimed size is built.
            stored(f"l{i}/b", (size,))
        policy = Policy(
            _box(given["ob_space"]),
            _box(given["ac_space"]),
            hidden=hidden,
            activation=activation,
            action_head=head.removesuffix(":"),
            clip_actions=False,
        )
        weights = [stored(name, part.shape) for name, part in policy.named_weights.items()]
        mean, std = (stored(name, policy.observation_mean.shape) for name in ("ob_mean", "ob_std"))
        if np.isnan(mean).all() and np.isnan(std).all():  # As they are before the first generation.
            mean = np.zeros_like(mean)
            std = np.ones_like(std)
        return policy.with_weights(np.concatenate(weights)).with_observation_stats(mean, std, clip=5.0)
    except FileFormatError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileFormatError(f"it is not a valid ES snapshot: {detail}") from error
