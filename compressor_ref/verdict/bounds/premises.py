"""What the bounds of a call rest on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...reference.arrays import FLOAT32, Array
from ...reference.call import Call, Tokens
from .dots import Survey, survey

EXACT = np.zeros((), FLOAT32)  # the error of a whole tensor that has none


class Weights:
    """wkv above wgate, [2C, H]. The calls of a case share it."""

    def __init__(self, source: Tokens, independent: bool) -> None:
        self._source = source
        every_row = np.arange(len(source.wkv))
        self.halves = [survey(half, every_row, independent, find_grid=True) for half in (source.wkv, source.wgate)]
        self.row_norms = np.concatenate([half.rows for half in self.halves])
        self.column_norms = np.hypot(*(half.columns for half in self.halves))

    @cached_property
    def matrix(self) -> Array:
        return self._source.weights(FLOAT32)


@dataclass(frozen=True)
class Operands:
    """Both sides of a call's matrix products."""

    x: Array
    x_survey: Survey  # rows of the used tokens, columns over the pooled ones
    weights: Weights

    @classmethod
    def of(cls, call: Call, source: Tokens, weights: Weights, independent: bool) -> "Operands":
        used, pooled = call.walk.used_tokens, call.walk.pooled_tokens
        return cls(source.x, survey(source.x, used, independent, summed=pooled, find_grid=True), weights)


@dataclass(frozen=True)
class Premises:
    independent: bool  # the data is generated, so it is zero-mean and independent, and closed forms apply
    allow: frozenset[str] = frozenset()  # deliberate roundings
