"""Helpers that write image datasets from path patterns, and check how they are read."""

import io
import os
from pathlib import Path

from PIL import Image

from nbrf_jax.data.sources import read_dataset

CLASSES = ("ant", "bee", "fly")
Image.new("L", (2, 2)).save(_buffer := io.BytesIO(), "PNG")
PNG = _buffer.getvalue()


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_images(pattern, classes=CLASSES, count=6, root="set"):
    """Write `count` distinct files, and return their labels by path.

    In `pattern`, {c} is the class name, {k} the class index and {i} the file index.
    """
    labels = {}
    for index in range(count):
        class_index = index % len(classes)
        path = Path(root, pattern.format(c=classes[class_index], k=class_index, i=index))
        write_file(path, PNG + str(path).encode())
        labels[path.as_posix()] = classes[class_index]
    return labels


def write_table(path, header, row_pattern, labels, root="set"):
    """Write one row per entry of `labels`.

    `row_pattern` has the fields of `write_images`, and {path}, {name}, {stem} and {one_hot}.
    """
    classes, lines = sorted(set(labels.values())), [header] if header else []
    for index, (image_path, label) in enumerate(labels.items()):
        file = Path(image_path).relative_to(root)
        one_hot = ",".join(str(int(label == name)) for name in classes)
        fields = {"path": file.as_posix(), "name": file.name, "stem": file.stem, "one_hot": one_hot}
        lines.append(row_pattern.format(c=label, k=classes.index(label), i=index, **fields))
    write_file(Path(root, path), "\n".join(lines) + "\n")


def encode_labels(labels):
    """Replace each class name in `labels` with its index."""
    classes = sorted(set(labels.values()))
    return {path: classes.index(label) for path, label in labels.items()}


def assert_dataset(train, test=None, source="set", notes=(), **options):
    """Assert that `source` has exactly these labels by path, and reports each of `notes`."""
    dataset = read_dataset(str(source), **options)
    for split, expected in ((dataset.train, train), (dataset.test, test)):
        paths = [Path(os.path.relpath(path)).as_posix() for path in split.inputs] if split else []
        actual = sorted(zip(paths, split.labels.tolist(), strict=True)) if split else []
        assert actual == sorted((expected or {}).items())
    for note in notes:
        assert note in " ".join(dataset.notes)
    return dataset
