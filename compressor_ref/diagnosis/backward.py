"""Which faults give the wrong gradients of a call whose forward is right."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..base.dtypes import FLOAT32, Array, DType, widen
from ..faults.fault import Fault, Operands
from ..faults.plant import pooled_parts
from ..goldens.golden import as_table
from ..operator.call import Call
from ..operator.pieces import backward_excerpt
from ..operator.tensors import RESULT_SETS, RESULTS
from ..spec.compressor import Backward, Parameters
from ..verdict.evidence import Compared, Evidence
from .samples import Sample, explains, some_columns, wrong_then_right

HIDDEN_COLUMNS = 64
_BY_TOKEN_FIRST = ("d_x", "d_kv_proj", "d_score_proj", "d_ape", "d_wkv", "d_wgate")  # a token needs only two windows


class BackwardProbes:
    """A token's gradient needs all columns of two windows. A parameter's needs a few columns of all windows."""

    def __init__(self, call: Call, evidence: Evidence, judged: Collection[str]) -> None:
        self._call, self._evidence = call, evidence
        saved = call.inputs if call.backward_alone else evidence.expected.values
        shape = (call.layout.row_count, *call.shape("kv")[-2:])
        self._by_row = [call.flat("d_cmp_kv"), *(saved[name].reshape(shape) for name in RESULT_SETS["saved"])]
        names = [name for name in _BY_TOKEN_FIRST if name in judged]

        self._hidden = np.zeros(0, int)
        if not call.projected:
            wrong = next(
                (self._wrong_columns(name) for name in ("d_x", "d_wkv", "d_wgate") if name in evidence.wrong),
                self._hidden,
            )
            self._hidden = some_columns(wrong, call.inputs["x"].shape[-1], HIDDEN_COLUMNS)
        # For the parameters: the columns d of their worst values.
        self._columns = np.unique([0, *(column % call.spec.D for name in names for column in self._worst_of_c(name))])
        samples = (sample for name in names for sample in self._sample(name))
        self._samples = sorted(samples, key=lambda sample: (RESULTS[sample.name].rows != "T", not sample.wrong))

    def explained_by(self, fault: Fault) -> bool:
        """A kernel may round its row gradients to io, or keep them wide."""
        return any(self._explained(fault, rounds_to) for rounds_to in (self._call.io, FLOAT32))

    def _explained(self, fault: Fault, rounds_to: DType) -> bool:
        call = self._call
        spec = replace(fault.spec(Operands(call, Parameters(None, None))), io=rounds_to)
        of_all_tokens: list[Backward] = []

        def predict(name: str, row: int) -> Array:
            if RESULTS[name].rows == "T":
                b, position = (int(each[row]) for each in call.layout.token_positions)
                is_pooled = b >= 0 and position in spec.pooled(call.layout.batch[b])
                batch = (
                    [backward_excerpt(spec, call.layout.batch[b], range(position, position + 1))] if is_pooled else []
                )
                x = np.zeros((1, len(self._hidden)), FLOAT32)
                one = spec.backward([s._replace(first_token=0) for s in batch], x, self._weights, *self._by_row)
                return one.d_x[0] if name == "d_x" else np.split(one.d_rows[0], 2)[name == "d_score_proj"]
            if not of_all_tokens:
                w = None if self._weights is None else np.zeros((2 * len(self._of_c), len(self._hidden)), FLOAT32)
                narrow = replace(spec, D=len(self._columns))
                of_all_tokens.append(narrow.backward(pooled_parts(spec, call.layout), self._x, w, *self._narrow_rows))
            if name == "d_ape":
                return of_all_tokens[0].d_ape.ravel()
            return np.split(of_all_tokens[0].d_w, 2)[name == "d_wgate"].ravel()

        def unexplained(sample: Sample) -> int:
            predicted = predict(sample.name, sample.row)
            unwritten = RESULTS[sample.name].rows == "T" and np.isnan(predicted).all()
            return sample.unexplained(None if unwritten else predicted)

        return explains(self._samples, [sample.wrong for sample in self._samples], unexplained)

    @cached_property
    def _of_c(self) -> Array:
        return (self._call.spec.D * np.arange(self._call.spec.coff)[:, None] + self._columns).ravel()

    @cached_property
    def _weights(self) -> Array | None:
        inputs = self._call.inputs
        if self._call.projected:
            return None
        return widen(np.concatenate([inputs[name].take(self._hidden, axis=1) for name in ("wkv", "wgate")]))

    @cached_property
    def _x(self) -> Array:
        return widen(self._call.flat("kv_proj" if self._call.projected else "x").take(self._hidden, axis=1))

    @cached_property
    def _narrow_rows(self) -> list[Array]:
        return [each.take(self._columns, axis=-1) for each in self._by_row]

    def _compared(self, name: str) -> Compared | None:
        compared = self._evidence.wrong.get(name)
        return compared if isinstance(compared, Compared) else None

    def _wrong_columns(self, name: str) -> Array:
        compared = self._compared(name)
        assert compared is not None and compared.mismatch is not None
        return np.flatnonzero(compared.comparison.ratio(slice(compared.mismatch.row, compared.mismatch.row + 1)) > 1)

    def _worst_of_c(self, name: str) -> list[int]:
        compared = self._compared(name)
        if compared is None or compared.mismatch is None or RESULTS[name].rows == "T":
            return []
        return [compared.mismatch.column if name == "d_ape" else compared.mismatch.row]

    def _sample(self, name: str) -> Iterator[Sample]:
        expected, compared = self._evidence.expected, self._compared(name)
        table, limit = as_table(name, expected.values[name]), expected.limits[name]
        got = compared.comparison.got if compared else table  # what passed is as good as the expected value
        columns = {"H": self._hidden, "C": self._of_c if name == "d_ape" else slice(None)}[RESULTS[name].axes[-1]]
        if RESULTS[name].rows == "T":
            groups = [np.array([row]) for row in wrong_then_right(compared.mismatch if compared else None, len(table))]
        else:
            groups = [np.arange(len(table)) if name == "d_ape" else self._of_c]
        for rows in groups:
            given, right, bound = (widen(each)[:, columns] for each in (got[rows], table[rows], limit.typical(rows)))
            yield Sample(name, int(rows[0]), given.ravel(), right.ravel(), bound.ravel(), self._call.dtype(name))
