"""Opens any container of named tensors. Headers are read at once, data only on demand, and nothing is unpickled."""

import json
import pickletools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from operator import index
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..base.dtypes import BFLOAT16, Array, DType
from ..base.errors import InputError
from ..base.tensors import LazyTensor, to_numpy
from ..base.wording import one_line
from .pytorch import load_dictionary

MANIFEST = "manifest.json"
SAVE_BY_NAME = "np.savez(path, **results)"
_DEFLATE_LIMIT = 1032  # deflate cannot expand its input by more
_LARGE = 1 << 22  # elements
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, Any]]:
    """The tensors of an .npz, .npy, .safetensors or .pt file, or of a folder. The content tells which, not the name."""
    with ExitStack() as open_files:
        yield _open(path, open_files)


def _open(path: Path, open_files: ExitStack) -> dict[str, Any]:
    with naming_damage(path):
        if path.is_dir():
            return _folder(path)
        with path.open("rb") as file:
            head = file.read(9)
        if head.startswith(npy.MAGIC_PREFIX):
            return {path.stem: npy_file(path)}
        if head.startswith(b"PK") and head[8:] != b"{":
            return _archive(path, open_files.enter_context(zipfile.ZipFile(path)))
        if head[8:] == b"{":
            return _safetensors(path, open_files)
        if head.startswith(b"\x80\x02\x8a"):  # PyTorch's older format
            return load_dictionary(path)
    if head.startswith(b"\x80"):
        raise InputError(f"{path} is a pickle, which is never loaded; save it with {SAVE_BY_NAME}")
    if path.suffix == ".bin" and head:
        raise InputError(f"{path} is raw data; give the folder that holds cmp_kv.bin and the other results")
    raise InputError(f"{path} is {'not an .npz, .safetensors or .pt file' if head else 'empty'}")


@contextmanager
def naming_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{path}: {error.strerror}") from None
        raise InputError(f"{path} is truncated or damaged: {one_line(error)}") from None


def _guarded(where: Path | str, shape: tuple[int, ...], dtype: DType | None, read: Callable[[], Array]) -> LazyTensor:
    def guarded() -> Array:
        with naming_damage(where):
            return to_numpy(read())

    return LazyTensor(shape, None if dtype is None else to_numpy(np.empty(0, dtype)).dtype, guarded)


def _npy(where: Path | str, opener: Callable[[], AbstractContextManager[IO[bytes]]], size: int) -> LazyTensor | None:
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

    return _guarded(where, shape, dtype, read)


def _pickles_none(data: bytes) -> bool:
    """Whether this is what `np.savez(seqused=None)` writes. It only lists the opcodes, and runs none."""
    try:
        opcodes = [op.name for op, _, _ in pickletools.genops(data) if op.name not in ("BINPUT", "MEMOIZE")]
    except ValueError:
        return False
    return opcodes[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]


def npy_file(path: Path) -> LazyTensor | None:
    return _npy(path, lambda: path.open("rb"), path.stat().st_size)


def _archive(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return load_dictionary(path)
    tensors: dict[str, Any] = {}
    file_size = path.stat().st_size
    for entry in archive.infolist():
        name = entry.filename.removesuffix(".npy")
        if name == entry.filename or name in tensors:
            raise InputError(f"{path} is a zip file but not an .npz: it holds {entry.filename!r}")
        packed = min(entry.compress_size, file_size)
        size = min(entry.file_size, packed * (_DEFLATE_LIMIT if entry.compress_type else 1))
        tensors[name] = _npy(f"{name} in {path}", partial(archive.open, entry), size)
    return tensors


def _safetensors(path: Path, open_files: ExitStack) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    def read(name: str, shape: tuple[int, ...]) -> Array:
        if prod(shape) < _LARGE:
            return file.get_tensor(name)
        with safe_open(path, framework="numpy") as again:  # so that its mapped pages do not stay in memory
            return again.get_tensor(name)

    try:
        file = open_files.enter_context(safe_open(path, framework="numpy"))
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    except SafetensorError as error:
        raise ValueError(error) from None
    shapes = {name: tuple(header.get_shape()) for name, header in headers.items()}
    return {
        name: _guarded(path, shape, _safetensors_dtype(path, name, headers[name]), partial(read, name, shape))
        for name, shape in shapes.items()
    }


def _safetensors_dtype(path: Path, name: str, header: Any) -> DType:
    if header.get_dtype() not in _SAFETENSORS_DTYPES:
        raise InputError(f"{name} in {path} has dtype {header.get_dtype()}, which no tensor of the operator has")
    return file_dtype(_SAFETENSORS_DTYPES[header.get_dtype()])


def file_dtype(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name).newbyteorder("<")


def _folder(path: Path) -> dict[str, Any]:
    """NAME.npy and raw NAME.bin. A golden's manifest gives its own raw files their shapes and dtypes."""
    tensors: dict[str, Any] = {}
    described = {}
    if (path / MANIFEST).exists():
        text = (path / MANIFEST).read_bytes()
        manifest = json.loads(text)
        if isinstance(manifest, dict) and "format_version" in manifest:
            described = manifest["tensors"]
            tensors["meta"] = _guarded(path, (len(text),), np.dtype(np.uint8), lambda: np.frombuffer(text, np.uint8))
    for file in sorted(path.iterdir()):
        suffix = file.suffix.lower()
        if suffix not in (".npy", ".bin") or file.name.startswith("."):
            continue
        if file.stem in tensors:
            raise InputError(f"{path} holds both {file.stem}.bin and {file.stem}.npy; keep one of them")
        tensors[file.stem] = npy_file(file) if suffix == ".npy" else raw_file(file, described.get(file.stem))
    if not tensors:
        raise InputError(f"{path} is a folder with no NAME.npy or NAME.bin in it")
    return tensors


def raw_file(file: Path, description: dict[str, Any] | None = None) -> LazyTensor:
    size = file.stat().st_size
    raw = _guarded(file, (size,), None, lambda: np.fromfile(file, np.uint8))
    if description is None:
        return raw
    shape, dtype = tuple(map(index, description["shape"])), file_dtype(description["dtype"])
    if prod(shape) * dtype.itemsize != size:
        raise InputError(f"{file} has {size} bytes, but {MANIFEST} describes it as {dtype} {list(shape)}")
    return replace(raw, shape=shape, dtype=dtype, read=lambda: raw.read().view(dtype).reshape(shape))
