"""The training and evaluation steps of every gradient descent variant."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, assert_identical, make_bar_images

from nbrf_jax import Config, InputError, device
from nbrf_jax.benchmarks import reference as reference_module
from nbrf_jax.config.registry import PAPER_VARIANTS, VARIANTS, find_variant
from nbrf_jax.data.summary import summarise
from nbrf_jax.model import thresholds
from nbrf_jax.model.network import Network
from nbrf_jax.training.assembly import make_learner
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.forward import Batch, build_targets
from nbrf_jax.training.steps import Learner

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(0, 256, (18, 17, 20, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 0, 1, 0, 2, 1], np.int32)
BATCH = Batch(IMAGES[:9], LABELS, np.int32(9), IMAGES[9:])


def initialize_learner(variant, device_config=device.CPU, **settings):
    learner = make_learner(
        Config(variant, hidden=6, **settings), IMAGES.shape[1:], 3, 9, device_config
    )
    return learner, jax.jit(learner.init)(KEY, summarise(IMAGES[:9], LABELS))


def compute_loss_and_gradients(learner, state, batch=BATCH):
    gradients, (output, _) = jax.jit(learner.compute_gradients)(KEY, state, batch)
    return output.loss, gradients


@pytest.mark.parametrize(
    ("variant", "head_weights", "parameters"),
    [
        ("CNN-FF", 4_050_000, 4_080_582),
        ("RF", 4_010_000, 4_040_592),
        ("NBRF2-SF", 4_010_000, 4_040_592),
        ("NBRF-TI", 4_015_000, 4_045_602),
    ],
)
def test_network_parameter_counts_match_paper_table_2(variant, head_weights, parameters):
    network = Network(variant, (28, 28, 1), 10)
    weights = jax.eval_shape(network.init, KEY)
    heads = weights.params["heads"]
    assert heads["hidden_kernel"].size + heads["output_kernel"].size == head_weights
    assert network.count_parameters(weights) == parameters


@pytest.mark.parametrize("name", ["nbrf2-sf", "NBRF\u2082\u2013SF", " NBRF2\u2014SF", "nbrf2_sf"])
def test_find_variant_accepts_paper_typography(name):
    assert len(PAPER_VARIANTS) == 14 and find_variant(name).name == "NBRF2-SF"


def test_find_variant_lists_choices_for_unknown_name():
    with pytest.raises(InputError, match=r"unknown variant 'NBRF3'.*NBRF-BI"):
        find_variant("NBRF3")


@pytest.mark.parametrize(
    ("variant", "noise_gradient"),
    [*((name, False) for name in PAPER_VARIANTS), *((f"NBRF-{x}F", True) for x in "STB")],
)
def test_train_step_matches_reference(variant, noise_gradient):
    learner, state = initialize_learner(variant, noise_gradient=noise_gradient)
    reference = jax.jit(jax.value_and_grad(reference_module.compute_loss), static_argnums=1)
    assert_close(
        compute_loss_and_gradients(learner, state),
        reference(state.weights.params, learner, KEY, state, BATCH),
        1e-4,
    )


@pytest.mark.parametrize("variant", ["NBRF2-TF", "NBRF-BI"])
def test_gpu_config_matches_cpu_config(variant):
    assert_close(
        compute_loss_and_gradients(*initialize_learner(variant, device.GPU)),
        compute_loss_and_gradients(*initialize_learner(variant)),
        1e-4,
    )


@pytest.mark.parametrize("device_config", [device.CPU, device.GPU], ids=["cpu", "gpu"])
def test_bfloat16_step_is_close_and_keeps_float32_gradients(device_config):
    loss, gradients = compute_loss_and_gradients(
        *initialize_learner("NBRF2-SF", device_config, precision="bfloat16")
    )
    exact_loss, exact = compute_loss_and_gradients(*initialize_learner("NBRF2-SF"))
    assert loss != exact_loss and loss == pytest.approx(float(exact_loss), rel=0.02)
    assert {x.dtype.name for x in jax.tree.leaves(gradients)} == {"float32"}
    assert_close(gradients["heads"]["output_kernel"], exact["heads"]["output_kernel"], 0.05)


@pytest.mark.parametrize("noise", ["SF", "TF", "BF", "SI", "TI", "BI"])
def test_only_image_noise_affects_backbone_gradient(noise):
    # With three outputs, the examples' loss terms are the same with and without noise.
    _, noisy = compute_loss_and_gradients(*initialize_learner(f"NBRF-{noise}"))
    _, noise_free = compute_loss_and_gradients(*initialize_learner("NBRF-SF", noise_ratio=0))
    change = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), noisy, noise_free)
    assert change["heads"]["hidden_kernel"] > 0.01
    backbone = max(change["backbone"].values())
    assert backbone < 1e-4 if noise.endswith("F") else backbone > 0.01


def test_noise_gradient_matches_finite_difference():
    # Differentiate along the feature scale, where the stopped gradient omits the noise rows.
    def compute_slopes(noise_gradient):
        learner, state = initialize_learner("NBRF-BF", noise_gradient=noise_gradient)
        params, names = state.weights.params, ("conv2_kernel", "conv2_bias")

        def evaluate_scaled(factor):
            backbone = params["backbone"] | {x: factor * params["backbone"][x] for x in names}
            weights = state.weights._replace(params=params | {"backbone": backbone})
            return compute_loss_and_gradients(learner, state._replace(weights=weights))

        analytic = sum(
            (evaluate_scaled(1.0)[1]["backbone"][x] * params["backbone"][x]).sum() for x in names
        )
        return float(analytic), float(evaluate_scaled(1.05)[0] - evaluate_scaled(0.95)[0]) / 0.1

    (analytic, numerical), (stopped_analytic, _) = compute_slopes(True), compute_slopes(False)
    assert analytic == pytest.approx(numerical, rel=0.05) and stopped_analytic != pytest.approx(
        numerical, 0.2
    )


@pytest.mark.parametrize("variant", ["CNN-FF", "NBRF2-SF", "NBRF-BI", "NBRF2-BF"])
def test_train_step_ignores_padding(variant):
    learner, state = initialize_learner(variant)
    short = BATCH._replace(real=np.int32(5))
    other = short._replace(
        inputs=np.r_[IMAGES[:5], IMAGES[-4:]], labels=np.r_[LABELS[:5], 2 - LABELS[5:]]
    )
    step = jax.jit(lambda batch: learner.train_step(KEY, state, batch)[0])
    assert_close(step(short), step(other), 1e-4)


def test_build_targets_scales_noise_rows_to_valid_rows():
    labels, mask = build_targets(BATCH._replace(real=np.int32(6)), 3)
    assert labels.tolist() == [*LABELS, -1, -1, -1]
    assert mask.tolist() == [True] * 6 + [False] * 3 + [True, True, False]


def test_batch_statistics_exclude_noise_images():
    learner, state = initialize_learner("NBRF-SI")
    _, (_, forward) = jax.jit(learner.compute_gradients)(KEY, state, BATCH)
    real = IMAGES[:9] / 255
    assert_close(
        forward.batch_stats["norm"], {"mean": real.mean((0, 1, 2)), "variance": real.var((0, 1, 2))}
    )


def test_first_step_matches_adam_update():
    learner, state = initialize_learner("RF")
    _, gradients = compute_loss_and_gradients(learner, state)
    next_state, _ = jax.jit(learner.train_step)(KEY, state, BATCH)
    expected = jax.tree.map(
        lambda x, g: x - 1e-3 * g / (np.abs(g) + 1e-8), state.weights.params, gradients
    )
    assert_close(next_state.weights.params, expected, 1e-4)


def test_running_statistics_use_momentum():
    learner, state = initialize_learner("RF")
    next_state, _ = jax.jit(learner.train_step)(KEY, state, BATCH._replace(inputs=IMAGES[9:] // 2))
    old, new = (x.mean((0, 1, 2)) / 255 for x in (IMAGES[:9], IMAGES[9:] // 2))
    assert_close(next_state.weights.batch_stats["norm"]["mean"], 0.9 * old + 0.1 * new)


def test_weight_decay_applies_only_to_kernels():
    learner, state = initialize_learner("RF", backbone="none", weight_decay=0.5, learning_rate=0.1)
    heads = state.weights.params["heads"]
    params, _ = jax.jit(learner.apply_gradients)(
        state, jax.tree.map(np.zeros_like, state.weights.params)
    )
    expected = {name: x * (0.95 if "kernel" in name else 1) for name, x in heads.items()}
    chex.assert_trees_all_close(params["heads"], expected, rtol=1e-5)


def test_device_loop_is_traced_once_for_any_seed_and_step_count(monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(Learner, "train_step", chex.assert_max_traces(Learner.train_step, 1))
    learner, state = initialize_learner("RF", backbone="none", learning_rate=0.0123)
    for seed, count in ((0, 1), (1, 3)):
        loop = DeviceLoop(learner, 4, IMAGES[:9], LABELS)
        state, _ = loop.train(
            seed, state, MetricAccumulator.create(), np.arange(9, dtype="i4"), count
        )
    assert state.step == 4


def test_threshold_search_breaks_ties_upwards():
    assert thresholds.search_threshold(np.array([9.0, 0.1]), np.zeros(2), np.array([0, -1])) == 0.9


def test_noise_varies_per_training_step_and_is_fixed_in_evaluation():
    learner, state = initialize_learner("NBRF2-SF")
    later = state._replace(step=jnp.int32(1))
    train, evaluate = jax.jit(learner.train_step), jax.jit(learner.eval_step)
    first_scores, second_scores = (train(KEY, x, BATCH)[1].score for x in (state, later))
    assert np.array_equal(first_scores[:9], second_scores[:9]) and not np.allclose(
        first_scores[9:], second_scores[9:]
    )
    assert_identical(evaluate(KEY, state, BATCH), evaluate(KEY, later, BATCH))


@pytest.mark.parametrize("double_softmax", [False, True])
def test_softmax_baseline_uses_cross_entropy(double_softmax):
    learner, state = initialize_learner("CNN-FF")
    output = jax.jit(replace(learner, double_softmax=double_softmax).eval_step)(KEY, state, BATCH)
    probabilities = oracles.softmax(
        jax.jit(learner.network.compute_activations)(state.weights, BATCH.inputs).outputs
    )
    assert_close(jax.nn.sigmoid(output.score), probabilities.max(1))
    probabilities = oracles.softmax(probabilities) if double_softmax else probabilities
    assert output.loss == pytest.approx(-np.log(probabilities[range(9), LABELS]).mean(), rel=1e-5)


@pytest.mark.parametrize("variant", [x for x, spec in VARIANTS.items() if spec.solver.is_iterative])
def test_variant_learns_separable_classes(variant):
    images, labels = make_bar_images(20)
    images, new_images = images[..., None], make_bar_images(60, seed=1)[0][..., None]
    learner = make_learner(
        Config(variant, hidden=8, learning_rate=0.003, epochs=60), (16, 16, 1), 3, 20
    )
    batch = Batch(images, labels.astype(np.int32), np.int32(20), images)

    @jax.jit
    def train_and_evaluate():
        state = learner.init(KEY, summarise(images, labels))
        state = jax.lax.fori_loop(0, 60, lambda _, x: learner.train_step(KEY, x, batch)[0], state)
        best = learner.network.compute_activations(state.weights, new_images).scores.argmax(1)
        return best, learner.eval_step(KEY, state, batch).score

    best, scores = train_and_evaluate()
    np.testing.assert_array_equal(best, np.arange(60) % 3)
    if learner.noise:
        assert np.median(scores[20:]) < 0 < np.median(scores[:20])
