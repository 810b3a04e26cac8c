"""The operator's entry points. docs/operator.md gives every shape and rule."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..names import dtype_name
from .arrays import FLOAT32, Array, DType
from .backward import backward
from .cache import warn_of_page_zero
from .forward import forward
from .validate import FLOATS, Inputs, prepare, prepare_without_cache, tensor

Integers = Array | list[int] | list[list[int]] | None


@dataclass(frozen=True)
class Outputs:
    """R is [B, ceil(S/r)] for BSH and [min(T, T//r + B)] for TH. Padding rows are zero."""

    cmp_kv: Array  # R + [D]
    state_cache_out: Array | None  # None without a cache
    softmax_score: Array | None  # R + [coff·r, D]; None without grad_enabled
    kv: Array | None  # the same
    valid_rows: Array  # R, bool: which rows are not padding


@dataclass(frozen=True)
class Gradients:
    d_x: Array
    d_wkv: Array
    d_wgate: Array
    d_ape: Array


@dataclass(frozen=True)
class ProjectedGradients:
    d_kv_proj: Array
    d_score_proj: Array
    d_ape: Array


def compressor(
    x: Array,  # [B, S, H] or [T, H]
    wkv: Array,  # [C, H], with C = coff·D
    wgate: Array,  # [C, H]
    state_cache: Array | None,  # [pages, block_size, 2C], float32
    ape: Array | None,  # [r, C], float32
    cmp_ratio: int = 4,  # r
    *,
    state_block_table: Integers = None,  # cache_mode=1: [B, n]; cache_mode=2: [B]
    cu_seqlens: Integers = None,  # [B+1], for [T, H] only
    seqused: Integers = None,  # [B]
    start_pos: Integers = None,  # [B]
    coff: int = 1,
    cache_mode: int = 1,
    grad_enabled: bool = False,
    inplace: bool = False,
) -> Outputs:
    """Pools every `cmp_ratio` tokens into one row, by a softmax average of each column.

    The dtype of `x` sets the precision: bfloat16 and float16 round as a device does, float32 leaves those roundings
    out, and float64 computes everything in float64. No argument is changed, except the cache with `inplace=True`.
    """
    return _forward(locals())


def compressor_grad(
    x: Array,
    wkv: Array,
    wgate: Array,
    d_cmp_kv: Array,  # R + [D]
    softmax_score: Array,  # R + [coff·r, D], as the forward saved it
    kv: Array,  # the same
    cmp_ratio: int = 4,
    *,
    cu_seqlens: Integers = None,
    seqused: Integers = None,
    start_pos: Integers = None,
    coff: int = 1,
) -> Gradients:
    """The gradients of `compressor`. Rows that came from the cache get none."""
    return Gradients(**_backward(locals()))


def compressor_projected(
    kv_proj: Array,  # [B, S, C] or [T, C], float32 or io
    score_proj: Array,  # the same, without ape
    state_cache: Array | None,
    ape: Array | None,
    cmp_ratio: int = 4,
    *,
    state_block_table: Integers = None,
    cu_seqlens: Integers = None,
    seqused: Integers = None,
    start_pos: Integers = None,
    coff: int = 1,
    cache_mode: int = 1,
    grad_enabled: bool = False,
    inplace: bool = False,
    dtype: Any = None,  # of cmp_kv; by default that of kv_proj
) -> Outputs:
    """`compressor`, starting after the two matrix products."""
    return _forward(locals())


def compressor_projected_grad(
    kv_proj: Array,
    score_proj: Array,
    d_cmp_kv: Array,
    softmax_score: Array,
    kv: Array,
    cmp_ratio: int = 4,
    *,
    cu_seqlens: Integers = None,
    seqused: Integers = None,
    start_pos: Integers = None,
    coff: int = 1,
) -> ProjectedGradients:
    """The gradients of `compressor_projected`, in the shape and dtype of `kv_proj`."""
    return ProjectedGradients(**_backward(locals()))


def compressor_rope(
    *,
    x: Array | None = None,
    wkv: Array | None = None,
    wgate: Array | None = None,
    kv_proj: Array | None = None,  # with score_proj, in place of the three above
    score_proj: Array | None = None,
    state_cache: Array | None,
    ape: Array | None,
    norm_weight: Array,  # [D]
    rope_sin: Array,  # R + [rope_head_dim]
    rope_cos: Array,  # the same
    rope_head_dim: int = 64,
    rotary_mode: int = 1,  # 1 pairs column i with i + rope_head_dim/2; 2 pairs 2i with 2i+1
    norm_eps: float = 1e-6,
    cmp_ratio: int = 4,
    state_block_table: Integers = None,
    cu_seqlens: Integers = None,
    seqused: Integers = None,
    start_pos: Integers = None,
    coff: int = 1,
    cache_mode: int = 1,
    inplace: bool = False,
    dtype: Any = None,
) -> Outputs:
    """`compressor` or `compressor_projected`, then RMSNorm and RoPE, with one rounding at the end."""
    if norm_weight is None:
        raise InputError("norm_weight is missing, but must be a NumPy array")
    if x is not None and kv_proj is not None:
        raise InputError("x and kv_proj are both given, but the operator starts from one of them")
    return _forward(locals())


def float_dtype(dtype: Any) -> DType:
    name = dtype_name(dtype)
    for known in FLOATS:
        if known.name == name:
            return known
    raise InputError(f"dtype is {dtype!r}, but must be one of {', '.join(known.name for known in FLOATS)}")


def _forward(arguments: Inputs) -> Outputs:
    call = prepare(arguments, None if arguments.get("dtype") is None else float_dtype(arguments["dtype"]))
    walk, cache, save = call.walk, arguments["state_cache"], bool(arguments.get("grad_enabled"))
    if call.paging is None:
        cache = np.empty((0, 0, 2 * walk.width), call.working)
    elif not arguments["inplace"]:
        cache = cache.astype(call.working, order="C")
    elif not cache.flags.writeable:
        raise InputError("state_cache is read-only, but inplace=True writes to it")
    warn_of_page_zero(call.paging, call.reads)
    result = forward(call, cache, save)
    saved_shape = (*walk.row_shape, *walk.window_shape)
    return Outputs(
        cmp_kv=result.cmp_kv.reshape(*walk.row_shape, walk.head_dim),
        state_cache_out=cache if call.paging else None,
        softmax_score=result.softmax_score.reshape(saved_shape) if save else None,
        kv=result.kv.reshape(saved_shape) if save else None,
        valid_rows=walk.valid_rows.reshape(walk.row_shape),
    )


def _backward(arguments: Inputs) -> dict[str, Array]:
    d_cmp_kv = arguments["d_cmp_kv"]
    if d_cmp_kv is None:
        raise InputError("d_cmp_kv is None, but must be a NumPy array")
    # Projections may be float32 whatever io is, so there the incoming gradient tells it.
    projected = "kv_proj" in arguments and getattr(d_cmp_kv, "dtype", None) in FLOATS
    call = prepare_without_cache(arguments, d_cmp_kv.dtype if projected else None)
    walk = call.walk
    softmax, kv = (
        tensor(arguments, name, (*walk.row_shape, *walk.window_shape), {FLOAT32, call.working})
        .reshape(walk.row_count, *walk.window_shape)
        .astype(call.working, copy=False)
        for name in ("softmax_score", "kv")
    )
    return backward(call, softmax, kv).gradients
