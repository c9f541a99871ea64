"""Splits and labels from directory names.

Each function in `LAYOUT_READERS` detects one layout. It returns the split and label of every
directory, returns None for any other layout, or raises `InputError` if the layout is ambiguous.
Readers operate on directories, so their cost does not depend on the number of images in each.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from nbrf_jax.data.image_directory.directory_names import (
    TEST,
    TRAIN,
    UNLABELED,
    VALIDATION,
    contains_image_word,
    format_names,
    is_auxiliary_name,
    is_container_name,
    is_partition_name,
    match_split,
    parse_split_name,
    tokenize_name,
)
from nbrf_jax.data.image_directory.listing import RelativePath, describe_exclusion
from nbrf_jax.errors import InputError


class Assignment(NamedTuple):
    """The split and label of an image, or of all images in a directory."""

    split: str
    label: str | None


@dataclass(frozen=True)
class ParsedLayout:
    """The splits and labels of a dataset. A path without an assignment is excluded from it."""

    description: str  # for display only
    assignments: dict[RelativePath, Assignment]  # by directory in a reader, otherwise by image
    notes: tuple[str, ...] = ()
    label_column: str | None = None  # set if a table provides any label
    is_table_only: bool = False  # whether tables provide all labels

    def append_notes(self, *notes: str) -> Self:
        """Return a copy with additional `notes`."""
        return replace(self, notes=(*self.notes, *notes))


class ImageDirectory(NamedTuple):
    """A directory that directly contains images."""

    path: RelativePath
    logical_path: RelativePath  # relative to the enclosing tree, without redundant levels
    image_count: int

    @property
    def top_level_name(self) -> str | None:
        """The first component of `logical_path`, or None for the root of the tree."""
        return next(iter(self.logical_path), None)


class DirectoryTree:
    """The image directories below one directory."""

    def __init__(self, directories: list[ImageDirectory]) -> None:
        self.directories = directories
        self.image_count = sum(directory.image_count for directory in directories)
        self.has_root_images = not all(directory.logical_path for directory in directories)

    @classmethod
    def from_files(cls, files: list[RelativePath]) -> Self:
        """Build the tree of `files`, collapsing `cat/images` to `cat`, `train/train` to `train`."""
        image_counts = Counter(file[:-1] for file in files)
        child_names = defaultdict(set)
        for path in image_counts:
            for depth, name in enumerate(path):
                child_names[path[:depth]].add(name)

        def normalize_name(name: str) -> str:
            return match_split(name) or name.lower()

        def is_redundant(parent: RelativePath, name: str) -> bool:
            return len(child_names[parent]) == 1 and (
                normalize_name(name) == normalize_name(parent[-1] if parent else "")
                or is_container_name(name)
            )

        directories = []
        for path, count in image_counts.items():
            names = (
                name for depth, name in enumerate(path) if not is_redundant(path[:depth], name)
            )
            directories.append(ImageDirectory(path, tuple(names), count))
        return cls(directories)

    @cached_property
    def children(self) -> dict[str, "DirectoryTree"]:
        """The subtrees, by directory name."""
        groups = defaultdict(list)
        for directory in self.directories:
            if name := directory.top_level_name:
                groups[name].append(directory._replace(logical_path=directory.logical_path[1:]))
        return {name: DirectoryTree(directories) for name, directories in groups.items()}

    @cached_property
    def unwrapped(self) -> "DirectoryTree":
        """The subtree inside any wrapper directories, ignoring a few previews beside them."""
        if len(self.children) != 1:
            return self
        (child,) = self.children.values()
        inner = child.unwrapped
        has_classes = len(inner.children) > 1 or (inner.children and not inner.has_root_images)
        root_image_count = self.image_count - child.image_count
        return inner if has_classes and root_image_count <= child.image_count / 4 else self

    @property
    def class_candidates(self) -> set[str]:
        """The case-folded names of the directories that could be classes."""
        return {name.casefold() for name in self.unwrapped.children}


def parse_directory_layout(files: list[RelativePath]) -> ParsedLayout:
    """Assign a split and a label to the image `files`, from the names of their directories.

    Raises:
        InputError: If the directories have more than one plausible interpretation.
    """
    layout = _read_tree(DirectoryTree.from_files(files))
    by_directory = layout.assignments
    by_file = {file: by_directory[file[:-1]] for file in files if file[:-1] in by_directory}
    excluded_files = [file for file in files if file not in by_file]
    notes = describe_exclusion(excluded_files, "outside the dataset's directories")
    return replace(layout, assignments=by_file).append_notes(*notes)


def _read_tree(tree: DirectoryTree) -> ParsedLayout:
    return next(layout for read in LAYOUT_READERS if (layout := read(tree.unwrapped)))


def _read_split_prefixed_classes(tree: DirectoryTree) -> ParsedLayout | None:
    """Read `train_CLASS/` and `test_CLASS/`."""
    by_name = {
        name: Assignment(parsed.split, parsed.remainder)
        for name in tree.children
        if (parsed := parse_split_name(name)) and parsed.remainder
    }
    classes = {assignment.label for assignment in by_name.values()}
    is_flat = not any(child.children for child in tree.children.values())
    if not (is_flat and 1 < len(classes) < len(by_name) == len(tree.children)):
        return None
    assignments = {
        directory.path: by_name[name]
        for directory in tree.directories
        if (name := directory.top_level_name)
    }
    return ParsedLayout("directories named for a split and a class", assignments)


def _read_classes_in_splits(tree: DirectoryTree) -> ParsedLayout | None:
    """Read `train/CLASS/` and `test/CLASS/`, or split directories of unlabeled images."""
    if not (splits := _find_split_directories(tree)):
        return None
    layouts = []
    for name, split in splits.items():
        subtree = tree.children[name].unwrapped
        nested_layout = _read_classes_with_holdout(subtree) if split == TRAIN else None
        layouts.append(nested_layout or _read_classes(subtree, split))
    description = f"class directories inside the split directories {format_names(splits)}"
    return _merge_layouts(description, layouts)


def _read_classes_with_holdout(tree: DirectoryTree) -> ParsedLayout | None:
    """Read `CLASS/` and `test/CLASS/`."""
    classes = {name.casefold() for name in tree.children if not match_split(name)}
    holdouts = {
        name: split
        for name, child in tree.children.items()
        if (split := match_split(name)) in (VALIDATION, TEST) and child.class_candidates & classes
    }
    if not holdouts:
        return None
    layouts = [_read_classes(tree.children[name].unwrapped, holdouts[name]) for name in holdouts]
    training_tree = DirectoryTree(
        [directory for directory in tree.directories if directory.top_level_name not in holdouts]
    )
    description = f"class directories, and more inside {format_names(holdouts)}"
    return _merge_layouts(description, [_read_classes(training_tree), *layouts])


def _read_nested_dataset(tree: DirectoryTree) -> ParsedLayout | None:
    """Read `DATASET/` beside directories of figures or samples."""
    names = [name for name in tree.children if _is_complete_dataset(name, tree)]
    if len(names) > 1:
        raise InputError(f"found several datasets ({format_names(names)}); pass one of them")
    return _read_tree(tree.children[names[0]]) if names else None


def _read_splits_in_classes(tree: DirectoryTree) -> ParsedLayout | None:
    """Read `CLASS/train/` and `CLASS/test/`, or `CLASS/CLASS_test/`."""

    def get_split(path: RelativePath) -> str:
        parsed = parse_split_name(path[1]) if len(path) > 1 else None
        if parsed and parsed.remainder in ("", "_".join(tokenize_name(path[0]))):
            return parsed.split
        return TRAIN

    assignments = {
        directory.path: Assignment(get_split(directory.logical_path), directory.top_level_name)
        for directory in tree.directories
    }
    held_out_classes = {
        label for split, label in assignments.values() if split in (VALIDATION, TEST)
    }
    has_both_splits = any(
        {TRAIN, TEST} <= set(map(match_split, child.children)) for child in tree.children.values()
    )
    if len(tree.children) < 2 or (len(held_out_classes) < 2 and not has_both_splits):
        return None
    return ParsedLayout("split directories inside the class directories", assignments)


def _read_classes(tree: DirectoryTree, split: str = TRAIN) -> ParsedLayout:
    """Read `CLASS/` with images at any depth, or `PARTITION/CLASS/`."""
    if inner_names := _find_repeated_subdirectories(tree):
        outer_names = format_names(tree.children)
        if not all(is_partition_name(name) or contains_image_word(name) for name in tree.children):
            raise InputError(
                f"the directories {outer_names} each contain {format_names(inner_names)}, so "
                "either level could be the classes; pass one outer directory, or merge the "
                "subdirectories of each"
            )
        layouts = [_read_classes(child.unwrapped, split) for child in tree.children.values()]
        note = f"The directories {outer_names} are read as partitions of one dataset."
        return _merge_layouts("class directories", layouts, note)

    def assign_directory(name: str | None) -> Assignment:
        # If it is one of only two directories, `unsorted` is a class.
        if name and match_split(name) == UNLABELED and len(tree.children) != 2:
            return Assignment(UNLABELED, None)
        return Assignment(split, name)

    assignments = {
        directory.path: assign_directory(directory.top_level_name) for directory in tree.directories
    }
    notes = _check_class_directories(tree) if split == TRAIN and len(tree.children) > 1 else ()
    return ParsedLayout("class directories", assignments, notes)


# In order of precedence. The last reader accepts every tree.
LAYOUT_READERS: tuple[Callable[[DirectoryTree], ParsedLayout | None], ...] = (
    _read_split_prefixed_classes,
    _read_classes_in_splits,
    _read_classes_with_holdout,
    _read_nested_dataset,
    _read_splits_in_classes,
    _read_classes,
)


def _merge_layouts(description: str, layouts: list[ParsedLayout], *notes: str) -> ParsedLayout:
    assignments = dict(item for layout in layouts for item in layout.assignments.items())
    unique_notes = dict.fromkeys(note for layout in layouts for note in layout.notes)
    return ParsedLayout(description, assignments, (*notes, *unique_notes))


def _find_split_directories(tree: DirectoryTree) -> dict[str, str]:
    """Return the split by directory name, or nothing if names such as `train` denote classes."""
    children, splits = tree.children, _find_split_candidates(tree)
    distinct_splits = set(splits.values())
    if distinct_splits <= {UNLABELED}:
        return {}
    if not (other_names := [name for name in children if name not in splits]):
        return splits
    # `train/train` and `train/test` beside `car/train` and `car/test` are splits inside classes.
    if all(child.children and all(map(match_split, child.children)) for child in children.values()):
        return {}
    is_majority = 2 * sum(children[name].image_count for name in splits) > tree.image_count
    if len(distinct_splits) > 1:
        class_sets = [classes for name in splits if (classes := children[name].class_candidates)]
        is_unambiguous = (
            len(distinct_splits) > 2
            or (len(class_sets) > 1 and set.intersection(*class_sets))
            or (class_sets and is_majority)
            or all(len(tokenize_name(name)) > 1 for name in splits)
        )
        return splits if is_unambiguous else {}
    train_name = next(iter(splits))
    train_tree = children[train_name]
    has_classes = len(train_tree.class_candidates) > 1 and not train_tree.unwrapped.has_root_images
    if distinct_splits != {TRAIN} or not has_classes:
        return {}
    if all(is_auxiliary_name(name) or parse_split_name(name) for name in other_names):
        return splits
    if is_majority:
        raise InputError(
            f"cannot determine whether {train_name} is a split or a class beside "
            f"{format_names(other_names)}; pass only the directory {train_name}, or rename the "
            "directory of test images to test"
        )
    return {}


def _find_split_candidates(tree: DirectoryTree) -> dict[str, str]:
    """Return the split by directory name, for the names that can denote one."""
    parsed_names = {name: parsed for name in tree.children if (parsed := parse_split_name(name))}
    exact_splits = {parsed.split for parsed in parsed_names.values() if not parsed.remainder}

    def has_counterpart(name: str) -> bool:
        """`cars_train` requires `cars_test`, or another split with a class in common."""
        (split, remainder), classes = parsed_names[name], tree.children[name].class_candidates
        return any(
            other.split != split
            and (
                other.remainder == remainder or tree.children[other_name].class_candidates & classes
            )
            for other_name, other in parsed_names.items()
        )

    # If `train` exists, `train_augmented` would duplicate its images.
    return {
        name: parsed.split
        for name, parsed in parsed_names.items()
        if not parsed.remainder or (parsed.split not in exact_splits and has_counterpart(name))
    }


def _find_repeated_subdirectories(tree: DirectoryTree) -> set[str]:
    """Return second-level names that could be the classes, as in `color/cat` and `gray/cat`."""
    parent_counts, image_counts = Counter[str](), Counter[str]()
    for child in tree.children.values():
        for name, grandchild in child.unwrapped.children.items():
            parent_counts[name] += 1
            image_counts[name] += grandchild.image_count
    names = {
        name for name, count in parent_counts.items() if count > 1 and not is_partition_name(name)
    }
    # Positive integers inside classes with non-numeric names are specimen or recording numbers.
    are_serial_numbers = all(name.isdecimal() and int(name) for name in names) and not any(
        character.isdigit() for name in tree.children for character in name
    )
    is_majority = 2 * sum(image_counts[name] for name in names) > tree.image_count
    return names if len(names) > 1 and is_majority and not are_serial_numbers else set()


def _check_class_directories(tree: DirectoryTree) -> tuple[str, ...]:
    """Reject a class directory that contains classes, and return notes on unusual ones."""
    classes, notes = tree.class_candidates, list[str]()
    for name, child in tree.children.items():
        if len(inner_names := child.class_candidates) < 2:
            continue
        is_dominant = child.image_count > 0.9 * tree.image_count
        if (is_dominant and not all(map(is_partition_name, inner_names))) or (
            len(inner_names & classes) > 1
        ):
            raise InputError(
                f"{name} appears to contain classes ({format_names(inner_names)}) instead of "
                f"being one; pass only the directory {name}, move it, or merge its subdirectories"
            )
        if not notes:
            subdirectories = format_names(child.unwrapped.children)
            notes.append(f"The subdirectories of {name} ({subdirectories}) are read as one class.")
    if names := [name for name in tree.children if match_split(name) in (TRAIN, VALIDATION, TEST)]:
        notes.append(f"Read as classes and not as splits: {format_names(names)}.")
    return tuple(notes)


def _is_complete_dataset(name: str, parent: DirectoryTree) -> bool:
    child = parent.children[name]
    subtrees = child.unwrapped.children
    class_sets = [
        classes
        for subtree_name, subtree in subtrees.items()
        if match_split(subtree_name) and (classes := subtree.class_candidates)
    ]
    if len(class_sets) > 1 and not all(map(is_partition_name, set.intersection(*class_sets))):
        return True
    if len(subtrees) < 2:
        return False
    siblings = parent.children.keys() - {name}
    if siblings and all(map(is_auxiliary_name, siblings)) and not child.has_root_images:
        return True
    return is_container_name(name) and 2 * child.image_count >= parent.image_count
