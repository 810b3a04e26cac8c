"""The reference is right: against CANN's goldens, a naive twin, values worked by hand, and finite differences."""

import warnings
from dataclasses import replace
from math import log
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support.helpers import everything, forward, in_float64
from support.naive import naive

import compressor_ref as cr
from compressor_ref.goldens.make import golden_of
from compressor_ref.spec.compressor import Compressor
from compressor_ref.testing import edge_cases

VECTORS = sorted(Path(__file__).with_name("vectors").glob("*.npz"))
assert len(VECTORS) == 14


def read_vector(path):
    file = dict(np.load(path))
    expected = {key.removeprefix("expected."): file.pop(key) for key in list(file) if key.startswith("expected.")}
    masks = file.pop("valid_rows"), file.pop("written_rows", None)
    io = np.float16 if file["x"].dtype == np.float16 else ml_dtypes.bfloat16
    inputs = dict.fromkeys(("ape", "cu_seqlens", "seqused", "start_pos"))
    for name, value in file.items():
        inputs[name] = value.astype(io) if name in ("x", "wkv", "wgate", "d_cmp_kv") else value[()]
    return inputs, expected, *masks


@pytest.mark.filterwarnings("ignore:.*page 0")
@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
def test_cann_vectors(path):
    inputs, expected, valid, written = read_vector(path)
    got = vars(cr.compressor_rope(**inputs)) if "norm_weight" in inputs else everything(inputs)
    np.testing.assert_array_equal(got["valid_rows"], valid)
    for name, values in expected.items():
        ours, rows = got[name], valid if name in ("cmp_kv", "softmax_score", "kv") else ...
        if ours.dtype == np.float32:
            np.testing.assert_allclose(ours[rows], values[rows], rtol=2e-6, atol=2e-6, err_msg=name)
        else:
            # Two float32 sums may fall on either side of a rounding boundary, but seldom.
            eps, ours = float(ml_dtypes.finfo(ours.dtype).eps), ours.astype(np.float32)
            np.testing.assert_allclose(ours[rows], values[rows], rtol=eps, atol=1e-6, err_msg=name)
            assert (ours[rows] != values[rows]).sum() <= 0.01 * values[rows].size, name
    if written is not None:
        np.testing.assert_array_equal((got["state_cache_out"] != inputs["state_cache"]).any(axis=-1), written)
    report = cr.check(cr.golden_for(inputs), expected)
    assert report.passed and not report.unjudged, report


@given(edge_cases(None, grad=True, x_exp=0, kv_exp=0, grad_exp=0))
def test_equals_the_naive_twin(case):
    inputs = in_float64(golden_of(case, "drawn").inputs)
    got = everything(inputs)
    for name, values in naive(**inputs).items():
        np.testing.assert_allclose(got[name], values, rtol=1e-10, atol=1e-12, err_msg=name)


def test_one_group_by_hand():
    # kv is 2 and 6. The scores 0 and log 3 give the weights 1/4 and 3/4.
    x, wkv, wgate = np.array([[1.0], [3.0]]), np.array([[2.0]]), np.array([[0.0]])
    out = cr.compressor(x, wkv, wgate, None, np.array([[0], [log(3)]]), 2, cu_seqlens=[0, 2], grad_enabled=True)
    np.testing.assert_allclose(out.cmp_kv, [[5], [0]])
    np.testing.assert_allclose(out.softmax_score[0], [[0.25], [0.75]])
    assert out.valid_rows.tolist() == [True, False] and out.state_cache_out is None

    # dK = 4·(1/4, 3/4) = (1, 3), and dZ = dK·(kv − 5) = (−3, 3).
    grads = cr.compressor_grad(x, wkv, wgate, np.array([[4.0], [9.0]]), out.softmax_score, out.kv, 2, cu_seqlens=[0, 2])
    np.testing.assert_allclose(grads.d_ape, [[-3], [3]])
    np.testing.assert_allclose(grads.d_x, [[2], [6]])
    np.testing.assert_allclose([grads.d_wkv.item(), grads.d_wgate.item()], [10, 6])


