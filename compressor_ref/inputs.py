"""The inputs of a golden's calls: from one flat mapping to a dictionary for each call, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import names
from .errors import InputError
from .members import SIXTEEN_BITS, Key, Member, as_member, by_name, holds_inputs
from .reference.api import float_dtype
from .reference.arrays import BFLOAT16, CACHE_PIECE, FLOAT16, FLOAT32, FLOAT64, Array, DType, widen
from .reference.cache import warn_of_page_zero
from .reference.call import Call
from .reference.validate import prepare

PER_CALL = ("x", *names.PROJECTED_INPUTS, *names.INTEGER_INPUTS, "d_cmp_kv", "rope_sin", "rope_cos", "sequence_ids")
IN_IO = (*names.TOKEN_INPUTS, "d_cmp_kv")
IN_FLOAT32_OR_IO = (*names.PROJECTED_INPUTS, *names.ROPE_INPUTS)
SCALARS = (*names.SCALARS, *names.ROPE_SCALARS, "state_cache_stride_dim0")


class UntoldDtypeError(InputError):
    """The inputs are widened or raw bits, and could be of either io dtype."""


def operator_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in names.CONTEXT}


def flatten(calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One mapping: what the calls share once, and the rest behind each call's prefix."""
    flat = {name: value for name, value in calls[0].items() if name not in PER_CALL or len(calls) == 1}
    for index, inputs in enumerate(calls):
        flat |= {names.call_prefix(index, len(calls)) + name: inputs[name] for name in PER_CALL if name in inputs}
    return flat


def unflatten(named: Mapping[Key, Any]) -> list[dict[str, Any]]:
    """The reverse of `flatten`, on tensors that have their proper names."""
    indices = sorted({call for call, _ in named if call is not None}) or [0]
    if indices != list(range(len(indices))):
        raise InputError(f"there are inputs for calls {indices}, but calls must count up from 0")
    calls = [{name: value for (call, name), value in named.items() if call is None} for _ in indices]
    for (call, name), value in named.items():
        if call is not None:
            if name not in PER_CALL and len(calls) > 1:
                raise InputError(f"call{call}.{name} is given, but all calls share {name}: drop the prefix")
            calls[call][name] = value
    return calls


def check_calls(given: Sequence[Mapping[str, Any]], io: DType) -> tuple[list[dict[str, Any]], list[Call]]:
    """Each call's inputs with every key of its entry and exit, and the validated calls."""
    first = given[0]
    keys = names.TOKEN_INPUTS if first.get("kv_proj") is None else names.PROJECTED_INPUTS
    defaults: dict[str, Any] = dict.fromkeys((*keys, *names.COMMON_INPUTS)) | names.SCALARS
    if any(first.get(name) is not None for name in names.ROPE_INPUTS):
        defaults |= dict.fromkeys(names.ROPE_INPUTS) | names.ROPE_SCALARS
    complete, calls = [], []
    for index, inputs in enumerate(given):
        inputs = {name: inputs.get(name, default) for name, default in defaults.items()}
        inputs |= {
            "state_cache": first.get("state_cache"),
            "state_cache_stride_dim0": first.get("state_cache_stride_dim0"),
        }
        try:
            call = prepare(inputs, io)
            if (call.d_cmp_kv is None) != (first.get("d_cmp_kv") is None):
                raise InputError("d_cmp_kv must be given in every call or in none")
        except InputError as error:
            raise InputError(f"call {index}: {error}" if len(given) > 1 else str(error)) from None
        warn_of_page_zero(call.paging, call.reads)
        for name in names.INTEGER_INPUTS:
            inputs[name] = None if inputs[name] is None else np.asarray(inputs[name]).astype(np.int32)
        inputs["state_cache_stride_dim0"] = call.paging.stride if call.paging else None
        inputs["sequence_ids"] = np.asarray(given[index].get("sequence_ids", range(len(call.walk.spans))), np.int32)
        complete.append(inputs if index == 0 else inputs | {"state_cache": None})
        calls.append(call)
    return complete, calls


