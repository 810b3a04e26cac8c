"""Case fields, the catalogue, and `list` and `explain`."""

import json
import shlex
from dataclasses import replace
from itertools import product

import hypothesis
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.manifest import MANIFEST, hashes

import compressor_ref as cr
from compressor_ref.cases.catalogue import CATALOGUE
from compressor_ref.cases.fields import parse_settings
from compressor_ref.cases.selection import find, reproducer
from compressor_ref.cases.targets import adapt
from compressor_ref.goldens.make import golden_of
from compressor_ref.testing import cases, edge_cases, serving_cases


def test_the_inputs_match_the_manifest():
    assert hashes() == json.loads(MANIFEST.read_text())


def test_every_case_is_valid():
    for entry in CATALOGUE.values():
        assert entry.case.changed({}) == entry.case, entry.name
        assert entry.tags and entry.purpose.endswith(".")


def test_every_combination_is_there():
    found = {(c.layout, c.dtype, c.coff, c.cache_mode, c.grad) for c in (CATALOGUE[name].case for name in cases())}
    assert found == set(product(("TH", "BSH"), ("bfloat16", "float16"), (1, 2), (1, 2), (False, True)))


@pytest.mark.parametrize(
    ("name", "x", "cmp_kv", "valid"),
    [
        ("th_c4a_bf16", (8, 4096), (4, 512), 2),
        ("th_c4a_fp16", (8, 4096), (4, 512), 2),
        ("th_c4a_multi_batch", (16, 4096), (7, 512), 3),
        ("bsh_c4a_bf16", (2, 4, 4096), (2, 1, 512), 2),
        ("bsh_c4a_fp16", (2, 4, 4096), (2, 1, 512), 2),
        ("bsh_empty_batch", (0, 4, 4096), (0, 1, 512), 0),
        ("bsh_c4li_bf16", (2, 4, 2048), (2, 1, 128), 2),
        ("bsh_c128a_bf16", (2, 8, 4096), (2, 1, 512), 0),
        ("bsh_non_divisible", (1, 6, 2048), (1, 2, 128), 1),
    ],
)
def test_canns_named_cases(name, x, cmp_kv, valid):
    golden = cr.generate(name)
    (expected,) = golden.expected
    assert (golden.inputs["x"].shape, expected.values["cmp_kv"].shape) == (x, cmp_kv)
    assert golden.calls[0].layout.valid_rows.sum() == valid
    assert golden.inputs["seqused"] is None and golden.inputs["start_pos"] is None


def test_live_data_is_shuffled_and_never_on_page_0():
    layout = cr.generate("two_groups", lengths=[70, 50], start_pos=[0, 21]).calls[0].layout
    pages = list(dict.fromkeys(layout.stores.page))
    assert len(layout.stores.page) == 120 and pages != sorted(pages)
    assert layout.reads.page.all()


@pytest.mark.parametrize(("name", "elements"), [("page_past_4gib", 2**30), ("page_past_2g_elements", 2**31)])
def test_a_used_page_lies_far_out_in_a_small_golden(name, elements):
    (call,) = cr.generate(name).calls
    assert call.layout.stores.page.max() * call.inputs["state_cache_stride_dim0"] >= elements
    assert call.inputs["state_cache"].nbytes < 2**20


@pytest.mark.parametrize("name", cases(tags="serving"))
def test_a_scenario_starts_at_0_and_ends_on_a_finished_group(name):
    case, first, last = CATALOGUE[name].case, {}, {}
    for step in case.steps:
        for sequence, positions in zip(step.sequence_ids, step.positions, strict=True):
            first.setdefault(sequence, positions.start)
            last[sequence] = positions.stop
    assert len(case.steps) > 1 and not any(first.values())
    assert not any(end % case.cmp_ratio for end in last.values())


@pytest.mark.parametrize("name", ["serve_continuous", "serve_continuous_ring"])
def test_pages_are_reused_by_other_sequences(name):
    golden, owners = cr.generate(name), {}
    for call in golden.calls:
        for sequence, page in zip(call.layout.stores.sequence, call.layout.stores.page, strict=True):
            owners.setdefault(page, set()).add(call.inputs["sequence_ids"][sequence])
    assert max(map(len, owners.values())) > 1


