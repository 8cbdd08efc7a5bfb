"""Plays altered programs in an arena between pages that may not be touched, so that a stray access ends the process."""

import ctypes
import mmap
import pickle
from pathlib import Path

import numpy as np

from fastrl._base.errors import FileFormatError
from fastrl.graphs import seam
from fastrl.graphs.library import tf
from fastrl.graphs.player.checker import check
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.stage import Stage

GUARD_BYTES = 2**26
MOST_WORK = 10**7


def every_routine(state, batch, scalars):
    noise = tf.random.stateless_uniform((5, 3), tf.cast(scalars, tf.int32))
    narrow = tf.nn.relu(batch @ state[:, :5] + 1) @ noise
    wide = [tf.tanh(tf.tanh(batch @ state + shift) @ tf.transpose(state)) for shift in (1.0, 2.0)]
    moved = tf.cond(scalars[0] > 0, lambda: state + tf.transpose(wide[0]) @ (wide[1] @ state), lambda: state)
    moved *= tf.reduce_mean(wide[0] @ state[:, :1])
    return moved, {"sum": tf.reduce_sum(tf.sin(narrow), axis=0), "max": tf.reduce_max(wide[1], axis=1)}


def target_of_fuzzing():
    return seam.prepare(every_routine, np.ones((35, 70)), np.ones((1, 67, 35)), np.zeros(1), np.ones(2))


def guarded_floats(count):
    """Their number is rounded up to whole pages."""
    size = -(-4 * count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES), np.uint8)
    for start in 0, GUARD_BYTES + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), GUARD_BYTES, 0) == 0
    return memory[GUARD_BYTES:-GUARD_BYTES].view(np.float32)


def push_to_an_edge(rng, bytecode):
    """Moves an instruction's operand to within a few floats of the first or last place that the checker allows."""
    instruction = rng.choice(bytecode.instructions)
    index = instruction[codes.FIRST_OPERAND] + rng.integers(max(instruction[codes.OPERAND_COUNT], 1))
    operand = bytecode.operands[index % len(bytecode.operands)]
    reaches = operand[codes.STRIDE_I :] * (instruction[codes.EXTENT_I :] - 1)
    margin = rng.choice([0, 0, 0, 1, -1, -codes.OVERHANG // 2])
    lowest = margin - reaches.clip(max=0).sum()
    highest = bytecode.arena_size - codes.OVERHANG - 1 - margin - reaches.clip(min=0).sum()
    operand[codes.BASE] = rng.choice([lowest, highest])


def altered(rng, bytecode):
    tables = {name: getattr(bytecode, name).copy() for name in ("instructions", "operands", "tasks")}
    bytecode = bytecode._replace(**tables)
    for _ in range(rng.integers(4)):
        table = tables[rng.choice(list(tables), p=[0.3, 0.6, 0.1])]
        old = table.flat[cell := rng.integers(table.size)]
        table.flat[cell] = rng.choice([0, 1, -1, old + 1, old - 1, -old, 2 * old, rng.integers(99), 2**40, 2**29])
    for _ in range(rng.integers(3)):
        push_to_an_edge(rng, bytecode)
    return bytecode


def fuzz(path, count):
    """Returns how many programs were played, and how many refused."""
    bytecode = pickle.loads(Path(path).read_bytes())
    assert set(bytecode.instructions[:, codes.ROUTINE]) == set(codes.Routine)
    signature, _ = target_of_fuzzing()
    arena = guarded_floats(bytecode.arena_size)
    bytecode = bytecode._replace(arena_size=len(arena))
    rng = np.random.default_rng(0)
    played = refused = 0
    for _ in range(count):
        candidate = altered(rng, bytecode)
        try:
            check(candidate, signature)
        except FileFormatError:
            refused += 1
            continue
        if candidate.instructions[:, codes.EXTENT_I :].prod(axis=1, dtype=float).max() < MOST_WORK:
            arena[:] = 1
            stage = Stage(candidate, arena)
            with stage.helped(10**6 if played % 50 == 0 else 1):
                ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(stage.step_function)(stage.control_address)
            played += 1
    return played, refused
