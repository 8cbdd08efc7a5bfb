"""The kernels' disk cache, and what a new process has to load."""

import os
import shutil
from pathlib import Path

import pytest

import fastrl

CALLER = """
from fastrl._ext.callee import factor
from fastrl._ext.jit import kernel

@kernel
def scale(x):
    return factor() * x
"""
CALLEE = "from fastrl._ext.jit import inlined\nfactor = inlined(lambda: {})\n"
PROBE = "from fastrl._ext.caller import scale; print(scale(1), scale(0.5), sum(scale.stats.cache_hits.values()))"


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A package with fastrl's way of compiling and one small kernel, which hides the real one from run_python."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    folder = tmp_path / "fastrl" / "_ext"
    folder.mkdir(parents=True)
    for name in ("jit.py", "constants.py"):
        shutil.copy(Path(fastrl.__file__).parent / "_ext" / name, folder)
    for name, text in {"../__init__": "", "__init__": "", "caller": CALLER, "callee": CALLEE.format(2)}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def test_the_cache_is_used_until_it_is_mixed_up_damaged_or_stale(kernels, run_python):
    assert run_python(PROBE) == "2 1.0 0"
    assert run_python(PROBE) == "2 1.0 2"

    first, second = sorted(kernels.glob("__pycache__/*.nbc"))
    shutil.copy(first, second)  # What two processes that compile at once can do.
    assert run_python(PROBE) == "2 1.0 1"

    first.write_bytes(first.read_bytes()[:100])
    assert run_python(PROBE) == "2 1.0 0"

    (kernels / "callee.py").write_text(CALLEE.format(30))
    assert run_python(PROBE) == "30 15.0 0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_of_processes_that_need_a_kernel_at_once_only_one_compiles_it(kernels, run_python):
    script = """
        import multiprocessing
        from fastrl._ext.caller import scale

        def probe():
            barrier.wait()
            print(scale(1), sum(scale.stats.cache_hits.values()))

        forking = multiprocessing.get_context("fork")
        barrier = forking.Barrier(2)
        for _ in range(2):
            forking.Process(target=probe).start()
    """
    assert sorted(run_python(script).splitlines()) == ["2 0", "2 1"]


def test_a_patched_global_is_used_and_stays_out_of_other_processes(kernels, run_python):
    (kernels / "callee.py").write_text(CALLEE.format("FACTOR") + "FACTOR = 2")
    patch = "from fastrl._ext import callee, caller; callee.FACTOR = 30; "
    # The helper keeps the patched value for the second signature, which is compiled after the patch has gone.
    assert run_python(patch + "caller.scale(1); callee.FACTOR = 2; " + PROBE) == "30 15.0 0"
    assert run_python(PROBE) == "2 1.0 0"
    assert run_python(patch + PROBE) == "30 15.0 2"


def test_kernels_run_where_nothing_is_writable(kernels, run_python):
    (kernels / "__pycache__").touch()  # A file in the folder's place stops even root.
    assert run_python(PROBE, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == "2 1.0 0"


def test_importing_fastrl_loads_nothing_heavy(run_python):
    loaded = run_python("import fastrl, sys; fastrl.gae, fastrl.ReplayBuffer; print(*sys.modules)").split()
    assert "fastrl.arrays" in loaded
    assert not {"numba", "tensorflow", "gymnasium"} & set(loaded)


def test_a_second_process_compiles_nothing_and_es_needs_no_tensorflow(run_python):
    script = """
        import sys
        from numba.core import event
        import fastrl

        with event.install_recorder("numba:run_pass") as compiler:
            agent = fastrl.ES("Pendulum-v1", population=4, noise_table_size=100_000).learn(1)
            agent.save("es.h5")
            policy = fastrl.load_policy("es.h5")
            fastrl.evaluate(policy, "Pendulum-v1", episodes=1)
            fastrl.make_vec("Pendulum-v1", 2).reset()
            policy.act([1, 0, 0])
        print(len(compiler.buffer), "tensorflow" in sys.modules)
    """
    assert "0 False" in (run_python(script) for _ in range(2))


def test_a_cached_kernel_loads_without_scipy(kernels, run_python):
    probe = f"{PROBE}; import sys; print('scipy.linalg' in sys.modules)"
    assert run_python(probe).endswith("True")  # Numba's compiler imports it.
    assert run_python(probe).endswith("False")
