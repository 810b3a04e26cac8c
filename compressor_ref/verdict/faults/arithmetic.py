"""Faults in the forward's arithmetic: ape, precision, tiles, the saved tensors and RoPE."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...names import RESULT_SETS
from ...reference.arrays import BFLOAT16, FLOAT16, Array, DType, rounded
from ...reference.call import Call, Tokens
from ...reference.forward import add_ape, exchange, pool, project, weighted_sum
from ...reference.rope import rope_tables
from ...reference.walk import spread
from .fault import Values, fault
from .sequences import TILE_ROWS

ROPE_REPORTS = "AMD-AGI/Primus#930, NVIDIA-NeMo/Automodel#2039"


def truncated(values: Array, dtype: DType) -> Array:
    """Rounded toward zero.

    >>> truncated(np.float32([1.0009, -1.0009]), FLOAT16)
    array([ 1., -1.], dtype=float32)
    """
    nearest = values.astype(dtype)
    too_far = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return (nearest.view(f"u{dtype.itemsize}") - too_far).view(dtype).astype(values.dtype)


def _with_ape(call: Call, change: Callable[[Array], Array]) -> Call:
    return call if call.ape is None else replace(call, ape=change(call.ape))


def _add_ape_at(call: Call, rows: Array, phases: Array) -> None:
    if call.ape is not None:
        call.halves(rows)[1][call.walk.used_tokens] += call.ape[phases % call.walk.ratio]


def _project_columns(call: Call, source: Tokens, columns: slice) -> Array:
    return project(replace(call, source=Tokens(*(each[:, columns] for each in vars(source).values()))))


@fault("call")
def ape_dropped(call: Call) -> Call:
    """ape is not added."""
    return replace(call, ape=None)


@fault("call")
def ape_twice(call: Call) -> Call:
    """ape is added twice."""
    return _with_ape(call, lambda ape: 2 * ape)


@fault("call", "sgl-project/sglang#27306")
def ape_as_2r_rows(call: Call) -> Call:
    """ape is read as [2r, D] instead of [r, 2D]."""
    return _with_ape(call, lambda ape: np.hstack(list(ape.reshape(call.walk.coff, call.walk.ratio, -1))))


@fault("call", "NVIDIA/Megatron-LM#5308")
def ape_in_bfloat16(call: Call) -> Call:
    """ape is cast to bfloat16."""
    return _with_ape(call, lambda ape: rounded(ape, BFLOAT16))


@fault("add_ape")
def ape_by_offset(call: Call, rows: Array) -> None:
    """ape is indexed by a token's offset in the call, not by its position."""
    _add_ape_at(call, rows, spread(range(len(span.positions)) for span in call.walk.spans)[1])


@fault("add_ape")
def ape_restarts_each_tile(call: Call, rows: Array) -> None:
    """The row of ape starts over with each tile of 128 tokens."""
    starts = np.array([span.positions.start for span in call.walk.spans], int)
    sequence, offset = spread(range(len(span.positions)) for span in call.walk.spans)
    _add_ape_at(call, rows, starts[sequence] + offset % TILE_ROWS)


@fault("exchange")
def ape_added_to_history(call: Call, cache: Array, rows: Array) -> Array:
    """ape is added again to the scores that come from the cache."""
    history = exchange(call, cache, rows)
    if call.ape is not None:
        call.halves(history)[1][...] += call.ape[call.reads.position % call.walk.ratio]
    return history


@fault("add_ape", "NVIDIA-NeMo/Automodel#2216", allowance="projections")
def projections_in_io(call: Call, rows: Array) -> None:
    """The projections are rounded to io."""
    rows[...] = rounded(rows, call.io)
    add_ape(call, rows)


@fault("exchange", "sgl-project/sglang#27277", allowance="cache")
def cache_in_io(call: Call, cache: Array, rows: Array) -> Array:
    """The cache holds its rows rounded to io."""
    return rounded(exchange(call, cache, rounded(rows, call.io)), call.io)


