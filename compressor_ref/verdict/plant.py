"""Results as a kernel with a known fault would give them."""

from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..names import call_prefix
from ..reference.arrays import Array
from .check import check
from .expect import precision
from .faults import Fault

if TYPE_CHECKING:
    from ..golden import Golden


@np.errstate(all="ignore")
def planted(golden: "Golden", fault: Fault) -> dict[str, Array]:
    return {
        call_prefix(index, len(golden.expected)) + name: values.astype(precision(name, expected.call.io))
        for index, expected in enumerate(fault.run(golden.expected, golden.cache, premises=None))
        for name, values in expected.values.items()
    }


def catches(golden: "Golden", fault: Fault) -> bool:
    try:
        results = planted(golden, fault)
    except InputError:
        return False  # it would index outside its page table, and nobody can say what it then gives
    return bool(check(golden, results).failures)
