"""Faults in the forward's arithmetic: ape, precision, range, tiles and the saved tensors."""

from typing import Any

import numpy as np

from ..base.dtypes import BFLOAT16, FLOAT16, Array, DType, rounded
from ..operator.call import Call
from ..spec.compressor import Forward, Parameters, Sequence
from .fault import Faulty, fault, truncated
from .sequences import CANN_PR, TILE_ROWS

THROUGH_FLOAT16 = "CANN ops-transformer, the A2/A3 backward"


def _hidden(call: Call) -> int:
    return 0 if call.projected else call.inputs["x"].shape[-1]


def _has_ape(call: Call) -> bool:
    return call.inputs["ape"] is not None


def in_bfloat16(call: Call) -> bool:
    return call.io == BFLOAT16


@fault(applies=_has_ape)
class ape_dropped(Faulty):
    """ape is not added."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        pass


@fault(applies=_has_ape)
class ape_twice(Faulty):
    """ape is added twice."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        super().add_ape(s, new, 2 * ape)


@fault("sgl-project/sglang#27306", applies=_has_ape)
class ape_as_2r_rows(Faulty):
    """ape is read as [2r, D] instead of [r, 2D]."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        super().add_ape(s, new, np.hstack(list(ape.reshape(self.coff, self.r, self.D))))


@fault("NVIDIA/Megatron-LM#5308", applies=_has_ape)
class ape_in_bfloat16(Faulty):
    """ape is cast to bfloat16."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        super().add_ape(s, new, rounded(ape, BFLOAT16))


@fault(applies=lambda call: _has_ape(call) and any(call.layout.start_pos))
class ape_by_offset(Faulty):
    """ape is indexed by a token's offset in the call, not by its position."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        super().add_ape(s, new, np.roll(ape, self.call.layout.start_pos[s.b], axis=0))


@fault(applies=lambda call: _has_ape(call) and len(call.layout.lengths) > 1)
class ape_by_token(Faulty):
    """ape is indexed by a token's place in the batch, not by its position."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        whole = self.call.layout.batch[s.b]
        super().add_ape(s, new, np.roll(ape, whole.positions.start - whole.first_token, axis=0))


@fault(applies=lambda call: _has_ape(call) and TILE_ROWS % call.spec.r)
class ape_restarts_each_tile(Faulty):
    """The row of ape starts over with each tile of 128 tokens."""

    def add_ape(self, s: Sequence, new: Array, ape: Array) -> None:
        start = self.call.layout.start_pos[s.b]
        new[:, self.C :] += ape[(start + (np.array(s.positions, int) - start) % TILE_ROWS) % self.r]


@fault(applies=lambda call: _has_ape(call) and any(call.layout.start_pos))
class ape_added_to_history(Faulty):
    """ape is added again to the scores that come from the cache."""

    def read(self, s: Sequence, cache: Array) -> Array:
        history, ape = super().read(s, cache), self.operands.parameters.ape
        assert ape is not None
        self.add_ape(s._replace(positions=s.history), history, ape)
        return history


@fault("NVIDIA-NeMo/Automodel#2216", allowance="projections")
class projections_in_io(Faulty):
    """The projections are rounded to io."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return rounded(super().project(x, parameters), self.call.io)


@fault("sgl-project/sglang#27277", allowance="cache", applies=lambda call: call.spec.table is not None)
class cache_in_io(Faulty):
    """The cache holds its rows rounded to io."""

    def read(self, s: Sequence, cache: Array) -> Array:
        return rounded(super().read(s, cache), self.call.io)

    def store(self, s: Sequence, new: Array, cache: Array) -> None:
        super().store(s, rounded(new, self.call.io), cache)


@fault(allowance="cache")
class windows_in_io(cache_in_io):
    """kv and the scores, ape included, are rounded to io, in the cache and in the windows."""

    def windows(self, s: Sequence, history: Array, new: Array, masked: float) -> Array:
        return rounded(super().windows(s, history, new, masked), self.call.io)


class _ByColumnsOfH(Faulty):
    def part(self, x: Array, parameters: Parameters, columns: slice) -> Array:
        assert parameters.w is not None
        return self.call.spec.project(x[:, columns], parameters._replace(w=parameters.w[:, columns]))


@fault(applies=_hidden)
class partial_sums_in_io(_ByColumnsOfH):
    """The projections' sums over each quarter of H are added up in io."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        total, size = np.zeros((), np.float32), -(-x.shape[1] // 4)
        for start in range(0, 4 * size, size):
            total = rounded(total + self.part(x, parameters, slice(start, start + size)), self.call.io)
        return total


@fault("GDzhu01/vllm-ascend-deepseekv4#76", applies=lambda call: _hidden(call) > 4096 and _hidden(call) % 4096)
class copy_overruns_hidden(_ByColumnsOfH):
    """The last 4096-wide copy of a hidden row runs on into the next token's."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return super().project(x, parameters) + self.part(np.roll(x, -1, axis=0), parameters, slice(-x.shape[1] % 4096))


@fault("vllm-project/tpu-inference#3295", applies=lambda call: _hidden(call) > 3584 and _hidden(call) % 3584)
class last_hidden_tile_lost(_ByColumnsOfH):
    """H is summed in tiles of 3584, and the last, partial one is lost."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return self.part(x, parameters, slice(x.shape[1] // 3584 * 3584))


