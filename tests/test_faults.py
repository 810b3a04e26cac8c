"""No wrong kernel passes, and a failure gets the right name or none."""

import json

import numpy as np
import pytest
from support.helpers import named, planted, right_results, widened
from support.kernels import KERNELS, Kernel

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.cases.catalogue import CATALOGUE, OPT_IN_TAGS
from compressor_ref.faults import FAULTS
from compressor_ref.faults.fault import NO_FAULT, Faulty
from compressor_ref.faults.plant import Planter

CLAIMS = [(entry.name, fault) for entry in CATALOGUE.values() for fault in entry.catches]
# On these cases the fault leaves nothing but what an unwritten output would hold, so that is what the report says.
LOOK_UNWRITTEN = {
    ("idle_first_and_last", "idle_sequence_takes_row"),
    ("far_positions", "position_wraps"),
}
RESUMED = {"lengths": [41, 30, 18], "start_pos": [0, 6, 9]}


def test_every_fault_is_described_and_has_a_case_that_names_it():
    assert {fault for _, fault in set(CLAIMS) - LOOK_UNWRITTEN} == set(FAULTS)
    for fault in FAULTS.values():
        assert fault.sentence.endswith(".") and fault.source and fault.steps, fault.name


def test_the_default_set_has_a_case_for_every_fault_that_a_plain_kernel_can_have():
    claimed = {fault for case, fault in CLAIMS if OPT_IN_TAGS.isdisjoint(CATALOGUE[case].tags)}
    of_the_compressor = {name for name, fault in FAULTS.items() if issubclass(fault.model, Faulty)}
    assert of_the_compressor - claimed == {"descales_swapped", "ring_stores_needed_only"}


@pytest.mark.parametrize(("case", "fault"), CLAIMS)
def test_a_case_catches_and_names_the_fault_that_it_is_for(case, fault):
    golden = cr.generate(case)
    assert cr.check(golden, Planter(golden).results(NO_FAULT)).passed
    results = planted(golden, fault)
    report = cr.check(golden, results)
    assert report.failures
    if (case, fault) in LOOK_UNWRITTEN:
        assert "it was never written" in str(report) and not named(report)
        return
    assert fault in named(report) and FAULTS[fault].sentence in str(report), report
    if allowance := FAULTS[fault].allowance:
        assert f"--allow {allowance}" in str(report) and cr.check(golden, results, allow=allowance).passed
    else:
        assert "--allow" not in str(report)


@pytest.mark.parametrize("fault", ["ape_twice", "halves_swapped", "cast_truncates", "d_x_without_gate", "cache_in_io"])
def test_no_fault_is_skipped_on_a_long_call(fault):
    golden = cr.generate("two_groups", lengths=[9000, 7000], start_pos=[0, 6], hidden=256)
    assert named(cr.check(golden, planted(golden, fault))) == [fault]


def test_a_fault_is_named_among_hundreds_of_calls():
    golden = cr.generate("serve_resume", calls="/".join(f"0:{at}+1" for at in range(200)), hidden=64)
    report = cr.check(golden, planted(golden, "halves_swapped"))
    assert named(report) == ["halves_swapped"] and "call 3 is the first that went wrong (16 of the first 64" in str(
        report
    )


@pytest.mark.parametrize("fault", ["ape_dropped", "halves_swapped", "history_ignored", "first_group_unmasked"])
@pytest.mark.parametrize(
    "fields", [{}, {"data": "normal"}, {"entry": "projected"}, {"exit": "rope"}, {"layout": "BSH"}]
)
def test_a_fault_is_named_from_cmp_kv_alone(fault, fields):
    golden = cr.generate("two_groups", lengths=[21, 21], start_pos=[0, 6], **fields)
    assert named(cr.check(golden, planted(golden, fault), only="cmp_kv")) == [fault]


