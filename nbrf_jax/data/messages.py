"""Formatting of counts and name lists for errors and notes."""

from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    """Format `count` with thousands separators, followed by `noun` in the matching number.

    >>> format_count(1, "image"), format_count(1200, "image")
    ('1 image', '1,200 images')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Quote the first `max_count` of `names`, and count the remainder.

    >>> print(format_names(["a", "b", "c"], max_count=2))
    'a', 'b' and 1 more
    """
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix
