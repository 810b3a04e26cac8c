"""Writes named tensors, whole or not at all."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ..errors import InputError
from ..reference.arrays import BFLOAT16, CACHE_PIECE, FLOAT32, Array, DType, widen
from .reading import MANIFEST, open_tensors


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file or folder to. It takes the place of `path` only once it is complete."""
    target = path.resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"cannot write {path}: it is not a file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
            draft, old = Path(folder, "new"), Path(folder, "old")
            yield draft
            try:
                if draft.is_dir() and target.is_dir():
                    target.rename(old)
                draft.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def little_endian_pieces(values: Array, dtype: DType) -> Iterator[Array]:
    """The bytes of `values` as `dtype`, without a copy of the whole."""
    flat, size = values.reshape(-1), 8 * CACHE_PIECE
    for begin in range(0, len(flat), size):
        piece = np.ascontiguousarray(widen(flat[begin : begin + size], dtype))
        yield piece.view(f"u{dtype.itemsize}").astype(f"<u{dtype.itemsize}", copy=False).view(np.uint8)


def write_npz(path: Path, tensors: Mapping[str, Array], meta: dict[str, Any]) -> None:
    """As `np.savez`, but bfloat16 is widened on the way, and zip64, which cnpy cannot read, is left to huge members."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, values in {**tensors, "meta": _as_bytes(meta)}.items():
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
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave the file readable by its owner alone
        try:
            save_file(contiguous | {"meta": _as_bytes(meta)}, draft)
        except SafetensorError as error:
            raise OSError(error) from None
        draft.chmod(mode)


def write_bin(path: Path, tensors: Mapping[str, Array], meta: dict[str, Any]) -> None:
    _refuse_foreign_files(path)
    with replacing(path) as draft:
        draft.mkdir()
        for name, values in tensors.items():
            with (draft / f"{name}.bin").open("wb") as file:
                file.writelines(piece.data for piece in little_endian_pieces(values, values.dtype))
        described = {name: {"dtype": each.dtype.name, "shape": each.shape} for name, each in tensors.items()}
        # A line for each tensor, so that a harness needs no JSON library.
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in described.items())
        (draft / MANIFEST).write_text(f'{json.dumps(meta)[:-1]},\n "tensors": {{\n{lines}\n}}}}\n', encoding="utf-8")


def _refuse_foreign_files(folder: Path) -> None:
    """Rewriting a folder deletes what is in it, so it must hold nothing but an earlier golden."""
    if not folder.is_dir():
        return
    try:
        members = open_tensors(folder)
    except InputError:
        members = {}
    ours = (
        {MANIFEST, *(f"{name}.bin" for name, each in members.items() if each and each.dtype)}
        if "meta" in members
        else ()
    )
    if foreign := sorted(file.name for file in folder.iterdir() if file.name not in ours):
        raise InputError(f"cannot write {folder}: it holds {foreign[0]}, which is not part of a golden; move it first")


def _as_bytes(meta: dict[str, Any]) -> Array:
    return np.frombuffer(json.dumps(meta).encode(), np.uint8)
