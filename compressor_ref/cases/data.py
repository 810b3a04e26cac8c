"""The inputs of a case, bit-identical on every machine and NumPy version.

Every value is looked up in a table by 8 or 16 bits of the raw PCG64 stream. NumPy promises that stream, but not its
distributions.
"""

from functools import cache
from itertools import accumulate
from math import isqrt, prod, sqrt
from typing import Any
from zlib import crc32

import numpy as np

from ..errors import InputError
from ..names import ROPE_SCALARS
from ..reference.api import float_dtype
from ..reference.arrays import CACHE_PIECE, FLOAT32, Array
from ..reference.cache import Paging
from ..reference.rope import rope_tables
from ..reference.walk import Walk
from .fields import Case
from .pages import SPARE_PAGES, lay_out, live_columns, table_width
from .steps import Step

TABLE = 1 << 16
FINE_GRID = 2.0**-13  # of ape and the cache: too fine for io, so that rounding either of them shows
LARGE_SCORE = 128  # exp overflows float32 past 88.7, and vanishes below -103


def walk_of(case: Case, step: Step) -> Walk:
    return Walk(case.cmp_ratio, case.coff, case.head_dim, case.token_shape(step), step.lengths).placed(step.positions)


def refuse_oversize(case: Case, max_gib: float) -> None:
    """Adds up the golden's arrays from the fields alone."""
    steps, width = case.steps, case.coff * case.head_dim
    pages = SPARE_PAGES + max(sum(len(live_columns(case, each)) for each in step.positions) for step in steps)
    token_width = case.hidden if case.entry == "x" else 2 * width
    copies = 2 if case.grad else 1  # an input, and its gradient
    elements = (len(steps) + 1) * pages * case.block_size * 2 * width + 2 * case.cmp_ratio * width
    elements += 2 * width * case.hidden * (1 + case.grad * len(steps)) if case.entry == "x" else 0
    for step in steps:
        walk = walk_of(case, step)
        elements += copies * walk.token_count * token_width + len(step.lengths) * table_width(case, step)
        elements += walk.row_count * (3 * case.head_dim + 3 * case.grad * prod(walk.window_shape))
    if not (size := 4 * elements / 2**30) <= max_gib:
        raise InputError(
            f"the case's arrays would take {size:,.1f} GiB, over the limit of {max_gib:g} GiB; "
            "raise it with --max-gib (max_gib= in Python)"
        )


def make_inputs(case: Case) -> list[dict[str, Any]]:
    """The inputs of each call. They share the weights, and only the first has a `state_cache`."""
    draw, layout, width = _Draw(case), lay_out(case), case.coff * case.head_dim
    shared: dict[str, Any] = {"cmp_ratio": case.cmp_ratio, "coff": case.coff, "cache_mode": case.cache_mode}
    shared["state_cache_stride_dim0"] = case.block_size * 2 * width + case.cache_gap
    if case.entry == "x":
        shared |= {name: draw(name, draw.weights, (width, case.hidden)) for name in ("wkv", "wgate")}
    if case.exit == "rope":
        shared |= ROPE_SCALARS | {"rope_head_dim": case.rope_head_dim, "rotary_mode": case.rotary_mode}
        shared["norm_weight"] = 1 + draw("norm_weight", draw.fine, (case.head_dim,)) / 4
    state = draw("state_cache", draw.fine, (layout.pages, case.block_size, 2 * width))
    ape = draw("ape", draw.fine, (case.cmp_ratio, width))
    _shape_scores(case, ape, state[..., width:])
    shared["ape"] = ape if case.ape else None

    calls = [
        shared | _call_inputs(case, draw, step, index) | {"state_block_table": table}
        for index, (step, table) in enumerate(zip(case.steps, layout.tables, strict=True))
    ]
    if case.nan_unused:
        state = _only_history(case, state, layout.tables[0])
    calls[0]["state_cache"] = state
    return calls


