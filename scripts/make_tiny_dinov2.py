"""Write the tests' tiny random DINOv2 checkpoint, and its reference outputs from transformers.

python -m scripts.make_tiny_dinov2            # needs torch and transformers; keeps stored files
python -m scripts.make_tiny_dinov2 --real     # only compare outputs for the pretrained weights
"""

import sys

import numpy as np
import torch
from numpy import ndarray
from transformers import Dinov2Config, Dinov2Model

from nbrf_jax.config.registry import DINOV2_BASE, DINOV2_SMALL
from nbrf_jax.encoders.pretrained import load_encoder
from nbrf_jax.encoders.vit import IMAGENET_MEAN, IMAGENET_STD
from scripts import ROOT

OUTPUT_DIRECTORY = ROOT / "tests" / "stored" / "tiny-dinov2"
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
SMALL_IMAGE_SIZE = 70


def compute_reference_views(model: Dinov2Model, images: ndarray) -> dict[str, ndarray]:
    """Return every view [count, width] by name, for uint8 `images` [count, size, size, 3]."""
    pixels = torch.tensor((images / 255 - IMAGENET_MEAN) / IMAGENET_STD, dtype=torch.float32)
    views = {}
    model.eval().set_attn_implementation("eager")  # fused attention does not return its weights
    with torch.inference_mode():
        output = model(
            pixels.permute(0, 3, 1, 2), output_hidden_states=True, output_attentions=True
        )
        for depth, attention in enumerate(output.attentions, 1):
            tokens = model.layernorm(output.hidden_states[depth]).numpy()
            weights = attention[:, :, 0, 1:].numpy()
            weights = (weights / weights.sum(-1, keepdims=True)).mean(1)
            views[f"class{depth}"], views[f"mean{depth}"] = tokens[:, 0], tokens[:, 1:].mean(1)
            views[f"attended{depth}"] = np.einsum("rp,rpw->rw", weights, tokens[:, 1:])
    return views


def compare_pretrained_outputs() -> None:
    """Print the maximum difference between our encoder and transformers."""
    for spec in (DINOV2_SMALL, DINOV2_BASE):
        views = compute_reference_views(
            Dinov2Model.from_pretrained(spec.hub_name, revision=spec.revision), IMAGES
        )
        expected = np.stack([views[name] for name in spec.views], 1)
        difference = abs(load_encoder(spec, precision="float32").encode(IMAGES) - expected).max()
        print(f"{spec.hub_name}: max error {difference:.2g}, max value {abs(expected).max():.2g}")


def write_tiny_checkpoint() -> None:
    """Write the reference outputs, and the checkpoint if it does not exist."""
    # Never overwrite the checkpoint: the stored test models contain its SHA-256.
    if not OUTPUT_DIRECTORY.exists():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = Dinov2Model(Dinov2Config(**sizes, patch_size=14, image_size=14 * 21))
        for name, parameter in model.named_parameters():
            parameter.data += (0.02 if "projection" in name else 0.3) * torch.randn_like(parameter)
        model.save_pretrained(OUTPUT_DIRECTORY)
        np.save(OUTPUT_DIRECTORY / "expected.npy", compute_reference_views(model, IMAGES)["class2"])
    views = compute_reference_views(
        Dinov2Model.from_pretrained(OUTPUT_DIRECTORY),
        IMAGES[:, :SMALL_IMAGE_SIZE, :SMALL_IMAGE_SIZE],
    )
    np.savez(OUTPUT_DIRECTORY / f"views-{SMALL_IMAGE_SIZE}.npz", allow_pickle=False, **views)


if __name__ == "__main__":
    compare_pretrained_outputs() if "--real" in sys.argv else write_tiny_checkpoint()