@pytest.mark.parametrize("kernel", ["tensor_core", "online", "ascend_a3"])
@pytest.mark.parametrize("data", ["exact", "normal"])
@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("ape_dropped", lambda i: {"ape": None}),
        ("ape_as_2r_rows", lambda i: {"ape": np.hstack([i["ape"].reshape(8, -1)[:4], i["ape"].reshape(8, -1)[4:]])}),
        ("pad_tokens_pooled", lambda i: {"seqused": None}),
    ],
)
def test_a_fault_is_named_in_a_kernel_with_other_arithmetic(kernel, data, fault, change):
    golden = cr.generate("bsh_fp16_coff2_ring_grad", data=data)
    results = call_backend(lambda **inputs: KERNELS[kernel](**inputs | change(inputs)), golden)
    assert named(cr.check(golden, results)) == [fault]


def _scale(name, factor):
    return lambda results: results[name].__imul__(factor)


def _put(name, where, value):
    return lambda results: results[name].__setitem__(where, value(results[name]) if callable(value) else value)


UNKNOWN = {
    "one element": (_put("cmp_kv", (3, 5), 9.0), "first stage that is wrong is cmp_kv, after a right softmax_score"),
    "a NaN": (_put("cmp_kv", (3, 5), np.nan), "got nan"),
    "1% too large": (_scale("cmp_kv", 1.01), "first stage that is wrong is cmp_kv"),
    "never written": (_put("cmp_kv", ..., 0), "it was never written"),
    "all NaN": (_put("cmp_kv", ..., np.nan), "it was never written"),
    "two rows never written": (_put("cmp_kv", slice(4, 6), 0), "the wrong rows were never written"),
    "shifted down": (
        _put("cmp_kv", ..., lambda rows: np.roll(rows, 2, axis=0)),
        "shifted by 2: row i holds what belongs in row i-2",
    ),
    "later rows shifted up": (_put("cmp_kv", slice(10, -1), lambda rows: rows[11:]), "what belongs in row i+1"),
    "history": (_put("cmp_kv", [10, 11, 18], lambda rows: -rows[[10, 11, 18]]), "only windows that used history"),
    "a band": (_put("cmp_kv", np.s_[:, 64:96], lambda rows: rows[:, 64:96] + 1), "band of 32 columns is wrong: 64..95"),
    "a band of d_x": (_put("d_x", np.s_[:, 512:], lambda rows: rows[:, 512:] * 1.05), "is wrong: 512..1023"),
    "softmax": (_scale("softmax_score", 1.001), "first stage that is wrong is softmax_score, after a right kv"),
    "cache": (_put("state_cache_out", (0, 0, 0), 0), "first stage that is wrong is state_cache_out"),
    "d_x": (_scale("d_x", 1.01), "first stage that is wrong is d_x"),
    "d_wkv": (_scale("d_wkv", 1.01), "first stage that is wrong is d_wkv"),
    "d_wgate": (_scale("d_wgate", 1.01), "first stage that is wrong is d_wgate"),
    "d_ape": (_scale("d_ape", 1.001), "first stage that is wrong is d_ape"),
    "junk in idle rows": (_put("d_x", 40, np.linspace(1, 2, 1024)), "only tokens in no finished window"),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_fault_fails_with_its_symptom_and_no_name(name, dtype):
    golden, (damage, symptom) = cr.generate("two_groups", dtype=dtype, **RESUMED), UNKNOWN[name]
    results = widened(right_results(golden))
    damage(results)
    report = cr.check(golden, results)
    assert report.failures and not named(report) and symptom in str(report) and "--allow" not in str(report), report


@pytest.mark.parametrize(
    "change",
    [
        lambda i: {"ape": i["ape"] / 2},
        lambda i: {"ape": np.roll(i["ape"], 1, axis=0)},
        lambda i: {"wkv": i["wgate"], "wgate": i["wkv"]},
        lambda i: {"x": np.roll(i["x"], 1, axis=0)},
        lambda i: {"state_cache": np.zeros_like(i["state_cache"])},
        lambda i: {"ape": None, "state_cache": -i["state_cache"]},
    ],
)
@pytest.mark.parametrize("only", ["cmp_kv", None])
def test_a_near_relative_of_a_known_fault_is_not_named(change, only):
    golden = cr.generate("two_groups", **RESUMED)
    report = cr.check(golden, call_backend(lambda **i: KERNELS["blas"](**i | change(i)), golden), only=only)
    assert report.failures and not named(report), report


def test_a_fault_is_named_on_canns_own_kind_of_data():
    inputs = cr.generate("two_groups", data="normal", hidden=4096, **RESUMED).inputs
    golden = cr.golden_for(inputs | {name: inputs[name] * inputs[name].dtype.type(64) for name in ("wkv", "wgate")})
    report = cr.check(golden, call_backend(lambda **i: KERNELS["blas"](**i | {"ape": None}), golden))
    assert named(report) == ["ape_dropped"]


def test_a_fault_is_named_though_an_output_is_missing():
    golden = cr.generate("two_groups")
    assert named(cr.check(golden, {"cmp_kv": planted(golden, "ape_twice")["cmp_kv"]})) == ["ape_twice"]


def test_a_known_fault_with_another_on_top_is_not_named():
    golden = cr.generate("two_groups", **RESUMED)
    results = planted(golden, "ape_twice")
    results["cmp_kv"] += results["cmp_kv"].dtype.type(0.25)
    assert not named(cr.check(golden, results))


def test_a_cache_that_comes_back_unchanged_was_never_written():
    golden = cr.generate("two_groups", **RESUMED)
    results = right_results(golden) | {"state_cache_out": golden.inputs["state_cache"]}
    assert "state_cache_out: it was never written" in str(cr.check(golden, results))


@pytest.mark.parametrize("saved_as", [np.float16, np.float32])
def test_bfloat16_bits_read_as_float16(saved_as):
    golden = cr.generate("two_groups")
    results = right_results(golden)
    results["cmp_kv"] = results["cmp_kv"].view(np.float16).astype(saved_as)
    report = cr.check(golden, results)
    assert report.failures and "cmp_kv holds bfloat16 bits read as float16" in str(report)


@pytest.mark.parametrize("case", ["idle_first_and_last", "far_positions", "two_groups", "large_scores", "serve_resume"])
@pytest.mark.parametrize("fill", [0, np.nan, None])
def test_a_kernel_that_writes_nothing_is_told_so(case, fill):
    def lazy(**inputs):
        cache, results = inputs["state_cache"].copy(), KERNELS["blas"](**inputs)
        return results | (
            {"state_cache_out": cache} if fill is None else {"cmp_kv": np.full_like(results["cmp_kv"], fill)}
        )

    golden = cr.generate(case)
    report = cr.check(golden, call_backend(lazy, golden))
    assert "it was never written" in str(report) and not named(report), report


class WrongDenominator(Kernel):
    def pool(self, kv, scores, io):
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True) + np.float32(1e-3)
        return weights, (weights * kv).sum(axis=1)


