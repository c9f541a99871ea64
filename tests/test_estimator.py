"""Tests of the scikit-learn estimator."""

import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from support import (
    FAST_SETTINGS,
    ROOT,
    STORED_DIRECTORY,
    assert_close,
    assert_identical,
    make_bar_images,
    save_image_directory,
)
from threadpoolctl import threadpool_limits

import nbrf_jax
from nbrf_jax import OpenSetClassifier
from nbrf_jax.encoders.pretrained import PretrainedEncoder

LABELS = np.arange(90) % 3
FEATURES = np.random.default_rng(0).normal(np.eye(3, 8)[LABELS], 0.1)
TEST_FEATURES = np.eye(8)[[0, 1, 2, 7]]
TINY_ENCODER_SETTINGS = {"weights": STORED_DIRECTORY / "tiny-dinov2", "image_size": 70}


@pytest.fixture(autouse=True)
def limit_blas_threads():
    """Use one BLAS thread, because several contend for cores with the other test workers."""
    with threadpool_limits(1):
        yield


def test_estimator_passes_sklearn_checks():
    results = check_estimator(OpenSetClassifier(), on_skip=None)
    not_passed = {x["check_name"] for x in results if x["status"] != "passed"}
    assert len(results) > 50 and not_passed <= {"check_array_api_input"}  # it needs SCIPY_ARRAY_API
    check_dataframe_column_names_consistency("OpenSetClassifier", OpenSetClassifier())


def test_estimator_matches_library_predictions():
    classifier = OpenSetClassifier(keep=0.9, random_state=3).fit(FEATURES, LABELS)
    model = nbrf_jax.fit(FEATURES, LABELS, keep=0.9, seed=3)
    rows = np.r_[TEST_FEATURES, FEATURES]  # more than one batch
    expected = model.predict(rows)
    assert classifier.model_.plan == model.plan and expected.unknown[:4].tolist() == [0, 0, 0, 1]
    assert_identical(classifier.predict(rows), expected.best_class)
    assert_identical(classifier.predict_unknown(rows), expected.unknown)
    assert_close(classifier.score_samples(rows), expected.score)
    assert_close(classifier.predict_proba(rows), model.probabilities(rows), 1e-4)


@pytest.mark.parametrize("classes", [[-1, 0, 5], ["NA", "cat ", "Cat"], [1.0, 2.0, 4.0]])
def test_estimator_preserves_labels_and_saves_column_names(classes):
    frame = pd.DataFrame(FEATURES, columns=list("abcdefgh"))
    labels = pd.Series(classes)[LABELS]
    classifier = OpenSetClassifier().fit(frame, labels)
    assert classifier.predict(frame).tolist() == labels.tolist()
    classifier.model_.save("model")
    assert nbrf_jax.load("model").predict(frame.iloc[:3, ::-1]).best_class.tolist() == classes


def test_pipeline_forwards_scores_and_outliers():
    pipeline = make_pipeline(StandardScaler(), OpenSetClassifier())
    outliers = StandardScaler().fit(FEATURES).transform(TEST_FEATURES[3:])
    scores = pipeline.fit(FEATURES, LABELS, opensetclassifier__noise=outliers).score_samples(
        TEST_FEATURES
    )
    assert scores[3] < 0.5 < scores[:3].min() and (pipeline[-1].model_.weights.labels == -1).any()


def test_cross_validation_encodes_each_file_once(monkeypatch):
    images, labels = make_bar_images(30)
    paths = save_image_directory("set", images, labels)
    batch_sizes, encode = [], PretrainedEncoder.compute_views

    def record_and_encode(encoder, batch):
        batch_sizes.append(len(batch))
        return encode(encoder, batch)

    monkeypatch.setattr(PretrainedEncoder, "compute_views", record_and_encode)
    scores = cross_val_score(
        OpenSetClassifier(**TINY_ENCODER_SETTINGS), paths, labels, cv=2, error_score="raise"
    )
    assert scores.tolist() == [1, 1] and sum(batch_sizes) == 30


def test_estimator_is_invariant_to_image_container():
    images, labels = make_bar_images(30)
    paths = save_image_directory("set", images, labels)
    names = np.array(paths, str)
    containers = [
        images,
        list(images),
        names[:, None],
        pd.Series(paths),
        pd.DataFrame({"file": names}),
    ]
    containers.append(list(map(Image.fromarray, images)))
    fitted = OpenSetClassifier(**TINY_ENCODER_SETTINGS).fit(iter(paths), labels)
    for container in containers:
        scores = clone(fitted).fit(container, labels).score_samples(container)
        assert_close(scores, fitted.model_.predict(paths).score)
    assert_identical(pickle.loads(pickle.dumps(fitted)).score_samples(paths), scores)


def test_refit_resets_state_and_predict_proba_supports_fixed_threshold():
    classifier = OpenSetClassifier().fit(FEATURES, LABELS)
    images, labels = make_bar_images()
    classifier.set_params(variant="NBRF2-SF", **FAST_SETTINGS).fit(images, labels)
    probabilities = classifier.predict_proba(images)
    assert classifier.model_.temperature is None and not hasattr(classifier, "n_features_in_")
    assert_close(probabilities.sum(1), np.ones(len(images)))
    assert_identical(probabilities.argmax(1), classifier.predict(images))


def test_docs_example_runs():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    code_blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    example = next(code for code in code_blocks if "OpenSetClassifier" in code)
    with jax.numpy_dtype_promotion("standard"):
        exec(example, namespace := {})
    assert namespace["auroc"] > 0.95 and namespace["search"].best_score_ > 0.95


def test_package_imports_without_sklearn():
    code = "import sys; sys.modules['sklearn'] = None; from nbrf_jax import *; import nbrf_jax"
    command = [sys.executable, "-c", f"{code}; print('ready'); nbrf_jax.OpenSetClassifier"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout == "ready\n" and "pip install scikit-learn" in result.stderr
