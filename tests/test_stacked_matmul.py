"""The stacked fields' custom derivative rules, against automatic differentiation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from nbrf_jax import heads
from nbrf_jax.heads import stacked_matmul

KEY = jax.random.key(0)


def make_derivative_function(apply):
    """Make a function that returns the value, both gradients, a JVP and a second derivative."""

    def compute_objective(params, features):
        return jnp.sin(apply(params, features)).sum()

    def compute_derivatives(*inputs):
        gradient = jax.grad(compute_objective, (0, 1))
        return jax.jvp(apply, inputs, inputs), jax.jvp(gradient, inputs, inputs)

    return compute_derivatives


class StackedFieldsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_apply_accepts_unbatched_input(self):
        params, features = heads.init(KEY, 3, 6, 4), jnp.arange(6.0) - 2
        chex.assert_trees_all_close(
            self.variant(heads.apply)(params, features),
            heads.apply_looped(params, features),
            atol=1e-5,
        )


@pytest.mark.parametrize(
    ("batch_shape", "output_count", "is_unit_major", "block_size"),
    [
        ((1,), 3, False, 5),
        ((1,), 2, True, 5),
        ((5,), 3, False, 5),
        ((20,), 2, False, 5),
        ((20,), 3, True, 5),
        ((20,), 3, True, 4),  # does not divide the 15 hidden units
        ((30,), 2, True, 3),  # a large batch
        ((2, 3), 2, True, 5),
    ],
)
def test_derivatives_match_looped_heads(
    monkeypatch, batch_shape, output_count, is_unit_major, block_size
):
    monkeypatch.setattr(stacked_matmul.device, "is_cpu", lambda: True)
    monkeypatch.setattr(stacked_matmul, "MAX_ROW_MAJOR_SIZE", 0 if is_unit_major else 10**6)
    monkeypatch.setattr(stacked_matmul, "MIN_LARGE_BATCH_SIZE", 30)
    monkeypatch.setattr(stacked_matmul, "MIN_BLOCK_SIZE", block_size)
    monkeypatch.setattr(stacked_matmul, "MAX_BLOCK_SIZE", block_size)
    inputs = heads.init(KEY, 3, 6, 5, output_count), jax.random.normal(KEY, (*batch_shape, 6))
    actual, expected = (
        jax.jit(make_derivative_function(x)) for x in (heads.apply, heads.apply_looped)
    )
    assert_close(actual(*inputs), expected(*inputs))


@pytest.mark.parametrize(("batch_size", "has_blocks"), [(10, False), (100, True)])
def test_large_gradient_is_summed_in_blocks_without_kernel_copy(batch_size, has_blocks):
    params = jax.eval_shape(lambda: heads.init(KEY, 100, 800, 500))
    features = np.zeros((batch_size, 800), "f")
    gradient = jax.jit(jax.grad(lambda *inputs: jnp.sin(heads.apply(*inputs)).sum(), (0, 1)))
    program = gradient.lower(params, features)
    assert ("80x625x800" in program.as_text()) == (has_blocks and stacked_matmul.device.is_cpu())
    kernel_bytes = 4 * params["hidden_kernel"].size
    assert program.compile().memory_analysis().temp_size_in_bytes < kernel_bytes