@pytest.mark.parametrize("only", [None, "cmp_kv"])
def test_an_allowance_that_would_hide_a_bug_is_not_suggested(only):
    golden = cr.generate("two_groups", **RESUMED)
    results = call_backend(WrongDenominator(), golden)
    assert cr.check(golden, results, only=only, allow="softmax").passed
    report = cr.check(golden, results, only=only)
    assert report.failures and "--allow" not in str(report)


@pytest.mark.parametrize("only", [None, "cmp_kv"])
@pytest.mark.parametrize("fields", [{}, {"data": "normal"}, {"exit": "rope"}])
@pytest.mark.parametrize("roundings", ["projections,softmax", "softmax,products", "projections,softmax,products"])
def test_several_roundings_are_suggested_together(roundings, fields, only):
    golden = cr.generate("two_groups", **RESUMED, **fields)
    report = cr.check(golden, call_backend(Kernel(rounds=tuple(roundings.split(","))), golden), only=only)
    assert ",".join(report.diagnosis.allow) == roundings and not named(report), report


def test_the_faults_command(cli):
    rows = {
        row["name"]: row for row in map(json.loads, cli("faults", "--case", "packed_*", "--json").stdout.splitlines())
    }
    assert set(rows) == set(FAULTS)
    assert sorted(rows["overlap_crosses_sequences"]["caught_by"]) == ["packed_aligned", "packed_unaligned"]
    assert rows["history_ignored"]["caught_by"] == []
    assert "The overlap reaches into the preceding sequence." in cli("faults", "--case", "packed_aligned").stdout
