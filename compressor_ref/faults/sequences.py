"""Faults in telling which tokens, rows and history belong to a sequence."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..base.dtypes import Array
from ..operator.call import Call
from ..spec.compressor import Sequence
from .fault import Faulty, fault

TILE_ROWS, CORES = 128, 36  # how Ascend kernels split their work
CANN_PR = "CANN ops-transformer PR 9763"


def _has_idle(call: Call) -> bool:
    return 0 in call.layout.seqused


def _has_unused(call: Call) -> bool:
    return call.layout.seqused != call.layout.lengths


def _has_history(call: Call) -> bool:
    return bool(call.layout.reads.row.size)


def _masks(call: Call) -> bool:
    """Whether group 0 finishes somewhere, and has an overlap to mask."""
    return call.spec.coff == 2 and 0 in call.layout.row_groups[1]


@fault(CANN_PR, applies=lambda call: call.layout.packed and _has_idle(call))
class idle_sequence_takes_row(Faulty):
    """A sequence with seqused 0 takes an output row, and shifts the later ones."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        idle = accumulate(not used for used in seqused)
        return [s._replace(first_row=s.first_row + next(idle)) for s in super().sequences(cu_seqlens, seqused, *rest)]


@fault(CANN_PR, applies=_has_idle)
class idle_sequence_ends_batch(Faulty):
    """The sequences after one with seqused 0 are skipped."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        idle = seqused.index(0)
        return super().sequences(cu_seqlens, seqused[:idle] + [0] * (len(seqused) - idle), *rest)


@fault(applies=_has_idle)
class zero_seqused_means_all(Faulty):
    """A seqused of 0 is taken for an absent one."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        used = [count or length for count, length in zip(seqused, self.call.layout.lengths, strict=True)]
        return super().sequences(cu_seqlens, used, *rest)


@fault(applies=lambda call: max(call.layout.seqused, default=0) > 255)
class seqused_in_8_bits(Faulty):
    """A sequence's count of used tokens is held in 8 bits."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences(cu_seqlens, [used % 256 for used in seqused], *rest)


@fault(applies=lambda call: len(call.layout.lengths) > 255)
class batch_size_in_8_bits(Faulty):
    """The count of sequences is held in 8 bits."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        count = len(seqused) % 256
        return super().sequences(cu_seqlens, seqused[:count] + [0] * (len(seqused) - count), *rest)


@fault(CANN_PR, applies=_has_unused)
class gap_shifts_tokens(Faulty):
    """A sequence's tokens are sought right after the used tokens of the one before."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences([0, *accumulate(seqused)], seqused, *rest)


@fault("huggingface/transformers#45938", applies=_has_unused)
class pad_tokens_pooled(Faulty):
    """seqused is ignored, so pad tokens are pooled and stored."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences(cu_seqlens, self.call.layout.lengths, *rest)


@fault("sgl-project/sglang#27747", applies=lambda call: 0 < sum(call.layout.lengths) < call.layout.token_count)
class capacity_as_length(Faulty):
    """The last sequence runs on to the end of the buffer."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences(cu_seqlens, [*seqused[:-1], self.call.layout.token_count - cu_seqlens[-2]], *rest)


@fault("sgl-project/sglang#32467", applies=lambda call: len(call.layout.lengths) >= 64)
class ragged_as_uniform(Faulty):
    """A large ragged batch is taken for one of equal lengths."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], *rest: Any) -> list[Sequence]:
        length = cu_seqlens[-1] // len(seqused)
        edges = [b * length for b in range(len(cu_seqlens))]
        return super().sequences(edges, [min(used, length) for used in seqused], *rest)


@fault("hw-native-sys/pypto-lib#316", applies=lambda call: any(call.layout.start_pos))
class call_stays_in_group(Faulty):
    """A call that resumes inside a group drops its tokens past that group's end."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], start_pos: list[int], *rest: Any) -> list[Sequence]:
        used = [min(count, -start % self.r or count) for count, start in zip(seqused, start_pos, strict=True)]
        return super().sequences(cu_seqlens, used, start_pos, *rest)


@fault("hw-native-sys/pypto-lib#243", applies=lambda call: len(set(call.layout.start_pos)) > 1)
class one_start_for_batch(Faulty):
    """The first sequence's start_pos serves the whole batch."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], start_pos: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences(cu_seqlens, seqused, start_pos[:1] * len(start_pos), *rest)


@fault(applies=lambda call: max(call.layout.start_pos, default=0) >= 2**16)
class position_wraps(Faulty):
    """start_pos is held in 16 bits."""

    def sequences(self, cu_seqlens: list[int], seqused: list[int], start_pos: list[int], *rest: Any) -> list[Sequence]:
        return super().sequences(cu_seqlens, seqused, [start % 2**16 for start in start_pos], *rest)


