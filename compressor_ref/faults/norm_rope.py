"""Faults in the norm and RoPE."""

from dataclasses import replace

import numpy as np

from ..base.dtypes import Array, Rows, rounded
from ..operator.call import Call
from ..spec.norm_rope import FACTOR, NormRope, rope_angles, rope_tables
from .fault import FaultyNormRope, fault

ROPE_REPORTS = "AMD-AGI/Primus#930, NVIDIA-NeMo/Automodel#2039"
POSITION_REPORT = "antirez/ds4, commit c9dd949"


def _norms(call: Call) -> bool:
    return call.inputs["norm_weight"] is not None


def _rotates(call: Call) -> bool:
    return bool(call.inputs["rope_head_dim"])


class _OwnTables(FaultyNormRope):
    def at(self, positions: Array, factor: float = FACTOR) -> tuple[Array, Array]:
        return rope_tables(rope_angles(positions, self.cos.shape[1], self.rotary_mode, factor))


@fault(ROPE_REPORTS, applies=_rotates)
class rope_angle_from_row(_OwnTables):
    """RoPE takes its angle from the output row's index, not from the group's position."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return self.at(np.arange(len(self.cos))[rows])


@fault(POSITION_REPORT, applies=_rotates)
class rope_at_group_index(_OwnTables):
    """RoPE places group g at position g, not at g·r."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return self.at(self.call.rope_positions[rows] // self.call.spec.r)


@fault(POSITION_REPORT, applies=_rotates)
class rope_at_last_position(_OwnTables):
    """RoPE places a group at its last position, not at its first."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return self.at(self.call.rope_positions[rows] + self.call.spec.r - 1)


@fault("NVIDIA-NeMo/Automodel#2103", applies=_rotates)
class rope_without_yarn(_OwnTables):
    """RoPE's frequencies lack YaRN."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return self.at(self.call.rope_positions[rows], factor=1)


@fault("vllm-project/vllm-ascend#9739", applies=_rotates)
class rope_tables_in_io(FaultyNormRope):
    """RoPE's tables are held in io."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return rounded(self.cos[rows], self.call.io), rounded(self.sin[rows], self.call.io)


@fault("huggingface/transformers, DeepseekV4Compressor", allowance="rope", applies=_rotates)
class rope_in_io(rope_tables_in_io):
    """RoPE is computed in io: its tables, and each product."""

    def rotate(self, values: Array, cos: Array, sin: Array) -> Array:
        result, columns = values.copy(), slice(-cos.shape[1], None)
        products = super().rotate(values, cos, 0 * sin), super().rotate(values, 0 * cos, sin)
        result[:, columns] = sum(rounded(each[:, columns], self.call.io) for each in products)
        return result


@fault(ROPE_REPORTS, applies=_rotates)
class rope_wrong_pairs(FaultyNormRope):
    """RoPE pairs columns as the other rotary_mode does."""

    def rotate(self, values: Array, cos: Array, sin: Array) -> Array:
        return NormRope.rotate(replace(self, rotary_mode=3 - self.rotary_mode), values, cos, sin)


@fault(ROPE_REPORTS, applies=_rotates)
class rope_skipped(FaultyNormRope):
    """The normalised rows are not rotated."""

    def tables(self, rows: Rows) -> tuple[Array, Array]:
        return self.cos[rows, :0], self.sin[rows, :0]


@fault(applies=_norms)
class norm_weight_dropped(FaultyNormRope):
    """RMSNorm leaves out its weight."""

    def weigh(self, normalised: Array) -> Array:
        return normalised


@fault(applies=_norms)
class norm_weight_plus_one(FaultyNormRope):
    """RMSNorm takes its weight for an offset from one, and multiplies by 1 + weight."""

    def weigh(self, normalised: Array) -> Array:
        return normalised + super().weigh(normalised)


@fault("Avarok-Cybersecurity/atlas#315", applies=_norms)
class norm_weight_held_as_offset(FaultyNormRope):
    """RMSNorm's weight is held in io as an offset from one, which loses the bits of small and negative weights."""

    def weigh(self, normalised: Array) -> Array:
        assert self.norm_weight is not None
        return normalised * (1 + rounded(self.norm_weight - 1, self.call.io))


class _OtherEps(FaultyNormRope):
    def with_eps(self, pooled: Array, eps: float) -> Array:
        return NormRope.root_mean_square(replace(self, norm_eps=eps), pooled)


@fault(applies=_norms)
class norm_eps_dropped(_OtherEps):
    """RMSNorm leaves out norm_eps."""

    def root_mean_square(self, pooled: Array) -> Array:
        return self.with_eps(pooled, 0)


@fault(applies=_norms)
class norm_eps_1e_5(_OtherEps):
    """RMSNorm uses an epsilon of 1e-5, whatever norm_eps is."""

    def root_mean_square(self, pooled: Array) -> Array:
        return self.with_eps(pooled, 1e-5)


@fault(applies=_norms)
class norm_eps_default(_OtherEps):
    """RMSNorm uses V4's epsilon of 1e-6, whatever norm_eps is."""

    def root_mean_square(self, pooled: Array) -> Array:
        return self.with_eps(pooled, 1e-6)


@fault(applies=_norms)
class norm_eps_outside_root(_OtherEps):
    """RMSNorm adds norm_eps after the square root."""

    def root_mean_square(self, pooled: Array) -> Array:
        return self.with_eps(pooled, 0) + self.norm_eps
