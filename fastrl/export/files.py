"""Which writer a file's name asks for."""

from collections.abc import Callable
from typing import NamedTuple

from fastrl._base.paths import FilePath, full_path
from fastrl.export.c_file import c_source
from fastrl.export.graph import Model
from fastrl.export.onnx_file import onnx_model


class Format(NamedTuple):
    content_of: Callable[[Model], bytes]
    # C can always take a mask, for NULL leaves it out. ONNX Runtime warns of each optional input whenever it loads one.
    always_takes_mask: bool


_FORMATS = {".onnx": Format(onnx_model, always_takes_mask=False), ".c": Format(c_source, always_takes_mask=True)}


def format_of(path: FilePath, name: str = "path") -> Format:
    file = full_path(path, name)
    if file.suffix.lower() not in _FORMATS:
        raise ValueError(f"{name} must end in .onnx or .c, which says what to export; got {file.name!r}")
    return _FORMATS[file.suffix.lower()]