def test_a_shared_prefix_is_read_from_the_same_page_and_has_the_same_tokens():
    inputs = cr.generate("serve_shared_prefix").inputs
    assert len(set(inputs["call1.state_block_table"][:, 1])) == 1
    np.testing.assert_array_equal(inputs["call0.x"][:16], inputs["call0.x"][32:])


def test_values_as_people_type_them():
    typed = {
        "DTYPE": " FP16",
        "layout": "bsh",
        "lengths": "[5, 5]",
        "start-pos": "1 2",
        "seqused": "None",
        "grad": "No",
    }
    clean = {"dtype": "float16", "layout": "BSH", "lengths": np.array([5, 5]), "start_pos": [1, 2], "grad": False}
    assert cr.generate("TWO_GROUPS", **typed).name == cr.generate("two_groups", **clean).name != "two_groups"
    assert cr.generate("two_groups", dtype="bf16").name == "two_groups"


def test_inherited_values_become_absent_only_when_the_batch_changes():
    assert cr.generate("idle_middle", lengths=[4, 4]).inputs["seqused"] is None
    assert cr.generate("idle_middle", lengths=[5, 5, 5]).inputs["seqused"].tolist() == [4, 0, 4]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hiden": 8}, "unknown field 'hiden'; did you mean 'hidden'"),
        ({"dtype": "fp8"}, "unknown dtype"),
        ({"hidden": "4k"}, "takes whole numbers"),
        ({"hidden": 4.5}, "takes whole numbers"),
        ({"coff": 3}, "takes 1 to 2"),
        ({"lengths": [4, -1]}, "lengths has the value -1"),
        ({"lengths": [4, 4], "start_pos": [1]}, "start_pos has 1 values, but lengths has 2"),
        ({"seqused": [9]}, r"seqused\[0\] is 9"),
        ({"layout": "BSH", "lengths": [4, 5]}, "BSH needs equal lengths"),
        ({"cache_mode": 2, "block_size": 6}, "a ring needs at least"),
        ({"exit": "rope", "grad": True}, "forward only"),
        ({"calls": "0:4+4"}, "has only reached position 0"),
        ({"calls": "0-4"}, "ID:START"),
        ({"calls": "0:0+4/0:2+2", "cache_mode": 2}, "only with ring_policy=last"),
        ({"calls": "0:0+14/0:7+1", "cache_mode": 2, "ring_policy": "last"}, "a ring needs at least 14 rows to go back"),
        ({"dtype": "fp16", "x_exp": 3}, "only bfloat16 inputs have the range"),
        ({"norm_eps": "small"}, "takes a number from 0 up"),
        ({"lengths": [2**30]}, "GiB, over the limit of 16 GiB; raise it with --max-gib"),
        ({"start_pos": [2**31 - 9], "pages": "all"}, "over the limit"),
        ({"cmp_ratio": 2**31 - 1}, "over the limit"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(ValueError, match=message):
        cr.generate("two_groups", **fields)


@given(edge_cases() | edge_cases("a3") | edge_cases(exit="quantized", model="c4li") | serving_cases())
def test_the_reproducer_of_a_drawn_case_gives_it_back(case):
    for name in ("drawn", "idle_middle-12345678", "serve_resume@950", "x_huge"):
        words = shlex.split(reproducer(["gen"], name, case))
        assert find(words[3]).case.changed(parse_settings(words[5::2])) == case


@given(st.sampled_from(["a3", "950", "960"]).flatmap(lambda target: st.tuples(st.just(target), edge_cases(target))))
def test_a_case_drawn_for_a_target_fits_it(drawn):
    target, case = drawn
    assert adapt(case, target) == case


@given(serving_cases(None, cache_mode=1, layout="TH", data="exact"))
def test_the_smallest_ring_for_going_back_is_enough(case):
    ring = replace(case, cache_mode=2, ring_policy="last")
    goldens = golden_of(case, "linear"), golden_of(ring.changed({"block_size": ring.smallest_ring}), "ring")
    for one, other in zip(*(golden.expected for golden in goldens), strict=True):
        np.testing.assert_array_equal(one.values["cmp_kv"], other.values["cmp_kv"])


def test_a_ring_of_one_row_less_loses_history():
    case = CATALOGUE["ring_last_speculative"].case
    assert case.block_size == case.smallest_ring
    right, short = (golden_of(replace(case, block_size=case.block_size - less), "ring") for less in (0, 1))
    pairs = zip(right.expected, short.expected, strict=True)
    assert not all(np.array_equal(one.values["cmp_kv"], other.values["cmp_kv"]) for one, other in pairs)


def test_the_default_set_reaches_past_float16s_range_on_both_sides():
    sizes = {}
    for golden in map(cr.generate, cases(tags="range")):
        tensors = golden.inputs | golden.expected[0].values | {"rows": golden.expected[0].stored.values[:, :256]}
        for name in (
            "x",
            "wkv",
            "wgate",
            "rows",
            "state_cache",
            "cmp_kv",
            "d_cmp_kv",
            "d_x",
            "d_wkv",
            "d_wgate",
            "d_ape",
        ):
            if tensors.get(name) is not None:
                sizes.setdefault(name, []).append(np.abs(tensors[name][..., :128].astype(np.float32)).mean())
    assert len(sizes) == 11 and all(min(each) < 2.0**-28 and max(each) > 2.0**20 for each in sizes.values()), sizes


@pytest.mark.parametrize(
    "wanted",
    [
        lambda case: case.x_exp > 0 and case.grad,
        lambda case: case.nan_unused,
        lambda case: case.hidden == 10240,
        lambda case: case.first_page >= 2**15,
        lambda case: len(case.lengths) > 256,
        lambda case: max(case.lengths, default=0) > 256,
        lambda case: case.block_size > 256,
        lambda case: case.cache_gap >= 2**28,
        lambda case: case.data == "spread_scores",
    ],
)
def test_fuzz_draws_the_edges_too(wanted):
    assert wanted(hypothesis.find(edge_cases(), wanted, settings=settings(max_examples=3000, phases=[Phase.generate])))


def test_list(cli):
    listed = json.loads(cli("list", "--json").stdout)
    assert [each["name"] for each in listed] == list(CATALOGUE) and listed[0]["lengths"] == [4, 4]
    assert [line.split()[0] for line in cli("list", "--tag", "SMOKE").stdout.splitlines()] == cases(tags="smoke")
    assert "did you mean 'smoke'" in cli("list", "--tag", "smok", status=2).stderr


def test_explain(cli):
    golden = cr.generate("two_groups", lengths=[7], start_pos=[6], block_size=4)
    pages = golden.inputs["state_block_table"][0]
    words = ("--case", "two_groups", "--set", "lengths=7", "--set", "start_pos=6", "--set", "block_size=4")
    lines = [" ".join(line.split()) for line in cli("explain", *words).stdout.splitlines()]
    assert lines[2:6] == [
        "row 0: sequence 0, group 1",
        f"columns 0..127 positions 0..3 from page {pages[0]}, rows 0..3",
        f"columns 128..255 positions 4..5 from page {pages[1]}, rows 0..1",
        "columns 128..255 positions 6..7 from x[0..1]",
    ]
    assert f"stores position 12 in page {pages[3]}, row 0" in lines
    narrowed = cli("explain", *words, "--row", "1").stdout
    assert "row 1:" in narrowed and "row 0:" not in narrowed
    assert "there are 2 output rows" in cli("explain", *words, "--row", "2", status=2).stderr


@pytest.mark.parametrize("name", ["c4a_8192", "c4a_decode_256", "serve_ring_wraps", "bsh_empty_batch"])
def test_explain_stays_short(cli, name):
    assert len(cli("explain", "--case", name).stdout.splitlines()) < 80