def test_overlap_and_history_by_hand():
    # Positions 0..2 are in the cache, on pages 2 and 1; position 3 arrives. Every score is 0.
    cache = np.zeros((3, 2, 4), np.float32)
    cache[2, :, :2], cache[1, 0, :2] = [[1, 10], [2, 20]], [3, 30]
    x, wkv = np.float32([[[4]]]), np.float32([[1], [10]])
    out = cr.compressor(
        x, wkv, 0 * wkv, cache, None, 2, state_block_table=[[2, 1]], start_pos=[3], coff=2, grad_enabled=True
    )
    assert out.kv.ravel().tolist() == [1, 30, 2, 40]
    assert out.cmp_kv.item() == 73 / 4
    assert out.state_cache_out[1].tolist() == [[3, 30, 0, 0], [4, 40, 0, 0]]


@pytest.mark.parametrize(("mode", "expected"), [(1, [-3, -4, 1, 2]), (2, [-2, 1, -4, 3])])
def test_a_quarter_turn_by_hand(mode, expected):
    kv = np.float32([[[5, 1, 2, 3, 4]]])  # its root mean square is √11
    out = cr.compressor_rope(
        kv_proj=kv,
        score_proj=0 * kv,
        state_cache=None,
        ape=None,
        cmp_ratio=1,
        norm_weight=np.full(5, 11**0.5, np.float32),
        rope_sin=np.ones((1, 1, 4), np.float32),
        rope_cos=np.zeros((1, 1, 4), np.float32),
        rope_head_dim=4,
        rotary_mode=mode,
    )
    np.testing.assert_allclose(out.cmp_kv.ravel(), [5, *expected], rtol=1e-6)


@pytest.mark.parametrize("coff", [1, 2])
@pytest.mark.parametrize("layout", ["TH", "BSH"])
def test_gradients_equal_finite_differences(coff, layout):
    fields = {"lengths": [7, 7, 7], "seqused": [7, 5, 6], "start_pos": [0, 4, 1], "hidden": 3, "head_dim": 2}
    inputs = in_float64(cr.generate("two_groups", cmp_ratio=3, coff=coff, layout=layout, **fields).inputs)
    got = everything(inputs)
    for name in ("x", "wkv", "wgate", "ape"):
        slopes = np.zeros(inputs[name].shape)
        for index in np.ndindex(slopes.shape):
            step = np.zeros(slopes.shape)
            step[index] = 1e-6
            up, down = (forward(inputs, **{name: inputs[name] + each}).cmp_kv for each in (step, -step))
            slopes[index] = ((up - down) * inputs["d_cmp_kv"]).sum() / 2e-6
        assert np.abs(slopes).max() > 0.1
        np.testing.assert_allclose(got[f"d_{name}"], slopes, atol=1e-7, err_msg=name)


def test_the_specification_runs_as_it_reads():
    """A whole call at once, with NaN in its unused tokens, where the library hands it pieces of the used ones."""
    golden = cr.generate("th_bf16_coff2_linear_grad")
    (call,), expected = golden.calls, golden.expected[0].values
    spec, batch, x = replace(call.spec, io=np.dtype("float32")), call.layout.batch, call.inputs["x"].copy()
    x[batch[2].tokens.stop :] = np.nan
    out = spec.forward(batch, x, call.parameters(), call.inputs["state_cache"].copy())
    gradients = spec.backward(batch, x, call.parameters().w, call.inputs["d_cmp_kv"], out.softmax_score, out.kv)
    np.testing.assert_allclose(out.cmp_kv, expected["cmp_kv"][:7], atol=1e-5)
    np.testing.assert_allclose(gradients.d_x, expected["d_x"], atol=1e-5)
    np.testing.assert_allclose(gradients.d_w, np.vstack([expected["d_wkv"], expected["d_wgate"]]), atol=1e-4)


@pytest.mark.parametrize(("policy", "stored"), [("needed", range(24, 30)), ("last", range(18, 30))])
def test_what_a_ring_stores(policy, stored):
    ring = Compressor(4, 2, 1, np.dtype("float32"), np.zeros(1, int), block_size=12, ring_policy=policy)
    assert ring.stored(range(3, 30)) == stored and ring.stored(range(28, 30)) == range(28, 30)


