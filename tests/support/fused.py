"""Emulated fused kernels, all correct, that go on to quantise and store. They share no code with the reference."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .kernels import F32, Kernel, blocks_of, split_in, truncating

E4M3 = np.array(
    [(code & 7) * 2.0**-9 if code < 8 else (8 + (code & 7)) * 2.0 ** ((code >> 3) - 10) for code in range(127)]
)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The block, the magnitudes of the codes, the scale rule, and the floors that kernels use: of amax, and of the scale.
FORMATS = {
    "fp8_584": (64, E4M3, "ceil", [(1e-4, 0), (0, 1e-4)]),
    "fp8_132": (128, E4M3, "ceil", [(1e-4, 0)]),
    "fp8_132_linear": (128, E4M3, "linear", [(1e-4, 0)]),
    "mxfp4_68": (32, E2M1, "ceil", [(6 * 2.0**-126, 0), (1e-4, 0), (0, 1e-4)]),
    "mxfp4_68_floor": (32, E2M1, "floor", [(2.0**-125, 0)]),
    "nvfp4_288": (16, E2M1, "e4m3", [(0, 2.0**-9)]),
    "mxfp8_528": (32, E4M3, "ceil", [(1e-4, 0), (0, 1e-4)]),
}


def nearest(magnitudes, grid, ties_to_zero=False):
    middles = (grid[:-1] + grid[1:]) / 2
    below, above = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    return below if ties_to_zero else np.where(below % 2 == 0, below, above)


def butterflies(rows):
    for step in 2 ** np.arange(rows.shape[1].bit_length() - 1):
        pairs = rows.reshape(len(rows), -1, 2, step)
        rows = np.stack([pairs[:, :, 0] + pairs[:, :, 1], pairs[:, :, 0] - pairs[:, :, 1]], axis=2).reshape(rows.shape)
    return rows / np.sqrt(F32(rows.shape[1]))


@dataclass(frozen=True)
class Fused(Kernel):
    floor: int = 0
    ties_to_zero: bool = False  # and no −0
    by_logarithm: bool = False  # and with reciprocals
    pad: int | None = None
    returns: str = "kv_cache_out"

    def scales(self, amax, kv_format):
        _, grid, rule, floors = FORMATS[kv_format]
        least_amax, least_scale = map(F32, floors[self.floor % len(floors)])
        amax = np.maximum(amax, least_amax)
        wanted = np.maximum(amax * F32(1 / grid[-1]) if self.by_logarithm else amax / F32(grid[-1]), least_scale)
        if rule == "linear":
            return wanted, wanted.view(np.uint8)
        if rule == "e4m3":
            code = nearest(wanted, E4M3)
            return E4M3[code].astype(F32), code
        if rule == "floor":
            exponent = np.floor(np.log2(amax.astype(float))) - 2
        else:
            exponent = np.ceil(np.log2(wanted if self.by_logarithm else wanted.astype(float)))
        scales = (2.0**exponent).astype(F32)
        return scales, scales.view(np.uint8) if kv_format == "fp8_132" else exponent + 127

    def quantize(self, rows, kv_format):
        """The data bytes and the scale bytes."""
        if kv_format == "bf16":
            return rows.astype(ml_dtypes.bfloat16).view(np.uint8), np.zeros((len(rows), 0), np.uint8)
        block, grid, _, _ = FORMATS[kv_format]
        count = 448 if kv_format == "fp8_584" else rows.shape[1]
        blocks = rows[:, :count].reshape(len(rows), count // block, block)
        scales, scale_bytes = self.scales(np.abs(blocks).max(axis=2), kv_format)
        scaled = blocks * (1 / scales[..., None]) if self.by_logarithm else blocks / scales[..., None]
        codes = nearest(np.abs(scaled), grid, self.ties_to_zero)
        negative = np.signbit(scaled) & ((codes > 0) | (not self.ties_to_zero))
        codes = (codes + negative * (128 if grid is E4M3 else 8)).reshape(len(rows), count)
        codes = codes if grid is E4M3 else codes[:, ::2] + 16 * codes[:, 1::2]
        plain = rows[:, count:].astype(ml_dtypes.bfloat16).view(np.uint8)
        return np.hstack([codes, plain]).astype(np.uint8), scale_bytes.astype(np.uint8)

    def exit(self, rows, i, io):
        if "kv_format" not in i:
            return super().exit(rows, i, io)
        shape, rows = rows.shape[:-1], np.nan_to_num(rows.reshape(-1, rows.shape[-1]))
        if i["hadamard"] and len(rows):
            rows = self.after("hadamard", butterflies(rows), io)
        data, scales = self.quantize(rows, i["kv_format"])
        pads = int(i["kv_format"] == "fp8_584")
        if self.returns == "kv_rows":
            whole = np.hstack([data, scales, np.full((len(rows), pads), self.pad or 0, np.uint8)])
            return {"kv_rows": whole.reshape(*shape, whole.shape[1])}
        cache, per_page, d, n = i["kv_cache"], i["kv_page_rows"], data.shape[1], scales.shape[1] + pads
        for slot, own_data, own_scales in zip(i["kv_slots"].ravel(), data, scales, strict=True):
            if slot >= 0:
                page, row = cache[slot // per_page], slot % per_page
                at, scales_at = (row * d, per_page * d + row * n)
                if i["kv_layout"] == "interleaved":
                    at, scales_at = row * (d + n), row * (d + n) + d
                page[at : at + d], page[scales_at : scales_at + len(own_scales)] = own_data, own_scales
                if pads and self.pad is not None:
                    page[scales_at + n - 1] = self.pad
        return {"kv_cache_out": cache}


FUSED = {
    "no_rounding": Fused(by_logarithm=True),
    "like_deepseek": Fused(rounds_after=("pool", "weight", "rope", "hadamard"), returns="kv_rows", pad=7),
    "like_vllm": Fused(rounds_after=("rope",), softmax="exp2", floor=1, by_logarithm=True, pad=0),
    "like_sglang": Fused(softmax="online", floor=1, ties_to_zero=True, cut=split_in(4)),
    "every_step": Fused(rounds_after=("pool", "norm", "weight", "rope", "hadamard"), floor=2, own_tables=True),
    "tensor_core": Fused(rounds_after=("norm", "hadamard"), add=truncating, cut=blocks_of(64), softmax="logsumexp"),
}
backend = FUSED["like_vllm"]
