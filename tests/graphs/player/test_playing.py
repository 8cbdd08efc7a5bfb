"""Scans, their threads, and their memory."""

import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from fastrl.graphs import seam
from fastrl.graphs.library import tf
from fastrl.graphs.player import stage
from fastrl.graphs.player.kernel import codes, pacing, steps
from fastrl.graphs.player.playing import compile_scan
from tests.graphs.player.steps import Regression, regression
from tests.graphs.player.support import applied, assert_agrees, bits_of, in_kernel

WIDE = Regression((9, 128, 70, 3), "relu")


@functools.cache
def wide_scan(threads):
    signature, arguments = regression(WIDE, 520, count=12)
    return compile_scan(signature, threads, cached=False), arguments


def alone():
    program, arguments = wide_scan(1)
    return bits_of(program(arguments))


def add_up(state, batch, scalars):
    rows, flags, scale = batch
    return state + scale * tf.reduce_sum(tf.where(flags[:, None], rows, 0.0), axis=0), {"rows": rows, "before": state}


def adding(order, width=3):
    data = np.arange(5.0 * width).reshape(5, width), np.arange(5) != 2, seam.PerStep(np.array([1.0, 10.0, 100.0]))
    return seam.prepare(add_up, np.zeros(width), data, np.array(order), np.zeros(0))


@pytest.mark.parametrize("width", [0, 1, 21])
def test_a_scan_gathers_carries_and_stops_at_padding(width):
    signature, arguments = adding([[4, 2], [0, 0], [-1, -1]], width)
    assert arguments.count == 2
    if width:
        assert_agrees(signature, arguments)
    else:
        state, outputs = in_kernel(
            *seam.prepare(lambda s, b, _: (s, {"b": b}), np.zeros(0), np.zeros((5, 0)), np.zeros(2), ())
        )
        assert (state[0].shape, outputs["b"].shape) == ((0,), (2, 0))


@pytest.mark.parametrize("order", [[[0, 1], [0, 5]], [[0, 1], [0, -1]], [[0, 1]] * 4])
def test_an_index_out_of_range_is_refused(order):
    with pytest.raises(IndexError, match=f"step {len(order) - 1}"):
        in_kernel(*adding(order))


def test_arguments_that_do_not_fit_are_refused():
    signature, arguments = adding([[0, 1]])
    program = compile_scan(signature, 1, cached=False)
    rows, *others = arguments.data
    for wrong in rows[:2], rows.astype(np.uint8), np.asfortranarray(rows):
        with pytest.raises(ValueError, match="types and shapes"):
            program(arguments._replace(data=[wrong, *others]))
    with pytest.raises(ValueError, match="count"):
        program(arguments._replace(count=2))


def test_a_step_must_keep_the_shape_of_its_state():
    with pytest.raises(ValueError, match=r"turned \(3,\) into \(2,\)"):
        in_kernel(*seam.prepare(lambda state, *_: (state[1:], {}), np.zeros(3), (), np.zeros(1), ()))


@pytest.mark.parametrize("threads", [2, 3, 4, 7])
def test_bits_do_not_depend_on_the_thread_count(threads):
    program, arguments = wide_scan(threads)
    assert len(set(program.bytecode.tasks[:, codes.LANE])) > threads / 2
    for _ in range(5):
        assert bits_of(program(arguments)) == alone()


def test_the_caller_finishes_alone_when_no_helper_comes(monkeypatch):
    called = []
    monkeypatch.setattr(stage, "in_background", called.append)
    program, arguments = wide_scan(4)
    assert bits_of(program(arguments)) == alone()
    assert len(called) == 3
    for late in called:
        late()  # It sees that its shift is over.
    assert bits_of(program(arguments)) == alone()


@pytest.mark.timeout(30)
def test_a_helper_plays_tasks():
    program, _ = wide_scan(2)
    own = program.new_stage()
    last = np.flatnonzero(program.bytecode.tasks[:, codes.LANE] == 1)[-1]
    with own.helped(10**6):
        # This offers a step as the caller would, but plays no part of it.
        own._control[steps.STEP] = 1
        while own._control[steps.STAMPS + steps.SPACING * last] != 2:
            time.sleep(0.001)
    assert own._control[steps.STAMPS] == 2


