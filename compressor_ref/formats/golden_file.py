"""The golden format. docs/format.md describes it, and goldens/v2 pins it."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT32, Array, float_dtype, narrowed
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..base.typed import choose
from ..bounds.limits import ElementLimit, Limit, ProductLimit
from ..cases.fields import Case, parse_fields
from ..goldens.golden import Bounded, Expected, Golden, ReferenceCaches, as_table
from ..goldens.make import prepare_calls
from ..goldens.own_inputs import read_input, unflatten
from ..operator.call import Call
from ..operator.keys import call_prefix, split_key
from ..operator.tensors import CACHES, RESULTS, SCALARS, STATE_CACHE, TENSORS
from .drafts import contents, replacing
from .golden_meta import FORMAT_VERSION, expected_checksum, input_hash, input_tensors, read_meta
from .reading import MANIFEST, open_tensors
from .version_1 import migrate
from .writing import write_bin, write_npz, write_safetensors

WRITERS = {"npz": write_npz, "safetensors": write_safetensors, "bin": write_bin}


def format_of(path: Path, asked: str | None) -> str:
    by_suffix = next((name for name in ("npz", "safetensors") if path.suffix.lower() == f".{name}"), None)
    chosen = choose("format", asked, WRITERS) if asked else by_suffix or "npz"
    if by_suffix not in (None, chosen):
        raise InputError(f"{path} ends in {path.suffix}, but the format is {chosen}")
    return chosen


def write_golden(golden: Golden, path: Path, format: str | None) -> None:
    format, inputs, outputs = format_of(path, format), input_tensors(golden.calls), dict[str, Array]()
    for index, (call, expected) in enumerate(zip(golden.calls, golden.expected, strict=True)):
        own = _expected_tensors(call, expected, alone=len(golden.calls) == 1)
        outputs |= {call_prefix(index, len(golden.calls)) + key: values for key, values in own.items()}
    if len(golden.calls) == 1:
        caches = {f"expected.{name}": ReferenceCaches(golden).before(1, name) for name in CACHES.values()}
        outputs |= {key: cache for key, cache in caches.items() if cache is not None}
    meta = {
        "format_version": FORMAT_VERSION,
        "case": golden.name,
        "fields": golden.case and golden.case.as_dict(),
        "dtype": golden.dtype,
        "calls": len(golden.calls),
        "inputs_sha256": input_hash(inputs),
        "bfloat16": [key for key, values in inputs.items() if values.dtype == BFLOAT16],
    }
    meta["expected_crc32"] = expected_checksum(outputs, meta)
    with replacing(path) as draft:
        _refuse_to_destroy(path, as_folder=format == "bin")
        WRITERS[format](draft, inputs | outputs, meta)


def _expected_tensors(call: Call, expected: Expected, alone: bool) -> dict[str, Array]:
    layout, limits = call.layout, dict(expected.limits)
    tensors = {f"expected.{name}": values for name, values in expected.values.items()}
    tensors["valid_rows"] = layout.valid_rows.reshape(layout.row_shape)
    if expected.stored:
        stored, optional = np.split(expected.stored.values, [len(layout.stores.row)])
        tensors["bound.optional_rows"], limits["stored_rows"] = optional, expected.stored.limit
        if not alone:  # a whole cache for each call would grow with the square of the scenario
            tensors["expected.stored_rows"] = stored
            tensors["expected.stored_at"] = np.stack([layout.stores.page, layout.stores.row], axis=1)
    if expected.pooled:
        tensors["bound.pooled_rows"], limits["pooled_rows"] = expected.pooled
    for name, limit in limits.items():
        tensors |= {f"bound.{name}.{part.name}": getattr(limit, part.name) for part in fields(limit)}
    return tensors


def _refuse_to_destroy(path: Path, as_folder: bool) -> None:
    """Only a golden is replaced, and only if nothing was added to it."""
    if not path.exists():
        return
    if path.is_dir() != as_folder:
        raise InputError(f"cannot write {path}: it is a {'folder' if path.is_dir() else 'file'}")
    if not (contents(path) if as_folder else path.stat().st_size):
        return
    try:
        with open_tensors(path) as tensors:
            read_meta(path, tensors)
    except InputError:
        raise InputError(
            f"cannot write {path}: it is not a readable golden, so it is not replaced; move it first"
        ) from None
    is_golden = any("expected." in key for key in tensors)
    alone = not any(key.endswith(("expected.cmp_kv", "expected.kv_rows")) for key in tensors)  # a backward's inputs
    added = [
        key for key in tensors if not is_golden or not (_is_expected(key) or key == "meta" or _is_input(key, alone))
    ]
    if as_folder:
        described = {MANIFEST, *(f"{key}.bin" for key, each in tensors.items() if each and each.dtype)}
        added = [file.name for file in contents(path) if file.name not in described]
    if added:
        raise InputError(f"cannot write {path}: it holds {added[0]}, which is not part of a golden; move it first")


def _is_expected(key: str) -> bool:
    return split_key(key)[1].startswith(("expected.", "bound.", "valid_rows"))


def _is_input(key: str, backward_alone: bool) -> bool:
    name = split_key(key)[1]
    if name in RESULTS:
        return backward_alone and RESULTS[name].part == "saved"
    return name in TENSORS or name in SCALARS


def read_golden(path: Path) -> Golden:
    with open_tensors(path) as tensors:
        meta = read_meta(path, tensors)
        calls = _read_calls(path, tensors, meta)
        outputs = {key: as_lazy(each).read() for key, each in tensors.items() if _is_expected(key)}
    try:
        case = meta["fields"] and Case(**parse_fields(meta["fields"]))
    except InputError as error:
        raise InputError(f"the case fields in {path} are damaged: {error}") from None
    golden = Golden(meta["case"], case or None, calls, (), str(path))
    if meta["format_version"] == 1:
        return migrate(golden, outputs)
    if expected_checksum(outputs, meta) != meta.get("expected_crc32"):
        raise InputError(f"the expected values, bounds or meta of {path} are damaged; make it again with `gen`")
    expected = [
        _read_expected(call, lambda key, index=index: outputs.pop(call_prefix(index, len(calls)) + key, None))  # type: ignore[misc]
        for index, call in enumerate(calls)
    ]
    return Golden(golden.name, golden.case, calls, expected, golden.path)


def _read_calls(path: Path, tensors: Mapping[str, Any], meta: Mapping[str, Any]) -> list[Call]:
    backward_alone = not any(key.endswith(("expected.cmp_kv", "expected.kv_rows")) for key in tensors)
    inputs, in_bfloat16 = dict[str, Array](), set(map(str, meta["bfloat16"]))
    for key, tensor in tensors.items():
        if tensor is not None and _is_input(key, backward_alone):
            values = as_lazy(tensor).read()
            narrow = narrowed(values, BFLOAT16) if key in in_bfloat16 and values.dtype == FLOAT32 else None
            inputs[key] = values if narrow is None else narrow
    if input_hash(inputs) != meta["inputs_sha256"]:
        raise InputError(
            f"the inputs in {path} no longer match its hash, so its expected values are not theirs; "
            "make it again with `gen`, or with `gen --inputs` if you changed them on purpose"
        )
    named = {split_key(key): read_input(key, each) if key in SCALARS else each for key, each in inputs.items()}
    try:
        return prepare_calls(unflatten(named), float_dtype(meta["dtype"]))
    except InputError as error:
        raise InputError(f"the meta of {path} is damaged: {error}") from None


def _read_expected(call: Call, take: Callable[[str], Any]) -> Expected:
    """`take` gives None for what is absent. The checksum has shown that nothing is lost."""

    def limit(name: str) -> Any:
        kind = ElementLimit if name not in RESULTS or not RESULTS[name].axes.endswith("H") else ProductLimit
        return kind(*(take(f"bound.{name}.{part.name}") for part in fields(kind)))

    found = {name: take(f"expected.{name}") for name in call.result_names(saved=True)}
    values = {name: each for name, each in found.items() if each is not None and name not in CACHES.values()}
    limits: dict[str, Limit] = {} if call.norm_rope else {name: limit(name) for name in values}
    stored = pooled = None
    if STATE_CACHE in found:
        rows, optional, cache = take("expected.stored_rows"), take("bound.optional_rows"), found.pop(STATE_CACHE)
        rows = as_table(STATE_CACHE, cache)[call.layout.flat(call.layout.stores)] if rows is None else rows
        stored = Bounded(np.concatenate([rows, optional]) if len(optional) else rows, limit("stored_rows"))
    if call.norm_rope:
        pooled = Bounded(take("bound.pooled_rows"), limit("pooled_rows"))
    return Expected(values, limits, stored, pooled)
