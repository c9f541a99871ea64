"""`train` and `evaluate`, through the command line."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from support import (
    FAST_FLAGS,
    ROOT,
    assert_identical,
    capture_figures,
    make_bar_images,
    save_bar_dataset,
)

import nbrf_jax
from nbrf_jax import files
from nbrf_jax.cli import info, runtime
from nbrf_jax.cli.main import COMMANDS, main
from nbrf_jax.cli.progress import ProgressReporter
from nbrf_jax.config.run_config import CONFIG_DIRECTORY, RunConfig, read_settings
from nbrf_jax.workflows import run_directory
from nbrf_jax.workflows.grid import read_grid

TRAIN_COMMAND = ["train", "--variant=NBRF2-SF", "--dataset=bars.npz", *FAST_FLAGS]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and modes")


@pytest.fixture(autouse=True)
def write_datasets(isolated_environment):
    save_bar_dataset("bars.npz", class_names=["top", r"$\left$", "bottom"])
    np.savez("static.npz", images=np.random.default_rng(0).integers(0, 256, (30, 16, 16), "u1"))


def run_evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_train_run_is_reproduced_by_evaluate_and_saved_config(capsys):
    with capture_figures():
        assert main([*TRAIN_COMMAND, "--epochs=8", "--foreign", "static.npz"]) == 0
    output, run = capsys.readouterr().out, Path("runs/NBRF2-SF-bars")
    assert "epoch  8" in output and "| static" in output and "\x1b" not in output
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["accuracy"] == 1 and metrics["steps"] == 48
    assert metrics["foreign"]["static"]["auroc"] > 0.9
    assert {"compile_seconds", "train_seconds", "parameters", "known_rejected"} < metrics.keys()
    assert len(list(csv.DictReader((run / "history.csv").read_text().splitlines()))) == 8
    for figure_name in ("curves", "confusion", "scores", "noise"):
        assert (run / f"{figure_name}.png").exists()

    reevaluated = run_evaluate(capsys, str(run), "--dataset=bars.npz", "--foreign", "static.npz")
    assert reevaluated == {name: metrics[name] for name in reevaluated}
    assert (
        run_evaluate(capsys, str(run), "--dataset=bars.npz", "--threshold=1")["known_rejected"] == 1
    )
    assert main(["train", "--config", str(run / "config.toml")]) == 0
    assert_identical(nbrf_jax.load(f"{run}-2").weights, nbrf_jax.load(run).weights)


def test_train_notes_that_default_dataset_is_a_sample(capsys):
    assert main(["train", "--variant=RF", "--hidden=4", "--max-steps=1"]) == 0
    output = capsys.readouterr().out
    assert "fashion_sample" in output and "small sample" in output and "--dataset mnist" in output


def test_evaluate_recalibrates_and_reuses_cached_baseline(capsys):
    assert main(["train", "--dataset=bars.npz", *FAST_FLAGS, "--epochs=20", "--out=run"]) == 0
    assert (
        "calibrated to accept 92.00% of known images (95% interval 78.9% to 99.0%)"
        in capsys.readouterr().out
    )
    assert main(["evaluate", "run", "--dataset=bars.npz", "--keep=0.999", "--save=strict"]) == 0
    assert "too few calibration images for 99.90%" in capsys.readouterr().out
    assert nbrf_jax.load("strict").keep == 0.999
    assert main(["evaluate", "run", "--dataset=bars.npz", "--save=strict"]) == 2

    arguments = ["run", "--dataset=bars.npz", "--foreign", "static.npz", "--compare"]
    metrics = run_evaluate(capsys, *arguments)
    assert np.mean(list(metrics["kept_by_class"].values())) == pytest.approx(
        1 - metrics["known_rejected"]
    )
    assert metrics["comparison"]["accuracy"] == 1 and len(metrics["comparison"]["detectors"]) == 4
    assert metrics["comparison"]["detectors"]["mahalanobis"]["static"]["auroc"] > 0.9
    model, baseline = (nbrf_jax.load(x) for x in ("run", "run/model-cnn-ff.safetensors"))
    assert baseline.training["steps"] == model.training["steps"]
    assert baseline.plan.settings == model.plan.settings.with_overrides(
        {"variant": "CNN-FF", "scorer": "fields"}
    )
    assert main(["evaluate", *arguments]) == 0
    output = capsys.readouterr()
    assert "CNN-FF, energy" in output.out and "epoch" not in output.err


def test_train_known_moves_other_classes_to_unseen_set(capsys):
    assert main([*TRAIN_COMMAND, "--known", "TOP", "2", "--out=run"]) == 0
    assert nbrf_jax.load("run").class_names == ("top", "bottom")
    metrics = run_evaluate(capsys, "run", "--dataset=bars.npz")
    assert (metrics["images"], metrics["foreign"]["unseen"]["images"]) == (20, 50)


def test_evaluate_excludes_training_images_and_matches_classes_by_name(capsys):
    assert main([*TRAIN_COMMAND, "--epochs=8", "--test-share=0.2", "--out=run"]) == 0
    assert run_evaluate(capsys, "run", "--dataset=bars.npz")["images"] == 30
    images, labels = make_bar_images(12, seed=9)
    np.savez("new.npz", images=images, labels=2 - labels, class_names=["bottom", r"$\left$", "top"])
    assert run_evaluate(capsys, "run", "--dataset=new.npz")["accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--variant=NBRF9"], "unknown variant"),
        (["train", "--epochs=many"], "--epochs must be an integer from 1 to 1,000,000, got 'many'"),
        (["train", "--keep=95"], "between 0 and 1"),
        (["train", "--epoch=3"], "unrecognized"),
        (["train", "--config=typo.toml"], "did you mean learning_rate"),
        (["train", "--config=bars.npz"], "not valid TOML"),
        (["train", "--config=nowhere"], "config nowhere not found"),
        (["train", "--dataset=cifar"], "no dataset 'cifar'"),
        (["train", "--dataset=static.npz"], "no labels"),
        (["train", "--resume"], "no run to resume"),
        ([*TRAIN_COMMAND, "--foreign", "sample"], "resize"),
        (
            [*TRAIN_COMMAND, "--foreign", "static.npz", "--outliers=static.npz"],
            "also scored as foreign",
        ),
        ([*TRAIN_COMMAND, "--known", "cat"], "no class 'cat'"),
        ([*TRAIN_COMMAND, "--learning-rate=1e4"], "diverged"),
        ([*TRAIN_COMMAND, "--out=bars.npz"], "bars.npz"),
        (["evaluate", "bars.npz", "--dataset=sample"], "not an nbrf_jax model"),
        (["evaluate", "nothing", "--dataset=sample"], "no model file"),
        (["bench", "step", "--shape", "28"], "height, width and channels"),
        ([], "required"),
    ],
)
def test_usage_error_prints_one_line_and_creates_no_run(capsys, arguments, message):
    Path("typo.toml").write_text("learning_rat = 0.1")
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(Path().glob("runs/*"))


def test_train_never_modifies_existing_run(capsys):
    assert main([*TRAIN_COMMAND, "--out=run"]) == 0
    original_files = read_directory("run")
    for extra_flags in ([], ["--resume", "--seed=3"], ["--resume", "--dataset=sample"]):
        assert main([*TRAIN_COMMAND, "--out=run", *extra_flags]) == 2
    with run_directory.lock_run_directory(Path("run"), RunConfig(), resume=True):
        assert main([*TRAIN_COMMAND, "--out=run", "--resume"]) == 2
    assert "another process" in capsys.readouterr().err
    assert {name: read_directory("run")[name] for name in original_files} == original_files


def test_read_settings_accepts_bom_crlf_and_key_spellings():
    Path("custom.toml").write_bytes(b'\xef\xbb\xbf\r\nVariant = "nbrf-ti"\r\nbatch-size = 7\r\n')
    config = RunConfig().with_overrides(read_settings("custom.toml"))
    assert (config.variant, config.batch_size) == ("NBRF-TI", 7)


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem
)
def test_packaged_config_is_valid_from_any_directory(path):
    assert read_grid(path.stem) == read_grid(f"configs/{path.name}") == read_grid(path)
    assert read_grid(path) != [RunConfig()]
    if "[[grid]]" in path.read_text():
        with pytest.raises(nbrf_jax.InputError, match="pass it to the sweep command"):
            read_settings(path)


@posix_only
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU runs are bitwise reproducible")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_resume_after_signal_matches_uninterrupted_weights(name, status):
    flags = [*TRAIN_COMMAND, "--validation-share=0", "--checkpoint-seconds=0", "--epochs=100000"]
    command = [sys.executable, ROOT / "bin" / "train", *flags[1:], "--out=run"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        while not Path("run/checkpoint.safetensors").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(getattr(signal, name))
        assert process.wait() == status
        assert ("--resume" in process.stderr.read()) == (name == "SIGINT")
    assert main(["train", "--resume", "--out=run", "--epochs=60", "--checkpoint-seconds=30"]) == 0
    assert main([*flags, "--out=uninterrupted", "--epochs=60", "--checkpoint-seconds=30"]) == 0
    assert_identical(nbrf_jax.load("run").weights, nbrf_jax.load("uninterrupted").weights)


def test_train_shows_progress_bar_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(TRAIN_COMMAND) == 0
    assert "━" in capsys.readouterr().out


@pytest.mark.parametrize("is_terminal", [False, True])
def test_reading_progress_goes_to_stderr(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr("nbrf_jax.cli.progress.LOG_INTERVAL_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressReporter() as reporter:
        for read_count in (1, 5, 9):
            reporter.on_reading(read_count, 9)
            print(read_count)
    output = capsys.readouterr()
    assert output.out == "1\n5\n9\n"
    assert ("━" if is_terminal else "reading images: 5 of 9") in output.err


def test_error_prints_backticked_parameter_as_flag(capsys, monkeypatch):
    def raise_error(**_):
        raise nbrf_jax.InputError("set `label_column`,\nnot `labels` or label_column")

    monkeypatch.setattr(info, "run", raise_error)
    assert main(["info", "model"]) == 2
    assert capsys.readouterr().err == "error: set --label-column, not `labels` or label_column\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_only_standard_library(command):
    # -S leaves site-packages off sys.path, and -E ignores PYTHONPATH.
    arguments = [sys.executable, "-S", "-E", ROOT / "bin" / command, "--help"]
    assert subprocess.check_output(arguments, text=True).startswith(f"usage: nbrf {command}")


@posix_only
@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_compilation_cache_is_bounded_and_used_only_if_private(monkeypatch, tmp_path, mode):
    monkeypatch.setattr(files, "get_cache_directory", lambda: tmp_path)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled").chmod(mode)
    runtime.configure_process()
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_COMPILATION_CACHE_MAX_SIZE"):
        assert (name in os.environ) == (mode == 0o700)
