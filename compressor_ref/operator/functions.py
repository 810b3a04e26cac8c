"""The operator's entry points. docs/operator.md gives every shape and rule."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from ..base.dtypes import FLOATS, UINT8, Array, float_dtype, widen
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..base.typed import choose
from ..spec.quantize import FORMATS, Quantizer
from .execute import run_backward, run_forward
from .validate import Inputs, prepare
from .validate_caches import check_format, warn_of_page_zero

if TYPE_CHECKING:
    from typing_extensions import Unpack

Integers = Array | list[int] | list[list[int]] | None


class BatchOptions(TypedDict, total=False):
    """The keywords of every entry point."""

    cu_seqlens: Integers  # [B+1], for [T, H] only
    seqused: Integers  # [B]
    start_pos: Integers  # [B]
    coff: int  # 1, the default, or 2


class ForwardOptions(BatchOptions, total=False):
    """The keywords of every forward."""

    state_block_table: Integers  # cache_mode=1: [B, n]; cache_mode=2: [B]
    cache_mode: int  # 1, the default, or 2
    ring_policy: str  # "needed", the default, or "last"
    grad_enabled: bool  # also give the saved tensors
    inplace: bool  # update the cache instead of a copy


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
    **options: "Unpack[ForwardOptions]",
) -> Outputs:
    """Pools every `cmp_ratio` tokens into one row, by a softmax average of each column.

    The dtype of `x` sets the precision: bfloat16 and float16 round as a device does, float32 leaves those roundings
    out, and float64 computes everything in float64. No argument is changed, except the cache with `inplace=True`.
    """
    return _forward({"x": x, "wkv": wkv, "wgate": wgate}, state_cache, ape, cmp_ratio, options)


def compressor_grad(
    x: Array,
    wkv: Array,
    wgate: Array,
    d_cmp_kv: Array,  # R + [D]
    softmax_score: Array,  # R + [coff·r, D], as the forward saved it
    kv: Array,  # the same
    cmp_ratio: int = 4,
    **options: "Unpack[BatchOptions]",
) -> Gradients:
    """The gradients of `compressor`. Rows that came from the cache get none."""
    entry = {"x": x, "wkv": wkv, "wgate": wgate}
    return Gradients(**_backward(entry, d_cmp_kv, softmax_score, kv, cmp_ratio, options))


def compressor_projected(
    kv_proj: Array,  # [B, S, C] or [T, C], float32 or io
    score_proj: Array,  # the same, without ape
    state_cache: Array | None,
    ape: Array | None,
    cmp_ratio: int = 4,
    *,
    dtype: Any = None,  # of cmp_kv; by default that of kv_proj
    **options: "Unpack[ForwardOptions]",
) -> Outputs:
    """`compressor`, starting after the two matrix products."""
    return _forward({"kv_proj": kv_proj, "score_proj": score_proj}, state_cache, ape, cmp_ratio, options, dtype)


def compressor_projected_grad(
    kv_proj: Array,
    score_proj: Array,
    d_cmp_kv: Array,
    softmax_score: Array,
    kv: Array,
    cmp_ratio: int = 4,
    **options: "Unpack[BatchOptions]",
) -> ProjectedGradients:
    """The gradients of `compressor_projected`, in the shape and dtype of `kv_proj`."""
    entry = {"kv_proj": kv_proj, "score_proj": score_proj}
    return ProjectedGradients(**_backward(entry, d_cmp_kv, softmax_score, kv, cmp_ratio, options))


def compressor_rope(
    *,
    x: Array | None = None,
    wkv: Array | None = None,
    wgate: Array | None = None,
    kv_proj: Array | None = None,  # with score_proj, in place of the three above
    score_proj: Array | None = None,
    state_cache: Array | None,
    ape: Array | None,
    norm_weight: Array | None,  # [D]; None leaves the norm out
    rope_sin: Array | None,  # R + [rope_head_dim]; None leaves RoPE out
    rope_cos: Array | None,  # the same
    rope_positions: Integers = None,  # R; the tables already say it all
    rope_head_dim: int | None = None,  # 64 by default
    rotary_mode: int | None = None,  # 2, the default, pairs column 2i with 2i+1; 1 pairs i with i + rope_head_dim/2
    norm_eps: float | None = None,  # 1e-6 by default
    cmp_ratio: int = 4,
    dtype: Any = None,
    **options: "Unpack[ForwardOptions]",
) -> Outputs:
    """`compressor` or `compressor_projected`, then RMSNorm and RoPE, with one rounding at the end."""
    inputs: dict[str, Any] = {"x": x, "wkv": wkv, "wgate": wgate, "kv_proj": kv_proj, "score_proj": score_proj}
    inputs |= {"norm_weight": norm_weight, "norm_eps": norm_eps, "rope_sin": rope_sin, "rope_cos": rope_cos}
    inputs |= {"rope_positions": rope_positions, "rope_head_dim": rope_head_dim, "rotary_mode": rotary_mode}
    return _forward(inputs, state_cache, ape, cmp_ratio, options, dtype)


def quant_compressor(
    x: Array,  # HiFloat8 codes, as uint8
    wkv: Array,  # the same
    wgate: Array,
    state_cache: Array | None,
    ape: Array | None,
    quant_mode: int = 1,
    cmp_ratio: int = 4,
    *,
    x_descale: Array,  # [1], float32
    wkv_descale: Array,  # [C], float32
    wgate_descale: Array,  # [C], float32
    **options: "Unpack[ForwardOptions]",
) -> Outputs:
    """CANN's QuantCompressor: `compressor`, with each projection multiplied by its descales. cmp_kv is bfloat16."""
    inputs = {"x": x, "wkv": wkv, "wgate": wgate, "quant_mode": quant_mode}
    inputs |= {"x_descale": x_descale, "wkv_descale": wkv_descale, "wgate_descale": wgate_descale}
    return _forward(inputs, state_cache, ape, cmp_ratio, options)


