"""What serving kernels do after RoPE: a Hadamard step, quantisation by blocks, and a store into a paged byte cache."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .compressor import Array

BF16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
E4M3, E2M1, UE8M0 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu))


class Floor(NamedTuple):
    """Keeps a scale away from zero, by a least value of the block's largest magnitude or of the scale itself."""

    amax: float = 0.0
    scale: float = 0.0


class Format(NamedTuple):
    D: int | None  # None: any
    quantized: int  # how many columns, from the first; the others stay bfloat16
    block: int  # columns that share a scale
    element: np.dtype[Any]
    scale: np.dtype[Any]
    rule: str
    floors: tuple[Floor, ...]  # those that kernels use; `quantize` takes the first
    pad: int = 0  # bytes after the scales, which mean nothing


AMAX_FLOOR, SCALE_FLOOR = Floor(amax=1e-4), Floor(scale=1e-4)
FORMATS = {
    "fp8_584": Format(512, 448, 64, E4M3, UE8M0, "pow2_ceil", (AMAX_FLOOR, SCALE_FLOOR), pad=1),
    "fp8_132": Format(128, 128, 128, E4M3, F32, "pow2_ceil", (AMAX_FLOOR,)),
    "fp8_132_linear": Format(128, 128, 128, E4M3, F32, "linear", (AMAX_FLOOR,)),
    "mxfp4_68": Format(128, 128, 32, E2M1, UE8M0, "pow2_ceil", (Floor(amax=6 * 2.0**-126), AMAX_FLOOR, SCALE_FLOOR)),
    "mxfp4_68_floor": Format(128, 128, 32, E2M1, UE8M0, "pow2_floor", (Floor(amax=2.0**-125),)),
    "nvfp4_288": Format(512, 512, 16, E2M1, E4M3, "e4m3", (Floor(scale=2.0**-9),)),
    "mxfp8_528": Format(512, 512, 32, E4M3, UE8M0, "pow2_ceil", (AMAX_FLOOR, SCALE_FLOOR)),
    "bf16": Format(None, 0, 1, E4M3, UE8M0, "pow2_ceil", (AMAX_FLOOR,)),
}


