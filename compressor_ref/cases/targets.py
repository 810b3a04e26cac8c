"""What each Ascend device takes, as CANN's source has it, and a case adapted to that."""

from dataclasses import replace
from typing import NamedTuple

from .fields import Case

HEAD_DIMS, HIDDEN_SIZES, LARGEST_BLOCK = (128, 512), range(1024, 10241, 512), 1024  # the same on all of them


class Target(NamedTuple):
    ratios: tuple[int, ...]
    ring_coffs: tuple[int, ...]
    # With ape, the 950 may store before it reads, so its ring must hold a whole call beside the history. It stores only
    # what later windows need. Otherwise a ring is read first, and stores the call's last positions.
    ring_holds_call: bool
    needs_ape: bool
    hifloat8: bool


_ANY_RATIO = tuple(range(2, 129))
TARGETS = {
    "a3": Target((2, 4, 8, 16, 32, 64, 128), (1,), ring_holds_call=False, needs_ape=False, hifloat8=False),
    "950": Target(_ANY_RATIO, (1, 2), ring_holds_call=True, needs_ape=False, hifloat8=True),
    # The 960's ring could not be confirmed. It gets the 950's, which is large enough for either way of storing.
    "960": Target(_ANY_RATIO, (1, 2), ring_holds_call=True, needs_ape=True, hifloat8=True),
}


def adapt(case: Case, name: str) -> Case | None:
    """The nearest case that the device takes, or None if there is none."""
    target = TARGETS[name]
    if case.head_dim not in HEAD_DIMS or case.hidden not in HIDDEN_SIZES or case.cmp_ratio not in target.ratios:
        return None
    if (target.needs_ape and not case.ape) or (case.entry == "hifloat8" and not target.hifloat8):
        return None
    if case.shared_prefix:  # page ids must be unique
        return None
    case = replace(case, spare_tokens=0)  # cu_seqlens must end at T
    if any(0 in case.token_shape(step) for step in case.steps):  # the backward takes no empty tensor
        case = replace(case, grad=False)
    if case.cache_mode == 2:
        if case.coff not in target.ring_coffs:
            return None
        if not (target.ring_holds_call and case.ape):
            case = replace(case, ring_policy="last")
        elif case.ring_policy == "last":
            return None
        else:
            longest = max((length for step in case.steps for length in step.lengths), default=0)
            case = replace(case, block_size=max(case.block_size, longest + case.smallest_ring))
    return case if case.block_size <= LARGEST_BLOCK else None
