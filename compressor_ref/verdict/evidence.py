"""What a comparison found, kept for the diagnosis."""

from typing import NamedTuple

import numpy as np

from ..base.dtypes import Array
from ..goldens.golden import Expected
from . import kv_cache
from .compare import Comparison, Mismatch

NO_ROWS = np.zeros(0, int)


class Compared(NamedTuple):
    """An output of floats."""

    comparison: Comparison
    places: Array  # the output's row for each that is compared
    mismatch: Mismatch | None
    stray: Array = NO_ROWS  # cache rows that changed, and must not
    note: str = ""


class ComparedBytes(NamedTuple):
    got: kv_cache.Bytes
    wrong: Array  # how many codes and scales in each of the call's `exit_rows`


class Evidence(NamedTuple):
    """What is kept of the first call that failed, for the diagnosis. Outputs that passed need not be."""

    call: int
    expected: Expected
    state_cache: Array | None  # as the kernel was given it
    kv_cache: Array | None
    wrong: dict[str, Compared | ComparedBytes]
