"""The limits themselves, on numbers small enough to work out by hand: of products, and of quantised bytes."""

import ml_dtypes
import numpy as np
import pytest

import compressor_ref as cr
from compressor_ref.bounds.codes import wrong_bytes
from compressor_ref.bounds.limits import ElementLimit, ProductLimit
from compressor_ref.bounds.tail import Interval
from compressor_ref.spec.quantize import AMAX_FLOOR, FORMATS, SCALE_FLOOR, Quantizer

ALL = slice(None)
E4M3 = ml_dtypes.float8_e4m3fn
# With σ = 1.5 and four columns, a row may use 3/4 of its slack in all columns at once.
PRODUCT = ProductLimit(
    slack=np.array([0.4, 0.8, 0]),
    summation=np.array([0.05, 0.1, 0]),
    column_norms=np.array([0.2, 0.3, 0.5, 0.7]),
    sigma=np.array(1.5),
    flush=np.array(0.01),
)


def test_the_limit_of_an_element():
    limit = ElementLimit(np.float32([[0.5, 0.25, 0, 0, np.nan, np.inf]]))
    with np.errstate(all="ignore"):
        ratio = limit.ratio(ALL, np.float32([[0.25, -1, 0, 1e-30, 1, 1]]))
    np.testing.assert_array_equal(ratio, [[0.5, 0, 0, np.inf, np.nan, np.nan]])
    assert ElementLimit(np.float32([[0.5, 0.25]])).largest(ALL) == 0.5
    assert ElementLimit(np.zeros((0, 2))).largest(ALL) == 0


def test_the_usual_size_of_a_products_limit():
    stated = np.outer([0.35, 0.7, 0], PRODUCT.column_norms) + np.array([[0.01], [0.01], [0]])
    np.testing.assert_allclose(PRODUCT.typical(ALL), stated)
    assert PRODUCT.largest(ALL) == pytest.approx(0.5) and PRODUCT.largest(slice(2, 3)) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("shares", "ratios"),
    [
        ([0.5, 0, 0.25, 0], [0.5, 0, 0.25, 0]),
        ([0, 1.2, 0, 0], [0, 1.2, 0, 0]),
        ([0.7, 0.7, 0.7, 0.7], [0.7, 0.7, 0.7, 0.7]),
        ([0.9, 0.9, 0.9, 0.9], [1.2, 1.2, 1.2, 1.2]),  # each is within its slack, but the row is not
        ([0.96, 0.96, 0.8, 0.8], [1.178, 1.178, 0.8, 0.8]),  # only those from the root mean square up are blamed
        ([np.inf, 0.5, 0, 0], [np.inf, 0.5, 0, 0]),
    ],
)
def test_a_products_error_over_its_limit(shares, ratios):
    excess = (np.array([shares]) * 0.8 + 0.1) * PRODUCT.column_norms + 0.01
    np.testing.assert_allclose(PRODUCT.ratio(slice(1, 2), excess), [ratios], rtol=1e-3, atol=1e-12)


def test_a_row_with_no_slack_must_be_exact():
    with np.errstate(all="ignore"):
        assert PRODUCT.ratio(slice(2, 3), np.array([[0, 1e-30, 0, 0]])).tolist() == [[0, np.inf, 0, 0]]


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    ("shares", "admitted"),
    [([0, 0, 0, 0.99], True), ([0, 0, 0, 1.01], False), ([0.74] * 4, True), ([0.76] * 4, False)],
)
def test_the_quick_check_of_a_product(shares, admitted, by_column):
    error = np.float32([[0] * 4, shares]) * 0.8 * np.float32(PRODUCT.column_norms if by_column else 0.2)
    assert PRODUCT.surely_admits(slice(2), error, by_column) == admitted


def judged(kv_format, kv_rows, centre, radius):
    interval = Interval(np.float32(centre), np.broadcast_to(np.float32(radius), np.shape(centre)))
    with np.errstate(all="ignore"):
        return wrong_bytes(Quantizer(FORMATS[kv_format], len(centre[0])), kv_rows, interval)


@pytest.mark.parametrize(
    ("centre", "radius", "values"),
    [
        (20, 0.9, {20}),
        (20, 1.1, {18, 20, 22}),
        (-21.5, 0.6, {-20, -22}),
        (17 * (1 + 2.0**-22), 0, {16, 18}),  # a reciprocal may take it across the tie
        (-17 * (1 - 2.0**-22), 0, {-16, -18}),
        (17 * (1 + 2.0**-20), 0, {18}),
        (-500, 0, {-448}),
    ],
)
def test_the_codes_that_an_interval_leaves(centre, radius, values):
    row = np.zeros((256, 128))
    row[:, 0] = 448
    kv_rows = cr.quantize(row, "fp8_132")
    kv_rows[:, 1], row[:, 1] = np.arange(256), centre
    right = ~judged("fp8_132", kv_rows, row, radius).columns[:, 1]
    assert set(kv_rows[right, 1].view(E4M3).astype(float)) == values


