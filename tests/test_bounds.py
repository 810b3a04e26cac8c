"""Holds the bounds from the other side: each has the size that docs/bounds.md states, and an error past it fails.

The expected sizes are worked out here from the documented formulas, in float64 and with none of the product's code.
"""

import ml_dtypes
import numpy as np
import pytest
from support.helpers import ROOT, failed, planted, right_results, widened
from support.kernels import HIFLOAT8

import compressor_ref as cr
from compressor_ref.bounds import dots
from compressor_ref.bounds.rounding import after_rounding
from compressor_ref.bounds.tail import Interval, Path, Tail, paths
from compressor_ref.bounds.weights import WeightNorms
from compressor_ref.goldens.expect import Reference
from compressor_ref.goldens.golden import ReferenceCaches

U, TAU, BF16 = 2.0**-24, 2.0**-126, np.dtype(ml_dtypes.bfloat16)
SMALL = {"lengths": [16], "hidden": 256, "head_dim": 16, "coff": 1, "block_size": 16}


def exact_results(golden):
    results = {name: values.copy() for name, values in golden.expected[0].values.items()}
    return results | {"state_cache_out": ReferenceCaches(golden).before(1, "state_cache_out")}


def expected_with(golden, allow):
    (expected,) = Reference(golden.calls[0], golden.assumptions(frozenset([allow]))).expect(golden.calls, saved=True)
    return expected


def same_size(got, stated, rtol=1e-3):
    np.testing.assert_allclose(np.reshape(got, np.shape(stated)), stated, rtol=rtol, atol=1e-30)


def half_ulp(values, bits=8):
    return 2.0 ** (np.floor(np.log2(np.maximum(np.abs(values), 1e-300))) - bits)


def in_float64(golden, *names):
    return (golden.inputs[name].astype(float) for name in names)


def ape_by_token(golden):
    """[T, 2C], for one sequence from position 0."""
    (ape,) = in_float64(golden, "ape")
    return np.hstack([0 * ape, ape])[np.arange(len(golden.inputs["x"])) % len(ape)]


def stated_row_errors(golden):
    """[T, 2C], for generated data whose sums are not exact."""
    x, wkv, wgate = in_float64(golden, "x", "wkv", "wgate")
    hidden, norms = x.shape[1], np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(np.vstack([wkv, wgate]), axis=1))
    ape = ape_by_token(golden)
    return U * (np.sqrt(hidden) * norms + hidden * 4 * norms / np.sqrt(hidden)) + U * (hidden + 2) * np.abs(ape)


def stated_peaks(left, right):
    """For each row of left·right, the largest sum over any of 8 blocks of even terms and 8 of odd terms."""
    blocks = np.split(np.arange(len(right)), 8)
    parts = np.array([left[:, block[lane::2]] @ right[block[lane::2]] for block in blocks for lane in (0, 1)])
    return np.maximum(parts.clip(min=0).sum(axis=0), -parts.clip(max=0).sum(axis=0)).max(axis=1)


def stated_rounding(values, errors):
    """Once a kernel whose values are within `errors` may have rounded them to bfloat16."""
    moved = np.abs(values.astype(BF16).astype(float) - values) + errors
    return errors + np.minimum(moved, half_ulp(np.abs(values) + errors))


def stated_pooling(golden, row_errors, softmax_rounding=0.0, product_rounding=0.0):
    """For one sequence from position 0, with coff=1. Each array is [groups, N, D]."""
    x, wkv, wgate, ape = in_float64(golden, "x", "wkv", "wgate", "ape")
    windows = (-1, len(ape), len(wkv))
    kv, s = (x @ wkv.T).reshape(windows), (x @ wgate.T).reshape(windows) + ape
    kv_error, score_error = (half.reshape(windows) for half in np.split(row_errors, 2, axis=1))

    def total(values):
        return values.sum(axis=1, keepdims=True)

    top, rows = s.max(axis=1, keepdims=True), len(ape)
    p = np.exp(s - top) / total(np.exp(s - top))
    pooled, eps = total(p * kv), score_error + 4 * U * (np.abs(s) + np.abs(top) + 4)
    h = p * np.exp(eps + total(p * eps))
    drift = h * (eps + total(h * eps))
    h = np.minimum(h, 1)
    drift = np.minimum(drift, h)
    drift = np.minimum(drift, total(drift) - drift)
    common = np.minimum(2 * U * (np.abs(top) + np.log(rows)), 2 * (total(h) - h.max(axis=1, keepdims=True)))
    rounding = h * ((2 * rows + 8) * U + common + softmax_rounding)
    error = total(drift * np.abs(kv - pooled) + rounding * np.abs(kv) + (h + rounding) * kv_error)
    error += product_rounding * total((h + rounding) * (np.abs(kv) + kv_error))
    return {"p": p, "kv": kv, "pooled": pooled, "p_error": drift + rounding, "kv_error": kv_error, "error": error}


