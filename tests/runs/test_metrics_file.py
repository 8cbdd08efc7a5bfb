import csv

import numpy as np
import pytest

from fastrl.runs.metrics_file import CsvLog, read_metrics
from fastrl.storage.history import History


@pytest.mark.parametrize(
    "name", ["info/a;b;c;d", "info/a\tb", "info/'x', \"y\"", "info/Größe €", "info/回报😀", "=$§±"]
)
def test_users_text_comes_back_from_our_own_log(tmp_path, name):
    history = History()
    history.append({"iteration": 1, "steps": 32, name: 0.5})
    columns, names = read_metrics(CsvLog(tmp_path, history).file, [name])
    assert (names, columns[name].tolist()) == (["iteration", "steps", name], [0.5])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_copy_reads_the_same(tmp_path, encoding, separator, quoting):
    rows = [["Return by steps"], ["iteration", "steps", "info/a,b;c", "info/Größe"], [1, 32, 0.5, 1], [2, 64, "", 1]]
    with open(tmp_path / "m.csv", "w", encoding=encoding, newline="") as stream:
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows(rows)
    expected = {"steps": [32, 64], "info/a,b;c": [0.5, np.nan]}
    np.testing.assert_equal(read_metrics(tmp_path / "m.csv", list(expected))[0], expected)
