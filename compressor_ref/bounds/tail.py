"""Carries the pooled rows' intervals through the norm, RoPE and Hadamard, along one path of roundings.

Kernels round to 16 bits after different steps. Rounding is monotone, so it maps an interval's ends to their roundings,
which are nearly always one value. So each path is far sharper than an interval that covers them all.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT32, Array, DType, Rows, rounded
from ..operator.call import Call
from ..spec.norm_rope import NormRope, pairs, rope_angles
from ..spec.quantize import Quantizer
from .rounding import TAU, U, io_rounding

POOL, NORM, WEIGHT, ROPE, HADAMARD = "pooling", "the norm", "the norm's weight", "RoPE", "Hadamard"
# The paths of known kernels are tried first: aiter, vLLM, DeepSeek's model, TensorRT-LLM, vLLM for V4.1, Hugging Face.
KNOWN_PATHS = ((), (ROPE,), (POOL, WEIGHT, ROPE, HADAMARD), (POOL,), (WEIGHT,), (POOL, NORM, WEIGHT, ROPE, HADAMARD))
FAR_POSITION = 2**17  # past it, tables that a kernel builds itself get no more room


class Interval(NamedTuple):
    centre: Array  # [n, D]
    radius: Array  # NaN where a correct kernel may give anything


class Path(NamedTuple):
    steps: tuple[str, ...]  # after which the kernel rounds
    dtype: DType


class Tail:
    """The steps after pooling, for some output rows. Other steps than the call's own may stand in, to try a fault."""

    def __init__(
        self,
        call: Call,
        rows: Rows,
        allow: frozenset[str] = frozenset(),
        norm_rope: NormRope | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        norm_rope = norm_rope or call.norm_rope
        assert norm_rope is not None
        self.norm_rope, self.quantizer = norm_rope, quantizer or call.quantizer
        self._rope_rounding = io_rounding(call.io, "rope" in allow)
        self._cos, self._sin = norm_rope.tables(rows)
        # A kernel may build the tables itself in float32. Its frequency and its angle then take a few roundings each.
        positions = np.minimum(np.abs(call.rope_positions[rows]), FAR_POSITION)
        self._table_error = 8 * U * (1 + rope_angles(positions, self._cos.shape[1], norm_rope.rotary_mode))

    def carry(self, pooled: Interval, path: Path) -> Interval:
        def after(step: str, interval: Interval) -> Interval:
            return _round(interval, path.dtype) if step in path.steps else interval

        interval = after(POOL, pooled)
        if self.norm_rope.norm_weight is not None:
            interval = after(WEIGHT, self._weigh(after(NORM, self._normalise(interval))))
        if self._cos.shape[1]:
            interval = after(ROPE, self._rotate(interval))
        if self.quantizer and self.quantizer.hadamard:
            interval = after(HADAMARD, _transform(self.quantizer, interval))
        return interval

    def _normalise(self, pooled: Interval) -> Interval:
        centre, radius = pooled
        rho, size = self.norm_rope.root_mean_square(centre), np.abs(centre)
        # The mean square moves by this share of itself. τ is what flushing its squares can cost.
        share = (np.einsum("nd,nd->n", 2 * size + radius, radius)[:, None] / centre.shape[1] + TAU) / rho**2
        # Then 1/ρ moves by at most share/2/(1 − share). ρ also sums D squares, which may truncate.
        relative = np.where((share < 1) & np.isfinite(rho), share / 2 / (1 - share), np.nan) + (centre.shape[1] + 8) * U
        return Interval(centre / rho, radius * ((1 + relative) / rho) + size * (relative / rho) + TAU)

    def _weigh(self, normalised: Interval) -> Interval:
        assert self.norm_rope.norm_weight is not None
        centre = self.norm_rope.weigh(normalised.centre)
        return Interval(centre, normalised.radius * np.abs(self.norm_rope.norm_weight) + 2 * U * np.abs(centre) + TAU)

    def _rotate(self, interval: Interval) -> Interval:
        columns, (relative, absolute) = slice(-self._cos.shape[1], None), self._rope_rounding
        size = np.abs(interval.centre[:, columns]) + interval.radius[:, columns]
        # Each product and their sum is rounded, and with `--allow rope` the tables and the products are in io.
        own = interval.radius[:, columns] + (4 * U + 2 * relative) * size
        radius = interval.radius.copy()
        radius[:, columns] = own * np.abs(self._cos) + self._partners(own) * np.abs(self._sin) + 2 * (TAU + absolute)
        radius[:, columns] += (self._table_error + absolute) * (size + self._partners(size))
        return Interval(self.norm_rope.rotate(interval.centre, self._cos, self._sin), radius)

    def _partners(self, values: Array) -> Array:
        first, second = pairs(values.shape[1], self.norm_rope.rotary_mode)
        swapped = np.empty_like(values)
        swapped[:, first], swapped[:, second] = values[:, second], values[:, first]
        return swapped


def _transform(quantizer: Quantizer, interval: Interval) -> Interval:
    """Each result sums D terms of either sign, which may truncate."""
    terms = interval.radius + (quantizer.D + 8) * U * np.abs(interval.centre)
    radius = terms.sum(axis=1, keepdims=True) * np.float32(quantizer.D**-0.5) + TAU
    return Interval(quantizer.transform(interval.centre), np.broadcast_to(radius, interval.centre.shape))


def _round(interval: Interval, dtype: DType) -> Interval:
    low, high = (rounded(end, dtype) for end in (interval.centre - interval.radius, interval.centre + interval.radius))
    radius = (high - low) * np.float32(0.5)
    return Interval(low + radius, radius)


def paths(call: Call, known_only: bool = False) -> tuple[Path, ...]:
    """Every way in which a correct kernel may round between the call's steps, the likeliest first."""
    assert call.norm_rope is not None
    steps = [POOL]
    if call.norm_rope.norm_weight is not None:
        steps += [NORM, WEIGHT]
    if call.norm_rope.cos.shape[1]:
        steps.append(ROPE)
    if call.quantizer is None:
        steps.pop()  # the rounding after the last step is the final cast
    elif call.quantizer.hadamard:
        steps.append(HADAMARD)
    # Kernels for a bfloat16 model round to bfloat16 before they quantise, whatever their inputs are.
    dtypes = dict.fromkeys((call.io, BFLOAT16) if call.quantizer else (call.io,))
    return _paths(tuple(steps), tuple(dtype for dtype in dtypes if dtype != FLOAT32), known_only)


@cache
def _paths(steps: tuple[str, ...], dtypes: tuple[DType, ...], known_only: bool) -> tuple[Path, ...]:
    choices = [tuple(step for step in steps if step in known) for known in KNOWN_PATHS]
    if not known_only:
        choices += [chosen for count in range(len(steps) + 1) for chosen in combinations(steps, count)]
    rounding = (Path(chosen, dtype) for chosen in dict.fromkeys(choices) if chosen for dtype in dtypes)
    return (Path((), FLOAT32), *rounding)
