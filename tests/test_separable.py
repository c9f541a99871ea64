"""The separable backbone: its layers against reference implementations, and its training."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from support import assert_close, assert_identical, make_bar_images

from nbrf_jax import Config, device
from nbrf_jax.backbones import pooling, separable
from nbrf_jax.backbones.layers import LAYOUTS
from nbrf_jax.backbones.separable import Separable
from nbrf_jax.config.registry import BACKBONES, VARIANTS
from nbrf_jax.config.run_config import RunConfig, read_settings
from nbrf_jax.data.summary import summarise
from nbrf_jax.training import forward
from nbrf_jax.training.assembly import make_learner

KEY = jax.random.key(0)
IMAGES, LABELS = make_bar_images(12, side=8)
IMAGES = IMAGES[..., None]
BATCH = forward.Batch(IMAGES, LABELS, np.int32(12), IMAGES)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def build_learner(variant, backbone="separable", **overrides):
    config = Config(variant, backbone, hidden=6, **overrides)
    return make_learner(config, IMAGES.shape[1:], 3, 12, device.CPU)


@pytest.mark.parametrize("convolution", ["matmul", "xla"])
@settings(max_examples=3)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5))
@example(4, 5, 3)
def test_depthwise_convolution_matches_diagonal_kernel(convolution, height, width, channels):
    def convolve_reference(images, kernel):
        diagonal = kernel[..., None] * np.eye(channels, dtype="f")[None, None]
        dimension_numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            images, diagonal, (1, 1), "SAME", None, None, dimension_numbers
        )

    def convolve_in_layout(images, kernel):
        layout = LAYOUTS[convolution]
        return layout.transpose_images(
            layout.convolve_depthwise(layout.transpose_images(images), kernel)
        )

    def compute_value_and_gradients(layer, images, kernel):
        maps, pullback = jax.vjp(layer, images, kernel)
        return maps, pullback(sample_normal(*images.shape, seed=2))

    arguments = sample_normal(3, height, width, channels), sample_normal(3, 3, channels, seed=1)
    assert_close(
        *(
            jax.jit(partial(compute_value_and_gradients, layer))(*arguments)
            for layer in (convolve_in_layout, convolve_reference)
        )
    )


def apply_reference_separable(params, images, valid_row_count):
    """Apply the backbone with XLA's layers and automatic differentiation."""

    def normalize_batch(maps):
        return (maps - maps[:valid_row_count].mean((0, 1, 2))) / jnp.sqrt(
            maps[:valid_row_count].var((0, 1, 2)) + 1e-5
        )

    maps = normalize_batch(images)
    for number, (_, has_pool) in enumerate(separable.get_layer_specs(min(images.shape[1:3])), 1):
        kernel = params.get(f"conv{number}_kernel")
        if kernel is None:
            kernel = (
                params[f"depthwise{number}_kernel"][..., None] * params[f"pointwise{number}_kernel"]
            )
        maps = lax.conv_general_dilated(
            maps, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        maps = jax.nn.relu(maps)
        if has_pool:
            maps = lax.reduce_window(maps, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        maps = (
            normalize_batch(maps) * params[f"norm{number}"]["scale"]
            + params[f"norm{number}"]["shift"]
        )
    return maps.mean((1, 2))


@pytest.mark.parametrize(("convolution", "shape"), [("matmul", (19, 22, 3)), ("xla", (9, 7, 1))])
def test_separable_matches_numpy_and_reference_gradient(convolution, shape):
    images, module = sample_normal(7, *shape), Separable(convolution)
    params = jax.jit(module.init)(KEY, images)["params"]
    params = jax.tree.map(lambda x: np.asarray(x) + 0.05 * sample_normal(*x.shape), params)

    def compute_value_and_gradients(compute_features):
        def compute_objective(params):
            return jnp.sin(features := compute_features(params)).sum(), features

        return jax.jit(jax.grad(compute_objective, has_aux=True))(params)

    actual = compute_value_and_gradients(
        lambda x: module.apply({"params": x}, images, 6, mutable="batch_stats")[0]
    )
    assert_close(
        actual[1],
        oracles.apply_separable(params, images, 6, separable.get_layer_specs(min(shape[:2]))),
        1e-4,
    )
    with jax.numpy_rank_promotion("allow"):
        assert_close(
            actual,
            compute_value_and_gradients(lambda x: apply_reference_separable(x, images, 6)),
            2e-3,
        )


@given(st.integers(1, 4000))
def test_separable_final_maps_are_small_at_any_size(side):
    final_side = side >> sum(layer.pool for layer in separable.get_layer_specs(side))
    assert min(side, 2) <= final_side <= 5


def test_stochastic_pool_samples_proportionally_and_predicts_expectation():
    windows = np.repeat(np.float32([[1], [-2], [3], [4]]), 40_000, 1)
    values, counts = np.unique(pooling.stochastic_pool(KEY, windows), return_counts=True)
    assert values.tolist() == [1, 3, 4]
    np.testing.assert_allclose(counts / counts.sum(), [1 / 8, 3 / 8, 4 / 8], atol=0.01)
    assert pooling.stochastic_pool(None, windows[:, 0]) == (1 + 9 + 16) / 8
    for key in (KEY, None):
        value, gradient = jax.value_and_grad(partial(pooling.stochastic_pool, key))(-jnp.ones(4))
        assert value == 0 and not gradient.any()


def test_mixed_pool_interpolates_maximum_and_mean():
    assert pooling.mixed_pool(jnp.float32(0.25), jnp.float32([1, -2, 3, 4])) == 0.25 * 4 + 0.75 * 2


def test_separable_samples_stochastic_pool_and_initializes_gate_at_half():
    images = sample_normal(3, 4, 4, 1)
    variables = jax.jit(Separable(pooling="learned").init)(KEY, images)

    @partial(jax.jit, static_argnums=(0, 1))
    def compute_first_maps(pooling_type, valid_row_count, key):
        options = {"rngs": {"pooling": key}, "mutable": True}
        _, collections = Separable(pooling=pooling_type).apply(
            variables, images, valid_row_count, **options
        )
        return collections["intermediates"]["maps"][0][0]

    assert not np.allclose(
        *(compute_first_maps("stochastic", 3, key) for key in jax.random.split(KEY))
    )
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    maps = oracles.convolve(padded, np.asarray(variables["params"]["conv1_kernel"])).clip(0)
    windows = maps.reshape(3, 2, 2, 2, 2, -1)
    expected = (windows.max((2, 4)) + windows.mean((2, 4))) / 2
    assert_close(compute_first_maps("learned", None, KEY), expected, 1e-4)


@pytest.mark.parametrize(("config", "parameter_count"), [("dcnn", 128_154), ("dcnn-nbrf", 126_494)])
def test_separable_configs_have_expected_parameter_counts(config, parameter_count):
    learner = make_learner(RunConfig(**read_settings(config)), (28, 28, 1), 10, 100)
    weights = jax.eval_shape(learner.network.init, KEY)
    assert learner.network.count_parameters(weights) == parameter_count <= 150_000


@pytest.mark.parametrize(
    "variant", [x for x, entry in VARIANTS.items() if entry.solver.is_iterative]
)
def test_every_variant_supports_separable_backbone(variant):
    learner = build_learner(variant)
    state = jax.eval_shape(learner.init, KEY, summarise(IMAGES, LABELS))
    after, step_output = jax.eval_shape(learner.train_step, KEY, state, BATCH)
    assert after == state and step_output.score.shape == (12 + learner.count_noise_rows(12),)


@pytest.mark.parametrize(
    "backbone",
    [x for x, entry in BACKBONES.items() if entry.options and entry.has_feature_maps],
)
def test_each_ablation_changes_output_and_trains_all_parameters(backbone):
    def compute_value_and_gradients(module):
        def compute_objective(params):
            options = {"rngs": {"pooling": KEY}, "mutable": "batch_stats"}
            return jnp.sin(module.apply({"params": params}, images, 4, **options)[0]).sum()

        return jax.value_and_grad(compute_objective)(module.init(KEY, images)["params"])

    images = sample_normal(4, 4, 4, 1)
    value, gradients = jax.jit(
        partial(compute_value_and_gradients, Separable(**BACKBONES[backbone].options))
    )()
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))
    default_params = jax.device_get(jax.jit(Separable().init)(KEY, images)["params"])
    assert not np.isclose(
        value,
        np.sin(
            oracles.apply_separable(default_params, images, 4, separable.get_layer_specs(4))
        ).sum(),
        1e-3,
    )


