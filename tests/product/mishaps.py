"""What test_survival.py runs in other processes. They fork from one that has imported this, which saves seconds."""

import errno
import os
import resource

import psutil
import pytest

import fastrl
from fastrl._base.treefile import read_tree, write_tree
from fastrl.graphs import runner
from tests.product.agents import tiny
from tests.training.support import iterate
from tests.updates.support import without_xla

SIZES = ("num_envs", "noise_table_size", "buffer_size", "critic_buffer_size", "recurrent_size", "latent_size")
SIZES += ("population", "rollout_steps", "episodes", "fourier_features", "policies", "hidden", "value_hidden")


def _without_xla():
    """It would take seconds to compile in every process. Each family's own tests resume with it."""
    if not os.environ.get("FASTRL_TEST_XLA"):
        runner._tensorflow_scan = without_xla


def train_until_killed(name, folder, under_way):
    _without_xla()
    agent = fastrl.load(folder) if folder.exists() else tiny(name)
    agent.learn(out=folder, callback=lambda *_: under_way.set())


def fill_the_disk_and_go_on(name, folder, unbroken):
    """The disk fills up within a row of the log, and then within a checkpoint."""
    _without_xla()
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for file, share in (("metrics.csv", 1.01), ("checkpoint.h5", 0.9)):

        def fill(*_, file=file, share=share):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * (folder / file).stat().st_size), unlimited[1]))

        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            fastrl.load(folder).learn(out=folder, callback=fill)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    resumed = iterate(fastrl.load(folder), 2, out=folder)
    iterate(tiny(name), len(resumed.history), out=unbroken)


def load_oversized_files(name, path):
    """With 1 GiB to spare, a size in the settings is refused before it is allocated, or else is harmless so far."""
    tiny(name).save(path)
    tree, refusals = read_tree(path, ["agent"]), 0
    resource.setrlimit(resource.RLIMIT_AS, (cap := psutil.Process().memory_info().vms + 2**30, cap))
    for size in tree["settings"].keys() & SIZES:
        huge = [60_000, 60_000] if size.endswith("hidden") else 10**10
        write_tree(path, "agent", tree | {"settings": tree["settings"] | {size: huge}})
        try:
            fastrl.load(path)
        except ValueError:
            refusals += 1
    assert refusals >= 2
