"""CANN's case tables, of pytest and of TTK. A row's shapes and lengths become a case, with this project's data."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.typed import choose, dtype_name
from ..base.wording import one_line
from ..cases.catalogue import Entry
from ..cases.fields import Case, parse_flag
from ..cases.targets import LARGEST_BLOCK
from ..operator.rings import smallest_ring
from .sheets import Row, read_rows
from .ttk_table import NAME, TtkRow, is_enabled

MOST_SEQUENCES = 2**20  # in a whole table
# The column of a pytest table that each case field comes from.
_COLUMNS = {"hidden": "hidden_size", "head_dim": "head_dim", "cmp_ratio": "cmp_ratio", "block_size": "block_size"}
_COLUMNS |= {"coff": "coff", "cache_mode": "cache_mode", "seqused": "seqused", "start_pos": "start_pos"}


def table_rows(path: Path) -> dict[str, Row]:
    """By name."""
    rows: dict[str, Row] = {}
    by_lower_case: dict[str, Row] = {}  # names become files, and some file systems ignore case
    for row in filter(is_enabled, read_rows(path, NAME)):
        name = one_line("".join(each if each.isprintable() else " " for each in row.text(NAME)))
        if (earlier := by_lower_case.setdefault(name.lower(), row)) is not row:
            row.refuse(NAME, f"row {earlier.number} is named {name!r} too")
        rows[name] = row
    if not rows:
        raise InputError(f"{path} has a header, but no case")
    return rows


def read_table(path: Path) -> dict[str, Entry]:
    entries, room = {}, MOST_SEQUENCES
    for name, row in table_rows(path).items():
        is_ttk = row.has("tensor_view_shapes")
        fields = TtkRow(row).fields(room) if is_ttk else _pytest_fields(row, room)
        room -= len(fields["lengths"])
        case = _case(row, fields, "attributes" if is_ttk else None)
        entries[name] = Entry(name, ("table",), f"Row {row.number} of {path.name}.", (), case, name)
    return entries


def _case(row: Row, fields: dict[str, Any], column: str | None) -> Case:
    try:
        return Case().changed(fields)
    except InputError as error:
        row.refuse(column or _COLUMNS.get(error.subject or "", "Seq_len"), error)


def _pytest_fields(row: Row, most_sequences: int) -> dict[str, Any]:
    if (batch := row.number_in("batch_size")) > most_sequences:
        row.refuse("batch_size", f"it takes the table past {MOST_SEQUENCES} sequences, which is the limit")
    fields: dict[str, Any] = {name: row.number_in(_COLUMNS[name]) for name in ("hidden", "head_dim", "cmp_ratio")}
    fields |= {"layout": _choice(row, "layout_x", row.text("layout_x"), ("TH", "BSH"))}
    fields |= {"dtype": _choice(row, "data_type", dtype_name(row.text("data_type")), ("bfloat16", "float16"))}
    if fields["layout"] == "TH" and (edges := row.numbers_in("cu_seqlens", batch + 1)):
        if edges[0] or edges != sorted(edges):
            row.refuse("cu_seqlens", "it must start at 0, and never decrease")
        fields["lengths"] = [stop - start for start, stop in pairwise(edges)]
    else:
        fields["lengths"] = [row.number_in("Seq_len")] * batch
        fields |= {"empty_length": row.number_in("Seq_len")} if not batch else {}
    fields["seqused"] = row.numbers_in("seqused", batch)
    fields["start_pos"] = row.numbers_in("start_pos", batch) or [row.number_in("start_p")] * batch

    if not any(map(row.has, ("coff", "cache_mode", "ape_datarange"))):  # CompressorV2's table
        fields |= {"coff": 1, "cache_mode": 2, "ring_policy": "last", "ape": False}
        contiguous = row.text("is_contiguous", required=False) if row.has("is_contiguous") else ""
        try:
            gap = 0 if parse_flag("is_contiguous", contiguous or True) else 2 * fields["head_dim"]
        except InputError as error:
            row.refuse("is_contiguous", error)
        return fields | {"block_size": row.number_in("block_size"), "cache_gap": gap}
    fields |= {name: row.number_in(name) for name in ("coff", "cache_mode")}
    if fields["cache_mode"] != 2:
        return fields | {"block_size": row.number_in("block_size")}
    # CANN ignores the column for a ring, and makes room for a whole call beside the history.
    used = fields["seqused"] if fields["layout"] == "TH" and fields["seqused"] else fields["lengths"]
    history = smallest_ring(fields["cmp_ratio"], fields["coff"])
    return fields | {"block_size": max(history, min(LARGEST_BLOCK, history + max(used, default=0)))}


def _choice(row: Row, column: str, typed: str, known: tuple[str, ...]) -> str:
    try:
        return choose("value", typed, known)
    except InputError as error:
        row.refuse(column, error)