def test_dropout_applies_to_hidden_units_of_labelled_and_noise_rows():
    # With these weights a field's logits are its three hidden units, and only dropout makes one 0.
    learner = build_learner("NBRF-BF", "none", dropout=0.25, noise_ratio=2)
    state = learner.init(KEY, summarise(IMAGES, LABELS))
    state.weights.params["heads"] |= {
        "output_kernel": np.tile(np.eye(3, 6, dtype="f"), (3, 1, 1)),
        "output_bias": np.zeros((3, 3), "f"),
    }
    batch = jax.tree.map(lambda x: np.repeat(x, 9, 0) if x.ndim else 9 * x, BATCH)
    dropped, undropped = (
        np.asarray(jax.jit(x.compute_gradients)(KEY, state, batch)[1][1].logits)
        for x in (learner, replace(learner, dropout=0))
    )
    is_retained = dropped != 0
    for rows in (is_retained[:108], is_retained[108:]):
        assert rows.mean() == pytest.approx(0.75, abs=0.04)
        assert rows.any(0).all() and not rows.all(0).any()
    assert_close(dropped, is_retained * undropped / 0.75)


def test_dropout_is_disabled_in_evaluation():
    def evaluate(dropout):
        learner = build_learner("NBRF2-BF", "none", dropout=dropout)
        return learner.eval_step(KEY, learner.init(KEY, summarise(IMAGES, LABELS)), BATCH)

    assert_identical(*(jax.jit(partial(evaluate, rate))() for rate in (0.5, None)))
    assert build_learner("RF").dropout == 0.5 and build_learner("RF", "convnet").dropout == 0


def test_gpu_program_has_no_multi_operand_reduction():
    # That would exceed a block's shared memory. `bin/check-gpu` compiles on an actual GPU.
    def count_max_reduction_operands(device_config):
        module, images = Separable(device_config.convolution), sample_normal(2, 8, 8, 1)
        variables = jax.eval_shape(module.init, KEY, images)
        gradient = jax.jit(jax.grad(lambda x: module.apply(x, images).sum()))
        lines = gradient.lower(variables).as_text().splitlines()
        return max(line.count(" init: ") for line in lines)

    assert (
        count_max_reduction_operands(device.GPU) == 1
        and count_max_reduction_operands(device.CPU) == 9
    )
