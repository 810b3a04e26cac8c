"""Names and lists, as people type them."""

import re
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

from .errors import unknown

INT32_MAX = 2**31 - 1
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}


def dtype_name(dtype: Any) -> str:
    """
    >>> dtype_name("BF16"), dtype_name("torch.float16")
    ('bfloat16', 'float16')
    """
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().rpartition(".")[2]
    return _DTYPE_ALIASES.get(name, name)


def choose(kind: str, typed: object, known: Iterable[str]) -> str:
    """The known name that was meant, whatever the letter case, spaces around it, or - for _."""
    by_key = {name.lower(): name for name in known}
    key = str(typed).strip().lower().replace("-", "_")
    if key not in by_key:
        raise unknown(kind, str(typed), by_key)
    return by_key[key]


def words(typed: str | Iterable[str]) -> list[str]:
    """
    >>> words(["a, b", "c d"]), words("[1\\uff0c 2]")  # with the comma of a Chinese keyboard
    (['a', 'b', 'c', 'd'], ['1', '2'])
    """
    return re.findall(r"[^\s,\[\]()]+", normalize("NFKC", typed if isinstance(typed, str) else " ".join(typed)))


def squeezed(name: str) -> str:
    """What the spellings of one name have in common.

    >>> squeezed("cmpKvOut") == squeezed(" cmp_kv_out")
    True
    """
    return re.sub(r"[\s_-]", "", name).lower()
