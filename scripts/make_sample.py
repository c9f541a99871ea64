"""Subsample the packaged data sets from the full ones: python -m scripts.make_sample"""

import numpy as np
from numpy import ndarray

from nbrf_jax.data.dataset import Split
from nbrf_jax.data.sources import SAMPLE_DIRECTORY, SAMPLES, read_dataset

COUNTS_PER_CLASS = {"sample": {"train": 500, "test": 100}, "fashion_sample": {"test": 100}}


def sample_balanced(split: Split, count_per_class: int) -> tuple[ndarray, ndarray]:
    """Return the images and labels of a seeded random subset, with `count_per_class` per class."""
    assert split.labels is not None
    rng = np.random.default_rng(0)
    class_indices = [np.flatnonzero(split.labels == label) for label in np.unique(split.labels)]
    indices = np.sort(np.concatenate([rng.permutation(x)[:count_per_class] for x in class_indices]))
    return split.inputs[indices], split.labels[indices]


def main() -> None:
    for name, counts in COUNTS_PER_CLASS.items():
        dataset = read_dataset(SAMPLES[name])
        arrays: dict[str, ndarray] = {}
        for split, count_per_class in counts.items():
            images, labels = sample_balanced(getattr(dataset, split), count_per_class)
            arrays |= {f"{split}_images": images, f"{split}_labels": labels}
        np.savez_compressed(SAMPLE_DIRECTORY / f"{name}.npz", allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
