"""What a fault is, and how to run the reference with one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ...reference.arrays import Array
from ...reference.backward import GradStages
from ...reference.call import Call
from ...reference.forward import Stages
from ..bounds.limits import ElementLimit
from ..bounds.premises import Premises
from ..bounds.rounding import U
from ..expect import Expected, as_table, expect

Function = TypeVar("Function", bound=Callable[..., Any])
Values = dict[str, Array]
PLAUSIBLE = "plausible, with no report"


@dataclass(frozen=True)
class Fault:
    name: str
    sentence: str
    source: str
    change_call: Callable[[Call], Call] | None = None
    stages: Stages = Stages()
    grad_stages: GradStages = GradStages()
    change_results: Callable[[Call, Values], Values] | None = None  # returns those that it changes
    touches: tuple[str, ...] = ()  # the results that `change_results` may read or change
    after_pooling: bool = False  # it is in the norm or RoPE
    blank: bool = False  # its NaN stands for memory that was never written
    allowance: str | None = None  # the --allow that accepts it, if it is deliberate

    def run(self, golden: Sequence[Expected], cache: Array | None, premises: Premises | None) -> Iterator[Expected]:
        """What a kernel with this fault gives in each call. Raises InputError where it would leave its page table."""
        if self.change_results:
            return (_with_changed_results(self.change_results, self.touches, expected) for expected in golden)
        calls = [self.change_call(each.call) if self.change_call else each.call for each in golden]
        return expect(calls, cache, "kv" in golden[0].values, premises, self.stages, self.grad_stages)


FAULTS: dict[str, Fault] = {}


def fault(kind: str, source: str = PLAUSIBLE, **traits: Any) -> Callable[[Function], Function]:
    """Registers a function as a fault: its name is the fault's, and its docstring the sentence.

    `kind` is "call", "results", or the stage that it replaces.
    """

    def register(function: Function) -> Function:
        hook: dict[str, Any] = {kind: function}
        if kind in ("call", "results"):
            hook = {f"change_{kind}": function}
        else:
            hook = {"stages": Stages(**hook)} if hasattr(Stages, kind) else {"grad_stages": GradStages(**hook)}
        sentence = " ".join((function.__doc__ or function.__name__).split())
        FAULTS[function.__name__] = Fault(function.__name__, sentence, source, **hook, **traits)
        return function

    return register


@np.errstate(all="ignore")
def _with_changed_results(
    change: Callable[[Call, Values], Values], touches: Sequence[str], expected: Expected
) -> Expected:
    """The limits follow the values: they are how far the changed results move while the true ones stay in bounds."""
    changed, limits = change(expected.call, expected.values), dict(expected.limits)
    if not changed:
        return expected
    outward = {}
    for name, limit in limits.items():
        if name in touches and isinstance(limit, ElementLimit) and limit.bound.ndim:
            outward[name] = np.copysign(limit.bound.reshape(expected.values[name].shape), expected.values[name])
    ends = [
        change(
            expected.call, expected.values | {name: expected.values[name] + sign * by for name, by in outward.items()}
        )
        for sign in (1, -1)
    ]
    for name, values in changed.items():
        if isinstance(limits[name], ElementLimit):
            moved = np.maximum(*(np.abs(end[name] - values) for end in ends))
            limits[name] = ElementLimit(as_table(name, moved + 2 * U * np.abs(values) * (moved != 0)))
    return replace(expected, values=expected.values | changed, limits=limits)
