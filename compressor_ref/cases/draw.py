"""Random values that are bit-identical on every machine and NumPy version.

Every value is looked up in a table by 8 or 16 bits of the raw PCG64 stream. NumPy promises that stream, but not its
distributions.
"""

from functools import cache
from math import prod
from zlib import crc32

import numpy as np

from ..base.blocks import blocks, map_blocks
from ..base.dtypes import Array

TABLE = 1 << 16


def draw(seed: int, name: str, table: Array, shape: tuple[int, ...]) -> Array:
    """Each name has a stream of its own. The table has 65536 values, or 256 of 16 bits."""
    dtype, count = table.dtype, prod(shape)
    if len(table) == 256:  # two values for each lookup, which halves the time
        table = _in_pairs(table.tobytes())
    values = np.empty(-(-count * dtype.itemsize // table.itemsize), table.dtype)

    def fill(block: slice) -> None:
        stream = np.random.PCG64([seed, crc32(name.encode())])
        stream.advance(block.start // 4)
        np.take(table, _sixteen_bits(stream, block.stop - block.start), mode="wrap", out=values[block])

    list(map_blocks(fill, blocks(len(values))))
    return values.view(dtype)[:count].reshape(shape)


@cache
def _in_pairs(table: bytes) -> Array:
    values = np.frombuffer(table, np.uint16)
    return np.stack([np.tile(values, 256), values.repeat(256)], axis=1).view(np.uint32).ravel()


def _sixteen_bits(stream: "np.random.PCG64", count: int) -> Array:
    return stream.random_raw(-(-count // 4)).astype("<u8", copy=False).view("<u2")[:count]


@cache
def whole_numbers(limit: int, size: int = TABLE) -> Array:
    """A table of the whole numbers in [-limit, limit], with mean 0."""
    half = (np.arange(size // 2, dtype=np.int64) * (2 * limit + 1) + size // 2) // size
    return np.concatenate([half, -half]).astype(np.float64)


@cache
def normal() -> Array:
    """A table with mean 0 and variance 1. A sum of 12 uniform numbers is near enough to normal, and needs no libm."""
    sums = _sixteen_bits(np.random.PCG64(0), 6 * TABLE).reshape(-1, 12).sum(axis=1, dtype=np.int64)
    half = (sums - 6 * (TABLE - 1)) / TABLE
    return np.concatenate([half, -half])
