"""How many rows a ring needs. This needs no NumPy, since case fields are checked against it too."""


def history_length(start: int, cmp_ratio: int, coff: int) -> int:
    """The rows that a call reads if it finishes the group of its first position, `start`."""
    return min(start, start % cmp_ratio + (coff - 1) * cmp_ratio)


def smallest_ring(cmp_ratio: int, coff: int) -> int:
    """The longest history: all of a window but its last row, which arrives with the call."""
    return max(1, coff * cmp_ratio - 1)
