"""Small files in each layout, written as the other projects write them."""

import h5py
import numpy as np

import fastrl

LENGTHS = np.array([3, 5, 2])
STEPS = LENGTHS.sum()
OBSERVATIONS = np.arange(4 * STEPS, dtype=np.float32).reshape(STEPS, 4) / 100
ACTIONS = np.arange(STEPS) % 2
REWARDS = np.arange(STEPS, dtype=float)
STARTS = LENGTHS.cumsum() - LENGTHS
FINALS = np.full((len(LENGTHS), 4), -9, np.float32)


def write_h5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def write_npz(path, arrays, compressed=False):
    with open(path, "wb") as stream:
        (np.savez_compressed if compressed else np.savez)(stream, **arrays)
    return path


def _padded(rows):
    padded = np.full((len(LENGTHS), LENGTHS.max() + 1, *rows.shape[1:]), np.nan if rows.dtype.kind == "f" else -7)
    padded[np.arange(LENGTHS.max() + 1) < LENGTHS[:, None]] = rows
    return padded


def hgail(path, **changes):
    arrays = {"observations": OBSERVATIONS, "actions": ACTIONS, "timesteps": LENGTHS, "rewards": REWARDS}
    return write_h5(path, arrays | changes)


def stable_baselines(path, **changes):
    arrays = {"obs": OBSERVATIONS, "actions": ACTIONS[:, None], "rewards": REWARDS}
    arrays |= {"episode_starts": np.isin(np.arange(STEPS), STARTS), "episode_returns": np.add.reduceat(REWARDS, STARTS)}
    return write_npz(path, arrays | changes)


def openai_imitation(path, **changes):
    arrays = {"obs_B_T_Do": _padded(OBSERVATIONS), "a_B_T_Da": _padded(ACTIONS[:, None]), "r_B_T": _padded(REWARDS)}
    return write_h5(path, arrays | {"len_B": LENGTHS} | changes, compression="gzip", compression_opts=9)


def human_compatible(path, **changes):
    arrays = {"obs": np.insert(OBSERVATIONS, LENGTHS.cumsum(), -9, axis=0), "acts": ACTIONS, "rews": REWARDS}
    arrays |= {"terminal": np.ones(3, bool), "indices": STARTS[1:], "infos": np.array([{}] * STEPS)}
    return write_npz(path, arrays | changes, compressed=True)


def minari_like(path):
    arrays = {}
    for i, (start, end) in enumerate(zip(STARTS, LENGTHS.cumsum(), strict=True)):
        last = np.arange(start, end) == end - 1
        own = {
            "actions": ACTIONS[start:end],
            "rewards": REWARDS[start:end],
            "terminations": last,
            "truncations": 0 * last,
        }
        own["observations"] = np.vstack([OBSERVATIONS[start:end], np.full(4, -9)])
        arrays |= {f"episode_{i}/{name}": array for name, array in own.items()}
    return write_h5(path, arrays, chunks=True)


def own(path):
    further = {"extras": {"rewards": REWARDS}, "final_observations": FINALS}
    fastrl.Demonstrations(OBSERVATIONS, ACTIONS, lengths=LENGTHS, **further).save(path)
    return path


def hgail_parameters(path, parameters=None):
    rng = np.random.default_rng(0)
    usual = {
        "policy": rng.normal(size=7),
        "critic": [rng.normal(size=(3, 2)).astype(np.float32), np.zeros(2, np.float32)],
        "normalzing": {"obs_mean": np.ones(3), "obs_var": np.full(3, 2.0)},
    }
    return write_npz(path, {"params": usual if parameters is None else parameters})


WRITERS = [hgail, stable_baselines, openai_imitation, human_compatible, minari_like, own]
