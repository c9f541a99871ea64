#!/usr/bin/env python3
"""The speed baseline: NBRF training and prediction in tuned PyTorch.

All heads are one matrix product, pooling precedes the activation, tensors are channels-last, noise
is batched, feature-space noise gets no gradient, and Adam is fused. Each task has several execution
modes, and the fastest is reported. `nbrf bench step --peer` interleaves them with nbrf_jax. As a
script, this prints step times as JSON:

    python peers/torch_peer.py NBRF2-SF NBRF-TI    # default: all fourteen variants

Use it for timing only: its noise and loss weights only approximate the method.
"""

import argparse
import json
import math
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

EXAMPLE_COUNT = 5000
BLEND_SOURCE_COUNT = 3  # examples averaged into one noise sample
CPU_PREDICTION_CHUNK_SIZE = 250  # keeps the activations in the CPU cache
WARMUP_COUNT = 3
VARIANTS = ["CNN-FF", "RF"] + [
    f"{head}-{noise}{space}" for head in ("NBRF2", "NBRF") for noise in "STB" for space in "FI"
]
# PyTorch's dense layer uses BLAS and its convolution uses oneDNN. The faster depends on the CPU.
MODES = {"cpu": ("blas", "onednn"), "cuda": ("eager", "graph", "compiled graph")}


class Workload(NamedTuple):
    """A variant and a problem size, with the fields of `nbrf_jax.benchmarks.network.Workload`."""

    variant: str
    batch: int = 100
    shape: tuple[int, ...] = (28, 28, 1)
    classes: int = 10
    hidden: int = 500
    backbone: str = "lenet"  # or "separable"


def _distort_images(images: Tensor) -> Tensor:
    """Rotate, shift and flip each image at random, in one resampling."""
    angle, dx, dy, flip = torch.rand(4, len(images), device=images.device)
    cos, sin = torch.cos(2 * math.pi * angle), torch.sin(2 * math.pi * angle)
    sign = torch.sign(flip - 0.5)
    entries = [cos * sign, -sin, 0.6 * (dx - 0.5), sin * sign, cos, 0.6 * (dy - 0.5)]
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(images.shape), False)
    return F.grid_sample(images, grid, mode="nearest", align_corners=False)


