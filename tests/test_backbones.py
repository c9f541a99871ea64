"""LeNet, the ConvNet and the CPU convolutions, against reference implementations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_close

from nbrf_jax import InputError
from nbrf_jax.backbones import convnet, cpu_convolution, pooling
from nbrf_jax.backbones.convnet import ConvNet
from nbrf_jax.backbones.layers import LAYOUTS
from nbrf_jax.backbones.lenet import LeNet
from nbrf_jax.benchmarks import reference


def sample_params(shape, rng, backbone=LeNet):
    shapes = jax.eval_shape(backbone().init, jax.random.key(0), jnp.zeros((1, *shape)))
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype("f"), shapes["params"])


@pytest.mark.parametrize("convolution", LAYOUTS)
@settings(max_examples=4)
@given(st.integers(16, 33), st.integers(16, 33), st.sampled_from([1, 3, 9]))
@example(28, 28, 1)
@example(31, 21, 3)
def test_lenet_matches_numpy_and_reference_gradient(convolution, height, width, channels):
    rng = np.random.default_rng(0)
    params, images = (
        sample_params((16, 16, channels), rng),
        rng.random((4, height, width, channels), "f"),
    )
    statistics = images[:3].mean((0, 1, 2)), images[:3].var((0, 1, 2))

    def apply_lenet(params):
        return LeNet(convolution).apply({"params": params}, images, 3, mutable="batch_stats")[0]

    def compute_gradient(compute_features):
        return jax.jit(jax.grad(lambda params: jnp.square(compute_features(params)).sum()))(params)

    assert_close(jax.jit(apply_lenet)(params), oracles.apply_lenet(params, images, 3))
    assert_close(
        compute_gradient(apply_lenet),
        compute_gradient(lambda x: reference.compute_features(x, images, *statistics)),
        1e-4,
    )


@pytest.mark.parametrize("convolution", LAYOUTS)
def test_max_pool_gradient_counts_ties_once(convolution):
    params, images = (
        sample_params((16, 16, 1), np.random.default_rng(0)),
        np.zeros((2, 28, 28, 1), "f"),
    )
    images[:, :5, :5] = 1
    statistics = images.mean((0, 1, 2)), images.var((0, 1, 2))
    module = LeNet(convolution)
    actual_gradient = jax.grad(
        lambda x: module.apply({"params": x}, images, 2, mutable="batch_stats")[0].sum()
    )
    expected_gradient = jax.grad(lambda x: reference.compute_features(x, images, *statistics).sum())
    assert_close(jax.jit(actual_gradient)(params), jax.jit(expected_gradient)(params), 1e-4)


@settings(max_examples=12)
@given(
    st.sampled_from([cpu_convolution.convolve_im2col, cpu_convolution.convolve_winograd]),
    st.sampled_from([3, 5]),
    st.booleans(),
    st.integers(6, 19),
    st.integers(6, 19),
)
def test_cpu_convolution_matches_numpy(convolve, side, pool, height, width):
    rng = np.random.default_rng(0)
    images, kernel = (
        rng.normal(size=(2, height, width, 3)).astype("f"),
        rng.normal(size=(side, side, 3, 4)).astype("f"),
    )
    expected = oracles.convolve(images, kernel)
    maps = jax.jit(convolve, static_argnums=2)(
        images.swapaxes(0, 3), kernel, pooling.max_pool if pool else None
    )
    assert_close(maps.swapaxes(0, 3), oracles.max_pool(expected) if pool else expected)


@settings(max_examples=4)
@given(st.sampled_from([3, 5]), st.booleans(), st.integers(6, 13), st.integers(6, 13))
@example(5, False, 9, 12)
def test_banded_convolution_matches_numpy_and_im2col_gradient(side, keep_batch_axis, height, width):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, height, width, 3)).astype("f")
    kernel = rng.normal(size=(side, side, 3, 4)).astype("f")

    def compute_maps_and_gradients(convolve):
        def compute_vjp(maps, kernel):
            pooled, pullback = jax.vjp(
                partial(convolve, keep_batch_axis=keep_batch_axis), maps, kernel
            )
            return pooled.swapaxes(0, 3), pullback(jnp.sin(pooled))

        return jax.jit(compute_vjp)(images.swapaxes(0, 3), kernel)

    banded = compute_maps_and_gradients(cpu_convolution.convolve_banded)
    assert_close(banded[0], oracles.max_pool(oracles.convolve(images, kernel)))
    assert_close(
        banded,
        compute_maps_and_gradients(partial(cpu_convolution.convolve_im2col, pool=pooling.max_pool)),
    )


def test_convolve_uses_given_pooling_for_large_batch():
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(1, 6, 6, cpu_convolution.MIN_BAND_PIXELS)).astype("f")
    kernel = rng.normal(size=(3, 3, 1, 2)).astype("f")
    for pool in (pooling.max_pool, partial(pooling.stochastic_pool, None), None):
        implementations = (
            jax.jit(partial(x, pool=pool))
            for x in (cpu_convolution.convolve, cpu_convolution.convolve_im2col)
        )
        assert_close(*(convolve(maps, kernel) for convolve in implementations))


@pytest.mark.parametrize(
    ("shape", "deep"), [((28, 28, 1), True), ((5, 7, 3), True), ((49, 53, 2), False)]
)
def test_convnet_matches_numpy_and_gradients_agree_across_layouts(shape, deep):
    rng, build_module = np.random.default_rng(0), partial(ConvNet, deep=deep)
    params, images = sample_params(shape, rng, build_module), rng.random((5, *shape), "f")

    def compute_gradients_and_features(convolution):
        def compute_objective(params):
            features, _ = build_module(convolution).apply(
                {"params": params}, images, 4, mutable="batch_stats"
            )
            return jnp.sin(features).sum(), features

        return jax.jit(jax.grad(compute_objective, has_aux=True))(params)

    actual = compute_gradients_and_features("matmul")
    layers = convnet.get_layer_specs(min(shape[:2]), deep)
    assert_close(actual[1], oracles.apply_convnet(params, images, 4, layers), 1e-4)
    assert_close(actual, compute_gradients_and_features("xla"), 1e-3)


@given(st.integers(4, 2000), st.booleans())
def test_convnet_final_maps_are_small_at_any_size(side, deep):
    for layer in convnet.get_layer_specs(side, deep):
        side = (side + 2 * layer.padding - 2) // (1 + layer.pool)
    assert 1 <= side <= 8


@pytest.mark.parametrize("backbone", [LeNet, ConvNet])
def test_kernels_are_initialized_within_pytorch_bounds(backbone):
    params = jax.jit(backbone().init)(jax.random.key(0), jnp.zeros((1, 16, 16, 3)))["params"]
    for kernel in (params["conv1_kernel"], params["conv2_kernel"]):
        assert abs(kernel).max() == pytest.approx(kernel[..., 0].size ** -0.5, rel=0.02)


def test_batch_stats_reproduce_training_features():
    rng = np.random.default_rng(0)
    params, images = sample_params((5, 7, 3), rng, ConvNet), rng.random((5, 5, 7, 3), "f")
    apply_in_training = jax.jit(partial(ConvNet().apply, valid_row_count=4, mutable="batch_stats"))
    features, statistics = apply_in_training({"params": params}, images)
    assert_close(
        jax.jit(ConvNet().apply)({"params": params} | statistics, images[3:]), features[3:]
    )


def test_lenet_rejects_small_images():
    with pytest.raises(InputError, match="at least 16x16"):
        LeNet().init(jax.random.key(0), jnp.zeros((1, 8, 8, 1)))