@dataclass(frozen=True)
class Quantizer:
    format: Format
    D: int
    hadamard: bool = False
    layout: str = "split"  # a page holds all its rows' data and then all their scales; or "interleaved", row by row
    page_rows: int = 1  # P

    @property
    def largest(self) -> float:
        """M: 448 for e4m3, and 6 for e2m1."""
        return float(ml_dtypes.finfo(self.format.element).max)

    @property
    def code_bytes(self) -> int:
        return self.format.quantized // 2 if self.format.element == E2M1 else self.format.quantized

    @property
    def data_bytes(self) -> int:
        return self.code_bytes + 2 * (self.D - self.format.quantized)

    @property
    def scale_bytes(self) -> int:
        return self.format.quantized // self.format.block * self.format.scale.itemsize

    @property
    def row_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes + self.format.pad

    def transform(self, rows: Array) -> Array:
        """[n, D] -> [n, D]: the Hadamard step, if there is one."""
        return rows @ _hadamard(self.D) * np.float32(self.D**-0.5) if self.hadamard else rows

    def quantize(self, rows: Array, floor: Floor | None = None) -> Array:
        """float32 [n, D] -> uint8 [n, row bytes]: codes, unquantised columns, scales, pad."""
        blocks = self.blocks(rows)
        scales = self.scales(np.abs(blocks).max(axis=2), floor or self.format.floors[0])  # [n, blocks]
        codes = self.codes(blocks, scales[:, :, None]).reshape(len(rows), self.format.quantized)
        plain = rows[:, self.format.quantized :].astype(BF16, order="C").view(np.uint8)
        pad = np.zeros((len(rows), self.format.pad), np.uint8)
        return np.concatenate([self.pack(codes), plain, self.encode_scales(scales), pad], axis=1)

    def blocks(self, rows: Array) -> Array:
        """[n, blocks, block]"""
        quantized, block = self.format.quantized, self.format.block
        return rows[:, :quantized].reshape(len(rows), quantized // block, block)

    def scales(self, amax: Array, floor: Floor) -> Array:
        """Each block's scale, from its largest magnitude."""
        amax = np.maximum(amax, np.float32(floor.amax))
        least = np.maximum(amax / np.float32(self.largest), np.float32(floor.scale))  # at which nothing saturates
        if self.format.rule == "linear":
            return least
        if self.format.rule == "e4m3":
            return np.minimum(least, 448).astype(E4M3).astype(F32)
        if self.format.rule == "pow2_floor":
            return np.ldexp(np.float32(1), np.frexp(amax)[1] - 3)  # 2^(floor(log2 amax) − 2)
        fraction, exponent = np.frexp(least)
        return np.ldexp(np.float32(1), exponent - (fraction == 0.5))  # the next power of two, unless it is one

    def codes(self, blocks: Array, scales: Array) -> Array:
        """The nearest elements, ties to even, saturating at M. One in each byte."""
        scaled = blocks * (1 / scales) if self.format.rule == "linear" else blocks / scales
        return np.clip(scaled, -self.largest, self.largest).astype(self.format.element).view(np.uint8)

    def pack(self, codes: Array) -> Array:
        """Two e2m1 codes share a byte, with the even column in the low nibble."""
        return codes[:, 0::2] | codes[:, 1::2] << 4 if self.format.element == E2M1 else codes

    def encode_scales(self, scales: Array) -> Array:
        """A ue8m0 byte is the exponent plus 127. A float32 is little-endian."""
        return scales.astype(self.format.scale, order="C").view(np.uint8)

    def unpack(self, kv_rows: Array) -> tuple[Array, Array, Array]:
        """The codes [n, quantised columns], the unquantised columns, and the scales [n, blocks] in float32."""
        codes = kv_rows[:, : self.code_bytes]
        if self.format.element == E2M1:
            codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), self.format.quantized)
        plain = kv_rows[:, self.code_bytes : self.data_bytes].copy().view(BF16)
        scales = kv_rows[:, self.data_bytes : self.data_bytes + self.scale_bytes].copy().view(self.format.scale)
        return codes, plain.astype(F32), scales.astype(F32)

    def dequantize(self, kv_rows: Array) -> Array:
        """uint8 [n, row bytes] -> float32 [n, D]"""
        codes, plain, scales = self.unpack(kv_rows)
        blocks = self.blocks(codes.view(self.format.element).astype(F32)) * scales[:, :, None]
        return np.concatenate([blocks.reshape(codes.shape), plain], axis=1)

    def stored(self, slots: Array) -> Array:
        """A negative slot stores nothing."""
        return slots >= 0

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        """Where each slot's data and its scales begin, in bytes from the start of the cache [pages, stride]."""
        page, row = np.divmod(slots, self.page_rows)
        if self.layout == "interleaved":
            data = page * stride + row * self.row_bytes
            return data, data + self.data_bytes
        scales = page * stride + self.page_rows * self.data_bytes
        return page * stride + row * self.data_bytes, scales + row * (self.scale_bytes + self.format.pad)

    def store(self, kv_rows: Array, slots: Array, kv_cache: Array) -> None:
        """Updates the contiguous cache in place. Every other byte keeps its value."""
        flat, stored = kv_cache.reshape(-1), self.stored(slots)
        for row, data, scales in zip(kv_rows[stored], *self.offsets(slots[stored], kv_cache.shape[1]), strict=True):
            flat[data : data + self.data_bytes] = row[: self.data_bytes]
            flat[scales : scales + self.scale_bytes] = row[self.data_bytes : self.data_bytes + self.scale_bytes]


@cache
def _hadamard(order: int) -> Array:
    """H[i, k] = (−1)^popcount(i & k), for an order that is a power of two."""
    if order == 1:
        return np.ones((1, 1), F32)
    half = _hadamard(order // 2)
    return np.block([[half, half], [half, -half]])