def stated_row_gradients(golden, pooling):
    """The row gradients [T, 2C], and their errors."""
    p, kv, pooled = pooling["p"], pooling["kv"], pooling["pooled"]
    g = golden.inputs["d_cmp_kv"].astype(float)[: len(p), None]
    distance = np.abs(kv - pooled)
    distance_error = 4 * U * distance + 8 * U * np.abs(pooled) + pooling["error"] + pooling["kv_error"]
    kv_error = np.abs(g) * pooling["p_error"]
    score_error = kv_error * distance + np.abs(g) * (p + pooling["p_error"]) * distance_error
    pairs = ((g * p, g * p * (kv - pooled)), (kv_error, score_error))
    return (np.concatenate(pair, axis=2).reshape(-1, 2 * p.shape[2]) for pair in pairs)


@pytest.fixture(params=["exact", "normal", "large_scores"])
def golden(request):
    return cr.generate("two_groups", **SMALL, data=request.param)


@pytest.fixture
def row_errors(golden):
    return stated_row_errors(golden) * (golden.case.data == "normal")


def test_the_dot_product(golden, row_errors):
    limit = golden.expected[0].stored.limit
    assert limit.exact == (golden.case.data != "normal")
    same_size(np.broadcast_to(limit.bound, row_errors.shape), row_errors)


def test_the_dot_product_on_own_data_whose_running_sums_grow():
    x, w = np.full((4, 4096), 1 + 2.0**-7, BF16), np.full((1, 4096), 1 + 2.0**-7, BF16)
    cache = {"state_cache": np.zeros((2, 4, 2), np.float32), "state_block_table": [[1]], "cu_seqlens": [0, 4]}
    bound = cr.golden_for({"x": x, "wkv": w, "wgate": w, **cache}).expected[0].stored.limit.bound
    product = 4096 * (1 + 2.0**-7) ** 2
    same_size(bound, np.full((4, 2), U * (64 * product + 4096 * 2 * product)))


@pytest.mark.parametrize(("value", "exact"), [(4093, True), (4097, False)])
def test_sums_are_exact_up_to_24_bits(value, exact):
    x, w = np.float32([[4095]]), np.float32([[value]])
    cache = {"state_cache": np.zeros((2, 4, 2), np.float32), "state_block_table": [[1]], "cu_seqlens": [0, 1]}
    assert (
        cr.golden_for({"x": x, "wkv": w - 2, "wgate": w - 2, **cache}, "float32").expected[0].stored.limit.exact
        == exact
    )


@pytest.mark.parametrize(
    ("values", "up_to", "grid"),
    [
        ([0.25, -0.5], 0.125, 0.125),
        ([0.25, -0.5], 0.5, 0.25),
        ([3, 1], 0.5, 0.5),
        ([-(2.0**30), 2.0**10], 2.0**64, 2.0**10),
        ([2**23 + 1, 2], 2.0**64, 1),
        ([2**24, 1], 2.0**64, 0),
        ([0, 0], 4, 4),
        ([1], 0, 0),
    ],
)
def test_the_grid(values, up_to, grid):
    assert dots.grid_of(np.float32(values), up_to) == grid


@pytest.mark.parametrize(
    ("x", "w", "ape", "exact"),
    [
        ([1, 4093], [1, 4093], [0, -4000], True),
        ([1, 4099], [1, 4093], [0, 0], False),  # the largest token and the largest row of weights count
        ([1, 4093], [1, 4093], [0, -(2**16)], False),  # and so does ape, whatever its sign
        ([1, 4093], [1, 4093], [0, 0.5], False),
    ],
)
def test_the_largest_sum_decides_whether_scores_are_exact(x, w, ape, exact):
    x, w = np.float32(x)[:, None], np.float32(w)[:, None]
    inputs = {"x": x, "wkv": 0 * w, "wgate": w, "ape": np.float32([ape]), "cmp_ratio": 1, "cu_seqlens": [0, 2]}
    cache = {"state_cache": np.ones((2, 4, 4), np.float32), "state_block_table": [[1]]}
    assert cr.golden_for(inputs | cache, "float32").expected[0].stored.limit.exact == exact


