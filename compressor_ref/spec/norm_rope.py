"""RMSNorm and RoPE, which fused kernels apply to each pooled row, and the model's RoPE tables."""

from dataclasses import dataclass
from math import ceil, floor, log, pi

import numpy as np

from .compressor import Array

# YaRN, as the model is configured.
THETA, FACTOR, ORIGINAL_LENGTH, BETA_FAST, BETA_SLOW = 160000.0, 16, 65536, 32, 1


@dataclass(frozen=True)
class NormRope:
    norm_weight: Array | None  # [D]; None leaves the norm out
    norm_eps: float
    cos: Array  # [output rows, rope_head_dim]; no columns leave RoPE out
    sin: Array
    rotary_mode: int  # 2, the model's, pairs neighbours; 1 pairs column i with i + rope_head_dim/2

    def forward(self, pooled: Array, rows: slice | Array) -> Array:
        """[n, D] -> [n, D], for those output rows."""
        if self.norm_weight is not None:
            pooled = self.weigh(pooled / self.root_mean_square(pooled))
        return self.rotate(pooled, *self.tables(rows))

    def root_mean_square(self, pooled: Array) -> Array:
        """[n, 1]"""
        return np.sqrt(np.mean(pooled * pooled, axis=1, keepdims=True) + self.norm_eps)

    def weigh(self, normalised: Array) -> Array:
        return normalised * self.norm_weight

    def tables(self, rows: slice | Array) -> tuple[Array, Array]:
        return self.cos[rows], self.sin[rows]

    def rotate(self, values: Array, cos: Array, sin: Array) -> Array:
        """The last rope_head_dim columns turn in pairs (a, b)."""
        result = values.copy()
        start = values.shape[1] - cos.shape[1]
        first, second = pairs(cos.shape[1], self.rotary_mode)
        a, b = values[:, start:][:, first], values[:, start:][:, second]  # [n, rope_head_dim/2]
        result[:, start:][:, first] = a * cos[:, first] - b * sin[:, first]
        result[:, start:][:, second] = a * sin[:, second] + b * cos[:, second]
        return result


def pairs(rope_head_dim: int, rotary_mode: int) -> tuple[slice, slice]:
    """The first and the second columns of the pairs."""
    if rotary_mode == 1:
        return slice(0, rope_head_dim // 2), slice(rope_head_dim // 2, None)
    return slice(0, None, 2), slice(1, None, 2)


def frequencies(rope_head_dim: int, factor: float = FACTOR) -> Array:
    """[rope_head_dim/2]: each pair's angle per position. YaRN divides the slow ones by `factor`, along a ramp."""
    pair = np.arange(rope_head_dim // 2)
    plain = 1 / (THETA ** (2 * pair / max(1, rope_head_dim))).astype(np.float32)

    def pair_that_turns(times: int) -> float:
        return rope_head_dim / 2 * log(ORIGINAL_LENGTH / (2 * pi * times)) / log(THETA)

    low, high = floor(pair_that_turns(BETA_FAST)), ceil(pair_that_turns(BETA_SLOW))
    ramp = np.clip((pair - low).astype(np.float32) / max(1, high - low), 0, 1)
    return plain * (1 - ramp) + plain * ramp / factor


def rope_angles(positions: Array, rope_head_dim: int, rotary_mode: int, factor: float = FACTOR) -> Array:
    """[n, rope_head_dim]: float32 products, as in the model. Group g is at position g·r."""
    angles = np.empty((len(positions), rope_head_dim), np.float32)
    for columns in pairs(rope_head_dim, rotary_mode):
        angles[:, columns] = positions.astype(np.float32)[:, None] * frequencies(rope_head_dim, factor)
    return angles


def rope_tables(angles: Array) -> tuple[Array, Array]:
    """cos and sin, through float64, so that the last bit does not depend on the machine's float32 library."""
    return np.cos(angles, dtype=np.float64).astype(np.float32), np.sin(angles, dtype=np.float64).astype(np.float32)