class _DenseWithNoise(torch.autograd.Function):
    """A dense layer over example and noise rows, with an input gradient for the examples only."""

    @staticmethod
    def forward(
        ctx: Any, examples: Tensor, noise: Tensor, weight: Tensor, bias: Tensor, use_onednn: bool
    ) -> Tensor:
        rows = torch.cat([examples, noise])
        ctx.save_for_backward(rows, weight)
        ctx.example_count, ctx.use_onednn = len(examples), use_onednn
        return _apply_dense(rows, weight, bias, use_onednn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        input_gradient = _apply_dense(gradient[: ctx.example_count], weight.T, None, ctx.use_onednn)
        weight_gradient = _apply_dense(gradient.T, rows.T, None, ctx.use_onednn)
        return input_gradient, None, weight_gradient, gradient.sum(0), None


def _apply_dense(rows: Tensor, weight: Tensor, bias: Tensor | None, use_onednn: bool) -> Tensor:
    if use_onednn:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def _make_lenet_layers(channels: int) -> list[nn.Module]:
    return [
        layer
        for in_channels, out_channels in ((channels, 20), (20, 50))
        for layer in (nn.Conv2d(in_channels, out_channels, 5), nn.MaxPool2d(2), nn.LeakyReLU())
    ]


def _make_separable_layers(channels: int, image_size: int) -> list[nn.Module]:
    stem = [(32, True)] * max(1, (image_size // 12).bit_length() - 1)
    layers: list[nn.Module] = []
    for out_channels, has_pooling in (*stem, (64, True), (128, False), (128, True), (256, False)):
        kernel_size = 1 if layers else 3
        if layers:
            layers.append(nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False))
        layers.append(nn.Conv2d(channels, out_channels, kernel_size, padding="same", bias=False))
        if has_pooling and image_size >= 4:
            layers.append(nn.MaxPool2d(2))
            image_size //= 2
        layers += [nn.ReLU(inplace=True), nn.BatchNorm2d(out_channels)]
        channels = out_channels
    return [*layers, nn.AdaptiveAvgPool2d(1)]


class Network(nn.Module):
    """The backbone and heads of a `workload`, for one execution `mode`."""

    def __init__(self, workload: Workload, mode: str) -> None:
        super().__init__()
        self.workload, self.use_onednn = workload, mode == "onednn"
        self.head_type, _, suffix = workload.variant.partition("-")
        has_noise = self.head_type.startswith("NBRF")
        self.noise_type, self.noise_space = tuple(suffix) if has_noise else ("", "")
        self.output_count = {"CNN": workload.classes, "NBRF": 3}.get(self.head_type, 2)
        height, width, channels = workload.shape
        is_lenet = workload.backbone == "lenet"
        self.norm = nn.BatchNorm2d(channels, affine=is_lenet)
        if is_lenet:
            self.backbone = nn.Sequential(*_make_lenet_layers(channels))
        else:
            self.backbone = nn.Sequential(*_make_separable_layers(channels, min(height, width)))
        feature_count = self.backbone(torch.zeros(2, channels, height, width))[0].numel()
        self.hidden = nn.Linear(feature_count, workload.classes * workload.hidden)
        self.dropout = nn.Identity() if is_lenet else nn.Dropout(0.5)
        if mode == "compiled":
            # `Module.compile` would skip PyTorch's built-in modules, such as Sequential.
            self._embed = torch.compile(self._embed)  # type: ignore[method-assign]
        if mode == "compiled graph":
            for name in ("forward", "predict"):
                setattr(self, name, torch.compile(getattr(self, name), dynamic=False))
        kernel_shape = (workload.classes, workload.hidden, self.output_count)
        self.kernel = nn.Parameter(0.04 * torch.randn(kernel_shape))
        self.bias = nn.Parameter(torch.zeros(workload.classes, self.output_count))

    def _embed(self, images: Tensor) -> Tensor:
        normalized = self.norm(images).contiguous(memory_format=torch.channels_last)
        return self.backbone(normalized).permute(0, 2, 3, 1).flatten(1)

    def _compute_logits(self, features: Tensor, noise: Tensor) -> Tensor:
        hidden = _DenseWithNoise.apply(
            features, noise, self.hidden.weight, self.hidden.bias, self.use_onednn
        )
        hidden = self.dropout(F.leaky_relu(hidden))
        hidden = hidden.view(-1, self.workload.classes, self.workload.hidden)
        return torch.einsum("bch,chk->bck", hidden, self.kernel) + self.bias

    def _generate_noise(self, pool: Tensor) -> Tensor:
        if self.noise_type == "S":
            return torch.randn_like(pool) * pool.std() + pool.mean()
        indices = torch.randint(len(pool), (len(pool), BLEND_SOURCE_COUNT), device=pool.device)
        return pool[indices].mean(1)

    def forward(self, images: Tensor, labels: Tensor, noise_sources: Tensor) -> Tensor:
        """Return the loss. `images` and `noise_sources` are [batch, channels, height, width]."""
        is_distorted = self.noise_type == "T"
        pool = _distort_images(noise_sources) if is_distorted else images
        features = self._embed(
            torch.cat([images, self._generate_noise(pool)]) if self.noise_space == "I" else images
        )
        with torch.no_grad():
            noise = features[:0]
            if self.noise_space == "F":
                noise = self._generate_noise(self._embed(pool) if is_distorted else features)
        logits = self._compute_logits(features, noise)
        if self.head_type == "CNN":
            return F.cross_entropy(logits.sum(1), labels)
        classes = torch.arange(self.workload.classes, device=labels.device)
        targets = (labels[:, None] != classes).long()
        targets = F.pad(targets, (0, 0, 0, len(logits) - len(labels)), value=self.output_count - 1)
        losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return (losses * torch.where(targets == 0, 1.0, 0.1)).sum() / len(labels)

    def predict(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top log score and its class, for uint8 [batch, height, width, channels]."""
        features = self._embed(pixels.permute(0, 3, 1, 2) / 255)
        logits = self._compute_logits(features, features[:0])
        if self.head_type == "CNN":
            return logits.sum(1).log_softmax(1).max(1)
        log_probs = logits.log_softmax(2)
        return (log_probs[..., 0] + torch.log1p(-log_probs[..., 1:].exp()).sum(2)).max(1)


def _capture_cuda_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    """Return `function` as one CUDA graph, whose replays overwrite the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_COUNT):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _make_step(network: Network, mode: str, device: str, precision: str) -> Callable[[], Any]:
    workload = network.workload
    adam = torch.optim.Adam(network.parameters(), 1e-3, fused=True, capturable="graph" in mode)
    images = torch.rand(EXAMPLE_COUNT, workload.shape[2], *workload.shape[:2], device=device)
    labels = torch.randint(workload.classes, (EXAMPLE_COUNT,), device=device)

    def train_step() -> None:
        indices, noise_indices = torch.randint(EXAMPLE_COUNT, (2, workload.batch), device=device)
        adam.zero_grad()
        with torch.autocast(device, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
            loss = network(images[indices], labels[indices], images[noise_indices])
        loss.backward()
        adam.step()

    return _capture_cuda_graph(train_step) if "graph" in mode else train_step


def _make_predict(network: Network, mode: str, device: str, precision: str) -> Callable[[], Any]:
    workload = network.eval().workload
    pixels = np.random.default_rng(0).integers(0, 256, (workload.batch, *workload.shape), np.uint8)
    input_buffer = torch.from_numpy(pixels).to(device, copy=True)
    chunks = input_buffer.split(CPU_PREDICTION_CHUNK_SIZE if device == "cpu" else workload.batch)

    def predict_chunks() -> list[Tensor]:
        with torch.inference_mode():
            return [torch.cat(x) for x in zip(*map(network.predict, chunks), strict=True)]

    predict_buffer = _capture_cuda_graph(predict_chunks) if "graph" in mode else predict_chunks

    def predict() -> Any:
        input_buffer.copy_(torch.from_numpy(pixels))
        log_scores, class_indices = (x.cpu().numpy() for x in predict_buffer())
        return class_indices, log_scores, log_scores <= math.log(0.9)

    return predict


def make_runners(
    task: str, workload: Workload, device: str, precision: str, seed_count: int = 1
) -> dict[str, Callable[[int], None]]:
    """Return, for each execution mode, a function that repeats the task and awaits the device.

    Args:
        task: "step" or "predict".
        workload: The variant and size.
        device: "cpu" or "cuda".
        precision: "default", "float32" (which disables TF32) or "bfloat16".
        seed_count: Number of networks in each repeat. On a GPU they run in concurrent streams.
    """
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    torch.compiler.reset()  # every network is compiled separately, and Dynamo limits recompilations

    def make_runner(mode: str) -> Callable[[int], None]:
        make_function = {"step": _make_step, "predict": _make_predict}[task]
        replicas = []
        for _ in range(seed_count):
            network = Network(workload, mode).to(device, memory_format=torch.channels_last)
            is_concurrent = device == "cuda" and seed_count > 1
            stream = torch.cuda.stream(torch.cuda.Stream()) if is_concurrent else nullcontext()
            replicas.append((make_function(network, mode, device, precision), stream))

        def run(repeat_count: int) -> None:
            for function, stream in replicas * repeat_count:
                with stream:
                    function()
            if device == "cuda":
                torch.cuda.synchronize()

        return run

    has_onednn = torch.backends.mkldnn.is_available() and precision != "bfloat16"
    # Elementwise operations dominate the separable backbone's time, and a compiler can fuse them.
    should_compile = workload.backbone == "separable" and task == "step" and shutil.which("c++")
    modes = MODES[device] + (("compiled",) if should_compile and device == "cpu" else ())
    return {mode: make_runner(mode) for mode in modes if mode != "onednn" or has_onednn}


def _measure_median_ms(run: Callable[[int], None], repeat_count: int) -> float:
    durations = []
    for _ in range(WARMUP_COUNT + repeat_count):
        start = time.perf_counter()
        run(1)
        durations.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(durations[WARMUP_COUNT:]), 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--device", default="cpu", choices=MODES)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"variants must be among {', '.join(VARIANTS)}, got {sorted(unknown)}")
    step_ms = {
        variant: {
            mode: _measure_median_ms(run, options.repeats)
            for mode, run in make_runners(
                "step", Workload(variant), options.device, "default"
            ).items()
        }
        for variant in options.variants
    }
    print(json.dumps({"step_ms": step_ms}))


if __name__ == "__main__":
    main()
