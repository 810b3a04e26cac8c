"""The verdict on one output of one call, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..base.dtypes import Array

Status = Literal["fail", "missing", "inconclusive", "pass", "not_checked"]
BY_SEVERITY: tuple[Status, ...] = ("fail", "missing", "inconclusive", "pass", "not_checked")


@dataclass(frozen=True)
class Worst:
    index: tuple[int, ...]  # in the result's own shape
    got: float
    expected: float
    allowed: float


class ErrorMap(NamedTuple):
    """Error over bound by row and column, in cells that each show their worst value."""

    cells: Array  # NaN where nothing was compared
    shape: tuple[int, int]  # the rows and columns of the output
    cell_shape: tuple[int, int]
    edges: Array  # the rows where a new sequence or page begins
    unit: str  # what a row is


@dataclass(frozen=True)
class Finding:
    call: int
    name: str
    status: Status
    lines: tuple[str, ...] = ()  # what was found, and where
    values: int = 0  # how many were compared
    unjudged: int = 0
    out_of_bounds: int = 0
    worst: Worst | None = None
    misshapen: bool = False
    roundings: str = ""  # after pooling: where the kernel rounds
    error_map: ErrorMap | None = field(default=None, compare=False)

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "missing")
