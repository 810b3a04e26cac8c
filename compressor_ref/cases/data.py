"""The inputs of a case."""

from functools import cache
from itertools import accumulate
from math import isqrt, sqrt
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, Array, float_dtype
from ..operator.layout import BatchLayout
from ..spec import hifloat8
from ..spec.norm_rope import rope_angles, rope_tables
from .draw import TABLE, draw, normal, whole_numbers
from .fields import Case
from .pages import kv_format_of, kv_pages, state_pages
from .steps import Step

FINE_GRID = 2.0**-13  # of ape and the cache: too fine for io, so that rounding either of them shows
LARGE_SCORE = 128  # exp overflows float32 past 88.7, and vanishes below -103
SPREAD_SCORE = 150  # a score moves by this much either way, or stays
EDGE_FACTORS = (1, 0, 2.0**-10, 2.0**-24, 2.0**13, 2.0**-16)  # of the kv of one window after another
OUTLIER = 2.0**10  # of one column, in the windows whose factor is 1
HIFLOAT8_SPREAD = 16  # the deviation of its values, so that most of its kinds of code turn up


def make_inputs(case: Case) -> list[dict[str, Any]]:
    """The inputs of each call. They share the weights, and the caches as they are before the first."""
    data, pages = _Data(case), state_pages(case)
    shared = data.weights() | data.cache_and_ape(pages.count)
    shared |= {name: getattr(case, name) for name in ("cmp_ratio", "coff", "cache_mode", "ring_policy")}
    shared["state_cache_stride_dim0"] = case.block_size * 2 * data.width + case.cache_gap
    if case.nan_unused:
        shared["state_cache"] = _only_history(shared["state_cache"], pages.layouts[0])
    if case.exit != "pooled":
        shared |= {name: getattr(case, name) for name in ("rope_head_dim", "rotary_mode", "norm_eps")}
        shared["norm_weight"] = data.draw("norm_weight", _norm_weights(), case.head_dim) if case.norm else None
    calls = [
        shared | _batch(step, layout) | data.tokens(index, layout) | data.by_output_row(index, layout)
        for index, (step, layout) in enumerate(zip(case.steps, pages.layouts, strict=True))
    ]
    if case.exit == "quantized":
        kv = kv_pages(case, pages.layouts)
        tail = {name: getattr(case, name) for name in ("kv_layout", "kv_page_rows", "hadamard")}
        tail |= {"kv_format": kv_format_of(case), "kv_cache": data.draw("kv_cache", _bytes(), *kv.shape)}
        for inputs, slots, layout in zip(calls, kv.slots, pages.layouts, strict=True):
            inputs |= tail | {"kv_slots": slots.reshape(layout.row_shape)}
    return calls


def _batch(step: Step, layout: BatchLayout) -> dict[str, Any]:
    lists = {
        "cu_seqlens": (0, *accumulate(step.lengths)) if layout.packed else None,
        "seqused": step.seqused,
        "start_pos": step.start_pos,
        "sequence_ids": step.sequence_ids,
    }
    arrays = {name: None if values is None else np.array(values, np.int32) for name, values in lists.items()}
    return arrays | {"state_block_table": layout.spec.table}


