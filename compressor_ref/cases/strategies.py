"""Hypothesis strategies for cases. They shrink towards one short sequence with nothing optional."""

from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from ..errors import InputError
from ..names import choose
from .catalogue import TARGETS
from .fields import Case, parse_fields


class _Drawer:
    """Draws each field that the caller has not fixed."""

    def __init__(self, draw: st.DrawFn, fixed: dict[str, Any]) -> None:
        self.draw, self.fields = draw, parse_fields(fixed)

    def __call__(self, name: str, strategy: st.SearchStrategy[Any]) -> Any:
        if name not in self.fields:
            self.fields[name] = self.draw(strategy)
        return self.fields[name]

    def operator(self, target: str | None) -> None:
        """Everything but the batch."""
        plain = target == "a3"
        self("layout", st.sampled_from(["TH"] if self._ragged() else ["TH", "BSH"]))
        self("dtype", st.sampled_from(["bfloat16", "float16"]))
        self("hidden", st.sampled_from([1024, 1024, 1024, 1536]) if target else st.integers(1, 12))
        head_dim = self("head_dim", st.sampled_from([128] * 7 + [512]) if target else st.integers(1, 4))
        self("rope_head_dim", st.just(min(64, head_dim // 2 * 2)))
        coff = self("coff", st.sampled_from([2, 1]))
        ratios = [4, 2, 8, 16, 32, 64, 128] if plain else [4, 2, 3, 5, 6, 7, 8, 12, 16, 24, 127, 128]
        ratios = [self.fields["cmp_ratio"]] if "cmp_ratio" in self.fields else ratios if target else [*range(1, 8)]
        ring_ratios = [ratio for ratio in ratios if coff * ratio - 1 <= self.fields.get("block_size", 1024)]
        mode = self("cache_mode", st.sampled_from([1, 2] if ring_ratios and not plain else [1]))
        ratio = self("cmp_ratio", st.sampled_from(ring_ratios if mode == 2 and ring_ratios else ratios))
        smallest = max(1, coff * ratio - 1) if mode == 2 else 1
        self("block_size", st.just(max(8, smallest)) | st.integers(smallest, smallest + 32))
        self("ape", st.sampled_from([True, True, False]))
        self("data", st.sampled_from(["exact", "exact", "normal"]))
        self("cache_gap", st.sampled_from([0] if plain else [0, 0, 0, 2 * coff * head_dim]))

    def _ragged(self) -> bool:
        return len(set(self.fields.get("lengths", ()))) > 1 or bool(self.fields.get("spare_tokens"))

    def case(self) -> Case:
        return Case().changed(self.fields)


def _target(target: str | None) -> str | None:
    return target and choose("target", str(target), TARGETS)


@st.composite
def edge_cases(draw: st.DrawFn, /, target: str | None = "950", **fixed: Any) -> Case:
    """Single calls with empty, idle, short and unaligned sequences, within a target's limits.

    With `target=None` the tensors are tiny, and any size is drawn. Keywords fix case fields.
    """
    field, target = _Drawer(draw, fixed), _target(target)
    if field.fields.get("calls"):
        raise InputError("calls cannot be fixed here: these are single calls")
    field.operator(target)
    ratio, packed = field.fields["cmp_ratio"], field.fields["layout"] == "TH"
    given = [len(field.fields[name]) for name in ("lengths", "seqused", "start_pos") if field.fields.get(name)]
    batch = given[0] if given else draw(st.sampled_from([1, 2, 3, 4, 5, 6, 0]))
    least = field.fields.get("seqused") or (0,) * batch
    longest = 3 * ratio + 2
    if packed:
        lengths = field("lengths", st.tuples(*(st.integers(used, used + longest) for used in least)))
        field("spare_tokens", st.sampled_from([0, 0, 1, ratio + 1]))
    else:
        lengths = field("lengths", st.integers(0, longest).map(lambda count: (count + max(least, default=0),) * batch))
    field("seqused", st.none() | st.tuples(*(st.just(length) | st.integers(0, length) for length in lengths)))
    starts = st.integers(0, 3 * ratio) | st.integers(0, 4096 if target else 64)
    field("start_pos", st.none() | st.tuples(*[starts] * batch))
    field("pages", st.sampled_from(["needed", "needed", "page0"]))
    has_backward = target != "a3" and field.fields.get("exit") != "rope" and (target is None or sum(lengths) > 0)
    grad = field("grad", st.booleans() if has_backward else st.just(False))
    assume(sum(lengths) or not (grad and target))  # a device's backward takes no empty tensor
    return field.case()


@st.composite
def serving_cases(draw: st.DrawFn, /, target: str | None = "950", **fixed: Any) -> Case:
    """Several calls, in which sequences join, idle and, with a linear cache, go back. Each ends on a group's end."""
    field = _Drawer(draw, fixed)
    field.operator(_target(target))
    ratio, linear = field.fields["cmp_ratio"], field.fields["cache_mode"] == 1
    reached: dict[int, int] = {}
    calls = []
    for _ in range(draw(st.integers(1, 5))):
        call = []
        for sequence in draw(st.lists(st.integers(0, 3), min_size=1, unique=True)):
            end, count = reached.get(sequence, 0), draw(st.integers(0, 2 * ratio + 1))
            start = end - draw(st.integers(0, min(end, ratio + 1))) if linear and count else end
            reached[sequence] = start + count
            call.append(f"{sequence}:{start}+{count}")
        calls.append(",".join(call))
    calls.append(",".join(f"{sequence}:{end}+{-end % ratio}" for sequence, end in reached.items()))
    field("calls", st.just("/".join(calls)))
    return field.case()
