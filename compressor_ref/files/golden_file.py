"""The golden format. docs/format.md describes it; goldens/v1 pins it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from ..cases.fields import Case
from ..errors import InputError
from ..golden import Golden
from ..inputs import SCALARS, check_calls, flatten, narrowed, unflatten
from ..members import Member, as_member
from ..names import FORMATS, INPUTS, call_prefix, choose, split_key
from ..reference.api import float_dtype
from ..reference.arrays import BFLOAT16, FLOAT32, Array
from ..reference.call import Call
from ..verdict.bounds.limits import ElementLimit, Limit, ProductLimit
from ..verdict.expect import Expected, result_shapes
from .reading import open_tensors
from .writing import little_endian_pieces, write_bin, write_npz, write_safetensors

FORMAT_VERSION = 1
_WRITERS = {"npz": write_npz, "safetensors": write_safetensors, "bin": write_bin}


def input_tensors(calls: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """The inputs that are present, by their keys in the file."""
    present = {key: value for key, value in flatten(calls).items() if value is not None}
    return {key: np.asarray(value, np.int64 if isinstance(value, int) else None) for key, value in present.items()}


def input_hash(tensors: Mapping[str, Array]) -> str:
    """SHA-256 of the inputs in their true dtypes, so that it is the same in every container."""
    digest = sha256()
    for key, values in sorted(tensors.items()):
        digest.update(f"{key} {values.dtype.name} {list(values.shape)}\n".encode())
        for piece in little_endian_pieces(values, values.dtype):
            digest.update(piece.data)
    return digest.hexdigest()


def format_of(path: Path, asked: str | None) -> str:
    by_suffix = next((name for name in ("npz", "safetensors") if path.suffix.lower() == f".{name}"), None)
    chosen = choose("format", asked, FORMATS) if asked else by_suffix or "npz"
    if by_suffix not in (None, chosen):
        raise InputError(f"{path} ends in {path.suffix}, but the format is {chosen}")
    return chosen


def write_golden(golden: Golden, path: Path, format: str | None) -> None:
    write, tensors = _WRITERS[format_of(path, format)], input_tensors(golden.calls)
    meta = {
        "format_version": FORMAT_VERSION,
        "case": golden.name,
        "fields": golden.case and asdict(golden.case),
        "dtype": golden.dtype,
        "calls": len(golden.calls),
        "inputs_sha256": input_hash(tensors),
        "bfloat16": [key for key, values in tensors.items() if values.dtype == BFLOAT16],
    }
    for index, expected in enumerate(golden.expected):
        walk = expected.call.walk
        own = {f"expected.{name}": values for name, values in expected.values.items()}
        own |= {"valid_rows": walk.valid_rows.reshape(walk.row_shape), "bound.optional_rows": expected.optional_rows}
        for name, limit in expected.limits.items():
            own |= {f"bound.{name}.{part.name}": getattr(limit, part.name) for part in fields(limit)}
        tensors |= {call_prefix(index, len(golden.calls)) + key: values for key, values in own.items()}
    write(path, tensors, meta)


def read_meta(path: Path, members: Mapping[str, Any]) -> dict[str, Any]:
    try:
        meta = json.loads(as_member(members["meta"]).read().tobytes())
        newer = meta["format_version"] > FORMAT_VERSION
        if not newer and not meta.keys() >= {"case", "fields", "dtype", "calls", "inputs_sha256", "bfloat16"}:
            raise KeyError
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not a golden: it has no readable meta; make one with `gen`") from None
    if newer:
        raise InputError(
            f"{path} has format version {meta['format_version']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade compressor-ref"
        )
    return meta


def read_golden(path: Path) -> Golden:
    members = open_tensors(path)
    meta = read_meta(path, members)
    try:
        tensors = _read_inputs(path, members, meta)
        named = {split_key(key): values.item() if key in SCALARS else values for key, values in tensors.items()}
        inputs, calls = check_calls(unflatten(named), float_dtype(meta["dtype"]))
        expected = [_read_expected(members, call_prefix(index, len(calls)), call) for index, call in enumerate(calls)]
    except KeyError as error:
        raise InputError(f"{path} is not a whole golden: it lacks {error.args[0]}") from None
    try:
        case = meta["fields"] and Case().changed(meta["fields"])
    except (InputError, AttributeError, TypeError) as error:
        raise InputError(f"the case fields in {path} are damaged: {error}") from None
    return Golden(str(meta["case"]), case, meta["dtype"], inputs, expected, str(path))


def _read_inputs(path: Path, members: Mapping[str, Member], meta: Mapping[str, Any]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for key, member in members.items():
        if split_key(key)[1] in INPUTS and member is not None:
            values = as_member(member).read()
            narrow = narrowed(values, BFLOAT16) if key in meta["bfloat16"] and values.dtype == FLOAT32 else None
            tensors[key] = values if narrow is None else narrow
    if input_hash(tensors) != meta["inputs_sha256"]:
        raise InputError(
            f"the inputs in {path} no longer match its hash, so its expected values are not theirs; "
            "make it again with `gen`, or with `gen --inputs` if you changed them on purpose"
        )
    return tensors


def _read_expected(members: Mapping[str, Member], prefix: str, call: Call) -> Expected:
    def read(key: str) -> Array:
        return as_member(members[prefix + key]).read()

    values: dict[str, Array] = {}
    limits: dict[str, Limit] = {}
    saved = call.d_cmp_kv is not None or f"{prefix}expected.kv" in members
    for name, shape in result_shapes(call, saved).items():
        values[name] = read(f"expected.{name}")
        if (values[name].shape, values[name].dtype) != (shape, FLOAT32):
            raise KeyError(f"a float32 {list(shape)} {prefix}expected.{name}")
        kind = ProductLimit if name in ("d_x", "d_wkv", "d_wgate") else ElementLimit
        limits[name] = kind(*(read(f"bound.{name}.{part.name}") for part in fields(kind)))
    return Expected(call, values, read("bound.optional_rows"), limits)
