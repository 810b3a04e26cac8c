"""Opens any container of named tensors. Headers are read at once, data only on demand, and nothing is unpickled."""

import json
import pickletools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from operator import index
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..errors import InputError
from ..members import Member, to_numpy
from ..reference.arrays import BFLOAT16, Array, DType

MANIFEST = "manifest.json"
SAVE_BY_NAME = "np.savez(path, **results)"
_DEFLATE_LIMIT = 1032  # deflate cannot expand its input by more
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


def open_tensors(path: Path) -> dict[str, Any]:
    """The members of an .npz, .npy, .safetensors or .pt file, or of a folder. The content tells which, not the name."""
    with _naming_damage(path):
        if path.is_dir():
            return _folder(path)
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(npy.MAGIC_PREFIX):
            return {path.stem: _npy_file(path)}
        if head.startswith(b"PK") and head[8:] != b"{":
            return _archive(path)
        if head[8:] == b"{":
            return _safetensors(path)
        if head.startswith(b"\x80\x02\x8a"):  # PyTorch's older format
            return _pytorch(path)
    if head.startswith(b"\x80"):
        raise InputError(f"{path} is a pickle, which is never loaded; save it with {SAVE_BY_NAME}")
    if path.suffix == ".bin" and head:
        raise InputError(f"{path} is raw data; give the folder that holds cmp_kv.bin and the other results")
    raise InputError(f"{path} is {'not an .npz, .safetensors or .pt file' if head else 'empty'}")


@contextmanager
def _naming_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{path}: {error.strerror}") from None
        raise InputError(f"{path} is truncated or damaged: {' '.join(str(error).split())}") from None


def _member(where: Path | str, shape: tuple[int, ...], dtype: DType | None, read: Callable[[], Array]) -> Member:
    def guarded() -> Array:
        with _naming_damage(where):
            return to_numpy(read())

    return Member(shape, None if dtype is None else to_numpy(np.empty(0, dtype)).dtype, guarded)


def _npy(where: Path | str, opener: Callable[[], AbstractContextManager[IO[bytes]]], size: int) -> Member | None:
    with opener() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            if not shape and _pickles_none(file.read(1024)):
                return None
            raise InputError(f"{where} is a pickled dictionary or object, which is never loaded; use {SAVE_BY_NAME}")
        held = size - file.tell()
    if min(shape, default=0) < 0 or prod(shape) * dtype.itemsize > held:
        raise InputError(f"{where} is truncated or damaged: its header claims {dtype} {list(shape)} in {held} bytes")

    def read() -> Array:
        with opener() as file:
            return npy.read_array(file, allow_pickle=False)

    return _member(where, shape, dtype, read)


def _pickles_none(data: bytes) -> bool:
    """Whether this is what `np.savez(seqused=None)` writes. It only lists the opcodes, and runs none."""
    try:
        opcodes = [op.name for op, _, _ in pickletools.genops(data) if op.name not in ("BINPUT", "MEMOIZE")]
    except ValueError:
        return False
    return opcodes[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]


def _npy_file(path: Path) -> Member | None:
    return _npy(path, lambda: path.open("rb"), path.stat().st_size)


def _archive(path: Path) -> dict[str, Any]:
    archive = zipfile.ZipFile(path)  # stays open for as long as a member may be read
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return _pytorch(path)
    members: dict[str, Any] = {}
    for entry in archive.infolist():
        name = entry.filename.removesuffix(".npy")
        if name == entry.filename or name in members:
            raise InputError(f"{path} is a zip file but not an .npz: it holds {entry.filename!r}")
        packed = min(entry.compress_size, path.stat().st_size)
        size = min(entry.file_size, packed * (_DEFLATE_LIMIT if entry.compress_type else 1))
        members[name] = _npy(f"{name} in {path}", partial(archive.open, entry), size)
    return members


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    def read(name: str) -> Array:
        # Opened for each tensor, so that the mapped pages of the whole file do not stay in memory.
        with safe_open(path, framework="numpy") as file:
            return file.get_tensor(name)

    try:
        with safe_open(path, framework="numpy") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
            return {
                name: _member(path, tuple(each.get_shape()), _safetensors_dtype(path, name, each), partial(read, name))
                for name, each in headers.items()
            }
    except SafetensorError as error:
        raise ValueError(error) from None


def _safetensors_dtype(path: Path, name: str, header: Any) -> DType:
    if header.get_dtype() not in _SAFETENSORS_DTYPES:
        raise InputError(f"{name} in {path} has dtype {header.get_dtype()}, which no tensor of the operator has")
    return _dtype(_SAFETENSORS_DTYPES[header.get_dtype()])


def _dtype(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name).newbyteorder("<")


def _pytorch(path: Path) -> dict[str, Any]:
    from pickle import UnpicklingError

    try:
        import torch
    except ImportError:
        raise InputError(f"{path} is a PyTorch file, and torch is not installed; or use {SAVE_BY_NAME}") from None
    fix = "torch.save({'cmp_kv': cmp_kv, ...}, path)"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise InputError(f"{path} holds more than tensors, and is never unpickled; use {fix}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary by name; use {fix}")
    return content


def _folder(path: Path) -> dict[str, Any]:
    """NAME.npy and raw NAME.bin. A golden's manifest gives its own raw files their shapes and dtypes."""
    members: dict[str, Any] = {}
    described = {}
    if (path / MANIFEST).exists():
        text = (path / MANIFEST).read_bytes()
        manifest = json.loads(text)
        if isinstance(manifest, dict) and "format_version" in manifest:
            described = manifest["tensors"]
            members["meta"] = _member(path, (len(text),), np.dtype(np.uint8), lambda: np.frombuffer(text, np.uint8))
    for file in sorted(path.iterdir()):
        suffix = file.suffix.lower()
        if suffix not in (".npy", ".bin") or file.name.startswith("."):
            continue
        if file.stem in members:
            raise InputError(f"{path} holds both {file.stem}.bin and {file.stem}.npy; keep one of them")
        members[file.stem] = _npy_file(file) if suffix == ".npy" else _raw(file, described.get(file.stem))
    if not members:
        raise InputError(f"{path} is a folder with no NAME.npy or NAME.bin in it")
    return members


def _raw(file: Path, description: dict[str, Any] | None) -> Member:
    size = file.stat().st_size
    raw = _member(file, (size,), None, lambda: np.fromfile(file, np.uint8))
    if description is None:
        return raw
    shape, dtype = tuple(map(index, description["shape"])), _dtype(description["dtype"])
    if prod(shape) * dtype.itemsize != size:
        raise InputError(f"{file} has {size} bytes, but {MANIFEST} describes it as {dtype} {list(shape)}")
    return replace(raw, shape=shape, dtype=dtype, read=lambda: raw.read().view(dtype).reshape(shape))
