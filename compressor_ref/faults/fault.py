"""What a fault is, and the three classes that faults derive from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..base.dtypes import Array, DType, Rows, bits
from ..base.wording import one_line
from ..operator.call import Call
from ..operator.layout import BatchLayout
from ..spec.compressor import Compressor, Parameters
from ..spec.norm_rope import NormRope
from ..spec.quantize import Quantizer

Class = TypeVar("Class", bound=type)
PLAUSIBLE = "plausible, with no report"
OUT_OF_BOUNDS = (IndexError, ValueError)  # a fault may leave its page table or its buffers; then nobody can say more


class Operands:
    """A call's tokens and parameters, on all or some of its D columns. Faults share its projections."""

    def __init__(self, call: Call, parameters: Parameters, columns: Rows = slice(None)) -> None:
        """`columns` picks among a row's 2C."""
        self.call, self.parameters, self._columns = call, parameters, columns
        self._tokens: dict[Any, Array] = {}
        self._projected: dict[int, Array | None] = {}

    def tokens(self, tokens: Rows) -> Array:
        key = tokens.indices(self.call.layout.token_count) if isinstance(tokens, slice) else tokens.tobytes()
        if key not in self._tokens:
            x = self.call.tokens(tokens)
            self._tokens[key] = (x[:, self._columns] if self.call.projected else x).astype(np.float32)
            self._projected[id(self._tokens[key])] = None
        return self._tokens[key]

    def project(self, x: Array, parameters: Parameters) -> Array:
        if parameters is not self.parameters or id(x) not in self._projected:
            return self.call.spec.project(x, parameters)
        if (rows := self._projected[id(x)]) is None:
            rows = self._projected[id(x)] = self.call.spec.project(x, parameters)
        return rows.copy()


@dataclass(frozen=True, kw_only=True)
class Faulty(Compressor):
    """It may be run on a few windows and columns of a call, so it is told of the whole."""

    operands: Operands

    @property
    def call(self) -> Call:
        return self.operands.call

    def project(self, x: Array, parameters: Parameters) -> Array:
        return self.operands.project(x, parameters)


@dataclass(frozen=True, kw_only=True)
class FaultyNormRope(NormRope):
    call: Call


@dataclass(frozen=True, kw_only=True)
class FaultyQuantizer(Quantizer):
    call: Call


@dataclass(frozen=True)
class Fault:
    name: str
    sentence: str
    source: str
    model: type
    allowance: str | None = None  # the --allow that accepts it, if it is deliberate
    applies: Callable[[Call], Any] = field(default=lambda call: True)  # false where it surely changes nothing
    whole_rows: bool = False  # it moves values between columns, so it cannot be tried on a few of them

    @cached_property
    def steps(self) -> set[str]:
        """Those that it overrides."""
        bases = (Faulty, FaultyNormRope, FaultyQuantizer)
        own = (each for each in self.model.__mro__ if each not in bases and issubclass(each, bases))
        return {name for each in own for name in vars(each) if not name.startswith("_")}

    def spec(self, operands: Operands, head_dim: int | None = None) -> Compressor:
        model = self.model if issubclass(self.model, Faulty) else Faulty
        spec = operands.call.spec
        return model(**vars(replace(spec, D=head_dim) if head_dim else spec), operands=operands)

    def layout(self, spec: Compressor, call: Call) -> BatchLayout:
        changes_layout = not self.steps.isdisjoint(("sequences", "stored", "slots", "allocated"))
        return replace(call.layout, spec=spec) if changes_layout and issubclass(self.model, Faulty) else call.layout

    def norm_rope(self, call: Call) -> NormRope:
        assert call.norm_rope is not None
        is_own = issubclass(self.model, FaultyNormRope)
        return self.model(**vars(call.norm_rope), call=call) if is_own else call.norm_rope

    def quantizer(self, call: Call) -> Quantizer:
        assert call.quantizer is not None
        is_own = issubclass(self.model, FaultyQuantizer)
        return self.model(**vars(call.quantizer), call=call) if is_own else call.quantizer

    def bears_on(self, call: Call) -> bool:
        parts = {Faulty: True, FaultyNormRope: call.norm_rope, FaultyQuantizer: call.quantizer}
        return any(issubclass(self.model, base) and part for base, part in parts.items()) and bool(self.applies(call))


FAULTS: dict[str, Fault] = {}
NO_FAULT = Fault("none", "", "", Faulty)


def fault(source: str = PLAUSIBLE, **traits: Any) -> Callable[[Class], Class]:
    """Registers a class as a fault: its name is the fault's, and its docstring the sentence."""

    def register(model: Class) -> Class:
        FAULTS[model.__name__] = Fault(model.__name__, one_line(model.__doc__), source, model, **traits)
        return model

    return register


def together(faults: Sequence[Fault]) -> Fault:
    """Faults of different steps, all in one kernel."""
    name = "+".join(each.name for each in faults)
    return Fault(name, "", PLAUSIBLE, type(name, tuple(each.model for each in faults) or (Faulty,), {}))


def truncated(values: Array, dtype: DType) -> Array:
    """Rounded toward zero.

    >>> truncated(np.float32([1.0009, -1.0009]), np.dtype("float16"))
    array([ 1., -1.], dtype=float32)
    """
    nearest = values.astype(dtype)
    too_far = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return (bits(nearest) - too_far).view(dtype).astype(values.dtype)
