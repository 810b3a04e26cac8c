"""The names of tensors, dtypes and options, and how people spell them."""

import re
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

from .errors import InputError, unknown

INT32_MAX = 2**31 - 1
IO_DTYPES = ("bfloat16", "float16")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}

TOKEN_INPUTS = ("x", "wkv", "wgate")
PROJECTED_INPUTS = ("kv_proj", "score_proj")
INTEGER_INPUTS = ("state_block_table", "cu_seqlens", "seqused", "start_pos")
COMMON_INPUTS = ("state_cache", "ape", *INTEGER_INPUTS, "d_cmp_kv")
ROPE_INPUTS = ("norm_weight", "rope_sin", "rope_cos")
SCALARS = {"cmp_ratio": 4, "coff": 1, "cache_mode": 1}
ROPE_SCALARS = {"rope_head_dim": 64, "rotary_mode": 1, "norm_eps": 1e-6}
# What a backend is told besides the operator's inputs.
CONTEXT = ("dtype", "grad_enabled", "sequence_ids", "state_cache_stride_dim0")
INPUTS = (*TOKEN_INPUTS, *PROJECTED_INPUTS, *COMMON_INPUTS, *ROPE_INPUTS, *SCALARS, *ROPE_SCALARS, *CONTEXT)

RESULT_SETS = {
    "forward": ("cmp_kv", "state_cache_out"),
    "saved": ("softmax_score", "kv"),
    "backward": ("d_x", "d_wkv", "d_wgate", "d_kv_proj", "d_score_proj", "d_ape"),
}
RESULTS = tuple(name for names in RESULT_SETS.values() for name in names)

ALLOWANCES = {
    "projections": "the projections rounded to io",
    "cache": "kv and scores, ape included, held in io",
    "softmax": "the softmax weights rounded to io",
    "products": "each weight × kv rounded to io before the sum",
    "rope": "every step of the norm and RoPE rounded to io",
}
FORMATS = ("npz", "safetensors", "bin")
GOLDENS = "goldens"  # the folder, under the current one


def dtype_name(dtype: Any) -> str:
    """
    >>> dtype_name("BF16"), dtype_name("torch.float16")
    ('bfloat16', 'float16')
    """
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().rpartition(".")[2]
    return _DTYPE_ALIASES.get(name, name)


def io_name(dtype: Any) -> str:
    return choose("dtype", dtype_name(dtype), IO_DTYPES)


def choose(kind: str, typed: str, known: Iterable[str]) -> str:
    """The known name that was meant, whatever the letter case, spaces around it, or - for _."""
    by_key = {name.lower(): name for name in known}
    key = typed.strip().lower().replace("-", "_")
    if key not in by_key:
        raise unknown(kind, typed, by_key)
    return by_key[key]


def words(typed: str | Iterable[str]) -> list[str]:
    """
    >>> words(["a, b", "c d"]), words("[1\\uff0c 2]")  # with the comma of a Chinese keyboard
    (['a', 'b', 'c', 'd'], ['1', '2'])
    """
    return re.findall(r"[^\s,\[\]()]+", normalize("NFKC", typed if isinstance(typed, str) else " ".join(typed)))


def split_key(key: str) -> tuple[int | None, str]:
    """
    >>> split_key("call2.cmp_kv"), split_key("cmp_kv")
    ((2, 'cmp_kv'), (None, 'cmp_kv'))
    """
    match = re.fullmatch(r"call(\d{1,9})\.(.*)", key, re.IGNORECASE)
    return (int(match[1]), match[2]) if match else (None, key)


def call_prefix(index: int, calls: int) -> str:
    return f"call{index}." if calls > 1 else ""


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


_SPELLINGS = {
    **{_squeezed(name) + suffix: name for name in INPUTS for suffix in ("", "ref", "optional")},
    **{_squeezed(name) + suffix: name for name in RESULTS for suffix in ("", "out")},
}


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
    if _squeezed(key) not in _SPELLINGS:
        raise unknown("key", typed, (*RESULTS, *INPUTS))
    return _SPELLINGS[_squeezed(key)]


def result_names(typed: str | Iterable[str]) -> list[str]:
    """The results that `--only` picks, by name or by set."""
    names: list[str] = []
    for word in words(typed):
        name = _SPELLINGS.get(_squeezed(word), word.lower())
        name = "state_cache_out" if name == "state_cache" else name
        if name not in RESULTS and name not in RESULT_SETS:
            raise unknown("output", word, (*RESULTS, *RESULT_SETS))
        names += RESULT_SETS.get(name, [name])
    return names


def verdict_method(allow: str | Iterable[str], rule: str) -> tuple[frozenset[str], str]:
    """`--allow` and `--rule` under their proper names."""
    aliases = {"projection": "projections", "product": "products", "weights": "softmax", "softmax_weights": "softmax"}
    keys = (word.lower().replace("-", "_") for word in words(allow))
    allowed = frozenset(choose("allowance", aliases.get(key, key), ALLOWANCES) for key in keys)
    rule = choose("rule", rule, ("bounds", "cann"))
    if allowed and rule == "cann":
        raise InputError("--allow widens the derived bounds, so it cannot be combined with --rule cann")
    return allowed, rule
