"""Inject label noise, near-duplicates and outliers into photo datasets, and measure detection.

Each dataset is a directory of class directories of JPEG files, and is never modified.
"""

import csv
import io
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy import ndarray
from numpy.random import Generator
from PIL import Image, ImageEnhance

import nbrf_jax
from nbrf_jax.data.duplicates import compute_signatures, find_groups
from nbrf_jax.data.image_directory.listing import find_images
from nbrf_jax.data.images import open_image, read_images
from nbrf_jax.encoders.pretrained import load_encoder
from nbrf_jax.text_tables import format_table
from scripts import commands

LABEL_NOISE_RATE, DUPLICATE_COUNT, OUTLIERS_PER_DATASET, SEED_COUNT = 0.05, 40, 2, 3
Transform = Callable[[Image.Image, Generator], Image.Image]


def downscale_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Resize `image` to 40-80% of its size."""
    scale = rng.uniform(0.4, 0.8)
    return image.resize((round(scale * image.width), round(scale * image.height)))


def transpose_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Mirror `image`, rotate it by a multiple of 90 degrees, or both."""
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def jitter_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Simulate the next frame of a burst: shift `image` and vary its brightness by up to 5%."""
    rotated = image.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC)
    return _vary_brightness(_crop_randomly(rotated, 0.95, rng), 0.05, rng)


def augment_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Transpose `image`, crop up to 20%, rotate by up to 15 degrees, and vary its brightness."""
    image = transpose_image(image, rng) if rng.random() < 7 / 8 else image
    image = _crop_randomly(image, rng.uniform(0.8, 1), rng)
    return _vary_brightness(image.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC), 0.2, rng)


def _crop_randomly(image: Image.Image, fraction: float, rng: Generator) -> Image.Image:
    left, top = rng.uniform(0, 1 - fraction, 2) * image.size
    box = (left, top, left + fraction * image.width, top + fraction * image.height)
    return image.resize(image.size, box=box)


def _vary_brightness(image: Image.Image, max_change: float, rng: Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(rng.uniform(1 - max_change, 1 + max_change))


# (number of originals, duplicates per original) for each transform.
TRANSFORMS: dict[Transform, tuple[int, int]] = {
    downscale_image: (30, 1),
    transpose_image: (12, 1),
    jitter_image: (12, 1),
    augment_image: (12, 3),
}


def make_duplicate(image: Image.Image, transform: Transform, rng: Generator) -> Image.Image:
    """Apply `transform` to `image`, and re-encode it as JPEG at a quality from 50 to 90."""
    transform(image, rng).save(buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 91)))
    return Image.open(buffer)


def measure_duplicates(directories: list[Path], use_encoder: bool, seed: int) -> str:
    """Tabulate the recall of the near-duplicate search for each transform.

    Args:
        directories: The datasets.
        use_encoder: Whether the search also uses DINOv2 features, as training on photos does.
        seed: The seed of the injected duplicates.
    """
    encoder, rows = load_encoder() if use_encoder else None, []
    for directory in directories:
        paths, rng = list(find_images(directory)), np.random.default_rng(seed)
        unused_indices = iter(rng.permutation(len(paths)))
        injected = [
            (transform, index)
            for transform, (original_count, repeat_count) in TRANSFORMS.items()
            for index in np.repeat(
                [next(unused_indices) for _ in range(original_count)], repeat_count
            )
        ]
        duplicates = [make_duplicate(open_image(paths[i]), x, rng) for x, i in injected]
        images = read_images([*paths, *duplicates], (224, 224, 3), use_draft_decoding=True)[0]
        signatures = compute_signatures(images)
        features = encoder.pool_features(encoder.encode(images)) if encoder else None
        start_time = time.process_time()
        groups = find_groups(signatures, features)
        seconds = time.process_time() - start_time
        detected = Counter(
            transform
            for (transform, index), group in zip(injected, groups[len(paths) :], strict=True)
            if group == groups[index]
        )
        recalls = (f"{detected[x]} of {np.prod(counts)}" for x, counts in TRANSFORMS.items())
        other_pair_count = len(paths) - len(set(groups[: len(paths)]))
        rows.append((directory.name, *recalls, other_pair_count, f"{seconds:.2f}"))
    titles = (transform.__name__.removesuffix("_image") for transform in TRANSFORMS)
    return format_table(("dataset", *titles, "other pairs", "CPU seconds"), rows)


def _corrupt_labels(labels: ndarray, rng: Generator) -> ndarray:
    classes, class_indices = np.unique(labels, return_inverse=True)
    indices = rng.permutation(len(labels))[: round(LABEL_NOISE_RATE * len(labels))]
    class_indices[indices] += rng.integers(1, len(classes), len(indices))
    return classes[class_indices % len(classes)]


