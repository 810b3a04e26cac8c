"""Hypothesis strategies for cases. They shrink towards one short sequence with nothing optional."""

from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from ..base.errors import InputError
from ..base.typed import choose
from ..operator.rings import smallest_ring
from ..spec.quantize import FORMATS
from .fields import EXPONENTS, Case, parse_fields
from .models import MODELS
from .targets import HIDDEN_SIZES, LARGEST_BLOCK, TARGETS, adapt

ANY_DEVICE = "any"  # the sizes that devices take, without the further rules of any one of them
_RATIOS = (4, 2, 3, 5, 6, 7, 8, 12, 16, 24, 32, 64, 127, 128)


def _mostly(usual: Any, rare: st.SearchStrategy[Any], one_in: int) -> st.SearchStrategy[Any]:
    return st.integers(1, one_in).flatmap(lambda turn: rare if turn == one_in else st.just(usual))


class _Drawer:
    """Draws each field that the caller has not fixed."""

    def __init__(self, draw: st.DrawFn, target: str | None, model: str | None, fixed: dict[str, Any]) -> None:
        self.draw, self.fixed = draw, parse_fields(fixed)
        self.target = target and choose("target", target, (*TARGETS, ANY_DEVICE))
        self.fields = (MODELS[choose("model", model, MODELS)] if model else {}) | self.fixed
        if self.fields.get("exit") != "quantized" and "kv_format" not in self.fixed:
            self.fields.pop("kv_format", None)

    def __call__(self, name: str, strategy: st.SearchStrategy[Any]) -> Any:
        if name not in self.fields:
            self.fields[name] = self.draw(strategy)
        return self.fields[name]

    def operator(self) -> None:
        """Everything but the batch."""
        ragged = len(set(self.fields.get("lengths", ()))) > 1 or self.fields.get("spare_tokens")
        self("layout", st.sampled_from(["TH"] if ragged else ["TH", "BSH"]))
        self._shape()
        self._cache()
        self._data()
        if self.fields.get("exit") == "quantized":
            self("kv_page_rows", st.sampled_from([4, 1, 2, 64]))
            self("kv_skips", st.booleans())

    def _shape(self) -> None:
        sizes = self.target is not None
        self("hidden", _mostly(1024, st.sampled_from(HIDDEN_SIZES), 6) if sizes else st.integers(1, 12))
        head_dim = _mostly(128, st.just(512), 8) if sizes else st.integers(1, 4)
        if kv_format := self.fields.get("kv_format"):
            head_dim = st.just(FORMATS[kv_format].D) if FORMATS[kv_format].D else head_dim
        self("rope_head_dim", st.just(min(64, self("head_dim", head_dim) // 2 * 2)))
        self("coff", st.sampled_from([2, 1]))
        taken = TARGETS[self.target].ratios if self.target in TARGETS else _RATIOS
        self("cmp_ratio", st.sampled_from([each for each in _RATIOS if each in taken] if sizes else range(1, 8)))
        self("ape", _mostly(True, st.just(False), 3))

    def _cache(self) -> None:
        coff = self.fields["coff"]
        smallest = smallest_ring(self.fields["cmp_ratio"], coff)
        ring_fits = smallest <= self.fields.get("block_size", LARGEST_BLOCK)
        if self.target in TARGETS and coff not in TARGETS[self.target].ring_coffs:
            ring_fits = False
        if self("cache_mode", st.sampled_from([1, 2] if ring_fits else [1])) == 1:
            smallest = 1
        sizes = st.just(max(8, smallest)) | st.integers(smallest, smallest + 32)
        if self.target and self.draw(st.integers(1, 10)) == 10:
            sizes = st.integers(max(257, smallest), max(384, smallest))
        page = self("block_size", sizes) * 2 * coff * self.fields["head_dim"]
        self("cache_gap", _mostly(0, st.sampled_from([page // self.fields["block_size"], 2**28]), 4))
        # Pages lie so far apart, or have such high ids, only while the cache stays affordable.
        small_cache = self.target and page <= 1024 and self.fields["cache_gap"] < 2**28
        self("first_page", _mostly(1, st.just(2**15), 2) if small_cache else st.just(1))

    def _data(self) -> None:
        scaled = any(self.fields.get(name) for name in EXPONENTS) or self.fields.get("entry") == "hifloat8"
        dtype = self("dtype", st.sampled_from(["bfloat16"] if scaled else ["bfloat16", "float16"]))
        self("data", st.sampled_from(["exact", "exact", "exact", "normal", "normal", "large_scores", "spread_scores"]))
        if dtype == "bfloat16" and not scaled and self.draw(st.booleans()):
            self(self.draw(st.sampled_from(["x_exp", "kv_exp", "grad_exp"])), st.sampled_from([30, -30]))

    def case(self) -> Case:
        case = Case().changed(self.fields)
        if self.target not in TARGETS:
            return case
        adapted = adapt(case, self.target)
        assume(adapted and all(getattr(adapted, name) == value for name, value in self.fixed.items()))
        assert adapted is not None
        return adapted


@st.composite
def edge_cases(draw: st.DrawFn, /, target: str | None = ANY_DEVICE, model: str | None = None, **fixed: Any) -> Case:
    """Single calls with empty, idle, short and unaligned sequences, within a target's limits.

    With `target=None` the tensors are tiny, and any size is drawn. Keywords fix case fields.
    """
    field = _Drawer(draw, target, model, fixed)
    if field.fields.get("calls"):
        raise InputError("calls cannot be fixed here: these are single calls")
    field.operator()
    ratio, packed = field.fields["cmp_ratio"], field.fields["layout"] == "TH"
    given = [len(field.fields[name]) for name in ("lengths", "seqused", "start_pos") if field.fields.get(name)]
    batch = given[0] if given else draw(st.sampled_from([1, 2, 3, 4, 5, 6, 0]))
    least = field.fields.get("seqused") or (0,) * batch
    far_apart = field.fields["cache_gap"] >= 2**28  # few pages, then
    extra = st.integers(0, 3 * ratio + 2)
    if target and not far_apart and draw(st.integers(1, 10)) == 10:
        extra = st.integers(257, 300)
    if packed:
        lengths = field("lengths", st.tuples(*(extra.map(used.__add__) for used in least)))
        field("spare_tokens", st.sampled_from([0, 0, 1, ratio + 1]))
    else:
        lengths = field("lengths", extra.map(lambda count: (count + max(least, default=0),) * batch))
    field("seqused", st.none() | st.tuples(*(st.just(length) | st.integers(0, length) for length in lengths)))
    starts = st.integers(0, 3 * ratio) | st.integers(0, 4096 if target else 64)
    field("start_pos", st.none() | st.tuples(*[starts] * batch))
    is_small = 0 < sum(lengths) <= 16 * batch and ratio <= 8 and field.fields["block_size"] <= 40
    if target and is_small and not (given or far_apart) and draw(st.integers(1, 10)) == 10:
        for name in ("lengths", "seqused", "start_pos"):  # the same sequences again, until there are more than 256
            field.fields[name] = field.fields[name] and field.fields[name] * (256 // batch + 1)
    field("pages", st.sampled_from(["needed", "needed", "page0"]))
    forward_only = field.fields.get("exit", "pooled") != "pooled" or field.fields.get("entry") == "hifloat8"
    has_backward = not forward_only and not field.fields.get("nan_unused") and (target is None or sum(lengths) > 0)
    grad = field("grad", st.booleans() if has_backward else st.just(False))
    assume(sum(lengths) or not (grad and target))  # a device's backward takes no empty tensor
    field("nan_unused", st.just(False) if grad else _mostly(False, st.just(True), 3))
    return field.case()


@st.composite
def serving_cases(draw: st.DrawFn, /, target: str | None = ANY_DEVICE, model: str | None = None, **fixed: Any) -> Case:
    """Several calls, in which sequences join, idle and, with a linear cache, go back. Each ends on a group's end."""
    field = _Drawer(draw, target, model, fixed)
    field.operator()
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
