"""Sorting of predicted images into one directory per class, and of rejected ones by cluster."""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray

from nbrf_jax.data.image_directory.listing import OUTPUT_MARKER, SYSTEM_DIRECTORIES
from nbrf_jax.data.messages import format_count
from nbrf_jax.errors import InputError, escape_control_characters

UNKNOWN_DIRECTORY, UNCLUSTERED_DIRECTORY = "unknown", "ungrouped"
MAX_NAME_LENGTH = 48  # characters of up to 4 bytes each, within the usual limit of 255 bytes
MAX_SUMMARY_CLUSTERS = 10
_CLUSTER_PATTERN = re.compile(r"group-(\d+)")
# Names that some operating system rejects, hides, trims, or treats as a path or a device.
_UNSAFE_NAME_PATTERN = re.compile(
    r'[<>:"/\\|?*]|^[. ]|[. ]$|^$|^(con|prn|aux|nul|com\w|lpt\w|conin\$|conout\$) *(\.|$)', re.I
)


class Sorter:
    """Copies or links images into a directory tree. No file is overwritten or moved.

    Args:
        output_directory: must be new, empty, or the output of an earlier `Sorter`.
        use_symlinks: whether to create symbolic links instead of copies.
    """

    def __init__(self, output_directory: Path, use_symlinks: bool) -> None:
        existing_names = [path.name for path in output_directory.glob("[!.]*")]
        is_earlier_output = (output_directory / OUTPUT_MARKER).exists()
        if output_directory.is_file() or (existing_names and not is_earlier_output):
            raise InputError(
                f"{output_directory} has contents that are not from an earlier sort; sort into a "
                "new or empty directory"
            )
        self._directory, self._use_symlinks = output_directory, use_symlinks
        self._directory_names = {_fold_case(x): x for x in (*existing_names, UNKNOWN_DIRECTORY)}
        self._rejected_paths: list[Path] = []
        self._embedding_file: IO[bytes] | None = None  # of rejected images; on disk to bound memory
        self._accepted_count = self._skipped_count = 0

    def add(
        self,
        paths: Sequence[str],
        class_names: Sequence[str],
        is_rejected: Sequence[bool],
        embeddings: ndarray,
    ) -> None:
        """Write the accepted images of a batch, and queue the rejected ones for `finish`.

        Args:
            paths: [count], image files.
            class_names: [count], the best class of each.
            is_rejected: [count].
            embeddings: [count, size].
        """
        if invalid_paths := [path for path in paths if not Path(path).is_file()]:
            raise InputError(
                f"only image files can be sorted, got {invalid_paths[0]}; omit arrays and tables"
            )
        _create_marked_directory(self._directory)
        for index, (path, name) in enumerate(zip(map(Path, paths), class_names, strict=True)):
            if is_rejected[index]:
                if self._embedding_file is None:
                    self._embedding_file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
                self._embedding_file.write(np.asarray(embeddings[index], np.float32).tobytes())
                self._rejected_paths.append(path)
            else:
                self._accepted_count += 1
                self._write_image(path, self._get_class_directory(name))

    def finish(self) -> str:
        """Cluster and write the rejected images, and return a summary of the output."""
        cluster_sizes = self._write_clusters()
        lines = [
            f"Sorted into {self._directory}: "
            f"{format_count(self._accepted_count, 'image')} of known "
            f"classes, and {len(self._rejected_paths):,} unknown."
        ]
        if self._skipped_count:
            lines.append(
                f"Skipped as already present: {format_count(self._skipped_count, 'image')}."
            )
        if cluster_sizes:
            largest = cluster_sizes.most_common(MAX_SUMMARY_CLUSTERS)
            listing = ", ".join(f"{name} ({size:,})" for name, size in largest)
            ellipsis = " ..." if len(cluster_sizes) > len(largest) else ""
            lines.append(f"In {self._directory / UNKNOWN_DIRECTORY}: {listing}{ellipsis}")
        if cluster_sizes.keys() - {UNCLUSTERED_DIRECTORY}:
            lines.append("If a group is a new class, rename it after the class and give it to add.")
        return "\n".join(map(escape_control_characters, lines))

    def _get_class_directory(self, name: str) -> Path:
        is_safe = (
            name.isprintable()
            and unicodedata.is_normalized("NFC", name)
            and len(name) <= MAX_NAME_LENGTH
            and not _UNSAFE_NAME_PATTERN.search(name)
            and name not in (UNKNOWN_DIRECTORY, *SYSTEM_DIRECTORIES)
        )
        # Some file systems are case-insensitive, and list names in another Unicode normal form.
        owner = self._directory_names.setdefault(_fold_case(name), name) if is_safe else None
        is_available = owner and unicodedata.normalize("NFC", owner) == name
        return self._directory / (name if is_available else sanitize_class_name(name))

    def _write_clusters(self) -> Counter[str]:
        """Return the size of each new cluster. Images from an earlier sort are skipped."""
        sizes = Counter[str]()
        if self._embedding_file is None:
            return sizes
        from nbrf_jax.workflows.clustering import UNCLUSTERED, cluster_embeddings

        with self._embedding_file as file:
            file.flush()
            clusters = cluster_embeddings(_FileBackedMatrix(file, len(self._rejected_paths)))
        _create_marked_directory(directory := self._directory / UNKNOWN_DIRECTORY)
        existing_files = defaultdict(list)
        for path in directory.glob("*/*"):
            existing_files[path.name].append(path)
        is_new = np.array([not _has_copy(path, existing_files) for path in self._rejected_paths])
        self._skipped_count += int((~is_new).sum())
        matches = (_CLUSTER_PATTERN.fullmatch(path.name) for path in directory.iterdir())
        first_number = 1 + max((int(match[1]) for match in matches if match), default=0)
        new_clusters = np.unique(clusters[is_new & (clusters != UNCLUSTERED)]).tolist()
        names = {x: f"group-{number:02}" for number, x in enumerate(new_clusters, first_number)}
        for row in np.flatnonzero(is_new):
            name = names.get(clusters[row], UNCLUSTERED_DIRECTORY)
            if name not in sizes:
                _create_marked_directory(directory / name, f"{OUTPUT_MARKER}.{name}")
            sizes[name] += self._write_image(self._rejected_paths[row], directory / name)
        return sizes

    def _write_image(self, source: Path, directory: Path) -> bool:
        """Write under an unused name and return True, unless `directory` already has a copy."""
        directory.mkdir(exist_ok=True)
        target = directory / source.name
        while os.path.lexists(target):
            if _has_same_content(source, target):
                self._skipped_count += 1
                return False
            target = directory / _derive_next_name(source, target.name)
        if self._use_symlinks:
            target.symlink_to(source.resolve())
            return True
        with source.open("rb") as source_file, target.open("xb") as target_file:
            try:
                shutil.copyfileobj(source_file, target_file)
                target_file.flush()
            except BaseException:
                target.unlink()
                raise
        return True


