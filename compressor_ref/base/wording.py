"""Counts and ranges, as reports write them."""

from bisect import bisect_right
from typing import Any


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_to_last(values: range) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]}..{values[-1]}"


def in_brief(rising: Any, most: int = 5) -> str:
    """The first few stretches of a rising list or array of whole numbers.

    >>> in_brief([1, 3, 4, 5, 9]), in_brief(range(0, 100, 2), most=2)
    ('1, 3..5, 9', '0, 2, ...')
    """
    stretches: list[str] = []
    start = 0
    while start < len(rising) and len(stretches) < most:
        # Within a stretch, a number minus its index stays the same.
        stop = bisect_right(range(len(rising)), rising[start] - start, key=lambda index: rising[index] - index)
        stretches.append(first_to_last(range(rising[start], rising[stop - 1] + 1)))
        start = stop
    if start < len(rising):
        stretches.append("...")
    return ", ".join(stretches)


def one_line(text: object) -> str:
    return " ".join(str(text).split())
