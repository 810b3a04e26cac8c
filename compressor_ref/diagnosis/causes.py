"""A diagnosis, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from ..bounds.assumptions import ALLOWANCES


class NamedFault(NamedTuple):
    name: str
    sentence: str
    source: str


@dataclass(frozen=True)
class Diagnosis:
    faults: tuple[NamedFault, ...] = ()  # each reproduces the rows that were tried
    allow: tuple[str, ...] = ()  # the deliberate roundings whose model does
    notes: tuple[str, ...] = ()  # what else can be seen
    symptom: str = ""  # in a few words, the same for every case that shows it

    def lines(self) -> list[str]:
        lines = [f"matches a known fault: {fault.sentence} ({fault.name}; {fault.source})" for fault in self.faults]
        if self.allow:
            what = " and ".join(ALLOWANCES[name] for name in self.allow)
            lines.append(f"is reproduced with {what}; if the kernel is meant to, use --allow {','.join(self.allow)}")
        return [*lines, *self.notes]