def users_calls(tensors: Mapping[str, Any], dtype: Any) -> tuple[str, list[dict[str, Any]]]:
    """The io dtype and each call's inputs, as copies in their true dtypes. Results among the tensors only tell io."""
    named = by_name(tensors)
    stated = named.pop((None, "dtype"), None)
    if dtype is None and stated is not None:
        dtype = stated if isinstance(stated, str | np.dtype | type) else as_member(stated).read().item()
    arrays = {key: _read(key[1], value) for key, value in named.items() if key[1] in names.INPUTS}
    if not holds_inputs(arrays):
        raise InputError("the inputs hold neither x nor kv_proj")
    if dtype is None:
        io = _infer_io(arrays, [as_member(value) for (_, name), value in named.items() if name in ("cmp_kv", "d_x")])
    else:
        io = float_dtype(dtype)
    if io == FLOAT64:
        raise InputError("dtype is float64, but kernels are judged in bfloat16, float16 or float32")
    return io.name, unflatten({key: true_dtype(key[1], value, io) for key, value in arrays.items()})


def _read(name: str, value: Any) -> Any:
    if name in names.INTEGER_INPUTS and isinstance(value, list | tuple):
        return value
    member = as_member(value)
    if member.dtype is None:
        raise InputError(f"{name}.bin has no shape or dtype, so it cannot serve as an input; save it as {name}.npy")
    array = member.read()
    return array.item() if name in SCALARS and array.size == 1 else np.array(array, order="C")


def true_dtype(name: str, value: Any, io: DType) -> Any:
    """An input that was saved as bits or in a wider float, back in its own dtype. No value changes."""
    if name not in (*IN_IO, *IN_FLOAT32_OR_IO, "state_cache", "ape"):
        return value
    if value.dtype in SIXTEEN_BITS and io != FLOAT32 and name not in ("state_cache", "ape"):
        return value.view(io)
    wanted = io if name in IN_IO else FLOAT32
    if value.dtype not in (FLOAT32, FLOAT64) or value.dtype == wanted:
        return value
    narrow = narrowed(value, wanted)
    if narrow is None:
        raise InputError(
            f"{name} is {value.dtype} with values that {wanted} cannot hold; round it as the kernel saw it"
        )
    return narrow


@np.errstate(all="ignore")
def narrowed(values: Array, dtype: DType) -> Array | None:
    """The same values in a narrower float, or None if it cannot hold them."""
    flat, narrow = values.reshape(-1), np.empty(values.size, dtype)
    for begin in range(0, len(flat), CACHE_PIECE):
        piece = slice(begin, begin + CACHE_PIECE)
        narrow[piece] = flat[piece]
        back = widen(narrow[piece], flat.dtype)
        if not np.array_equal(back, flat[piece]) and not np.array_equal(back, flat[piece], equal_nan=True):
            return None
    return narrow.reshape(values.shape)


def _infer_io(arrays: Mapping[Key, Any], results: Sequence[Member]) -> DType:
    telling = [value for (_, name), value in arrays.items() if name in (*IN_IO, *names.PROJECTED_INPUTS)]
    result_dtypes = [member.dtype for member in results if member.dtype is not None]
    for dtype in (*(value.dtype for value in telling), *result_dtypes):
        if dtype in (BFLOAT16, FLOAT16):
            return dtype
    in_io = [value for (_, name), value in arrays.items() if name in IN_IO]
    fitting = [BFLOAT16, FLOAT16]
    if not any(value.dtype in SIXTEEN_BITS for value in telling):
        fitting = [dtype for dtype in fitting if all(narrowed(value, dtype) is not None for value in in_io)]
        if not fitting:
            return FLOAT32
    if len(fitting) == 2 and sum(dtype in (FLOAT32, FLOAT64) for dtype in result_dtypes) == len(results):
        widened = [member.read() for member in results]
        fitting = [dtype for dtype in fitting if all(narrowed(value, dtype) is not None for value in widened)]
    if len(fitting) != 1:
        raise UntoldDtypeError(
            "the arrays do not tell whether the kernel's io dtype is bfloat16 or float16; "
            "say it with --dtype bfloat16 (dtype= in Python)"
        )
    return fitting[0]