def test_long_sequences_are_the_same_in_pieces(monkeypatch):
    monkeypatch.setattr("compressor_ref.operator.pieces.PIECE_TOKENS", 500)
    # Longer than a piece of any stage, with a gap that makes one piece of tokens non-contiguous.
    fields = {"lengths": [2500, 2300], "seqused": [2401, 2300], "start_pos": [0, 7], "hidden": 4, "head_dim": 16}
    inputs = in_float64(cr.generate("two_groups", cmp_ratio=3, **fields).inputs)
    got = everything(inputs)
    for name, values in naive(**inputs).items():
        np.testing.assert_allclose(got[name], values, rtol=1e-9, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_x_sets_the_precision(dtype):
    inputs = cr.generate("two_groups").inputs
    got = everything(inputs | {name: inputs[name].astype(dtype) for name in ("x", "wkv", "wgate", "d_cmp_kv")})
    wide = np.float64 if dtype is np.float64 else np.float32
    assert {got[name].dtype for name in ("cmp_kv", "d_x", "d_wkv", "d_wgate")} == {np.dtype(dtype)}
    assert {got[name].dtype for name in ("state_cache_out", "softmax_score", "kv", "d_ape")} == {np.dtype(wide)}


def test_arguments_change_only_with_inplace():
    golden = cr.generate("th_bf16_coff2_linear_grad")
    inputs = golden.inputs
    expected = everything(inputs)["state_cache_out"]
    for name, value in golden.calls[0].inputs.items():
        np.testing.assert_array_equal(inputs.get(name, value), value)

    strided = np.full((len(expected), 3, *expected.shape[1:]), 7, np.float32)
    strided[:, 1] = inputs["state_cache"]
    out = forward(inputs, state_cache=strided[:, 1], inplace=True)
    assert np.shares_memory(out.state_cache_out, strided) and out.kv is None and out.softmax_score is None
    np.testing.assert_array_equal(strided[:, 1], expected)
    assert (strided[:, ::2] == 7).all()


def test_history_from_page_0_is_read_with_a_warning():
    inputs = cr.generate("resume_in_group0").inputs
    page = inputs["state_block_table"][0, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = forward(inputs).cmp_kv
    inputs["state_cache"][0], inputs["state_block_table"][0, 0] = inputs["state_cache"][page], 0
    with pytest.warns(UserWarning, match="sequence 0, position 0 reads its history from page 0"):
        out = forward(inputs)
    np.testing.assert_array_equal(out.cmp_kv, expected)
    np.testing.assert_array_equal(out.state_cache_out, inputs["state_cache"])


@pytest.mark.parametrize("projection_dtype", [np.float32, np.float64])
def test_the_projected_entry_continues_the_plain_one(projection_dtype):
    inputs = cr.generate("bsh_bf16_coff2_ring_grad").inputs
    inputs |= {name: inputs[name].astype(projection_dtype) for name in ("x", "wkv", "wgate", "d_cmp_kv")}
    plain, x, wkv, wgate = everything(inputs), inputs.pop("x"), inputs.pop("wkv"), inputs.pop("wgate")
    d_cmp_kv, projections = inputs.pop("d_cmp_kv"), (x @ wkv.T, x @ wgate.T)
    out = cr.compressor_projected(*projections, **inputs, grad_enabled=True)
    np.testing.assert_array_equal(out.cmp_kv, plain["cmp_kv"])
    batch = {name: inputs[name] for name in ("seqused", "start_pos", "coff")}
    grads = cr.compressor_projected_grad(*projections, d_cmp_kv, out.softmax_score, out.kv, **batch)
    np.testing.assert_array_equal(grads.d_ape, plain["d_ape"])
    np.testing.assert_allclose(grads.d_kv_proj @ wkv + grads.d_score_proj @ wgate, plain["d_x"], atol=1e-6)


@pytest.mark.parametrize("case", ["projected_f32", "projected_io", "rope_half_split", "projected_rope"])
def test_the_library_passes_at_every_boundary(case):
    golden = cr.generate(case)
    inputs = dict(golden.inputs)
    d_cmp_kv = inputs.pop("d_cmp_kv")
    if d_cmp_kv is None:
        results = vars(cr.compressor_rope(**inputs, dtype="bf16"))
    else:
        results = vars(cr.compressor_projected(**inputs, grad_enabled=True, dtype="bf16"))
        names = ("kv_proj", "score_proj", "cu_seqlens", "start_pos", "coff")
        saved = {name: results[name] for name in ("softmax_score", "kv")}
        results |= vars(
            cr.compressor_projected_grad(**{name: inputs[name] for name in names}, d_cmp_kv=d_cmp_kv, **saved)
        )
    assert results["cmp_kv"].dtype == ml_dtypes.bfloat16
    assert set(cr.check(golden, results).statuses.values()) == {"pass"}