def test_the_quicker_way_is_taken_and_a_change_is_noticed():
    pace = np.zeros(steps.SPACING, np.int64)
    for shared, alone in (60, 100), (150, 100), (70, 100), (5000, 100):  # microseconds
        spent = 0
        for step in range(40_000):
            duration = (shared if pace[pacing.WAY] == pacing.SHARED else alone) + 3000 * (step % 1000 == 0)
            pacing.record_step(pace, 1000 * duration)
            spent += duration
        assert spent < 1.15 * 40_000 * min(shared, alone)


def test_each_network_stays_on_one_lane():
    """With few rows, only the norm and the loss pass between the threads."""
    bytecode = compile_scan(regression(Regression((4, 64, 64, 2)), 48)[0], 2, cached=False).bytecode
    products = [0, 0]
    for task in bytecode.tasks:
        routines = bytecode.instructions[task[codes.START] : task[codes.STOP], codes.ROUTINE]
        products[task[codes.LANE]] += np.isin(routines, [codes.Routine.PRODUCT, codes.Routine.DOT]).sum()
    assert products == [8, 8]
    assert len(bytecode.tasks) < 20


def test_two_python_threads_share_a_program():
    program, arguments = wide_scan(2)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(map(bits_of, pool.map(program, [arguments] * 6))) == [alone()] * 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_plays_on():
    program, arguments = wide_scan(2)
    expected = bits_of(program(arguments))
    child = os.fork()
    if child == 0:
        with contextlib.suppress(BaseException):
            os._exit(bits_of(program(arguments)) != expected)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_compiled_code_can_play_steps_on_a_resident_state():
    program, arguments = wide_scan(2)
    own = program.new_stage()
    for target, array in zip(own.state + own.scalars, arguments.state + arguments.scalars, strict=True):
        target[...] = array
    step = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(own.step_function)
    with own.helped(arguments.count):
        for index, rows in enumerate(arguments.order):
            *gathered, per_step = arguments.data
            for target, array in zip(own.batch, [*(each[rows] for each in gathered), per_step[index]], strict=True):
                target[...] = array
            step(own.control_address)
    assert [leaf.tobytes() for leaf in own.state] == [alone()[index] for index in range(len(own.state))]


def test_nothing_of_a_trace_outlives_its_lowering():
    graphs = []

    def double(x):
        graphs.append(weakref.ref(x.graph))
        return tf.cond(x > 0, lambda: 2 * x, lambda: x)

    program = compile_scan(applied(double, 1.0)[0], 1, cached=False)
    gc.collect()
    assert program.bytecode.instructions.size
    assert [graph() for graph in graphs] == [None]


def test_updates_are_fused_and_written_in_place():
    signature, _ = regression(Regression((4, 64, 64, 2), "relu"), 64)
    bytecode = compile_scan(signature, 1, cached=False).bytecode
    size = signature.state[0].shape[0]
    extents = bytecode.instructions[:, codes.EXTENT_I :].prod(axis=1)
    is_map = bytecode.instructions[:, codes.ROUTINE] == codes.Routine.MAP
    # Passes over the flat vector: the norm, Adam, and the slow copy.
    assert extents[is_map & (extents > 64 * 64)].sum() <= 3 * size
    assert bytecode.arena_size < 10 * size


GENERIC = """
    import sys

    import pytest

    from fastrl.graphs.player.kernel.vectors import REGISTER

    assert REGISTER == 4
    chosen = "functions or nan or products or training or reductions or stateless"
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", chosen, *sys.argv[1:]]))
"""


def test_the_generic_cpu_gives_the_same_answers(run_python):
    files = [Path(__file__).with_name(name) for name in ("test_operations.py", "test_graphs.py")]
    assert "passed" in run_python(GENERIC, *files, NUMBA_CPU_NAME="generic")
