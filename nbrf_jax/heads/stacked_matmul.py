"""The stacked fields' two layers, with custom derivatives that are tuned for the CPU.

On a CPU, a jitted loop over the fields gives each small matrix product to one thread, and its
operands stay in that core's cache. One large product instead has XLA repack its right operand,
which is the whole kernel. The derivative rules here avoid that in two ways:

- Hidden values that outgrow the cache are stored unit-major, [units, batch], so that the kernel is
  the left operand and no transposed copy is needed.
- The gradient to the features is summed over blocks of hidden units.

A GPU uses plain matrix multiplication at every size.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from nbrf_jax import device
from nbrf_jax.heads.mlp import NEGATIVE_SLOPE, Params, apply_output_layer, project

MAX_SMALL_BATCH_SIZE, MIN_LARGE_BATCH_SIZE = 16, 512
MAX_ROW_MAJOR_SIZE = 2**21  # of the hidden values [batch, units]
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 256, 640  # in hidden units
MAX_SLICE_COUNT = 10


def _get_cpu_batch_size(inputs: Array) -> int:
    """Return the static batch size of `inputs` [batch, size] on a CPU, and otherwise 0."""
    is_batch = inputs.ndim == 2 and isinstance(inputs.shape[0], int)
    return inputs.shape[0] if is_batch and device.is_cpu() else 0


def _is_unit_major(inputs: Array, unit_count: int) -> bool:
    return _get_cpu_batch_size(inputs) * unit_count > MAX_ROW_MAJOR_SIZE


def _project_unit_major(kernel: Array, features: Array) -> Array:
    """`project` for features [batch, in], as the transpose of a stored [units, batch] array."""
    return lax.optimization_barrier(project(features, kernel).reshape(-1, len(features))).T


@jax.custom_jvp
def project_stacked(kernel: Array, features: Array) -> Array:
    """Map `kernel` [classes, hidden, in] and `features` [..., in] to [..., classes * hidden]."""
    if 1 < _get_cpu_batch_size(features) <= MAX_SMALL_BATCH_SIZE:
        return _project_unit_major(kernel, features)
    return project(kernel, features)


@project_stacked.defjvp
def _project_stacked_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    kernel, features = primals
    is_unit_major = _is_unit_major(features, kernel.size // kernel.shape[-1])
    multiply = _project_unit_major if is_unit_major else project
    tangent = multiply(tangents[0], features) + project_in_blocks(kernel, tangents[1])
    return multiply(kernel, features), tangent


def project_in_blocks(kernel: Array, tangent: Array) -> Array:
    """`project`, written for its transpose, which is the gradient to the features.

    The optimization barriers keep XLA from merging the blocks into one product again.

    Args:
        kernel: [classes, hidden, in].
        tangent: [..., in].

    Returns:
        [..., classes * hidden].
    """
    matrix, batch_size = kernel.reshape(-1, kernel.shape[-1]), _get_cpu_batch_size(tangent)
    if batch_size == 1:
        # The transpose is one elementwise pass, which reads the kernel in place.
        slice_count = max(n for n in range(1, MAX_SLICE_COUNT + 1) if len(matrix) % n == 0)
        slices = jnp.split(matrix, slice_count)
        replicas = lax.optimization_barrier(jnp.broadcast_to(tangent, slices[0].shape))
        projected = jnp.concatenate([(x * replicas).sum(1) for x in slices])
        return lax.optimization_barrier(projected)[None]
    # Each block has a partial sum [batch, in], so a large batch takes fewer, larger blocks.
    is_large_batch = batch_size >= MIN_LARGE_BATCH_SIZE
    sizes = range(MAX_BLOCK_SIZE * (2 if is_large_batch else 1), MIN_BLOCK_SIZE - 1, -1)
    block_size = next((size for size in sizes if len(matrix) % size == 0), None)
    if block_size is None or not _is_unit_major(tangent, len(matrix)):
        return project(kernel, tangent)
    blocks = matrix.reshape(-1, block_size, matrix.shape[1])
    axes, tangent = ("nib", tangent.T) if is_large_batch else ("nbi", tangent)
    replicas = lax.optimization_barrier(jnp.broadcast_to(tangent, (len(blocks), *tangent.shape)))
    return jnp.einsum(f"{axes},nui->nub", replicas, blocks).reshape(-1, batch_size).T


@jax.custom_jvp
def apply_output_layers(params: Params, projected: Array) -> Array:
    """Map stacked `params` and `projected` [..., classes * hidden] to [..., classes, outputs]."""
    by_class = projected.reshape(*projected.shape[:-1], *params["hidden_bias"].shape)
    return jax.vmap(apply_output_layer, in_axes=(0, -2), out_axes=-2)(params, by_class)


@apply_output_layers.defjvp
def _apply_output_layers_jvp(
    primals: tuple[Params, Array], tangents: tuple[Params, Array]
) -> tuple[Array, Array]:
    """With so few outputs, the hidden units' gradient is one elementwise pass."""
    (params, projected), (params_tangent, projected_tangent) = primals, tangents
    if _is_unit_major(projected, projected.shape[-1]):
        return _apply_unit_major_jvp(params, projected, params_tangent, projected_tangent)
    shape = (*projected.shape[:-1], *params["hidden_bias"].shape)

    def add_bias(values: Array, layer: Params) -> Array:
        return values.reshape(shape) + jnp.broadcast_to(layer["hidden_bias"], shape)

    slope = jnp.where(add_bias(projected, params) >= 0, 1.0, NEGATIVE_SLOPE)
    hidden_tangent = slope * add_bias(projected_tangent, params_tangent)
    hidden_terms = [
        (hidden_tangent * jnp.broadcast_to(kernel, shape)).sum(-1)
        for kernel in jnp.unstack(params["output_kernel"], axis=1)
    ]
    # The logits are linear in the output layer's parameters.
    output_layer = {**params_tangent, "hidden_bias": params["hidden_bias"]}
    tangent = apply_output_layers(output_layer, projected) + jnp.stack(hidden_terms, -1)
    return apply_output_layers(params, projected), tangent


def _apply_unit_major_jvp(
    params: Params, projected: Array, params_tangent: Params, projected_tangent: Array
) -> tuple[Array, Array]:
    """`_apply_output_layers_jvp`, with the hidden values stored as [classes, hidden, batch]."""
    materialize = lax.optimization_barrier

    def add_bias(values: Array, layer: Params) -> Array:
        # Transposing before the reshape lets XLA cancel the transpose in `_project_unit_major`.
        return values.T.reshape(*layer["hidden_bias"].shape, -1) + layer["hidden_bias"][..., None]

    def apply_layer(layer: Params) -> Array:
        logits = materialize(layer["output_kernel"] @ hidden).transpose(2, 0, 1)
        return logits + layer["output_bias"][None]

    hidden = materialize(jax.nn.leaky_relu(add_bias(projected, params), NEGATIVE_SLOPE))
    slope = jnp.where(hidden >= 0, 1.0, NEGATIVE_SLOPE)
    hidden_tangent = slope * materialize(add_bias(projected_tangent, params_tangent))
    hidden_terms = [
        materialize((hidden_tangent * kernel[..., None]).sum(1)).T
        for kernel in jnp.unstack(params["output_kernel"], axis=1)
    ]
    return apply_layer(params), apply_layer(params_tangent) + jnp.stack(hidden_terms, -1)
