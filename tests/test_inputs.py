import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_bar_images

from nbrf_jax import InputError
from nbrf_jax.data.batches import iterate_batches
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.tabular.tables import read_table

IMAGES = make_bar_images(3)[0]
IMAGE_PREPROCESSING = Preprocessing((16, 16, 1), allow_resize=True)
PATHS = [f"photos/{i}.png" for i in range(3)]
FRAME = pd.DataFrame({"length": [1.0, 2.0], "Mass (g)": [4, 8]})
FEATURE_PREPROCESSING = Preprocessing.infer(FRAME)
REORDERED_FRAME = pd.DataFrame(
    {"id": ["a", "b"], "mass (g)": [4, 8], "age": [np.nan, 1], "length": [1, 2]}
)
CONTAINERS = {
    "directory": lambda: "photos",
    "directories": lambda: [Path("photos")],
    "generator": lambda: map(Path, PATHS),
    "keys": lambda: dict.fromkeys(PATHS).keys(),
    "strings": lambda: np.array(PATHS),
    "series": lambda: pd.Series(PATHS, [7, 3, 5]),
    "frame": lambda: pd.DataFrame({"label": list("abc"), "file": PATHS}),
    "pillow": lambda: [PATHS[0], Image.open(PATHS[1]), Image.fromarray(IMAGES[2]).convert("RGBA")],
    "table": lambda: pd.DataFrame({"file": PATHS}).to_csv("list.csv", index=False) or "list.csv",
    "arrays": lambda: iter(IMAGES),
    "series of arrays": lambda: pd.Series(list(IMAGES)),
    "ragged": lambda: [IMAGES[0], IMAGES[1, ..., None] / 255, np.dstack([IMAGES[2]] * 3)],
}


@pytest.fixture
def image_files():
    Path("photos").mkdir()
    for path, image in zip(PATHS, IMAGES, strict=True):
        Image.fromarray(image).save(path)


@pytest.mark.parametrize("container", CONTAINERS)
def test_preprocessing_accepts_images_in_any_container(image_files, container):
    np.testing.assert_array_equal(IMAGE_PREPROCESSING(CONTAINERS[container]())[..., 0], IMAGES)
    np.testing.assert_array_equal(
        IMAGE_PREPROCESSING(IMAGE_PREPROCESSING.select_inputs(CONTAINERS[container]()))[..., 0],
        IMAGES,
    )


@pytest.mark.parametrize("empty", [[], (), np.array([]), pd.Series([], dtype=str)])
def test_empty_input_gives_empty_batch(empty):
    assert (IMAGE_PREPROCESSING(empty).shape, FEATURE_PREPROCESSING(empty).shape) == (
        (0, 16, 16, 1),
        (0, 2),
    )


def test_feature_columns_are_matched_by_name():
    expected = [[1 / 8, 4 / 8], [2 / 8, 1]]
    REORDERED_FRAME.to_csv("rows.csv", index=False)
    FRAME.to_csv("headerless.csv", index=False, header=False)
    unnamed_frame = pd.DataFrame(FRAME.to_numpy())
    for rows in (
        FRAME,
        REORDERED_FRAME,
        REORDERED_FRAME.convert_dtypes(),
        unnamed_frame,
        "rows.csv",
        "headerless.csv",
    ):
        assert FEATURE_PREPROCESSING(rows).tolist() == expected
    assert FEATURE_PREPROCESSING(REORDERED_FRAME.iloc[1]).tolist() == expected[1:]
    REORDERED_FRAME.assign(label=[0, 1], age=3).to_csv("set.csv")
    dataset = FEATURE_PREPROCESSING.align_dataset(read_table(Path("set.csv")))
    assert FEATURE_PREPROCESSING(dataset.train.inputs).tolist() == expected
    assert dataset.feature_names == ("length", "Mass (g)")


def test_numeric_header_is_recognised_from_model_columns():
    Path("rows.csv").write_text("420,400,410\n3,1,2\n")
    assert Preprocessing((3,), 1.0, columns=("400", "410", "420"))("rows.csv").tolist() == [
        [1, 2, 3]
    ]


@pytest.mark.parametrize(
    ("preprocess", "values", "message"),
    [
        (FEATURE_PREPROCESSING, REORDERED_FRAME.drop(columns="length"), "no column 'length'"),
        (FEATURE_PREPROCESSING, FRAME.assign(length=[1, None]), "'length' has NaN"),
        (FEATURE_PREPROCESSING, np.ones((2, 3)), "rows of 2 features"),
        (Preprocessing.infer, REORDERED_FRAME, "non-numeric values in 'id'"),
        (IMAGE_PREPROCESSING, ["a.png", None], "incompatible types"),
        (IMAGE_PREPROCESSING, ".", "holds no image files"),
        (IMAGE_PREPROCESSING, {"a.png": 1}, "mapping"),
    ],
)
def test_invalid_inputs_raise_input_error(preprocess, values, message):
    with pytest.raises(InputError, match=message):
        preprocess(values)


@given(st.lists(st.sampled_from([1, 1 / 255, 1 / 4]), min_size=3, max_size=3), st.booleans())
def test_pixel_scale_is_inferred_per_image(scales, is_binary):
    images = IMAGES * np.array(scales)[:, None, None]
    images[0] = IMAGES[0] > 128 if is_binary else images[0]
    np.testing.assert_array_equal(
        IMAGE_PREPROCESSING(images), [IMAGE_PREPROCESSING(x)[0] for x in images]
    )


def test_feature_scaling_preserves_precision():
    values = np.random.default_rng(0).normal(size=(50, 3))
    scaled = values * [1e9, 1, 1e-9]
    inputs = Preprocessing.infer(scaled)(scaled).astype(float)
    np.testing.assert_allclose(inputs / inputs.std(0), values / values.std(0), rtol=1e-6)


def test_input_batches_defer_decoding(image_files):
    np.save("rows.npy", IMAGES)
    files, missing, rows = iterate_batches(
        ["photos", "bad.png", "missing.npy", "rows.npy"], IMAGE_PREPROCESSING
    )
    assert files.names == files.values.tolist() == [*PATHS, "bad.png"]
    assert not missing.names and "missing.npy" in str(missing.errors[0])
    assert rows.names == [f"rows.npy[{i}]" for i in range(3)]
    np.testing.assert_array_equal(IMAGE_PREPROCESSING(rows.values)[..., 0], IMAGES)


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_truncated_stdout_exits_with_usage_error(unbuffered):
    program = (
        "import resource, sys; from nbrf_jax.cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); sys.exit(main(['--help']))"
    )
    environment = {"PYTHONUNBUFFERED": unbuffered, "PYTHONPATH": str(Path(__file__).parents[1])}
    with Path("output.txt").open("w") as output:
        result = subprocess.run(
            [sys.executable, "-B", "-c", program],
            stdout=output,
            stderr=subprocess.PIPE,
            env=os.environ | environment,
        )
    assert result.returncode == 2 and result.stderr.decode().startswith(
        "error: the output is truncated"
    )
    assert result.stderr.count(b"\n") == 1
