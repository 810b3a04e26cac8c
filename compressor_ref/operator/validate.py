"""Every rule that an input can break, checked once, before anything is written."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT32, FLOATS, UINT8, Array, DType
from ..base.errors import InputError
from ..base.typed import INT32_MAX, choose
from ..spec.compressor import Compressor
from .call import Call
from .layout import BatchLayout
from .tensors import INPUTS, RESULT_SETS, SCALARS, TENSORS, part_of
from .validate_caches import check_kv_cache, check_state_cache

Inputs = Mapping[str, Any]


def prepare(given: Inputs, io: DType | None = None) -> Call:
    """A call from the operator's inputs by name. `io` defaults to the dtype of the tokens.

    With the saved tensors among the inputs, it is a backward alone.
    """
    inputs = _complete(given)
    io, token_shape, width = _entry(inputs, io)
    coff, table, block_size = inputs["coff"], None, 1
    lengths = _lengths(inputs, token_shape)
    if inputs["state_cache"] is not None:
        _check_shape("state_cache", _array(inputs, "state_cache"), ("pages", "block_size", 2 * width))
        table, block_size = _table(inputs, len(lengths)), inputs["state_cache"].shape[1]
    policy = inputs.get("ring_policy", "needed")
    spec = Compressor(inputs["cmp_ratio"], coff, width // coff, io, table, block_size, policy)
    seqused = _per_sequence(inputs, "seqused", lengths, lengths, "the sequence's length")
    start_pos = _per_sequence(inputs, "start_pos", [0] * len(lengths), [INT32_MAX] * len(lengths), "the int32 limit")
    call = Call(inputs, BatchLayout(spec, token_shape, lengths, seqused, start_pos))

    if "norm_weight" in inputs:
        _check_tail(inputs, spec)
    _check_tensors(call, inputs)
    if call.has_backward and ("norm_weight" in inputs or "x_descale" in inputs):
        what = "norm, RoPE and quantisation have" if "norm_weight" in inputs else "QuantCompressor has"
        raise InputError(f"d_cmp_kv is given, but {what} no backward")
    if not call.backward_alone:
        check_state_cache(call)
    if call.quantizer:
        check_kv_cache(call, call.quantizer)
    return call


def _complete(given: Inputs) -> dict[str, Any]:
    """Every input of the parts that the call has, with the scalars checked and their defaults filled in."""
    parts = {part_of(name) for name in INPUTS if given.get(name) is not None} | {"always", "context"}
    if {"x", "projected"} <= parts:
        raise InputError("x and kv_proj are both given, but the operator starts from one of them")
    if "projected" not in parts:
        parts.add("x")
    if getattr(given.get("x"), "dtype", None) == UINT8:
        parts.add("hifloat8")
    if "quantized" in parts or given.get("kv_format") is not None or given.get("hadamard"):
        parts |= {"quantized", "rope"}
    inputs = {name: given.get(name) for name, tensor in INPUTS.items() if tensor.part in parts}
    if _scalar(given, "ring_policy") != SCALARS["ring_policy"].default:
        parts.add("ring_policy")
    inputs |= {name: _scalar(given, name) for name, scalar in SCALARS.items() if scalar.part in parts}
    if "kv" in given or "softmax_score" in given:
        inputs |= {name: _array(given, name) for name in ("d_cmp_kv", *RESULT_SETS["saved"])}
    return inputs


def _scalar(given: Inputs, name: str) -> Any:
    scalar, value = SCALARS[name], given.get(name)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if value is None:
        return scalar.default
    if scalar.choices and isinstance(scalar.choices[0], str):
        return choose(name, value, scalar.choices)
    if name == "norm_eps":
        if not isinstance(value, Real) or not isfinite(value) or value < 0:
            raise InputError(f"norm_eps is {value!r}, but must be a number from 0 up")
        return float(value)
    is_flag = isinstance(scalar.default, bool)
    is_integer = isinstance(value, Integral) and (is_flag or not isinstance(value, bool))
    if scalar.choices:
        if not is_integer or value not in scalar.choices:
            raise InputError(f"{name} is {value!r}, but must be {' or '.join(map(str, scalar.choices))}")
        return bool(value) if is_flag else int(value)
    lowest, highest = {"rope_head_dim": (0, INT32_MAX), "state_cache_stride_dim0": (0, 2**62)}.get(name, (1, INT32_MAX))
    if not is_integer or not lowest <= value <= highest:
        raise InputError(f"{name} is {value!r}, but must be an integer from {lowest} to {highest}")
    return int(value)


def _entry(inputs: Inputs, io: DType | None) -> tuple[DType, tuple[int, ...], int]:
    """io, the leading axes of the tokens, and C."""
    name, columns = ("kv_proj", "C") if "kv_proj" in inputs else ("x", "H")
    tokens = _array(inputs, name)
    if tokens.ndim not in (2, 3):
        raise InputError(f"{name} has shape {list(tokens.shape)}, but must be [T, {columns}] or [B, S, {columns}]")
    if "x_descale" in inputs:
        io = BFLOAT16
    elif io is None:
        _check_dtype(name, tokens, set(FLOATS))
        io = tokens.dtype
    width = tokens.shape[-1]
    if name == "x":
        _check_shape("wkv", _array(inputs, "wkv"), ("C", tokens.shape[-1]))
        name, width = "wkv", len(inputs["wkv"])
    if width % inputs["coff"] or not width:
        raise InputError(
            f"{name} has C = {width}, which must be coff·D: a positive multiple of coff = {inputs['coff']}"
        )
    return io, tokens.shape[:-1], width


def _check_tensors(call: Call, inputs: dict[str, Any]) -> None:
    """Shapes and dtypes, by the table."""
    spec = call.spec
    required = {name for name in inputs if part_of(name) == "hifloat8"}
    if spec.coff * spec.r > 1 or call.has_backward:  # a window of one row needs no score
        required |= {"wgate", "score_proj"}
    if inputs.get("rope_cos") is not None or inputs.get("rope_sin") is not None:
        required |= {"rope_cos", "rope_sin"}
    floats = {"io": {spec.io}, "float32": {FLOAT32, spec.accumulator}, "float32 or io": {FLOAT32, spec.io}}
    if inputs.get("kv_cache") is not None:
        _check_shape("kv_cache", _array(inputs, "kv_cache"), ("pages", "stride"))
    for name in inputs:
        if name not in TENSORS or (inputs[name] is None and name not in required) or name == "state_block_table":
            continue
        dtype = TENSORS[name].dtype
        if dtype.startswith("int"):
            inputs[name] = _integers(inputs, name, call.required_shape(name))
            continue
        _check_shape(name, _array(inputs, name), call.required_shape(name))
        is_bytes = dtype == "uint8" or (part_of(name) == "x" and "x_descale" in inputs)
        _check_dtype(name, inputs[name], {UINT8} if is_bytes else floats[dtype])
    if inputs["sequence_ids"] is None:
        inputs["sequence_ids"] = np.arange(len(call.layout.lengths), dtype=np.int32)
    if inputs["state_cache"] is None:
        inputs["state_cache_stride_dim0"] = inputs["state_block_table"] = None
    elif not inputs["state_cache_stride_dim0"]:
        inputs["state_cache_stride_dim0"] = spec.block_size * 2 * spec.C


def _check_tail(inputs: dict[str, Any], spec: Compressor) -> None:
    if inputs["rope_cos"] is None and inputs["rope_sin"] is None:
        inputs["rope_head_dim"] = 0
    if inputs["rope_head_dim"] % 2 or inputs["rope_head_dim"] > spec.D:
        raise InputError(f"rope_head_dim is {inputs['rope_head_dim']}, but must be even and at most D = {spec.D}")
    if "kv_format" in inputs and inputs["kv_format"] is None:
        raise InputError("kv_format is missing, but kv_cache, kv_slots and hadamard need it; bf16 quantises nothing")


def _array(inputs: Inputs, name: str) -> Array:
    value = inputs.get(name)
    if not isinstance(value, np.ndarray):
        found = "missing" if value is None else f"a {type(value).__name__}"
        raise InputError(f"{name} is {found}, but must be a NumPy array")
    return value


def _check_shape(name: str, value: Array, shape: Sequence[int | str], reason: str = "") -> None:
    """A word in `shape` stands for any size."""
    sizes = zip(value.shape, shape, strict=False)
    if value.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise InputError(f"{name} has shape {list(value.shape)}, but must be [{', '.join(map(str, shape))}]{reason}")


def _check_dtype(name: str, value: Array, dtypes: set[DType]) -> None:
    if value.dtype not in dtypes:
        raise InputError(f"{name} has dtype {value.dtype}, but must be {' or '.join(sorted(map(str, dtypes)))}")


def _integers(inputs: Inputs, name: str, shape: Sequence[int | str], reason: str = "") -> Array:
    try:
        value = np.asarray(inputs[name])
    except ValueError:
        raise InputError(f"{name} has rows of different lengths, but must be an array of integers") from None
    if value.size and value.dtype.kind not in "iu":
        raise InputError(f"{name} has dtype {value.dtype}, but must hold integers")
    _check_shape(name, value, shape, reason)
    converted = value.astype(TENSORS[name].dtype, copy=False)
    if converted is not value and not np.array_equal(converted, value):
        raise InputError(f"{name} holds {value[converted != value][0]}, which {TENSORS[name].dtype} cannot hold")
    return converted


def _table(inputs: dict[str, Any], batch: int) -> Array:
    mode = inputs["cache_mode"]
    if inputs["state_block_table"] is None:
        return np.zeros((batch, 0), np.int32)  # enough for a call that uses no token
    shape = (batch,) if mode == 2 else (batch, "n")
    inputs["state_block_table"] = _integers(inputs, "state_block_table", shape, f" (cache_mode={mode})")
    return inputs["state_block_table"]


def _lengths(inputs: Inputs, token_shape: tuple[int, ...]) -> list[int]:
    if len(token_shape) == 2:
        if inputs["cu_seqlens"] is not None:
            raise InputError("cu_seqlens is given, but must be None when the tokens are [B, S, H]")
        return [token_shape[1]] * token_shape[0]
    if inputs["cu_seqlens"] is None:
        raise InputError("cu_seqlens is None, but is required when the tokens are [T, H]")
    edges: list[int] = _integers(inputs, "cu_seqlens", ("B+1",)).tolist()
    if edges[:1] != [0]:
        raise InputError(f"cu_seqlens begins with {edges[:1]}, but must start at 0")
    for index, (before, after) in enumerate(pairwise(edges), 1):
        if after < before:
            raise InputError(f"cu_seqlens[{index}] is {after}, after {before}, but it must never decrease")
    if edges[-1] > token_shape[0]:
        raise InputError(f"cu_seqlens ends at {edges[-1]}, but must end at or below T = {token_shape[0]}")
    return [stop - start for start, stop in pairwise(edges)]


def _per_sequence(inputs: Inputs, name: str, default: list[int], limits: list[int], limit: str) -> list[int]:
    if inputs[name] is None:
        return default
    values = _integers(inputs, name, (len(default),), " (one for each sequence)")
    if (bad := np.flatnonzero((values < 0) | (values > limits))).size:
        at = bad[0]
        raise InputError(f"{name}[{at}] is {values[at]}, but must be from 0 to {limit}, {limits[at]}")
    return values.tolist()