def test_the_norms_of_weights_that_take_several_blocks():
    w = np.random.default_rng(2).normal(size=(512, 4096)).astype(np.float32)
    w[:256], w[-1] = np.rint(w[:256]), 0
    norms = WeightNorms(w)
    same_size(norms.rows, np.linalg.norm(w, axis=1))
    same_size(norms.balanced_columns, np.linalg.norm(w / norms.by_row[:, None], axis=0))
    assert norms.grids.tolist() == [1, 0]


def test_the_grid_sees_every_value():
    assert (
        dots.grid_of(np.float32([2.0**70, 2.0**-100])) == 0 and dots.grid_of(np.float32([2.0**40, 2.0**41])) == 2.0**40
    )
    assert dots.grid_of(np.float32([1, 0.5]), grid=1.0) == 0.5 and dots.grid_of(np.float32([np.nan])) == 0
    same_size(dots.sum_of_squares(np.float32([[3e-30, 4e-30], [3e30, 4e30]]), axis=1) / [1e-60, 1e60], [25, 25])


def test_running_sums_and_the_spectral_norm():
    left = np.float32([[3] * 8 + [-1] * 8, [1, -1] * 8, [-1 / 64] * 16])
    same_size(dots.running_peaks(left, np.ones((16, 1), np.float32)), [24, 8, 0.25])
    left, right = (np.random.default_rng(1).normal(size=shape).astype(np.float32) for shape in ((1100, 48), (48, 3)))
    same_size(dots.running_peaks(left, right), stated_peaks(left, right))
    unit = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32) + 1
    unit /= np.linalg.norm(unit, axis=0)
    same_size(dots.spectral_norm(unit.shape, unit), 1.1 * np.linalg.norm(unit, 2))
    same_size([dots.spectral_norm((400, 900), None), dots.spectral_norm((1, 4), None)], [1.1 * (1 + 34 / 20), 2])


def test_one_more_rounding():
    values = np.float32([1 + 2.0**-10, 1 + 2.0**-8, 3.4e38, -3.4e38, -np.inf])
    errors = after_rounding(values, np.float32([2.0**-12, 2.0**-12, 0, 0, 0]), BF16)
    np.testing.assert_array_equal(errors, [2.0**-10 + 2.0**-11, 2.0**-8 + 2.0**-12, np.nan, np.nan, 0])
    among_subnormals = after_rounding(np.float32([2.0**-23 + 2.0**-25]), np.float32([2.0**-30]), np.dtype("float16"))
    assert among_subnormals.tolist() == [2.0**-25 + 2.0**-30]


@pytest.mark.parametrize(
    "fields",
    [
        {"data": "normal", "score_exp": 3, "hidden": 16384},  # the scores' errors are no longer tiny beside 1
        {"score_exp": 4},  # one weight is near 1, which leaves logsumexp little to round
    ],
)
def test_a_softmax_that_is_far_from_flat(fields):
    golden = cr.generate("two_groups", **SMALL | fields)
    stated = stated_pooling(golden, stated_row_errors(golden) * (golden.case.data == "normal"))
    telling = stated["p"].min(axis=1, keepdims=True) > 2.0**-100  # the formula leaves out underflow
    off = np.abs(golden.expected[0].limits["cmp_kv"].bound[:4, None] - stated["error"])
    assert telling.mean() > 0.5
    # In float32, the weight of the rows below the top is known only to 2u.
    assert (off <= 0.01 * stated["error"] + 4 * U * np.abs(stated["pooled"]))[telling].all()


def test_a_masked_row_has_no_error():
    golden = cr.generate("two_groups", **SMALL | {"lengths": [4], "coff": 2}, data="normal")
    limits = golden.expected[0].limits
    assert (limits["softmax_score"].bound[0].reshape(8, 16)[0::2] <= 4 * TAU).all()
    assert not limits["kv"].bound[0].reshape(8, 16)[0::2].any()