class _InputsThrough(Faulty):
    def through(self, dtype: DType, x: Array, parameters: Parameters) -> Array:
        w = None if parameters.w is None else rounded(parameters.w, dtype)
        return super().project(rounded(x, dtype), parameters._replace(w=w))


@fault(applies=lambda call: call.io == FLOAT16)
class float16_through_bfloat16(_InputsThrough):
    """float16 inputs pass through bfloat16."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return self.through(BFLOAT16, x, parameters)


@fault(THROUGH_FLOAT16, applies=in_bfloat16)
class inputs_through_float16(_InputsThrough):
    """bfloat16 inputs pass through float16, whose range is far smaller."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        return self.through(FLOAT16, x, parameters)


@fault(THROUGH_FLOAT16, applies=lambda call: in_bfloat16(call) and any(call.layout.start_pos))
class history_through_float16(Faulty):
    """The history passes through float16, whose range is far smaller."""

    def read(self, s: Sequence, cache: Array) -> Array:
        return rounded(super().read(s, cache), FLOAT16)


@fault(applies=lambda call: "x_descale" in call.inputs)
class descales_swapped(Faulty):
    """wkv gets the descales of wgate, and wgate those of wkv."""

    def project(self, x: Array, parameters: Parameters) -> Array:
        assert parameters.descale is not None
        return super().project(x, parameters._replace(descale=np.roll(parameters.descale, self.C)))


@fault("NVIDIA/Megatron-LM#6400", allowance="softmax")
class softmax_in_io(Faulty):
    """The softmax weights are rounded to io."""

    def softmax(self, scores: Array) -> Array:
        return rounded(super().softmax(scores), self.call.io)


@fault("huggingface/transformers, DeepseekV4Compressor", allowance="products")
class products_in_io(Faulty):
    """Each weight × kv is rounded to io before the sum."""

    def forward(self, *arguments: Any) -> Forward:
        result = super().forward(*arguments)
        return result._replace(cmp_kv=rounded(result.softmax_score * result.kv, self.call.io).sum(axis=1))


@fault("hw-native-sys/pypto-lib#424")
class online_softmax_drifts(Faulty):
    """An online softmax rescales by a factor held in io, and drifts as the maximum rises."""

    def softmax(self, scores: Array) -> Array:
        tops = np.maximum.accumulate(np.maximum(scores, np.finfo(scores.dtype).min), axis=1)
        factors = rounded(np.exp(tops[:, :-1] - tops[:, 1:]), self.call.io)
        weights = np.exp(scores - tops)
        weights[:, :-1] *= np.cumprod(factors[:, ::-1], axis=1)[:, ::-1]
        return weights / weights.sum(axis=1, keepdims=True)


@fault()
class no_maximum_subtracted(Faulty):
    """exp is taken of the raw scores, and overflows."""

    def softmax(self, scores: Array) -> Array:
        return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


@fault()
class minimum_subtracted(no_maximum_subtracted):
    """The softmax subtracts a column's minimum, not its maximum, and overflows when scores lie far apart."""

    def softmax(self, scores: Array) -> Array:
        return super().softmax(scores - scores.min(axis=1, keepdims=True, where=scores > -np.inf, initial=np.inf))


@fault(applies=lambda call: call.norm_rope is None)
class cast_truncates(Faulty):
    """The final cast to io truncates instead of rounding."""

    def forward(self, *arguments: Any) -> Forward:
        result = super().forward(*arguments)
        return result._replace(cmp_kv=truncated(result.cmp_kv, self.call.io))


@fault(
    CANN_PR,
    whole_rows=True,
    applies=lambda call: max(128, 4096 // call.spec.r) < call.spec.D and 4096 // call.spec.r % 64,
)
class column_tiles_misaligned(Faulty):
    """Columns are pooled in tiles of 4096/r, and each tile is read from the multiple of 64 below its start."""

    def forward(self, *arguments: Any) -> Forward:
        result, columns, width = super().forward(*arguments), np.arange(self.D), 4096 // self.r
        return result._replace(cmp_kv=result.cmp_kv[:, columns - columns // width * width % 64])


@fault(applies=lambda call: call.spec.coff == 2)
class saved_rows_stacked(Faulty):
    """The saved windows hold the previous group above the current one, instead of interleaved."""

    def forward(self, *arguments: Any) -> Forward:
        result, order = super().forward(*arguments), np.r_[0 : 2 * self.r : 2, 1 : 2 * self.r : 2]
        return result._replace(kv=result.kv[:, order], softmax_score=result.softmax_score[:, order])


@fault()
class kv_saved_weighted(Faulty):
    """kv is saved after it is multiplied by the softmax."""

    def forward(self, *arguments: Any) -> Forward:
        result = super().forward(*arguments)
        return result._replace(kv=result.kv * result.softmax_score)
