"""A case is nothing but its fields, so a line of `--set` reproduces it."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from ..errors import InputError
from ..names import INT32_MAX, choose, io_name, words
from .steps import Step, parse_calls

MAX_GIB = 16.0  # of a golden's arrays


@dataclass(frozen=True)
class Case:
    """docs/cases.md describes each field."""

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
    rotary_mode: int = 1
    rope_head_dim: int = 64
    ape: bool = True
    spare_tokens: int = 0
    empty_length: int = 4
    pages: str = "needed"
    cache_gap: int = 0
    nan_unused: bool = False
    calls: str | None = None
    shared_prefix: int = 0

    def changed(self, changes: Mapping[str, Any]) -> "Case":
        """This case with other values, given as Python objects or as people type them."""
        given = parse_fields(changes)
        # Inherited fields that a change makes meaningless become absent. Explicit ones are checked.
        dropped: dict[str, Any] = {}
        if "lengths" in given and len(given["lengths"]) != len(self.lengths):
            dropped |= {"seqused": None, "start_pos": None}
        if given.get("calls"):
            dropped |= {"lengths": (), "seqused": None, "start_pos": None}
        if given.get("exit") == "rope":
            dropped |= {"grad": False}
        case = replace(self, **(dropped | given))
        case._validate()
        return case

    def differences(self, base: "Case") -> list[str]:
        """The `--set` values that turn `base` into this case.

        >>> Case(lengths=(3, 5), grad=True).differences(Case())
        ['lengths=3,5', 'grad=true']
        """
        ours, theirs = asdict(self), asdict(base)
        if len(self.lengths) != len(base.lengths):
            theirs |= {"seqused": None, "start_pos": None}
        return [f"{name}={_typed(value)}" for name, value in ours.items() if value != theirs[name]]

    @property
    def steps(self) -> list[Step]:
        if self.calls:
            return parse_calls(self.calls, self.layout)
        return [Step(tuple(range(len(self.lengths))), self.lengths, self.seqused, self.start_pos)]

    def token_shape(self, step: Step) -> tuple[int, ...]:
        if self.layout == "TH":
            return (sum(step.lengths) + self.spare_tokens,)
        return len(step.lengths), step.lengths[0] if step.lengths else self.empty_length

    def runs_on(self, target: str) -> bool:
        """Whether the case is within the limits of an Ascend 950 ("950") or an Atlas A2/A3 ("a3")."""
        fits = (
            self.head_dim in (128, 512)
            and self.hidden in range(1024, 10241, 512)
            and self.block_size <= 1024
            and 2 <= self.cmp_ratio <= 128
            and not (self.grad and any(0 in self.token_shape(step) for step in self.steps))
        )
        if target == "950":
            return fits
        return fits and self.cmp_ratio.bit_count() == 1 and not (self.cache_mode == 2 or self.cache_gap or self.grad)

    def _validate(self) -> None:
        for name, values in (("seqused", self.seqused), ("start_pos", self.start_pos)):
            if values is not None and len(values) != len(self.lengths):
                raise InputError(f"{name} has {len(values)} values, but lengths has {len(self.lengths)} sequences")
        for index, (used, length) in enumerate(zip(self.seqused or (), self.lengths, strict=False)):
            if used > length:
                raise InputError(f"seqused[{index}] is {used}, but must be at most the sequence's length, {length}")
        ring, smallest_ring = self.cache_mode == 2, self.coff * self.cmp_ratio - 1
        steps = self.steps
        rules = [
            (self.layout == "BSH" and len(set(self.lengths)) > 1, "lengths", "BSH needs equal lengths"),
            (self.layout == "BSH" and self.spare_tokens, "spare_tokens", "only TH has spare capacity"),
            (
                ring and self.block_size < smallest_ring,
                "block_size",
                f"a ring needs at least coff·cmp_ratio - 1 = {smallest_ring}",
            ),
            (self.exit == "rope" and self.grad, "grad", "exit=rope is forward only"),
            (
                self.exit == "rope" and (self.rope_head_dim % 2 or self.rope_head_dim > self.head_dim),
                "rope_head_dim",
                f"it must be even and at most head_dim, {self.head_dim}",
            ),
            (self.calls and self.lengths, "lengths", "calls gives the lengths; add calls=none to drop them"),
            (self.calls and self.pages == "page0", "pages", "that is for a single call"),
            (ring and any(step.rolls_back for step in steps), "cache_mode", "calls goes back, which a ring cannot"),
            (self.shared_prefix and (ring or not self.calls), "shared_prefix", "that needs calls and cache_mode=1"),
            (
                any(step.revised_below(self.shared_prefix) for step in steps),
                "shared_prefix",
                "calls goes back into the prefix, which is read-only",
            ),
        ]
        for broken, name, rule in rules:
            if broken:
                raise InputError(f"{name} is {_typed(getattr(self, name))}, but {rule}")


FIELDS = tuple(field.name for field in fields(Case))
_CHOICES = {
    "layout": ("TH", "BSH"),
    "data": ("exact", "normal", "large_scores", "rising"),
    "entry": ("x", "projected", "projected_io"),
    "exit": ("pooled", "rope"),
    "pages": ("needed", "all", "page0"),
}
_RANGES = {
    **dict.fromkeys(("hidden", "head_dim", "cmp_ratio", "block_size"), (1, INT32_MAX)),
    **dict.fromkeys(("coff", "cache_mode", "rotary_mode"), (1, 2)),
    **dict.fromkeys(("seed", "cache_gap"), (0, 2**60)),
}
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


def _parse(name: str, value: Any) -> Any:
    absent = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
    if absent and name in ("seqused", "start_pos", "calls"):
        return None
    if name == "dtype":
        return io_name(value)
    if name in _CHOICES:
        return choose(name, str(value), _CHOICES[name])
    if name == "calls":
        return "".join(str(value).split()) or None
    if name in ("grad", "ape", "nan_unused"):
        return not absent and _BOOLEANS[choose(f"{name} value", str(value), _BOOLEANS)]
    if name in ("lengths", "seqused", "start_pos"):
        items = () if absent else words(value) if isinstance(value, str) else value
        return tuple(_integer(name, item) for item in (items if isinstance(items, Iterable) else [items]))
    return _integer(name, value)


def _integer(name: str, value: Any) -> int:
    lowest, highest = _RANGES.get(name, (0, INT32_MAX))
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} has the value {value!r}, but takes whole numbers") from None
    if not lowest <= number <= highest:
        raise InputError(f"{name} has the value {number}, but takes {lowest} to {highest}")
    return number


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else str(value).lower()
