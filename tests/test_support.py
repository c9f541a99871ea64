"""The shared assertions fail on incorrect values."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import assert_close, assert_identical, capture_figures


@pytest.mark.parametrize("assert_trees", [assert_close, assert_identical])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1, np.nan], [1, np.nan]),
        ([5, np.inf], [1, np.inf]),
        ([1.001, 0], [1, 0]),
        ([1, 1], 1),
        ([[1, 2]], [1, 2]),
        ([], 1),
    ],
)
def test_tree_assertions_reject_mismatch(assert_trees, actual, expected):
    assert_trees({"x": np.array([1, -np.inf])}, {"x": np.array([1, -np.inf])})
    with pytest.raises(AssertionError):
        assert_trees({"x": np.array(actual)}, {"x": np.array(expected)})


@pytest.mark.parametrize(
    "plot_nothing",
    [
        lambda panel: None,
        lambda panel: panel.plot([], []),
        lambda panel: panel.plot([1, 2], [np.nan, np.nan]),
        lambda panel: panel.axvline(0.5),
        lambda panel: panel.scatter([], []),
        lambda panel: panel.hist([], [0, 1, 2]),
        lambda panel: panel.hist([], [0, 1, 2], histtype="stepfilled"),
        lambda panel: panel.imshow(np.full((2, 2), np.nan)),
    ],
)
def test_capture_figures_rejects_empty_panel(plot_nothing):
    figure = Figure(figsize=(1, 1))
    data_panel, empty_panel = figure.subplots(2)
    data_panel.plot([1, 2])
    plot_nothing(empty_panel)
    with pytest.raises(AssertionError, match=r"panel 1 .* is empty"), capture_figures():
        figure.savefig("figure.png")
