"""`nbrf info`. It builds no network, so it needs neither pretrained weights nor a custom module."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbrf_jax.cli import flags
from nbrf_jax.cli.console import join_lines
from nbrf_jax.errors import InputError
from nbrf_jax.files import MODEL_FILE, resolve_model_path

if TYPE_CHECKING:
    from numpy import ndarray

ModelInfo = dict[str, Any]  # the JSON output for one domain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument("model", type=Path, help=flags.MODEL_HELP)
    parser.add_argument("--domain", metavar="NAME", help="describe only this domain")
    flags.add_json_flag(parser)


def run(model: Path, domain: str | None, as_json: bool) -> None:
    """Describe a model. The JSON of several domains is a list under the key "domains"."""
    infos = read_model_info(model, domain)
    if as_json:
        print(json.dumps(infos[0] if len(infos) == 1 else {"domains": infos}, indent=2))
    else:
        print("\n\n".join(format_model_info(info, len(infos) > 1) for info in infos))


def read_model_info(model_path: Path, domain: str | None = None) -> list[ModelInfo]:
    """Read the metadata of a model.

    Args:
        model_path: a model file, or a run directory.
        domain: the only domain to describe. By default, all are described.

    Returns:
        One dictionary per domain, as `info --json` prints it.
    """
    from nbrf_jax.model import serialization
    from nbrf_jax.model.domains import split_domains
    from nbrf_jax.model.serialization import MODEL_FORMAT

    path = resolve_model_path(model_path.expanduser())
    with serialization.open_file(path, MODEL_FORMAT) as (header, arrays):
        version = header["version"]
        file_info = {"file": str(path), "bytes": path.stat().st_size, "format": version}
        infos = [file_info | _get_domain_info(*x) for x in split_domains(header, arrays)]
    # A run's metrics belong to the domain that it trained, which is the last.
    infos[-1]["metrics"] = _read_run_metrics(path, infos[-1])
    if selected := [info for info in infos if domain in (None, info["domain"])]:
        return selected
    names = ", ".join(info["domain"] for info in infos)
    raise InputError(f"this model has no domain {domain!r}; set `domain` to one of {names}")


def _get_domain_info(header: dict[str, Any], arrays: dict[str, ndarray]) -> ModelInfo:
    from nbrf_jax.heads.calibration import Cutoff
    from nbrf_jax.model.plan import Plan
    from nbrf_jax.model.thresholds import to_membership

    plan, training, rule = Plan.from_stored(header["plan"]), header["training"], header["decision"]
    class_names = header["class_names"] or list(map(str, header["classes"]))
    cutoff, calibration = float(arrays["cutoff"]), _compute_calibration_metrics(arrays)
    guarantee = Cutoff(cutoff, rule["rank"], calibration["examples"]) if rule["rank"] else None
    uncalibrated_indices = training.get("uncalibrated", ())
    return {
        "domain": header["domain"],
        "created": training.get("created"),
        "release": training.get("release"),
        "classes": class_names,
        "labels": header["classes"],
        "class_counts": training.get("class_counts"),
        "too_small_to_calibrate": [class_names[index] for index in uncalibrated_indices],
        "variant": plan.variant.name,
        "backbone": plan.settings.backbone,
        "pruned_to": plan.widths,
        "features": plan.feature_type,
        "weights": header["encoder"] and header["encoder"]["source"],
        "input_shape": plan.preprocessing.shape,
        "columns": plan.preprocessing.columns,
        "settings": plan.settings.get_training_settings(),
        "threshold": round(float(to_membership(cutoff)), 14),
        "keep": rule["keep"],
        "guaranteed_keep": guarantee and guarantee.guaranteed_keep,
        "keep_interval": guarantee and guarantee.keep_interval(),
        "max_error": rule.get("max_error"),
        "confidence": rule.get("confidence"),
        "calibration": calibration,
        "metrics": None,
    }


def _compute_calibration_metrics(arrays: dict[str, ndarray]) -> dict[str, Any]:
    logits, is_correct = arrays["calibration/logit"], arrays.get("calibration/is_right")
    if is_correct is None or not len(is_correct):
        return {"examples": len(logits)}
    is_accepted = logits.astype(float) > float(arrays["cutoff"])
    is_accepted &= arrays["calibration/margin"] > arrays["least_margin"]
    error_count = int((is_accepted & ~is_correct).sum())
    return {
        "examples": len(logits),
        "accuracy": float(is_correct.mean()),
        "accepted": float(is_accepted.mean()),
        "error_among_accepted": error_count / max(int(is_accepted.sum()), 1),
    }


def _read_run_metrics(model_path: Path, info: ModelInfo) -> dict[str, Any] | None:
    """Read the adjacent metrics.json, unless it is malformed or belongs to another model."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        metrics = json.loads(model_path.with_name("metrics.json").read_text("utf-8"))
        is_same_variant = model_path.name == MODEL_FILE and metrics["variant"] == info["variant"]
        if is_same_variant and abs(metrics["threshold"] - info["threshold"]) < 1e-9:
            _format_test_metrics(metrics)  # raises if a metric is missing
            return metrics
    return None


