"""Which bytes a correct quantiser can give for rows that lie in an interval."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT32, Array, DType
from ..spec.quantize import E2M1, Floor, Quantizer
from .rounding import TAU, U, half_ulp
from .tail import Interval

CODE_SLACK = 8 * U  # frees ties, and a reciprocal in place of a division
SCALE_SLACK = 64 * U  # frees amax·(1/M), and a float32 logarithm, beside a power of two


class WrongBytes(NamedTuple):
    columns: Array  # [n, D], bool: codes, then unquantised values, that no correct kernel gives
    scales: dict[Floor, Array]  # [n, blocks], bool, for each floor that kernels use

    def rows(self, floor: Floor) -> Array:
        return np.logical_or(self.columns.any(axis=1), self.scales[floor].any(axis=1))

    def by_floor_and_row(self) -> Array:
        """How many are wrong."""
        counts = np.count_nonzero(list(self.scales.values()), axis=2)
        return counts + np.count_nonzero(self.columns, axis=1) if self.columns.any() else counts

    @property
    def best_floor(self) -> Floor:
        return min(self.scales, key=lambda floor: np.count_nonzero(self.scales[floor]))


def wrong_bytes(quantizer: Quantizer, kv_rows: Array, interval: Interval) -> WrongBytes:
    """Codes are judged under the kernel's own scales, and by value, so that −0 equals 0."""
    codes, plain, scales = quantizer.unpack(kv_rows)
    quantized, size = quantizer.format.quantized, np.abs(interval.centre)
    radius = interval.radius + CODE_SLACK * size + TAU
    wrong = np.empty(size.shape, bool)
    off = np.abs(plain - interval.centre[:, quantized:]) - half_ulp(plain, BFLOAT16)
    wrong[:, quantized:] = ~(off <= radius[:, quantized:]) & ~np.isnan(radius[:, quantized:])

    centre, size, radius = (quantizer.blocks(each) for each in (interval.centre, size, radius))
    indices = quantizer.blocks(codes).astype(np.intp)  # which each `take` would otherwise do again
    lowest, highest = (
        edge.take(indices, mode="wrap") * scales[:, :, None] for edge in _edges(quantizer.format.element)
    )
    wrong[:, :quantized] = ((lowest > centre + radius) | (highest < centre - radius)).reshape(codes.shape)

    # The scale rule is monotone in a block's largest magnitude.
    least, most = _block_max(size - radius) * (1 - SCALE_SLACK), _block_max(size + radius) * (1 + SCALE_SLACK)
    by_floor = {}
    for floor in quantizer.format.floors:
        # A floor is a constant that kernels fold in different ways, so it gets the same slack.
        low, high = (Floor(*(each * (1 + sign * SCALE_SLACK) for each in floor)) for sign in (-1, 1))
        fits = (scales >= quantizer.scales(least, low)) & (scales <= quantizer.scales(most, high))
        if quantizer.format.rule.startswith("pow2"):
            fits &= np.frexp(scales)[0] == 0.5
        by_floor[floor] = ~fits & ~np.isnan(most)
    return WrongBytes(wrong, by_floor)


def _block_max(blocks: Array) -> Array:
    """[n, blocks]. `reduceat` is several times as fast as `max` along so short an axis."""
    if not blocks.size:
        return np.zeros(blocks.shape[:2], FLOAT32)
    return np.maximum.reduceat(blocks.reshape(-1), np.arange(0, blocks.size, blocks.shape[2])).reshape(blocks.shape[:2])


@cache
def _edges(element: DType) -> tuple[Array, Array]:
    """For each code, the lowest and the highest value that rounds to it. Nothing rounds to a NaN."""
    values = np.arange(16 if element == E2M1 else 256, dtype=np.uint8).view(element).astype(FLOAT32)
    steps = np.unique(values[~np.isnan(values)])
    edges = np.concatenate([[-np.inf], (steps[:-1] + steps[1:]) / 2, [np.inf]]).astype(FLOAT32)
    index = np.searchsorted(steps, values)
    return edges[index], edges[np.minimum(index + 1, len(steps))]
