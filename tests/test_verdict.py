"""What counts, what does not, and how the report says it."""

import json

import ml_dtypes
import numpy as np
import pytest
from support.helpers import failed, right_results, widened
from support.kernels import KERNELS

import compressor_ref as cr
from compressor_ref.backend import call_backend

CASE = "th_bf16_coff2_linear_grad"


@pytest.fixture
def golden():
    return cr.generate(CASE)


@pytest.fixture
def results(golden):
    return widened(right_results(golden))


@pytest.mark.parametrize("name", cr.generate(CASE).result_names)
@pytest.mark.parametrize("value", [np.nan, np.inf, 100])
def test_every_valid_element_counts(golden, results, name, value):
    valid = results[name][:7] if name in ("cmp_kv", "softmax_score", "kv") else results[name]
    for index in (0, valid.size // 2, valid.size - 1):
        right, valid.flat[index] = valid.flat[index], value
        assert failed(cr.check(golden, results)) == {name}
        valid.flat[index] = right
    assert cr.check(golden, results).passed


def test_padding_rows_hold_anything(golden, results):
    assert np.isnan(results["cmp_kv"][7:]).all() and np.isnan(results["kv"][7:]).all()
    assert cr.check(golden, results).passed


def test_one_ulp_in_cmp_kv_fails(golden):
    results = right_results(golden)
    expected = golden.expected[0].values["cmp_kv"][2]
    column = np.argmin(np.abs(results["cmp_kv"][2].astype(np.float32) / expected - 1))
    results["cmp_kv"].view(np.uint16)[2, column] += 1
    assert failed(cr.check(golden, results)) == {"cmp_kv"}


def test_a_token_in_no_window_must_have_exactly_zero(golden, results):
    results["d_x"][8, 0] = 1e-38
    assert "sequence 0, position 8, in no finished window" in str(cr.check(golden, results))


def test_the_failure_is_located(golden, results):
    results["cmp_kv"][2, 37] += 1
    text = str(cr.check(golden, results))
    assert "1 of 896 values out of bounds, all in row 2 (sequence 1, positions 4..7, with history), columns 37" in text
    assert "worst [2, 37]: got" in text
    results["cmp_kv"][1, 3:9] += 9
    text = str(cr.check(golden, results))
    assert "in 2 rows (1..2), columns 3..8, 37" in text and "(sequence 0, positions 4..7, no history)" in text


def test_the_unwritten_cache_keeps_its_bits():
    inputs = cr.generate(CASE).inputs
    inputs["state_cache"][0, 3, :2] = 0.0, np.nan
    golden = cr.golden_for(inputs)
    results = right_results(golden)
    assert cr.check(golden, results).passed
    results["state_cache_out"][0, 3, 0] = -0.0
    assert "1 row changed that the call must not write; first: page 0, row 3" in str(cr.check(golden, results))


def test_changing_the_inputs_afterwards_does_not_hide_a_stray_write(golden, results):
    golden.inputs["state_cache"][0, 0, 0] = results["state_cache_out"][0, 0, 0] = 5
    assert failed(cr.check(golden, results)) == {"state_cache_out"}


def test_a_ring_row_that_may_be_written_holds_its_old_bits_or_the_latest_position():
    golden = cr.generate("two_groups", cache_mode=2, lengths=[20], grad=False)
    ring = golden.inputs["state_block_table"][0]
    results = call_backend(KERNELS["ascend_a3"], golden)
    results["state_cache_out"][ring, 5] = golden.inputs["state_cache"][ring, 5]
    assert cr.check(golden, results).passed
    linear = cr.generate("two_groups", lengths=[20], grad=False)
    position_6 = right_results(linear)["state_cache_out"][linear.inputs["state_block_table"][0, 0], 6]
    results["state_cache_out"][ring, 6] = position_6
    assert "sequence 0, position 14" in str(cr.check(golden, results))


def test_an_infinity_stands_only_for_an_overflow():
    kv = np.float32([[[7e4, -7e4, 6e4]]])
    golden = cr.golden_for({"kv_proj": kv, "score_proj": 0 * kv, "cmp_ratio": 1}, "float16")
    for values, passes in [
        ([np.inf, -np.inf, 6e4], True),
        ([np.inf, np.inf, 6e4], False),
        ([np.inf, -np.inf, np.inf], False),
    ]:
        assert cr.check(golden, {"cmp_kv": np.float16([[values]])}).passed == passes


def test_sets_of_results(golden, results):
    forward = {name: results[name] for name in ("cmp_kv", "state_cache_out")}
    report = cr.check(golden, forward | {"kv": None})
    assert report.passed and "not checked: softmax_score, kv, d_x, d_wkv, d_wgate, d_ape" in str(report)
    partial = forward | {"d_x": results["d_x"]}
    assert not cr.check(golden, partial)
    assert cr.check(golden, partial).statuses["d_ape"] == "missing"
    assert cr.check(golden, partial, only=["forward", "dX"]).passed
    assert cr.check(golden, forward, only="kv").statuses["kv"] == "missing"
    for nothing in ({}, golden.inputs):
        with pytest.raises(ValueError, match="nothing to check"):
            cr.check(golden, nothing)


def test_results_that_the_case_lacks_are_named(results):
    report = cr.check(cr.generate(CASE, grad=False), results)
    assert report.passed and "as the case does not have them: softmax_score, kv, d_x, d_wkv, d_wgate, d_ape" in str(
        report
    )


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("cmp_kv", lambda values: values.astype(np.float16), "has dtype float16, but must be bfloat16"),
        ("cmp_kv", lambda values: np.nan_to_num(values).astype(np.int32), "has dtype int32"),
        ("kv", lambda values: values.astype(ml_dtypes.bfloat16), "has dtype bfloat16, but must be float32"),
        ("d_ape", lambda values: values.astype(np.float16).view(np.uint16), "has dtype uint16"),
        ("cmp_kv", lambda values: values.T, "has shape [128, 10], but must be [10, 128] or [7, 128]"),
        ("cmp_kv", lambda values: values[:6], "has shape [6, 128]"),
        ("d_wkv", lambda values: values.T, "has shape [1024, 256]"),
        ("d_ape", lambda values: values.reshape(8, 128), "has shape [8, 128]"),
    ],
)
def test_a_wrong_shape_or_dtype_fails(golden, results, name, change, problem):
    report = cr.check(golden, results | {name: change(results[name])})
    assert failed(report) == {name} and problem in str(report)


