"""One table of everything that the operator takes and gives. It needs no NumPy, so that `--help` is quick."""

from typing import Any, NamedTuple


class Tensor(NamedTuple):
    """`axes` has the letters of docs/operator.md. T stands for [T] or [B, S], and R for the outputs' leading axes."""

    name: str
    axes: str
    dtype: str  # io, float32, "float32 or io", int32, int64 or uint8
    part: str  # of an input, the part of the operator that takes it; of a result, its set
    stage: str = ""  # of a result: where to look if it is the first that is wrong

    @property
    def rows(self) -> str:
        """Its first axis, which says what a row of it is."""
        return self.axes.split()[0]


class Scalar(NamedTuple):
    name: str
    default: Any
    part: str
    choices: tuple[Any, ...] = ()


# Each kv_format, and the multiple that engines round its page stride up to. spec/quantize.py defines the formats.
KV_FORMATS = {
    "fp8_584": 576,
    "fp8_132": 1,
    "fp8_132_linear": 1,
    "mxfp4_68": 1,
    "mxfp4_68_floor": 1,
    "nvfp4_288": 256,
    "mxfp8_528": 512,
    "bf16": 1,
}

_INPUTS = (
    Tensor("x", "T H", "io", "x"),
    Tensor("wkv", "C H", "io", "x"),
    Tensor("wgate", "C H", "io", "x"),
    Tensor("kv_proj", "T C", "float32 or io", "projected"),
    Tensor("score_proj", "T C", "float32 or io", "projected"),
    Tensor("x_descale", "1", "float32", "hifloat8"),
    Tensor("wkv_descale", "C", "float32", "hifloat8"),
    Tensor("wgate_descale", "C", "float32", "hifloat8"),
    Tensor("state_cache", "pages block_size 2C", "float32", "always"),
    Tensor("ape", "r C", "float32", "always"),
    Tensor("state_block_table", "B n", "int32", "always"),
    Tensor("cu_seqlens", "B+1", "int32", "always"),
    Tensor("seqused", "B", "int32", "always"),
    Tensor("start_pos", "B", "int32", "always"),
    Tensor("d_cmp_kv", "R D", "io", "always"),
    Tensor("norm_weight", "D", "float32 or io", "rope"),
    Tensor("rope_sin", "R rope_head_dim", "float32 or io", "rope"),
    Tensor("rope_cos", "R rope_head_dim", "float32 or io", "rope"),
    Tensor("rope_positions", "R", "int64", "rope"),
    Tensor("kv_cache", "kv_pages kv_stride", "uint8", "quantized"),
    Tensor("kv_slots", "R", "int64", "quantized"),
    Tensor("sequence_ids", "B", "int32", "context"),
)
_SCALARS = (
    Scalar("cmp_ratio", 4, "always"),
    Scalar("coff", 1, "always", (1, 2)),
    Scalar("cache_mode", 1, "always", (1, 2)),
    Scalar("ring_policy", "needed", "ring_policy", ("needed", "last")),
    Scalar("quant_mode", 1, "hifloat8", (1,)),
    Scalar("rope_head_dim", 64, "rope"),
    Scalar("rotary_mode", 2, "rope", (1, 2)),
    Scalar("norm_eps", 1e-6, "rope"),
    Scalar("kv_format", None, "quantized", tuple(KV_FORMATS)),
    Scalar("kv_layout", "split", "quantized", ("split", "interleaved")),
    Scalar("kv_page_rows", None, "quantized"),
    Scalar("hadamard", False, "quantized", (False, True)),
    Scalar("state_cache_stride_dim0", None, "context"),
)
_TAIL = "pooling, or the steps after it"
# In the order in which an error travels.
_RESULTS = (
    Tensor("state_cache_out", "pages block_size 2C", "float32", "forward", "the projections or the cache"),
    Tensor("kv", "R N D", "float32", "saved", "gathering the windows"),
    Tensor("softmax_score", "R N D", "float32", "saved", "the scores or their softmax"),
    Tensor("cmp_kv", "R D", "io", "forward", _TAIL),
    Tensor("kv_rows", "R row_bytes", "uint8", "forward", _TAIL),
    Tensor("kv_cache_out", "kv_pages kv_stride", "uint8", "forward", _TAIL),
    Tensor("d_kv_proj", "T C", "io", "backward", "the row gradients"),
    Tensor("d_score_proj", "T C", "io", "backward", "the row gradients"),
    Tensor("d_ape", "r C", "float32", "backward", "the row gradients"),
    Tensor("d_x", "T H", "io", "backward", "the backward's products"),
    Tensor("d_wkv", "C H", "io", "backward", "the backward's products"),
    Tensor("d_wgate", "C H", "io", "backward", "the backward's products"),
)

INPUTS = {tensor.name: tensor for tensor in _INPUTS}
SCALARS = {scalar.name: scalar for scalar in _SCALARS}
RESULTS = {tensor.name: tensor for tensor in _RESULTS}
TENSORS = INPUTS | RESULTS

# As reports list them.
RESULT_SETS = {
    part: tuple(sorted((name for name, tensor in RESULTS.items() if tensor.part == part), key=order))
    for part, order in {
        "forward": lambda name: name == "state_cache_out",
        "saved": lambda name: name == "kv",
        "backward": lambda name: name == "d_ape",
    }.items()
}
RESULT_ORDER = tuple(name for names in RESULT_SETS.values() for name in names)
STATE_CACHE, KV_CACHE = "state_cache_out", "kv_cache_out"
CACHES = {"state_cache": STATE_CACHE, "kv_cache": KV_CACHE}  # the inputs that a call updates, and their results
BYTE_RESULTS = tuple(name for name, tensor in RESULTS.items() if tensor.dtype == "uint8")  # either will do
PER_CALL = tuple(name for name, tensor in TENSORS.items() if tensor.rows in ("T", "R", "B", "B+1"))


def part_of(name: str) -> str:
    return SCALARS[name].part if name in SCALARS else TENSORS[name].part
