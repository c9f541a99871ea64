"""Recursive listing of a directory, and exclusion of the images that are not examples."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbrf_jax.data.image_directory.directory_names import (
    contains_image_word,
    is_container_name,
    match_split,
    parse_split_name,
)
from nbrf_jax.data.image_formats import IMAGE_SUFFIXES, is_image_file
from nbrf_jax.data.messages import format_count
from nbrf_jax.errors import InputError
from nbrf_jax.files import MODEL_FILE

RelativePath = tuple[str, ...]  # the components of a path below the listed directory

OUTPUT_MARKER = ".nbrf-output"  # a file in every image directory that this package writes
MAX_FILE_COUNT = 10_000_000
SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
COMPARED_FILE_COUNT = 16  # the sample size for confirming that two directories are duplicates

# Not probed for magic bytes: with one annotation file per image, probing would dominate the time.
_TEXT_SUFFIXES = {".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv", ".md", ".py", ".yaml"}
_EXPLANATION_FILE = re.compile(r"\d{5}-.*\.png")
_RUN_FILES = (MODEL_FILE, "checkpoint.safetensors", ".lock")
_RESULT_SUFFIXES = (".toml", ".safetensors", ".jsonl", ".html", OUTPUT_MARKER)

_MASK_WORDS = (
    r"masks?|seg|segmentations?|gt|ground[-_ ]?truth|labels?|annotations?|trimaps?|superpixels"
    r"|thumbnails?"
)
_IMAGE_AFFIX = re.compile(r"[-_. ](image|img|rgb|orig(inal)?)$|^(image|img)[-_. ]", re.I)
_MASK_AFFIX = re.compile(rf"[-_. ]({_MASK_WORDS})([-_ ]?\d{{1,2}})?$|^({_MASK_WORDS})[-_. ]", re.I)
_MASK_DIRECTORY = re.compile(
    rf"(?:(.*?)[-_. ]+)?({_MASK_WORDS}|segmentation(?:class|object))", re.I
)
_IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?", re.I)
_COPY_SUFFIX = re.compile(r"([-_ ]+(copy|backup|bak|old)( \d+)?| ?\(\d+\)| \d)+$")


@dataclass
class Listing:
    """The files below a directory, sorted by name."""

    root: Path
    image_files: list[RelativePath] = field(default_factory=list)
    other_files: list[RelativePath] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # one message per category of excluded file
    has_masks: bool = False  # whether `exclude_non_examples` removed any masks

    def get_path(self, file: RelativePath) -> str:
        """Return `str(root.joinpath(*file))`, several times faster than pathlib does."""
        return os.path.join(self.root if self.root.parts else "", *file)  # noqa: PTH118

    def select_by_suffix(self, *suffixes: str) -> list[RelativePath]:
        """Return the non-image files that have one of the lowercase `suffixes`."""
        return [file for file in self.other_files if get_suffix(file[-1]) in suffixes]


def get_suffix(name: str) -> str:
    """Return the lowercase suffix of the file name `name`, with its dot."""
    return os.path.splitext(name)[1].lower()  # noqa: PTH122


def get_stem(name: str) -> str:
    """Return the file name `name` without its suffix."""
    return os.path.splitext(name)[0]  # noqa: PTH122


def describe_exclusion(
    files: Sequence[RelativePath], reason: str, noun: str = "image"
) -> list[str]:
    """Return a list with one note on the excluded `files`, or an empty list if there are none.

    >>> describe_exclusion([("cat", "1.png")], "with no label")
    ['Left out 1 image with no label, such as cat/1.png.']
    """
    if not files:
        return []
    return [f"Left out {format_count(len(files), noun)} {reason}, such as {'/'.join(files[0])}."]


def find_images(directory: Path) -> Iterator[str]:
    """Return the paths of the images that `list_files` finds below `directory`."""
    listing = list_files(directory)
    return map(listing.get_path, listing.image_files)


def list_files(root: Path, best_effort: bool = False) -> Listing:
    """List a directory recursively, except for hidden files and this package's output.

    Args:
        root: The directory. Symbolic links are followed unless they form a cycle.
        best_effort: Whether to identify images by suffix only, and to skip hidden files and
            inaccessible directories without reporting them.

    Raises:
        InputError: If a directory is inaccessible, or there are over `MAX_FILE_COUNT` files.
    """
    listing = Listing(root)
    excluded_by_reason: dict[str, list[RelativePath]] = defaultdict(list)
    broken_links: list[RelativePath] = []

    def visit_directory(path: str, directory: RelativePath, ancestors: frozenset[str]) -> None:
        if (real_path := os.path.realpath(path)) in ancestors:
            return
        try:
            with os.scandir(path) as scanner:
                entries = sorted(scanner, key=lambda entry: entry.name)
        except OSError as error:
            if best_effort:
                return
            raise InputError(
                f"{path} cannot be listed ({error.strerror}); grant read permission, or move it"
            ) from error
        if directory and (reason := _get_exclusion_reason(directory[-1], entries)):
            excluded_by_reason[reason] += _walk_images(path, directory)
            return
        for entry in entries:
            name, file = entry.name, (*directory, entry.name)
            if name in SYSTEM_DIRECTORIES or name.startswith("." if best_effort else "._"):
                continue
            has_image_suffix = get_suffix(name) in IMAGE_SUFFIXES
            if name.startswith("."):
                hidden_images = [file] if has_image_suffix else _walk_images(entry.path, file)
                excluded_by_reason["hidden by a name that starts with a dot"] += hidden_images
            elif entry.is_dir():
                visit_directory(entry.path, file, ancestors | {real_path})
            elif has_image_suffix or (not best_effort and _has_image_content(entry)):
                listing.image_files.append(file)
            elif entry.is_file():
                listing.other_files.append(file)
            elif entry.is_symlink():
                broken_links.append(file)
        if len(listing.image_files) + len(listing.other_files) > MAX_FILE_COUNT:
            raise InputError(
                f"{root} is over the limit of {MAX_FILE_COUNT:,} files; pass a subdirectory"
            )

    visit_directory(str(root), (), frozenset())
    listing.notes += describe_exclusion(broken_links, "with no target", "symbolic link")
    for reason, files in excluded_by_reason.items():
        listing.notes += describe_exclusion(files, reason)
    return listing


def is_output_directory(entry_names: set[str]) -> bool:
    """Return whether a directory that contains `entry_names` was written by this package."""
    return (
        OUTPUT_MARKER in entry_names
        or ("config.toml" in entry_names and not entry_names.isdisjoint(_RUN_FILES))
        # A sweep or a hyperparameter search has a lock file and a file of results.
        or {".lock", ".jsonl"} <= {name[name.rfind(".") :] for name in entry_names}
    )


def exclude_non_examples(listing: Listing) -> Listing:
    """Return `listing` without duplicate directories, masks and thumbnails, and with notes."""
    duplicates = _find_duplicate_directory_files(listing)
    image_files = [file for file in listing.image_files if file not in duplicates]
    masks = _find_masks(image_files)
    notes = [
        *listing.notes,
        *describe_exclusion(sorted(duplicates), "in a duplicate directory"),
        *describe_exclusion(sorted(masks), "detected as masks or thumbnails of other images"),
    ]
    image_files = [file for file in image_files if file not in masks]
    return replace(listing, image_files=image_files, notes=notes, has_masks=bool(masks))


def _has_image_content(entry: os.DirEntry[str]) -> bool:
    is_candidate = get_suffix(entry.name) not in _TEXT_SUFFIXES and entry.is_file()
    return is_candidate and is_image_file(Path(entry.path))


def _get_exclusion_reason(directory_name: str, entries: list[os.DirEntry[str]]) -> str | None:
    names = {entry.name for entry in entries}
    if "pyvenv.cfg" in names:
        return "in a Python environment"
    is_output = (
        is_output_directory(names)
        # This marker excludes a cluster of unknown images until the user renames its directory.
        or f"{OUTPUT_MARKER}.{directory_name}" in names
        # Unlike the default output directory, a class named `runs` contains images directly.
        or (
            directory_name == "runs"
            and not any(get_suffix(name) in IMAGE_SUFFIXES for name in names)
            and any(map(_contains_results, entries))
        )
        or (
            directory_name == "explanations"
            and all(_EXPLANATION_FILE.fullmatch(name) or name.startswith(".") for name in names)
        )
    )
    return "written by nbrf" if is_output else None


def _contains_results(entry: os.DirEntry[str]) -> bool:
    names = os.listdir(entry) if entry.is_dir() else [entry.name]  # noqa: PTH208
    return any(name.endswith(_RESULT_SUFFIXES) for name in names)


def _walk_images(path: str, prefix: RelativePath) -> Iterator[RelativePath]:
    """Yield the files with an image suffix below the excluded directory `path`."""
    for directory, _, names in os.walk(path):
        subdirectory = Path(directory).relative_to(path).parts
        for name in sorted(names):
            if get_suffix(name) in IMAGE_SUFFIXES and not name.startswith("._"):
                yield (*prefix, *subdirectory, name)


def _group_by_ancestor(files: list[RelativePath]) -> dict[RelativePath, list[RelativePath]]:
    """Map each directory to the files below it at any depth."""
    descendants = defaultdict(list)
    for file in files:
        for depth in range(1, len(file)):
            descendants[file[:depth]].append(file)
    return descendants


def _find_duplicate_directory_files(listing: Listing) -> set[RelativePath]:
    """Find directories that duplicate their parent (`flowers/flowers`) or a sibling (`X copy`)."""
    all_files, descendants = set(listing.image_files), _group_by_ancestor(listing.image_files)

    def is_duplicate(directory: RelativePath, original: RelativePath) -> bool:
        files = descendants[directory]
        pairs = [(file, original + file[len(directory) :]) for file in files]
        pairs = [pair for pair in pairs if pair[1] in all_files]
        sample = pairs[:: max(1, len(pairs) // COMPARED_FILE_COUNT)]
        return 2 * len(pairs) > len(files) and all(
            _have_equal_content(*map(listing.get_path, pair)) for pair in sample
        )

    duplicates: set[RelativePath] = set()
    originals: dict[RelativePath, RelativePath] = {}  # by path, with a case-folded last component
    for directory in sorted(descendants, key=lambda path: (len(path), len(path[-1]))):
        parent, name = directory[:-1], directory[-1].casefold()
        base_name = _COPY_SUFFIX.sub("", name)
        if base_name == name:
            originals.setdefault((*parent, name), directory)
        # Classes that differ in case, `Cat` and `cat`, are reported by label validation instead.
        is_class = base_name == name and len(descendants[directory][0]) == len(directory) + 1
        sibling = directory if is_class else originals.get((*parent, base_name), directory)
        # A split that duplicates other directories is data leakage, which training reports.
        if not match_split(directory[-1]) and any(
            is_duplicate(directory, original) for original in {parent, sibling} - {directory}
        ):
            duplicates.update(descendants[directory])
    return duplicates


def _have_equal_content(path: str, other_path: str) -> bool:
    try:
        return filecmp.cmp(path, other_path, shallow=False)
    except OSError:
        return False


def _find_masks(files: list[RelativePath]) -> set[RelativePath]:
    """Find images that are named as masks and, unlike a class `mask`, pair with other images."""
    stems = {(*file[:-1], get_stem(file[-1])) for file in files}
    stems |= {(*stem[:-1], _IMAGE_AFFIX.sub("", stem[-1])) for stem in stems}
    masks = {
        file
        for file in files
        if (stem := _strip_mask_affix(file)) != get_stem(file[-1]) and (*file[:-1], stem) in stems
    }
    descendants = _group_by_ancestor(files)
    containers_by_parent, parents_of_splits = defaultdict(list), set()
    for directory in descendants:
        if is_container_name(directory[-1]) or contains_image_word(directory[-1]):
            containers_by_parent[directory[:-1]].append(directory)
        elif match_split(directory[-1]):
            parents_of_splits.add(directory[:-1])

    def is_paired(mask_directory: RelativePath, image_directory: RelativePath) -> bool:
        expected_stems = [
            (*image_directory, *file[len(mask_directory) : -1], _strip_mask_affix(file))
            for file in descendants[mask_directory]
        ]
        return 2 * sum(stem in stems for stem in expected_stems) > len(expected_stems)

    suffixed_directories = []  # `X_mask` directories that pair with a sibling `X`
    for directory in descendants:
        if not (match := _MASK_DIRECTORY.fullmatch(directory[-1])):
            continue
        parent, prefix, mask_word = directory[:-1], match[1], match[2].lower()
        containers = containers_by_parent[parent]
        # Pascal VOC and MVTec have masks for only some images, but their names are unambiguous.
        is_unambiguous = not prefix and mask_word not in ("mask", "label")
        has_image_sibling = any(_IMAGE_DIRECTORY.fullmatch(path[-1]) for path in containers) or (
            mask_word.startswith("ground") and parent in parents_of_splits
        )
        if (is_unambiguous and has_image_sibling) or any(
            is_paired(directory, candidate) for candidate in (parent, *containers)
        ):
            masks.update(descendants[directory])
        elif (
            prefix and (*parent, prefix) in descendants and is_paired(directory, (*parent, prefix))
        ):
            suffixed_directories.append(directory)
    # A single pair such as `face` and `face_mask` is two classes, unless it is named as a split.
    if len(suffixed_directories) > 1 or any(
        parse_split_name(directory[-1]) for directory in suffixed_directories
    ):
        masks.update(file for directory in suffixed_directories for file in descendants[directory])
    return masks


def _strip_mask_affix(file: RelativePath) -> str:
    return _MASK_AFFIX.sub("", get_stem(file[-1]))
