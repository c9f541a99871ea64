"""Files written by earlier releases, which every later release must load. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest
import safetensors
from scipy.special import logit
from support import STORED_DIRECTORY, assert_close

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.evaluation import results as result_rows
from nbrf_jax.training.observer import Observer

EXPECTED = json.loads((STORED_DIRECTORY / "expected-1.json").read_text())
IMAGES = np.load(STORED_DIRECTORY / "images.npz")


@pytest.mark.parametrize("name", ["NBRF2-SF", "NBRF-PI", "CNN-FF", "pretrained"])
def test_format_1_model_reproduces_predictions(name):
    model = nbrf_jax.load(
        STORED_DIRECTORY / f"model-1-{name}.safetensors", weights=STORED_DIRECTORY / "tiny-dinov2"
    )
    prediction, expected = model.predict(IMAGES["new"]), EXPECTED[name]
    assert (model.class_names, model.threshold) == (
        ("top", "left", "bottom"),
        pytest.approx(expected["threshold"]),
    )
    assert prediction.best_class.tolist() == expected["best_class"]
    assert_close(logit(prediction.score), np.array(expected["score"]), 1e-3)


def read_keys(path):
    """Return the array names of a model file, and the keys of its header's records."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["nbrf_jax"])
        records = (header["decision"], header["plan"]["preprocessing"], header["plan"]["settings"])
        return [set(file.keys()), *map(set, records)]


@pytest.mark.parametrize("name", ["3-NBRF-K", "3-NBRF-PF", "4-pruned"])
def test_saved_model_keeps_released_keys(name):
    path = STORED_DIRECTORY / f"model-{name}.safetensors"
    nbrf_jax.load(path).save("saved")
    for actual, expected in zip(read_keys("saved"), read_keys(path), strict=True):
        assert actual >= expected


def test_format_1_checkpoint_resumes():
    shutil.copy(STORED_DIRECTORY / "checkpoint-1.safetensors", "checkpoint")
    model = nbrf_jax.fit(
        IMAGES["images"],
        IMAGES["labels"],
        checkpoint="checkpoint",
        **EXPECTED["checkpoint"]["settings"],
    )
    assert model.training["history"][0].seconds == EXPECTED["checkpoint"]["first_epoch_seconds"]
    assert_close(
        logit(model.predict(IMAGES["new"]).score), np.array(EXPECTED["checkpoint"]["score"]), 1e-2
    )


def test_format_1_rows_survive_append(tmp_path):
    shutil.copy(STORED_DIRECTORY / "rows-1.jsonl", path := tmp_path / "rows.jsonl")
    result_rows.record_result(path, "new", {"seconds": 1})
    rows = result_rows.read_results(path)
    assert rows["fast/0"] == json.loads((STORED_DIRECTORY / "rows-1.jsonl").read_text())
    assert rows["new"] == {"version": 1, "name": "new", "seconds": 1}


def test_format_2_model_reproduces_each_domain():
    domains = nbrf_jax.load_domains(STORED_DIRECTORY / "model-2-domains.safetensors")
    expected = json.loads((STORED_DIRECTORY / "expected-2.json").read_text())
    assert list(domains) == list(expected) == ["bars", "negatives"]
    for name, model in domains.items():
        prediction = model.predict(IMAGES["new"])
        assert prediction.best_class.tolist() == expected[name]["best_class"]
        assert_close(logit(prediction.score), np.array(expected[name]["score"]), 1e-3)


def test_format_1_sweep_row_is_complete_and_reported(tmp_path, capsys):
    shutil.copy(STORED_DIRECTORY / "sweep-rows-1.jsonl", tmp_path)
    assert main(["sweep", "paper", "--seeds=1", "--list", "--out=."]) == 0
    assert capsys.readouterr().out.count("\n") == 65 - 1
    assert main(["report", "."]) == 0 and "NBRF2-BI" in capsys.readouterr().out


