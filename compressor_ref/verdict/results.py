"""A backend's results, in any of the shapes and dtypes that mean the same."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ..errors import InputError
from ..members import SIXTEEN_BITS, Member, as_member, by_name, holds_inputs
from ..names import RESULTS, call_prefix
from ..reference.arrays import FLOAT32, Array, DType, widen
from ..reference.call import Call
from .expect import BY_OUTPUT_ROW, as_table, precision


class MismatchError(Exception):
    """A result has the wrong shape or dtype. That is a fault of the kernel, not of the file."""


def results_by_call(outputs: Mapping[str, Any], calls: int) -> list[dict[str, Member]]:
    """The results among `outputs`, for each call."""
    named = by_name(outputs)
    with_inputs = holds_inputs(named)
    results: list[dict[str, Member]] = [{} for _ in range(calls)]
    for (call, name), value in named.items():
        if name == "state_cache" and not with_inputs and (call, "state_cache_out") not in named:
            name = "state_cache_out"
        if name not in RESULTS:
            continue
        if call is None and calls > 1:
            raise InputError(f"the case has {calls} calls, so {name} needs its call in front: call0.{name}, ...")
        if (call or 0) >= calls:
            raise InputError(
                f"there is a result call{call}.{name}, but the case's last is {call_prefix(calls - 1, calls)}{name}"
            )
        if name in results[call or 0]:
            raise InputError(f"{name} and call0.{name} both mean {name}; keep one of them")
        results[call or 0][name] = as_member(value)
    return results


def accepted_shapes(name: str, shape: tuple[int, ...], valid_rows: Array) -> list[tuple[int, ...]]:
    """The result's shape, and for TH the same without the padding rows."""
    trimmable = name in BY_OUTPUT_ROW and valid_rows.ndim == 1
    return [shape, (int(valid_rows.sum()), *shape[1:])] if trimmable else [shape]


def readings(member: Member, shapes: list[tuple[int, ...]], wanted: DType) -> list[tuple[tuple[int, ...], DType]]:
    """The shapes and dtypes that the member can stand for. Its leading axes may be merged."""
    if member.dtype is None:
        sized = ((shape, dtype) for dtype in dict.fromkeys((wanted, FLOAT32)) for shape in dict.fromkeys(shapes))
        return [(shape, dtype) for shape, dtype in sized if prod(shape) * dtype.itemsize == member.shape[0]]
    return [
        (shape, member.dtype)
        for shape in dict.fromkeys(shapes)
        if any(member.shape == (prod(shape[:axes]), *shape[axes:]) for axes in range(1, len(shape) + 1))
    ]


def shape_problem(member: Member, shapes: list[tuple[int, ...]], wanted: DType) -> str:
    if member.dtype is None:
        size = prod(shapes[0]) * wanted.itemsize
        fix = f"write all of it: fwrite(data, 1, {size}, file)"
        return f"has {member.shape[0]} bytes, but {wanted} {list(shapes[0])} takes {size}; {fix}"
    return (
        f"has shape {list(member.shape)}, but must be {' or '.join(str(list(each)) for each in dict.fromkeys(shapes))}"
    )


def read_table(member: Member, name: str, call: Call, expected: Array, narrow: bool = False) -> Array:
    """The member as [rows, columns] of floats. `narrow` also accepts io where float32 is due."""
    wanted = precision(name, call.io)
    shapes = accepted_shapes(name, expected.shape, call.walk.valid_rows.reshape(call.walk.row_shape))
    options = readings(member, shapes, wanted)
    if not options:
        # Raw bytes of another size may be a right result saved wrongly, so they are no verdict on the kernel.
        problem = shape_problem(member, shapes, wanted)
        raise InputError(f"{name}.bin {problem}") if member.dtype is None else MismatchError(problem)
    if member.dtype is None:
        raw = member.read()
        tables = [as_table(name, raw.view(dtype).reshape(shape)) for shape, dtype in options]
        # Half the rows in float32 are as many bytes as all of them in io. Only one reading can be near the values.
        return min(tables, key=lambda table: _distance(table[:1], as_table(name, expected)[:1]))
    sixteen_bits = wanted != FLOAT32 or narrow
    as_bits = sixteen_bits and member.dtype in SIXTEEN_BITS
    if not (
        as_bits
        or (member.dtype.kind == "f" and member.dtype.itemsize >= 4)
        or (sixteen_bits and member.dtype == call.io)
    ):
        raise MismatchError(f"has dtype {member.dtype}, but must be {wanted} or a wider float")
    values = member.read()
    return as_table(name, (values.view(call.io) if as_bits else values).reshape(options[0][0]))


def _distance(got: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(widen(got) - expected[: len(got)]), nan=np.inf).sum())
