"""The receptive fields, their loss and their scores, against the paper's formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

from nbrf_jax import InputError, heads

OUTPUT_COUNTS = {"NBRF": 3, "NBRF2": 2, "RF": 2}
SEEDS = st.integers(0, 2**32 - 1)


def make_params_and_features(class_count=4, output_count=3, row_count=6, hidden=5):
    params = heads.init(jax.random.key(class_count), class_count, 7, hidden, output_count)
    return params, np.random.default_rng(row_count).normal(size=(row_count, 7)).astype(np.float32)


@settings(max_examples=6)
@given(st.integers(2, 9), st.sampled_from([2, 3]), st.integers(1, 8), st.integers(1, 6))
def test_apply_matches_numpy_and_looped_gradients(class_count, output_count, row_count, hidden):
    params, features = make_params_and_features(class_count, output_count, row_count, hidden)

    def apply_plain_vmap(params, features):
        return jax.vmap(heads.field, (0, None), 1)(params, features)

    def compute_logits_and_gradients(apply):
        gradient = jax.grad(lambda *inputs: jnp.sin(apply(*inputs)).sum(), (0, 1))
        return jax.jit(lambda *inputs: (apply(*inputs), gradient(*inputs)))(params, features)

    vmapped = compute_logits_and_gradients(heads.apply)
    assert_close(vmapped[0], oracles.apply_fields(params, features))
    assert_close(vmapped, compute_logits_and_gradients(heads.apply_looped))
    assert_close(vmapped, compute_logits_and_gradients(apply_plain_vmap))


def test_fields_compose_with_outer_vmap():
    _, features = make_params_and_features()
    labels = np.array([0, 1, 2, 3, -1, -1], np.int32)

    def compute_loss_and_gradient(key):
        def compute_loss(params):
            return heads.loss(heads.apply(params, features), labels)

        return jax.value_and_grad(compute_loss)(heads.init(key, 4, 7, 5, 3))

    keys = jax.random.split(jax.random.key(0), 3)
    vmapped = jax.jit(jax.vmap(compute_loss_and_gradient))(keys)
    assert_close(jax.tree.map(lambda x: x[2], vmapped), jax.jit(compute_loss_and_gradient)(keys[2]))


def test_init_gives_distinct_fields_within_bounds():
    params = heads.init(jax.random.key(0), 3, 400, 100, 3)
    assert not np.allclose(params["hidden_kernel"][0], params["hidden_kernel"][1])
    assert np.abs(params["hidden_kernel"]).max() == pytest.approx(1 / 20, rel=1e-3)
    assert np.abs(params["output_kernel"]).max() == pytest.approx(1 / 10, rel=1e-2)


@pytest.mark.parametrize("looped", [False, True])
def test_linen_module_matches_numpy(looped):
    _, features = make_params_and_features()
    module = heads.ReceptiveFields(num_classes=4, hidden=5, looped=looped)
    logits, variables = module.init_with_output(jax.random.key(0), features)
    assert_close(logits, oracles.apply_fields(variables["params"]["fields"], features))


@given(SEEDS, st.sampled_from([2, 3]), st.floats(0.05, 0.95))
def test_membership_and_decide_match_formula(seed, output_count, threshold):
    logits = np.random.default_rng(seed).normal(0, 3, (20, 4, output_count)).astype(np.float32)
    membership = oracles.compute_membership(logits)
    assert_close(heads.membership(logits), membership)
    expected = np.where(membership.max(1) > threshold, membership.argmax(1), -1)
    np.testing.assert_array_equal(heads.decide(logits, threshold), expected)


@pytest.mark.parametrize("pattern", [(1, 0), (0, 1), (1, 0, 0), (1, 0.5, 0), (0, 1, 0), (0, 1, 1)])
def test_score_does_not_saturate(pattern):
    logits = np.outer([20, 21, 50, 100, 199, 200], pattern).astype(np.float32)[:, None]
    expected = [oracles.compute_exact_score(row[0]) for row in logits]
    np.testing.assert_allclose(heads.score(logits)[:, 0], expected, rtol=1e-5)
    assert np.isfinite(jax.grad(lambda x: heads.score(x).sum())(logits)).all()


def test_decide_accepts_all_at_threshold_0_and_none_at_1():
    logits = np.array([[[200, 0], [0, 0]], [[0, 200], [0, 100]]], np.float32)
    assert heads.decide(logits, 0).tolist() == [0, 1]
    assert heads.decide(logits, 1).tolist() == [-1, -1]


@given(SEEDS, st.sampled_from(list(OUTPUT_COUNTS)), st.integers(0, 6), st.integers(0, 4))
def test_loss_matches_formula_and_ignores_padding(seed, kind, noise_count, padding_count):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (12, 4, OUTPUT_COUNTS[kind])).astype(np.float32)
    labels = np.where(np.arange(12) < noise_count, -1, rng.integers(0, 4, 12)).astype(np.int32)
    priors, mask = rng.dirichlet([3] * 4), rng.permutation(12) >= padding_count
    expected = oracles.compute_loss(logits[mask], labels[mask], kind, priors)
    logits[~mask] = np.nan
    value, gradient = jax.value_and_grad(heads.loss)(logits, labels, kind, priors, mask)
    assert value == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(gradient).all() and not gradient[~mask].any()


@pytest.mark.parametrize("kind", OUTPUT_COUNTS)
def test_loss_gradient_matches_finite_differences(kind):
    rng = np.random.default_rng(0)
    logits, direction = rng.normal(size=(2, 5, 3, OUTPUT_COUNTS[kind]))
    labels = np.array([0, 2, 2, -1, -1])
    upper_loss, lower_loss = (
        oracles.compute_loss(logits + x * direction, labels, kind, [1 / 3] * 3)
        for x in (1e-5, -1e-5)
    )
    gradient = jax.grad(heads.loss)(logits.astype(np.float32), labels, kind)
    assert np.vdot(gradient, direction) == pytest.approx((upper_loss - lower_loss) / 2e-5, rel=1e-4)


def test_loss_is_nan_for_out_of_range_label_under_jit():
    assert np.isnan(jax.jit(heads.loss)(jnp.zeros((2, 3, 3)), jnp.array([0, 3])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: heads.init(jax.random.key(0), num_classes=1),
            "`num_classes` must be at least 2, got 1",
        ),
        (lambda: heads.init(jax.random.key(0), outputs=4), "`outputs` must be 2 or 3, got 4"),
        (lambda: heads.init(jax.random.key(0), hidden=0), "must be positive, got 800, 0"),
        (
            lambda: heads.apply(make_params_and_features()[0], jnp.zeros((2, 9))),
            r"`features` must have shape \[..., 7\]",
        ),
        (
            lambda: heads.loss(jnp.zeros((2, 3, 2)), [0, 1]),
            r"`logits` must have shape .rows, classes, 3",
        ),
        (
            lambda: heads.loss(jnp.zeros((2, 3, 3)), [0, 3]),
            "`labels` must be from 0 to 2, .* got 3",
        ),
        (lambda: heads.loss(jnp.zeros((2, 3, 3)), [0]), "`labels` must have shape"),
        (lambda: heads.loss(jnp.zeros((2, 3, 3)), [0, 1], kind="NBRF3"), "`kind` must be one of"),
        (lambda: heads.decide(jnp.zeros((2, 3, 3)), 90), "from 0 to 1"),
        (lambda: heads.calibrate([1.0], keep=1), "`keep` must be between 0 and 1, got 1"),
        (lambda: heads.calibrate([]), "`scores` must contain at least 1"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
