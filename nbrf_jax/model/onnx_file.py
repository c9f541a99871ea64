"""Write a model as one ONNX file, and verify the file in ONNX Runtime.

The verification uses synthetic inputs, because a model stores no training images. Scores for such
inputs are near 0 even if the file is wrong, so the logits are compared too. If the model stores the
location of its training examples in input space, half of the inputs are sampled there.
"""

import json
from functools import partial
from os import PathLike
from pathlib import Path

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax import __version__
from nbrf_jax.data.inputs import to_uint8
from nbrf_jax.errors import InputError
from nbrf_jax.files import write_atomically
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.export import (
    OUTPUT_NAMES,
    get_export_metadata,
    get_input_spec,
    make_predict_function,
)

INPUT_NAME = "input"
MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's size limit, minus an allowance for the graph
# Tolerances for a logit. A score changes by at most a quarter of the change in its logit.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.02, 1e-3
TEST_INPUT_COUNT, ENCODER_TEST_INPUT_COUNT = 32, 4
_FAILURE_HINT = (
    "so no file was written; export to .jaxexport, or try other versions of jax2onnx and "
    "onnxruntime"
)


def save_onnx(model: Model, path: str | PathLike[str], dtype: str | None = None) -> float:
    """Write the preprocessing, encoder, network and rejection rule as one ONNX file.

    Args:
        model: A model from `nbrf_jax.fit` or `nbrf_jax.load`.
        path: The output file. It is written only if the verification in ONNX Runtime passes.
        dtype: The input dtype. Pixels are "uint8" by default, or "float32" in [0, 1].

    Returns:
        The maximum absolute difference between the file's scores and `Model.predict`'s.
    """
    input_spec = get_input_spec(model, dtype)
    try:
        import onnxruntime  # noqa: F401  # the verification needs it, so fail before converting

        from nbrf_jax.model.onnx_conversion import convert_jaxpr
    except ModuleNotFoundError as error:
        raise InputError(
            f'ONNX export requires {error.name}; in a clone, run pip install ".[onnx]"'
        ) from error
    output_names = (*OUTPUT_NAMES, "logit")
    predict = make_predict_function(model, output_names)
    closed_jaxpr = jax.make_jaxpr(lambda values: list(predict(values).values()))(input_spec)
    if (weight_bytes := sum(array.nbytes for array in closed_jaxpr.consts)) > MAX_WEIGHT_BYTES:
        raise InputError(
            f"an ONNX file holds at most 2.1 GB, got a model of {weight_bytes / 1e9:.1f} GB; "
            "export to .jaxexport, or train a smaller model"
        )
    proto = convert_jaxpr(closed_jaxpr, INPUT_NAME, output_names)
    # Make "logit" an intermediate value: only the verification reads it.
    proto.graph.value_info.append(proto.graph.output.pop())
    proto.producer_name, proto.producer_version = "nbrf_jax", __version__
    for key, value in get_export_metadata(model, dtype).items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    with write_atomically(Path(path).expanduser()) as temporary_path:
        temporary_path.write_bytes(proto.SerializeToString())
        return verify_onnx(model, temporary_path, dtype)


def verify_onnx(model: Model, path: Path, dtype: str | None = None) -> float:
    """Compare an ONNX file's outputs with the model's, at two batch sizes.

    Args:
        model: The reference model.
        path: A file from `save_onnx`.
        dtype: The file's input dtype, as in `save_onnx`.

    Returns:
        The maximum absolute difference between the scores.

    Raises:
        InputError: If ONNX Runtime cannot run the file, or an output is outside the tolerances.
    """
    from scipy.special import expit

    values = _make_test_inputs(model)
    if get_input_spec(model, dtype).dtype == np.uint8:
        values = to_uint8(values)
    class_index, score, unknown, logit = _run_onnx(path, [values[:1], values[1:]])
    inputs = model.preprocessing(values)
    # This runs in float32 like the file, even where `predict` uses bfloat16.
    inputs = np.asarray(model.stage.encoder.apply(inputs))
    expected, class_logits = model.predict_raw(inputs), model.compute_logits(inputs)
    score_difference = np.abs(score - expit(expected.logit.astype(np.float64)))
    is_close = partial(np.isclose, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE)
    chosen_logit = class_logits[np.arange(len(class_logits)), class_index]
    # Rounding may break a tie between classes, or with the threshold, in either direction.
    matches = {
        "score": is_close(logit, expected.logit) & (score_difference <= ABSOLUTE_TOLERANCE / 2),
        "class_index": chosen_logit >= class_logits.max(1) - ABSOLUTE_TOLERANCE,
        "unknown": (unknown == model.is_rejected(expected))
        | is_close(expected.logit, model.cutoff),
    }
    if mismatched := [name for name, is_match in matches.items() if not is_match.all()]:
        raise InputError(
            f"ONNX Runtime and predict differ in {' and '.join(mismatched)}, {_FAILURE_HINT}"
        )
    return float(score_difference.max())


def _run_onnx(path: Path, batches: list[ndarray]) -> list[ndarray]:
    """Return the file's outputs and then its intermediate "logit", concatenated over batches."""
    import onnx
    import onnxruntime

    proto = onnx.load_model_from_string(path.read_bytes())
    proto.graph.output.add(name="logit")
    serialized = proto.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(serialized, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {INPUT_NAME: batch}) for batch in batches]
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise InputError(
            f"ONNX Runtime cannot run this model ({error}), {_FAILURE_HINT}"
        ) from error
    return [np.concatenate(chunks) for chunks in zip(*outputs, strict=True)]


def _make_test_inputs(model: Model) -> ndarray:
    """Return float32 inputs [count, *input_shape]: pixels in [0, 1], or in the training units."""
    rng, shape = np.random.default_rng(0), model.preprocessing.shape
    preserves_inputs = model.stage.encoder.preserves_inputs
    count = TEST_INPUT_COUNT if preserves_inputs else ENCODER_TEST_INPUT_COUNT
    values = np.stack([_sample_block_noise(rng, shape, 2 ** (1 + i % 4)) for i in range(count)])
    # Odd-indexed inputs stay far from the training examples, to cover both sides of the threshold.
    inliers = values[::2]
    if preserves_inputs and (stored := model.stored_examples):
        inliers[:] = rng.choice(stored.inputs, len(inliers)).reshape(inliers.shape)
    elif "origin" in model.scorer_arrays:
        origin, unit, class_means = (
            np.asarray(model.scorer_arrays[key]) for key in ("origin", "unit", "centre")
        )
        offsets = rng.choice(class_means, len(inliers)) * np.sqrt(len(unit))
        inliers[:] = (origin + unit * offsets).reshape(inliers.shape)
    scale = model.preprocessing.scale
    return (values.clip(0, 1) if scale is None else values * scale).astype(np.float32)


def _sample_block_noise(
    rng: np.random.Generator, shape: tuple[int, ...], grid_size: int
) -> ndarray:
    """Sample values in [0, 1]. In an image, they form `grid_size` x `grid_size` blocks."""
    values = rng.random(shape)
    if len(shape) == 1:
        return values
    rows, columns = (np.arange(size) * min(grid_size, size) // size for size in shape[:2])
    return 0.9 * values[rows][:, columns] ** 2 + 0.1 * values
