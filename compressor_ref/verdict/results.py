"""A kernel's results, in any of the shapes and dtypes that mean the same."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, SIXTEEN_BITS, UINT8, Array, DType, widen
from ..base.errors import InputError
from ..base.tensors import LazyTensor, as_lazy
from ..goldens.golden import Golden, as_table
from ..goldens.own_inputs import as_byte_cache, grad_disabled
from ..operator.call import Call
from ..operator.keys import by_name, call_prefix, holds_inputs
from ..operator.tensors import BYTE_RESULTS, CACHES, KV_CACHE, RESULT_SETS, RESULTS, STATE_CACHE
from ..operator.validate_caches import kv_cache_problem

Shape = tuple[int, ...]
_HELD_IN_IO = {STATE_CACHE: "cache", "kv": "cache", "softmax_score": "softmax"}  # under these allowances


class MismatchError(Exception):
    """A result has the wrong dtype. That is a fault of the kernel, not of the file."""


class ShapeError(MismatchError):
    """Or the wrong shape."""


def results_by_call(outputs: Mapping[str, Any], calls: int) -> list[dict[str, LazyTensor]]:
    """The results among `outputs`, for each call."""
    named = by_name(outputs)
    with_inputs = holds_inputs(named)
    garbage = RESULT_SETS["saved"] if (None, "grad_enabled") in named and grad_disabled(outputs) else ()
    results: list[dict[str, LazyTensor]] = [{} for _ in range(calls)]
    for (call, name), value in named.items():
        if name in CACHES and not with_inputs and (call, CACHES[name]) not in named:
            name = CACHES[name]
        if name not in RESULTS or name in garbage:
            continue
        if call is None and calls > 1:
            raise InputError(f"the case has {calls} calls, so {name} needs its call in front: call0.{name}, ...")
        if (call or 0) >= calls:
            raise InputError(
                f"there is a result call{call}.{name}, but the case's last is {call_prefix(calls - 1, calls)}{name}"
            )
        if name in results[call or 0]:
            raise InputError(f"{name} and call0.{name} both mean {name}; keep one of them")
        results[call or 0][name] = as_lazy(value)
    return results


def names_to_report(golden: Golden, given: set[str], only: Sequence[str]) -> dict[str, bool]:
    """The golden's results, each with whether it must be there: `only` picks it, or else its set is partly there."""
    picked = set(only)
    if "cmp_kv" in picked:
        picked |= set(BYTE_RESULTS)  # they stand in its place
    if not only:
        inputs = RESULT_SETS["saved"] if golden.calls[0].backward_alone else ()
        present = {name for name in given if name in (*golden.result_names, "cmp_kv") and name not in inputs}
        picked = {name for group in RESULT_SETS.values() if present & set(group) for name in group}
    names = list(golden.result_names)
    if golden.calls[0].inputs["ape"] is None and "d_ape" in names and "d_ape" not in given and set(only) != {"d_ape"}:
        names.remove("d_ape")  # autograd gives none
    if set(BYTE_RESULTS) <= set(names):  # either will do
        kept = picked & set(BYTE_RESULTS) or set(BYTE_RESULTS)
        kept = kept & given or kept - {"kv_rows"} or kept
        names = [name for name in names if name in kept or name not in BYTE_RESULTS]
    return {name: name in picked for name in names}


def accepted_shapes(name: str, shape: Shape, valid_rows: Array) -> list[Shape]:
    """The result's shape, and the same with nothing but the rows that are not padding."""
    if RESULTS[name].rows != "R":
        return [shape]
    return list(dict.fromkeys([shape, (int(np.count_nonzero(valid_rows)), *shape[valid_rows.ndim :])]))


