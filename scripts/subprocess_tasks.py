"""Tasks that `bin/measure` runs in a child process. Each returns a JSON-serialisable value.

A child's peak memory starts from its parent's, and a GPU's memory is held until exit, so the
measuring process itself loads no dataset and no model.
"""

import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
from numpy import ndarray
from PIL import Image

import nbrf_jax
from nbrf_jax import heads
from nbrf_jax.benchmarks.timing import make_blocking_case, measure_seconds, time_benchmarks
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.data.summary import summarise
from nbrf_jax.evaluation.metrics import compute_auroc
from nbrf_jax.evaluation.test_set import read_ood_sets, select_test_set
from nbrf_jax.training.assembly import make_learner
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.observer import Observer


def time_epoch_stages(output_path: str) -> dict[str, float]:
    """Time one epoch's steps and validation on random images, which are saved to `output_path`."""
    train_count, batch_size, shape = 54_000, 100, (28, 28, 1)
    images = np.random.default_rng(0).integers(0, 256, (60_000, *shape), np.uint8)
    labels = np.arange(len(images)) % 10
    test_images, test_labels = 255 - images[:100], labels[:100]
    np.savez(
        output_path, images=images, labels=labels, test_images=test_images, test_labels=test_labels
    )
    learner = make_learner(nbrf_jax.Config("NBRF2-SF"), shape, 10, train_count)
    loop = DeviceLoop(learner, batch_size, images, labels)
    state = loop.init(0, summarise(images, labels))
    indices = np.arange(len(images), dtype=np.int32)
    train_indices, validation_indices = jax.device_put(np.split(indices, [train_count]))

    def run_steps() -> None:
        nonlocal state
        result = loop.train(
            0, state, MetricAccumulator.create(), train_indices, train_count // batch_size
        )
        state, _ = jax.block_until_ready(result)

    def run_validation() -> None:
        jax.block_until_ready(loop.evaluate(0, state, validation_indices, train_indices))

    stages = {"steps_seconds": run_steps, "validation_seconds": run_validation}
    return {
        key: round(median(measure_seconds(stage) for _ in range(3)), 2)
        for key, stage in stages.items()
    }


def time_predictions(dataset: str, model_paths: dict[str, str]) -> Any:
    """Time `predict` on the test images of `dataset`, interleaving the named models."""
    images = read_dataset(dataset).splits[-1].inputs
    cases = {
        name: make_blocking_case(partial(nbrf_jax.load(path).predict, images))
        for name, path in model_paths.items()
    }
    return time_benchmarks(cases, 15)


def write_digit_arrays(output_path: str, count: int) -> None:
    """Write an .npz file of `count` training digits and 1,000 test digits."""
    images, labels = _generate_digits(count + 1000)
    np.savez(
        output_path,
        images=images[:count],
        labels=labels[:count],
        test_images=images[count:],
        test_labels=labels[count:],
    )


def time_png_decoding(output_directory: str, count: int) -> float:
    """Write `count` PNG digits to `output_directory`, and time Pillow's decoding, in seconds."""
    Path(output_directory).mkdir()
    paths = [f"{output_directory}/{index}.png" for index in range(count)]
    for path, pixels in zip(paths, _generate_digits(count)[0], strict=True):
        Image.fromarray(pixels).save(path)
    start_time = time.perf_counter()
    for path in paths:
        with Image.open(path) as image:
            np.asarray(image)
    return round(time.perf_counter() - start_time, 2)


def _generate_digits(count: int) -> tuple[ndarray, ndarray]:
    """Resample the packaged digits, randomising eight border pixels so that none is a duplicate."""
    images, labels = read_dataset("sample").merge_splits()
    assert labels is not None
    rng = np.random.default_rng(0)
    indices = rng.integers(0, len(images), count)
    digits = images[indices]
    digits[:, 0, 10:18] = rng.integers(0, 32, (count, 8))
    return digits, labels[indices]


def evaluate_score_terms(model_path: str, dataset: str, ood_sources: list[str]) -> dict[str, Any]:
    """Compute the AUROC of NBRF-PI's truncated scores against each of `ood_sources`."""
    model = nbrf_jax.load(model_path)
    ood_sets = read_ood_sets(model.stage, ood_sources, Observer())
    test_set = select_test_set(model, read_dataset(dataset), ood_sets, Observer())

    def compute_scores(inputs: ndarray) -> dict[str, ndarray]:
        logits = model.compute_activations(inputs).outputs
        return {
            "no distance in the score": np.max(heads.noise_aware_score(logits), 1),
            "the paper's score": np.max(heads.score(logits), 1),
        }

    ood_scores = {name: compute_scores(x.inputs) for name, x in test_set.ood_sets.items()}
    return {
        ablation: {
            name: {"auroc": compute_auroc(scores, x[ablation])} for name, x in ood_scores.items()
        }
        for ablation, scores in compute_scores(test_set.known.inputs).items()
    }


def evaluate_domain_routing(model_path: str, single_domain_path: str) -> dict[str, Any]:
    """Measure how often a multi-domain model selects the domain of each test image.

    Args:
        model_path: A model whose domains are named after their datasets.
        single_domain_path: The same model before any domain was added.
    """
    domains, metrics = nbrf_jax.load_domains(model_path), {}
    for name in domains:
        images, labels = read_dataset(name, test_only=True).splits[-1]
        prediction = domains.predict(images)
        is_routed = prediction.domain == name
        metrics[name] = {
            "images": len(images),
            "domain_right": is_routed.mean(),
            "domain_and_class_right": (is_routed & (prediction.best_class == labels)).mean(),
        }
    models = (nbrf_jax.load(single_domain_path), domains.first)
    is_unchanged = np.array_equal(*(model.predict(images).score for model in models))
    return {"domains": metrics, "first_is_unchanged": is_unchanged}


def draw_example_predictions(model_path: str, output_path: str) -> None:
    """Plot a digit model's predictions for a seeded random draw from both packaged test sets."""
    from matplotlib.figure import Figure

    model, rng, column_count = nbrf_jax.load(model_path), np.random.default_rng(0), 10
    titles = {
        "sample": "MNIST test digits (known classes)",
        "fashion_sample": "Fashion-MNIST (out-of-distribution, never seen in training)",
    }
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    rows = figure.subfigures(2, 1, squeeze=False)[:, 0]
    for row, (source, title) in zip(rows, titles.items(), strict=True):
        images = rng.choice(read_dataset(source).splits[-1].inputs, column_count, replace=False)
        prediction = model.predict(images)
        row.suptitle(title, x=0.005, ha="left", fontsize=11)
        for index, axes in enumerate(row.subplots(1, column_count)):
            is_unknown = prediction.unknown[index]
            label = "unknown" if is_unknown else prediction.best_class[index]
            axes.imshow(images[index].squeeze(), cmap="gray_r")
            axes.set(xticks=[], yticks=[])
            color = "#b3261e" if is_unknown else "#14532d"
            axes.set_xlabel(f"{label}\n{prediction.score[index]:.3f}", color=color)
    figure.savefig(output_path, dpi=110)