def _measure_label_recall(paths: list[Path], seed: int) -> float:
    """The fraction of the k corrupted labels that are among the first k `label` findings."""
    labels = np.array([path.parent.name for path in paths])
    noisy_labels = _corrupt_labels(labels, np.random.default_rng(seed))
    is_corrupted = noisy_labels != labels
    indices = [x.row for x in nbrf_jax.audit(paths, noisy_labels) if x.kind == "label"]
    return float(is_corrupted[indices[: is_corrupted.sum()]].sum() / is_corrupted.sum())


def _measure_image_recall(paths: list[Path], outliers: list[Path]) -> tuple[float, float]:
    """The recall of injected duplicates and of `outliers`, in a temporary copy of the dataset."""
    rng, injected_pairs = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        targets = [directory / path.parent.name / path.name for path in paths]
        for path, target in zip(paths, targets, strict=True):
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        for index in rng.permutation(len(paths))[:DUPLICATE_COUNT]:
            original, scale = targets[index], rng.uniform(0.4, 0.9)
            image, duplicate = (
                open_image(original),
                original.with_stem(f"{original.stem}-planted"),
            )
            size = round(scale * image.width), round(scale * image.height)
            quality = int(rng.integers(40, 86))
            image.resize(size, Image.Resampling.LANCZOS).save(duplicate, quality=quality)
            injected_pairs.append({str(original), str(duplicate)})
        injected_outliers = [
            str(
                shutil.copyfile(
                    outliers[number], targets[index].with_name(f"stranger-{number}.jpg")
                )
            )
            for number, index in enumerate(rng.integers(len(paths), size=len(outliers)))
        ]
        findings = nbrf_jax.audit(directory)
    detected_pairs = [{x.path, x.other} for x in findings if x.kind in ("duplicate", "leak")]
    detected_outliers = {x.path for x in findings if x.kind == "outlier"}
    return (
        fmean(pair in detected_pairs for pair in injected_pairs),
        fmean([path in detected_outliers for path in injected_outliers] or [np.nan]),
    )


def measure_audit(directories: list[Path]) -> str:
    """Tabulate the audit's recall on `directories`, and its findings on the unmodified data."""
    paths_by_dataset = {x: sorted(x.glob("*/*.jpg")) for x in directories}
    rng, rows, recalls = np.random.default_rng(0), [], []
    finding_types = ("label", "duplicate", "outlier")
    for directory, paths in paths_by_dataset.items():
        outliers = [
            other_paths[index]
            for other_paths in paths_by_dataset.values()
            if other_paths is not paths
            for index in rng.permutation(len(other_paths))[:OUTLIERS_PER_DATASET]
        ]
        label_recall = fmean(_measure_label_recall(paths, seed) for seed in range(SEED_COUNT))
        recalls.append((label_recall, *_measure_image_recall(paths, outliers)))
        counts = Counter(finding.kind for finding in nbrf_jax.audit(directory))
        percentages = (f"{recall:.1%}" for recall in recalls[-1])
        rows.append((directory.name, *percentages, *(counts[x] for x in finding_types)))
    rows.append(("mean", *(f"{recall:.1%}" for recall in np.mean(recalls, 0)), "", "", ""))
    header = ("dataset", "label noise", "duplicates", "outliers")
    return format_table((*header, *(f"`{name}`" for name in finding_types)), rows)


def time_audit_command(row_count: int) -> str:
    """Time `audit` on `row_count` vectors of 64 features, with label noise and 100 duplicates."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=row_count)
    features = rng.normal(rng.normal(size=(10, 64))[labels]).astype(np.float32)
    features[-100:], labels[-100:] = features[:100], labels[:100]
    noisy_labels = _corrupt_labels(labels, rng)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.npz").resolve()
        np.savez(path, images=features, labels=noisy_labels)
        result = commands.run_command("audit", path)
    findings = list(csv.DictReader(result.output.splitlines()))
    corrupted = {f"{path}[{index}]" for index in np.flatnonzero(noisy_labels != labels)}
    top_findings = [x["path"] for x in findings if x["kind"] == "label"][: len(corrupted)]
    return (
        f"{row_count:,} rows: {result.seconds:.0f} s, {result.peak_megabytes:,} MB, "
        f"label noise recall {len(corrupted & set(top_findings)) / len(corrupted):.1%}, "
        f"findings {dict(Counter(x['kind'] for x in findings))}"
    )