def format_model_info(info: ModelInfo, show_domain: bool = False) -> str:
    """Format `info` from `read_model_info` as text, with the domain's name if `show_domain`."""
    from nbrf_jax.cli.summaries import describe_error_bound, describe_network

    classes, counts, calibration = info["classes"], info["class_counts"], info["calibration"]
    if counts:
        classes = [f"{name} ({count:,})" for name, count in zip(classes, counts, strict=True)]
    creation = info["created"] and f"{info['created']}, by nbrf_jax {info['release']}"
    entries = {
        "Model": f"{info['file']}, {info['bytes'] / 1e6:.2f} MB, format {info['format']}",
        "Domain": show_domain and info["domain"],
        "Created": creation or "by a release before 0.3.0, which stored no date or counts",
        f"Classes ({len(classes):,})": ", ".join(classes),
        "Training examples": counts and f"{sum(counts):,}",
        "Plan": describe_network(
            info["variant"], info["input_shape"], info["backbone"], info["features"]
        ),
        "Filters after pruning": " ".join(map(str, info["pruned_to"] or ())),
        "Pretrained weights": info["weights"],
        "Columns": ", ".join(info["columns"] or ()),
        "Threshold": _format_threshold(info),
        "Error bound": info["max_error"]
        and describe_error_bound(info["max_error"], info["confidence"]),
        "Too few distinct examples to calibrate": ", ".join(info["too_small_to_calibrate"]),
        "Calibration": calibration["examples"]
        and f"{calibration['examples']:,} examples{_format_rates(calibration)}",
        **(_format_test_metrics(info["metrics"]) if info["metrics"] else {}),
    }
    return join_lines([f"{title}: {text}" for title, text in entries.items() if text])


def _format_threshold(info: ModelInfo) -> str:
    from nbrf_jax.model.thresholds import format_score

    threshold = format_score(info["threshold"])
    if info["guaranteed_keep"] is None:
        return f"{threshold}, fixed"
    lower, upper = info["keep_interval"]
    return (
        f"{threshold}, target acceptance rate {100 * info['keep']:g}%, calibrated to "
        f"{info['guaranteed_keep']:.2%} (95% interval {lower:.1%} to {upper:.1%})"
    )


def _format_test_metrics(metrics: dict[str, Any]) -> dict[str, str]:
    rates = _format_rates(metrics | {"accepted": 1 - metrics["known_rejected"]})
    return {"Test": f"{metrics['images']:,} examples of {metrics['dataset']}{rates}"} | {
        f"OOD set {name}": f"{values['rejected']:.2%} rejected, AUROC {values['auroc']:.2%}"
        for name, values in metrics["foreign"].items()
    }


def _format_rates(rates: dict[str, Any]) -> str:
    keys = ("accuracy", "accepted", "error_among_accepted")
    return "".join(f", {key.replace('_', ' ')} {rates[key]:.2%}" for key in keys if key in rates)
