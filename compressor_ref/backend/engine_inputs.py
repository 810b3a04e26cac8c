"""A call as serving engines describe it to their kernels. A backend gets those of these that it names as parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, Array
from ..operator.call import Call
from ..spec.norm_rope import pairs


def _state_slots(call: Call) -> Array:
    """The cache row, page·block_size + row, that each token is stored in."""
    layout, slots = call.layout, np.full(call.layout.token_count, -1)
    slots[layout.token_at(layout.stores.sequence, layout.stores.position)] = layout.flat(layout.stores)
    return slots


def _token_kv_slots(call: Call) -> Array | None:
    """The slot of each output row, at the token that finishes its group."""
    if call.inputs.get("kv_slots") is None:
        return None
    layout, slots = call.layout, np.full(call.layout.token_count, -1)
    sequence, group = (each[layout.rows] for each in layout.row_groups)
    slots[layout.token_at(sequence, (group + 1) * call.spec.r - 1)] = call.flat("kv_slots")[layout.rows]
    return slots


def _cos_sin_table(call: Call) -> Array | None:
    """[positions, rope_head_dim]: each pair's cos, then each pair's sin. NaN at every position that no group has."""
    rope, rows = call.norm_rope, call.layout.rows
    if rope is None or not rope.cos.shape[1]:
        return None
    positions, (first, _) = call.rope_positions[rows], pairs(rope.cos.shape[1], rope.rotary_mode)
    end = max([positions.max(initial=0) + call.spec.r, *(s.positions.stop for s in call.layout.batch)])
    table = np.full((end, rope.cos.shape[1]), np.nan, FLOAT32)
    table[positions] = np.hstack([rope.cos[rows][:, first], rope.sin[rows][:, first]])
    return table


# From a call and its index. Those by token are int64 [T], with BSH's tokens in one axis, and −1 where there is none.
ENGINE_INPUTS: dict[str, Callable[[Call, int], Any]] = {
    "token_positions": lambda call, _: call.layout.token_positions[1],
    "token_sequences": lambda call, _: call.layout.token_positions[0],
    "token_state_slots": lambda call, _: _state_slots(call),
    "token_kv_slots": lambda call, _: _token_kv_slots(call),
    "cos_sin_table": lambda call, _: _cos_sin_table(call),
    "call_index": lambda _, index: index,
    "new_case": lambda _, index: index == 0,
}
