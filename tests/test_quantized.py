"""The quantised exit: other projects' bytes, real kernels' recordings, and what a failure says."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fused import FORMATS as EMULATED_FORMATS
from support.fused import FUSED, Fused
from support.helpers import failed, named, one_line

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.operator.tensors import KV_FORMATS
from compressor_ref.spec.norm_rope import frequencies, rope_angles, rope_tables
from compressor_ref.spec.quantize import FORMATS, Floor, Quantizer
from compressor_ref.testing import assert_conforms, cases, edge_cases

VECTORS = Path(__file__).with_name("vectors")
QUANTISERS, CHAINS = (sorted((VECTORS / "tail").glob(f"{kind}_*.npz")) for kind in ("quant", "chain"))
assert (len(QUANTISERS), len(CHAINS)) == (11, 6)
each_file = {"ids": lambda path: path.stem}


def vector(path):
    file = {key: values if values.ndim else values.item() for key, values in np.load(path).items()}
    suffix = {"linear_div": "_linear", "linear_mul": "_linear", "pow2_floor": "_floor"}.get(file["scale_rule"], "")
    parts = [file["codes"], *([file["rope"].view(np.uint8)] if "rope" in file else []), file["scales"]]
    pad = np.zeros((len(file["x"]), int("rope" in file)), np.uint8)
    return file | {"kv_format": file["format"] + suffix, "kv_rows": np.hstack([*parts, pad])}


def paging(file):
    if file["layout"] == "none":
        return {}
    return {
        "kv_layout": file["layout"],
        "kv_page_rows": file["page_rows"],
        "kv_cache": np.full_like(file["pages"], file["page_fill"]),
        "kv_slots": file["slots"][None],
    }


def results_of(file):
    return {"kv_rows": file["kv_rows"][None]} | ({"kv_cache_out": file["pages"]} if "pages" in file else {})


def test_the_two_tables_of_formats_agree():
    assert list(KV_FORMATS) == list(FORMATS) == [*EMULATED_FORMATS, "bf16"]
    for name, each in FORMATS.items():
        assert not each.D or str(Quantizer(each, each.D).row_bytes) == name.split("_")[1]


IMPLEMENTED = [
    path
    for path in (*QUANTISERS, *CHAINS)
    if (file := vector(path))["negative_zero"] and file["scale_rule"] != "linear_mul"
]


@pytest.mark.parametrize("path", IMPLEMENTED, **each_file)
def test_the_specification_gives_the_same_bytes(path):
    file = vector(path)
    format, rows = FORMATS[file["kv_format"]], file["x"]
    floor = format.floors[0] if file["floor_on"] == "none" else Floor(**{file["floor_on"]: file["floor"]})
    quantizer = Quantizer(format, rows.shape[1], layout=file["layout"], page_rows=file.get("page_rows", 1))
    np.testing.assert_array_equal(quantizer.quantize(rows, floor), file["kv_rows"])
    if np.allclose(floor, format.floors[0], rtol=1e-6, atol=0):
        np.testing.assert_array_equal(cr.quantize(rows, file["kv_format"]), file["kv_rows"])
    if "pages" in file:
        cache = np.full_like(file["pages"], file["page_fill"])
        quantizer.store(file["kv_rows"], file["slots"], cache)
        np.testing.assert_array_equal(cache, file["pages"])


@pytest.mark.parametrize("path", QUANTISERS, **each_file)
def test_a_kernel_that_only_quantises_and_stores_passes_in_every_variant(path):
    file = vector(path)
    inputs = {"kv_proj": file["x"][None], "cmp_ratio": 1, "kv_format": file["kv_format"], **paging(file)}
    golden, results = cr.golden_for(inputs), results_of(file)
    assert set(cr.check(golden, results).statuses.values()) == {"pass"}
    # No quota: one code of one row, off by two steps.
    results["kv_rows"][0, 0, 5] ^= 2
    assert failed(cr.check(golden, results)) == {"kv_rows"}


@pytest.mark.parametrize("path", CHAINS, **each_file)
def test_whole_chains_pass_and_the_report_says_where_they_round(path):
    file = vector(path)
    rows, ratio = len(file["x"]), file["ratio"]
    inputs = {
        name: file[key][None, : rows * ratio].view(ml_dtypes.bfloat16)
        for name, key in (("kv_proj", "kv"), ("score_proj", "score"))
        if key in file
    }
    inputs |= {f"rope_{name}": file[name].repeat(2, axis=1)[None] for name in ("cos", "sin")}
    inputs |= {name: file.get(name) for name in ("ape", "norm_weight", "hadamard", "kv_format")}
    inputs |= {"cmp_ratio": ratio, "coff": 1 + file["overlap"], "norm_eps": file["eps"], **paging(file)}
    report = cr.check(cr.golden_for(inputs | {"rope_positions": file["position"][None]}), results_of(file))
    assert report.passed, report
    told = {
        "": "rounds nowhere",
        "rope": "after RoPE",
        "pool,norm,rope": "the norm's weight and RoPE",
        "pool,norm,rope,hadamard": "after pooling, the norm's weight, RoPE and Hadamard",
    }
    assert told[file["round_after"]] in str(report)


def test_the_tables_are_the_models():
    file = np.load(VECTORS / "tail" / "yarn_official.npz")
    np.testing.assert_array_equal(frequencies(64), file["inv_freq"])
    cos, sin = rope_tables(rope_angles(file["position"], 64, rotary_mode=2))
    np.testing.assert_allclose([cos[:, ::2], sin[:, 1::2]], [file["cos"], file["sin"]], rtol=0, atol=2e-7)
    inputs = cr.generate("two_groups", exit="rope", start_pos=[896]).inputs
    assert inputs["rotary_mode"] == 2 and inputs["rope_positions"][0] == 896
    np.testing.assert_allclose(inputs["rope_sin"][0, ::2], file["sin"][file["position"] == 896][0], atol=2e-7)


PLANTED = {
    "ape_by_token": "ape_by_token",
    "halves_swapped": "halves_swapped",
    "mask_zero": "first_group_unmasked",
    "eps_dropped": "norm_eps_dropped",
    "eps_1e5": "norm_eps_1e_5",
    "rope_last_pos": "rope_at_last_position",
    "rope_group_idx": "rope_at_group_index",
    "q_scale_floor": "scale_floored",
    "q_scale_plus1": "scale_doubled",
    "q_bias_126": "scale_bias_126",
    "q_truncate": "codes_truncated",
    "q_nibbles": "nibbles_swapped",
    "q_scale_slot0": "scales_in_first_slot",
    "q_pad_next": None,
}


@pytest.mark.parametrize("name", ["vllm_c4a_fp8_584", "vllm_c4li_mxfp4_68"])
def test_vllms_kernels_pass_as_they_ship_and_every_edit_fails(cli, name):
    file = dict(np.load(VECTORS / "recordings" / f"{name}.npz"))
    edits = {key.removeprefix("planted."): file.pop(key) for key in list(file) if key.startswith("planted.")}
    np.savez("out.npz", **file)
    assert "it rounds to bfloat16 after RoPE; the other bytes untouched" in cli("check", "out.npz").stdout
    golden = cr.golden_for(file)
    assert len(edits) >= 12
    for edit, cache in edits.items():
        report = cr.check(golden, {"kv_cache_out": cache})
        assert report.failures and named(report)[:1] == list(filter(None, [PLANTED[edit]])), edit
        assert "would be right" not in str(report) and "--allow" not in str(report)


@pytest.mark.parametrize("case", cases(tags="quantized,rope"))
def test_no_correct_fused_kernel_fails(case):
    golden = cr.generate(case)
    for name, kernel in FUSED.items():
        report = cr.check(golden, call_backend(kernel, golden))
        assert report.passed and not report.unjudged, f"{name}: {report}"


@settings(max_examples=40)
@given(st.sampled_from(list(FORMATS)), st.sampled_from(list(FUSED)), st.booleans(), st.data())
def test_drawn_quantized_cases(kv_format, kernel, hadamard, data):
    case = data.draw(edge_cases(exit="quantized", kv_format=kv_format, hadamard=hadamard, hidden=64, first_page=1))
    assert_conforms(FUSED[kernel], case)


def test_the_cases_cover_every_format_and_layout():
    chosen = [cr.generate(name).case for name in cases(tags="quantized")]
    assert {case.kv_format for case in chosen} == set(FORMATS)
    assert {case.kv_layout for case in chosen} == {"split", "interleaved"}
    assert {(case.cmp_ratio, case.ape) for case in chosen} >= {(4, True), (128, True), (2, False), (1, False)}
    assert not set(cases(tags="quantized")) & set(cases())


def test_deepseeks_roundings_pass_after_rope_by_default():
    golden = cr.generate("rope_c4a")
    report = cr.check(golden, call_backend(FUSED["like_deepseek"], golden))
    assert report.passed and "it rounds to bfloat16 after pooling and the norm's weight" in str(report)


def test_one_path_must_explain_every_row():
    golden = cr.generate("fp8_584_prefill")
    one, other = (call_backend(Fused(rounds_after=steps, returns="kv_rows"), golden) for steps in ((), ("pool",)))
    one["kv_rows"][::2] = other["kv_rows"][::2]
    assert failed(cr.check(golden, one)) == {"kv_rows"}


def test_a_failure_names_the_byte_and_what_it_decodes_to():
    golden = cr.generate("fp8_584_prefill")
    results = call_backend(FUSED["like_vllm"], golden)
    page, row = divmod(int(golden.inputs["kv_slots"][12]), 4)
    results["kv_cache_out"][page, row * 576 + 130] = 0x7E
    scale = 2.0 ** (int(results["kv_cache_out"][page, 4 * 576 + row * 8 + 2]) - 127)
    report = cr.check(golden, results)
    place = f"sequence 1, group 226, block 2, column 130 (slot {page * 4 + row}, page {page}, byte {row * 576 + 130})"
    assert f"{place}: 0x7e decodes to {448 * scale:.7g}" in str(report)
    assert report.as_json()["outputs"]["kv_cache_out"]["worst"]["index"] == [page, row * 576 + 130]


@pytest.mark.parametrize("byte", [0, 2879])
def test_every_byte_outside_the_stored_rows_keeps_its_value(byte):
    golden = cr.generate("fp8_584_calls")
    results = call_backend(FUSED["like_vllm"], golden)
    for call in range(3, 7):
        results[f"call{call}.kv_cache_out"][0, byte] ^= 1
    report = cr.check(golden, results)
    assert report.as_json()["first_failed_call"] == 3
    assert f"1 byte changed that the call must not write; first: page 0, byte {byte}" in str(report)


@pytest.mark.parametrize(
    ("case", "fields", "other"),
    [
        ("fp8_132_prefill", {}, {"kv_format": "fp8_132_linear"}),
        ("mxfp4_68_prefill", {}, {"kv_format": "mxfp4_68_floor"}),
        ("fp8_584_prefill", {}, {"kv_format": "mxfp8_528"}),
        ("fp8_132_prefill", {}, {"kv_format": "mxfp4_68"}),
        ("mxfp8_528_prefill", {}, {"kv_layout": "interleaved"}),
        ("nvfp4_288_interleaved", {}, {"kv_layout": "split"}),
        ("fp8_132_prefill", {}, {"hadamard": True}),
    ],
)
def test_it_says_when_the_bytes_would_be_right_otherwise(case, fields, other):
    golden = cr.generate(case, **fields)
    report = cr.check(golden, call_backend(lambda **i: FUSED["like_vllm"](**i | other), golden))
    ((name, value),) = other.items()
    assert report.diagnosis.notes == (f"the bytes would be right with {name}={str(value).lower()}",), report


def test_rows_of_another_formats_width():
    golden = cr.generate("fp8_584_prefill")
    results = call_backend(lambda **i: FUSED["like_deepseek"](**i | {"kv_format": "nvfp4_288"}), golden)
    assert "rows of 288 bytes are those of kv_format=nvfp4_288" in str(cr.check(golden, results))


@pytest.mark.parametrize("exit", ["rope", "quantized"])
@pytest.mark.parametrize("case", ["fp8_584_prefill", "mxfp4_68_prefill"])
def test_decoded_values_are_recognised(case, exit):
    quantized = cr.generate(case)
    results = call_backend(FUSED["like_deepseek"], quantized)
    kv_format = quantized.case.kv_format
    results["cmp_kv"] = cr.dequantize(results.pop("kv_rows"), kv_format).astype(ml_dtypes.bfloat16)
    report = cr.check(cr.generate(case, exit=exit), results)
    assert report.failures and f"cmp_kv holds values that were quantised as {kv_format}" in str(report)


def test_own_tensors_need_no_byte_cache_and_may_view_it_by_rows():
    golden = cr.generate("fp8_132_linear_prefill")
    results = call_backend(FUSED["like_vllm"], golden)
    own = cr.golden_for(golden.inputs | {"kv_cache": None})
    assert cr.check(own, results).passed
    by_rows = results["kv_cache_out"].reshape(-1, 4, 132)
    assert cr.check(golden, results | {"kv_cache_out": by_rows}).passed
    assert cr.check(own, results | {"kv_cache_out": by_rows.view(np.int8)}).passed
    assert "too small for slot" in str(cr.check(own, results | {"kv_cache_out": by_rows[:2]}))


def test_a_byte_cache_from_after_the_call_is_refused():
    golden = cr.generate("fp8_584_prefill")
    with pytest.raises(ValueError, match="kv_cache already holds the rows"):
        cr.golden_for(golden.inputs | {"kv_cache": call_backend(FUSED["like_vllm"], golden)["kv_cache_out"]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i: {"kv_format": "fp8_132"}, "kv_format fp8_132 is for a head size of 128, but D is 512"),
        (lambda i: {"kv_format": "fp8_548"}, "did you mean 'fp8_584'"),
        (lambda i: {"kv_format": None}, "kv_format is missing"),
        (lambda i: {"kv_cache": i["kv_cache"][:2]}, "kv_cache has 2 pages of 4 rows, which is too small for slot"),
        (lambda i: {"kv_cache": i["kv_cache"][:, :2000]}, "pages of 2000 bytes, but 4 rows of 584 bytes take 2336"),
        (lambda i: {"kv_slots": np.minimum(i["kv_slots"], 0)}, "puts output rows 0 and 1 in slot 0"),
        (lambda i: {"kv_slots": None}, "kv_slots is missing"),
        (lambda i: {"kv_page_rows": None}, "kv_page_rows is missing"),
    ],
)
def test_a_broken_rule(change, message):
    inputs = cr.generate("fp8_584_prefill").inputs
    with pytest.raises(ValueError, match=message):
        cr.golden_for(inputs | change(inputs))


def test_quantize_and_dequantize_by_hand():
    rows = np.zeros((2, 1, 128), np.float32)
    rows[..., :4] = [12, -1, 5, 0.4]  # the scale is 2, and 2.5 is a tie
    kv_rows = cr.quantize(rows, "MXFP4_68")
    assert kv_rows.shape == (2, 1, 68) and kv_rows[0, 0, [0, 1, 64]].tolist() == [0x97, 0x04, 128]
    assert cr.dequantize(kv_rows, "mxfp4_68")[1, 0, :4].tolist() == [12, -1, 4, 0]
    np.testing.assert_array_equal(cr.dequantize(cr.quantize(rows[..., :3], "bf16"), "bf16"), rows[..., :3])
    for wrong, message in [
        (lambda: cr.quantize(rows, "fp8_584"), "head size of 512"),
        (lambda: cr.quantize(rows * np.nan, "fp8_132"), "NaN"),
        (lambda: cr.dequantize(kv_rows, "fp8_132"), r"takes uint8 \[..., 132\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong()


def test_the_commands(cli):
    settings = ("--case", "two_groups", "--set", "exit=quantized", "--set", "hadamard=true")
    assert "kv_rows uint8 [3, 132] or kv_cache_out uint8 [3, 528]" in cli("gen", *settings).stdout
    assert "slot 5: page 1, data in bytes 128..255, scales in bytes 516..519" in cli("explain", *settings).stdout
    (path,) = Path("goldens").iterdir()
    file = np.load(path)
    assert all(values.dtype.kind in "fiub" for values in file.values()) and file["kv_format"].tobytes() == b"fp8_132"
    results = {name: file[f"expected.{name}"] for name in ("kv_cache_out", "state_cache_out")}
    np.savez("both.npz", **file, **results)
    cli("check", "both.npz")
    results["kv_cache_out"][1, 3] ^= 0x40
    np.savez("out.npz", **results)
    assert not json.loads(cli("check", "out.npz", "--plot", "errors.png", "--json", status=1).stdout)["passed"]
    assert Path("errors.png").exists()
    assert "no rule" in one_line(cli("check", "out.npz", "--rule", "cann", status=2))
    assert "needs exit=quantized" in one_line(cli("gen", "--case", "two_groups", "--set", "hadamard=true", status=2))
    assert "head size of 512" in one_line(cli("gen", *settings, "--set", "kv_format=fp8_584", status=2))
    cli("fuzz", "support.fused:backend", "--model", "c4li", "--set", "exit=quantized", "--examples", 10, "--seed", 0)