@np.errstate(all="ignore")
def quantize(rows: Any, kv_format: str) -> Array:
    """Floats [..., D] -> uint8 [..., row bytes]: each row's data bytes, then its scale bytes and pad."""
    values, name = as_lazy(rows).read(), choose("kv_format", kv_format, FORMATS)
    if values.dtype not in FLOATS or not values.ndim:
        raise InputError(f"rows is {values.dtype} {list(values.shape)}, but must be floats [..., D]")
    quantizer = Quantizer(FORMATS[name], values.shape[-1])
    check_format(name, quantizer)
    table = widen(values).reshape(prod(values.shape[:-1]), quantizer.D)
    if not np.isfinite(table).all():
        raise InputError("rows holds NaN or infinity, for which the formats define no bytes")
    return quantizer.quantize(table).reshape(*values.shape[:-1], quantizer.row_bytes)


@np.errstate(all="ignore")
def dequantize(kv_rows: Any, kv_format: str) -> Array:
    """uint8 [..., row bytes] -> float32 [..., D]."""
    values, name = as_lazy(kv_rows).read(), choose("kv_format", kv_format, FORMATS)
    width = values.shape[-1] if values.ndim else 1
    quantizer = Quantizer(FORMATS[name], FORMATS[name].D or -(-width // 2))
    if values.dtype != UINT8 or width != quantizer.row_bytes:
        wanted = f"uint8 [..., {quantizer.row_bytes}]"
        raise InputError(f"kv_rows is {values.dtype} {list(values.shape)}, but {name} takes {wanted}")
    table = values.reshape(prod(values.shape[:-1]), width)
    return quantizer.dequantize(table).reshape(*values.shape[:-1], quantizer.D)


def _refuse_other_keywords(options: Inputs, known: frozenset[str]) -> None:
    if others := sorted(options.keys() - known):
        raise TypeError(f"got an unexpected keyword argument {others[0]!r}")


@np.errstate(all="ignore")
def _forward(entry: Inputs, cache: Any, ape: Array | None, ratio: int, options: Inputs, dtype: Any = None) -> Outputs:
    _refuse_other_keywords(options, ForwardOptions.__optional_keys__)
    inputs = {**entry, **options, "state_cache": cache, "ape": ape, "cmp_ratio": ratio}
    call = prepare(inputs, None if dtype is None else float_dtype(dtype))
    layout, saved = call.layout, bool(options.get("grad_enabled"))
    if cache is not None and not options.get("inplace"):
        cache = cache.astype(call.spec.accumulator, order="C")
    elif cache is not None and not cache.flags.writeable:
        raise InputError("state_cache is read-only, but inplace=True writes to it")
    warn_of_page_zero(layout)
    outputs = run_forward(call, call.parameters(), cache, saved, in_place=True)
    if call.norm_rope:
        outputs["cmp_kv"][layout.rows] = call.norm_rope.forward(outputs["cmp_kv"][layout.rows], layout.rows)
    shaped = {name: values.reshape(*layout.row_shape, *values.shape[1:]) for name, values in outputs.items()}
    valid_rows = layout.valid_rows.reshape(layout.row_shape)
    return Outputs(shaped["cmp_kv"].astype(call.io), cache, shaped.get("softmax_score"), shaped.get("kv"), valid_rows)


def _backward(
    entry: Inputs, d_cmp_kv: Array, softmax_score: Array, kv: Array, ratio: int, options: Inputs
) -> dict[str, Array]:
    _refuse_other_keywords(options, BatchOptions.__optional_keys__)
    inputs = {**entry, **options, "d_cmp_kv": d_cmp_kv, "softmax_score": softmax_score, "kv": kv, "cmp_ratio": ratio}
    # Projections may be float32 whatever io is, so there the incoming gradient tells it.
    told_by_gradient = "kv_proj" in entry and getattr(d_cmp_kv, "dtype", None) in FLOATS
    call = prepare(inputs, d_cmp_kv.dtype if told_by_gradient else None)
    gradients = run_backward(call, call.parameters().w, call.flat("softmax_score"), call.flat("kv"), call.io)
    return {name: np.ascontiguousarray(values).reshape(call.shape(name)) for name, values in gradients.items()}
