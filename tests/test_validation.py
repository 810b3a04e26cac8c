"""Every rule that an input can break gets a clear error, before anything is written."""

import numpy as np
import pytest
from support.helpers import BACKWARD_INPUTS, forward

import compressor_ref as cr


def small(**fields):
    fields = {"lengths": [6, 5], "start_pos": [0, 6], "hidden": 3, "head_dim": 2, "block_size": 4} | fields
    inputs = cr.generate("two_groups", **fields).inputs
    if inputs["cache_mode"] == 1:
        inputs["state_block_table"] = np.array([[1, 2, 0], [3, 4, 5]])
    return inputs


def as_dtype(dtype):
    return lambda values: values.astype(dtype)


BROKEN = [
    ("x", lambda x: x[0], r"x has shape \[3\], but must be \[T, H\] or \[B, S, H\]"),
    ("x", as_dtype(int), "x has dtype int64"),
    ("x", lambda x: x.tolist(), "x is a list, but must be a NumPy array"),
    ("x", lambda x: x[None], "cu_seqlens is given, but must be None"),
    ("wkv", lambda w: w.T, r"wkv has shape \[3, 4\], but must be \[C, 3\]"),
    ("wkv", as_dtype(np.float16), "wkv has dtype float16, but must be bfloat16"),
    ("wgate", lambda w: w[:2], r"wgate has shape \[2, 3\], but must be \[4, 3\]"),
    ("wgate", None, "wgate is missing"),
    ("ape", lambda ape: ape.reshape(8, 2), r"ape has shape \[8, 2\], but must be \[4, 4\]"),
    ("ape", as_dtype(np.float16), "ape has dtype float16, but must be float32"),
    ("state_cache", lambda cache: cache[..., :4], r"must be \[pages, block_size, 8\]"),
    ("state_cache", as_dtype(np.float64), "state_cache has dtype float64, but must be float32"),
    ("state_cache", lambda cache: cache[:, :0], "block_size 0"),
    ("state_cache", None, r"sequence 1 starts at position 6 and needs positions 0\.\.5"),
    ("cmp_ratio", 0, "cmp_ratio is 0, but must be an integer from 1"),
    ("cmp_ratio", 4.0, "cmp_ratio is 4.0"),
    ("coff", 3, "coff is 3, but must be 1 or 2"),
    ("coff", True, "coff is True"),
    ("cache_mode", 0, "cache_mode is 0, but must be 1 or 2"),
    ("cache_mode", 2, r"must be \[2\] \(cache_mode=2\)"),
    ("ring_policy", "first", "unknown ring_policy"),
    ("cu_seqlens", None, "cu_seqlens is None, but is required"),
    ("cu_seqlens", [], "must start at 0"),
    ("cu_seqlens", [1, 6, 11], "must start at 0"),
    ("cu_seqlens", [0, 7, 6], r"cu_seqlens\[2\] is 6, after 7"),
    ("cu_seqlens", [0, 6, 12], "ends at 12, but must end at or below T = 11"),
    ("cu_seqlens", [0.0, 6.0, 11.0], "must hold integers"),
    ("seqused", [6, 6], r"seqused\[1\] is 6, but must be from 0 to the sequence's length, 5"),
    ("seqused", [-1, 0], r"seqused\[0\] is -1"),
    ("seqused", [6], r"seqused has shape \[1\], but must be \[2\]"),
    ("start_pos", [0, -4], r"start_pos\[1\] is -4"),
    ("start_pos", 3, r"start_pos has shape \[\]"),
    ("state_block_table", None, "state_block_table is None"),
    ("state_block_table", [1, 2], r"must be \[2, n\] \(cache_mode=1\)"),
    ("state_block_table", [[1, 2], [3]], "rows of different lengths"),
    ("state_block_table", [[1, 2], [3, 4]], "has 2 columns, but sequence 1, position 8 needs column 2"),
    ("state_block_table", [[1, 2, 0], [3, 4, 99]], "page 99 for sequence 1, position 8, but state_cache has 7 pages"),
    ("state_block_table", [[1, 2, 0], [-1, 4, 5]], "page -1 for sequence 1, position 0"),
    (
        "state_block_table",
        [[1, 1, 0], [3, 4, 5]],
        "position 0 in page 1, row 0, which also stores sequence 0, position 4",
    ),
    ("state_block_table", [[1, 2, 0], [1, 4, 5]], "sequence 0, position 0 in .* is read for sequence 1, position 0"),
]