def test_json_is_strict_even_with_nan(golden, results):
    results["cmp_kv"][0, 1] = np.nan
    del results["kv"]
    report = json.loads(json.dumps(cr.check(golden, results).as_json(), allow_nan=False))
    assert (report["case"], report["passed"]) == (CASE, False)
    assert [report["outputs"][name]["status"] for name in ("cmp_kv", "kv", "d_x")] == ["fail", "missing", "pass"]
    assert report["outputs"]["cmp_kv"]["worst"]["index"] == [0, 1]


def test_the_first_wrong_call_is_named():
    golden = cr.generate("serve_continuous")
    results = widened(right_results(golden))
    assert "cmp_kv           pass  in all 6 calls" in str(cr.check(golden, results))
    results["call2.cmp_kv"][0, 0] += 1
    results["call4.cmp_kv"][0, 0] += 1
    report = cr.check(golden, results)
    assert "call 2 is the first that went wrong (2 of 6 did); its sequence ids: 2, 0, 1" in str(report)
    assert report.as_json()["first_failed_call"] == 2
    assert [report.as_json()["outputs"][key]["status"] for key in ("cmp_kv", "call1.cmp_kv")] == ["fail", "pass"]


def test_a_missing_call_fails():
    golden = cr.generate("serve_resume")
    results = {key: values for key, values in right_results(golden).items() if key.startswith("call0.")}
    assert failed(cr.check(golden, results)) == {"cmp_kv", "state_cache_out"}
    with pytest.raises(ValueError, match=r"needs its call in front: call0\.cmp_kv"):
        cr.check(golden, {"cmp_kv": results["call0.cmp_kv"]})


def test_a_stray_write_in_a_later_call_fails_on_normal_data():
    golden = cr.generate("serve_normal_chunks", pages="all")
    results = call_backend(KERNELS["sequential"], golden)
    assert cr.check(golden, results).passed
    page = golden.inputs["call0.state_block_table"][0, 0]
    results["call3.state_cache_out"].view(np.uint32)[page, 0, 0] += 1
    assert cr.check(golden, results).as_json()["first_failed_call"] == 3


def test_a_scenario_is_the_same_through_golden_for():
    golden = cr.generate("serve_continuous_ring", grad=True)
    assert cr.check(cr.golden_for(golden.inputs), right_results(golden)).passed


def test_training_without_a_cache(golden):
    inputs = golden.inputs | {"state_cache": None, "start_pos": None}
    own = cr.golden_for(inputs)
    report = cr.check(own, right_results(own))
    assert report.passed and "state_cache_out" not in report.statuses


def test_the_dtype_of_widened_inputs():
    def wide(**fields):
        inputs = cr.generate("two_groups", **fields).inputs
        return inputs | widened({name: inputs[name] for name in ("x", "wkv", "wgate", "d_cmp_kv")})

    assert cr.golden_for(wide(data="normal", dtype="float16")).dtype == "float16"
    assert cr.golden_for(wide(), "BF16").inputs["x"].dtype == ml_dtypes.bfloat16
    with pytest.raises(ValueError, match="--dtype bfloat16"):
        cr.golden_for(wide())
    with pytest.raises(ValueError, match="x is float32 with values that bfloat16 cannot hold"):
        cr.golden_for(wide(data="normal", dtype="float16"), "bfloat16")
    inputs = wide()
    inputs["x"] *= np.float32(1.1)
    single = cr.golden_for(inputs)
    assert single.dtype == "float32" and cr.check(single, right_results(single)).passed
