"""End-to-end training through `nbrf_jax.fit`."""

from dataclasses import replace
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from support import FAST_SETTINGS, assert_close, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import Config, InputError, device
from nbrf_jax.data.summary import summarise
from nbrf_jax.errors import DivergedError
from nbrf_jax.model import thresholds
from nbrf_jax.training.assembly import make_learner
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.steps import Learner

IMAGES, LABELS = make_bar_images()
SINGLE_STEP_CONFIG = replace(device.CPU, steps_per_call=1)


def fit_model(images=IMAGES, labels=LABELS, **settings):
    return nbrf_jax.fit(images, labels, **{"variant": "NBRF2-SF", **FAST_SETTINGS, **settings})


class StopAfter(Observer):
    def __init__(self, call_count):
        self.call_count = call_count

    def should_stop(self):
        self.call_count -= 1
        return not self.call_count


def test_fit_is_determined_by_seed():
    first, repeated, other = (fit_model(seed=seed).weights for seed in (1, 1, 2))
    assert_identical(first, repeated)
    assert not np.allclose(
        first.params["heads"]["hidden_kernel"], other.params["heads"]["hidden_kernel"]
    )


@pytest.mark.parametrize("device_config", [device.CPU, device.GPU], ids=["cpu", "gpu"])
def test_train_step_is_traced_once_across_short_batches_and_seeds(monkeypatch, device_config):
    chex.clear_trace_counter()
    monkeypatch.setattr(Learner, "train_step", chex.assert_max_traces(Learner.train_step, n=1))
    for seed in (0, 1):
        assert (
            fit_model(hidden=7, epochs=3, seed=seed, device_config=device_config).training["steps"]
            == 18
        )
    with pytest.raises(AssertionError, match="traced > 1 times"):
        fit_model(hidden=6, device_config=device_config)


def test_gpu_loop_matches_cpu_loop():
    loop = replace(device.GPU, convolution=device.CPU.convolution)
    assert_close(
        fit_model(device_config=loop).weights, fit_model(device_config=device.CPU).weights, 1e-3
    )


def test_gpu_loop_avoids_host_transfers_and_donates_state(monkeypatch):
    learner = make_learner(Config("NBRF2-SF", hidden=8), (16, 16, 1), 3, 107, device.GPU)
    loop = DeviceLoop(learner, 20, IMAGES[..., None], LABELS)
    state = loop.init(0, summarise(IMAGES[..., None], LABELS))
    # A CPU has no transfers for JAX's guard to catch, so record every host read of an array.
    reads, array = [], type(state.step)
    for name in (
        "__array__",
        "__buffer__",
        "__int__",
        "__float__",
        "__bool__",
        "block_until_ready",
    ):
        if method := getattr(array, name, None):
            monkeypatch.setattr(
                array, name, lambda *x, f=method, **y: reads.append(f) or f(*x, **y)
            )
    next_state, metrics = loop.train(
        0, state, MetricAccumulator.create(), jax.device_put(np.arange(107, dtype="i")), 6
    )
    assert not reads and not any("callback" in x.as_text() for x in loop._programs.values())
    assert metrics.compute_means() and reads
    assert state.weights.params["heads"]["hidden_kernel"].is_deleted()
    assert (next_state.step, metrics.row_count) == (6, 107)


def test_early_stopping_restores_best_weights():
    random_labels = np.random.default_rng(0).permutation(LABELS)
    stopped = fit_model(labels=random_labels, epochs=60, patience=2)
    losses, best = (
        [row.validation_loss for row in stopped.training["history"]],
        stopped.training["best_epoch"],
    )
    assert best == np.argmin(losses) + 1 and len(losses) == best + 2 < 60
    assert_identical(
        stopped.weights, fit_model(labels=random_labels, epochs=best, patience=2).weights
    )


