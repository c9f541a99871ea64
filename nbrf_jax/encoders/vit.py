"""The DINOv2 vision transformer (ViT) as pure functions, for inference.

The network returns *views*. A view is the tokens after one block, pooled into one vector. Its name
is a pooling followed by a 1-based block number, such as "class12" or "mean8".

Matrix products take operands in the kernels' dtype, float32 or bfloat16, and accumulate in float32.
The tokens, layer norms and softmax stay in float32. With fused attention, which is used on GPUs,
each dense layer also stores its output in the kernels' dtype, which halves the memory traffic.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy import ndarray

LAYER_NORM_EPSILON = 1e-6
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Subtracted from uint8 pixels. The results are small integers, which bfloat16 represents exactly.
PIXEL_OFFSET = 128
# An `implementation` of `jax.nn.dot_product_attention`, or None for plain matrix products.
FusedAttention = Literal["cudnn", "xla"] | None

# Each maps tokens [batch, 1 + patches, width], with the class token first, and the class token's
# attention weights [batch, patches] to features [batch, width].
POOLINGS: dict[str, Callable[[Array, Array], Array]] = {
    "class": lambda tokens, _: tokens[:, 0],
    "mean": lambda tokens, _: tokens[:, 1:].mean(1),
    "attended": lambda tokens, attention: (attention[:, None] @ tokens[:, 1:])[:, 0],
}


class DenseWeights(NamedTuple):
    kernel: Array  # [outputs, inputs], the checkpoint's layout, which saves a transpose at start-up
    bias: Array  # [outputs]


class LayerNormWeights(NamedTuple):
    scale: Array  # [width]
    bias: Array  # [width]


class BlockWeights(NamedTuple):
    attention_norm: LayerNormWeights
    query: DenseWeights
    key: DenseWeights
    value: DenseWeights
    output: DenseWeights
    attention_layer_scale: Array  # [width]
    mlp_norm: LayerNormWeights
    mlp_up: DenseWeights
    mlp_down: DenseWeights
    mlp_layer_scale: Array  # [width]


class ViTWeights(NamedTuple):
    # Its input is a patch's pixels minus PIXEL_OFFSET, flattened as (row, column, channel).
    patch_embedding: DenseWeights
    position_embeddings: Array  # [1 + patches, width]; the class token is added to row 0
    blocks: tuple[BlockWeights, ...]
    norm: LayerNormWeights


def parse_view(view: str) -> tuple[str, int]:
    """Split the name of a view into its pooling and its 1-based block number.

    >>> parse_view("mean8")
    ('mean', 8)
    """
    if not (match := re.fullmatch(rf"({'|'.join(POOLINGS)})([1-9][0-9]*)", view)):
        raise ValueError(
            f"view must be one of {', '.join(POOLINGS)} followed by a block number, got {view!r}"
        )
    return match[1], int(match[2])


def load_dinov2_weights(
    get_tensor: Callable[[str], ndarray], image_size: int, depth: int, dtype: DTypeLike
) -> ViTWeights:
    """Load a DINOv2 checkpoint in the Hugging Face transformers layout onto the default device.

    Args:
        get_tensor: Returns a tensor of the checkpoint by name.
        image_size: Height and width of the inputs in pixels; a multiple of the patch size.
        depth: Number of blocks to load, from the first.
        dtype: dtype of the kernels, and therefore of the operands of matrix products.
    """

    def to_device(array: ndarray, dtype: DTypeLike = np.float32) -> Array:
        return jax.device_put(array.astype(dtype, copy=False))

    def load(name: str, dtype: DTypeLike = np.float32) -> Array:
        return to_device(get_tensor(name), dtype)

    def load_norm(prefix: str) -> LayerNormWeights:
        return LayerNormWeights(load(f"{prefix}.weight"), load(f"{prefix}.bias"))

    def load_dense(prefix: str) -> DenseWeights:
        return DenseWeights(load(f"{prefix}.weight", dtype), load(f"{prefix}.bias"))

    def load_block(prefix: str) -> BlockWeights:
        return BlockWeights(
            attention_norm=load_norm(f"{prefix}.norm1"),
            query=load_dense(f"{prefix}.attention.attention.query"),
            key=load_dense(f"{prefix}.attention.attention.key"),
            value=load_dense(f"{prefix}.attention.attention.value"),
            output=load_dense(f"{prefix}.attention.output.dense"),
            attention_layer_scale=load(f"{prefix}.layer_scale1.lambda1"),
            mlp_norm=load_norm(f"{prefix}.norm2"),
            mlp_up=load_dense(f"{prefix}.mlp.fc1"),
            mlp_down=load_dense(f"{prefix}.mlp.fc2"),
            mlp_layer_scale=load(f"{prefix}.layer_scale2.lambda1"),
        )

    # ImageNet normalisation is affine, so it is folded into the patch embedding.
    prefix = "embeddings.patch_embeddings.projection"
    kernel = get_tensor(f"{prefix}.weight").transpose(0, 2, 3, 1) / IMAGENET_STD
    bias_offset = (kernel * (PIXEL_OFFSET / 255 - np.array(IMAGENET_MEAN))).sum((1, 2, 3))
    patch_embedding = DenseWeights(
        to_device(kernel.reshape(len(kernel), -1) / 255, dtype),
        to_device(get_tensor(f"{prefix}.bias") + bias_offset),
    )
    class_position, patch_positions = np.split(get_tensor("embeddings.position_embeddings")[0], [1])
    positions = [
        class_position + get_tensor("embeddings.cls_token")[0],
        _interpolate_positions(patch_positions, image_size // kernel.shape[1]),
    ]
    blocks = tuple(load_block(f"encoder.layer.{index}") for index in range(depth))
    return ViTWeights(
        patch_embedding, to_device(np.vstack(positions)), blocks, load_norm("layernorm")
    )


def _interpolate_positions(embeddings: ndarray, new_size: int) -> ndarray:
    """Resize [size², width] to [new_size², width] by PyTorch's bicubic kernel (a = -0.75)."""
    size = math.isqrt(len(embeddings))
    coordinates = (np.arange(new_size)[:, None] + 0.5) * size / new_size - 0.5
    taps = np.floor(coordinates).astype(int) + np.arange(-1, 3)
    x = abs(coordinates - taps)
    weights = np.where(x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2)
    taps, grid = taps.clip(0, size - 1), embeddings.reshape(size, size, -1)
    rows = np.einsum("yt,ytxw->yxw", weights, grid[taps])
    return np.einsum("xt,yxtw->yxw", weights, rows[:, taps]).reshape(new_size**2, -1)


