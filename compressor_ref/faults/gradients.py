"""Faults in the backward."""

from typing import Any

import numpy as np

from ..base.dtypes import FLOAT16, Array, rounded
from ..operator.call import Call
from ..spec.compressor import Backward, Sequence
from .arithmetic import THROUGH_FLOAT16, in_bfloat16
from .fault import Faulty, fault, truncated

BACKWARD_STEPS = frozenset({"backward", "pool_grad", "scatter", "ape_grad", "project_grad"})


def _has_window_of_padding(call: Call) -> bool:
    layout, r = call.layout, call.spec.r
    return not layout.packed and any(-(-used // r) < layout.row_shape[1] for used in layout.seqused)


@fault("NVIDIA/cudnn-frontend#427")
class gradient_rows_unwritten(Faulty):
    """The gradient of a token in no finished window is left unwritten, instead of zero."""

    def backward(self, batch: list[Sequence], *rest: Any) -> Backward:
        result = super().backward(batch, *rest)
        unpooled = np.ones(len(result.d_rows), bool)
        for s in batch:
            unpooled[s.tokens][: len(self.pooled(s))] = False
        (result.d_x if len(result.d_x) else result.d_rows)[unpooled] = np.nan
        return result


@fault("NVIDIA-NeMo/Automodel#2731", applies=_has_window_of_padding)
class masked_window_nan(gradient_rows_unwritten):
    """A window of nothing but pad tokens gives NaN, which the backward spreads."""

    def backward(self, *arguments: Any) -> Backward:
        result = super().backward(*arguments)
        return result._replace(d_ape=result.d_ape * np.nan, d_w=result.d_w * np.nan)


@fault(applies=lambda call: any(call.layout.start_pos))
class history_in_d_ape(Faulty):
    """Window rows that came from the cache count in d_ape."""

    def backward(self, batch: list[Sequence], x: Array, w: Array | None, *by_row: Array) -> Backward:
        result = super().backward(batch, x, w, *by_row)
        result.d_ape[...] = 0
        for s in batch:
            d_scores = self.pool_grad(*(each[s.rows] for each in by_row))[1]
            result.d_ape[...] += d_scores.sum(axis=0).reshape(self.r, self.C)
        return result


@fault()
class softmax_sum_dropped(Faulty):
    """The softmax's backward leaves out its sum over the window."""

    def pool_grad(self, d_cmp_kv: Array, softmax_score: Array, kv: Array) -> tuple[Array, Array]:
        d_kv, _ = super().pool_grad(d_cmp_kv, softmax_score, kv)
        return d_kv, d_kv * kv


@fault(THROUGH_FLOAT16, applies=in_bfloat16)
class gradients_through_float16(Faulty):
    """The row gradients of a bfloat16 call pass through float16, whose range is far smaller."""

    def project_grad(self, d_rows: Array, *rest: Array) -> tuple[Array, Array]:
        return super().project_grad(rounded(d_rows, FLOAT16), *rest)


@fault(applies=lambda call: call.spec.coff == 2)
class overlap_gradient_dropped(Faulty):
    """The previous group's rows of a window get no gradient."""

    def scatter(self, s: Sequence, windows: Array) -> Array:
        rows = super().scatter(s, windows)
        rows[:, : self.D] = 0
        return rows


@fault()
class last_token_missing(Faulty):
    """The last pooled token is missing from the weight gradients."""

    def project_grad(self, d_rows: Array, x: Array, w: Array, pooled: Array) -> tuple[Array, Array]:
        pooled[np.flatnonzero(pooled)[-1:]] = False
        return super().project_grad(d_rows, x, w, pooled)


@fault()
class d_x_without_gate(Faulty):
    """d_x leaves out the scores' share, d_score_proj · wgate."""

    def project_grad(self, d_rows: Array, x: Array, w: Array, pooled: Array) -> tuple[Array, Array]:
        return super().project_grad(d_rows, x, np.concatenate([w[: self.C], 0 * w[self.C :]]), pooled)


@fault()
class row_gradients_truncated(Faulty):
    """The row gradients are truncated to io, instead of rounded, before the products."""

    def project_grad(self, d_rows: Array, *rest: Array) -> tuple[Array, Array]:
        return super().project_grad(truncated(d_rows, self.call.io), *rest)
