import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbrf_jax import InputError
from nbrf_jax.data.labels import match_classes, validate_labels

CONTAINERS = [list, iter, np.array, pd.Series, pd.Categorical, lambda x: pd.DataFrame({"y": x})]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", "07", "7"], ["007", "07", "7"]),
        (["A", "a", "2", "²"], ["A", "a", "2", "²"]),
        (["ice cream", " ice\xa0 cream", "icecream", "ice cream"], ["ice cream"] * 4),
        (["cafe\u0301", "café", "\uff43afé", "café\u200b"], ["café"] * 4),
        (["none", "Na", "unknown"], ["none", "Na", "unknown"]),
        (["+", "-", "?"], ["+", "-", "?"]),
        ([1.0, 2.0], [1, 2]),
        ([-1, 0, 1], [-1, 0, 1]),
        ([True, False], [True, False]),
    ],
)
def test_validate_labels_normalises_any_container(container, values, expected):
    labels = validate_labels(container(values), len(values)).tolist()
    assert (labels, type(labels[0])) == (expected, type(expected[0]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *((["a", x, "b"], "missing.* at index 1") for x in ("NA", "?", " ", None, np.nan, pd.NA)),
        (pd.Categorical(["a", None, "b"]), "missing"),
        (pd.Series([1, None, 2], dtype="Int64"), "missing"),
        ([0, np.nan, 1], "missing"),
        ([-1, 0, 2], "missing, first '-1'"),
        (["Cat", "cat", "dog"], "'Cat' and 'cat' differ only in case"),
        (["cat.", "cat", "dog"], "a full stop"),
        (["cat", 1, 2], "all strings or all numbers"),
        ([0.5, 1, 2], "integers or strings"),
        ([[0], [1, 2], [1]], "several labels"),
        (np.eye(3), "argmax"),
    ],
)
def test_validate_labels_rejects_invalid_values(values, message):
    with pytest.raises(InputError, match=message):
        validate_labels(values, 3)


def test_match_classes_normalises_names():
    assert match_classes([1, 2, "007"], ["2", 1.0, "07"]).tolist() == [1, 0, -1]
    assert match_classes([1, 10], ["01", "10"]).tolist() == [0, 1]
    assert match_classes(["a b", "a  b"], ["a  b"]).tolist() == [1]
    with pytest.raises(InputError, match="'Cat' and the data's 'cat' differ only in case"):
        match_classes(["Cat", "dog"], ["cat", "dog"])


@given(st.lists(st.text("aéñ한猫", min_size=1), min_size=1, unique=True), st.randoms())
def test_class_identity_is_invariant_to_unicode_form_and_padding(names, random):
    def vary_spelling(name):
        return unicodedata.normalize(random.choice(["NFC", "NFD"]), name) + random.choice(["", " "])

    assert (
        validate_labels(list(map(vary_spelling, names * 2)), 2 * len(names)).tolist() == names * 2
    )
    assert match_classes(names, list(map(vary_spelling, names))).tolist() == list(range(len(names)))