@fault("project")
def partial_sums_in_io(call: Call) -> Array:
    """The projections' sums over each quarter of H are added up in io."""
    if not isinstance(call.source, Tokens):
        return project(call)
    total, size = np.zeros((), call.working), -(-call.source.x.shape[1] // 4)
    for start in range(0, 4 * size, size):
        total = rounded(total + _project_columns(call, call.source, slice(start, start + size)), call.io)
    return total


@fault("project")
def float16_through_bfloat16(call: Call) -> Array:
    """float16 inputs pass through bfloat16."""
    if call.io == FLOAT16:
        call = replace(call, source=type(call.source)(*(each.astype(BFLOAT16) for each in vars(call.source).values())))
    return project(call)


@fault("project", "GDzhu01/vllm-ascend-deepseekv4#76")
def copy_overruns_hidden(call: Call) -> Array:
    """The last 4096-wide copy of a hidden row runs on into the next token's."""
    rows, source = project(call), call.source
    if not isinstance(source, Tokens) or source.x.shape[1] < 4096:
        return rows
    overrun = slice(-source.x.shape[1] % 4096)
    following = Tokens(np.roll(source.x[:, overrun], -1, axis=0), source.wkv[:, overrun], source.wgate[:, overrun])
    return rows + project(replace(call, source=following))


@fault("pool", "NVIDIA/Megatron-LM#6400", allowance="softmax")
def softmax_in_io(call: Call, kv: Array, scores: Array) -> tuple[Array, Array]:
    """The softmax weights are rounded to io."""
    weights = rounded(pool(call, kv, scores)[0], call.io)
    return weights, weighted_sum(weights, kv)


@fault("pool", "hw-native-sys/pypto-lib#424")
def online_softmax_drifts(call: Call, kv: Array, scores: Array) -> tuple[Array, Array]:
    """An online softmax rescales by a factor held in io, and drifts as the maximum rises."""
    tops = np.maximum.accumulate(np.maximum(scores, np.finfo(scores.dtype).min), axis=1)
    factors = rounded(np.exp(tops[:, :-1] - tops[:, 1:]), call.io)
    weights = np.exp(scores - tops)
    weights[:, :-1] *= np.cumprod(factors[:, ::-1], axis=1)[:, ::-1]
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, weighted_sum(weights, kv)


@fault("pool")
def no_maximum_subtracted(call: Call, kv: Array, scores: Array) -> tuple[Array, Array]:
    """exp is taken of the raw scores, and overflows."""
    weights = np.exp(scores)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, weighted_sum(weights, kv)


@fault("results", touches=("cmp_kv",))
def cast_truncates(call: Call, values: Values) -> Values:
    """The final cast to io truncates instead of rounding."""
    return {"cmp_kv": truncated(values["cmp_kv"], call.io)}


@fault("results", "CANN ops-transformer PR 9763", touches=("cmp_kv",))
def column_tiles_misaligned(call: Call, values: Values) -> Values:
    """Columns are pooled in tiles of 4096/r, and each tile is read from the multiple of 64 below its start."""
    columns, width = np.arange(call.walk.head_dim), max(1, 4096 // call.walk.ratio)
    if len(columns) <= 128:
        return {}
    return {"cmp_kv": values["cmp_kv"][..., columns - columns // width * width % 64]}


@fault("results", touches=RESULT_SETS["saved"])
def saved_rows_stacked(call: Call, values: Values) -> Values:
    """The saved windows hold the previous group above the current one, instead of interleaved."""
    order = np.argsort(np.arange(call.walk.window_shape[0]) % call.walk.coff, kind="stable")
    return {name: values[name][..., order, :] for name in ("softmax_score", "kv") if name in values}


@fault("results", touches=RESULT_SETS["saved"])
def kv_saved_weighted(call: Call, values: Values) -> Values:
    """kv is saved after it is multiplied by the softmax."""
    return {"kv": values["kv"] * values["softmax_score"]} if "kv" in values else {}


@fault("call", ROPE_REPORTS, after_pooling=True)
def rope_angle_from_row(call: Call) -> Call:
    """RoPE takes its angle from the output row's index, not from the group's position."""
    if call.rope is None:
        return call
    sin, cos = rope_tables(np.arange(call.walk.row_count), call.rope.sin.shape[1], call.rope.rotary_mode)
    return replace(call, rope=replace(call.rope, sin=sin, cos=cos))


@fault("call", ROPE_REPORTS, after_pooling=True)
def rope_wrong_pairs(call: Call) -> Call:
    """RoPE pairs columns as the other rotary_mode does."""
    return replace(call, rope=call.rope and replace(call.rope, rotary_mode=3 - call.rope.rotary_mode))


@fault("call", ROPE_REPORTS, after_pooling=True)
def rope_skipped(call: Call) -> Call:
    """The normalised rows are not rotated."""
    return replace(call, rope=call.rope and replace(call.rope, sin=call.rope.sin[:, :0], cos=call.rope.cos[:, :0]))


@fault("call", after_pooling=True)
def norm_weight_dropped(call: Call) -> Call:
    """RMSNorm leaves out its weight."""
    return replace(call, rope=call.rope and replace(call.rope, norm_weight=np.ones_like(call.rope.norm_weight)))
