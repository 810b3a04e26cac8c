"""Every rule that an input can break, checked once, before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import isfinite, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import InputError
from ..names import INT32_MAX
from .arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, widen
from .cache import Paging, Slots, refuse_clashes
from .call import Call, Projected, Tokens
from .rope import Rope
from .walk import Walk

Inputs = Mapping[str, Any]
FLOATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
NO_SLOTS = Slots(*np.zeros((4, 0), int))


def prepare(inputs: Inputs, io: DType | None = None) -> Call:
    """A forward call from the operator's inputs by name. `io` defaults to the dtype of the tokens."""
    call = prepare_without_cache(inputs, io)
    walk, mode = call.walk, _integer(inputs, "cache_mode", 1, 2)
    if inputs.get("state_cache") is None:
        if span := next((span for span in walk.spans if span.history), None):
            raise InputError(
                f"state_cache is None, but sequence {span.sequence} starts at position {span.positions.start} "
                f"and needs positions {span.history[0]}..{span.history[-1]} from it"
            )
        return call
    cache = tensor(inputs, "state_cache", ("pages", "block_size", 2 * walk.width), {FLOAT32, call.working})
    pages, block_size, _ = cache.shape
    smallest = max(1, walk.coff * walk.ratio - 1) if mode == 2 else 1
    if block_size < smallest:
        rule = "a ring needs at least coff·cmp_ratio - 1" if mode == 2 else "a page needs at least one row"
        raise InputError(f"state_cache has block_size {block_size}, but {rule} = {smallest}")
    batch = len(walk.spans)
    table = _integers(inputs, "state_block_table", (batch,) if mode == 2 else (batch, "n"), f"cache_mode={mode}")
    if table is None:
        if walk.used_tokens.size:
            raise InputError("state_block_table is None, but a call with a state_cache needs it")
        table = np.zeros((batch, 0), int)
    stride = page_size = prod(cache.shape[1:])
    if inputs.get("state_cache_stride_dim0") is not None:
        stride = _integer(inputs, "state_cache_stride_dim0", page_size, 2**62)
    paging = Paging(table, pages, block_size, stride)
    call = replace(call, paging=paging, reads=paging.reads(walk), stores=paging.stores(walk))
    refuse_clashes(paging, call.reads, call.stores)
    return call


