"""The kernels on CPUs other than this one. `NUMBA_CPU_NAME=generic pytest tests/_ext` runs all their tests so."""

import os
import platform

import pytest

FORWARD = """
    import numpy as np

    from fastrl._ext.groups import trace_dense_rows
    from fastrl.networks.spec import InputScaling, NetworkSpec
    from tests.references import kernels as reference

    rng, sizes = np.random.default_rng(0), (5, 97, 33, 64, 3)
    for activation in reference.ACTIVATIONS:
        spec = NetworkSpec(sizes[0], sizes[1:-1], sizes[-1], activation)
        weights, rows = rng.normal(0, 0.15, spec.size).astype("f"), rng.normal(size=(9, sizes[0])).astype("f")
        expected = reference.forward(weights.astype(float), sizes, activation, rows)
        np.testing.assert_allclose(spec.predict(weights, InputScaling.identity(5), rows, 1), expected, atol=1e-5)
    print(*trace_dense_rows.inspect_asm().values())
"""


@pytest.mark.parametrize("cpu", ["generic", "host"])
def test_the_forward_pass_is_right_and_uses_vector_instructions(run_python, tmp_path, cpu):
    target = {"NUMBA_CPU_NAME": cpu} if cpu == "generic" else {}
    assembly = run_python(FORWARD, NUMBA_CACHE_DIR=tmp_path, **target)
    if platform.machine() in ("x86_64", "AMD64"):
        assert "mulps" in assembly
        assert "divps" in assembly  # In tanh.
        assert cpu == "host" or "ymm" not in assembly


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_thread_defaults_follow_the_affinity(run_python):
    script = """
        import os

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from fastrl._base.threads import thread_count
        from fastrl.graphs.library import tf
        from fastrl.graphs.reference import use_threads

        print(thread_count(None), use_threads(None), tf.config.threading.get_intra_op_parallelism_threads())
    """
    assert run_python(script) == "1 1 1"
