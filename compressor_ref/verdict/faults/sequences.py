"""Faults in telling which tokens, rows and history belong to a sequence."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ...reference.arrays import Array
from ...reference.call import Call
from ...reference.forward import gather
from ...reference.walk import Run, Span
from .fault import Values, fault

TILE_ROWS, CORES = 128, 36  # how Ascend kernels split their work


def _with_spans(call: Call, spans: Iterable[Span]) -> Call:
    listed = list(spans)
    offsets = accumulate((len(span.history) for span in listed), initial=0)
    walk = replace(call.walk, spans=[span._replace(first_history=next(offsets)) for span in listed])
    if call.paging is None:
        return replace(call, walk=walk)
    return replace(call, walk=walk, reads=call.paging.reads(walk), stores=call.paging.stores(walk))


def _with_positions(call: Call, positions: Callable[[Span], range]) -> Call:
    return _with_spans(call, call.walk.placed(map(positions, call.walk.spans)).spans)


def _first(span: Span, count: int) -> range:
    return range(span.positions.start, span.positions.start + count)


def _with_rows_below(call: Call, count: int) -> Call:
    """Only the first `count` groups of the batch are pooled."""
    before = accumulate((len(span.groups) for span in call.walk.spans), initial=0)
    spans = (span._replace(groups=span.groups[: max(0, count - next(before))]) for span in call.walk.spans)
    return _with_spans(call, spans)


@fault("call", "CANN ops-transformer PR 9763")
def idle_sequence_takes_row(call: Call) -> Call:
    """A sequence with seqused 0 takes an output row, and shifts the later ones."""
    idle = accumulate(not span.positions for span in call.walk.spans)
    spans = [span._replace(first_row=span.first_row + next(idle)) for span in call.walk.spans]
    fits = all(span.first_row + len(span.groups) <= call.walk.row_count for span in spans if span.groups)
    return _with_spans(call, spans) if call.walk.packed and fits else call


@fault("call", "CANN ops-transformer PR 9763")
def idle_sequence_ends_batch(call: Call) -> Call:
    """The sequences after one with seqused 0 are skipped."""
    idle = next((span.sequence for span in call.walk.spans if not span.positions), len(call.walk.spans))
    return _with_positions(call, lambda span: span.positions if span.sequence < idle else _first(span, 0))


@fault("call")
def zero_seqused_means_all(call: Call) -> Call:
    """A seqused of 0 is taken for an absent one."""
    return _with_positions(call, lambda span: span.positions or _first(span, call.walk.lengths[span.sequence]))


@fault("call", "CANN ops-transformer PR 9763")
def gap_shifts_tokens(call: Call) -> Call:
    """A sequence's tokens are sought right after the used tokens of the one before."""
    tokens = accumulate((len(span.positions) for span in call.walk.spans), initial=0)
    return _with_spans(call, (span._replace(first_token=next(tokens)) for span in call.walk.spans))


@fault("call", "huggingface/transformers#45938")
def pad_tokens_pooled(call: Call) -> Call:
    """seqused is ignored, so pad tokens are pooled and stored."""
    return _with_positions(call, lambda span: _first(span, call.walk.lengths[span.sequence]))


@fault("call", "sgl-project/sglang#27747")
def capacity_as_length(call: Call) -> Call:
    """The last sequence runs on to the end of the buffer."""
    walk = call.walk
    if sum(walk.lengths) == walk.token_count:
        return call
    last = len(walk.spans) - 1
    return _with_positions(
        call,
        lambda span: _first(span, walk.token_count - span.first_token) if span.sequence == last else span.positions,
    )


@fault("call", "sgl-project/sglang#32467")
def ragged_as_uniform(call: Call) -> Call:
    """A large ragged batch is taken for one of equal lengths."""
    walk = call.walk
    if len(walk.spans) < 64:
        return call
    length = sum(walk.lengths) // len(walk.spans)
    uniform = replace(walk, lengths=[length] * len(walk.spans))
    return _with_spans(call, uniform.placed(span.positions[:length] for span in walk.spans).spans)


@fault("call", "hw-native-sys/pypto-lib#316")
def call_stays_in_group(call: Call) -> Call:
    """A call that resumes inside a group drops its tokens past that group's end."""
    ratio = call.walk.ratio
    return _with_positions(call, lambda span: span.positions[: -span.positions.start % ratio or None])


@fault("call", "hw-native-sys/pypto-lib#243")
def one_start_for_batch(call: Call) -> Call:
    """The first sequence's start_pos serves the whole batch."""
    return _with_positions(call, lambda span: _first(call.walk.spans[0], len(span.positions)))