def prepare_without_cache(inputs: Inputs, io: DType | None = None) -> Call:
    """All that the backward needs, since it does not take the cache."""
    ratio, coff = _integer(inputs, "cmp_ratio", 1), _integer(inputs, "coff", 1, 2)
    source: Tokens | Projected
    if inputs.get("kv_proj") is None:
        name, tokens = "wkv", _tokens(inputs, "x", "H", {io} if io else set(FLOATS))
        io = tokens.dtype
        wkv = tensor(inputs, "wkv", ("C", tokens.shape[-1]), {io})
        source, width = Tokens(_flat(tokens), wkv, tensor(inputs, "wgate", wkv.shape, {io})), len(wkv)
    else:
        name, tokens = "kv_proj", _tokens(inputs, "kv_proj", "C", {io, FLOAT32} if io else set(FLOATS))
        io = io or tokens.dtype
        scores = tensor(inputs, "score_proj", tokens.shape, {tokens.dtype})
        source, width = Projected(_flat(tokens), _flat(scores)), tokens.shape[-1]
    if width % coff or not width:
        raise InputError(f"{name} has C = {width}, which must be coff·D: a positive multiple of coff = {coff}")
    walk = _walk(inputs, tokens.shape[:-1], ratio, coff, width // coff)
    call = Call(io, io, walk, source, None, None, NO_SLOTS, NO_SLOTS, None, None)
    if inputs.get("ape") is not None:
        call = replace(call, ape=tensor(inputs, "ape", (ratio, width), {FLOAT32, call.working}))
    if any(inputs.get(name) is not None for name in ("norm_weight", "rope_sin", "rope_cos")):
        call = replace(call, rope=_rope(inputs, call))
    if inputs.get("d_cmp_kv") is not None:
        if call.rope:
            raise InputError("d_cmp_kv is given with norm_weight, but norm and RoPE have no backward")
        call = replace(call, d_cmp_kv=_flat(tensor(inputs, "d_cmp_kv", (*walk.row_shape, walk.head_dim), {io})))
    return call


def tensor(inputs: Inputs, name: str, shape: Sequence[int | str], dtypes: set[DType]) -> Array:
    """The float input `name`. A word in `shape` stands for any size."""
    value = _array(inputs, name)
    _check_shape(name, value, shape)
    if value.dtype not in dtypes:
        raise InputError(f"{name} has dtype {value.dtype}, but must be {' or '.join(sorted(map(str, dtypes)))}")
    return value


def _array(inputs: Inputs, name: str) -> Array:
    value = inputs.get(name)
    if not isinstance(value, np.ndarray):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise InputError(f"{name} is {found}, but must be a NumPy array")
    return value


def _check_shape(name: str, value: Array, shape: Sequence[int | str], reason: str = "") -> None:
    sizes = zip(value.shape, shape, strict=False)
    if value.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise InputError(
            f"{name} has shape {list(value.shape)}, but must be [{', '.join(map(str, shape))}]"
            + (f" ({reason})" if reason else "")
        )


def _flat(values: Array) -> Array:
    return values.reshape(prod(values.shape[:-1]), values.shape[-1])


def _tokens(inputs: Inputs, name: str, columns: str, dtypes: set[DType]) -> Array:
    shape = _array(inputs, name).shape
    if len(shape) not in (2, 3):
        raise InputError(f"{name} has shape {list(shape)}, but must be [T, {columns}] or [B, S, {columns}]")
    return tensor(inputs, name, shape, dtypes)


def _scalar(inputs: Inputs, name: str) -> Any:
    value = inputs.get(name)
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _integer(inputs: Inputs, name: str, lowest: int, highest: int = INT32_MAX) -> int:
    value = _scalar(inputs, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        rule = "1 or 2" if highest == 2 else f"an integer from {lowest} to {highest}"
        raise InputError(f"{name} is {value!r}, but must be {rule}")
    return int(value)


def _integers(inputs: Inputs, name: str, shape: Sequence[int | str], reason: str = "") -> Array | None:
    if inputs.get(name) is None:
        return None
    try:
        value = np.asarray(inputs[name])
    except ValueError:
        raise InputError(f"{name} has rows of different lengths, but must be an array of integers") from None
    if value.size and value.dtype.kind not in "iu":
        raise InputError(f"{name} has dtype {value.dtype}, but must hold integers")
    _check_shape(name, value, shape, reason)
    return value.astype(np.int64)


def _walk(inputs: Inputs, token_shape: tuple[int, ...], ratio: int, coff: int, head_dim: int) -> Walk:
    edges = _sequence_edges(inputs, token_shape)
    lengths = [stop - start for start, stop in pairwise(edges)]
    seqused = _per_sequence(inputs, "seqused", lengths, lengths, "the sequence's length")
    start_pos = _per_sequence(inputs, "start_pos", [0] * len(lengths), [INT32_MAX] * len(lengths), "the int32 limit")
    positions = (range(start, start + used) for start, used in zip(start_pos, seqused, strict=True))
    return Walk(ratio, coff, head_dim, token_shape, lengths).placed(positions)


def _sequence_edges(inputs: Inputs, token_shape: tuple[int, ...]) -> list[int]:
    cu_seqlens = _integers(inputs, "cu_seqlens", ("B+1",))
    if len(token_shape) == 2:
        if cu_seqlens is not None:
            raise InputError("cu_seqlens is given, but must be None when the tokens are [B, S, H]")
        return [sequence * token_shape[1] for sequence in range(token_shape[0] + 1)]
    if cu_seqlens is None:
        raise InputError("cu_seqlens is None, but is required when the tokens are [T, H]")
    edges: list[int] = cu_seqlens.tolist()
    if edges[:1] != [0]:
        raise InputError(f"cu_seqlens begins with {edges[:1]}, but must start at 0")
    for index, (before, after) in enumerate(pairwise(edges), 1):
        if after < before:
            raise InputError(f"cu_seqlens[{index}] is {after}, after {before}, but it must never decrease")
    if edges[-1] > token_shape[0]:
        raise InputError(f"cu_seqlens ends at {edges[-1]}, but must end at or below T = {token_shape[0]}")
    return edges


def _per_sequence(inputs: Inputs, name: str, default: list[int], limits: list[int], limit: str) -> list[int]:
    values = _integers(inputs, name, (len(default),), "one for each sequence")
    if values is None:
        return default
    if (bad := np.flatnonzero((values < 0) | (values > limits))).size:
        at = bad[0]
        raise InputError(f"{name}[{at}] is {values[at]}, but must be from 0 to {limit}, {limits[at]}")
    return values.tolist()


def _rope(inputs: Inputs, call: Call) -> Rope:
    walk, dtypes = call.walk, {FLOAT32, call.io}
    size = _integer(inputs, "rope_head_dim", 0)
    if size % 2 or size > walk.head_dim:
        raise InputError(f"rope_head_dim is {size}, but must be even and at most D = {walk.head_dim}")
    eps = _scalar(inputs, "norm_eps")
    if not isinstance(eps, Real) or not isfinite(eps) or eps < 0:
        raise InputError(f"norm_eps is {eps!r}, but must be a number from 0 up")
    weight = widen(tensor(inputs, "norm_weight", (walk.head_dim,), dtypes), call.working)
    sin, cos = (
        widen(_flat(tensor(inputs, name, (*walk.row_shape, size), dtypes)), call.working)
        for name in ("rope_sin", "rope_cos")
    )
    return Rope(weight, float(eps), sin, cos, _integer(inputs, "rotary_mode", 1, 2))