def compute_views(
    weights: ViTWeights,
    images: Array | ndarray,
    views: Sequence[str],
    head_count: int,
    fused_attention: FusedAttention = None,
) -> Array:
    """Encode a batch of images.

    Called eagerly, this compiles one block and reuses it at every depth, which starts several times
    faster than compiling all blocks as one program. It can also be jitted or exported as a whole.

    Args:
        weights: Weights for this image size, with at least as many blocks as the deepest view.
        images: [batch, size, size, 3], uint8 or floats in [0, 1].
        views: Names of the views, such as "class12" and "mean8".
        head_count: Number of attention heads.
        fused_attention: The attention kernel. "cudnn" never stores the logits, and needs bfloat16.

    Returns:
        float32 [batch, views, width], pooled after the final layer norm.
    """
    parsed_views = tuple(map(parse_view, views))
    max_depth = max(depth for _, depth in parsed_views)
    tokens = _embed_patches(weights.patch_embedding, weights.position_embeddings, images)
    block_outputs = {}
    for depth in range(1, max_depth + 1):
        poolings = {pooling for pooling, view_depth in parsed_views if view_depth == depth}
        class_only = depth == max_depth and poolings == {"class"}
        block = weights.blocks[depth - 1]
        tokens, attention = _apply_block(block, tokens, head_count, class_only, fused_attention)
        if poolings:
            block_outputs[depth] = tokens, attention
    return _pool_tokens(weights.norm, block_outputs, parsed_views)


@jax.jit
def _embed_patches(embedding: DenseWeights, position_embeddings: Array, images: Array) -> Array:
    """Map images [batch, size, size, 3] to tokens [batch, 1 + patches, width]."""
    batch_size, image_size = images.shape[:2]
    grid_size = math.isqrt(len(position_embeddings) - 1)
    patch_size = image_size // grid_size
    pixels = images.astype(jnp.float32) * (1 if images.dtype == jnp.uint8 else 255) - PIXEL_OFFSET
    patches = pixels.reshape(batch_size, grid_size, patch_size, grid_size, 3 * patch_size)
    patches = patches.swapaxes(2, 3).reshape(batch_size, grid_size**2, embedding.kernel.shape[1])
    tokens = _apply_dense(embedding, patches)
    return jnp.pad(tokens, ((0, 0), (1, 0), (0, 0))) + position_embeddings[None]