@pytest.mark.parametrize(
    ("dtype", "allow", "stated"),
    [("bfloat16", "", 2 * 4 * TAU), ("float16", "products", 4 * 2.0**-25), ("float16", "softmax", 2 * 4 * TAU)],
)
def test_a_pooled_zero_may_be_off_by_what_is_flushed(dtype, allow, stated):
    zeros = np.zeros((1, 4, 1), np.float32)
    golden = cr.golden_for({"kv_proj": zeros, "score_proj": np.float32([[[0], [0], [0], [-999]]])}, dtype)
    expected = expected_with(golden, allow)
    same_size(expected.limits["cmp_kv"].bound / stated, [[1]])
    same_size(expected.limits["softmax_score"].bound[0, 3] / (2.0**-25 if allow == "softmax" else 2 * TAU), 1)


@pytest.mark.parametrize("allow", ["", "softmax", "products"])
def test_the_softmax_and_the_pooled_value(golden, row_errors, allow):
    expected = expected_with(golden, allow)
    stated = stated_pooling(golden, row_errors, 2.0**-8 * (allow == "softmax"), 2.0**-8 * (allow == "products"))
    same_size(expected.limits["softmax_score"].bound[:4], stated["p_error"])
    same_size(expected.limits["cmp_kv"].bound[:4], stated["error"])
    same_size(expected.limits["kv"].typical(slice(4)) + np.zeros((4, 64)), stated["kv_error"])


@pytest.mark.parametrize("windows", [4, 400])
@pytest.mark.parametrize(
    ("data", "generated"), [("exact", True), ("normal", True), ("large_scores", True), ("exact", False)]
)
def test_d_ape(windows, data, generated):
    golden = cr.generate("two_groups", **SMALL | {"lengths": [4 * windows]}, data=data)
    stated = stated_row_gradients(golden, stated_pooling(golden, stated_row_errors(golden) * (data == "normal")))
    gradients, errors = (each[:, 16:].reshape(windows, 4, 16) for each in stated)
    size = np.abs(gradients).sum(axis=0)
    if generated:
        size = np.minimum(size, 5 * np.linalg.norm(gradients, axis=0))
    limits = (golden if generated else cr.golden_for(golden.inputs)).expected[0].limits
    same_size(limits["d_ape"].bound, errors.sum(axis=0) + (windows + 2) * U * size)


@pytest.mark.parametrize("fields", [{}, {"data": "normal"}, {"data": "large_scores"}, {"kv_exp": 6}, {"kv_exp": -6}])
def test_the_products(fields):
    golden, width = cr.generate("two_groups", **SMALL, **fields), 16
    row_errors = stated_row_errors(golden) * (golden.case.data == "normal")
    gradients, errors = stated_row_gradients(golden, stated_pooling(golden, row_errors))
    limits, on_own_data = (each.expected[0].limits for each in (golden, cr.golden_for(golden.inputs)))
    slack = stated_rounding(gradients, errors)
    x, wkv, wgate = in_float64(golden, "x", "wkv", "wgate")
    sizes = np.array([np.linalg.norm(wkv), np.linalg.norm(wgate)])
    balance = np.repeat(sizes / sizes.max(), width)
    products = {
        "d_x": (gradients * balance, slack * balance, np.vstack([wkv, wgate]) / balance[:, None]),
        "d_wkv": (gradients.T[:width], slack.T[:width], x),
        "d_wgate": (gradients.T[width:], slack.T[width:], x),
    }
    for name, (left, left_slack, right) in products.items():
        limit, (length, columns) = limits[name], right.shape
        norms, slack_norms = (np.linalg.norm(each, axis=1) for each in (left, left_slack))
        same_size(limit.slack, slack_norms, rtol=0.02)  # float32 noise moves the distance to the nearest bfloat16
        same_size(limit.summation, 5 * U * np.sqrt(length) * (norms + slack_norms))
        same_size(limit.column_norms, np.linalg.norm(right, axis=0))
        same_size(limit.sigma, 1.1 * (1 + (np.sqrt(columns) + 4) / np.sqrt(length)))
        same_size(limit.flush / TAU, 2 * length)

        unit = right / np.linalg.norm(right, axis=0)
        measured = U * (np.sqrt(length) * (norms + slack_norms) + length * 2 * stated_peaks(left, unit))
        same_size(on_own_data[name].summation, measured)
        same_size(on_own_data[name].sigma, 1.1 * np.linalg.norm(unit, 2), rtol=0.05)


