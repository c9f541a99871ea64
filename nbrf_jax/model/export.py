"""Export a model as one pure function: preprocessing, encoder, network and rejection rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nbrf_jax.errors import InputError
from nbrf_jax.model import inference
from nbrf_jax.model.classifier import Model

PLATFORMS = ("cpu", "cuda")
OUTPUT_NAMES = ("class_index", "score", "unknown")


def make_predict_function(
    model: Model, output_names: Sequence[str] = OUTPUT_NAMES
) -> Callable[[Array], dict[str, Array]]:
    """Return the whole model as a pure, device-independent function.

    Args:
        model: A trained model.
        output_names: Any of `OUTPUT_NAMES` and "logit", the logit of the score.

    Returns:
        A function from inputs [batch, *input_shape] to arrays [batch], keyed by output name.
    """
    network, arrays = model.network.to_portable(), (model.weights, model.scorer_arrays)

    def predict(values: Array) -> dict[str, Array]:
        inputs = model.stage.apply(values)
        class_index, logit, margin = inference.predict_batch(
            network, model.plan.scorer, False, arrays, inputs
        )
        logit = model.rejection_rule.cap_logits(logit, margin, jnp)
        if values.dtype != jnp.uint8:
            # An exported function cannot raise on NaN or infinity as `Model.predict` does, and a
            # runtime may not propagate NaN, so such inputs are rejected explicitly.
            is_non_finite = jnp.where(jnp.abs(values) < jnp.inf, 0.0, 1.0)
            logit = jnp.where(is_non_finite.sum(range(1, values.ndim)) > 0, -jnp.inf, logit)
        outputs = {
            "class_index": class_index,
            "score": jax.nn.sigmoid(logit),
            "unknown": ~(logit > model.cutoff),  # also true for NaN, which an overflow can cause
            "logit": logit,
        }
        return {name: outputs[name] for name in output_names}

    return predict


def get_input_spec(model: Model, dtype: str | None = None) -> jax.ShapeDtypeStruct:
    """Return the exported input's dtype and shape [batch, *input_shape], with a symbolic batch.

    Args:
        model: A trained model.
        dtype: "uint8" (the default for pixels) or "float32" (the default otherwise). float32
            pixels are in [0, 1].
    """
    takes_pixels = model.preprocessing.scale is None
    dtype = dtype or ("uint8" if takes_pixels else "float32")
    if dtype not in ("uint8", "float32"):
        raise InputError(f"`dtype` must be uint8 or float32, got {dtype!r}")
    if not takes_pixels and dtype == "uint8":
        raise InputError("`dtype` must be float32 if the model's inputs are not pixels, got uint8")
    batch = jax.export.symbolic_shape("batch")
    return jax.ShapeDtypeStruct((*batch, *model.preprocessing.shape), jnp.dtype(dtype))


def get_export_metadata(model: Model, dtype: str | None = None) -> dict[str, Any]:
    """Return the JSON-serialisable description of the exported inputs and outputs.

    Args:
        model: A trained model.
        dtype: The input dtype, as in `get_input_spec`.
    """
    preprocessing = model.preprocessing
    metadata = {
        "version": 1,
        "class_names": model.class_names,
        "input_shape": preprocessing.shape,
        "input_dtype": get_input_spec(model, dtype).dtype.name,
        "threshold": model.threshold,
    }
    if preprocessing.accepts_images:
        # The Pillow arguments that reproduce this package's image decoding.
        height, width, channels = preprocessing.shape
        metadata["resize"] = {
            "draft": [max(height, width) * (1 if preprocessing.use_draft_decoding else 2)] * 2,
            "size": [width, height],
            "mode": "L" if channels == 1 else "RGB",
            "resample": "BICUBIC",
            "reducing_gap": 2 if preprocessing.use_draft_decoding else None,
        }
    if preprocessing.columns:
        metadata["feature_names"] = preprocessing.columns
    return metadata


def export_stablehlo(model: Model, dtype: str | None = None) -> jax.export.Exported:
    """Export the model with `jax.export`, for `PLATFORMS` and any batch size.

    Args:
        model: A trained model.
        dtype: The input dtype, as in `get_input_spec`.
    """
    input_spec = get_input_spec(model, dtype)
    with jax.default_matmul_precision("highest"):
        predict = jax.jit(make_predict_function(model))
        return jax.export.export(predict, platforms=PLATFORMS)(input_spec)
