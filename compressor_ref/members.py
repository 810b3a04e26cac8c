"""Tensors from any stack or file, behind one small interface."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import InputError
from .names import split_key, tensor_name
from .reference.arrays import BFLOAT16, Array, DType

Key = tuple[int | None, str]  # the call that the key's prefix names, and the tensor's name
SIXTEEN_BITS = (np.dtype(np.uint16), np.dtype(np.int16))  # how io is saved as raw bits


@dataclass(frozen=True)
class Member:
    """A tensor that is read only when it is needed. One without a dtype is raw bytes."""

    shape: tuple[int, ...]
    dtype: DType | None
    read: Callable[[], Array]


def to_numpy(value: Any) -> Array:
    """A NumPy, PyTorch, JAX or CuPy array from any device, in its own dtype and this machine's byte order."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return value.view(torch.int16).numpy().view(BFLOAT16) if value.dtype == torch.bfloat16 else value.numpy()
    array = np.asarray(value.get() if cupy and isinstance(value, cupy.ndarray) else value)
    if array.dtype == "V2":  # what an .npz makes of bfloat16
        return array.view(BFLOAT16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_member(value: Any) -> Member:
    if isinstance(value, Member):
        return value
    try:
        array = to_numpy(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"a {type(value).__name__} cannot be read as an array: {error}") from None
    return Member(array.shape, array.dtype, lambda: array)


def by_name(tensors: Mapping[str, Any]) -> dict[Key, Any]:
    """The tensors under their proper names. None means absent, and a golden's bookkeeping is left out."""
    if not isinstance(tensors, Mapping):
        raise InputError(f"got a {type(tensors).__name__}, but need a mapping by name, such as {{'cmp_kv': cmp_kv}}")
    named: dict[Key, Any] = {}
    spelled: dict[Key, str] = {}
    for typed in tensors:
        call, rest = split_key(str(typed))
        name = tensor_name(rest)
        if name is None or (value := tensors[typed]) is None:
            continue
        if (call, name) in named:
            raise InputError(f"{spelled[call, name]!r} and {typed!r} both mean {name}; keep one of them")
        named[call, name], spelled[call, name] = value, typed
    return named


def holds_inputs(named: Mapping[Key, Any]) -> bool:
    return any(name in ("x", "kv_proj") for _, name in named)
