"""No program that passes the checker leaves its arena."""

import functools
import pickle

import pytest

from fastrl._base.errors import FileFormatError
from fastrl.graphs.player.bytecode import Place
from fastrl.graphs.player.checker import check
from fastrl.graphs.player.kernel import codes
from fastrl.graphs.player.lowering.pipeline import lower
from tests.graphs.player.fuzzing import target_of_fuzzing

lowered = functools.cache(lambda: lower(target_of_fuzzing()[0], 2))

FUZZ = """
    import sys

    from tests.graphs.player.fuzzing import fuzz

    print(*fuzz(sys.argv[1], 4000))
"""


def test_altered_programs_stay_between_guard_pages(run_python, tmp_path):
    with open(tmp_path / "program", "wb") as file:
        pickle.dump(lowered(), file)
    played, refused = map(int, run_python(FUZZ, tmp_path / "program").split())
    assert min(played, refused) > 700


@pytest.mark.parametrize(
    ("table", "column", "value", "fault"),
    [
        ("instructions", codes.ROUTINE, len(codes.Routine), "routine"),
        ("instructions", codes.GUARD, -2, "guard"),
        ("instructions", codes.EXTENT_J, 0, "extent"),
        ("instructions", codes.FIRST_OPERAND, 1, "do not match"),
        ("operands", codes.CODE, 99, "code"),
        ("operands", codes.BASE, -1, "out of bounds"),
        ("operands", codes.STRIDE_I, 2**62, "too large"),
        ("operands", codes.STRIDE_J, 0, "not contiguous"),
        ("tasks", codes.LANE, 2, "lane"),
        ("tasks", codes.STOP, 10**6, "do not exist"),
        ("tasks", codes.NEEDS, 0, "not before it"),
    ],
)
def test_a_bad_number_is_named(table, column, value, fault):
    altered = getattr(lowered(), table).copy()
    altered[:, column] = value
    with pytest.raises(FileFormatError, match=fault):
        check(lowered()._replace(**{table: altered}), target_of_fuzzing()[0])


def test_places_must_fit_the_arena_and_the_signature():
    bytecode = lowered()
    first, *others = bytecode.places.batch
    for place in Place(bytecode.arena_size - 1, first.shape), Place(-1, first.shape), Place(first.offset, (1,)):
        with pytest.raises(FileFormatError):
            check(bytecode._replace(places=bytecode.places._replace(batch=(place, *others))), target_of_fuzzing()[0])
