import numpy as np
import pytest

from fastrl.storage.history import History


def test_extending_equals_appending_each_row():
    columns = {"loss": np.float32([0.5, np.nan, 2]), "steps": np.arange(2, 5), "new": np.ones(3)}
    extended, appended = History(), History()
    for history in (extended, appended):
        history.append({"steps": 1, "old": 7.0, "loss": 0.25})
    extended.extend(columns)
    extended.extend({"never": np.zeros(0)})
    for row in range(3):
        appended.append({name: column[row] for name, column in columns.items()})
    assert extended == appended
    assert extended.names == ["steps", "old", "loss", "new"]
    np.testing.assert_array_equal(extended.table(0, 2), [[1, 7, 0.25, np.nan], [2, np.nan, 0.5, 1]])


@pytest.mark.parametrize("columns", [{}, {"a": np.ones(2), "b": np.ones(3)}, {"a": np.ones((2, 2))}, {"a": 1.0}])
def test_uneven_columns_are_refused(columns):
    history = History()
    with pytest.raises(ValueError, match="equally long"):
        history.extend(columns)
    assert history.names == []
