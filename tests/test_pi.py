"""NBRF-PI's loss, score, learning-rate schedule and threshold, and custom noise."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import special
from support import FAST_SETTINGS, assert_close, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import Config, InputError, heads
from nbrf_jax.evaluation.metrics import compute_auroc
from nbrf_jax.training.assembly import make_learner

IMAGES, LABELS = make_bar_images()
SETTINGS = FAST_SETTINGS | {"epochs": 20}
TEST_IMAGES = make_bar_images(900, seed=1)[0]


def make_diagonal_images(count, seed):
    return np.random.default_rng(seed).integers(0, 80, (count, 16, 16), "u1") + 170 * np.eye(
        16, dtype="u1"
    )


@pytest.fixture(scope="module")
def model():
    return nbrf_jax.fit(IMAGES, LABELS, **SETTINGS)


def test_default_model_rejects_ood_inputs(model):
    assert (model.plan.variant.name, model.keep) == ("NBRF-PI", 0.95)
    np.testing.assert_array_equal(model.predict(TEST_IMAGES).best_class, np.arange(900) % 3)
    for ood_images in (
        make_diagonal_images(30, 0),
        np.zeros_like(TEST_IMAGES[:1]),
        255 - TEST_IMAGES[:30],
        TEST_IMAGES[1::3, :, ::-1],
    ):
        assert model.predict(ood_images).unknown.all()


def test_score_matches_formula_and_round_trips_through_file(model):
    features, hidden, logits, _ = model.compute_activations(TEST_IMAGES[:30, ..., None])
    scores = special.logit(oracles.compute_membership(logits))
    top_index = (range(30), scores.argmax(1))
    not_noise = -special.logit(oracles.softmax(logits)[..., 2]).mean(1)
    distance = np.asarray(heads.log_distance(model.scorer_arrays, features, top_index[1]))
    nearest = np.asarray(heads.log_neighbour_distance(model.scorer_arrays, hidden, top_index[1]))
    actual = special.logit(model.predict(TEST_IMAGES[:30]).score)
    assert_close(actual, scores[top_index] + not_noise / 2 - 4 * distance - 2 * nearest, 1e-4)
    assert_close(model.compute_logits(TEST_IMAGES[:30, ..., None]).max(1), actual, 1e-4)
    model.save("model")
    assert_identical(
        nbrf_jax.load("model").with_keep(0.8).predict(TEST_IMAGES),
        model.with_keep(0.8).predict(TEST_IMAGES),
    )


def test_competing_loss_matches_formula():
    logits = np.random.default_rng(0).normal(0, 2, (7, 3, 3)).astype("f")
    labels, priors = np.int32([0, 2, 2, 1, -1, -1, 0]), np.float32([0.2, 0.3, 0.5])
    labelled_loss = oracles.compute_loss(logits[:4], labels[:4], "NBRF", priors)
    noise_loss = oracles.compute_loss(logits[:6], labels[:6], "NBRF", priors) - labelled_loss
    is_target = labels[:4, None] == np.arange(3)
    uniform = -np.log(oracles.softmax(logits[:4])).mean(-1) * np.where(
        is_target, 1, priors / (1 - priors)
    )
    labelled_loss = 0.97 * labelled_loss + 0.03 * uniform.sum() / (3 * 4)
    log_odds = special.logit(oracles.softmax(logits[:4])[..., 0])
    softmax_loss = -np.log(oracles.softmax(log_odds)[range(4), labels[:4]]).mean()
    loss = heads.competing_loss(
        logits, jnp.asarray(labels), class_shares=priors, mask=jnp.arange(7) < 6
    )
    assert loss == pytest.approx(labelled_loss + noise_loss / 2 + softmax_loss / 3, rel=1e-5)


def test_learning_rate_follows_one_cycle():
    learner = make_learner(Config(epochs=10, batch_size=10), (16, 16, 1), 3, 100)
    rates = np.asarray(learner.compute_learning_rate(np.arange(100)))
    np.testing.assert_allclose(
        rates, np.interp(np.arange(100) + 0.5, [0, 15, 100], [0, 0.008, 0]), atol=1e-8
    )


def test_defaults_depend_on_variant_and_data():
    config = Config("NBRF2-TI").resolve_defaults(60_000)
    assert (config.backbone, config.hidden, config.threshold, config.augment) == (
        "lenet",
        500,
        0.9,
        0,
    )
    assert (
        Config().resolve_defaults(60_000).epochs == 26
        and Config().resolve_defaults(200).count_steps(200) >= 1000
    )
    configs = [Config(backbone=x).resolve_defaults(60_000) for x in (None, "convnet")]
    assert [(x.hidden, x.scorer) for x in configs] == [(32, "neighbours"), (64, "gaussians")]
    assert Config().resolve_defaults(200, is_images=False).variant == "NBRF-K"
    assert Config(max_steps=9).resolve_defaults(200, is_images=False).variant == "NBRF-PF"


def test_acceptance_rate_matches_guarantee_over_seeds():
    # With 24 calibration images, the acceptance rate has a standard deviation of 0.08.
    models = [
        nbrf_jax.fit(
            *make_bar_images(seed=seed), seed=seed, keep=0.8, calibration_share=0.2, **FAST_SETTINGS
        )
        for seed in range(2, 14)
    ]
    assert models[0].guarantee.guaranteed_keep == pytest.approx(0.84)
    assert np.mean([~x.predict(TEST_IMAGES).unknown for x in models]) == pytest.approx(
        0.84, abs=0.06
    )


def test_calibration_examples_affect_only_cutoff(model):
    scores = special.logit(model.predict(IMAGES).score)
    calibration_indices = np.abs(scores[:, None] - model.calibration.logit).argmin(0)
    changed = IMAGES.copy()
    changed[calibration_indices] = 255 - changed[calibration_indices]
    retrained = nbrf_jax.fit(changed, LABELS, **SETTINGS)
    assert_identical(
        (retrained.weights, retrained.scorer_arrays), (model.weights, model.scorer_arrays)
    )
    assert retrained.cutoff < model.cutoff


def test_small_calibration_set_weakens_guarantee(model):
    strict = model.with_keep(0.999)
    assert strict.guarantee.guaranteed_keep == pytest.approx(23 / 25)
    assert strict.cutoff < model.cutoff < np.sort(model.calibration.logit)[1]


def test_one_cycle_run_resumes_but_cannot_be_extended(model):
    assert_identical(
        nbrf_jax.fit(IMAGES, LABELS, checkpoint="run", **SETTINGS).weights, model.weights
    )
    assert nbrf_jax.fit(IMAGES, LABELS, checkpoint="run", **SETTINGS).cutoff == model.cutoff
    with pytest.raises(InputError, match="`epochs` must be 20 to resume run, got 30"):
        nbrf_jax.fit(IMAGES, LABELS, checkpoint="run", **SETTINGS | {"epochs": 30})


def generate_diagonal_noise(key, state, source, count):
    rows = jax.random.choice(key, source.batch, (count,))
    return jnp.maximum(rows, 0.8 * jnp.eye(16)[None, :, :, None]), state


@pytest.mark.parametrize(
    "noise",
    [generate_diagonal_noise, np.maximum(IMAGES, make_diagonal_images(120, 0))],
    ids=["generator", "outliers"],
)
def test_custom_noise_is_rejected_after_training(noise):
    ood_images = np.maximum(TEST_IMAGES, make_diagonal_images(900, 1))
    model = nbrf_jax.fit(IMAGES, LABELS, variant="NBRF2-SF", noise=noise, **SETTINGS)
    assert compute_auroc(model.predict(TEST_IMAGES).score, model.predict(ood_images).score) > 0.999
    assert model.predict(ood_images).score.max() < 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patterns": ["stripes"]}, "`patterns` must be among turned"),
        ({"patterns": ["blobs"], "variant": "RF"}, "NBRF-PI's noise"),
        ({"threshold": "search"}, "use `keep`"),
        ({"noise": IMAGES[:, 1:]}, "outliers: .*resize"),
        ({"noise": IMAGES, "variant": "CNN-FF"}, "takes no noise"),
        ({"noise": lambda key, state, source, count: (source.batch, state)}, "must return shape"),
    ],
)
def test_invalid_noise_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        nbrf_jax.fit(IMAGES, LABELS, **FAST_SETTINGS, **arguments)