def readings(tensor: LazyTensor, name: str, shapes: list[Shape], wanted: DType) -> list[tuple[Shape, DType]]:
    """The shapes and dtypes that the tensor can stand for. Its leading axes may be merged."""
    if tensor.dtype is None:
        dtypes = [wanted] if wanted.itemsize != 2 else [wanted, FLOAT32]
        return [
            (shape, dtype) for dtype in dtypes for shape in shapes if prod(shape) * dtype.itemsize == tensor.shape[0]
        ]
    own = tensor.shape
    if name == KV_CACHE and len(own) > 2:
        own = (own[0], prod(own[1:]))
    merged = ((shape, (prod(shape[:axes]), *shape[axes:])) for shape in shapes for axes in range(1, len(shape) + 1))
    return [(shape, tensor.dtype) for shape, each in merged if own == each][:1]


def shape_problem(tensor: LazyTensor, shapes: list[Shape], wanted: DType) -> str:
    if tensor.dtype is None:
        size = prod(shapes[0]) * wanted.itemsize
        fix = f"write all of it: fwrite(data, 1, {size}, file)"
        return f"has {tensor.shape[0]} bytes, but {wanted} {list(shapes[0])} takes {size}; {fix}"
    return f"has shape {list(tensor.shape)}, but must be {' or '.join(str(list(each)) for each in shapes)}"


def read_table(
    tensor: LazyTensor, name: str, call: Call, expected: Array | None = None, allow: frozenset[str] = frozenset()
) -> Array:
    """The result as [rows, columns]. `expected` settles how to read raw bytes whose size fits two readings."""
    if name == KV_CACHE and call.inputs["kv_cache"] is None:
        return _cache_of_its_own_size(tensor, call)
    wanted, shape = call.dtype(name), call.shape(name)
    shapes = accepted_shapes(name, shape, call.layout.valid_rows.reshape(call.layout.row_shape))
    options = readings(tensor, name, shapes, wanted)
    if not options:
        # Raw bytes of another size may be a right result saved wrongly, so they are no verdict on the kernel.
        problem = shape_problem(tensor, shapes, wanted)
        raise InputError(f"{name}.bin {problem}") if tensor.dtype is None else ShapeError(problem)
    if tensor.dtype is None:
        raw = tensor.read()
        tables = [as_table(name, raw.view(dtype).reshape(shape)) for shape, dtype in options]
        if len(tables) == 1 or expected is None:
            return tables[0]
        # Half the rows in float32 are as many bytes as all of them in io. Only one reading can be near the values.
        row = call.layout.rows[0]
        return min(tables, key=lambda table: _distance(table[rows_in(table, call, row)], as_table(name, expected)[row]))
    view = _view_as(tensor.dtype, wanted, call.io if _HELD_IN_IO.get(name) in allow else wanted)
    return as_table(name, tensor.read().view(view).reshape(options[0][0]))


def rows_in(table: Array, call: Call, rows: Any) -> Any:
    """Where some output rows are in a result, which may leave out the padding."""
    return rows if len(table) == call.layout.row_count else np.searchsorted(call.layout.rows, rows)


def _view_as(dtype: DType, wanted: DType, narrowest: DType) -> DType:
    if wanted == UINT8:
        if dtype.itemsize == 1:
            return UINT8
        raise MismatchError(f"has dtype {dtype}, but must be uint8")
    if dtype in SIXTEEN_BITS and narrowest.itemsize == 2:
        return narrowest
    if dtype == narrowest or (dtype.kind == "f" and dtype.itemsize >= 4):
        return dtype
    raise MismatchError(f"has dtype {dtype}, but must be {wanted} or a wider float")


def _cache_of_its_own_size(tensor: LazyTensor, call: Call) -> Array:
    if tensor.dtype is None or len(tensor.shape) < 2:
        raise InputError(f"{KV_CACHE} is flat, and without kv_cache among the inputs nothing tells its page stride")
    _view_as(tensor.dtype, UINT8, UINT8)
    cache = as_byte_cache(tensor.read())
    if problem := kv_cache_problem(call, (len(cache), prod(cache.shape[1:]))):
        raise ShapeError(problem)
    return cache


@np.errstate(all="ignore")
def _distance(got: Array, expected: Array) -> float:
    return float(np.nan_to_num(np.abs(widen(got) - expected), nan=np.inf).sum())
