"""A golden's `meta`, and the checksums in it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np

from ..base.dtypes import Array
from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..goldens.golden import flatten
from ..operator.call import Call
from .writing import as_bytes, little_endian_pieces

FORMAT_VERSION = 2
_DESCRIPTION = {"case": str, "fields": dict | None, "dtype": str, "calls": int}
_KINDS = _DESCRIPTION | {"inputs_sha256": str, "bfloat16": list}


def input_tensors(calls: Sequence[Call]) -> dict[str, Array]:
    """The inputs that are present, by their keys in the file."""
    return {key: _as_tensor(value) for key, value in flatten(calls).items() if value is not None}


def _as_tensor(value: Any) -> Array:
    if isinstance(value, str):
        return as_bytes(value)
    return np.asarray(value, np.int64 if isinstance(value, int) else None)


def _described_bytes(tensors: Mapping[str, Array]) -> Iterator[Any]:
    """In their true dtypes, so that a checksum is the same in every container."""
    for key, values in sorted(tensors.items()):
        yield f"{key} {values.dtype.name} {list(values.shape)}\n".encode()
        yield from (piece.data for piece in little_endian_pieces(values, values.dtype))


def input_hash(tensors: Mapping[str, Array]) -> str:
    digest = sha256()
    for piece in _described_bytes(tensors):
        digest.update(piece)
    return digest.hexdigest()


def expected_checksum(tensors: Mapping[str, Array], meta: Mapping[str, Any]) -> str:
    """Of all that is not an input. It guards against damage and names nothing, so the quick CRC-32 will do."""
    checksum = crc32(json.dumps([meta[key] for key in _DESCRIPTION], sort_keys=True).encode())
    for piece in _described_bytes(tensors):
        checksum = crc32(piece, checksum)
    return f"{checksum:08x}"


def read_meta(path: Path, tensors: Mapping[str, Any]) -> dict[str, Any]:
    try:
        meta = json.loads(as_lazy(tensors["meta"]).read().tobytes())
        newer = meta["format_version"] > FORMAT_VERSION
        if not newer and not all(isinstance(meta[key], kind) for key, kind in _KINDS.items()):
            raise TypeError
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