@pytest.mark.parametrize("call_count", [1, 6, 8])
def test_resumed_run_matches_uninterrupted_run(call_count):
    with pytest.raises(KeyboardInterrupt):
        fit_model(
            checkpoint="run", observer=StopAfter(call_count), device_config=SINGLE_STEP_CONFIG
        )
    counter = StopAfter(0)
    resumed = fit_model(checkpoint="run", observer=counter, device_config=SINGLE_STEP_CONFIG)
    uninterrupted = fit_model(device_config=SINGLE_STEP_CONFIG)
    assert -counter.call_count == uninterrupted.training["steps"] - call_count
    assert_identical(resumed.weights, uninterrupted.weights)
    assert [row[:-1] for row in resumed.training["history"]] == [
        row[:-1] for row in uninterrupted.training["history"]
    ]


def test_finished_run_can_be_extended():
    assert fit_model(checkpoint="run", max_steps=4).training["steps"] == 4
    assert_identical(fit_model(checkpoint="run").weights, fit_model().weights)


def test_resume_rejects_changed_settings_or_data():
    fit_model(checkpoint="run")
    with pytest.raises(InputError, match="`seed` must be 0 to resume run, got 1"):
        fit_model(checkpoint="run", seed=1)
    with pytest.raises(InputError, match="other data"):
        fit_model(make_bar_images(seed=5)[0], checkpoint="run")
    with pytest.raises(InputError, match="12 steps already"):
        fit_model(checkpoint="run", epochs=1)


def test_fit_rejects_network_exceeding_device_memory(monkeypatch):
    monkeypatch.setattr(device, "get_memory_bytes", lambda: 10**5)
    with pytest.raises(InputError, match="reduce `hidden`"):
        fit_model()


def test_divergence_raises_without_saving_checkpoint():
    with pytest.raises(DivergedError, match="reduce `learning_rate`"):
        fit_model(learning_rate=1e4, checkpoint="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("values", [[-5, 70, 3], ["cat", "Émeu", "-1"]])
def test_predict_returns_original_label_values(values):
    images, labels = make_bar_images(30, seed=1)
    model = fit_model(labels=np.array(values)[LABELS], epochs=8)
    np.testing.assert_array_equal(model.predict(images).best_class, np.array(values)[labels])


def test_fit_accepts_unscaled_features():
    features = 1e3 * (np.eye(3, 12)[LABELS] + np.random.default_rng(0).normal(0, 0.1, (120, 12)))
    model = fit_model(features, epochs=30, learning_rate=0.01)
    assert model.plan.settings.backbone == "none"
    np.testing.assert_array_equal(model.predict(features).best_class, LABELS)
    with pytest.raises(InputError, match="use NBRF-PF"):
        fit_model(features, variant="NBRF-TI")


def test_threshold_search_selects_from_grid():
    # An undertrained model has low scores, so a high threshold would reject known classes.
    undertrained = fit_model(threshold="search", max_steps=12)
    assert undertrained.threshold in thresholds.THRESHOLD_GRID
    assert (
        undertrained.predict(IMAGES).unknown.sum()
        < undertrained.with_threshold(0.9).predict(IMAGES).unknown.sum()
    )
    assert fit_model().threshold == 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 0}, "`epochs` must be an integer from 1"),
        ({"epochs": True}, "`epochs` must be"),
        ({"learning_rate": float("nan")}, "positive number"),
        ({"threshold": 90}, "from 0 to 1"),
        ({"threshold": 0.5, "keep": 0.9}, "only one"),
        ({"epoch": 3}, "did you mean epochs"),
        ({"labels": LABELS * 0}, "2 to 10,000 classes"),
        ({"labels": LABELS[1:]}, "120 labels"),
        ({"images": IMAGES[:3], "labels": LABELS[:3]}, "too few"),
        ({"images": np.where(IMAGES == 7, np.nan, 0.5)}, "NaN"),
        ({"images": IMAGES.repeat(4, 1).repeat(4, 2), "hidden": 50_000}, "over the limit"),
    ],
)
def test_invalid_fit_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_model(**arguments)
