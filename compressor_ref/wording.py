"""Counts and ranges, as reports write them."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_to_last(values: range) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]}..{values[-1]}"


def in_brief(numbers: Iterable[int], most: int = 5) -> str:
    """
    >>> in_brief([1, 3, 4, 5, 9]), in_brief(range(0, 100, 2), most=2)
    ('1, 3..5, 9', '0, 2, ...')
    """
    stretches: list[range] = []
    for number in numbers:
        if stretches and stretches[-1].stop == number:
            stretches[-1] = range(stretches[-1].start, number + 1)
        elif len(stretches) == most:
            return ", ".join([*map(first_to_last, stretches), "..."])
        else:
            stretches.append(range(number, number + 1))
    return ", ".join(map(first_to_last, stretches))