class _Draw:
    """Draws a case's tensors, each from a stream of its own."""

    def __init__(self, case: Case) -> None:
        self.seed, io = case.seed, float_dtype(case.dtype)
        if case.data == "normal":
            unit = self.fine = _normal().astype(FLOAT32)
            weights = _normal() / sqrt(case.hidden)
        else:
            # Products of H such numbers add up exactly in float32: H·63·64/3 is under 2²⁴ up to H = 10240.
            limit = 63 if case.hidden <= 10240 else max(1, isqrt(61**2 * 10240 // case.hidden))
            unit, self.fine = _whole(limit, 256) / 32, (_whole(2**14 - 1, TABLE) * FINE_GRID).astype(FLOAT32)
            variance = case.hidden * (limit * (limit + 1) // 3) ** 2 // 32**2
            weights = _whole(limit, 256) / 2 ** (variance.bit_length() // 2)  # projections of order 1
        self.io, self.weights = (values.astype(FLOAT32).astype(io) for values in (unit, weights))
        self.tokens = {"x": self.io, "projected": self.fine, "projected_io": self.fine.astype(io)}[case.entry]

    def __call__(self, name: str, table: Array, shape: tuple[int, ...]) -> Array:
        stream = np.random.PCG64([self.seed, crc32(name.encode())])
        dtype, count = table.dtype, prod(shape)
        if len(table) == 256:  # two values for each lookup, which halves the time
            table = np.stack([np.tile(table, 256), table.repeat(256)], axis=1).view(np.uint32).ravel()
        values = np.empty(-(-count * dtype.itemsize // table.itemsize), table.dtype)
        for begin in range(0, len(values), CACHE_PIECE):
            piece = values[begin : begin + CACHE_PIECE]
            np.take(table, _sixteen_bits(stream, len(piece)), mode="wrap", out=piece)
        return values.view(dtype)[:count].reshape(shape)


def _sixteen_bits(stream: "np.random.PCG64", count: int) -> Array:
    return stream.random_raw(-(-count // 4)).astype("<u8", copy=False).view("<u2")[:count]


def _whole(limit: int, size: int) -> Array:
    """A table of the whole numbers in [-limit, limit], with mean 0."""
    half = (np.arange(size // 2, dtype=np.int64) * (2 * limit + 1) + size // 2) // size
    return np.concatenate([half, -half]).astype(np.float64)


@cache
def _normal() -> Array:
    """A table with mean 0 and variance 1. A sum of 12 uniform numbers is near enough to normal, and needs no libm."""
    sums = _sixteen_bits(np.random.PCG64(0), 6 * TABLE).reshape(-1, 12).sum(axis=1, dtype=np.int64)
    half = (sums - 6 * (TABLE - 1)) / TABLE
    return np.concatenate([half, -half])


def _shape_scores(case: Case, ape: Array, cached_scores: Array) -> None:
    if case.data == "large_scores":
        # The same offset down a whole column, history included, leaves the softmax as spread as before.
        offsets = np.tile(np.where(np.arange(case.head_dim) % 2, -LARGE_SCORE, LARGE_SCORE), case.coff)
        ape += offsets
        cached_scores += offsets
    if case.data == "rising":
        order = np.arange(case.cmp_ratio)[:, None] + case.cmp_ratio * np.arange(case.coff).repeat(case.head_dim)
        ape += order * 2**16 // (case.coff * case.cmp_ratio) * FINE_GRID


def _call_inputs(case: Case, draw: _Draw, step: Step, index: int) -> dict[str, Any]:
    walk = walk_of(case, step)
    inputs: dict[str, Any] = {
        name: None if values is None else np.array(values, np.int32)
        for name, values in {
            "cu_seqlens": (0, *accumulate(step.lengths)) if walk.packed else None,
            "seqused": step.seqused,
            "start_pos": step.start_pos,
            "sequence_ids": step.sequence_ids,
        }.items()
    }
    columns = {"x": case.hidden} if case.entry == "x" else dict.fromkeys(("kv_proj", "score_proj"), walk.width)
    for name, width in columns.items():
        tokens = draw(f"{name} {index}", draw.tokens, (walk.token_count, width))
        in_prefix = np.flatnonzero((walk.token_positions >= 0) & (walk.token_positions < case.shared_prefix))
        if in_prefix.size:
            positions = walk.token_positions[in_prefix]
            tokens[in_prefix] = draw(f"{name} prefix", draw.tokens, (positions.max() + 1, width))[positions]
        if case.nan_unused:
            tokens[walk.token_positions < 0] = np.nan
        inputs[name] = tokens.reshape(*walk.token_shape, width)

    by_row = {}
    if case.grad:
        by_row["d_cmp_kv"] = draw(f"d_cmp_kv {index}", draw.io, (walk.row_count, case.head_dim))
    if case.exit == "rope":
        positions = np.zeros(walk.row_count, int)
        for run in walk.runs:
            positions[run.rows] = np.array(run.groups) * case.cmp_ratio
        by_row["rope_sin"], by_row["rope_cos"] = rope_tables(positions, case.rope_head_dim, case.rotary_mode)
    for name, values in by_row.items():
        if case.nan_unused:
            values[~walk.valid_rows] = np.nan
        inputs[name] = values.reshape(*walk.row_shape, values.shape[1])
    return inputs


def _only_history(case: Case, state: Array, table: Array) -> Array:
    """The cache with NaN in every row that the first call does not read."""
    reads = Paging(table, len(state), case.block_size, stride=0).reads(walk_of(case, case.steps[0]))
    kept = np.full_like(state, np.nan)
    kept[reads.page, reads.row] = state[reads.page, reads.row]
    return kept
