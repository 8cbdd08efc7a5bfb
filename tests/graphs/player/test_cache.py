"""The promises of the cache on disk."""

import dataclasses
import os

import numpy as np
import pytest

from fastrl.graphs import seam
from fastrl.graphs.player import cache, playing
from fastrl.graphs.player.playing import compile_scan
from tests.graphs.player.own_steps import Scale, Twice, doubling

WARM = """
    import sys

    from numba.core import event

    from fastrl.graphs.player.playing import compile_scan
    from tests.graphs.player.own_steps import doubling

    signature, arguments = doubling()
    with event.install_recorder("numba:compile") as compilations:
        state, _ = compile_scan(signature, 1)(arguments)
    print(state[0], "tensorflow" in sys.modules, len(compilations.buffer))
"""


@pytest.fixture(autouse=True)
def lowerings(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRL_CACHE_DIR", str(tmp_path / "cache"))
    calls = []
    lower = playing.lower
    monkeypatch.setattr(playing, "lower", lambda *arguments: calls.append(arguments) or lower(*arguments))
    return calls


def play(scan=None, **options):
    signature, arguments = scan or doubling()
    return compile_scan(signature, 1, **options)(arguments)[0][0].tolist()


def files():
    return sorted(cache.folder().glob("*"))


def test_a_second_process_needs_no_tensorflow_and_compiles_nothing(run_python):
    play()
    assert run_python(WARM) == "[4. 4. 4.] False 0"


def test_the_cache_can_be_left_out(lowerings):
    play(cached=False)
    assert not files()
    play()
    play(cached=False)
    assert len(lowerings) == 3


def test_any_damage_only_costs_a_lowering(lowerings):
    play()
    (path,) = files()
    whole = path.read_bytes()
    other_factor = whole.replace(np.float32(2).tobytes(), np.float32(3).tobytes())
    assert other_factor != whole
    damages = [b"", whole[:40], whole[:-1], whole + b"\0", bytes(len(whole)), other_factor]
    for damaged in damages:
        path.write_bytes(damaged)
        assert play() == [4, 4, 4]
        assert path.read_bytes() == whole
    play()
    assert len(lowerings) == 1 + len(damages)


def test_a_file_under_another_name_is_not_played():
    play(doubling(3.0))
    (path,) = files()
    path.rename(path.with_name(cache.key_of(doubling()[0], 1)))
    assert play() == [4, 4, 4]


def test_a_program_with_a_good_checksum_is_still_checked(lowerings):
    signature, _ = doubling()
    bytecode = compile_scan(signature, 1).bytecode
    cache.store(cache.key_of(signature, 1), bytecode._replace(operands=bytecode.operands + 10**6))
    assert play() == [4, 4, 4]
    assert len(lowerings) == 2


def test_an_unwritable_cache_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert play() == [4, 4, 4]


def test_whatever_shapes_a_program_is_in_its_key(monkeypatch):
    signature, _ = doubling()
    others = [doubling(3.0)[0], doubling(2)[0], doubling(size=4)[0], signature._replace(order_shape=(1, 1))]
    others.append(seam.prepare(signature.step, {"x": np.ones(3)}, (), np.zeros(1), ())[0])
    keys = [cache.key_of(each, 1) for each in (signature, *others)] + [cache.key_of(signature, 2)]
    monkeypatch.setattr(cache, "_SOURCES", "edited")
    keys.append(cache.key_of(signature, 1))
    monkeypatch.setattr(cache, "_tensorflow_versions", lambda: ["99"])
    keys.append(cache.key_of(signature, 1))
    assert None not in keys
    assert len(set(keys)) == len(keys)


def test_an_edited_source_file_changes_the_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    (tmp_path / "updates").mkdir()
    digests = set()
    for sign in "+-":
        (tmp_path / "updates" / "loss.py").write_text(f"loss = {sign}gain")
        digests.add(cache._digest_of_package())
    assert len(digests) == 2


@dataclasses.dataclass(frozen=True)
class UsersScale(Scale):
    pass


@pytest.mark.parametrize("inner", [UsersScale(2.0), lambda state, *_: (2 * state, {})])
def test_code_from_outside_is_never_cached(inner):
    assert play(seam.prepare(Twice(inner), np.ones(3), (), np.zeros(1), ())) == [4, 4, 4]
    assert not files()


def users_double(state, batch, scalars):
    return 2 * state, {}


def test_code_from_outside_is_cached_under_the_version_that_it_gives(monkeypatch, lowerings):
    scan = seam.prepare(Twice(users_double), np.ones(3), (), np.zeros(1), ())
    for version in "1", "1", "2":
        monkeypatch.setattr(users_double, "cache_version", version, raising=False)
        assert play(scan) == [4, 4, 4]
    assert len(lowerings) == len(files()) == 2


def test_a_subclass_does_not_inherit_a_version(monkeypatch):
    monkeypatch.setattr(Scale, "cache_version", "1", raising=False)
    assert cache.key_of(seam.prepare(UsersScale(2.0), np.ones(3), (), np.zeros(1), ())[0], 1) is None


def test_the_programs_used_longest_ago_are_dropped(monkeypatch):
    for factor in 2.0, 3.0:
        play(doubling(factor))
    for path in files():
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", sum(path.stat().st_size for path in files()))
    play(doubling(2.0))
    play(doubling(4.0))
    assert {path.name for path in files()} == {cache.key_of(doubling(factor)[0], 1) for factor in (2.0, 4.0)}