def test_the_backward_on_the_kernels_own_saved_tensors_answers_only_for_its_roundings():
    golden = cr.generate("two_groups", **SMALL, data="normal", entry="projected")
    p, kv = (golden.expected[0].values[name] for name in ("softmax_score", "kv"))
    limits = Reference(golden.calls[0], golden.assumptions()).backward_on(golden.calls[0], p, kv).limits
    p, kv = p[:4].astype(float), kv[:4].astype(float)
    rounding, pooled = (2 * 4 + 8) * U * p, (p * kv).sum(axis=1, keepdims=True)
    pooling = {"p": p, "kv": kv, "pooled": pooled, "p_error": rounding, "kv_error": 0}
    _, errors = stated_row_gradients(golden, pooling | {"error": (rounding * np.abs(kv)).sum(axis=1, keepdims=True)})
    same_size(np.hstack([limits["d_kv_proj"].bound, limits["d_score_proj"].bound]), errors)


def test_a_sum_that_may_overflow_has_no_bound():
    inputs = cr.generate("two_groups", **SMALL, data="normal").inputs
    for exponent, bounded in ((40, True), (60, False)):
        scaled = {name: inputs[name] * BF16.type(2.0**exponent) for name in ("x", "wkv")}
        assert np.isfinite(cr.golden_for(inputs | scaled).expected[0].stored.limit.bound).all() == bounded
        scaled = {name: inputs[name] * BF16.type(2.0 ** (exponent + 2)) for name in ("d_cmp_kv", "wkv")}
        scaled["x"] = inputs["x"] * BF16.type(2.0**-4)
        assert np.isfinite(cr.golden_for(inputs | scaled).expected[0].limits["d_x"].slack).all() == bounded


def test_the_projected_gradients():
    plain = cr.generate("two_groups", **SMALL)
    x, wkv, wgate = (plain.inputs[name].astype(np.float32) for name in ("x", "wkv", "wgate"))
    inputs = plain.inputs | dict.fromkeys(("x", "wkv", "wgate")) | {"kv_proj": x @ wkv.T, "score_proj": x @ wgate.T}
    limits = cr.golden_for(inputs).expected[0].limits
    _, errors = stated_row_gradients(plain, stated_pooling(plain, np.zeros((16, 32))))
    same_size(np.hstack([limits["d_kv_proj"].bound, limits["d_score_proj"].bound]), errors)


def test_given_projections_leave_one_addition():
    golden = cr.generate("projected_f32", data="normal", lengths=[8], score_exp=0)
    inputs = golden.inputs | {"ape": golden.inputs["ape"] * np.float32(1.1), "start_pos": None}
    stored = cr.golden_for(inputs).expected[0].stored
    kv_bound, score_bound = np.split(stored.limit.bound, 2, axis=1)
    rounds = inputs["score_proj"].astype(float) + np.tile(inputs["ape"], (2, 1)) != stored.values[:, 256:]
    assert not kv_bound.any() and rounds.any() and not rounds.all()
    same_size(score_bound, 2 * U * np.abs(stored.values[:, 256:]) * rounds)


@pytest.mark.parametrize("allow", ["projections", "cache"])
def test_rows_that_may_be_rounded(golden, row_errors, allow):
    expected = expected_with(golden, allow)
    rows = golden.expected[0].stored.values.astype(float)
    ape = ape_by_token(golden)
    if allow == "projections":  # and adding ape is then no longer exact
        stated = stated_rounding(rows - ape, row_errors) + 4 * U * np.abs(rows) * (ape != 0)
    else:
        stated = stated_rounding(rows, row_errors)
    same_size(expected.stored.limit.bound, stated, rtol=0.01)
    same_size(expected.limits["kv"].bound[:4], stated[:, :16], rtol=0.01)


def test_history_that_may_be_held_in_io():
    golden = cr.generate("two_groups", **SMALL | {"lengths": [1], "start_pos": [3]})
    expected = expected_with(golden, "cache")
    same_size(expected.limits["kv"].bound[0], stated_rounding(expected.values["kv"][0].astype(float), 0))


def test_the_descales_of_hifloat8():
    golden = cr.generate("two_groups", **SMALL, entry="hifloat8")
    inputs, stored = golden.inputs, golden.expected[0].stored
    x, w = HIFLOAT8[inputs["x"]].astype(float), HIFLOAT8[np.vstack([inputs["wkv"], inputs["wgate"]])].astype(float)
    descale = inputs["x_descale"] * np.hstack([inputs["wkv_descale"], inputs["wgate_descale"]]).astype(float)
    ape = ape_by_token(golden)
    product = 5 * 16 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1)) * descale
    roundings = 6 * np.abs(x @ w.T * descale) + 2 * np.abs(stored.values) + (256 + 2) * np.abs(ape)
    same_size(stored.limit.bound, U * (product + roundings), rtol=1e-4)


