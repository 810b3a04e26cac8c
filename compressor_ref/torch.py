"""A stand-in for CANN's PyTorch `compressor`. Swap it into a model to learn whether the kernel is at fault."""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from .members import to_numpy
from .reference import api
from .reference.arrays import BFLOAT16, Array


def from_numpy(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """As `torch.from_numpy`, which does not know bfloat16."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def compressor(
    x: torch.Tensor,
    wkv: torch.Tensor,
    wgate: torch.Tensor,
    state_cache: torch.Tensor | None,
    ape: torch.Tensor | None,
    cmp_ratio: int = 4,
    *,
    state_block_table: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    seqused: torch.Tensor | None = None,
    start_pos: torch.Tensor | None = None,
    coff: int = 1,
    cache_mode: int = 1,
) -> torch.Tensor:
    """Returns `cmp_kv` on the device of `x`, updates `state_cache` in place, and supports autograd."""
    indices = {"cu_seqlens": cu_seqlens, "seqused": seqused, "start_pos": start_pos}
    # Copies, since engines update these in place before the backward runs.
    batch = {name: None if each is None else to_numpy(each).copy() for name, each in indices.items()}
    paging = {"state_block_table": _array(state_block_table), "cache_mode": cache_mode}
    options = batch | {"cmp_ratio": cmp_ratio, "coff": coff}
    return _Compressor.apply(x, wkv, wgate, ape, state_cache, options, paging)  # type: ignore[no-untyped-call]


def _array(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else to_numpy(tensor)


class _Compressor(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        wkv: torch.Tensor,
        wgate: torch.Tensor,
        ape: torch.Tensor | None,
        state_cache: torch.Tensor | None,
        options: dict[str, Any],
        paging: dict[str, Any],
    ) -> torch.Tensor:
        cache, training = _array(state_cache), any(ctx.needs_input_grad)
        options_of_call: dict[str, Any] = options | paging | {"grad_enabled": training, "inplace": True}
        out = api.compressor(_array(x), _array(wkv), _array(wgate), cache, _array(ape), **options_of_call)
        if state_cache is not None and state_cache.device.type != "cpu":  # on the CPU they share their memory
            state_cache.copy_(from_numpy(cache))
        ctx.save_for_backward(x, wkv, wgate)
        ctx.softmax_score, ctx.kv, ctx.options = out.softmax_score, out.kv, options
        return from_numpy(out.cmp_kv, x.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_cmp_kv: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, wkv, wgate = map(to_numpy, ctx.saved_tensors)
        grads = api.compressor_grad(x, wkv, wgate, to_numpy(d_cmp_kv), ctx.softmax_score, ctx.kv, **ctx.options)
        wanted = zip((grads.d_x, grads.d_wkv, grads.d_wgate, grads.d_ape), ctx.needs_input_grad, strict=False)
        return (*(from_numpy(each, d_cmp_kv.device) if needed else None for each, needed in wanted), None, None, None)
