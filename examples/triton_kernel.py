"""A fused serving kernel in Triton: from the projections of c4a to a paged fp8_584 cache.

compressor-ref run examples/triton_kernel.py:backend --model c4a --set entry=projected --set exit=quantized

Without a GPU, put TRITON_INTERPRET=1 in front.
"""

import os

import torch
import triton
import triton.language as tl

import compressor_ref.torch

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
R, D, ROPE, BLOCK = map(tl.constexpr, (4, 512, 64, 64))  # the ratio, the head size, RoPE's columns, a scale's columns
C = tl.constexpr(2 * D)


@triton.jit
def store_state(kv, score, ape, positions, slots, state, block_size, page_stride):
    """One program for each token."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, C)
    slot = tl.load(slots + token)
    if slot >= 0:
        row = state + slot // block_size * page_stride + slot % block_size * 2 * C
        bias = tl.load(ape + tl.load(positions + token) % R * C + columns)
        tl.store(row + columns, tl.load(kv + token * C + columns).to(tl.float32))
        tl.store(row + C + columns, tl.load(score + token * C + columns).to(tl.float32) + bias)


# The next two round by integer arithmetic, since the casts of Triton's interpreter truncate.


@triton.jit
def bfloat16_bits(values):
    bits = values.to(tl.uint32, bitcast=True)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@triton.jit
def e4m3_codes(values):
    """For magnitudes up to 448."""
    size = tl.abs(values)
    bits = size.to(tl.uint32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.uint32, bitcast=True) & 15  # beside 2^14, float32 has steps of 2^-9
    return tl.where(size < 0.015625, subnormal, normal) | values.to(tl.uint32, bitcast=True) >> 31 << 7


@triton.jit
def compress(kv, score, ape, positions, sequences, start_pos, state, table, table_width, block_size, page_stride,
             weight, eps, cos_sin, kv_slots, kv_cache, page_rows, kv_stride):  # fmt: skip
    """One program for each token. Those that finish a group with a slot write its row."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    slot = tl.load(kv_slots + token)
    if slot >= 0:
        last, sequence = tl.load(positions + token), tl.load(sequences + token)
        back = -(tl.arange(0, 2 * R)[:, None] + 1 - 2 * R)  # the previous group, then this one
        position, within = last - back, tl.where(back < R, D, 0) + columns[None, :]
        is_new = position >= tl.load(start_pos + sequence)
        is_history = (position >= 0) & ~is_new
        page = tl.load(table + sequence * table_width + position // block_size, mask=is_history, other=0)
        old = state + page.to(tl.int64) * page_stride + position % block_size * 2 * C + within
        new = (token - back) * C + within
        values = tl.load(kv + new, mask=is_new, other=0).to(tl.float32) + tl.load(old, mask=is_history, other=0)
        scores = tl.load(score + new, mask=is_new, other=0).to(tl.float32) + tl.load(old + C, mask=is_history, other=0)
        scores += tl.load(ape + position % R * C + within, mask=is_new, other=0)
        scores = tl.where(position >= 0, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        row = tl.sum(weights * values, 0) / tl.sum(weights, 0)

        row = row * tl.rsqrt(tl.sum(row * row) / D + eps) * tl.load(weight + columns)
        pair = tl.arange(0, D // 2) - (D - ROPE) // 2
        angles = cos_sin + (last + 1 - R) * ROPE + pair
        cos, sin = tl.load(angles, mask=pair >= 0, other=1), tl.load(angles + ROPE // 2, mask=pair >= 0, other=0)
        a, b = tl.split(tl.reshape(row, (D // 2, 2)))
        bits = bfloat16_bits(tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (D,)))

        blocks = tl.reshape((bits << 16).to(tl.float32, bitcast=True), (D // BLOCK, BLOCK))
        least = (tl.maximum(tl.max(tl.abs(blocks), 1), 1e-4) / 448).to(tl.uint32, bitcast=True)
        exponent = (least + 0x7FFFFF) >> 23  # of the next power of two, with its bias
        codes = tl.reshape(e4m3_codes(blocks * (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]), (D,))

        first = kv_cache + slot // page_rows * kv_stride
        data, scales = first + slot % page_rows * 576, first + page_rows * 576 + slot % page_rows * 8
        tl.store(data + columns, codes.to(tl.uint8), mask=columns < D - ROPE)
        for byte in tl.static_range(2):
            tl.store(data + 2 * columns - (D - ROPE) + byte, (bits >> 8 * byte).to(tl.uint8), mask=columns >= D - ROPE)
        block = tl.arange(0, D // BLOCK)
        tl.store(scales + block, exponent.to(tl.uint8), mask=block < (D - ROPE) // BLOCK)


@compressor_ref.torch.backend(device=DEVICE)
def backend(token_positions, token_sequences, token_state_slots, token_kv_slots, cos_sin_table, **i):
    """The adapter. Both caches are updated in place."""
    built_for = {"cmp_ratio": 4, "coff": 2, "cache_mode": 1, "rope_head_dim": 64, "rotary_mode": 2}
    built_for |= {"kv_format": "fp8_584", "kv_layout": "split", "hadamard": False}
    if any(i.get(name) != value for name, value in built_for.items()):
        raise NotImplementedError("only c4a, from a linear cache into split pages of fp8_584")
    if any(i.get(name) is None for name in ("kv_proj", "ape", "norm_weight")):
        raise NotImplementedError("only from the projections, with ape and a norm")
    state, table, kv_cache, grid = i["state_cache"], i["state_block_table"], i["kv_cache"], (len(token_positions),)
    start_pos = torch.zeros(len(table), dtype=torch.int32, device=DEVICE) if i["start_pos"] is None else i["start_pos"]
    rows, pages = (i["kv_proj"], i["score_proj"], i["ape"], token_positions), (state.shape[1], state.stride(0))
    norm_and_rope = i["norm_weight"], i["norm_eps"], cos_sin_table
    to_bytes = token_kv_slots, kv_cache, i["kv_page_rows"], kv_cache.stride(0)
    if len(token_positions):
        compress[grid](
            *rows, token_sequences, start_pos, state, table, table.shape[1], *pages, *norm_and_rope, *to_bytes
        )
        store_state[grid](*rows, token_state_slots, state, *pages)
    return {}
