"""A stand-in for CANN's PyTorch `compressor`. Swap it into a model to learn whether the kernel is at fault.

An operator with autograd may not change its inputs. So the forward returns the rows for a second one to store.
"""

from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.tensors import to_numpy
from ..operator.execute import run_forward
from ..operator.functions import compressor_grad
from ..operator.validate import prepare
from ..operator.validate_caches import warn_of_page_zero
from .convert import from_numpy


class CacheMode(IntEnum):
    LINEAR_BUFFER = 1
    RING_BUFFER = 2


def compressor(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor | None,
    ape: Tensor | None,
    cmp_ratio: int = 4,
    *,
    state_block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    start_pos: Tensor | None = None,
    coff: int = 1,
    cache_mode: int = CacheMode.LINEAR_BUFFER,
    ring_policy: str = "needed",
) -> Tensor:
    """Returns `cmp_kv` on the device of `x`, updates `state_cache` in place, and supports autograd."""
    # Copies, since engines update these in place before the backward runs.
    batch = [None if each is None else each.clone() for each in (cu_seqlens, seqused, start_pos)]
    cache = None if state_cache is None else state_cache.detach()
    cmp_kv, _, _, rows, slots = _forward(
        x, wkv, wgate, cache, ape, state_block_table, *batch, cmp_ratio, coff, int(cache_mode), ring_policy
    )
    if cache is not None:
        _store(cache, rows.detach(), slots)
    return cmp_kv


def compressor_v2(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor | None,
    cmp_ratio: int,
    *,
    ape: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    """CANN's newer signature, in which `ape` is an optional keyword. Without it, a ring stores the last positions."""
    return compressor(
        x, wkv, wgate, state_cache, ape, cmp_ratio, **{"ring_policy": "last" if ape is None else "needed", **rest}
    )


compressor.CacheMode = compressor_v2.CacheMode = CacheMode  # type: ignore[attr-defined]


def _arrays(**tensors: Tensor | None) -> dict[str, Any]:
    return {name: None if each is None else to_numpy(each) for name, each in tensors.items()}


@torch.library.custom_op("compressor_ref::compressor_forward", mutates_args=())
def _forward(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor | None,
    ape: Tensor | None,
    state_block_table: Tensor | None,
    cu_seqlens: Tensor | None,
    seqused: Tensor | None,
    start_pos: Tensor | None,
    cmp_ratio: int,
    coff: int,
    cache_mode: int,
    ring_policy: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """cmp_kv, softmax_score and kv; then for each token a row [2C], and its slot in the cache or −1."""
    inputs = _arrays(x=x, wkv=wkv, wgate=wgate, state_cache=state_cache, ape=ape, state_block_table=state_block_table)
    inputs |= _arrays(cu_seqlens=cu_seqlens, seqused=seqused, start_pos=start_pos)
    call = prepare(
        inputs | {"cmp_ratio": cmp_ratio, "coff": coff, "cache_mode": cache_mode, "ring_policy": ring_policy}
    )
    layout, count = call.layout, len(call.layout.stores.row)
    warn_of_page_zero(layout)
    outputs = run_forward(call, call.parameters(), inputs["state_cache"], saved=True, in_place=False)
    rows, slots = (
        np.zeros((layout.token_count, 2 * call.spec.C), call.spec.accumulator),
        np.full(layout.token_count, -1),
    )
    rows[:count], slots[:count] = outputs["stored_rows"][:count], layout.flat(layout.stores)
    with np.errstate(over="ignore"):
        outputs["cmp_kv"] = outputs["cmp_kv"].astype(call.io)
    shaped = (outputs[name].reshape(call.shape(name)) for name in ("cmp_kv", "softmax_score", "kv"))
    return tuple(from_numpy(each, x.device) for each in (*shaped, rows, slots))  # type: ignore[return-value]


@_forward.register_fake
def _(x: Tensor, wkv: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    cu_seqlens, (ratio, coff) = rest[4], rest[7:9]
    if x.ndim == 3:
        tokens, rows = x.shape[0] * x.shape[1], (x.shape[0], (x.shape[1] + ratio - 1) // ratio)
    else:
        tokens, rows = x.shape[0], (torch.sym_min(x.shape[0], x.shape[0] // ratio + cu_seqlens.shape[0] - 1),)  # type: ignore[assignment,no-untyped-call]
    wide, head_dim = torch.promote_types(x.dtype, torch.float32), wkv.shape[0] // coff
    saved = (x.new_empty((*rows, coff * ratio, head_dim), dtype=wide) for _ in range(2))
    to_store = x.new_empty((tokens, 2 * wkv.shape[0]), dtype=wide), x.new_empty((tokens,), dtype=torch.int64)
    return x.new_empty((*rows, head_dim)), *saved, *to_store


@torch.library.custom_op("compressor_ref::store_rows", mutates_args=("state_cache",))
def _store(state_cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    stored, block_size = slots >= 0, state_cache.shape[1]
    state_cache[slots[stored] // block_size, slots[stored] % block_size] = rows[stored].to(state_cache.dtype)


@_store.register_fake
def _(state_cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    return None


@torch.library.custom_op("compressor_ref::compressor_backward", mutates_args=())
def _backward(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    d_cmp_kv: Tensor,
    softmax_score: Tensor,
    kv: Tensor,
    cu_seqlens: Tensor | None,
    seqused: Tensor | None,
    start_pos: Tensor | None,
    cmp_ratio: int,
    coff: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """d_x, d_wkv, d_wgate and d_ape."""
    inputs = _arrays(x=x, wkv=wkv, wgate=wgate, d_cmp_kv=d_cmp_kv, softmax_score=softmax_score, kv=kv)
    inputs |= _arrays(cu_seqlens=cu_seqlens, seqused=seqused, start_pos=start_pos)
    gradients = vars(compressor_grad(**inputs, cmp_ratio=cmp_ratio, coff=coff)).values()
    return tuple(from_numpy(each, x.device) for each in gradients)  # type: ignore[return-value]


@_backward.register_fake
def _(x: Tensor, wkv: Tensor, wgate: Tensor, d_cmp_kv: Tensor, softmax_score: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    d_ape = softmax_score.new_empty((rest[-2], wkv.shape[0]), dtype=torch.promote_types(x.dtype, torch.float32))
    return *(each.new_empty(each.shape) for each in (x, wkv, wgate)), d_ape


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, wkv, wgate, _, ape, _, cu_seqlens, seqused, start_pos, ctx.cmp_ratio, ctx.coff, *_ = inputs
    ctx.ape_dtype = None if ape is None else ape.dtype
    ctx.save_for_backward(x, wkv, wgate, output[1], output[2], cu_seqlens, seqused, start_pos)
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, d_cmp_kv: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, wkv, wgate, *saved_and_batch = ctx.saved_tensors
    d_x, d_wkv, d_wgate, d_ape = _backward(x, wkv, wgate, d_cmp_kv, *saved_and_batch, ctx.cmp_ratio, ctx.coff)
    return d_x, d_wkv, d_wgate, None, d_ape.to(ctx.ape_dtype) if ctx.ape_dtype else None, *[None] * 8


_forward.register_autograd(_gradients, setup_context=_save_for_backward)
