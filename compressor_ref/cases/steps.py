"""The calls of a case: which sequences each one holds, and which positions they send."""

import re
from dataclasses import dataclass
from functools import cached_property

from ..base.errors import InputError
from ..operator.rings import history_length


@dataclass(frozen=True)
class Step:
    sequence_ids: tuple[int, ...]
    lengths: tuple[int, ...]
    seqused: tuple[int, ...] | None
    start_pos: tuple[int, ...] | None
    rolls_back: tuple[int, ...] = ()  # the starts that lie before the sequence's last end

    @cached_property
    def positions(self) -> list[range]:
        used = self.lengths if self.seqused is None else self.seqused
        starts = self.start_pos or (0,) * len(used)
        return [range(start, start + count) for start, count in zip(starts, used, strict=True)]

    def revised_below(self, position: int) -> bool:
        return any(start < position for start in self.rolls_back)


def parse_calls(text: str, layout: str) -> list[Step]:
    """Calls are separated by "/", and their sequences by ",". Each sequence is ID:START+COUNT.

    >>> [step.positions for step in parse_calls("0:0+7,1:0+5/1:5+1", "TH")]
    [[range(0, 7), range(0, 5)], [range(5, 6)]]
    """
    steps, reached = [], dict[int, int]()
    for index, call in enumerate(text.split("/")):
        ids, starts, counts = zip(*map(_parse_sequence, call.split(",")), strict=True)
        if len(set(ids)) < len(ids):
            raise InputError(f"calls has {call!r} as call {index}, but a call holds each sequence once")
        rolls_back = []
        for sequence, start, count in zip(ids, starts, counts, strict=True):
            end = reached.get(sequence, 0)
            if start > end:
                raise InputError(
                    f"calls starts sequence {sequence} at position {start} in call {index}, "
                    f"but it has only reached position {end}"
                )
            if count:
                rolls_back += [start] * (start < end)
                reached[sequence] = start + count
        lengths, seqused = (counts, None) if layout == "TH" else ((max(1, *counts),) * len(ids), counts)
        steps.append(Step(ids, lengths, seqused, starts, tuple(rolls_back)))
    return steps


def ring_for_rollbacks(steps: list[Step], cmp_ratio: int, coff: int) -> int:
    """The rows that a ring of the last positions needs, so that every call finds its history after going back.

    >>> ring_for_rollbacks(parse_calls("0:0+10/0:5+3", "TH"), cmp_ratio=4, coff=1)  # position 4 must outlive 9
    6
    """
    needed, sent = 0, dict[int, list[range]]()
    for step in steps:
        for sequence, positions in zip(step.sequence_ids, step.positions, strict=True):
            oldest = positions.start - history_length(positions.start, cmp_ratio, coff)
            if oldest < positions.start and positions.stop // cmp_ratio > positions.start // cmp_ratio:
                for earlier in reversed(sent[sequence]):  # back to the call that stored the oldest position
                    needed = max(needed, earlier.stop - oldest)
                    if oldest in earlier:
                        break
            if positions:
                sent.setdefault(sequence, []).append(positions)
    return needed


def _parse_sequence(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"(\d{1,9}):(\d{1,9})\+(\d{1,9})", text)
    if not match:
        raise InputError(f"calls holds {text!r}, but each sequence is ID:START+COUNT, as in 0:0+7,1:0+5/0:7+1")
    return int(match[1]), int(match[2]), int(match[3])
