"""`predict --sort`, and the clustering of rejected images."""

import os
import shutil
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from nbrf_jax.data.image_directory.listing import find_images
from nbrf_jax.errors import InputError
from nbrf_jax.workflows import clustering
from nbrf_jax.workflows.clustering import UNCLUSTERED, cluster_embeddings
from nbrf_jax.workflows.sort import Sorter


def make_blobs(sizes, seed=0, spread=0.1):
    true_clusters = np.arange(len(sizes)).repeat(sizes)
    return np.random.default_rng(seed).normal(np.eye(32)[true_clusters], spread).astype(
        "f"
    ), true_clusters


def create_files(directory, count, name="{}.jpg"):
    paths = [Path(directory, name.format(index)) for index in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(path))
    return list(map(str, paths))


def read_tree(directory):
    paths = (x for x in Path(directory).rglob("[!.]*") if x.is_file())
    return {x.relative_to(directory).as_posix(): x.read_bytes() for x in paths}


def sort_files(paths, names=None, embeddings=None, directory="out", link=False):
    """If `embeddings` is given, every image is rejected."""
    sorter, count = Sorter(Path(directory), link), len(paths)
    rows = np.zeros((count, 1)) if embeddings is None else embeddings
    for batch in (slice(2), slice(2, None)):
        unknown = [embeddings is not None] * count
        sorter.add(paths[batch], (names or ["a"] * count)[batch], unknown[batch], rows[batch])
    return sorter.finish()


@pytest.mark.parametrize("sizes", [[5], [4, 3], [40], [30, 8], [9, 7, 5], [200, 60, 30, 12]])
def test_clustering_recovers_separated_blobs(sizes):
    embeddings, true_clusters = make_blobs(sizes)
    clusters = cluster_embeddings(embeddings)
    assert (clusters == true_clusters)[clusters != UNCLUSTERED].all() and np.mean(
        clusters == true_clusters
    ) > 0.9


@given(st.integers(6, 40), st.integers(0, 99), st.sampled_from([0.3, 0.6, 1.5]))
def test_clustering_cut_maximizes_modularity(count, seed, resolution):
    points = np.random.default_rng(seed).normal(size=(count, 4))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    adjacency = clustering._build_neighbor_graph(squareform(pdist(points)))
    modularity_matrix = adjacency - resolution * np.outer(adjacency.sum(0), adjacency.sum(0))
    cuts = hierarchy.cut_tree(hierarchy.linkage(points, "average")).T
    modularity, *others = (
        modularity_matrix[x[:, None] == x].sum()
        for x in (clustering._cut_dendrogram(points, resolution), *cuts)
    )
    assert modularity == pytest.approx(max(others))


def test_clustering_samples_large_inputs(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_SAMPLE_SIZE", 100)
    embeddings, true_clusters = make_blobs([50_000, 30_000, 20_000], spread=0.05)
    assert (cluster_embeddings(embeddings) == true_clusters).all()


@pytest.mark.parametrize("count", [0, 1, 2, 3, 50])
def test_clustering_handles_few_or_identical_rows(count):
    for value in (0, 1):
        clusters = cluster_embeddings(np.full((count, 4), value, "f"))
        assert clusters.tolist() == [0 if count > 2 else UNCLUSTERED] * count


UNSAFE_NAMES = [
    "..",
    ".",
    "../up",
    "/root",
    "a/b",
    "a\\b",
    "C:",
    "con",
    "NUL.txt",
    "com1",
    "x.",
    "x ",
    "x",
]
UNSAFE_NAMES += [
    "unknown",
    "Unknown",
    "a",
    "A",
    "é",
    "e\u0301",
    "长" * 300,
    "a\0b",
    ".git",
    "",
    "\udc80",
]


@settings(max_examples=10)
@given(st.lists(st.text(), min_size=1, max_size=5, unique=True))
@example(UNSAFE_NAMES)
def test_sort_gives_each_class_a_unique_safe_directory(names):
    with tempfile.TemporaryDirectory() as root:
        paths, out = create_files(Path(root, "in"), len(names)), Path(root, "out")
        sort_files(paths, names, directory=out)
        first = read_tree(out)
        sort_files(paths[::-1], names[::-1], directory=out)
        assert read_tree(out) == first and sorted(os.listdir(root)) == ["in", "out"]  # noqa: PTH208
    directories = {unicodedata.normalize("NFD", x.rpartition("/")[0]).casefold() for x in first}
    assert len(directories) == len(names) and not directories & {
        "unknown",
        "con",
        "nul.txt",
        "com1",
    }
    for directory in directories:
        assert not set(directory) & set('/\\:*?"<>|') and directory.strip(". ") == directory


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("is_unknown", [False, True])
def test_sort_keeps_colliding_filenames_and_is_idempotent(link, is_unknown):
    paths = create_files("in", 12, "{}/photo.jpg")
    embeddings = make_blobs([7, 5])[0] if is_unknown else None
    before = read_tree("in")
    sort_files(paths, None, embeddings, link=link)
    first = read_tree("out")
    assert sorted(first.values()) == sorted(before.values())
    assert all(Path("out", name).is_symlink() == link for name in first)
    assert "already present: 12 images" in sort_files(paths, None, embeddings, link=link)
    assert read_tree("out") == first and read_tree("in") == before


def test_sort_does_not_overwrite_files_or_follow_symlinks():
    paths = create_files("in", 2)
    sort_files(paths)
    Path("out/a/0.jpg").write_text("edited")
    Path("out/a/1.jpg").unlink()
    Path("out/a/1.jpg").symlink_to(Path("elsewhere").resolve())
    sort_files(paths)
    assert sorted(read_tree("out").values()) == sorted([b"edited", *read_tree("in").values()])
    assert not Path("elsewhere").exists()


def test_sort_numbers_new_clusters_after_existing_ones():
    summary = sort_files(create_files("monday", 12), None, make_blobs([7, 4, 1])[0])
    assert "group-01 (7), group-02 (4), ungrouped (1)" in summary
    sort_files(create_files("tuesday", 5), None, make_blobs([5])[0])
    assert sorted(read_tree("out/unknown/group-03").values()) == sorted(
        read_tree("tuesday").values()
    )


def test_sort_output_is_ignored_as_data_until_clusters_are_renamed():
    paths = create_files("data/cat", 14)
    sort_files(paths[:2], directory="data/out")
    sort_files(paths[2:], None, make_blobs([7, 5])[0], directory="data/out")
    assert len(list(find_images(Path("data")))) == 14
    assert len(list(find_images(Path("data/out")))) == 2
    Path("data/out/unknown/group-02").rename("data/out/unknown/dog")
    assert {Path(x).parent.name for x in find_images(Path("data/out/unknown"))} == {"dog"}
    shutil.move("data/out/unknown/dog", "data")
    assert len(list(find_images(Path("data")))) == 19


def test_sort_rejects_unrelated_directory_and_array_rows():
    create_files("data/cat", 1)
    for existing_path in ("data", "data/cat/0.jpg"):
        with pytest.raises(InputError, match="new or empty directory"):
            Sorter(Path(existing_path), False)
    with pytest.raises(InputError, match=r"got rows.npy\[0\]"):
        sort_files(["rows.npy[0]"])
    assert not Path("out").exists()
