"""Writes named tensors in each container."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.lib import format as npy

from ..base.dtypes import BFLOAT16, FLOAT32, Array, DType, bits
from .reading import MANIFEST

_PIECE = 1 << 20  # elements


def file_name(name: str, plain: str = r"\w.@-") -> str:
    """A user's name for a case as a single, harmless part of a path. One that had to change gains a hash.

    >>> file_name("two_groups@c4a"), file_name("../a b")
    ('two_groups@c4a', 'a_b-75e96e29')
    """
    kept = re.sub(f"[^{plain}]", "_", name).encode()[:100].decode(errors="ignore").strip("._@-")
    return kept if kept == name else f"{kept or 'case'}-{crc32(name.encode()):08x}"


def little_endian_pieces(values: Array, dtype: DType) -> Iterator[Array]:
    """The bytes of `values` as `dtype`, without a copy of the whole."""
    flat = values.reshape(-1)
    for begin in range(0, len(flat), _PIECE):
        piece = np.ascontiguousarray(flat[begin : begin + _PIECE], dtype)
        yield bits(piece).astype(f"<u{dtype.itemsize}", copy=False).view(np.uint8)


def write_raw(path: Path, values: Array) -> None:
    with path.open("wb") as file:
        file.writelines(piece.data for piece in little_endian_pieces(values, values.dtype))


def write_npz(path: Path, tensors: Mapping[str, Array], meta: dict[str, Any]) -> None:
    """As `np.savez`, but bfloat16 is widened on the way, and zip64, which cnpy cannot read, is left to huge members."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in {**tensors, "meta": as_bytes(json.dumps(meta))}.items():
            dtype = FLOAT32 if values.dtype == BFLOAT16 else values.dtype
            header = {"descr": dtype.newbyteorder("<").str, "fortran_order": False, "shape": values.shape}
            huge = values.size * dtype.itemsize > 2**31 - 2**16
            with archive.open(f"{name}.npy", "w", force_zip64=huge) as file:
                npy.write_array_header_1_0(file, header)
                for piece in little_endian_pieces(values, dtype):
                    file.write(piece.data)


def write_safetensors(path: Path, tensors: Mapping[str, Array], meta: dict[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone
    try:
        save_file(contiguous | {"meta": as_bytes(json.dumps(meta))}, path)
    except SafetensorError as error:
        raise OSError(error) from None
    path.chmod(mode)


def write_bin(path: Path, tensors: Mapping[str, Array], meta: dict[str, Any]) -> None:
    path.mkdir()
    for name, values in tensors.items():
        write_raw(path / f"{name}.bin", values)
    described = {name: {"dtype": each.dtype.name, "shape": each.shape} for name, each in tensors.items()}
    # A line for each tensor, so that a harness needs no JSON library.
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in described.items())
    (path / MANIFEST).write_text(f'{json.dumps(meta)[:-1]},\n "tensors": {{\n{lines}\n}}}}\n', encoding="utf-8")


def as_bytes(text: str) -> Array:
    return np.frombuffer(text.encode(), np.uint8)
