"""Which faults give the wrong values of a forward."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from ..base.dtypes import FLOAT32, Array, widen
from ..bounds.limits import Limit
from ..bounds.tail import Interval
from ..faults.fault import OUT_OF_BOUNDS, Fault
from ..goldens.golden import as_table
from ..operator.call import Call
from ..operator.tensors import RESULTS, STATE_CACHE
from ..verdict.evidence import Compared, Evidence
from .samples import Sample, a_few, explains, some_columns, wrong_then_right
from .windows import Columns, Trial

COLUMNS = 16
_AFTER_THE_STORE = frozenset({"read", "windows", "softmax", "pool"})


class ForwardProbes:
    """Rows of the outputs that come before any norm: some that are wrong, and some that a fault must leave right."""

    def __init__(self, call: Call, evidence: Evidence, judged: Collection[str]) -> None:
        self._call, self._evidence = call, evidence
        self._names = [
            name
            for name, tensor in RESULTS.items()
            if name in judged
            and tensor.part != "backward"
            and (name == STATE_CACHE or name in evidence.expected.limits)
        ]
        chosen = some_columns(self._wrong_columns(), call.spec.D, COLUMNS)
        self.narrow, self.whole = (Columns(call, evidence.state_cache, each) for each in (chosen, None))
        self._samples: dict[Columns, list[Sample]] = {}

    @property
    def any_wrong(self) -> bool:
        return any(name in self._evidence.wrong for name in self._names)

    def explained_by(self, fault: Fault) -> bool:
        if STATE_CACHE in self._evidence.wrong and fault.steps <= _AFTER_THE_STORE:
            return False
        samples, unexplained = self._trial(fault)
        return explains(samples, [sample.wrong for sample in samples], unexplained)

    def may_change(self, fault: Fault, rows: Array, pooled: Interval) -> bool:
        """For when only what follows the norm is wrong: the fault must change those pooled rows, and nothing earlier.

        Few faults do, and only they are then tried on whole rows.
        """
        samples, unexplained = self._trial(fault)
        if any(map(unexplained, samples)):
            return False
        trial, chosen = Trial(fault, self.narrow), self.narrow.of(1)
        right = (
            Sample("cmp_kv", int(row), centre[chosen], centre[chosen], radius[chosen] / 2, FLOAT32)
            for row, centre, radius in zip(rows, *pooled, strict=True)
        )
        return fault.whole_rows or any(_unexplained(trial, sample) for sample in right)

    def _trial(self, fault: Fault) -> tuple[list[Sample], Callable[[Sample], int]]:
        columns = self.whole if fault.whole_rows else self.narrow
        if columns not in self._samples:
            samples = (sample for name in self._names for sample in self._sample(name, columns))
            self._samples[columns] = sorted(samples, key=lambda sample: not sample.wrong)
        trial = Trial(fault, columns)
        return self._samples[columns], lambda sample: _unexplained(trial, sample)

    def _wrong_columns(self) -> Array:
        """Of the earliest wrong output's worst row."""
        for name in self._names:
            compared = self._evidence.wrong.get(name)
            if isinstance(compared, Compared) and compared.mismatch:
                ratio = compared.comparison.ratio(slice(compared.mismatch.row, compared.mismatch.row + 1))
                return np.flatnonzero((ratio > 1).reshape(-1, self._call.spec.D).any(axis=0))
        return np.zeros(0, int)

    def _sample(self, name: str, columns: Columns) -> Iterator[Sample]:
        call, expected, compared = self._call, self._evidence.expected, self._evidence.wrong.get(name)
        limit: Limit
        if name == STATE_CACHE:
            assert expected.stored is not None
            (table, limit), rows = expected.stored, np.arange(len(call.layout.stores.row))
            places = call.layout.flat(call.layout.stores)
        else:
            table, limit = as_table(name, expected.values[name]), expected.limits[name]
            rows = places = call.layout.rows
        mismatch = None
        if isinstance(compared, Compared):
            rows, places, mismatch = compared.comparison.rows, compared.places, compared.mismatch
        chosen = columns.of(table.shape[1] // call.spec.D)

        def bound(row: slice) -> Array:
            return np.broadcast_to(limit.typical(row), (1, table.shape[1]))[0, chosen]

        for index in wrong_then_right(mismatch, len(rows)):
            row = slice(rows[index], rows[index] + 1)
            # What passed is as good as the expected value.
            got = compared.comparison.take(slice(index, index + 1))[0] if isinstance(compared, Compared) else table[row]
            yield Sample(
                name, int(places[index]), widen(got[0, chosen]), table[row][0, chosen], bound(row), call.dtype(name)
            )
        if isinstance(compared, Compared) and self._evidence.state_cache is not None:
            for stray in a_few(compared.stray, 3):
                before = self._evidence.state_cache[divmod(stray, call.spec.block_size)][chosen]
                usual = bound(slice(1)) if len(table) else np.zeros_like(before)
                yield Sample(name, stray, widen(compared.comparison.got[stray, chosen]), before, usual, FLOAT32)


def _unexplained(trial: Trial, sample: Sample) -> int:
    try:
        left = sample.unexplained(trial.predict(sample.name, sample.row))
        if left and sample.name == STATE_CACHE and trial.may_leave(sample.row):
            return min(left, sample.unexplained(trial.before(sample.row)))
        return left
    except OUT_OF_BOUNDS:
        return sample.got.size
