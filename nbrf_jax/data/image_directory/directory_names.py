"""Classification of directory and file names: splits, containers and numbered partitions."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

TRAIN, VALIDATION, TEST, UNLABELED = "train", "validation", "test", "unlabeled"
MAX_DISPLAYED_NAMES = 6

_SPLIT_BY_WORD = {
    word: split
    for split, spellings in {
        TRAIN: "train training trainval trn treino treinamento entrenamiento entrainement "
        "entraînement 训练集",
        VALIDATION: "val valid validation validate validating dev validacion validación "
        "validacao validação validierung 验证集",
        TEST: "test tests testing eval evaluation holdout heldout teste prueba 测试集",
        UNLABELED: "pred predict prediction predictions inference unlabeled unlabelled unsorted",
    }.items()
    for word in spellings.split()
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "jpegimages"}
_CONTAINER_WORDS = _IMAGE_WORDS | {"data", "dataset", "files", "jpg", "jpeg", "png", "raw"}
_STOP_WORDS = _CONTAINER_WORDS | {"set", "split", "dir", "folder", "final", "samples", "v"}
_AUXILIARY_NAMES = {
    *("assets", "docs", "doc", "figures", "figs", "examples", "example", "samples", "sample"),
    *("preview", "previews", "meta", "thumbnails", "single_prediction", "results", "outputs"),
}
_COMPOUND_SPLIT = re.compile(rf"({'|'.join(_SPLIT_BY_WORD)})(set|data|images|imgs|list|labels?)")
_PARTITION = re.compile(
    r"(batch|part|fold|set|shard|chunk|session|day|cam|camera|take|video|clip|seq|subject|patient"
    r"|person|sample|run|v)[-_ ]?\d+|(19|20)\d\d([-_.]?\d\d){0,2}",
    re.IGNORECASE,
)


class SplitName(NamedTuple):
    """A name that contains a split word."""

    split: str
    remainder: str  # the other words except stop words and numbers: "tube" for "test tube"


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words and numbers in `name`.

    >>> tokenize_name("trainImages_2017")
    ['train', 'images', '2017']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", spaced)


@lru_cache(2**16)
def parse_split_name(name: str) -> SplitName | None:
    """Return the split that `name` mentions, if unambiguous. The name may still denote a class."""
    tokens: list[str] = []
    for token in tokenize_name(name):
        tokens += match.groups() if (match := _COMPOUND_SPLIT.fullmatch(token)) else [token]
    split_words = [token for token in tokens if token in _SPLIT_BY_WORD]
    splits = {_SPLIT_BY_WORD[word] for word in split_words}
    if not splits or (len(splits) > 1 and splits != {TRAIN, VALIDATION}):
        return None
    remainder = [
        token
        for token in tokens
        if token != split_words[0] and token not in _STOP_WORDS and not token.isdigit()
    ]
    return SplitName(TRAIN if TRAIN in splits else splits.pop(), "_".join(remainder))


def match_split(name: str) -> str | None:
    """Return the split if `name` denotes nothing else, as `Training_Set` and `val2017` do."""
    parsed = parse_split_name(name)
    return parsed.split if parsed and not parsed.remainder else None


def find_split_in_path(directory_names: Iterable[str]) -> str | None:
    """Return the split of the outermost of `directory_names` that denotes one."""
    return next(filter(None, map(match_split, directory_names)), None)


def is_container_name(name: str) -> bool:
    """Return whether `name` is a generic name for stored data, such as `images` or `raw_data`."""
    tokens = set(tokenize_name(name))
    return bool(tokens) and tokens <= _CONTAINER_WORDS | {"all", "original"}


def contains_image_word(name: str) -> bool:
    """Return whether `name` contains a synonym of "image"."""
    return not _IMAGE_WORDS.isdisjoint(tokenize_name(name))


def is_partition_name(name: str) -> bool:
    """Return whether `name` is a numbered or dated partition, such as `batch_2` or `2024-05`."""
    return bool(_PARTITION.fullmatch(name))


def is_auxiliary_name(name: str) -> bool:
    """Return whether `name` is typical of material distributed with a dataset, such as `docs`."""
    return name.lower() in _AUXILIARY_NAMES


def format_names(names: Iterable[str]) -> str:
    """Join the first `MAX_DISPLAYED_NAMES` of `names` for a message. A set is sorted first."""
    ordered = sorted(names) if isinstance(names, set) else list(names)
    ellipsis = " ..." if len(ordered) > MAX_DISPLAYED_NAMES else ""
    return ", ".join(ordered[:MAX_DISPLAYED_NAMES]) + ellipsis