@pytest.mark.parametrize(("name", "change", "message"), BROKEN)
def test_a_broken_rule(name, change, message):
    inputs = small()
    inputs[name] = change(inputs[name]) if callable(change) else change
    before = np.copy(inputs["state_cache"])
    with pytest.raises(ValueError, match=message):
        forward(inputs, inplace=True)
    np.testing.assert_array_equal(inputs["state_cache"], before)


def test_an_odd_width_cannot_overlap():
    inputs = small()
    with pytest.raises(ValueError, match="C = 3, which must be coff·D"):
        forward(inputs, wkv=inputs["wkv"][:3], wgate=inputs["wgate"][:3])


def test_a_ring_must_hold_a_windows_history():
    with pytest.raises(ValueError, match="a ring needs at least coff·cmp_ratio - 1 = 7"):
        forward(small(), cache_mode=2, state_block_table=[1, 2])


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="startpos"):
        forward(small(), startpos=[0, 0])


def test_two_sequences_cannot_share_a_ring():
    with pytest.raises(ValueError, match="also stores"):
        forward(small(cache_mode=2, block_size=7), state_block_table=[1, 1])


def test_a_read_only_cache_is_refused_in_place():
    inputs = small()
    inputs["state_cache"].flags.writeable = False
    assert forward(inputs).valid_rows.sum() == 2
    with pytest.raises(ValueError, match="read-only"):
        forward(inputs, inplace=True)


def test_sequences_may_share_pages_that_they_only_read_and_unused_entries_may_hold_anything():
    inputs = small(start_pos=[4, 4], lengths=[4, 4])
    inputs["x"][4:] = inputs["x"][:4]
    out = forward(inputs, state_block_table=[[1, 2, -1], [1, 3, 999]])
    np.testing.assert_array_equal(out.cmp_kv[0], out.cmp_kv[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("d_cmp_kv", lambda values: values[:2], r"d_cmp_kv has shape \[2, 2\], but must be \[4, 2\]"),
        ("d_cmp_kv", as_dtype(np.float32), "d_cmp_kv has dtype float32, but must be bfloat16"),
        ("d_cmp_kv", lambda _: None, "d_cmp_kv is missing"),
        ("softmax_score", lambda _: None, "softmax_score is missing"),
        ("kv", lambda values: values[:, :4], r"kv has shape \[4, 4, 2\], but must be \[4, 8, 2\]"),
        ("kv", as_dtype(np.float16), "kv has dtype float16"),
    ],
)
def test_a_broken_rule_of_the_backward(name, change, message):
    inputs = small()
    out = forward(inputs, grad_enabled=True)
    arguments = {key: inputs[key] for key in BACKWARD_INPUTS} | {"softmax_score": out.softmax_score, "kv": out.kv}
    with pytest.raises(ValueError, match=message):
        cr.compressor_grad(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_head_dim": 4}, "rope_head_dim is 4, but must be even and at most D = 2"),
        ({"rope_head_dim": 1}, "must be even"),
        ({"rotary_mode": 0}, "rotary_mode is 0"),
        ({"norm_eps": -1.0}, "norm_eps is -1.0"),
        ({"rope_sin": None}, "rope_sin is missing"),
        ({"norm_weight": np.ones(3, np.float32)}, r"norm_weight has shape \[3\], but must be \[2\]"),
        ({"kv_proj": np.ones((11, 4), np.float32)}, "both given"),
    ],
)
def test_a_broken_rule_of_rope(changes, message):
    inputs = small(exit="rope", rope_head_dim=2)
    del inputs["d_cmp_kv"]
    with pytest.raises(ValueError, match=message):
        cr.compressor_rope(**inputs | changes)