@partial(jax.jit, static_argnames=("head_count", "class_only", "fused_attention"))
def _apply_block(
    block: BlockWeights,
    tokens: Array,
    head_count: int,
    class_only: bool,
    fused_attention: FusedAttention,
) -> tuple[Array, Array]:
    """Return the output tokens and the class token's attention weights [batch, patches].

    With `class_only`, the output is the class token [batch, 1, width], at a sixth of the cost.
    """
    query_slice, dtype = slice(1 if class_only else None), block.query.kernel.dtype
    apply_dense = partial(_apply_dense, output_dtype=dtype if fused_attention else jnp.float32)
    normalized = _apply_layer_norm(block.attention_norm, tokens)
    query = apply_dense(block.query, normalized[:, query_slice])
    key, value = apply_dense(block.key, normalized), apply_dense(block.value, normalized)
    if fused_attention:
        operands = (x.reshape(*x.shape[:2], head_count, -1) for x in (query, key, value))
        implementation = "xla" if class_only else fused_attention  # one query has few logits
        # The "xla" implementation mixes bfloat16 with float32, which strict promotion forbids.
        with jax.numpy_dtype_promotion("standard"):
            context = jax.nn.dot_product_attention(*operands, implementation=implementation)
    else:
        context = _compute_attention(query, key, value, head_count, dtype)
    residual = apply_dense(block.output, context.reshape(query.shape)).astype(jnp.float32)
    tokens = tokens[:, query_slice] + block.attention_layer_scale[None, None] * residual
    normalized = _apply_layer_norm(block.mlp_norm, tokens)
    hidden = apply_dense(block.mlp_up, normalized).astype(jnp.float32)
    # Exact GELU. `jax.nn.gelu` computes it with erfc, which is several times slower.
    hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * math.sqrt(0.5))
    residual = apply_dense(block.mlp_down, hidden).astype(jnp.float32)
    tokens += block.mlp_layer_scale[None, None] * residual
    return tokens, _compute_class_attention(query, key, head_count)


def _compute_class_attention(query: Array, key: Array, head_count: int) -> Array:
    """Return the class token's softmax over the patches [batch, patches], averaged over heads."""
    batch_size, token_count, width = key.shape
    head_size = width // head_count
    products = query[:, :1].astype(jnp.float32) * key[:, 1:].astype(jnp.float32)
    logits = products.reshape(batch_size, token_count - 1, head_count, head_size).sum(-1)
    return jax.nn.softmax(logits * head_size**-0.5, axis=1).mean(-1)


def _compute_attention(
    query: Array, key: Array, value: Array, head_count: int, dtype: DTypeLike
) -> Array:
    """Compute multi-head attention for operands [batch, tokens, head_count * head_size]."""
    batch_size, query_count, width = query.shape
    head_size = width // head_count

    def split_heads(array: Array) -> Array:
        # The final reshape is required: XLA's CPU compiler runs a product in float32 if an operand
        # comes directly from a transpose.
        array = array.reshape(batch_size, array.shape[1], head_count, head_size).swapaxes(1, 2)
        return array.reshape(batch_size * head_count, *array.shape[2:])

    logits = _einsum("hqs,hks->hqk", split_heads(query * head_size**-0.5), split_heads(key), dtype)
    exponentials = jnp.exp(logits - logits.max(-1, keepdims=True)).astype(dtype)
    # Normalising after the product needs a quarter as many divisions.
    denominator = exponentials.sum(-1, keepdims=True, dtype=jnp.float32)
    context = _einsum("hqk,hks->hqs", exponentials, split_heads(value), dtype) / denominator
    context = context.reshape(batch_size, head_count, query_count, head_size)
    return context.swapaxes(1, 2).reshape(query.shape)


@partial(jax.jit, static_argnames="parsed_views")
def _pool_tokens(
    norm: LayerNormWeights,
    block_outputs: dict[int, tuple[Array, Array]],
    parsed_views: tuple[tuple[str, int], ...],
) -> Array:
    """Pool (tokens, attention) pairs, keyed by block number, into views [batch, views, width]."""
    normalized = {
        depth: (_apply_layer_norm(norm, tokens), attention)
        for depth, (tokens, attention) in block_outputs.items()
    }
    return jnp.stack([POOLINGS[pooling](*normalized[depth]) for pooling, depth in parsed_views], 1)


def _apply_layer_norm(norm: LayerNormWeights, tokens: Array) -> Array:
    centered = tokens - tokens.mean(-1, keepdims=True)
    variance = (centered * centered).mean(-1, keepdims=True)
    standardized = centered * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON)
    return standardized * norm.scale[None, None] + norm.bias[None, None]


def _apply_dense(
    layer: DenseWeights, inputs: Array, output_dtype: DTypeLike = jnp.float32
) -> Array:
    batch_size, token_count, width = inputs.shape
    flattened = inputs.reshape(batch_size * token_count, width)
    outputs = _einsum("ti,oi->to", flattened, layer.kernel, layer.kernel.dtype, output_dtype)
    outputs += layer.bias[None].astype(output_dtype)
    return outputs.reshape(batch_size, token_count, len(layer.bias))


def _einsum(
    subscripts: str,
    left: Array,
    right: Array,
    dtype: DTypeLike,
    output_dtype: DTypeLike = jnp.float32,
) -> Array:
    return jnp.einsum(
        subscripts, left.astype(dtype), right.astype(dtype), preferred_element_type=output_dtype
    )
