"""What each call of a case should give, and within which limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from ..reference.arrays import FLOAT32, Array, DType
from ..reference.backward import GradStages, backward
from ..reference.call import Call, Tokens
from ..reference.forward import Stages, forward
from .bounds.gradients import gradient_limits
from .bounds.limits import ElementLimit, Limit
from .bounds.pooling import forward_errors
from .bounds.premises import EXACT, Operands, Premises, Weights
from .bounds.rows import RowErrors, row_errors

BY_OUTPUT_ROW = ("cmp_kv", "softmax_score", "kv")
BY_TOKEN = ("d_x", "d_kv_proj", "d_score_proj")


@dataclass(frozen=True)
class Expected:
    call: Call
    values: dict[str, Array]  # by result name: float32, not rounded to io
    optional_rows: Array  # [n, 2C]: what a ring holds in the rows that it may store
    limits: dict[str, Limit] = field(default_factory=dict)


def precision(name: str, io: DType) -> DType:
    return FLOAT32 if name in ("state_cache_out", "softmax_score", "kv", "d_ape") else io


def result_shapes(call: Call, saved: bool) -> dict[str, tuple[int, ...]]:
    """The results that a call has, in the order of their sets."""
    walk, source = call.walk, call.source
    shapes = {"cmp_kv": (*walk.row_shape, walk.head_dim)}
    if call.paging:
        shapes["state_cache_out"] = (call.paging.pages, call.paging.block_size, 2 * walk.width)
    if saved:
        shapes |= dict.fromkeys(("softmax_score", "kv"), (*walk.row_shape, *walk.window_shape))
    if call.d_cmp_kv is None:
        return shapes
    if isinstance(source, Tokens):
        shapes |= {
            "d_x": (*walk.token_shape, source.x.shape[1]),
            "d_wkv": source.wkv.shape,
            "d_wgate": source.wkv.shape,
        }
    else:
        shapes |= dict.fromkeys(("d_kv_proj", "d_score_proj"), (*walk.token_shape, walk.width))
    return shapes | {"d_ape": (walk.ratio, walk.width)}


def as_table(name: str, values: Array) -> Array:
    """A result as [rows, columns]. A row is an output row, a token, a cache row, or a row of a parameter."""
    split = -2 if name in ("softmax_score", "kv") else -1
    return values.reshape(prod(values.shape[:split]), prod(values.shape[split:]))


def expect(
    calls: Sequence[Call],
    cache: Array | None,
    saved: bool,
    premises: Premises | None,
    stages: Stages = Stages(),
    grad_stages: GradStages = GradStages(),
) -> Iterator[Expected]:
    """Runs the calls in turn, each on the cache that the one before left. Without `premises` there are no limits."""
    state = np.empty((0, 0, 2 * calls[0].walk.width), FLOAT32) if cache is None else cache
    bounds = _Bounds(premises) if premises else None
    for call in calls:
        state = state.astype(FLOAT32, order="C")
        with np.errstate(all="ignore"):
            expected = _one_call(call.unrounded(), state, saved, bounds, stages, grad_stages)
        yield expected


class _Bounds:
    """What the bounds carry from call to call."""

    def __init__(self, premises: Premises) -> None:
        self.premises = premises
        self.weights: Weights | None = None
        self.rows: RowErrors | None = None

    def operands(self, call: Call) -> Operands | None:
        if not isinstance(call.source, Tokens):
            return None
        self.weights = self.weights or Weights(call.source, self.premises.independent)
        return Operands.of(call, call.source, self.weights, self.premises.independent)


def _one_call(
    call: Call, cache: Array, saved: bool, bounds: _Bounds | None, stages: Stages, grad_stages: GradStages
) -> Expected:
    walk, shapes = call.walk, result_shapes(call, saved)
    result = forward(call, cache, saved, stages)
    values = {"cmp_kv": result.cmp_kv, "state_cache_out": cache, "softmax_score": result.softmax_score, "kv": result.kv}
    optional = call.optional_stores
    optional_rows = result.rows[walk.token_at(optional.sequence, optional.position)]
    limits: dict[str, Limit] = {}
    if bounds:
        operands = bounds.operands(call)
        bounds.rows = row_errors(call, bounds.premises, operands, result, cache.shape, bounds.rows)
        errors = forward_errors(call, bounds.premises.allow, stages, result, bounds.rows)
        for name, error in (vars(errors) | {"state_cache_out": bounds.rows.cache if bounds.rows else EXACT}).items():
            limits[name] = ElementLimit(as_table(name, error) if error.ndim else error)
    del result  # the projections are large, and the backward does not need them
    if call.d_cmp_kv is not None:
        softmax, kv = values["softmax_score"], values["kv"]
        gradients = backward(call, softmax, kv, grad_stages)
        values |= gradients.gradients
        if bounds:
            independent = bounds.premises.independent
            limits |= gradient_limits(call, independent, operands, softmax, kv, errors, gradients.d_rows)
    values = {name: values[name].reshape(shape) for name, shape in shapes.items()}
    return Expected(call, values, optional_rows, {name: limits[name] for name in shapes if limits})
