"""Time `Model.predict` with a pretrained encoder, from image files to predictions."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from nbrf_jax.benchmarks.timing import BenchmarkCase, get_torch_device, load_peer, time_benchmarks
from nbrf_jax.config.registry import BACKBONES, DEFAULT_PRETRAINED_BACKBONE
from nbrf_jax.config.settings import Config
from nbrf_jax.data.image_directory.listing import find_images
from nbrf_jax.data.images import read_images
from nbrf_jax.device import is_cpu
from nbrf_jax.encoders.pretrained import PretrainedEncoder
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.results import ResultRow
from nbrf_jax.model.classifier import Model
from nbrf_jax.training.fit import fit

SMALL_IMAGE_SIZE, LARGE_IMAGE_SIZE = (500, 375), (4000, 3000)  # width, height
SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT = 12, 2  # distinct images to generate
MAX_LARGE_BATCH_SIZE = 128
DECODED_SCENARIO = "decoded arrays"  # excludes the time to decode the files
PEER_INPUT_SHAPE = (224, 224, 3)
Predictor = Callable[[Any], object]  # takes paths, or images [count, size, size, 3]


def benchmark_photos(
    configs: dict[str, Config],
    image_directory: Path | None,
    batch_size: int,
    with_peer: bool,
    round_count: int,
) -> Iterator[ResultRow]:
    """Yield one result row per input scenario and config, in milliseconds per image.

    Args:
        configs: The settings of the models to time, by name.
        image_directory: The images to predict. If None, JPEG files are generated.
        batch_size: Number of files per call. Files may repeat, because nothing is cached.
        with_peer: Whether to time the peers too, with the first model's weights at 224 pixels.
        round_count: Number of timing samples.
    """
    user_paths = []
    if image_directory:
        user_paths = list(itertools.islice(find_images(image_directory), batch_size))
        if not user_paths:
            raise InputError(f"{image_directory} must contain at least 1 image file, got 0")
    packages = ("torch", "transformers", *(("onnxruntime", "onnxscript") if is_cpu() else ()))
    peer_module = load_peer("torch_photos", packages) if with_peer else None
    with tempfile.TemporaryDirectory() as directory:
        small_paths = generate_jpegs(Path(directory), SMALL_IMAGE_SIZE, SMALL_IMAGE_COUNT)
        models = {name: _train_model(small_paths, config) for name, config in configs.items()}
        peer_predictors: dict[str, Predictor] = {}
        if peer_module:
            encoder = _get_encoder(next(iter(models.values())))
            peer = peer_module.Peer(
                encoder.source, encoder.spec.revision, get_torch_device(), small_paths
            )
            peer_predictors = peer.make_predictors()
        batch = list(np.resize(user_paths or small_paths, batch_size))
        scenarios = {"given files" if user_paths else "small files": batch}
        if not user_paths:
            large_paths = generate_jpegs(Path(directory), LARGE_IMAGE_SIZE, LARGE_IMAGE_COUNT)
            large_batch = np.resize(large_paths, min(batch_size, MAX_LARGE_BATCH_SIZE))
            scenarios["12-megapixel files"] = list(large_batch)
        scenarios["one file at a time"] = (user_paths or small_paths)[:1]
        scenarios[DECODED_SCENARIO] = batch
        for scenario, paths in scenarios.items():
            yield from _time_scenario(scenario, paths, models, peer_predictors, round_count)


def _time_scenario(
    scenario: str,
    paths: list[str],
    models: dict[str, Model],
    peer_predictors: dict[str, Predictor],
    round_count: int,
) -> Iterator[ResultRow]:
    is_decoded = scenario == DECODED_SCENARIO
    cases = {
        name: _make_case(model.predict, model.preprocessing(paths) if is_decoded else paths)
        for name, model in models.items()
    }
    if peer_predictors:
        inputs = read_images(paths, PEER_INPUT_SHAPE, True)[0] if is_decoded else paths
        cases |= {name: _make_case(predict, inputs) for name, predict in peer_predictors.items()}
    timings = time_benchmarks(cases, round_count)
    for name, model in models.items():
        encoder = _get_encoder(model)
        yield {
            "files": scenario,
            "batch": len(paths),
            "config": name,
            "backbone": model.plan.settings.backbone,
            "side": encoder.image_size,
            "precision": encoder.precision,
            "timings": {"nbrf_jax": timings[name], **{x: timings[x] for x in peer_predictors}},
        }


def _make_case(predict: Predictor, inputs: Sequence[str] | np.ndarray) -> BenchmarkCase:
    """Return a case in which one repeat is one image."""
    if len(inputs) > 1:
        return BenchmarkCase(lambda count: predict(inputs[:count]), repeat_count=len(inputs))
    return BenchmarkCase(lambda count: [predict(inputs) for _ in range(count)])


def _train_model(paths: Sequence[str], config: Config) -> Model:
    backbone = config.backbone or DEFAULT_PRETRAINED_BACKBONE
    if BACKBONES[backbone].pretrained is None:
        raise InputError(f"backbone must be pretrained, got {backbone}; time it with bench predict")
    return fit(paths, np.arange(len(paths)) % 2, config, backbone=backbone)


def _get_encoder(model: Model) -> PretrainedEncoder:
    return cast(PretrainedEncoder, model.stage.encoder)


def generate_jpegs(directory: Path, size: tuple[int, int], count: int) -> list[str]:
    """Write JPEG files of multi-scale noise, which compress to a camera's bytes per pixel.

    Args:
        directory: An existing output directory.
        size: Width and height in pixels.
        count: Number of files.

    Returns:
        The paths of the files.
    """
    rng, (width, height) = np.random.default_rng(0), size
    paths = [str(directory / f"{width}-{index}.jpg") for index in range(count)]
    for path in paths:
        image = Image.new("RGB", size, "grey")
        for scale, opacity in ((100, 1.0), (16, 0.3), (3, 0.2)):
            noise = rng.integers(0, 256, (height // scale, width // scale, 3), np.uint8)
            layer = Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)
            image = Image.blend(image, layer, opacity)
        image.save(path, quality=92)
    return paths
