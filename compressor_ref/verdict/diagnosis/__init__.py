"""Why a result failed: a known fault, else a deliberate rounding and what can be seen."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ...names import ALLOWANCES
from ..faults import Fault
from .allowances import as_option, passing_allowances
from .naming import matching_faults
from .retrial import Retrial
from .symptoms import symptoms

if TYPE_CHECKING:
    from ..report import Report


@dataclass
class Diagnosis:
    faults: list[Fault] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)  # values of --allow, each of which makes it pass
    symptoms: list[str] = field(default_factory=list)
    complete: bool = True  # false if the case was too large to try everything

    def lines(self) -> list[str]:
        lines = [f"matches a known fault: {fault.sentence} ({fault.name}; {fault.source})" for fault in self.faults]
        for option in self.allow:
            what = " and ".join(ALLOWANCES[name] for name in option.split(","))
            lines.append(f"passes with --allow {option}: use that only if the kernel is meant to have {what}")
        if not self.faults and not self.complete:
            lines.append("too large to try every known fault; for a name, reproduce it with fewer tokens")
        return lines + self.symptoms


@np.errstate(all="ignore")
def diagnose(report: "Report") -> Diagnosis:
    retrial = Retrial(report)
    if retrial.wrong and (faults := matching_faults(retrial)):
        return Diagnosis(faults, [as_option(retrial, [fault.allowance]) for fault in faults if fault.allowance])
    complete = retrial.complete
    allow = passing_allowances(retrial) if retrial.wrong and report.rule == "bounds" else []
    return Diagnosis([], allow, list(symptoms(report)), complete)
