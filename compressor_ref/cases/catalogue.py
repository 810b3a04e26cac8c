"""The named cases. Each says what it is for, and which known faults it must catch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from .fields import Case
from .models import MODELS, SHAPES

# Outside the default set: the big cases, and those that need a kernel with other boundaries or another ring.
OPT_IN_TAGS = frozenset({"large", "projected", "hifloat8", "rope", "quantized", "ring_last", "v2"})
SHAPE_TAGS = frozenset({"model", "large", "ratio", "v2"})  # cases that are about their shape, so --model leaves it


@dataclass(frozen=True)
class Entry:
    name: str
    tags: tuple[str, ...]
    purpose: str
    catches: tuple[str, ...]
    case: Case
    origin: str = ""  # what `--case` chose, before any --model, --target or --set


def _entry(name: str, tags: str, purpose: str, catches: str = "", **fields: Any) -> Entry:
    typed: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    if "calls" in typed:
        typed["lengths"] = ()
    return Entry(name, tuple(tags.split()), purpose, tuple(catches.split()), Case(**typed), name)


V4 = ("c4a", "c4li", "c128a")
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
R128: dict[str, Any] = {"cmp_ratio": 128, "coff": 1}
RING: dict[str, Any] = {"cache_mode": 2}
BSH: dict[str, Any] = {"layout": "BSH"}


def _cann() -> Iterator[Entry]:
    def named(name: str, shape: str, layout: str, lengths: list[int], what: str, **fields: Any) -> Entry:
        fields = {"hidden": 4096, "block_size": 128, "grad": bool(lengths), **SHAPES[shape], **fields}
        return _entry(name, "cann", f"CANN's case of {what}.", layout=layout, lengths=lengths, **fields)

    for layout, (short, dtype) in product(("TH", "BSH"), DTYPES.items()):
        yield named(f"{layout.lower()}_c4a_{short}", "c4a", layout, [4, 4], "two one-group sequences", dtype=dtype)
    yield named("th_c4a_multi_batch", "c4a", "TH", [4, 6, 6], "three sequences of unequal lengths")
    yield named("bsh_empty_batch", "c4a", "BSH", [], "a batch with no sequence")
    yield named("bsh_c4li_bf16", "c4li", "BSH", [4, 4], "the indexer's shape", hidden=2048)
    yield named("bsh_c128a_bf16", "c128a", "BSH", [8, 8], "sequences too short to finish a group")
    yield named("bsh_non_divisible", "c4li", "BSH", [6], "a length that the ratio does not divide", hidden=2048)


def _combinations() -> Iterator[Entry]:
    modes = {"linear": 1, "ring": 2}
    for layout, short, coff, mode, grad in product(("TH", "BSH"), DTYPES, (1, 2), modes, (False, True)):
        yield _entry(
            f"{layout.lower()}_{short}_coff{coff}_{mode}{'_grad' * grad}",
            "combination",
            "One combination of layout, dtype, coff, cache mode and grad, on a fresh, a resumed and a short sequence.",
            layout=layout,
            dtype=DTYPES[short],
            coff=coff,
            cache_mode=modes[mode],
            grad=grad,
            lengths=[9, 14, 7] if layout == "TH" else [14, 14, 14],
            seqused=[9, 14, 3],
            start_pos=[0, 6, 17],
        )


def _models() -> Iterator[Entry]:
    for name, hidden in (*product(V4, (4096, 7168)), ("v41", 5120)):
        shape = SHAPES[name]
        ratio = shape["cmp_ratio"]
        yield _entry(
            f"{name}_prefill_h{hidden}",
            "model",
            f"The model's {name} shape in prefill.",
            lengths=[2 * ratio + 3, ratio + 33],
            hidden=hidden,
            **shape,
        )
        yield _entry(
            f"{name}_decode_h{hidden}",
            "model",
            f"The model's {name} shape in decode, where only some sequences finish a group.",
            lengths=[1] * 8,
            start_pos=[ratio * (3 + 5 * index) + index % 4 - 1 for index in range(8)],
            hidden=hidden,
            **shape,
        )
    for name in V4:
        shape, ratio = SHAPES[name], SHAPES[name]["cmp_ratio"]
        purpose = f"The model's {name} shape as training kernels take it: packed, from position 0, with no seqused."
        yield _entry(f"train_{name}", "model training", purpose, lengths=[2 * ratio + 1, ratio], grad=True, **shape)
        purpose = f"The model's {name} shape in a training step of 8192 tokens."
        yield _entry(
            f"{name}_8192", "large training", purpose, lengths=[4096, 3000, 1096], hidden=4096, grad=True, **shape
        )
    yield _entry(
        "c4a_decode_256",
        "large",
        "A decode step of 256 sequences.",
        lengths=[1] * 256,
        start_pos=list(range(100, 356)),
        hidden=7168,
        **SHAPES["c4a"],
    )


def _past_16_bit_counts() -> Iterator[Entry]:
    def named(name: str, what: str, **fields: Any) -> Entry:
        return _entry(name, "large", f"More {what} than int16 can count.", cmp_ratio=2, coff=1, **fields)

    yield named("rows_past_15_bits", "output rows", lengths=[2**16 + 6, 5], block_size=1024, grad=True)
    yield named("bsh_past_15_bits", "tokens and rows in BSH", **BSH, lengths=[2**15 + 2] * 3, block_size=1024)
    yield named("batch_past_15_bits", "sequences", **RING, lengths=[0] * 2**15 + [3, 2], block_size=1)


def _in_turn(*calls: tuple[int, int]) -> str:
    """Calls of one sequence, as (start, count)."""
    return "/".join(f"0:{start}+{count}" for start, count in calls)


def _chunks(*counts: int) -> str:
    return _in_turn(*((sum(counts[:index]), count) for index, count in enumerate(counts)))


def _speculative(drafts: int, prefill: int = 6, ratio: int = 4) -> str:
    """Sends 1 + `drafts` tokens a call, and keeps 1, 2, ... of them."""
    calls, start = [(0, prefill)], prefill
    for kept in range(1, drafts + 2):
        calls.append((start, drafts + 1))
        start += kept
    return _in_turn(*calls, (start, ratio - start % ratio))


_RESUMED: dict[str, Any] = {"lengths": [13, 10], "start_pos": [0, 6]}
_DECODE: dict[str, Any] = {"lengths": [1] * 12, "start_pos": [3, 7, 8, 11, 30, 31, 47, 63, 64, 127, 255, 1023]}
_SAME_SHAPES: dict[str, Any] = {"lengths": [9, 6], "start_pos": [6, 0], "block_size": 16}
_PREFILL_DECODE = "0:0+10,1:0+6/" + "/".join(f"0:{10 + done}+1,1:{6 + done}+1" for done in range(6))
_CONTINUOUS = "0:0+9,1:0+6/0:9+1,1:6+1,2:0+5/2:5+1,0:10+2,1:7+0/3:0+3,1:7+1,2:6+1/4:0+10,2:7+1,3:3+1/4:10+2"

# fmt: off
_EDGES = [
    _entry("idle_middle", "padding", "A sequence with seqused 0 between two others.",
           "idle_sequence_takes_row idle_sequence_ends_batch",
           lengths=[4, 4, 4], seqused=[4, 0, 4], start_pos=[0, 1, 0]),
    _entry("idle_first_and_last", "padding", "Idle sequences at both ends of the batch.",
           "idle_sequence_takes_row zero_seqused_means_all", lengths=[4, 4, 4], seqused=[0, 4, 0], start_pos=[1, 0, 1]),
    _entry("idle_many", "padding", "Idle and empty sequences in a batch of 72.", "idle_sequence_ends_batch",
           lengths=[4, 4, 0, 5] * 18, seqused=[4, 0, 0, 5] * 18, start_pos=[0, 1, 2, 3] * 18),
    _entry("idle_batch", "padding", "No token is used and no page allocated: nothing may be written.",
           "idle_batch_writes", lengths=[1, 1, 1], seqused=[0, 0, 0]),
    _entry("seqused_gap", "padding", "Unused tokens between two sequences.", "gap_shifts_tokens",
           lengths=[8, 4], seqused=[1, 4], start_pos=[1, 0]),
    _entry("pad_token", "padding", "A pad token would finish the group.", "pad_tokens_pooled",
           **BSH, lengths=[4], seqused=[3]),
    _entry("spare_capacity", "padding", "x has room for more tokens than the batch holds.", "capacity_as_length",
           lengths=[2, 2], spare_tokens=12),
    _entry("masked_windows", "padding", "Whole windows of padding, forward and backward.", "masked_window_nan",
           **BSH, lengths=[8, 8], seqused=[4, 0], grad=True),
    _entry("no_tokens", "padding", "Sequences, but not one token.", lengths=[0, 0]),
    _entry("ragged_128", "padding", "A batch that is almost uniform; run it with --repeat to find a race.",
           "ragged_as_uniform", lengths=[3] * 104 + [2] * 24, start_pos=list(range(5, 133))),
    _entry("packed_aligned", "history", "The first window of a packed sequence has no previous group.",
           "overlap_crosses_sequences first_group_unmasked halves_swapped", lengths=[4, 4]),
    _entry("packed_unaligned", "history", "The same, after a sequence that finishes no group.",
           "overlap_crosses_sequences ape_by_token", lengths=[3, 5]),
    _entry("resume_in_group0", "history", "History that begins at position 0, with no previous group.",
           "history_ignored history_in_d_ape ape_added_to_history", lengths=[6], start_pos=[2], grad=True),
    _entry("r128_crossing", "history", "Two tokens, on either side of a group's end.", "call_stays_in_group",
           **R128, lengths=[2], start_pos=[127]),
    _entry("r128_two_starts", "history", "Only the second sequence finishes a group.", "one_start_for_batch",
           **R128, lengths=[1, 1], start_pos=[5, 127]),
    _entry("r128_shuffled_pages", "addressing", "History spread over sixteen shuffled pages.", "table_by_offset",
           **R128, lengths=[2], start_pos=[255], pages="all"),
    _entry("ring_overwrites_history", "addressing", "New rows land on the history that the call needs.",
           "store_before_read", **RING, lengths=[8, 8], start_pos=[1, 8]),
    _entry("ring_smallest", "addressing", "A ring of coff·r − 1 rows, with a sequence on page 0.",
           "ring_skips_page0", **RING, block_size=7, lengths=[18, 5], start_pos=[13, 2], pages="page0"),
    _entry("unallocated_pages", "addressing", "Pages that nothing will read are left unallocated.", "page0_written",
           lengths=[30, 21], start_pos=[0, 6], block_size=4, pages="page0"),
    _entry("one_row_pages", "addressing", "Pages of one row, all allocated.",
           lengths=[7, 10], start_pos=[9, 0], block_size=1, pages="all"),
    _entry("far_positions", "addressing", "Positions on both sides of 2^20.", "position_wraps",
           lengths=[12, 5], start_pos=[2**20 - 6, 2**20 + 3], block_size=128, spare_tokens=3),
    _entry("far_and_near", "addressing", "One sequence past position 2^16, beside one that is not.", "position_wraps",
           lengths=[9, 6], start_pos=[2**16 + 6, 0], block_size=128),
    _entry("strided_cache", "addressing", "Pages lie further apart than their size.", "stride_ignored",
           lengths=[9, 6], start_pos=[6, 0], cache_gap=1536),
    _entry("page_past_4gib", "addressing", "Pages 512 MiB apart, so that a used one lies past 4 GiB.",
           "byte_offset_wraps", lengths=[58], start_pos=[6], cache_gap=2**27 - 4096),
    _entry("page_past_2g_elements", "addressing", "Pages 1 GiB apart, so that a used one lies past 2^31 elements.",
           "element_offset_wraps", lengths=[58], start_pos=[6], cache_gap=2**28 - 4096),
    _entry("pages_past_16_bits", "addressing", "Page ids on both sides of 2^16.", "page_id_in_16_bits",
           **_RESUMED, coff=1, block_size=1, first_page=2**16 - 12),
    _entry("batch_300", "addressing", "More sequences and output rows than 8 bits can count.", "batch_size_in_8_bits",
           lengths=[5, 3, 4] * 100, start_pos=[index % 11 for index in range(300)], grad=True),
    _entry("rows_past_256", "addressing", "seqused, and the row in a page, pass 256.",
           "seqused_in_8_bits page_row_in_8_bits",
           lengths=[300, 290], seqused=[299, 270], start_pos=[0, 402], block_size=512, grad=True),
    _entry("ring_rows_past_256", "addressing", "The same in BSH, with a ring.", "seqused_in_8_bits",
           **BSH, **RING, lengths=[300, 300], seqused=[299, 270], start_pos=[0, 402], block_size=384),
    _entry("bsh_rows_past_256", "addressing", "In BSH with no seqused, the length and the output rows pass 256.",
           **BSH, lengths=[520] * 3, block_size=128),
    _entry("tokens_past_15_bits", "addressing ratio", "More tokens in one sequence than int16 can count.",
           **R128, lengths=[2**15 + 130, 131], start_pos=[0, 5], block_size=1024, grad=True),
    _entry("h4096_short", "tiling", "A hidden size that is not a whole number of 3584-wide tiles.",
           "last_hidden_tile_lost", lengths=[5], hidden=4096, grad=True),
    _entry("h10240_short", "tiling", "The largest hidden size that a device takes.", "last_hidden_tile_lost",
           lengths=[5], hidden=10240),
    _entry("h5120_ring", "tiling", "H=5120 with a ring, as in CANN's tests for Atlas A2/A3.",
           **_RESUMED, **RING, hidden=5120, cmp_ratio=2, coff=1),
    _entry("h7168_short", "tiling", "A hidden size that is not a whole number of 4096-wide copies.",
           "copy_overruns_hidden", lengths=[4], hidden=7168),
    *(_entry(f"d512_r{ratio}", "tiling ratio", "A ratio that splits 512 columns into awkward tiles.",
             "column_tiles_misaligned", lengths=[2 * ratio + 1], head_dim=512, cmp_ratio=ratio, coff=1)
      for ratio in (24, 48, 96, 128)),
    *(_entry(f"groups_{groups}", "tiling", "A group count beside a multiple of 36 cores or of 128-row tiles.",
             catches, lengths=[2 * groups + 1], cmp_ratio=2, block_size=32)
      for groups, catches in {35: "", 37: "core_remainder_dropped", 127: "", 129: "tile_remainder_dropped"}.items()),
    _entry("tokens_36_tiles", "tiling ratio", "36 tiles of 128 tokens, less one token, then two tokens more.",
           "tile_remainder_dropped", lengths=[36 * 128 - 1, 2], start_pos=[0, 15], cmp_ratio=16, coff=1, block_size=64),
    *(_entry(f"ratio_{ratio}", "tiling ratio", "A ratio that does not divide a tile of 128 tokens.",
             "ape_restarts_each_tile",
             lengths=[260, 131], start_pos=[0, ratio + 1], cmp_ratio=ratio, block_size=block_size, grad=True)
      for ratio, block_size in ((3, 5), (127, 365))),
    _entry("two_groups", "arithmetic", "Two whole groups, with every optional input absent.",
           "ape_as_2r_rows ape_dropped ape_twice ape_in_bfloat16 windows_in_io saved_rows_stacked kv_saved_weighted "
           "softmax_sum_dropped last_token_missing overlap_gradient_dropped d_x_without_gate", grad=True),
    _entry("no_ape", "arithmetic", "No ape, as in CANN's compressor_v2.", lengths=[9, 5], start_pos=[0, 7], ape=False),
    _entry("stored_only", "arithmetic", "Three tokens that only reach the cache, where any rounding shows.",
           "projections_in_io cache_in_io partial_sums_in_io", lengths=[3]),
    _entry("r128_one_group", "arithmetic", "A softmax over 128 rows.", "softmax_in_io products_in_io cast_truncates",
           **R128, lengths=[128]),
    _entry("rising_scores", "arithmetic", "Scores rise along the window, so an online softmax keeps rescaling.",
           "online_softmax_drifts", **R128, lengths=[256], data="rising", dtype="float16"),
    _entry("large_scores", "arithmetic", "Scores of ±128 overflow an exp that has no maximum subtracted.",
           "no_maximum_subtracted", lengths=[9, 6], start_pos=[0, 6], data="large_scores", grad=True),
    *(_entry(f"normal_{short}", "arithmetic", "Normal data, which uses every mantissa bit.", catches,
             dtype=dtype, lengths=[21, 10], start_pos=[0, 5], data="normal", grad=True)
      for (short, dtype), catches in zip(DTYPES.items(), ("ape_by_offset", "float16_through_bfloat16"), strict=True)),
    _entry("spread_scores", "range", "Scores lie hundreds apart within one window.", "minimum_subtracted",
           **_RESUMED, data="spread_scores", grad=True),
    *(_entry(f"{name}_{size}", "range", f"{what} far {side} float16's range{also}.", catches,
             **_RESUMED, grad=True, **{field: exponent})
      for size, side, exponent in (("huge", "above", 30), ("tiny", "below", -30))
      for name, field, what, also, catches in (
          ("x", "x_exp", "x and the weights' gradients are", ", and the weights and d_x on its other side",
           "inputs_through_float16"),
          ("kv", "kv_exp", "kv, its history, the pooled row and d_ape are", "", "history_through_float16"),
          ("grad", "grad_exp", "d_cmp_kv and every gradient are", "", "gradients_through_float16"))),
    _entry("weights_tiny", "range", "Scores lie tens apart, so that softmax weights fall far below float16's range.",
           **_RESUMED, score_exp=4, grad=True),
    _entry("scores_huge", "range", "The scores and ape are far above float16's range.", **_RESUMED, score_exp=20),
    _entry("scores_tiny", "range", "The scores and ape are far below float16's range.", **_RESUMED, score_exp=-30),
    _entry("verify_step", "launch", "A ragged verify step, which finishes more than T/r groups.", "rows_for_t_over_r",
           lengths=[2, 1, 3, 8, 1, 2, 5, 1, 2, 3, 1, 6], start_pos=[7, 3, 14, 21, 11, 35, 19, 8, 43, 6, 63, 26]),
    _entry("same_shapes", "launch", "The first of five cases with the same shapes, for kernels with a launch plan.",
           **_SAME_SHAPES),
    _entry("same_shapes_strided", "launch", "The same with another stride.", **_SAME_SHAPES, cache_gap=1024),
    _entry("same_shapes_fp16", "launch", "The same with another dtype.", **_SAME_SHAPES, dtype="float16"),
    _entry("same_shapes_ring", "launch", "The same with another cache mode.", **_SAME_SHAPES, **RING),
    _entry("same_shapes_moved", "launch", "The same with other lengths and positions.",
           lengths=[4, 11], start_pos=[0, 3], block_size=16),
    *(_entry(f"train_packed_{short}", "backward training", "Packed documents, as training kernels take them.",
             "overlap_crosses_sequences", dtype=dtype, lengths=[17, 3, 8, 1, 30], grad=True)
      for short, dtype in DTYPES.items()),
    _entry("train_aligned", "backward training", "The same, with lengths that the ratio divides and normal data.",
           lengths=[16, 4, 12], data="normal", grad=True),
    _entry("train_no_ape", "backward training", "The same without ape, where d_ape need not come back.",
           lengths=[9, 6], ape=False, grad=True),
    _entry("unused_gradient_rows", "backward", "Tokens in no finished window must get a d_x of zero.",
           "gradient_rows_unwritten row_gradients_truncated", lengths=[9, 3], spare_tokens=4, grad=True),
    _entry("no_group_backward", "backward", "No group finishes, so all four gradients are zero.",
           "gradient_rows_unwritten", **BSH, **R128, lengths=[127], grad=True),
    _entry("nan_unused_th", "nan", "NaN in every unused token and unread cache row.", "mask_multiplies",
           lengths=[6, 8, 7], seqused=[2, 5, 7], start_pos=[6, 0, 0], spare_tokens=3, nan_unused=True),
    _entry("nan_unused_bsh_ring", "nan", "The same for BSH and a ring.", "mask_multiplies",
           **BSH, **RING, lengths=[9, 9, 9], seqused=[3, 0, 9], start_pos=[6, 5, 0], nan_unused=True),
]

_SERVING = [
    _entry("serve_prefill_decode", "serving", "A prefill, then a token at a time.", "history_ignored",
           calls=_PREFILL_DECODE),
    _entry("serve_c128a", "serving", "The same at ratio 128, with one call across a group's end.",
           "call_stays_in_group", **R128, calls=_chunks(126, 1, 2, 126, 1), block_size=32),
    _entry("serve_aligned_chunks", "serving", "The previous group comes from the call before.",
           "previous_group_not_read", calls=_chunks(4, 4)),
    _entry("serve_resume", "serving", "The first group is finished by the second call.", "history_ignored",
           calls=_chunks(2, 6)),
    _entry("serve_unaligned_chunks", "serving", "Chunked prefill, cut inside groups.", "call_stays_in_group",
           calls=_chunks(3, 2, 3, 13, 6, 1)),
    _entry("serve_normal_chunks", "serving", "Chunked prefill on normal data, where history carries its own error.",
           "ape_by_offset", calls=_chunks(7, 10, 1, 6), data="normal", dtype="float16"),
    _entry("serve_continuous", "serving", "Sequences join, idle and leave, and their pages are reused dirty.",
           "dirty_page_read", calls=_CONTINUOUS, block_size=4),
    _entry("serve_continuous_ring", "serving", "The same in BSH, with rings that are reused dirty.",
           "dirty_page_read", **BSH, **RING, calls=_CONTINUOUS),
    _entry("serve_shared_prefix", "serving", "Three sequences resume on the same read-only pages.",
           "previous_group_not_read", calls="0:0+16,1:0+16,2:0+16/0:16+5,1:16+4,2:16+1/0:21+3,2:17+3",
           shared_prefix=16),
    _entry("serve_rollback", "serving", "Rejected drafts: a call resumes before the last one's end.",
           "only_last_groups_stored", calls=_in_turn((0, 3), (3, 5), (4, 4))),
    _entry("serve_rollback_long", "serving", "The same, after a call of more than four drafts.",
           "only_four_drafts_stored", calls=_in_turn((0, 2), (2, 6), (3, 1))),
    _entry("serve_speculative", "serving", "Speculative decoding with five drafts, and every accepted length.",
           "only_last_groups_stored only_four_drafts_stored", calls=_speculative(5)),
    _entry("serve_ring_overwrite", "serving", "A call longer than the ring's free rows.", "store_before_read",
           **RING, calls=_chunks(1, 8, 7, 8)),
    _entry("serve_ring_wraps", "serving", "A ring of seven rows wraps ten times.", "store_before_read",
           **RING, block_size=7, calls=_chunks(*[1, 2, 3, 5, 7] * 4)),
]

_LAST: dict[str, Any] = {"cache_mode": 2, "ring_policy": "last"}
_V2: dict[str, Any] = {**_LAST, "coff": 1, "ape": False, "hidden": 5120}
_RING_LAST = [
    _entry("ring_last_prefill", "ring_last", "A call longer than the ring, which must keep its last positions.",
           "ring_stores_needed_only", **_LAST, lengths=[27, 6], start_pos=[0, 7], block_size=12),
    _entry("ring_last_rollback", "ring_last serving", "A rejected draft resumes on rows that the ring still holds.",
           "ring_stores_needed_only", **_LAST, calls=_in_turn((0, 7), (7, 6), (9, 3)), block_size=9),
    _entry("ring_last_speculative", "ring_last serving", "Five drafts and every accepted length, on the smallest ring.",
           "ring_stores_needed_only", **_LAST, calls=_speculative(5), block_size=12),
    _entry("ring_last_speculative_r128", "ring_last serving", "The same at ratio 128, around a group's end.",
           "ring_stores_needed_only", **_LAST, **R128, calls=_speculative(5, prefill=123, ratio=128), block_size=132),
    _entry("v2_prefill", "v2 ring_last", "CANN's CompressorV2 in prefill: no ape, no overlap, always a ring.",
           **_V2, cmp_ratio=2, head_dim=512, lengths=[21, 10], start_pos=[0, 5], block_size=32),
    _entry("v2_decode", "v2 ring_last", "CompressorV2 in decode, with a strided cache.",
           **_V2, **_DECODE, cmp_ratio=2, head_dim=512, block_size=4, cache_gap=1024),
    _entry("v2_ragged_fp16", "v2 ring_last", "CompressorV2 in BSH and float16, at ratio 128.", **_V2, **BSH,
           dtype="float16", cmp_ratio=128, lengths=[130, 130], seqused=[130, 9], start_pos=[0, 250], block_size=257),
]

_PROJECTED = [
    _entry("projected_f32", "projected", "Starts from float32 projections.", "history_in_d_ape",
           **_RESUMED, entry="projected", grad=True),
    _entry("projected_io", "projected", "Starts from projections in io.", "ape_in_bfloat16",
           **_RESUMED, entry="projected_io", grad=True),
    _entry("hifloat8_prefill", "hifloat8", "CANN's QuantCompressor: HiFloat8 x and weights, with their descales.",
           "descales_swapped", **_RESUMED, entry="hifloat8", head_dim=512, hidden=4096),
    _entry("hifloat8_decode_ring", "hifloat8", "QuantCompressor in decode, in BSH with a ring.", "descales_swapped",
           **_DECODE, **BSH, **RING, entry="hifloat8"),
    _entry("hifloat8_r128", "hifloat8", "QuantCompressor at ratio 128, over several calls.",
           **R128, calls=_chunks(126, 3, 127), entry="hifloat8"),
]

_ROPE: dict[str, Any] = {"exit": "rope"}
_EDGE_ROWS: dict[str, Any] = {"lengths": [52], "data": "edge_rows"}
_NORM_AND_ROPE = [
    _entry("rope_half_split", "rope", "Ends after norm and RoPE, pairing column i with i + 32.",
           "rope_wrong_pairs rope_skipped", **_RESUMED, **_ROPE, rotary_mode=1),
    _entry("rope_interleaved", "rope", "Ends after norm and RoPE as the model has them.",
           "rope_wrong_pairs rope_angle_from_row rope_at_group_index rope_at_last_position norm_weight_dropped "
           "norm_weight_plus_one norm_weight_held_as_offset", **_RESUMED, **_ROPE),
    _entry("rope_c4a", "rope", "The same at D=512, far enough out for YaRN to matter.",
           "rope_without_yarn rope_tables_in_io rope_in_io",
           **_ROPE, **SHAPES["c4a"], lengths=[37, 22], start_pos=[0, 902]),
    _entry("rope_c128a", "rope", "The same at ratio 128.", "rope_without_yarn rope_at_group_index",
           **_ROPE, **SHAPES["c128a"], lengths=[259, 131], start_pos=[0, 381]),
    _entry("rope_fp16", "rope", "The same in float16 and BSH.", "rope_tables_in_io",
           **_ROPE, **BSH, dtype="float16", lengths=[22, 22], seqused=[22, 15], start_pos=[0, 301]),
    _entry("rope_decode", "rope", "A decode step, with NaN in the tables' padding rows.", "rope_angle_from_row",
           **_ROPE, **_DECODE, nan_unused=True),
    _entry("rope_far_positions", "rope", "Positions on both sides of 2^16.", "rope_without_yarn",
           **_ROPE, lengths=[24], start_pos=[2**16 - 10], block_size=128),
    _entry("rope_serving", "rope serving", "Sequences join, idle and leave.", "rope_angle_from_row",
           **_ROPE, calls=_CONTINUOUS, block_size=4),
    _entry("rope_tiny_rows", "rope", "Pooled rows near 1e-3, where norm_eps matters.",
           "norm_eps_dropped norm_eps_1e_5 norm_eps_outside_root", **_RESUMED, **_ROPE, kv_exp=-10),
    _entry("rope_huge_rows", "rope", "Pooled rows whose squares are far above float16's range.",
           **_RESUMED, **_ROPE, kv_exp=20),
    _entry("rope_zero_rows", "rope", "Rows of zeros, and rows far below norm_eps.", "norm_eps_dropped",
           **_EDGE_ROWS, **_ROPE),
    _entry("rope_other_eps", "rope", "V4.1's norm_eps of 1e-20, on rows near 1e-6.", "norm_eps_default",
           **_RESUMED, **_ROPE, kv_exp=-20, norm_eps=1e-20),
    _entry("projected_rope", "projected rope", "Starts from projections and ends after RoPE.", "rope_skipped",
           **_RESUMED, **_ROPE, entry="projected"),
]
# fmt: on


def _quantized() -> Iterator[Entry]:
    c4li = SHAPES["c4li"]
    formats: dict[str, dict[str, Any]] = {
        "fp8_584": MODELS["c4a"],
        "fp8_132": c4li | {"kv_page_align": 576},
        "fp8_132_linear": c4li | {"hadamard": True},
        "mxfp4_68": c4li | {"hadamard": True},
        "mxfp4_68_floor": c4li,
        "nvfp4_288": MODELS["v41"],
        "mxfp8_528": MODELS["v41"],
        "bf16": SHAPES["c4a"],
    }
    alone = {"entry": "projected", "cmp_ratio": 1, "coff": 1, "ape": False, "norm": False, "rope_head_dim": 0}
    # fmt: off
    scenarios: dict[str, tuple[str, dict[str, Any]]] = {
        "prefill": ("a prefill over several pages", {"lengths": [45, 22], "start_pos": [0, 902]}),
        "decode": ("a decode step, with some slots of −1", _DECODE | {"kv_skips": True}),
        "calls": ("several calls, which carry the byte cache", {"calls": _PREFILL_DECODE}),
        "edges": ("rows that are zero, under the floor, saturating or with one outlier, only quantised and stored",
                  _EDGE_ROWS | alone | {"hadamard": False, "lengths": [24]}),
    }
    ranges: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {
        ("fp8_584", "huge"): ("RoPE on values far above float16's range", alone | {"rope_head_dim": 64, "kv_exp": 30}),
        ("fp8_132_linear", "huge"): ("values and scales far above float16's range", alone | {"kv_exp": 30}),
        ("mxfp4_68_floor", "tiny"): ("values far below float16's range", alone | {"hadamard": True, "kv_exp": -30}),
        ("fp8_584", "slot_0"): ("a sequence on page 0, so that slot 0 is used", {"lengths": [21], "pages": "page0"}),
        ("fp8_132", "far_slots"): ("slots past 2^16, and rows in a page past 256",
                                   {"lengths": [1100], "kv_page_rows": 512, "first_page": 128}),
    }
    catches = {
        "fp8_584_prefill": "scale_floored scale_doubled scale_bias_126 codes_truncated page_stride_unpadded "
                           "scales_in_first_slot pages_taken_as_interleaved rope_at_last_position",
        "fp8_584_decode": "skipped_slot_clamped skipped_slot_wraps",
        "fp8_132_edges": "floor_dropped",
        "mxfp4_68_prefill": "hadamard_dropped hadamard_unscaled nibbles_swapped",
    }
    # fmt: on

    def quantized(name: str, purpose: str, **fields: Any) -> Entry:
        tags = "quantized serving" if "calls" in fields else "quantized"
        return _entry(name, tags, purpose, catches.get(name, ""), exit="quantized", **fields)

    in_every_format = {(name, scenario): each for name in formats for scenario, each in scenarios.items()}
    for (name, scenario), (what, fields) in (in_every_format | ranges).items():
        yield quantized(f"{name}_{scenario}", f"{name}: {what}.", **formats[name] | fields | {"kv_format": name})
    for name in ("nvfp4_288", "mxfp8_528"):
        fields = formats[name] | _RESUMED | {"kv_format": name, "kv_layout": "interleaved", "kv_page_align": 512}
        yield quantized(f"{name}_interleaved", f"{name}: each row's scales follow its data.", **fields)
    fields = MODELS["c128a"] | {"lengths": [390, 131], "start_pos": [0, 381], "kv_page_rows": 2}
    yield quantized("fp8_584_c128a", "fp8_584 at ratio 128, with two rows in a page.", **fields)
    fields = MODELS["c4a"] | _EDGE_ROWS | {"kv_page_rows": 64}
    yield quantized("fp8_584_zero_rows", "fp8_584: zero and tiny rows through the norm, in pages of 64.", **fields)
    fields = MODELS["v41"] | _RESUMED | {"cmp_ratio": 1, "kv_format": "mxfp8_528"}
    yield quantized("mxfp8_528_r1", "V4.1 at ratio 1, where a row is one token's kv.", **fields)


# Chosen to catch the most mutants of benchmarks/mutants.py, and the most known faults.
# fmt: off
SMOKE = {
    "bsh_bf16_coff2_linear_grad", "th_fp16_coff2_ring_grad", "c128a_decode_h4096", "idle_many", "ring_smallest",
    "unallocated_pages", "far_positions", "page_past_4gib", "rows_past_256", "bsh_rows_past_256", "batch_300",
    "ratio_3", "normal_fp16", "weights_tiny", "scores_huge", "scores_tiny", "x_huge", "x_tiny", "kv_huge", "kv_tiny",
    "grad_huge", "grad_tiny", "rope_half_split", "rope_other_eps",
}
# fmt: on
_FAMILIES = (
    _cann(),
    _combinations(),
    _models(),
    _past_16_bit_counts(),
    _EDGES,
    _SERVING,
    _RING_LAST,
    _PROJECTED,
    _NORM_AND_ROPE,
    _quantized(),
)
CATALOGUE = {
    entry.name: replace(entry, tags=("smoke", *entry.tags)) if entry.name in SMOKE else entry
    for family in _FAMILIES
    for entry in family
}
TAGS = tuple(sorted({tag for entry in CATALOGUE.values() for tag in entry.tags}))
