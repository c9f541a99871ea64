"""`nbrf info`."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from support import STORED_DIRECTORY

import nbrf_jax
from nbrf_jax.cli.main import main


def run_info(capsys, *arguments):
    """Return the text output and the parsed JSON output."""
    capsys.readouterr()
    assert main(["info", *map(str, arguments)]) == 0
    text = capsys.readouterr().out
    assert main(["info", *map(str, arguments), "--json"]) == 0
    return text, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "file", sorted(STORED_DIRECTORY.glob("model-*")), ids=lambda file: file.stem
)
def test_info_describes_stored_models_without_pretrained_weights(file, capsys):
    text, info = run_info(capsys, file)
    domains = nbrf_jax.load_domains(file, STORED_DIRECTORY / "tiny-dinov2")
    for domain_info, (name, model) in zip(
        info.get("domains", [info]), domains.items(), strict=True
    ):
        assert domain_info == run_info(capsys, file, "--domain", name)[1]
        assert (tuple(domain_info["classes"]), domain_info["threshold"]) == (
            model.class_names,
            model.threshold,
        )
        assert domain_info["guaranteed_keep"] == (
            model.guarantee and model.guarantee.guaranteed_keep
        )
        assert model.plan.variant.name in text and model.class_names[-1] in text
    assert main(["info", str(file), "--domain=other"]) == 2


def test_info_reports_class_counts_error_bound_and_matching_metrics(capsys):
    labels = np.repeat(["cat", "d\x1b[2Jog"], [60, 40])
    features = np.random.default_rng(0).normal(np.eye(8)[(labels == "cat") * 1], 0.4)
    model = nbrf_jax.fit(features, labels, max_error=0.1)
    model.save(file := Path("model.safetensors"))
    text, info = run_info(capsys, ".")
    assert "cat (60), d?[2Jog (40)" in text and "at most 10.00%" in text
    assert date.fromisoformat(info["created"]) and info["release"] == nbrf_jax.__version__
    logit, margin, is_correct = model.calibration
    is_accepted = model.rejection_rule.cap_logits(logit, margin.astype(float)) > model.cutoff
    assert info["calibration"] == {
        "examples": 100,
        "accuracy": is_correct.mean(),
        "accepted": is_accepted.mean(),
        "error_among_accepted": (~is_correct[is_accepted]).mean(),
    }

    metrics = {"variant": "NBRF-K", "threshold": model.threshold, "dataset": "pets", "foreign": {}}
    metrics |= {"images": 7, "accuracy": 0.75, "known_rejected": 0.5}
    Path("metrics.json").write_text(json.dumps(metrics))
    assert "7 examples of pets, accuracy 75.00%, accepted 50.00%" in run_info(capsys, file)[0]
    for content in (json.dumps(metrics | {"threshold": 0.123}), json.dumps(metrics)[:-9], "[]"):
        Path("metrics.json").write_text(content)
        assert run_info(capsys, file)[1]["metrics"] is None


def test_info_rejects_truncated_or_missing_file(capsys):
    Path("truncated").write_bytes(
        (STORED_DIRECTORY / "model-1-CNN-FF.safetensors").read_bytes()[:-9]
    )
    for path, message in (("truncated", "truncated, corrupt"), ("absent", "no model file")):
        assert main(["info", path]) == 2 and message in capsys.readouterr().err
