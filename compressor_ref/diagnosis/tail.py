"""Which faults give the wrong rows that a kernel returns after the norm, RoPE or quantising."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..base.dtypes import FLOAT32, Array, widen
from ..bounds.codes import wrong_bytes
from ..bounds.rounding import unit_roundoff
from ..bounds.tail import Interval, Path, Tail, paths
from ..faults.fault import NO_FAULT, OUT_OF_BOUNDS, Fault
from ..operator.call import Call
from ..spec.quantize import BF16, E2M1, Quantizer
from ..verdict.compare import excess
from ..verdict.evidence import Compared, ComparedBytes, Evidence
from .samples import FEWEST_WRONG, UNEXPLAINED, a_few, constant
from .windows import Columns, Trial

ROWS = 4


class TailProbes:
    """A few wrong rows, whole, since the norm mixes their columns. The kernel's path of roundings is not known."""

    def __init__(
        self, call: Call, evidence: Evidence, compared: Compared | ComparedBytes, allow: frozenset[str]
    ) -> None:
        assert evidence.expected.pooled is not None
        self.call, self._allow = call, allow
        if isinstance(compared, ComparedBytes):
            by_row = compared.wrong
        else:
            assert compared.mismatch is not None
            by_row = compared.mismatch.by_row
        chosen = np.array(list(dict.fromkeys([int(by_row.argmax()), *a_few(np.flatnonzero(by_row), ROWS - 1)])))
        self.rows, self._wrong = call.exit_rows[chosen], int(by_row[chosen].sum())
        self.got = (
            compared.got.rows[chosen]
            if isinstance(compared, ComparedBytes)
            else widen(compared.comparison.take(chosen)[0])
        )
        self.pooled = Interval(
            evidence.expected.pooled.values[self.rows], evidence.expected.pooled.limit.bound[self.rows]
        )

    @cached_property
    def is_slight(self) -> bool:
        """Whether the rows are as near to the right ones as more roundings would leave them."""
        return self._roughly(self.pooled.centre[:1], NO_FAULT)

    def explained_by(self, before_norm: Fault, whole: Columns, after: Fault = NO_FAULT) -> bool:
        """One fault up to pooling, with one after it."""
        pooled = self.pooled.centre
        if before_norm is not NO_FAULT:
            trial = Trial(before_norm, whole)
            try:
                first = trial.predict("cmp_kv", int(self.rows[0]))
                if first is not None and not self._roughly(first[None], after):
                    return False
                rows = [first, *(trial.predict("cmp_kv", int(row)) for row in self.rows[1:])]
            except OUT_OF_BOUNDS:
                return False
            written = [row for row in rows if row is not None]
            if len(written) < len(rows):
                return not written and all(map(constant, self.got))
            pooled = np.array(written)
            if after is NO_FAULT and (np.abs(pooled - self.pooled.centre) <= self.pooled.radius).all():
                return False  # it changes nothing here
        elif not self._roughly(pooled[:1], after):
            return False
        tail = Tail(self.call, self.rows, self._allow, after.norm_rope(self.call), self._quantizer(after))
        start = Interval(pooled, self.pooled.radius)
        return self._is_enough(self._count_wrong(tail, tail.carry(start, path)) for path in self._paths)

    def encoded_by(self, quantizer: Quantizer) -> bool:
        """For another way from the rows to their bytes. Its own rule is not the verdict's, so bytes are compared."""
        true = self.call.quantizer
        assert true is not None
        codes, plain, scales = true.unpack(self.got)

        def differences(way: Quantizer, values: Array) -> int:
            own_codes, own_plain, own_scales = true.unpack(way.quantize(way.transform(values)))
            in_codes = own_codes.view(true.format.element) != codes.view(true.format.element)  # −0 equals 0
            in_scales = ~np.isclose(own_scales, scales, rtol=1e-3, atol=0)
            return int(in_codes.sum() + (own_plain != plain).sum() + true.format.block * in_scales.sum())

        unrounded = self.before_hadamard[0]
        if 2 * differences(quantizer, unrounded) > (wrong := differences(true, unrounded)):
            return False
        return any(differences(quantizer, values) <= UNEXPLAINED * wrong for values in self.before_hadamard)

    def right_for(self, quantizer: Quantizer) -> bool:
        """Whether the verdict would pass these rows in another format, or with or without Hadamard."""
        tail = Tail(self.call, self.rows, self._allow, quantizer=quantizer)
        if not self._roughly_equal(tail.carry(self.pooled, self._paths[0]).centre[:1], quantizer):
            return False
        return any(not self._count_wrong(tail, tail.carry(self.pooled, path)) for path in paths(self.call))

    @cached_property
    def before_hadamard(self) -> list[Array]:
        return list(rows_before_hadamard(self.call, self.rows, self.pooled))

    @cached_property
    def _paths(self) -> tuple[Path, ...]:
        return paths(self.call, known_only=True)

    def _quantizer(self, fault: Fault) -> Quantizer | None:
        return fault.quantizer(self.call) if self.call.quantizer else None

    def _is_enough(self, counts: Iterator[int]) -> bool:
        return self._wrong >= FEWEST_WRONG and any(count <= UNEXPLAINED * self._wrong for count in counts)

    def _count_wrong(self, tail: Tail, interval: Interval) -> int:
        if tail.quantizer:
            return int(wrong_bytes(tail.quantizer, self.got, interval).by_floor_and_row().sum(axis=1).min())
        # Without a bound, only the same NaN or infinity will do.
        return int(
            np.count_nonzero(~(excess(self.got, interval.centre, self.call.io) <= np.nan_to_num(interval.radius)))
        )

    def _roughly(self, pooled: Array, fault: Fault) -> bool:
        """Of the first row. This rules out most faults at a small part of the cost."""
        values, quantizer = fault.norm_rope(self.call).forward(pooled, self.rows[:1]), self._quantizer(fault)
        return self._roughly_equal(quantizer.transform(values) if quantizer else values, self.call.quantizer)

    def _roughly_equal(self, values: Array, quantizer: Quantizer | None) -> bool:
        got, step = self._first_decoded if quantizer is self.call.quantizer else _decoded(self.got[:1], quantizer)
        slack = 8 * unit_roundoff(BF16) * (np.abs(got) + np.abs(got).mean()) + step
        far = ~((np.abs(values - got) <= slack) | (np.isnan(values) & ~np.isfinite(got)))
        return bool(far.mean() <= UNEXPLAINED / 4 or not np.isfinite(values).any())

    @cached_property
    def _first_decoded(self) -> tuple[Array, Array]:
        return _decoded(self.got[:1], self.call.quantizer)


def rows_before_hadamard(call: Call, rows: Array, pooled: Interval) -> Iterator[Array]:
    """As the known kernels' roundings leave them; first with none."""
    tail = Tail(call, rows)
    tail.quantizer = None
    for path in paths(call, known_only=True):
        yield tail.carry(Interval(pooled.centre, 0 * pooled.radius), path).centre


def _decoded(got: Array, quantizer: Quantizer | None) -> tuple[Array, Array]:
    """The values, and how far quantising may have moved each."""
    if quantizer is None:
        return got, np.zeros((), FLOAT32)
    values, step = quantizer.dequantize(got), np.zeros((len(got), quantizer.D), FLOAT32)
    scales = quantizer.unpack(got)[2].repeat(quantizer.format.block, axis=1)
    relative, absolute = (1 / 3, 1 / 4) if quantizer.format.element == E2M1 else (1 / 15, 2.0**-10)
    step[:, : scales.shape[1]] = relative * np.abs(values[:, : scales.shape[1]]) + absolute * scales
    return values, step