def test_history_keeps_the_error_that_it_was_stored_with():
    golden = cr.generate("serve_resume", calls="0:0+3/0:3+1", coff=1, data="normal", grad=True)
    first, second = golden.expected
    same_size(second.limits["kv"].bound[0].reshape(4, -1)[:3], first.stored.limit.bound[:, :128])


@pytest.mark.parametrize(("position", "allow"), [(0, ""), (1000, ""), (2**20, ""), (1000, "rope")])
@pytest.mark.parametrize("radius", [0, 1e-5, 0.1])
def test_the_norm_and_rope(position, allow, radius):
    golden = cr.generate("two_groups", exit="rope", start_pos=[position], lengths=[4], block_size=1024)
    c, radius = np.linspace(-2, 3, 128)[None], np.full((1, 128), radius)
    weight, cos, sin = (each.astype(float) for each in map(golden.inputs.get, ("norm_weight", "rope_cos", "rope_sin")))
    rho = np.sqrt(np.mean(c * c) + 1e-6)
    share = np.mean((np.abs(c) + radius) ** 2 - c * c) / rho**2
    relative = share / 2 / (1 - share) + (128 + 8) * U
    size = np.abs(c / rho * weight)
    stated = (radius + (np.abs(c) + radius) * relative) / rho * np.abs(weight) + 2 * U * size
    size += stated
    own, partner = np.arange(64, 128), np.arange(64, 128) ^ 1
    angles = min(position, 2**17) * np.load(ROOT / "tests/vectors/tail/yarn_official.npz")["inv_freq"].repeat(2)
    before = stated + (4 * U + 2 * 2.0**-8 * bool(allow)) * size
    stated[:, own] = before[:, own] * np.abs(cos[0]) + before[:, partner] * np.abs(sin[0])
    stated[:, own] += 8 * U * (1 + angles) * (size[:, own] + size[:, partner])
    interval = Interval(c.astype(np.float32), radius.astype(np.float32))
    same_size(Tail(golden.calls[0], slice(1), frozenset([allow])).carry(interval, Path((), BF16)).radius, stated)


def test_the_norm_of_a_row_that_may_be_zero_has_no_bound():
    tail = Tail(cr.generate("two_groups", exit="rope").calls[0], slice(2))
    interval = Interval(np.ones((2, 128), np.float32), np.float32([[0.4], [0.5]]).repeat(128, axis=1))
    assert np.isnan(tail.carry(interval, Path((), BF16)).radius).all(axis=1).tolist() == [False, True]


def test_hadamard_and_a_rounding_on_the_way():
    golden = cr.generate("fp8_132_edges", hadamard=True)
    centre, radius = np.full((1, 128), 1 + 2.0**-10, np.float32), np.full((1, 128), 2.0**-12, np.float32)
    centre[0, 0] = 1 + 2.0**-8  # a tie, so it may go either way
    interval = Tail(golden.calls[0], slice(1)).carry(Interval(centre, radius), Path(("pooling",), BF16))
    same_size(interval.centre[0, :2], np.array([128 + 2.0**-8, 2.0**-8]) / 128**0.5)
    same_size(interval.radius, np.full((1, 128), (2.0**-8 + 136 * U * 128) / 128**0.5))


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"exit": "rope"}, 2**3),  # the rounding after RoPE is the final cast
        ({"exit": "rope", "rope_head_dim": 0}, 2**2),
        ({"exit": "quantized"}, 2**4),
        ({"exit": "quantized", "hadamard": True}, 2**5),
        ({"exit": "quantized", "norm": False, "dtype": "float16"}, 2 * 2**2 - 1),  # to float16 or to bfloat16
    ],
)
def test_every_path_of_roundings_is_offered_once(fields, count):
    offered = paths(cr.generate("two_groups", **SMALL | fields | {"head_dim": 64}).calls[0])
    assert len(offered) == len(set(offered)) == count


BOUNDARIES = [
    *((name, {"data": "normal"}) for name in ("state_cache_out", "kv", "softmax_score", "cmp_kv", "d_ape")),
    *((name, {"dtype": "float16"}) for name in ("softmax_score", "cmp_kv", "d_ape")),
    *((name, {"entry": "projected"}) for name in ("cmp_kv", "d_kv_proj", "d_score_proj", "d_ape")),
    ("state_cache_out", {"entry": "hifloat8"}),
    ("cmp_kv", {"entry": "hifloat8"}),
]


