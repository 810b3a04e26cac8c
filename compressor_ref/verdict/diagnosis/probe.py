"""Tries a fault on one column of the operator, which is D times cheaper than trying it on all of them."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ...errors import InputError
from ...reference.arrays import Array
from ...reference.backward import backward
from ...reference.call import Call, Projected, Tokens
from ...reference.forward import forward, project
from ...reference.walk import Walk
from ..compare import Comparison
from ..expect import BY_OUTPUT_ROW, Expected, as_table
from ..faults import Fault

# Results whose column c depends only on column c % D of kv and of the scores, earliest stage first.
SEPARABLE = ("state_cache_out", "kv", "softmax_score", "cmp_kv", "d_ape", "d_kv_proj", "d_score_proj")


class Probe:
    """Asks of each fault how much of the error it leaves in one wrong element."""

    def __init__(
        self, expected: Expected, cache: Array | None, name: str, comparison: Comparison, row: int, column: int
    ) -> None:
        walk = expected.call.walk
        self.call, self.name, self.row = expected.call, name, row
        self.half, self.column = divmod(column, walk.head_dim)
        self.element = replace(comparison, got=comparison.got[row : row + 1, column : column + 1])
        self.error = self._excess(comparison.expected[row, column])
        self.cache = np.empty((0, 0, 2 * walk.coff), np.float32) if cache is None else self._pick(cache).copy()

    def _pick(self, values: Array) -> Array:
        return values[..., self.column :: self.call.walk.head_dim]

    def _excess(self, value: float) -> float:
        return max(
            0.0, float(replace(self.element, expected=np.full((1, 1), value, np.float32)).excess(slice(1))[0, 0])
        )

    def _narrowed(self, call: Call) -> Call:
        source = call.source
        if isinstance(source, Tokens):
            source = Tokens(source.x, self._pick(source.wkv.T).T, self._pick(source.wgate.T).T)
        else:
            source = Projected(self._pick(source.kv_proj), self._pick(source.score_proj))
        ape, d_cmp_kv = (None if each is None else self._pick(each) for each in (call.ape, call.d_cmp_kv))
        walk = replace(call.walk, head_dim=1)
        return replace(call.unrounded(), walk=walk, source=source, ape=ape, d_cmp_kv=d_cmp_kv, rope=None)

    @cached_property
    def _projections(self) -> Projected:
        """Of every token, as a fault may use other ones."""
        call = self._narrowed(self.call)
        tokens = call.walk.token_count
        everything = Walk(call.walk.ratio, call.walk.coff, 1, (tokens,), [tokens]).placed([range(tokens)])
        return Projected(*call.halves(project(replace(call, walk=everything))))

    @np.errstate(all="ignore")
    def share_left(self, fault: Fault) -> float:
        """0 if the fault gives the backend's value there, 1 if it changes nothing."""
        try:
            call = self._narrowed(fault.change_call(self.call) if fault.change_call else self.call)
        except InputError:
            return 1.0
        if self.name in BY_OUTPUT_ROW and not call.walk.valid_rows[self.row]:
            return 0.0  # it leaves the row unwritten, so any value fits
        projected, cache = replace(call, source=self._projections), self.cache.copy()
        result = forward(projected if fault.stages.project is project else call, cache, True, fault.stages)
        values = vars(result) | {"state_cache_out": cache}
        if self.name not in values:
            values |= backward(projected, result.softmax_score, result.kv, fault.grad_stages).gradients
        table = as_table(self.name, values[self.name])
        left = self._excess(table[self.row, self.half])
        call.store(cache, call.optional_stores, result.rows)  # a ring may hold either
        left = min(left, self._excess(table[self.row, self.half]))
        return 1.0 if left >= self.error else left / self.error
