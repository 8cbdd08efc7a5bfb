import builtins
import io
import os

import pytest

from fastrl._base.threads import thread_count

QUOTA = "/sys/fs/cgroup/cpu.max"


@pytest.mark.parametrize(("quota", "threads"), [("250000 100000", 3), ("50000 100000", 1), ("max 100000", 16)])
def test_threads_follow_a_containers_quota(monkeypatch, quota, threads):
    thread_count(None)  # It imports, and so opens other files.
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
        patch.setattr(os.path, "exists", lambda path: path == QUOTA)
        patch.setattr(builtins, "open", lambda _: io.StringIO(quota))
        found = thread_count(None)
    assert found == threads


def test_counting_cores_is_paid_for_on_use_and_leaves_the_variables_alone(run_python):
    script = """
        import os, sys
        from fastrl._base.threads import thread_count
        os.environ.pop("KMP_INIT_AT_FORK", None)
        before = dict(os.environ)
        thread_count(2)
        print("joblib" in sys.modules, thread_count(None) > 0, os.environ == before)
    """
    assert run_python(script) == "False True True"
