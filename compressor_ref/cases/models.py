"""The model's shapes, and a case recast to one of them."""

from dataclasses import replace
from typing import Any

from .fields import Case

SHAPES: dict[str, dict[str, Any]] = {
    "c4a": {"cmp_ratio": 4, "coff": 2, "head_dim": 512},
    "c4li": {"cmp_ratio": 4, "coff": 2, "head_dim": 128},
    "c128a": {"cmp_ratio": 128, "coff": 1, "head_dim": 512},
    "v41": {"cmp_ratio": 2, "coff": 1, "head_dim": 512, "ape": False},
}
MODELS: dict[str, dict[str, Any]] = {
    "c4a": SHAPES["c4a"] | {"kv_format": "fp8_584"},
    "c4li": SHAPES["c4li"] | {"kv_format": "fp8_132"},
    "c128a": SHAPES["c128a"] | {"kv_format": "fp8_584"},
    "v41": SHAPES["v41"] | {"kv_format": "nvfp4_288", "norm_eps": 1e-20},
}


def has_shape(case: Case, model: str) -> bool:
    return all(getattr(case, name) == value for name, value in SHAPES[model].items())


def recast(case: Case, model: str) -> Case:
    """The same scenario at the model's shape."""
    other = replace(case, **MODELS[model])
    longest = max((len(each) for step in case.steps for each in step.positions), default=0)
    if other.cmp_ratio > case.cmp_ratio and longest < 2 * other.cmp_ratio:  # else its groups would never finish
        other = _stretched(other, case.cmp_ratio)
    if case.cache_mode == 2:
        spare_rows = case.block_size - case.smallest_ring
        other = replace(other, block_size=other.smallest_ring + spare_rows)
    return other


def _stretched(case: Case, old_ratio: int) -> Case:
    """Each position keeps its group, and its place at the start, the middle or the end of it."""
    ratio = case.cmp_ratio

    def moved(position: int) -> int:
        group, place = divmod(position, old_ratio)
        if place == old_ratio - 1:
            return group * ratio + ratio - 1
        return group * ratio + (place if place <= 1 else place * ratio // old_ratio)

    def count(start: int, tokens: int) -> int:
        return moved(start + tokens) - moved(start)

    if case.calls:
        calls = "/".join(
            ",".join(
                f"{sequence}:{moved(each.start)}+{count(each.start, len(each))}"
                for sequence, each in zip(step.sequence_ids, step.positions, strict=True)
            )
            for step in case.steps
        )
        return replace(case, calls=calls, shared_prefix=moved(case.shared_prefix))
    starts = case.start_pos or (0,) * len(case.lengths)
    lengths = tuple(map(count, starts, case.lengths))
    seqused = case.seqused and tuple(map(count, starts, case.seqused))
    if case.layout == "BSH":
        lengths = (max(lengths, default=0),) * len(lengths)
    # A position that is far out already stays there, in the same part of a group.
    start_pos = case.start_pos and tuple(
        moved(start) if start < 2**15 else start // ratio * ratio + moved(start) % ratio for start in starts
    )
    return replace(case, lengths=lengths, seqused=seqused, start_pos=start_pos, spare_tokens=moved(case.spare_tokens))
