"""Filter pruning, compared with the original network with those filters zeroed."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, make_bar_images

from nbrf_jax import InputError, device
from nbrf_jax.model import inference, pruning
from nbrf_jax.model.network import Network
from nbrf_jax.model.pruning import choose_widths, count_multiplications

IMAGES = make_bar_images(5)[0][..., None]
WIDTHS = (8, 16, 8, 24, 16)


@cache
def create_random_network(backbone="separable", variant="NBRF-PI", shape=(16, 16, 1)):
    """Return a network, and weights in which no array is constant."""
    network = Network(variant, shape, 3, 8, backbone, device_config=device.GPU)
    rng = np.random.default_rng(0)

    def sample_array(path, template):
        is_positive = path[-1].key in ("variance", "scale")
        values = (
            rng.uniform(0.5, 1.5, template.shape)
            if is_positive
            else rng.normal(0, 0.6, template.shape)
        )
        return values.astype(np.float32)

    return network, jax.tree.map_with_path(
        sample_array, jax.eval_shape(network.init, jax.random.key(0))
    )


def transform_norm_params(weights, transform):
    """Apply `transform(layer, values)` to each batch norm's scale and shift."""
    weights = jax.tree.map(np.copy, weights)
    for layer in range(5):
        norm = weights.params["backbone"][f"norm{layer + 1}"]
        norm |= {name: transform(layer, values) for name, values in norm.items()}
    return weights


@pytest.mark.parametrize(
    ("backbone", "variant"),
    [
        ("separable-learned-pool", "NBRF-PI"),
        ("separable-ordinary-conv", "CNN-FF"),
        ("separable-flatten", "RF"),
    ],
)
def test_pruned_network_matches_original_with_filters_zeroed(backbone, variant):
    (original, weights), rng = create_random_network(backbone, variant), np.random.default_rng(1)
    sizes = zip(pruning.get_widths(weights), WIDTHS, strict=True)
    filter_indices = [np.sort(rng.choice(before, after, replace=False)) for before, after in sizes]
    zeroed = transform_norm_params(
        weights, lambda x, v: v * np.isin(np.arange(len(v)), filter_indices[x])
    )
    pruned, pruned_weights = (
        replace(original, widths=WIDTHS),
        pruning.select_filters(weights, filter_indices),
    )

    expected = inference.compute_activations(original, zeroed, IMAGES).outputs
    assert_close(inference.compute_activations(pruned, pruned_weights, IMAGES).outputs, expected)
    assert np.ptp(expected, axis=0).max() > 0.01 * np.abs(expected).max(), (
        "the outputs do not depend on the images"
    )
    assert pruning.count_pruned_parameters(weights, WIDTHS) == pruned.count_parameters(
        pruned_weights
    )


def test_prune_weights_removes_ineffective_filters_despite_large_weights():
    weights = jax.tree.map(np.copy, create_random_network()[1])
    backbone = weights.params["backbone"]
    backbone["conv1_kernel"][..., :24] *= 100
    backbone["norm1"]["scale"][:8] = 0  # zero output
    weights.batch_stats["norm1"]["variance"][8:16] = 0  # constant
    backbone["depthwise2_kernel"][..., 16:20] = backbone["pointwise2_kernel"][20:24] = 0  # unread
    weights.params["heads"]["hidden_kernel"][..., 16:] = 0
    pruned_weights = pruning.prune_weights(weights, WIDTHS).params["backbone"]
    assert (pruned_weights["conv1_kernel"] == backbone["conv1_kernel"][..., 24:]).all()
    assert (pruned_weights["norm5"]["shift"] == backbone["norm5"]["shift"][:16]).all()


@given(st.floats(0.001, 0.97))
def test_choose_widths_removes_requested_fraction(fraction):
    network, weights = create_random_network()
    widths = choose_widths(weights, fraction)
    remaining_count = network.count_parameters(pruning.prune_weights(weights, widths))
    assert 1 - fraction - 0.05 < remaining_count / network.count_parameters(weights) <= 1 - fraction
    assert all(width % 8 == 0 and width > 0 for width in widths)


def test_choose_widths_reports_maximum_fraction():
    with pytest.raises(InputError, match=r"`share` must be at most 0\.9") as error:
        choose_widths(create_random_network()[1], 0.999)
    max_fraction = float(str(error.value).split(",")[0].split()[-1])
    assert choose_widths(create_random_network()[1], max_fraction) == (8,) * 5


def test_count_multiplications_halves_with_parameters():
    _, weights = create_random_network(variant="CNN-FF", shape=(28, 28, 1))
    expected = 784 * 9 * 32 + 196 * 32 * (9 + 64) + 49 * 64 * (9 + 128) + 49 * 128 * (9 + 128)
    expected += 9 * 128 * (9 + 256) + 256 * 24 + 24 * 3
    assert count_multiplications(weights, (28, 28, 1)) == expected
    pruned_weights = pruning.prune_weights(weights, choose_widths(weights, 0.5))
    assert count_multiplications(pruned_weights, (28, 28, 1)) < 0.55 * expected
