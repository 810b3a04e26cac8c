"""A case is nothing but its fields, so a line of `--set` reproduces it."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import isfinite
from typing import Any

from ..base.errors import InputError
from ..base.typed import INT32_MAX, choose, dtype_name, words
from ..operator.rings import smallest_ring
from ..operator.tensors import SCALARS
from .steps import Step, parse_calls, ring_for_rollbacks

EXPONENTS = ("x_exp", "kv_exp", "score_exp", "grad_exp")
_KV_FIELDS = ("kv_format", "kv_layout", "kv_page_rows", "kv_page_align", "kv_skips", "hadamard")


@dataclass(frozen=True)
class Case:
    """docs/cases.md describes each field. New ones go last, so that the hashes in the names of variants stay."""

    layout: str = "TH"
    dtype: str = "bfloat16"
    lengths: tuple[int, ...] = (8,)
    seqused: tuple[int, ...] | None = None
    start_pos: tuple[int, ...] | None = None
    hidden: int = 1024
    head_dim: int = 128
    cmp_ratio: int = 4
    coff: int = 2
    cache_mode: int = 1
    block_size: int = 8
    grad: bool = False
    data: str = "exact"
    seed: int = 0
    entry: str = "x"
    exit: str = "pooled"
    rotary_mode: int = SCALARS["rotary_mode"].default
    rope_head_dim: int = SCALARS["rope_head_dim"].default
    ape: bool = True
    spare_tokens: int = 0
    empty_length: int = 4
    pages: str = "needed"
    cache_gap: int = 0
    nan_unused: bool = False
    calls: str | None = None
    shared_prefix: int = 0
    ring_policy: str = SCALARS["ring_policy"].default
    first_page: int = 1
    x_exp: int = 0
    kv_exp: int = 0
    score_exp: int = 0
    grad_exp: int = 0
    norm: bool = True
    norm_eps: float = SCALARS["norm_eps"].default
    hadamard: bool = SCALARS["hadamard"].default
    kv_format: str | None = None
    kv_layout: str = SCALARS["kv_layout"].default
    kv_page_rows: int = 4
    kv_page_align: int | None = None
    kv_skips: bool = False

    def changed(self, changes: Mapping[str, Any]) -> "Case":
        """This case with other values, given as Python objects or as people type them."""
        given = parse_fields(changes)
        # Inherited fields that a change makes meaningless become absent. Explicit ones are checked.
        dropped: dict[str, Any] = {}
        if "lengths" in given and len(given["lengths"]) != len(self.lengths):
            dropped |= {"seqused": None, "start_pos": None}
        if given.get("calls"):
            dropped |= {"lengths": (), "seqused": None, "start_pos": None}
        if given.get("exit", "pooled") != "pooled" or given.get("entry") == "hifloat8":
            dropped |= {"grad": False}
        if given.get("entry") == "hifloat8":
            dropped |= {"dtype": "bfloat16"}
        if given.get("dtype") == "float16" or given.get("entry") == "hifloat8":
            dropped |= dict.fromkeys(EXPONENTS, 0)
        case = replace(self, **(dropped | given))
        for name in _KV_FIELDS:
            if case.exit != "quantized" and getattr(case, name) != getattr(self, name):
                raise InputError(f"{name} is {typed_value(given[name])}, but that needs exit=quantized")
        case.validate()
        return case

    def differences(self, base: "Case") -> list[str]:
        """The `--set` values that turn `base` into this case.

        >>> Case(lengths=(3, 5), grad=True).differences(Case())
        ['lengths=3,5', 'grad=true']
        """
        theirs = base.as_dict()
        if len(self.lengths) != len(base.lengths):
            theirs |= {"seqused": None, "start_pos": None}
        return [f"{name}={typed_value(value)}" for name, value in self.as_dict().items() if value != theirs[name]]

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}

    @cached_property
    def steps(self) -> list[Step]:
        if self.calls:
            return parse_calls(self.calls, self.layout)
        return [Step(tuple(range(len(self.lengths))), self.lengths, self.seqused, self.start_pos)]

    def token_shape(self, step: Step) -> tuple[int, ...]:
        if self.layout == "TH":
            return (sum(step.lengths) + self.spare_tokens,)
        return len(step.lengths), step.lengths[0] if step.lengths else self.empty_length

    @property
    def goes_back(self) -> bool:
        return any(step.rolls_back for step in self.steps)

    @property
    def smallest_ring(self) -> int:
        for_rollbacks = ring_for_rollbacks(self.steps, self.cmp_ratio, self.coff) if self.goes_back else 0
        return max(smallest_ring(self.cmp_ratio, self.coff), for_rollbacks)

    def validate(self) -> None:
        for name, values in (("seqused", self.seqused), ("start_pos", self.start_pos)):
            if values is not None and len(values) != len(self.lengths):
                raise InputError(
                    f"{name} has {len(values)} values, but lengths has {len(self.lengths)} sequences", name
                )
        for index, (used, length) in enumerate(zip(self.seqused or (), self.lengths, strict=False)):
            if used > length:
                raise InputError(
                    f"seqused[{index}] is {used}, but must be at most the sequence's length, {length}", "seqused"
                )
        if broken := self._broken_batch_rule() or self._broken_cache_rule() or self._broken_boundary_rule():
            name, rule = broken
            raise InputError(f"{name} is {typed_value(getattr(self, name))}, but {rule}", name)

    def _broken_batch_rule(self) -> tuple[str, str] | None:
        if self.layout == "BSH" and len(set(self.lengths)) > 1:
            return "lengths", "BSH needs equal lengths"
        if self.layout == "BSH" and self.spare_tokens:
            return "spare_tokens", "only TH has spare capacity"
        if self.calls and self.lengths:
            return "lengths", "calls gives the lengths; add calls=none to drop them"
        if any(start + length > INT32_MAX for start, length in zip(self.start_pos or (), self.lengths, strict=False)):
            return "start_pos", f"a sequence must end at or before position {INT32_MAX}, the int32 limit"
        return None

    def _broken_cache_rule(self) -> tuple[str, str] | None:
        ring = self.cache_mode == 2
        if ring and self.goes_back and self.ring_policy != "last":
            return "cache_mode", "calls goes back, which a ring can only with ring_policy=last"
        if ring and self.block_size < self.smallest_ring:
            why = "to go back as far as calls does" if self.goes_back else "for a window's history, coff·cmp_ratio - 1"
            return "block_size", f"a ring needs at least {self.smallest_ring} rows {why}"
        if self.calls and self.pages == "page0":
            return "pages", "that is for a single call"
        if self.shared_prefix and (ring or not self.calls):
            return "shared_prefix", "that needs calls and cache_mode=1"
        if any(step.revised_below(self.shared_prefix) for step in self.steps):
            return "shared_prefix", "calls goes back into the prefix, which is read-only"
        return None

    def _broken_boundary_rule(self) -> tuple[str, str] | None:
        quant = self.entry == "hifloat8"
        if self.grad and (self.exit != "pooled" or quant):
            return "grad", f"{'entry=hifloat8' if quant else f'exit={self.exit}'} is forward only"
        if self.exit != "pooled" and (self.rope_head_dim % 2 or self.rope_head_dim > self.head_dim):
            return "rope_head_dim", f"it must be even and at most head_dim, {self.head_dim}"
        if quant and self.dtype != "bfloat16":
            return "dtype", "entry=hifloat8 always gives bfloat16"
        for name in EXPONENTS:
            if getattr(self, name) and (quant or self.dtype == "float16"):
                return name, "only bfloat16 inputs have the range for it"
        return None


FIELDS = tuple(field.name for field in fields(Case))
_CHOICES = {
    "layout": ("TH", "BSH"),
    "dtype": ("bfloat16", "float16"),
    "data": ("exact", "normal", "large_scores", "spread_scores", "rising", "edge_rows"),
    "entry": ("x", "projected", "projected_io", "hifloat8"),
    "exit": ("pooled", "rope", "quantized"),
    "pages": ("needed", "all", "page0"),
    **{name: SCALARS[name].choices for name in ("ring_policy", "kv_format", "kv_layout")},
}
_RANGES = {
    **dict.fromkeys(("hidden", "head_dim", "cmp_ratio", "block_size", "first_page"), (1, INT32_MAX)),
    **dict.fromkeys(("kv_page_rows", "kv_page_align"), (1, INT32_MAX)),
    **dict.fromkeys(("coff", "cache_mode", "rotary_mode"), (1, 2)),
    **dict.fromkeys(("seed", "cache_gap"), (0, 2**60)),
    **dict.fromkeys(EXPONENTS, (-32, 32)),
}
_OPTIONAL = ("seqused", "start_pos", "calls", "kv_format", "kv_page_align")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """`--set` values as field changes."""
    changes: dict[str, str] = {}
    for setting in settings:
        typed, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set {setting!r} has no '='; write --set KEY=VALUE, with commas in a list")
        name = choose("field", typed, FIELDS)
        if changes.setdefault(name, value) != value:
            raise InputError(f"--set gives {name} twice: {changes[name]!r} and {value!r}")
    return changes


def parse_fields(changes: Mapping[str, Any]) -> dict[str, Any]:
    named = {choose("field", name, FIELDS): value for name, value in changes.items()}
    return {name: _parse(name, value) for name, value in named.items()}


def parse_flag(name: str, value: Any) -> bool:
    return _BOOLEANS[choose(f"{name} value", value, _BOOLEANS)]


def _parse(name: str, value: Any) -> Any:
    absent = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
    if absent and name in _OPTIONAL:
        return None
    if name in _CHOICES:
        return choose(name, dtype_name(value) if name == "dtype" else value, _CHOICES[name])
    if name == "calls":
        return "".join(str(value).split()) or None
    if name == "norm_eps":
        return _number(name, value)
    if isinstance(getattr(Case, name), bool):
        return not absent and parse_flag(name, value)
    if name in ("lengths", "seqused", "start_pos"):
        items = () if absent else words(value) if isinstance(value, str) else value
        return tuple(_integer(name, item) for item in (items if isinstance(items, Iterable) else [items]))
    return _integer(name, value)


def _integer(name: str, value: Any) -> int:
    lowest, highest = _RANGES.get(name, (0, INT32_MAX))
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} has the value {value!r}, but takes whole numbers", name) from None
    if not lowest <= number <= highest:
        raise InputError(f"{name} has the value {number}, but takes {lowest} to {highest}", name)
    return number


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = -1
    if not isfinite(number) or number < 0:
        raise InputError(f"{name} has the value {value!r}, but takes a number from 0 up, such as 1e-6")
    return number


def typed_value(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else str(value).lower()
