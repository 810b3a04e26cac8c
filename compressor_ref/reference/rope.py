"""RMSNorm and RoPE, which fused kernels apply after pooling."""

from dataclasses import dataclass

import numpy as np

from .arrays import Array

THETA = 160000.0


@dataclass(frozen=True)
class Rope:
    norm_weight: Array  # [D]
    norm_eps: float
    sin: Array  # [output rows, rope_head_dim]
    cos: Array
    rotary_mode: int

    @property
    def columns(self) -> slice:
        """The last `rope_head_dim` columns rotate."""
        return slice(len(self.norm_weight) - self.sin.shape[1], None)


def pairs(rope_head_dim: int, rotary_mode: int) -> tuple[Array, Array]:
    """The first and second columns of the pairs that rotate together.

    >>> pairs(4, rotary_mode=1), pairs(4, rotary_mode=2)
    ((array([0, 1]), array([2, 3])), (array([0, 2]), array([1, 3])))
    """
    pair = np.arange(rope_head_dim // 2)
    return (pair, pair + rope_head_dim // 2) if rotary_mode == 1 else (2 * pair, 2 * pair + 1)


def quarter_turn(values: Array, rotary_mode: int) -> Array:
    """Each pair (a, b) as (-b, a)."""
    first, second = pairs(values.shape[-1], rotary_mode)
    turned = np.empty_like(values)
    turned[:, first], turned[:, second] = -values[:, second], values[:, first]
    return turned


def root_mean_square(values: Array, eps: float) -> Array:
    return np.sqrt(np.mean(values * values, axis=-1, keepdims=True) + eps)


def normalise(rope: Rope, pooled: Array) -> Array:
    return pooled / root_mean_square(pooled, rope.norm_eps) * rope.norm_weight


def norm_and_rotate(rope: Rope, pooled: Array, rows: slice) -> Array:
    """pooled [n, D] for the output `rows` -> [n, D]."""
    result = normalise(rope, pooled)
    tail = result[:, rope.columns]
    result[:, rope.columns] = tail * rope.cos[rows] + quarter_turn(tail, rope.rotary_mode) * rope.sin[rows]
    return result


def rope_tables(positions: Array, rope_head_dim: int, rotary_mode: int) -> tuple[Array, Array]:
    """The model's sin and cos [n, rope_head_dim]: float32 angles, as it computes them. Group g is at position g·r."""
    # Through float64, so that the last bit does not depend on the machine's float32 library.
    wavelength = (THETA ** (np.arange(0, rope_head_dim, 2) / max(1, rope_head_dim))).astype(np.float32)
    angles = np.empty((len(positions), rope_head_dim))
    for columns in pairs(rope_head_dim, rotary_mode):
        angles[:, columns] = positions.astype(np.float32)[:, None] * (np.float32(1) / wavelength)
    return np.sin(angles).astype(np.float32), np.cos(angles).astype(np.float32)