class _FirstRowsOnly(Faulty):
    """Only so many groups of the batch are pooled."""

    def count(self, rows: int) -> int:
        raise NotImplementedError

    def sequences(self, *arguments: Any) -> list[Sequence]:
        batch = super().sequences(*arguments)
        firsts = [0, *accumulate(len(s.groups) for s in batch)]
        count = self.count(firsts[-1])
        return [
            s if stop <= count else s._replace(groups=s.groups[: max(0, count - start)])
            for s, (start, stop) in zip(batch, pairwise(firsts), strict=True)
        ]


@fault(applies=lambda call: len(call.layout.rows) > TILE_ROWS)
class tile_remainder_dropped(_FirstRowsOnly):
    """The output rows after the last whole tile of 128 are not computed."""

    def count(self, rows: int) -> int:
        return rows // TILE_ROWS * TILE_ROWS


@fault(applies=lambda call: len(call.layout.rows) > CORES)
class core_remainder_dropped(_FirstRowsOnly):
    """Each of 36 cores takes an equal share of the output rows, and the rest are not computed."""

    def count(self, rows: int) -> int:
        return rows // CORES * CORES


@fault("ROCm/ATOM#1700", applies=lambda call: len(call.layout.rows) * call.spec.r > call.layout.token_count)
class rows_for_t_over_r(_FirstRowsOnly):
    """The launch has room for T/r output rows, though sequences that resume inside a group finish more."""

    def count(self, rows: int) -> int:
        return -(-self.call.layout.token_count // self.r)


@fault("jundot/omlx#2271", applies=lambda call: call.spec.coff == 2 and _has_history(call))
class previous_group_not_read(Faulty):
    """The previous group is taken only from this call, never from the cache."""

    def read(self, s: Sequence, cache: Array) -> Array:
        in_own_group = self.call.layout.start_pos[s.b] % self.r
        return super().read(s, cache)[max(0, len(s.history) - in_own_group) :]


@fault("sgl-project/sgl-kernel-npu#512", applies=_has_history)
class history_ignored(Faulty):
    """The tokens that earlier calls stored are ignored on resume."""

    def read(self, s: Sequence, cache: Array) -> Array:
        return super().read(s, cache)[:0]


@fault(applies=lambda call: call.spec.table is not None and _masks(call))
class dirty_page_read(Faulty):
    """Group 0 reads a previous group from the sequence's first page, as if new pages were cleared."""

    def sequences(self, *arguments: Any) -> list[Sequence]:
        batch = super().sequences(*arguments)
        return [s._replace(history=range(-self.r, s.positions.start)) if 0 in s.groups else s for s in batch]

    def slots(self, b: int | Array, positions: Array) -> tuple[Array, Array]:
        return super().slots(b, np.maximum(positions, 0))[0], positions % self.block_size


class _FromTokensBefore(Faulty):
    def rows_before(self, s: Sequence, masked: float) -> Array:
        """The kv, or else the scores, of up to r tokens before a sequence whose group 0 this is."""
        layout, parameters = self.call.layout, self.operands.parameters
        stop = layout.batch[s.b].first_token if 0 in s.groups and not s.positions.start else 0
        tokens = slice(max(0, stop - self.r), stop)
        rows = self.project(self.operands.tokens(tokens), parameters)
        if parameters.ape is not None:
            positions = layout.token_positions[1][tokens]
            rows[positions >= 0, self.C :] += parameters.ape[positions[positions >= 0] % self.r]
        return rows[:, self.C :] if masked else rows[:, : self.C]


@fault("NVIDIA-NeMo/Automodel#2731", applies=_masks)
class overlap_crosses_sequences(_FromTokensBefore):
    """The overlap reaches into the preceding sequence."""

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        return super().windows(s, np.concatenate([self.rows_before(s, masked), history]), new, masked)


@fault(applies=_masks)
class mask_multiplies(_FromTokensBefore):
    """Group 0's missing rows are loaded from the tokens before it and multiplied by 0, which lets a NaN through."""

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        return super().windows(s, np.concatenate([0 * self.rows_before(s, masked) + masked, history]), new, masked)


@fault(applies=_masks)
class first_group_unmasked(Faulty):
    """Group 0's missing previous group has score 0, not minus infinity."""

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        return super().windows(s, history, new, masked=0)


@fault(applies=lambda call: call.spec.coff == 2)
class halves_swapped(Faulty):
    """The previous group gives columns [D, 2D), and the current one [0, D)."""

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        return super().windows(s, np.roll(history, self.D, axis=1), np.roll(new, self.D, axis=1), masked)
