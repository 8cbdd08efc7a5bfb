import pytest

import fastrl
from fastrl._base import memory


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/\n", {"memory.max": 2**28}),
        ("0::/job/step\n", {"job/step/memory.max": "max", "job/memory.max": 2**28, "other/memory.max": 1}),
        ("0::/job/step\n", {"job/step/memory.max": 2**28, "memory.max": 2**29}),
        ("5:cpu:/x\n4:memory:/a:b/c\n0::/\n", {"memory/a:b/memory.limit_in_bytes": 2**28}),
        ("4:memory:/docker/123\n", {"memory/memory.limit_in_bytes": 2**28}),
    ],
    ids=["container", "outer group", "inner group", "version 1", "version 1 in a container"],
)
def test_the_lowest_limit_around_the_process_counts(tmp_path, monkeypatch, own, files):
    (tmp_path / "own").write_text(own)
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_ALL_GROUPS", tmp_path)
    with pytest.raises(ValueError, match="256 MiB"):
        fastrl.NoiseTable(2**27)