class _Data:
    """Draws a case's float tensors from three tables: of x, of the weights, and of what is float32."""

    def __init__(self, case: Case) -> None:
        self.case, self.io, self.width = case, float_dtype(case.dtype), case.coff * case.head_dim
        if case.data == "normal":
            self.unit, self.weight, self.fine = normal(), normal() / sqrt(case.hidden), normal()
        else:
            # Products of H such numbers add up exactly in float32: H·63·64/3 is under 2²⁴ up to H = 10240.
            limit = 63 if case.hidden <= 10240 else max(1, isqrt(61**2 * 10240 // case.hidden))
            variance = case.hidden * (limit * (limit + 1) // 3) ** 2 // 32**2
            self.unit, self.fine = whole_numbers(limit, 256) / 32, whole_numbers(2**14 - 1) * FINE_GRID
            self.weight = whole_numbers(limit, 256) / 2 ** (variance.bit_length() // 2)  # projections of order 1
        self.token_tables = self._token_tables()
        self.gradient_table = self._in_io(self.unit, case.grad_exp)

    def draw(self, name: str, table: Array, *shape: int) -> Array:
        return draw(self.case.seed, name, table, shape)

    def _in_io(self, table: Array, exponent: int) -> Array:
        return np.ldexp(table.astype(FLOAT32), exponent).astype(self.io)

    def _token_tables(self) -> dict[str, Array]:
        case = self.case
        if case.entry in ("x", "hifloat8"):
            return {"x": self._in_io(self.unit, case.x_exp) if case.entry == "x" else _hifloat8_codes()}
        dtype = FLOAT32 if case.entry == "projected" else self.io
        exponents = {"kv_proj": case.kv_exp, "score_proj": case.score_exp}
        return {name: np.ldexp(self.fine.astype(FLOAT32), each).astype(dtype) for name, each in exponents.items()}

    def weights(self) -> dict[str, Any]:
        case, shape = self.case, (self.width, self.case.hidden)
        if case.entry == "x":
            exponents = {"wkv": case.kv_exp - case.x_exp, "wgate": case.score_exp - case.x_exp}
            return {name: self.draw(name, self._in_io(self.weight, each), *shape) for name, each in exponents.items()}
        if case.entry != "hifloat8":
            return {}
        near_one = (1 + whole_numbers(2**14 - 1) * FINE_GRID / 4) / HIFLOAT8_SPREAD
        for_weights = (near_one / sqrt(case.hidden)).astype(FLOAT32)  # projections of order 1
        return {
            **{name: self.draw(name, _hifloat8_codes(), *shape) for name in ("wkv", "wgate")},
            **{name: self.draw(name, for_weights, self.width) for name in ("wkv_descale", "wgate_descale")},
            "x_descale": self.draw("x_descale", near_one.astype(FLOAT32), 1),
        }

    def cache_and_ape(self, pages: int) -> dict[str, Any]:
        case, fine = self.case, self.fine.astype(FLOAT32)
        cache = self.draw("state_cache", fine, pages, case.block_size, 2 * self.width)
        ape = self.draw("ape", fine, case.cmp_ratio, self.width)
        kv, scores = cache[..., : self.width], cache[..., self.width :]
        if case.data == "large_scores":
            # The same offset down a whole column, history included, leaves the softmax as spread as before.
            offsets = np.tile(np.where(np.arange(case.head_dim) % 2, -LARGE_SCORE, LARGE_SCORE), case.coff)
            ape += offsets
            scores += offsets
        if case.data == "spread_scores":
            levels = (whole_numbers(1) * SPREAD_SCORE).astype(FLOAT32)
            ape += self.draw("ape spread", levels, *ape.shape)
            scores += self.draw("cache spread", levels, *scores.shape)
        if case.data == "rising":
            order = np.arange(case.cmp_ratio)[:, None] + case.cmp_ratio * np.arange(case.coff).repeat(case.head_dim)
            ape += order * 2**16 // (case.coff * case.cmp_ratio) * FINE_GRID
        for values, exponent in ((kv, case.kv_exp), (scores, case.score_exp), (ape, case.score_exp)):
            if exponent:
                values *= 2.0**exponent
        return {"state_cache": cache, "ape": ape if case.ape else None}

    def tokens(self, index: int, layout: BatchLayout) -> dict[str, Array]:
        case, inputs = self.case, {}
        for name, table in self.token_tables.items():
            width = case.hidden if name == "x" else self.width
            tokens = self.draw(f"{name} {index}", table, layout.token_count, width)
            if case.shared_prefix:
                positions = layout.token_positions[1]
                in_prefix = np.flatnonzero((positions >= 0) & (positions < case.shared_prefix))
                prefix = self.draw(f"{name} prefix", table, positions[in_prefix].max(initial=0) + 1, width)
                tokens[in_prefix] = prefix[positions[in_prefix]]
            if case.data == "edge_rows" and name != "score_proj" and case.entry != "hifloat8":
                tokens = self._edge_rows(name, tokens, layout.token_positions[1])
            if case.nan_unused:
                tokens[layout.token_positions[1] < 0] = hifloat8.NAN if case.entry == "hifloat8" else np.nan
            inputs[name] = tokens.reshape(*layout.token_shape, width)
        return inputs

    def _edge_rows(self, name: str, tokens: Array, positions: Array) -> Array:
        window = self.case.coff * self.case.cmp_ratio
        factors = np.array(EDGE_FACTORS, FLOAT32)[positions // window % len(EDGE_FACTORS), None]
        if name == "x":  # it makes the scores too, and large ones would leave one row of each window
            return (tokens * np.minimum(factors, 1)).astype(tokens.dtype)
        scaled = tokens * factors
        scaled[:, 0 :: self.case.head_dim] *= np.where(factors == 1, OUTLIER, 1)
        return scaled.astype(tokens.dtype)

    def by_output_row(self, index: int, layout: BatchLayout) -> dict[str, Array]:
        case, inputs = self.case, {}
        if case.grad:
            inputs["d_cmp_kv"] = self.draw(f"d_cmp_kv {index}", self.gradient_table, layout.row_count, case.head_dim)
        if case.exit != "pooled" and case.rope_head_dim:
            angles = rope_angles(layout.row_positions, case.rope_head_dim, case.rotary_mode)
            inputs["rope_cos"], inputs["rope_sin"] = rope_tables(angles)
        if case.nan_unused:
            for values in inputs.values():
                values[~layout.valid_rows] = np.nan
        if case.exit != "pooled":
            inputs["rope_positions"] = layout.row_positions
        return {name: values.reshape(*layout.row_shape, *values.shape[1:]) for name, values in inputs.items()}


def _only_history(cache: Array, layout: BatchLayout) -> Array:
    """The cache with NaN in every row that the call does not read."""
    kept, reads = np.full_like(cache, np.nan), layout.reads
    kept[reads.page, reads.row] = cache[reads.page, reads.row]
    return kept


@cache
def _norm_weights() -> Array:
    """From 1/64 to 4, one in eight negative. They have 8 bits, as a checkpoint's do, so io holds them."""
    index = np.arange(TABLE)
    exponents = np.array([-6, -3, -1, -1, 0, 0, 0, 1])[index >> 7 & 7]
    return (np.ldexp(1 + (index & 127) / 128, exponents) * np.where(index >> 10 & 7, 1, -1)).astype(FLOAT32)


@cache
def _bytes() -> Array:
    return np.arange(TABLE).astype(np.uint8)


@cache
def _hifloat8_codes() -> Array:
    """Of normal values, each as the next code up in magnitude."""
    rising = np.argsort(hifloat8.VALUES[: hifloat8.NAN])
    magnitudes = rising[np.searchsorted(hifloat8.VALUES[rising], np.abs(normal()) * HIFLOAT8_SPREAD)]
    return np.where(normal() < 0, magnitudes | 0x80, magnitudes).astype(np.uint8)
