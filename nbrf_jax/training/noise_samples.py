"""Noise that is sampled outside the training step: for a frozen encoder, and for figures."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples
from nbrf_jax.model.inference import to_float
from nbrf_jax.noise import NOISES, Moments, Noise, Procedural, Source
from nbrf_jax.training.task import Task

PRECOMPUTED_BATCH_SIZE, PRECOMPUTED_BATCH_COUNT = 48, 4
PREVIEW_COUNT, PREVIEW_SOURCE_COUNT = 10, 64


def requires_pixels(noise: Noise) -> bool:
    """Return whether `noise` generates images or reads them."""
    return noise.space == "images" or noise.needs_images


def precompute_noise(task: Task, noise: Noise, indices: ndarray) -> ndarray:
    """Generate a fixed pool of network inputs [192, *input_shape].

    Args:
        task: supplies the examples, the feature extractor and the seed.
        noise: the generator.
        indices: [count], the examples that the generator may read.
    """
    stage, seed = task.stage, task.plan.settings.seed
    needs_encoding = noise.space == "images" and not stage.encoder.preserves_inputs

    def generate_batch(key: Array, values: ndarray) -> Array:
        images = to_float(values)
        if noise.space == "images":
            source = Source(images, len(images), images)
        else:
            placeholder = jnp.zeros((len(images), *stage.input_shape))
            source = Source(placeholder, len(images), images, stage.apply)
        samples, _ = noise.generate(key, _compute_moments(images), source, PRECOMPUTED_BATCH_SIZE)
        return jnp.rint(255 * samples.clip(0, 1)).astype(jnp.uint8) if needs_encoding else samples

    # Feature noise calls the encoder, whose weights jit would embed in the program as constants.
    generate = jax.jit(generate_batch) if noise.space == "images" else generate_batch
    rng, batches = np.random.default_rng([seed, 3]), []
    for key in jax.random.split(jax.random.key(seed), PRECOMPUTED_BATCH_COUNT):
        values = task.examples.get_raw_values(rng.permutation(indices)[:PRECOMPUTED_BATCH_SIZE])
        samples = np.asarray(generate(key, stage.preprocessing(values)))
        batches.append(stage.extract_cached(samples) if needs_encoding else samples)
    return np.concatenate(batches)


def preview_noise(model: Model, examples: EncodedExamples) -> dict[str, ndarray]:
    """Sample the noise of `model` beside some of its training `examples`.

    Returns:
        Images [10, height, width, channels] or features [10, features], by caption.
    """
    variant = model.plan.variant
    if variant.noise is None:
        return {}
    name, image_name = variant.noise, variant.image_noise or variant.noise
    indices = np.random.default_rng(0).permutation(len(examples.rows))[:PREVIEW_SOURCE_COUNT]
    inputs = examples.inputs[indices]
    if requires_pixels(NOISES[name]) and not model.stage.encoder.preserves_inputs:
        name, inputs = image_name, model.preprocessing(examples.get_raw_values(indices))
    noise = NOISES[name]
    if isinstance(noise.generate, Procedural):
        patterns = model.plan.settings.patterns or noise.generate.patterns
        captions = {
            noise._replace(generate=Procedural((pattern,))): ("training images", pattern)
            for pattern in patterns
        }
    elif noise.space == "images":
        captions = {noise: ("training images", f"{name} noise")}
    else:
        captions = {noise: ("features of training images", f"{name} noise")}
        if len(model.stage.input_shape) == 3 and variant.image_noise:
            image_caption = f"{image_name} noise: the same rule on pixels, not used"
            captions[NOISES[image_name]] = ("training images", image_caption)
    sample = partial(_sample_preview, model.network, model.weights, inputs)
    return {
        caption: np.asarray(array)
        for previewed_noise, pair in captions.items()
        for caption, array in zip(pair, sample(previewed_noise), strict=True)
    }


def _compute_moments(values: Array) -> Moments:
    return Moments(values.mean(), values.var(), jnp.float32(0))


@partial(jax.jit, static_argnums=(0, 3))
def _sample_preview(network: Any, weights: Any, inputs: Array, noise: Noise) -> tuple[Array, Array]:
    def embed_images(images: Array) -> Array:
        return images if noise.space == "images" else network.apply_backbone(weights, images)[0]

    examples = embed_images(to_float(inputs))
    source = Source(examples, len(examples), to_float(inputs), embed_images)
    samples, _ = noise.generate(
        jax.random.key(0), _compute_moments(examples), source, PREVIEW_COUNT
    )
    return examples[:PREVIEW_COUNT], samples
