"""metrics.csv: a header, and one row for each iteration."""

import array
import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastrl._base.atomic import replacing
from fastrl._base.errors import FileFormatError
from fastrl.storage.history import COUNTS, History

METRICS_NAME = "metrics.csv"
MAX_METRICS_BYTES = 2**30
MAX_LINE_LENGTH = 2**20
_ROWS_AT_ONCE = 4096
_SEPARATORS = ",;\t"
_UP_TO_STEPS = re.compile(rf'.*?\bsteps[" ]*[{_SEPARATORS}]|.*[{_SEPARATORS}][" ]*steps\b"?')
_GROUPED = re.compile(r"\d{1,3}([.,]\d{3})+")


def _header(names: Sequence[str]) -> bytes:
    # The writer quotes only the line breaks of its own terminator, so it keeps the default that has both.
    text = io.StringIO()
    csv.writer(text).writerow(names)
    return (text.getvalue().removesuffix("\r\n") + "\n").encode()


class CsvLog:
    """Starts from the history, which drops any rows that an interrupted run logged after its last checkpoint."""

    def __init__(self, folder: Path, history: History) -> None:
        self.file = folder / METRICS_NAME
        self._rewrite(history)

    def _rewrite(self, history: History) -> None:
        self._names = history.names
        self._line = ",".join("%d" if name in COUNTS else "%r" for name in self._names) + "\n"
        self._rows = 0
        with replacing(self.file) as stream:
            if history:
                stream.write(_header(self._names))
                self._write_rows(stream, history, 0)
        self._note_written(history)

    def _text(self, table: np.ndarray) -> bytes:
        return "".join([self._line % tuple(row) for row in table.tolist()]).replace("nan", "").encode()

    def _write_rows(self, stream: BinaryIO, history: History, first: int) -> None:
        for start in range(first, len(history), _ROWS_AT_ONCE):
            stream.write(self._text(history.table(start, start + _ROWS_AT_ONCE)))

    def _note_written(self, history: History) -> None:
        self._rows = len(history)
        self._last_row = history.table(-1)

    def _drop_last_row(self) -> bool:
        """False if the file no longer ends with it."""
        line = self._text(self._last_row)
        with open(self.file, "a+b") as stream:
            start = stream.seek(max(stream.tell() - len(line), 0))
            if stream.read() != line:
                return False
            stream.truncate(start)
        return True

    def catch_up(self, history: History) -> None:
        """Log the rows that the history has gained, and whatever was added to the last one that is logged."""
        is_current = self._rows and history.names == self._names
        is_amended = is_current and history.table(self._rows - 1, self._rows).tobytes() != self._last_row.tobytes()
        if not is_current or (is_amended and not self._drop_last_row()):
            self._rewrite(history)
        elif is_amended or len(history) > self._rows:
            with open(self.file, "ab") as stream:
                self._write_rows(stream, history, self._rows - 1 if is_amended else self._rows)
            self._note_written(history)


def read_metrics(file: Path, names: Sequence[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Those columns, with NaN for what is missing, and the names of all. The run may still be writing."""
    import charset_normalizer  # Not above: every run imports this module, and only plots read.

    try:
        if file.stat().st_size > MAX_METRICS_BYTES or not file.is_file():
            raise ValueError(f"it is not a regular file within the limit of {MAX_METRICS_BYTES >> 30} GiB")
        if (text := charset_normalizer.from_path(file).best()) is None:
            raise ValueError("it is not text")
        return _read_columns(_lines(str(text)), names)
    except (ValueError, csv.Error) as error:
        raise FileFormatError(f"cannot read {file}: {error}") from None


def _lines(text: str) -> list[str]:
    lines = io.StringIO(text, newline="").readlines()
    if max(map(len, lines), default=0) > MAX_LINE_LENGTH:
        raise ValueError(f"a line is over the limit of {MAX_LINE_LENGTH:,} characters")
    return lines


def _read_columns(lines: list[str], names: Sequence[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    # A spreadsheet may have saved it with its own separator. Later columns have users' text, which could mislead.
    first_columns = next((match[0] for line in lines if (match := _UP_TO_STEPS.match(line))), "steps,")
    separator = csv.Sniffer().sniff(first_columns, _SEPARATORS).delimiter
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    header = next((row for row in rows if "steps" in (cell.strip() for cell in row)), None)
    if header is None:
        if reader.line_num:
            raise ValueError("it has no header with the column 'steps'")
        return {name: np.zeros(0) for name in names}, []
    places = {cell.strip(): place for place, cell in enumerate(header) if cell.strip()}
    wanted = {name: places.get(name.strip()) for name in names}
    columns = {name: array.array("d") for name in wanted}
    width = max(places.values()) + 1
    for row in rows:
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            line = reader.line_num
            if len(row) < width and next(rows, None) is None:
                break  # The last row is still being written.
            raise ValueError(f"line {line} has {len(row)} cells, and the header has {width}")
        for name, place in wanted.items():
            cell = "nan" if place is None else row[place].strip() or "nan"
            if name == "steps" and _GROUPED.fullmatch(cell):
                raise ValueError(f"line {reader.line_num} has {cell!r} steps; save it without thousands separators")
            try:
                columns[name].append(float(cell.replace(",", ".") if separator == ";" else cell))
            except ValueError:
                raise ValueError(f"line {reader.line_num} has {cell[:40]!r} for {name!r}, not a number") from None
    return {name: np.array(column) for name, column in columns.items()}, list(places)
