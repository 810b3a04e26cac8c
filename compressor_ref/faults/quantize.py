"""Faults in the Hadamard step, in quantising, and in the store into the byte cache."""

from dataclasses import replace

import numpy as np

from ..base.dtypes import FLOAT32, Array
from ..operator.call import Call
from ..spec.quantize import E2M1, FORMATS, UE8M0, Floor, Quantizer
from .fault import FaultyQuantizer, fault, truncated

PLACING_STEPS = frozenset({"offsets", "stored"})


def _has_scale_bytes(call: Call) -> bool:
    return FORMATS[call.inputs["kv_format"]].scale == UE8M0


def _has_slots(call: Call) -> bool:
    return call.inputs["kv_slots"] is not None


@fault("vllm-project/vllm#55459", applies=lambda call: call.inputs["hadamard"])
class hadamard_dropped(FaultyQuantizer):
    """The indexer has no Hadamard step."""

    def transform(self, rows: Array) -> Array:
        return rows


@fault(applies=lambda call: call.inputs["hadamard"])
class hadamard_unscaled(FaultyQuantizer):
    """The Hadamard step leaves out its factor of 1/√D."""

    def transform(self, rows: Array) -> Array:
        return super().transform(rows) * np.float32(self.D**0.5)


@fault(applies=lambda call: FORMATS[call.inputs["kv_format"]].rule == "pow2_ceil")
class scale_floored(FaultyQuantizer):
    """A scale's exponent is rounded down instead of up, so the largest values saturate."""

    def scales(self, amax: Array, floor: Floor) -> Array:
        return super().scales(amax * np.float32(1 + 2.0**-23), floor) / 2


@fault()
class scale_doubled(FaultyQuantizer):
    """Each scale is twice what it should be."""

    def scales(self, amax: Array, floor: Floor) -> Array:
        return 2 * super().scales(amax, floor)


@fault()
class floor_dropped(FaultyQuantizer):
    """A scale has no floor."""

    def scales(self, amax: Array, floor: Floor) -> Array:
        return super().scales(amax, Floor(scale=2.0**-126))


@fault(applies=_has_scale_bytes)
class scale_bias_126(FaultyQuantizer):
    """A scale's exponent is stored with a bias of 126, not 127."""

    def encode_scales(self, scales: Array) -> Array:
        return super().encode_scales(scales) - 1


@fault()
class codes_truncated(FaultyQuantizer):
    """The cast to the element type truncates instead of rounding."""

    def codes(self, blocks: Array, scales: Array) -> Array:
        scaled = np.clip(blocks / scales, -self.largest, self.largest)
        return super().codes(truncated(scaled, self.format.element), np.ones((), FLOAT32))


@fault(applies=lambda call: FORMATS[call.inputs["kv_format"]].element == E2M1)
class nibbles_swapped(FaultyQuantizer):
    """The even column goes in the high nibble, not the low one."""

    def pack(self, codes: Array) -> Array:
        return codes[:, 1::2] | codes[:, 0::2] << 4


@fault("vllm-project/vllm#50576", applies=lambda call: _has_slots(call) and call.inputs["kv_layout"] == "split")
class pages_taken_as_interleaved(FaultyQuantizer):
    """Each row's scales are stored right after its data, though the pages are split."""

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        return Quantizer.offsets(replace(self, layout="interleaved"), slots, stride)


@fault(applies=_has_slots)
class page_stride_unpadded(FaultyQuantizer):
    """The page stride is taken to be P rows, without its padding."""

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        return super().offsets(slots, self.page_rows * self.row_bytes)


@fault(applies=_has_slots)
class scales_in_first_slot(FaultyQuantizer):
    """Every row's scales go to the first slot of its page."""

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        return super().offsets(slots, stride)[0], super().offsets(slots - slots % self.page_rows, stride)[1]


class _StoresEverySlot(FaultyQuantizer):
    def stored(self, slots: Array) -> Array:
        return np.ones(slots.shape, bool)


@fault(applies=_has_slots)
class skipped_slot_clamped(_StoresEverySlot):
    """A row with a slot of −1 is stored in slot 0."""

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        return super().offsets(np.maximum(slots, 0), stride)


@fault(applies=lambda call: call.inputs["kv_cache"] is not None)
class skipped_slot_wraps(_StoresEverySlot):
    """A row with a slot of −1 is stored in the cache's last slot."""

    def offsets(self, slots: Array, stride: int) -> tuple[Array, Array]:
        return super().offsets(slots % (len(self.call.inputs["kv_cache"]) * self.page_rows), stride)
