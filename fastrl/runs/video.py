"""Writes frames to a GIF or an MP4 as they come, so that a long episode needs no more memory than a short one."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastrl._base.atomic import replacing
from fastrl._base.extras import import_extra

# Browsers slow down a GIF whose frames last under 20 ms.
MAX_FRAME_RATE = 50


class _Encoder:
    """Runs imageio's copy of ffmpeg in a scratch folder. Its own writer would not notice a failure."""

    def __init__(self, program: str, scratch: Path, suffix: str, fps: float) -> None:
        self._program = program
        self._scratch = scratch
        self._suffix = suffix
        self._fps = fps
        self._shape: tuple[int, ...] = ()
        self._process: Any = None

    def _start(self, *arguments: str) -> None:
        with open(self._scratch / "log", "wb") as log:
            command = [self._program, "-v", "error", *arguments]
            self._process = subprocess.Popen(command, cwd=self._scratch, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def _wait(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            said = (self._scratch / "log").read_text(errors="replace")[-300:]
            raise OSError(f"ffmpeg failed with status {self._process.returncode}: {said}")

    def _begin(self, height: int, width: int) -> None:
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        if self._suffix == ".mp4":  # Players need even sizes and yuv420p.
            target = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p"
            target += " -movflags +faststart video.mp4"
        else:  # A GIF's colours are known only after the last frame, so a lossless copy waits on disk.
            target = "-c:v libx264rgb -preset ultrafast -qp 0 frames.nut -vf palettegen palette.png"
        self._start(*source.split(), *target.split())

    def add(self, frame: np.ndarray) -> None:
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4) or not frame.size:
            raise ValueError(f"render() must return uint8 of shape (height, width, 3), got {frame.dtype} {frame.shape}")
        if self._process is None:
            self._shape = frame.shape
            self._begin(*frame.shape[:2])
        if frame.shape != self._shape:
            raise ValueError(f"render() must keep to one size, got {self._shape} and then {frame.shape}")
        try:
            self._process.stdin.write(frame[..., :3].tobytes())
        except BrokenPipeError:
            self._wait()
            raise

    def finish(self) -> Path:
        if self._process is None:
            raise ValueError("the environment's render() returned no pictures")
        self._wait()
        if self._suffix == ".gif":
            self._start("-i", "frames.nut", "-i", "palette.png", "-lavfi", "paletteuse=dither=none", "video.gif")
            self._wait()
        return self._scratch / f"video{self._suffix}"

    def close(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            self._process.communicate()


def check_video_path(path: Path) -> str:
    """The program that will write it."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"out must end in .gif or .mp4, got {path}")
    return import_extra("imageio_ffmpeg", "video", "a video").get_ffmpeg_exe()


@contextlib.contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that takes each frame. The file appears only once it is whole."""
    program = check_video_path(path)
    with (
        replacing(path) as stream,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(_Encoder(program, Path(scratch), path.suffix.lower(), fps)) as encoder,
    ):
        yield encoder.add
        with open(encoder.finish(), "rb") as encoded:
            shutil.copyfileobj(encoded, stream)
