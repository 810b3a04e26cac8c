"""The user's own inputs: from one flat mapping, in whatever dtypes they were saved, to each call's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, SIXTEEN_BITS, UINT8, Array, DType, float_dtype, narrowed
from ..base.errors import InputError
from ..base.tensors import LazyTensor, as_lazy
from ..cases.fields import parse_flag
from ..operator.keys import Key, by_name, holds_inputs
from ..operator.tensors import INPUTS, PER_CALL, RESULT_SETS, RESULTS, SCALARS, TENSORS


class UntoldDtypeError(InputError):
    """The inputs are widened or raw bits, and could be of either io dtype."""


def own_tensors(tensors: Mapping[str, Any]) -> dict[Key, Any]:
    """The inputs among a mapping's tensors, unread. For a backward alone, the saved tensors are inputs too."""
    named = by_name(tensors)
    if not holds_inputs(named):
        raise InputError("the inputs hold neither x nor kv_proj")
    names = {name for _, name in named}
    of_a_forward = {"state_cache", "ape", *RESULT_SETS["forward"]}
    backward_alone = names >= {"d_cmp_kv", *RESULT_SETS["saved"]} and names.isdisjoint(of_a_forward)
    wanted = {*INPUTS, *SCALARS, *(RESULT_SETS["saved"] if backward_alone else ())}
    return {key: value for key, value in named.items() if key[1] in wanted}


def grad_disabled(tensors: Mapping[str, Any]) -> bool:
    enabled = _stated(tensors, "grad_enabled")
    return enabled is not None and not parse_flag("grad_enabled", enabled)


def _stated(tensors: Mapping[str, Any], name: str) -> Any:
    """A scalar that is not the operator's own: `dtype` or `grad_enabled`."""
    value = by_name(tensors).get((None, name))
    return value if value is None or isinstance(value, np.dtype | type) else read_input(name, value)


def own_calls(tensors: Mapping[str, Any], dtype: Any) -> tuple[DType, list[dict[str, Any]]]:
    """io and each call's inputs, as copies in their true dtypes. Results among the tensors only help to tell io."""
    arrays = {key: read_input(key[1], value) for key, value in own_tensors(tensors).items()}
    if any(name == "x_descale" for _, name in arrays):
        io = BFLOAT16
    elif dtype := dtype or _stated(tensors, "dtype"):
        io = float_dtype(dtype)
    else:
        in_io = [name for name, tensor in RESULTS.items() if tensor.dtype == "io" and not name.endswith("_proj")]
        io = _infer_io(arrays, [as_lazy(value) for (_, name), value in by_name(tensors).items() if name in in_io])
    if io == FLOAT64:
        raise InputError("dtype is float64, but kernels are judged in bfloat16, float16 or float32")
    return io, unflatten({key: true_dtype(key[1], value, io) for key, value in arrays.items()})


def unflatten(named: Mapping[Key, Any]) -> list[dict[str, Any]]:
    """Each call's inputs, with those that they share."""
    indices = sorted({call for call, _ in named if call is not None}) or [0]
    if indices != list(range(len(indices))):
        raise InputError(f"there are inputs for calls {indices}, but calls must count up from 0")
    shared = {name: value for (call, name), value in named.items() if call is None}
    calls = [dict(shared) for _ in indices]
    for (call, name), value in named.items():
        if call is not None:
            if name not in PER_CALL and len(calls) > 1:
                raise InputError(f"call{call}.{name} is given, but all calls share {name}: drop the prefix")
            calls[call][name] = value
    return calls


def read_input(name: str, value: Any) -> Any:
    """A scalar as a Python value, and a tensor as an array of its own."""
    if isinstance(value, str | list | tuple) and (name not in TENSORS or TENSORS[name].dtype.startswith("int")):
        return value
    tensor = as_lazy(value)
    if tensor.dtype is None:
        raise InputError(f"{name}.bin has no shape or dtype, so it cannot serve as an input; save it as {name}.npy")
    array = tensor.read()
    if name in TENSORS:
        return np.ascontiguousarray(array) if isinstance(value, LazyTensor) and array.ndim else array.copy()
    if array.dtype == UINT8 and array.size > 1:  # how a golden holds a word, since C++ readers take no strings
        return array.tobytes().decode("ascii", "replace")
    item = array.item() if array.size == 1 else array
    return item.decode("ascii", "replace") if isinstance(item, bytes) else item


def as_byte_cache(values: Array) -> Array:
    """Engines view their cache as [pages, P, row bytes], or in an 8-bit type of their own."""
    if values.dtype.itemsize == 1:
        values = values.view(UINT8)
    return values.reshape(len(values), values[0].size) if values.ndim > 2 and len(values) else values


def true_dtype(name: str, value: Any, io: DType) -> Any:
    """An input that was saved as bits or in a wider float, back in its own dtype. No value changes."""
    if not isinstance(value, np.ndarray) or name not in TENSORS or TENSORS[name].dtype.startswith("int"):
        return value
    kind = TENSORS[name].dtype
    if kind == "uint8":
        return as_byte_cache(value)
    if value.dtype.itemsize == 1 and kind == "io":  # HiFloat8, in whichever type its package has
        return value.view(UINT8)
    if value.dtype in SIXTEEN_BITS and io != FLOAT32 and kind != "float32":
        return value.view(io)
    wanted = io if kind == "io" else FLOAT32
    if value.dtype not in (FLOAT32, FLOAT64) or value.dtype == wanted:
        return value
    narrow = narrowed(value, wanted)
    if narrow is None:
        raise InputError(
            f"{name} is {value.dtype} with values that {wanted} cannot hold; round it as the kernel saw it"
        )
    return narrow


def _infer_io(arrays: Mapping[Key, Any], results: Sequence[LazyTensor]) -> DType:
    names = {name for _, name in arrays}
    in_io = [value for (_, name), value in arrays.items() if name in INPUTS and INPUTS[name].dtype == "io"]
    telling = in_io + [
        value for (_, name), value in arrays.items() if name in INPUTS and INPUTS[name].part == "projected"
    ]
    result_dtypes = [tensor.dtype for tensor in results if tensor.dtype is not None]
    for dtype in (*(value.dtype for value in telling), *result_dtypes):
        if dtype in (BFLOAT16, FLOAT16):
            return dtype
    fitting = [BFLOAT16, FLOAT16]
    if not any(value.dtype in SIXTEEN_BITS for value in telling):
        fitting = [dtype for dtype in fitting if all(narrowed(value, dtype) is not None for value in in_io)]
        if not fitting:
            return FLOAT32
        if BFLOAT16 in fitting and "kv_format" in names:
            return BFLOAT16  # no result of the quantised exit is in io, and its kernels round to bfloat16
    if len(fitting) == 2 and sum(dtype in (FLOAT32, FLOAT64) for dtype in result_dtypes) == len(results):
        widened = [tensor.read() for tensor in results]
        fitting = [dtype for dtype in fitting if all(narrowed(value, dtype) is not None for value in widened)]
    if len(fitting) != 1:
        raise UntoldDtypeError(
            "the arrays do not tell whether the kernel's io dtype is bfloat16 or float16; "
            "say it with --dtype bfloat16 (dtype= in Python)"
        )
    return fitting[0]
