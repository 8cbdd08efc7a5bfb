import os
import signal
import threading

import pytest

import fastrl
from fastrl._base.threads import run_on_threads
from fastrl._base.values import shown_return
from tests.training.support import small_es


def test_every_public_name_exists():
    assert all(getattr(fastrl, name).__name__ == name for name in fastrl.__all__)
    assert set(fastrl.__all__) < set(dir(fastrl))
    assert not hasattr(fastrl, "Absent")


def test_jobs_run_at_once_and_a_failure_waits_for_the_others():
    barrier, finished = threading.Barrier(3, timeout=30), []

    def job(index):
        barrier.wait()
        finished.append(1 / index)

    with pytest.raises(ZeroDivisionError):
        run_on_threads(job, 3)
    assert sorted(finished) == [0.5, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_work_in_a_forked_child(run_python):
    script = """
        import os, signal
        from fastrl._base.threads import run_on_threads
        run_on_threads(str, 2)
        if os.fork() == 0:
            signal.alarm(30)
            print(run_on_threads(str, 2), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script) == "['0', '1']"


def test_ctrl_c_waits_for_the_iteration_unless_repeated():
    previous, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def press(times):
        def callback(*_):
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
            reached.append(times)

        with pytest.raises(KeyboardInterrupt):
            small_es().learn(callback=callback)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    try:
        press(1)
        press(2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert reached == [1]


def test_learning_works_off_the_main_thread():
    agents = [small_es(), small_es()]
    run_on_threads(lambda index: agents[index].learn(2000), 2)
    assert agents[0].policy.weights.tobytes() == agents[1].policy.weights.tobytes()


@pytest.mark.parametrize(("value", "shown"), [(0.9641, "0.964"), (-0.5, "-0.5"), (0, "0.0"), (475.26, "475.3")])
def test_a_small_return_keeps_its_digits(value, shown):
    assert shown_return(value) == shown