@dataclass
class _FileBackedMatrix:
    """float32 [row_count, size]. Each access maps the file anew, which bounds resident memory."""

    file: IO[bytes]
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, rows: ndarray | slice) -> ndarray:
        return np.array(np.memmap(self.file, np.float32, "r").reshape(self.row_count, -1)[rows])


def sanitize_class_name(name: str) -> str:
    """Convert the class `name` to a portable directory name, made unique by a hash suffix."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return re.sub(r"[^\w-]+", "_", name)[:MAX_NAME_LENGTH] + f"~{digest}"


def is_unnamed_cluster(directory: Path) -> bool:
    """Return whether `directory` is a cluster of rejected images that has not been renamed."""
    return (directory / f"{OUTPUT_MARKER}.{directory.name}").exists()


def _create_marked_directory(directory: Path, marker: str = OUTPUT_MARKER) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    if not (directory / marker).exists():
        (directory / marker).touch()


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).upper().casefold()


def _derive_next_name(source: Path, colliding_name: str) -> str:
    """The next name after a collision. It hashes the content, so a repeated sort finds the copy."""
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(colliding_name)))
    return f"{source.stem[:MAX_NAME_LENGTH]}~{digest.hexdigest()[:8]}{source.suffix[:8]}"


def _has_copy(source: Path, paths_by_name: dict[str, list[Path]]) -> bool:
    name = source.name
    while name in paths_by_name:
        if any(_has_same_content(source, path) for path in paths_by_name[name]):
            return True
        name = _derive_next_name(source, name)
    return False


def _has_same_content(source: Path, target: Path) -> bool:
    return target.is_file() and filecmp.cmp(source, target, shallow=False)
