"""The keys of files and mappings: a tensor's name in any spelling, behind its call's prefix if there are several."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from ..base.errors import InputError, unknown
from ..base.typed import squeezed, words
from .tensors import CACHES, INPUTS, RESULT_SETS, RESULTS, SCALARS

Key = tuple[int | None, str]  # the call that the prefix names, and the tensor's name

_INPUT_NAMES = (*INPUTS, *SCALARS, "dtype", "grad_enabled")
_SPELLINGS = {
    **{squeezed(name) + suffix: name for name in _INPUT_NAMES for suffix in ("", "ref", "optional")},
    **{squeezed(name) + suffix: name for name in RESULTS for suffix in ("", "out")},
}


def split_key(key: str) -> Key:
    """
    >>> split_key("call2.cmp_kv"), split_key("cmp_kv")
    ((2, 'cmp_kv'), (None, 'cmp_kv'))
    """
    match = re.fullmatch(r"call(\d{1,9})\.(.*)", key, re.IGNORECASE)
    return (int(match[1]), match[2]) if match else (None, key)


def call_prefix(index: int, calls: int) -> str:
    return f"call{index}." if calls > 1 else ""


@lru_cache(256)
def tensor_name(typed: str) -> str | None:
    """The input or result that a key stands for, CANN's spellings included; None for a golden's own bookkeeping.

    >>> [tensor_name(key) for key in ("cmpKvOut", "dXOut", "STATE_CACHE", "expected.kv")]
    ['cmp_kv', 'd_x', 'state_cache', None]
    """
    key = typed.strip().lower()
    if key in ("meta", "valid_rows") or key.startswith(("expected.", "bound.")):
        return None
    if re.fullmatch(r"arr_\d+", key):
        raise InputError(f"{typed!r} is an array saved without a name; name it: np.savez(path, cmp_kv=cmp_kv, ...)")
    if squeezed(key) not in _SPELLINGS:
        raise unknown("key", typed, (*RESULTS, *_INPUT_NAMES))
    return _SPELLINGS[squeezed(key)]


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


def holds_inputs(keys: Iterable[Key]) -> bool:
    return any(name in ("x", "kv_proj") for _, name in keys)


def result_names(typed: str | Iterable[str]) -> list[str]:
    """The results that `--only` picks, by name or by set."""
    names: list[str] = []
    for word in words(typed):
        name = _SPELLINGS.get(squeezed(word), word.lower())
        name = CACHES.get(name, name)
        if name not in RESULTS and name not in RESULT_SETS:
            raise unknown("output", word, (*RESULTS, *RESULT_SETS))
        names += RESULT_SETS.get(name, [name])
    return names
