"""Results that would be right under another format or layout, or that were quantised and decoded."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..base.dtypes import widen
from ..base.errors import InputError
from ..base.tensors import LazyTensor
from ..bounds.tail import Interval
from ..operator.call import Call
from ..spec.quantize import FORMATS, Quantizer
from ..verdict.evidence import Evidence
from ..verdict.results import MismatchError, read_table, rows_in
from .pages import AGREEMENT, PageProbes
from .samples import a_few
from .tail import TailProbes, rows_before_hadamard


def _formats(head_dim: int) -> dict[str, Quantizer]:
    return {name: Quantizer(each, head_dim) for name, each in FORMATS.items() if each.D in (None, head_dim)}


def other_settings(call: Call, rows: TailProbes | None, pages: PageProbes | None) -> Iterator[str]:
    true = call.quantizer
    assert true is not None
    right = "the bytes would be right with"
    if rows and true.D.bit_count() == 1 and rows.right_for(replace(true, hadamard=not true.hadamard)):
        yield f"{right} hadamard={str(not true.hadamard).lower()}"
    layout = "split" if true.layout == "interleaved" else "interleaved"
    for name, each in _formats(true.D).items():
        other = replace(true, format=each.format)
        if (other.row_bytes == true.row_bytes and other != true and rows and rows.right_for(other)) or (
            other.row_bytes != true.row_bytes and pages and pages.explained_by(other)
        ):
            yield f"{right} kv_format={name}"
        elif (
            pages
            and (other == true or other.row_bytes != true.row_bytes)
            and pages.explained_by(replace(other, layout=layout))
        ):
            yield f"{right} kv_layout={layout}" + (f" and kv_format={name}" if other != true else "")


def format_of_width(call: Call, kv_rows: LazyTensor) -> str:
    """For kv_rows of the wrong shape."""
    width = kv_rows.shape[-1:]
    names = [name for name, each in _formats(call.spec.D).items() if (each.row_bytes,) == width]
    if not names or call.inputs["kv_format"] in names:
        return ""
    return f"rows of {width[0]} bytes are those of kv_format={' or '.join(names)}"


def decoded_values(call: Call, evidence: Evidence, results: Mapping[str, LazyTensor]) -> str:
    """Says so if cmp_kv has been through a quantiser, as in DeepSeek's own model, which keeps such values."""
    pooled, rows = evidence.expected.pooled, np.array(a_few(call.layout.rows, 2), int)
    if pooled is None or "cmp_kv" not in results or not len(rows):
        return ""
    try:
        table = read_table(results["cmp_kv"], "cmp_kv", call)
    except (MismatchError, InputError):
        return ""
    got = widen(table[rows_in(table, call, rows)])
    values = next(rows_before_hadamard(call, rows, Interval(pooled.values[rows], pooled.limit.bound[rows])))
    size = np.abs(got)
    if np.mean(np.abs(got - values) <= size / 64) >= AGREEMENT:
        return ""  # too near for any format
    for name, plain in _formats(call.spec.D).items():
        for quantizer in (plain, replace(plain, hadamard=True)) if plain.format.quantized else ():
            decoded = quantizer.dequantize(quantizer.quantize(quantizer.transform(values)))
            if np.mean(np.abs(got - decoded) <= size / 64) >= AGREEMENT:
                step = " after a Hadamard step" if quantizer.hadamard else ""
                return (
                    f"cmp_kv holds values that were quantised as {name}{step} and decoded; return the bytes as kv_rows "
                    f"with exit=quantized and kv_format={name}, or cmp_kv from before quantising with exit=rope"
                )
    return ""