@pytest.mark.parametrize(
    ("got", "radius", "wrong"),
    [(3, 0, False), (3 + 2.0**-6, 0, True), (3 - 2.0**-6, 0.01, True), (3 + 2.0**-6, 0.01, False), (9, np.nan, False)],
)
def test_the_columns_that_stay_in_bfloat16(got, radius, wrong):
    row = np.full((1, 512), 3 + 2.0**-8)
    kv_rows = cr.quantize(np.where(np.arange(512) == 450, got, row), "fp8_584")
    assert np.flatnonzero(judged("fp8_584", kv_rows, row, radius).columns).tolist() == [450] * wrong


@pytest.mark.parametrize(
    ("amax", "radius", "scales"),
    [
        (-440, 7, {1}),
        (-440, 9, {1, 2}),
        (456, 7, {2}),
        (456, 9, {1, 2}),
        (448 * (1 + 2.0**-19), 0, {1, 2}),  # a float32 logarithm may take it across the power of two
        (448 * (1 - 2.0**-19), 0, {1, 2}),
        (448 * (1 + 2.0**-17), 0, {2}),
        (448 * (1 - 2.0**-17), 0, {1}),
        (1, np.nan, {0.5, 1, 1.5, 2, 4}),
    ],
)
def test_the_scales_that_an_interval_leaves(amax, radius, scales):
    tried, row = np.float32([0.5, 1, 1.5, 2, 4]), np.zeros((5, 128))
    row[:, 7] = amax
    kv_rows = np.hstack([np.zeros((5, 128), np.uint8), tried[:, None].view(np.uint8)])
    assert set(tried[~judged("fp8_132", kv_rows, row, radius).scales[AMAX_FLOOR][:, 0]]) == scales


def test_a_floor_may_be_folded_into_a_constant():
    tried = np.float32(1e-4 / 448) * np.float32(1 + np.array([-96, -32, 32, 96]) * 2.0**-24)
    kv_rows = np.hstack([np.zeros((4, 128), np.uint8), tried[:, None].view(np.uint8)])
    wrong = judged("fp8_132_linear", kv_rows, np.zeros((4, 128)), 0)
    assert wrong.rows(AMAX_FLOOR).tolist() == [True, False, False, True]


def test_wrong_bytes_are_counted_for_each_floor_and_row():
    rows = np.ones((3, 512))
    rows[0, :128] = 0  # two blocks under the floor
    kv_rows = cr.quantize(rows, "fp8_584")
    kv_rows[1, :3] += 8
    wrong = judged("fp8_584", kv_rows, rows, 0)
    assert wrong.by_floor_and_row().tolist() == [[0, 3, 0], [2, 3, 0]] and wrong.best_floor == AMAX_FLOOR
    assert wrong.rows(SCALE_FLOOR).tolist() == [True, True, False]


@pytest.mark.parametrize(("value", "codes"), [(17, {88, 89}), (17.1, {89}), (16.9, {88}), (448, {126}), (0, {0, 128})])
def test_only_a_tie_leaves_a_choice_of_codes(value, codes):
    row = np.zeros((1, 1, 128), np.float32)
    row[..., :2] = 448, value
    golden = cr.golden_for({"kv_proj": row, "cmp_ratio": 1, "kv_format": "fp8_132"}, "float32")
    kv_rows, passing = cr.quantize(row, "fp8_132"), set()
    for code in range(256):
        kv_rows[..., 1] = code
        if cr.check(golden, {"kv_rows": kv_rows}).passed:
            passing.add(code)
    assert passing == codes


@pytest.mark.parametrize(("amax", "scales"), [(448, {1, 2}), (446, {1}), (450, {2}), (0, {2.0**-22})])
def test_only_a_power_of_two_leaves_a_choice_of_scales(amax, scales):
    row = np.zeros((1, 1, 128), np.float32)
    row[..., 0] = amax
    golden, passing = cr.golden_for({"kv_proj": row, "cmp_ratio": 1, "kv_format": "fp8_132"}), set()
    for scale in (2.0**-23, 2.0**-22, 2.0**-21, 0.5, 1, 1.5, 2, 4):
        codes = np.clip(row / scale, 0, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        if cr.check(golden, {"kv_rows": np.append(codes, np.float32([scale]).view(np.uint8))}).passed:
            passing.add(scale)
    assert passing == scales
