"""No correct kernel fails."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.awkward import NAMES, awkward
from support.helpers import right_results, widened
from support.kernels import KERNELS, Kernel, whole

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.goldens.make import golden_of
from compressor_ref.testing import assert_conforms, cases, edge_cases, serving_cases

SLOW_KERNEL_LIMIT = 4e7  # multiplications in a projection, for kernels that add a term at a time

# Their true d_wgate is noise, their gradients may be flushed, or 16384 row gradients round the same way.
CANNOT_TELL = ("all_constant", "uniform_10", "near_1e-37:b", "gradient_near_1e-37:b", "sum_loss_flat_softmax:b")


def small_enough(kernel, golden):
    case = golden.case
    tokens = sum(call.layout.token_count for call in golden.calls)
    return (
        not kernel.slow and (tokens < 2**15 or kernel.cut is whole)
    ) or tokens * 2 * case.coff * case.head_dim * case.hidden <= SLOW_KERNEL_LIMIT


@pytest.mark.parametrize("case", cases("*", exclude="large,quantized"))
def test_catalogue(case):
    golden = cr.generate(case)
    for name, kernel in KERNELS.items():
        if small_enough(kernel, golden):
            report = cr.check(golden, call_backend(kernel, golden))
            assert report.passed and not report.unjudged, f"{name}: {report}"


@given(
    edge_cases(None) | serving_cases(None),
    st.sampled_from(list(KERNELS)),
    st.sampled_from(["x", "projected", "projected_io"]),
    st.sampled_from([{}, {}, {"exit": "rope"}, {"exit": "rope", "rotary_mode": 1}, {"grad": True}]),
    st.sampled_from(["exact", "normal", "large_scores", "spread_scores", "rising", "edge_rows"]),
    st.integers(0, 1000),
)
def test_drawn_cases(case, kernel, entry, more, data, seed):
    golden = golden_of(case.changed({"entry": entry, "data": data, "seed": seed, **more}), "drawn")
    report = cr.check(golden, call_backend(KERNELS[kernel], golden))
    assert not report.failures, report  # with only a value or two, the data may be unable to tell


@pytest.mark.parametrize("data", ["exact", "normal"])
@pytest.mark.parametrize("hidden", [10240, 16384])
def test_longest_sums(hidden, data):
    golden = cr.generate("two_groups", hidden=hidden, head_dim=16, data=data)
    for kernel in KERNELS.values():
        assert_conforms(kernel, golden)
    assert ("bit-exact" in str(cr.check(golden, right_results(golden)))) == (data == "exact")


@pytest.mark.parametrize("name", NAMES)
def test_awkward_tensors(name):
    golden = cr.golden_for(awkward(name))
    for kernel_name, kernel in KERNELS.items():
        report = cr.check(golden, call_backend(kernel, golden))
        assert report.verdict == ("INCONCLUSIVE" if name.startswith(CANNOT_TELL) else "PASS"), (
            f"{kernel_name}: {report}"
        )
        assert ("unjudged" in str(report).splitlines()[0]) == bool(report.unjudged)


@pytest.mark.parametrize("name", NAMES)
def test_awkward_tensors_through_files(cli, name):
    inputs = {key: value for key, value in awkward(name).items() if value is not None}
    results = call_backend(KERNELS["tensor_core"], cr.golden_for(inputs))
    np.savez("mine.npz", **inputs)
    np.savez("out.npz", **widened(results))
    np.savez("both.npz", **inputs, **results)
    cli("gen", "--inputs", "mine.npz")
    status = 2 if name.startswith(CANNOT_TELL) else 0
    apart, together = (
        json.loads(cli("check", file, "--json", status=status).stdout) for file in ("out.npz", "both.npz")
    )
    assert apart["outputs"] == together["outputs"]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("uniform", "near", "gradient_near"))])
def test_awkward_tensors_still_fail_a_wrong_row(name):
    golden = cr.golden_for(awkward(name))
    results = widened(right_results(golden))
    results["cmp_kv"][1] *= 1.5
    assert cr.check(golden, results).statuses["cmp_kv"] == "fail"


@pytest.mark.parametrize("rounding", ["projections", "cache", "softmax", "products", "rope"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_deliberate_rounding_fails_until_it_is_allowed(rounding, dtype):
    kernel, more = Kernel(rounds=(rounding,)), {"exit": "rope"} if rounding == "rope" else {}
    for case in ("th_bf16_coff2_linear_grad", "bsh_bf16_coff1_ring", "serve_unaligned_chunks"):
        golden = cr.generate(case, dtype=dtype, **more)
        results = call_backend(kernel, golden)
        report = cr.check(golden, results)
        assert not report.passed and f"--allow {rounding}" in str(report)
        allowed = cr.check(golden, results, allow=rounding)
        assert allowed.passed and not allowed.unjudged and f"with --allow {rounding}" in str(allowed), allowed


@given(
    edge_cases(None) | serving_cases(None),
    st.sets(st.sampled_from(["projections", "cache", "softmax", "products", "rope"]), min_size=1),
    st.sampled_from(["x", "projected"]),
)
def test_no_mix_of_roundings_fails_when_it_is_allowed(case, roundings, entry):
    more = {"exit": "rope"} if "rope" in roundings else {}
    golden = golden_of(case.changed({"entry": entry, **more}), "drawn")
    assert not cr.check(golden, call_backend(Kernel(rounds=tuple(roundings)), golden), allow=roundings).failures
