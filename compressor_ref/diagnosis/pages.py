"""Whether another way of placing the rows gives the wrong pages of a byte cache."""

import numpy as np

from ..base.dtypes import Array
from ..goldens.golden import as_table
from ..operator.call import Call
from ..spec.quantize import Quantizer
from ..verdict.evidence import ComparedBytes, Evidence
from ..verdict.kv_cache import addresses

AGREEMENT = 0.9  # correct kernels differ in a few codes of a hundred
UNWRITTEN, ANYTHING = -1, -2


class PageProbes:
    """The page of the first wrong row, and that of the first stray byte."""

    def __init__(self, call: Call, evidence: Evidence, compared: ComparedBytes) -> None:
        assert call.quantizer is not None and compared.got.cache is not None
        self._call, self._evidence, self._cache, self._stray = call, evidence, compared.got.cache, compared.got.stray
        self._slots, self._stride = call.flat("kv_slots"), compared.got.cache.shape[1]
        wrong_slots = self._slots[call.exit_rows[np.flatnonzero(compared.wrong)[:1]]]
        self._pages = {*(wrong_slots // call.quantizer.page_rows).tolist(), *(self._stray[:1] // self._stride).tolist()}
        self._misplaced = not all(self._fits(call.quantizer, page) for page in self._pages)

    def explained_by(self, quantizer: Quantizer) -> bool:
        has_room = quantizer.page_rows * quantizer.row_bytes <= self._stride
        return self._misplaced and has_room and all(self._fits(quantizer, page) for page in self._pages)

    def _fits(self, quantizer: Quantizer, page: int) -> bool:
        predicted, is_scale = self._predict(quantizer, page)
        got, first = self._cache[page], page * self._stride
        stray = self._stray[slice(*np.searchsorted(self._stray, [first, first + self._stride]))] - first
        if (predicted[stray] == UNWRITTEN).any():
            return False
        # The scales are few, so they count apart.
        agreements = [(got == predicted)[(predicted >= 0) & part] for part in (is_scale, ~is_scale)]
        before = self._evidence.kv_cache
        if before is not None and before.shape == self._cache.shape:
            changed = np.count_nonzero((got != before[page]) & (predicted == UNWRITTEN))
            if changed > quantizer.page_rows:  # a kernel may write the pad bytes
                return False
        return all(each.mean() >= AGREEMENT for each in agreements if each.size)

    def _predict(self, quantizer: Quantizer, page: int) -> tuple[Array, Array]:
        """Each byte of the page, and whether it is a scale."""
        rows = np.flatnonzero(quantizer.stored(self._slots))
        starts = np.array(quantizer.offsets(self._slots[rows], self._stride)) - page * self._stride
        rows = rows[((starts > -quantizer.row_bytes) & (starts < self._stride)).any(axis=0)]
        values = self._bytes(quantizer, rows).astype(int)
        values[~self._call.layout.valid_rows[rows]] = values[:, quantizer.data_bytes + quantizer.scale_bytes :] = (
            ANYTHING
        )
        where = addresses(quantizer, self._slots[rows], self._stride) - page * self._stride
        inside = (where >= 0) & (where < self._stride)
        predicted, is_scale = np.full(self._stride, UNWRITTEN), np.zeros(self._stride, bool)
        predicted[where[inside]] = values[inside]
        predicted[np.bincount(where[inside], minlength=self._stride) > 1] = ANYTHING  # whichever writer came last
        is_scale[where[:, quantizer.data_bytes :][inside[:, quantizer.data_bytes :]]] = True
        return predicted, is_scale

    def _bytes(self, quantizer: Quantizer, rows: Array) -> Array:
        call, expected = self._call, self._evidence.expected
        assert call.quantizer is not None and call.norm_rope is not None and expected.pooled is not None
        if quantizer.format == call.quantizer.format:
            return as_table("kv_rows", expected.values["kv_rows"])[rows]
        return quantizer.quantize(quantizer.transform(call.norm_rope.forward(expected.pooled.values[rows], rows)))