def test_format_1_search_resumes(tmp_path, capsys):
    shutil.copy(STORED_DIRECTORY / "trials-1.jsonl", tmp_path / "trials.jsonl")
    flags = ["--variant=NBRF2-SF", "--hidden=16", "--max-steps=50", "--search=learning_rate"]
    assert main(["tune", *flags, "--trials=2", "--out=."]) == 0
    assert "best is trial 1, learning_rate=0.001: error 8.93%" in capsys.readouterr().out


def test_format_2_feature_model_and_checkpoint_with_duplicates_load():
    expected = json.loads((STORED_DIRECTORY / "expected-2-NBRF-PF.json").read_text())
    data, model = (
        np.load(STORED_DIRECTORY / "features.npz"),
        nbrf_jax.load(STORED_DIRECTORY / "model-2-NBRF-PF.safetensors"),
    )
    model.save("again")
    for prediction in (x.predict(data["new"]) for x in (model, nbrf_jax.load("again"))):
        assert prediction.best_class.tolist() == expected["best_class"]
        assert prediction.unknown.tolist() == expected["unknown"]
        assert_close(logit(prediction.score), np.array(expected["logit"]), 1e-4)
    assert model.guarantee.guaranteed_keep == pytest.approx(expected["guaranteed_keep"])

    shutil.copy(STORED_DIRECTORY / "checkpoint-1-NBRF-PF.safetensors", "checkpoint")
    settings = expected["settings"] | {"checkpoint": "checkpoint"}
    resumed = nbrf_jax.fit(data["features"], data["labels"], **settings)
    assert resumed.training["steps"] == expected["steps"]
    assert_close(resumed.weights.params["heads"], model.weights.params["heads"], 0.02)


@pytest.mark.parametrize("name", ["NBRF-K", "NBRF-PF", "pretrained"])
def test_format_3_model_reproduces_predictions(name):
    expected = json.loads((STORED_DIRECTORY / "expected-3.json").read_text())[name]
    model = nbrf_jax.load(
        STORED_DIRECTORY / f"model-3-{name}.safetensors", weights=STORED_DIRECTORY / "tiny-dinov2"
    )
    new = (
        IMAGES["new"]
        if model.plan.backbone.pretrained
        else np.load(STORED_DIRECTORY / "features.npz")["new"]
    )
    prediction = model.predict(new)
    assert prediction.best_class.tolist() == expected["best_class"]
    assert prediction.unknown.tolist() == expected["unknown"]
    assert_close(prediction.score, np.array(expected["score"]), 1e-3)
    assert_close(model.probabilities(new)[0], np.array(expected["probabilities"]), 1e-3)


def test_format_4_pruned_model_reproduces_predictions():
    expected = json.loads((STORED_DIRECTORY / "expected-4.json").read_text())
    model = nbrf_jax.load(STORED_DIRECTORY / "model-4-pruned.safetensors")
    prediction = model.predict(IMAGES["new"])
    assert prediction.best_class.tolist() == expected["best_class"]
    assert prediction.unknown.tolist() == expected["unknown"]
    assert_close(logit(prediction.score), np.array(expected["logit"]), 1e-3)
    is_held_out = np.isin(
        model.stage.read(IMAGES["images"]).fingerprints, model.held_out_fingerprints
    )
    assert np.flatnonzero(is_held_out).tolist() == expected["held_out"]


def test_format_2_checkpoint_resumes():
    expected, data = (
        json.loads((STORED_DIRECTORY / "expected-3.json").read_text()),
        np.load(STORED_DIRECTORY / "features.npz"),
    )
    shutil.copy(STORED_DIRECTORY / "checkpoint-2.safetensors", "checkpoint")
    start_steps = []
    observer = type(
        "StartRecorder",
        (Observer,),
        {"on_start": lambda _, metadata: start_steps.append(metadata["step"])},
    )
    settings = expected["settings"] | {"checkpoint": "checkpoint", "observer": observer()}
    model = nbrf_jax.fit(data["features"], data["labels"], **settings)
    assert start_steps == [25]
    assert_close(model.predict(data["new"]).score, np.array(expected["NBRF-PF"]["score"]), 1e-2)