@fault("call")
def position_wraps(call: Call) -> Call:
    """start_pos is held in 16 bits."""
    return _with_positions(
        call, lambda span: range(span.positions.start % 2**16, span.positions.start % 2**16 + len(span.positions))
    )


@fault("call")
def tile_remainder_dropped(call: Call) -> Call:
    """The output rows after the last whole tile of 128 are not computed."""
    rows = int(call.walk.valid_rows.sum())
    return _with_rows_below(call, rows // TILE_ROWS * TILE_ROWS or rows)


@fault("call")
def core_remainder_dropped(call: Call) -> Call:
    """Each of 36 cores takes an equal share of the output rows, and the rest are not computed."""
    rows = int(call.walk.valid_rows.sum())
    return _with_rows_below(call, rows // CORES * CORES or rows)


@fault("call", "jundot/omlx#2271")
def previous_group_not_read(call: Call) -> Call:
    """The previous group is taken only from this call, never from the cache."""
    ratio = call.walk.ratio
    return _with_spans(
        call,
        (
            span._replace(history=range(span.groups.start * ratio, span.history.stop)) if span.history else span
            for span in call.walk.spans
        ),
    )


@fault("call", "sgl-project/sgl-kernel-npu#512")
def history_ignored(call: Call) -> Call:
    """The tokens that earlier calls stored are ignored on resume."""
    return _with_spans(call, (span._replace(history=_first(span, 0)) for span in call.walk.spans))


@fault("call")
def dirty_page_read(call: Call) -> Call:
    """Group 0 reads a previous group from the sequence's first page, as if new pages were cleared."""
    if call.paging is None or call.walk.coff == 1:
        return call
    spans = [
        span._replace(history=range(-call.walk.ratio, span.positions.start)) if 0 in span.groups else span
        for span in call.walk.spans
    ]
    # Negative positions index the table from its end, so copies of the first column go there.
    table = call.paging.table
    padded = table if call.paging.ring else np.hstack([table, table[:, :1].repeat(call.walk.ratio, axis=1)])
    return _with_spans(replace(call, paging=replace(call.paging, table=padded)), spans)


@fault("gather", "NVIDIA-NeMo/Automodel#2731")
def overlap_crosses_sequences(call: Call, run: Run, new: Array, history: Array, masked: float) -> Array:
    """The overlap reaches into the preceding sequence."""
    windows, span = gather(call, run, new, history, masked), run.span
    count = min(span.first_token, call.walk.ratio)
    if call.walk.coff == 2 and 0 in run.groups and not span.positions.start and count:
        windows[0, ::2][-count:] = new[span.first_token - count : span.first_token, : call.walk.head_dim]
    return windows


@fault("gather")
def first_group_unmasked(call: Call, run: Run, new: Array, history: Array, masked: float) -> Array:
    """Group 0's missing previous group has score 0, not minus infinity."""
    return gather(call, run, new, history, 0.0)


@fault("gather")
def halves_swapped(call: Call, run: Run, new: Array, history: Array, masked: float) -> Array:
    """The previous group gives columns [D, 2D), and the current one [0, D)."""
    if call.walk.coff == 1:
        return gather(call, run, new, history, masked)
    # Only the run's own tokens are copied, so that the cost does not grow with the whole batch.
    first, last = (call.walk.window_positions(run.groups, half) for half in (0, 1))
    tokens = run.span.tokens(range(first.start, last.stop))
    own = run._replace(span=run.span._replace(first_token=run.span.first_token - tokens.start))
    new, history = (np.roll(rows, call.walk.head_dim, axis=1) for rows in (new[tokens], history))
    return gather(call, own, new, history, masked)


@fault("results", touches=("cmp_kv",))
def mask_multiplies(call: Call, values: Values) -> Values:
    """Group 0's missing rows are loaded from the tokens before it and multiplied by 0, which lets a NaN through."""
    tokens = next(iter(vars(call.source).values()))
    poisoned = [
        span.first_row
        for span in call.walk.spans
        if call.walk.coff == 2
        and 0 in span.groups
        and np.isnan(tokens[max(0, span.first_token - call.walk.ratio) : span.first_token].astype(np.float32)).any()
    ]
    if not poisoned:
        return {}
    cmp_kv = values["cmp_kv"].copy()
    cmp_kv.reshape(-1, call.walk.head_dim)[poisoned] = np.nan
    return {"cmp_kv": cmp_kv}
