"""The named cases. Each says what it is for, and which known faults it must catch."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any
from zlib import crc32

from ..errors import InputError, unknown
from ..names import choose, words
from .fields import Case

# Outside the default set: the big cases, and those that need a kernel with other boundaries.
OPT_IN_TAGS = frozenset({"large", "projected", "rope"})
TARGETS = ("950", "a3")


@dataclass(frozen=True)
class Entry:
    name: str
    tags: tuple[str, ...]
    purpose: str
    catches: tuple[str, ...]
    case: Case


def _entry(name: str, tags: str, purpose: str, catches: str = "", **fields: Any) -> Entry:
    typed: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    if "calls" in typed:
        typed["lengths"] = ()
    return Entry(name, tuple(tags.split()), purpose, tuple(catches.split()), Case(**typed))


SHAPES: dict[str, dict[str, Any]] = {
    "c4a": {"cmp_ratio": 4, "coff": 2, "head_dim": 512},
    "c4li": {"cmp_ratio": 4, "coff": 2, "head_dim": 128},
    "c128a": {"cmp_ratio": 128, "coff": 1, "head_dim": 512},
}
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
    for (name, shape), hidden in product(SHAPES.items(), (4096, 7168)):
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
    for name, shape in SHAPES.items():
        purpose = f"The model's {name} shape in a training step of 8192 tokens."
        yield _entry(f"{name}_8192", "large", purpose, lengths=[4096, 3000, 1096], hidden=4096, grad=True, **shape)
    yield _entry(
        "c4a_decode_256",
        "large",
        "A decode step of 256 sequences.",
        lengths=[1] * 256,
        start_pos=list(range(100, 356)),
        hidden=7168,
        **SHAPES["c4a"],
    )


def _in_turn(*calls: tuple[int, int]) -> str:
    """Calls of one sequence, as (start, count)."""
    return "/".join(f"0:{start}+{count}" for start, count in calls)


def _chunks(*counts: int) -> str:
    return _in_turn(*((sum(counts[:index]), count) for index, count in enumerate(counts)))


def _speculative(drafts: int) -> str:
    """Sends 1 + `drafts` tokens a call, and keeps 1, 2, ... of them."""
    calls, start = [(0, 6)], 6
    for kept in range(1, drafts + 2):
        calls.append((start, drafts + 1))
        start += kept
    return _in_turn(*calls, (start, 4 - start % 4))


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
           "overlap_crosses_sequences", lengths=[3, 5]),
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
    _entry("strided_cache", "addressing", "Pages lie further apart than their size.", "stride_ignored",
           lengths=[9, 6], start_pos=[6, 0], cache_gap=1536),
    _entry("page_past_4gib", "addressing", "Pages 512 MiB apart, so that a used one lies past 4 GiB.",
           "byte_offset_wraps", lengths=[58], start_pos=[6], cache_gap=2**27 - 4096),
    _entry("h7168_short", "tiling", "A hidden size that is not a whole number of 4096-wide copies.",
           "copy_overruns_hidden", lengths=[4], hidden=7168),
    *(_entry(f"d512_r{ratio}", "tiling", "A ratio that splits 512 columns into awkward tiles.",
             "column_tiles_misaligned", lengths=[2 * ratio + 1], head_dim=512, cmp_ratio=ratio, coff=1)
      for ratio in (24, 48, 96, 128)),
    *(_entry(f"groups_{groups}", "tiling", "A group count beside a multiple of 36 cores or of 128-row tiles.",
             catches, lengths=[2 * groups + 1], cmp_ratio=2, block_size=32)
      for groups, catches in {35: "", 37: "core_remainder_dropped", 127: "", 129: "tile_remainder_dropped"}.items()),
    _entry("tokens_36_tiles", "tiling", "36 tiles of 128 tokens, less one token, then two tokens more.",
           "tile_remainder_dropped", lengths=[36 * 128 - 1, 2], start_pos=[0, 15], cmp_ratio=16, coff=1, block_size=64),
    *(_entry(f"ratio_{ratio}", "tiling", "A ratio that does not divide a tile of 128 tokens.", "ape_restarts_each_tile",
             lengths=[260, 131], start_pos=[0, ratio + 1], cmp_ratio=ratio, block_size=block_size, grad=True)
      for ratio, block_size in ((3, 5), (127, 365))),
    _entry("two_groups", "arithmetic", "Two whole groups, with every optional input absent.",
           "ape_as_2r_rows ape_dropped ape_twice ape_in_bfloat16 saved_rows_stacked kv_saved_weighted "
           "softmax_sum_dropped last_token_missing overlap_gradient_dropped d_x_without_gate", grad=True),
    _entry("no_ape", "arithmetic", "No ape, as in CANN's compressor_v2.", lengths=[9, 5], start_pos=[0, 7], ape=False),
    _entry("stored_only", "arithmetic", "Three tokens that only reach the cache, where any rounding shows.",
           "projections_in_io cache_in_io partial_sums_in_io", lengths=[3]),
    _entry("r128_one_group", "arithmetic", "A softmax over 128 rows.", "softmax_in_io cast_truncates",
           **R128, lengths=[128]),
    _entry("rising_scores", "arithmetic", "Scores rise along the window, so an online softmax keeps rescaling.",
           "online_softmax_drifts", **R128, lengths=[256], data="rising", dtype="float16"),
    _entry("large_scores", "arithmetic", "Scores of ±128 overflow an exp that has no maximum subtracted.",
           "no_maximum_subtracted", lengths=[9, 6], start_pos=[0, 6], data="large_scores", grad=True),
    *(_entry(f"normal_{short}", "arithmetic", "Normal data, which uses every mantissa bit.", catches,
             dtype=dtype, lengths=[21, 10], start_pos=[0, 5], data="normal", grad=True)
      for (short, dtype), catches in zip(DTYPES.items(), ("ape_by_offset", "float16_through_bfloat16"), strict=True)),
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
           calls="0:0+10,1:0+6/" + "/".join(f"0:{10 + done}+1,1:{6 + done}+1" for done in range(6))),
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

_RESUMED: dict[str, Any] = {"lengths": [13, 10], "start_pos": [0, 6]}
_BOUNDARIES = [
    _entry("projected_f32", "projected", "Starts from float32 projections.", "history_in_d_ape",
           **_RESUMED, entry="projected", grad=True),
    _entry("projected_io", "projected", "Starts from projections in io.", "ape_in_bfloat16",
           **_RESUMED, entry="projected_io", grad=True),
    _entry("rope_half_split", "rope", "Ends after norm and RoPE, pairing column i with i + 32.",
           "rope_wrong_pairs rope_skipped", **_RESUMED, exit="rope"),
    _entry("rope_interleaved", "rope", "Ends after norm and RoPE as the model has them.",
           "rope_wrong_pairs rope_angle_from_row norm_weight_dropped", **_RESUMED, exit="rope", rotary_mode=2),
    _entry("projected_rope", "projected rope", "Starts from projections and ends after RoPE.", "rope_skipped",
           **_RESUMED, entry="projected", exit="rope", rotary_mode=2),
]
# fmt: on

# Chosen from the table of `compressor-ref faults`, to catch the most.
SMOKE = frozenset(
    words(
        "bsh_bf16_coff2_linear_grad th_fp16_coff2_ring_grad c128a_decode_h7168 idle_many idle_batch ring_smallest "
        "unallocated_pages far_positions page_past_4gib ratio_3 large_scores normal_fp16"
    )
)
CATALOGUE = {
    entry.name: replace(entry, tags=("smoke", *entry.tags)) if entry.name in SMOKE else entry
    for entry in (*_cann(), *_combinations(), *_models(), *_EDGES, *_SERVING, *_BOUNDARIES)
}
TAGS = tuple(sorted({tag for entry in CATALOGUE.values() for tag in entry.tags}))


def find(name: str) -> Entry:
    return CATALOGUE[choose("case", name, CATALOGUE)]


def select(
    patterns: Sequence[str] = (),
    tags: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    target: str | None = None,
    skipped_by_default: Iterable[str] = OPT_IN_TAGS,
) -> list[Entry]:
    """The cases that match any pattern and any tag. With neither, the default set."""
    wanted, unwanted = ({choose("tag", tag, TAGS) for tag in words(typed)} for typed in (tags, exclude))
    names = {name for typed in patterns for pattern in typed.split(",") for name in _matching(pattern)}
    if not names and not wanted:
        unwanted |= set(skipped_by_default)
    chosen = [
        entry
        for entry in CATALOGUE.values()
        if (not names or entry.name in names)
        and (not wanted or wanted & set(entry.tags))
        and not unwanted & set(entry.tags)
        and (target is None or entry.case.runs_on(choose("target", str(target), TARGETS)))
    ]
    if not chosen:
        raise InputError("no case matches all of the names, tags and target given")
    return chosen


def _matching(pattern: str) -> list[str]:
    names = [name for name in CATALOGUE if fnmatchcase(name, pattern.strip().lower().replace("-", "_"))]
    if not names:
        raise unknown("case", pattern, CATALOGUE)
    return names


def variant_name(entry: Entry, case: Case) -> str:
    """The entry's name, and a short hash if the case differs from it."""
    changes = " ".join(case.differences(entry.case))
    return f"{entry.name}-{crc32(changes.encode()):08x}" if changes else entry.name


def reproducer(command: Sequence[str], name: str, case: Case) -> str:
    """A command line for exactly this case, whatever its name.

    >>> reproducer(["gen"], "drawn", Case(lengths=(3, 5), grad=True))
    'compressor-ref gen --case two_groups --set lengths=3,5'
    """
    base = CATALOGUE.get(name.partition("-")[0], CATALOGUE["two_groups"])
    settings = [word for change in case.differences(base.case) for word in ("--set", change)]
    return shlex.join(["compressor-ref", *command, "--case", base.name, *settings])