@pytest.mark.parametrize(("name", "fields"), BOUNDARIES)
def test_an_error_just_past_its_bound_fails(name, fields):
    golden = cr.generate("two_groups", **SMALL | fields)
    expected, (call,) = golden.expected[0], golden.calls
    is_cache = name == "state_cache_out"
    bound = (expected.stored.limit if is_cache else expected.limits[name]).bound[1, 3]
    for share, status in [(0.9, "pass"), (1.1, "fail"), (-1.1, "fail")]:
        results = {name: exact_results(golden)[name]}
        table = results[name].reshape(-1, results[name].shape[-1] * (4 if name in ("kv", "softmax_score") else 1))
        row = call.layout.flat(call.layout.stores)[1] if is_cache else 1
        cast = half_ulp(table[row, 3], {"bfloat16": 8, "float16": 11}.get(call.dtype(name).name, 99))
        table[row, 3] += share * bound + np.sign(share) * cast * (1.01 if status == "fail" else 0.99)
        assert cr.check(golden, results, only=name).statuses[name] == status


@pytest.mark.parametrize("name", ["d_x", "d_wkv", "d_wgate"])
@pytest.mark.parametrize("whole_row", [False, True])
def test_a_product_just_past_its_bound_fails(name, whole_row):
    golden = cr.generate("two_groups", **SMALL)
    limit, columns = golden.expected[0].limits[name], slice(None) if whole_row else slice(3, 4)
    allowed = limit.slack[1] * (limit.sigma / 16 if whole_row else 1) + limit.summation[1]
    for share, status in [(0.95, "pass"), (1.05, "fail")]:
        values = exact_results(golden)[name]
        moved = values[1, columns] + share * allowed * limit.column_norms[columns]
        values[1, columns] = moved + half_ulp(moved) * (1.01 if status == "fail" else 0.49)
        assert cr.check(golden, {name: values}, only=name).statuses[name] == status


@pytest.mark.parametrize(
    ("fields", "name", "error"),
    [
        ({}, "state_cache_out", 2.0**-23),
        ({}, "kv", 2.0**-23),
        ({}, "softmax_score", 2e-5),
        ({}, "cmp_kv", 2.0**-7),
        ({}, "d_ape", 1e-4),
        ({}, "d_x", 0.015),
        ({}, "d_wkv", 0.015),
        ({}, "d_wgate", 0.015),
        ({"data": "normal"}, "state_cache_out", 2e-4),
        ({"data": "normal"}, "d_x", 0.015),
        ({"dtype": "float16"}, "cmp_kv", 2.0**-10),
        ({"dtype": "float16"}, "d_x", 0.002),
        ({"entry": "projected"}, "d_kv_proj", 2.0**-7),
        ({"entry": "projected_io"}, "d_score_proj", 2.0**-7),
        ({"entry": "hifloat8"}, "state_cache_out", 2e-4),
        ({"exit": "rope"}, "cmp_kv", 2.0**-7),
        ({"kv_exp": 30}, "d_x", 0.015),
        ({"kv_exp": -30}, "d_x", 0.015),
        ({"x_exp": -30}, "d_wgate", 0.015),
        ({"grad_exp": -30}, "d_ape", 1e-4),
    ],
)
def test_a_right_result_that_is_scaled_by_a_stated_share_fails(fields, name, error):
    golden = cr.generate("two_groups", **fields)
    results = widened(right_results(golden))
    stores = golden.calls[0].layout.stores
    results[name][(stores.page, stores.row) if name == "state_cache_out" else ...] *= np.float32(1 + error)
    assert failed(cr.check(golden, results)) == {name}


@pytest.mark.parametrize(
    ("allow", "fault"),
    [
        ("softmax", "cache_in_io"),
        ("projections", "ape_in_bfloat16"),
        ("cache", "partial_sums_in_io"),
        ("projections,cache,softmax,products", "ape_by_offset"),
        ("rope", "norm_weight_held_as_offset"),
    ],
)
def test_an_allowance_does_not_let_other_faults_through(allow, fault):
    golden = cr.generate("rope_interleaved" if allow == "rope" else "th_bf16_coff2_linear_grad")
    assert cr.check(golden, planted(golden, fault), allow=allow).failures
