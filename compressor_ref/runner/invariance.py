"""Whether a sequence gives the same bits in a batch, alone and in chunks."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..backend.calling import Results
from ..base.dtypes import Array, bits
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..cases.data import make_inputs
from ..cases.fields import Case
from ..cases.pages import spec_of
from ..goldens.expect import Reference
from ..goldens.golden import Golden
from ..goldens.make import prepare_calls
from ..operator.call import Call
from ..operator.keys import split_key
from ..operator.tensors import INPUTS, KV_CACHE, RESULTS, STATE_CACHE
from ..spec.compressor import Sequence
from ..verdict.kv_cache import read_cache
from ..verdict.results import MismatchError, read_table, rows_in
from .hosts import Host
from .reply import Trouble
from .trial import run_calls


class Arrangement(NamedTuple):
    where: str
    golden: Golden
    results: list[Results]


def first_difference(host: Host, case: Case, only: tuple[str, ...]) -> Trouble | None:
    """On the case's first call, with data whose sums are not exact, for its first, longest and last sequence."""
    case = replace(case, data="normal", grad=False, pages="needed" if case.pages == "page0" else case.pages)
    whole = _golden(case, make_inputs(case)[:1])
    call = whole.calls[0]
    if not (used := [s for s in call.layout.batch if s.positions]):
        return None
    results, trouble = run_calls(host, whole)
    if trouble:
        return trouble
    in_batch = Arrangement("in the batch", whole, results)
    for s in {each.b: each for each in (used[0], max(used, key=lambda s: len(s.positions)), used[-1])}.values():
        cuts = sorted({0, 1, len(s.positions) // 2 + 1, len(s.positions)})
        chunks = [s.positions[start:stop] for start, stop in pairwise(cuts)]
        ways = {"alone": [s.positions]}
        if len(chunks) > 1:
            ways[f"in chunks of {', '.join(str(len(chunk)) for chunk in chunks)} tokens"] = chunks
        before, b = in_batch, s.b
        for where, parts in ways.items():
            golden = _golden(case, [_inputs_of_part(call, s, part) for part in parts])
            results, trouble = run_calls(host, golden)
            if trouble:
                return trouble._replace(text=f"sequence {s.b} {where}: {trouble.text}")
            after = Arrangement(where, golden, results)
            if difference := _compare(call, s, (before, b), (after, 0), only):
                return difference
            before, b = after, 0
    return None


def _golden(case: Case, inputs: list[dict[str, Any]]) -> Golden:
    golden = Golden("invariant", case, calls := prepare_calls(inputs, spec_of(case).io), ())
    return replace(golden, expected=Reference(calls[0], golden.assumptions()).expect(calls, saved=False))


def _inputs_of_part(call: Call, s: Sequence, positions: range) -> dict[str, Any]:
    """A call of nothing but these positions of one sequence."""
    count, first, r = len(positions), s.first_token + positions.start - s.positions.start, call.spec.r
    token_shape = (count,) if call.layout.packed else (1, count)
    layout = replace(
        call.layout, token_shape=token_shape, lengths=[count], seqused=[count], start_pos=[positions.start]
    )
    rows = s.first_row + np.arange(positions.start // r, positions.stop // r) - s.groups.start
    inputs = dict(call.inputs)
    for name, tensor in INPUTS.items():
        if inputs.get(name) is None:
            continue
        if tensor.rows == "T":
            inputs[name] = call.flat(name)[first : first + count].reshape(*token_shape, -1)
        elif tensor.rows == "B":
            inputs[name] = inputs[name][s.b : s.b + 1]
        elif tensor.rows == "R":
            values = call.flat(name)
            padded = np.full((layout.row_count, *values.shape[1:]), -1 if name == "kv_slots" else 0, values.dtype)
            padded[: len(rows)] = values[rows]
            inputs[name] = padded.reshape(*layout.row_shape, *values.shape[1:])
    inputs["cu_seqlens"] = [0, count] if call.layout.packed else None
    inputs["seqused"] = None if inputs["seqused"] is None else [count]
    inputs["start_pos"] = None if inputs["start_pos"] is None and not positions.start else [positions.start]
    return inputs


def _compare(
    call: Call, s: Sequence, one: tuple[Arrangement, int], other: tuple[Arrangement, int], only: tuple[str, ...]
) -> Trouble | None:
    """Each arrangement comes with the sequence's place in its batch."""
    for name in (name for name in RESULTS if name in one[0].golden.result_names):
        if name == STATE_CACHE and only and name not in only:
            continue
        try:
            first, second = (_rows_of(call, s, name, *each) for each in (one, other))
        except KeyError:  # the backend does not give it
            continue
        except (MismatchError, InputError) as error:
            return Trouble(f"sequence {s.b} {other[0].where}: {name} {error}", f"{name} is malformed")
        if first.dtype != second.dtype or (differ := bits(first) != bits(second)).any():
            count = np.count_nonzero(differ) if first.dtype == second.dtype else first.size
            return Trouble(
                f"not invariant: sequence {s.b} gives other bits {other[0].where} than {one[0].where}; "
                f"they first differ in {name}, in {count} of {first.size} values: look at {RESULTS[name].stage}",
                f"{name} is not invariant",
            )
    return None


def _rows_of(call: Call, s: Sequence, name: str, arrangement: Arrangement, b: int) -> Array:
    """The sequence's rows of one result, over all the arrangement's calls."""
    parts = []
    for own, results in zip(arrangement.golden.calls, arrangement.results, strict=True):
        table = read_table(as_lazy({split_key(key)[1]: each for key, each in results.items()}[name]), name, own)
        if name == STATE_CACHE:
            parts = [table[call.layout.flat(call.layout.stores)[call.layout.stores.sequence == s.b]]]
            continue
        rows = read_cache(own, table, ()).rows if name == KV_CACHE else table[rows_in(table, own, own.exit_rows)]
        rows = rows[own.layout.row_groups[0][own.exit_rows] == b]
        parts.append(rows[:, : rows.shape[1] - own.quantizer.format.pad] if own.quantizer else rows)
    return np.concatenate(parts)
