"""Convert files of earlier formats to the current format, in memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from nbrf_jax.data.storage import take_rows
from nbrf_jax.encoders.pretrained import LAST_CLASS_TOKEN
from nbrf_jax.errors import InputError
from nbrf_jax.model.calibration import RejectionRule
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples
from nbrf_jax.model.serialization import FileContents

# These describe the earlier formats, so they do not follow changes to the registries.
_GAUSSIAN_VARIANTS = ("NBRF-PI", "NBRF-PF")
_FIXED_FEATURE_BACKBONES = ("none", "dinov2-small")
_VARIANCE_EPSILON = np.float32(1e-5)
# The maximum difference between a stored calibration logit and its value on another device.
LOGIT_TOLERANCE = 0.02


def migrate_model(version: int, header: dict[str, Any], arrays: dict[str, ndarray]) -> FileContents:
    """Migrate the `header` and `arrays` of one domain from model format `version`.

    Formats 1 and 2 differ only in that format 2 can contain several domains.
    """
    if version < 3:
        header, arrays = _migrate_to_version_3(header, arrays)
    if version < 4:
        header = header | {"plan": header["plan"] | {"widths": None}}
        arrays = arrays | {"held_out_fingerprints": np.zeros(0, "<u8")}
    return header, arrays


def migrate_checkpoint(header: dict[str, Any], arrays: dict[str, ndarray]) -> FileContents:
    """Migrate the `header` and `arrays` of a checkpoint."""
    if header["version"] >= 2:
        return header, arrays
    settings, arrays = _migrate_settings(header["settings"], arrays)
    return header | {"settings": settings}, arrays


def recover_held_out_fingerprints(
    model: Model, examples: EncodedExamples, indices: ndarray, mask: ndarray
) -> ndarray:
    """Return the fingerprints of the calibration examples, which formats 1 to 3 did not store.

    The same data and seed reproduce the split, which is verified against the stored logits.

    Args:
        model: a model of any format.
        examples: its training examples, in their original order if the format is old.
        indices: [count], the calibration split of `examples` under the model's seed.
        mask: [count], those of `indices` that calibration selects.
    """
    if len(model.held_out_fingerprints) or not len(model.calibration.logit):
        return model.held_out_fingerprints
    expected = np.sort(model.calibration.logit)
    uncapped = replace(model, rejection_rule=RejectionRule())
    logits = uncapped.predict_raw(take_rows(examples.inputs, indices)).logit
    # Formats 1 and 2 stored the logit of every calibration example, selected or not.
    for actual in map(np.sort, (logits, logits[mask])):
        if len(actual) == len(expected) and np.allclose(actual, expected, 0, LOGIT_TOLERANCE):
            return examples.fingerprints[indices]
    raise InputError(
        "this model's file format does not list its calibration images, and this data does not "
        "reproduce them; pass its training images unchanged and in their original order, or retrain"
    )


def _migrate_to_version_3(header: dict[str, Any], arrays: dict[str, ndarray]) -> FileContents:
    settings, arrays = _migrate_settings(header["training"]["settings"], arrays)
    arrays = {key.replace("regions/", "scorer/"): array for key, array in arrays.items()}
    if settings["variant"] in _GAUSSIAN_VARIANTS:
        is_fixed = settings["backbone"] in _FIXED_FEATURE_BACKBONES
        arrays["scorer/fields_weight"] = np.array(0.04 if is_fixed else 1, np.float32)
        arrays["scorer/distance_weight"] = np.array(4, np.float32)
    count, keep = len(arrays["calibration_scores"]), header["keep"]
    arrays["calibration/logit"] = arrays["calibration_scores"]
    arrays["least_margin"] = np.array(-np.inf)
    rank = keep and min(max(1, count + 1 - math.ceil(keep * (count + 1) - 1e-9)), count)
    preprocessing = {
        "shape": header["input_shape"],
        "scale": header["input_scale"],
        "resizes": header["resizes"],
    }
    encoder = header["encoder"]
    return header | {
        "domain": header.get("domain", "first"),
        "plan": {"settings": settings, "preprocessing": preprocessing},
        "encoder": encoder and {"views": [LAST_CLASS_TOKEN], "heads": None} | encoder,
        "decision": {"keep": keep, "rank": rank},
        "temperature": None,
        "training": {"steps": header["training"]["steps"]},
    }, arrays


def _migrate_settings(settings: dict[str, Any], arrays: dict[str, ndarray]) -> FileContents:
    """Set the scorer that the variant implied, and add epsilon to fixed features' variance."""
    scorer = "gaussians" if settings["variant"] in _GAUSSIAN_VARIANTS else "fields"
    if settings["backbone"] in _FIXED_FEATURE_BACKBONES:
        arrays = {
            key: array + _VARIANCE_EPSILON if key.endswith("batch_stats/norm/variance") else array
            for key, array in arrays.items()
        }
    return settings | {"scorer": scorer, "group_copies": False}, arrays
