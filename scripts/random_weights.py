"""Write a DINOv2 checkpoint with random weights, for timing on a machine without network access."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

PATCH_SIZE, IMAGE_SIZE = 14, 518


def write_random_dinov2(directory: Path, is_tiny: bool = False) -> None:
    """Write `config.json` and `model.safetensors`.

    Args:
        directory: The output directory, which must not exist.
        is_tiny: Whether to use a minimal architecture instead of dinov2-small's.
    """
    width, depth, head_count = (16, 2, 2) if is_tiny else (384, 12, 6)
    rng, tensors = np.random.default_rng(0), {}

    def add_layer(name: str, *shape: int) -> None:
        is_norm = len(shape) == 1
        tensors[f"{name}.weight"] = np.ones(shape) if is_norm else rng.normal(0, 0.02, shape)
        tensors[f"{name}.bias"] = np.zeros(shape[0])

    token_count = 1 + (IMAGE_SIZE // PATCH_SIZE) ** 2
    tensors["embeddings.position_embeddings"] = rng.normal(0, 0.5, (1, token_count, width))
    tensors["embeddings.cls_token"] = np.zeros((1, 1, width))
    tensors["embeddings.mask_token"] = np.zeros((1, width))
    add_layer("embeddings.patch_embeddings.projection", width, 3, PATCH_SIZE, PATCH_SIZE)
    add_layer("layernorm", width)
    for block in (f"encoder.layer.{index}" for index in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add_layer(f"{block}.attention.{name}", width, width)
        add_layer(f"{block}.mlp.fc1", 4 * width, width)
        add_layer(f"{block}.mlp.fc2", width, 4 * width)
        for number in (1, 2):
            add_layer(f"{block}.norm{number}", width)
            tensors[f"{block}.layer_scale{number}.lambda1"] = np.ones(width)
    config = {
        "model_type": "dinov2",
        "patch_size": PATCH_SIZE,
        "image_size": IMAGE_SIZE,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": head_count,
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    arrays = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(arrays, directory / "model.safetensors", {"format": "pt"})
