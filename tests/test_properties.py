"""What must hold on any edge batch."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import BACKWARD_INPUTS, everything, forward, in_float64

import compressor_ref as cr
from compressor_ref.goldens.make import golden_of
from compressor_ref.testing import edge_cases, serving_cases


def inputs_of(case):
    case = case.changed({"x_exp": 0, "kv_exp": 0, "grad_exp": 0})  # so that one tolerance serves
    return in_float64(golden_of(case, "drawn").inputs)


def same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-12)


def pooled(out):
    return out.cmp_kv[out.valid_rows]


def sequences(case, inputs):
    """Each sequence's used tokens and positions."""
    x, firsts = inputs["x"].reshape(-1, case.hidden), np.cumsum([0, *case.lengths])
    return [(x[first : first + len(each)], each) for first, each in zip(firsts, case.steps[0].positions, strict=False)]


def alone(inputs, index, tokens, start, cache):
    table = inputs["state_block_table"][index : index + 1]
    changes = {"cu_seqlens": None, "seqused": None, "start_pos": [start], "state_block_table": table}
    return forward(inputs, x=tokens[None], state_cache=cache, **changes)


@given(edge_cases(None))
def test_a_batch_equals_its_sequences_run_alone(case):
    inputs = inputs_of(case)
    whole, cache, rows = forward(inputs), inputs["state_cache"], [np.zeros((0, case.head_dim))]
    for index, (tokens, positions) in enumerate(sequences(case, inputs)):
        out = alone(inputs, index, tokens, positions.start, cache)
        cache = out.state_cache_out
        rows.append(pooled(out))
    same(np.concatenate(rows), pooled(whole))
    same(cache, whole.state_cache_out)


@given(edge_cases(None, pages="needed"), st.data())
def test_any_split_into_calls_equals_one_call(case, data):
    inputs = inputs_of(case)
    whole, cache, rows = forward(inputs), inputs["state_cache"], [np.zeros((0, case.head_dim))]
    for index, (tokens, positions) in enumerate(sequences(case, inputs)):
        cuts = sorted(data.draw(st.lists(st.integers(0, len(tokens)), max_size=4)))
        for first, stop in pairwise([0, *cuts, len(tokens)]):
            out = alone(inputs, index, tokens[first:stop], positions.start + first, cache)
            cache = out.state_cache_out
            rows.append(pooled(out))
    same(np.concatenate(rows), pooled(whole))
    if case.cache_mode == 1:
        same(cache, whole.state_cache_out)


@given(edge_cases(None, layout="BSH", grad=True))
def test_th_equals_bsh(case):
    inputs = inputs_of(case)
    bsh, (batch, length, hidden) = everything(inputs), inputs["x"].shape
    packed = inputs | {"x": inputs["x"].reshape(-1, hidden), "cu_seqlens": np.arange(batch + 1) * length}
    valid = forward(packed).valid_rows
    packed["d_cmp_kv"] = np.zeros((len(valid), case.head_dim))
    packed["d_cmp_kv"][valid] = inputs["d_cmp_kv"][bsh["valid_rows"]]
    th = everything(packed)
    for name in ("cmp_kv", "softmax_score", "kv"):
        same(th[name][valid], bsh[name][bsh["valid_rows"]])
    for name in ("state_cache_out", "d_x", "d_wkv", "d_wgate", "d_ape"):
        same(th[name].ravel(), bsh[name].ravel())


@given(serving_cases(None, cache_mode=2))
def test_a_ring_equals_a_linear_cache(case):
    ring, linear = (golden_of(case.changed({"cache_mode": mode}), "drawn") for mode in (2, 1))
    for one, other in zip(ring.expected, linear.expected, strict=True):
        np.testing.assert_array_equal(one.values["cmp_kv"], other.values["cmp_kv"])


@given(serving_cases(None, layout="TH", data="exact"))
def test_a_scenario_equals_each_sequence_in_one_call(case):
    """So no page is freed while a later call, even one that goes back, still reads it."""
    golden, kept, rows = golden_of(case, "drawn"), {}, {}
    for step, call, expected in zip(case.steps, golden.calls, golden.expected, strict=True):
        for sequence, s in zip(step.sequence_ids, call.layout.batch, strict=True):
            if s.positions:
                kept[sequence] = [*kept.get(sequence, [])[: s.positions.start], *call.inputs["x"][s.tokens]]
            for row, group in enumerate(s.groups, s.first_row):
                rows[sequence, group] = expected.values["cmp_kv"][row]
    weights = [golden.inputs[name].astype(np.float32) for name in ("wkv", "wgate")]
    for sequence, tokens in kept.items():
        x = np.array(tokens, np.float32)[None]
        out = cr.compressor(x, *weights, None, golden.inputs["ape"], case.cmp_ratio, coff=case.coff)
        for group, values in enumerate(pooled(out)):
            np.testing.assert_allclose(rows[sequence, group], values, atol=1e-6 * 2.0**case.kv_exp)


@given(edge_cases(None, grad=True))
def test_nan_in_everything_unused_changes_nothing(case):
    clean, inputs = everything(inputs_of(case)), inputs_of(case.changed({"nan_unused": True}))
    assert np.isnan(inputs["state_cache"]).any()
    out = forward(inputs, grad_enabled=True)
    out.softmax_score[~out.valid_rows] = out.kv[~out.valid_rows] = np.nan
    grads = cr.compressor_grad(
        **{name: inputs[name] for name in BACKWARD_INPUTS}, softmax_score=out.softmax_score, kv=out.kv
    )
    for name, values in (vars(grads) | {"cmp_kv": out.cmp_kv}).items():
        np.testing.assert_array_equal(values, clean[name], err_msg=name)
    written = ~np.isnan(out.state_cache_out)
    np.testing.assert_array_equal(out.state_cache_out[written], clean["state_cache_out"][written])
