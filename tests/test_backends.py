"""`run`, `fuzz` and the pytest helpers."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pytest
from support.fused import FUSED
from support.helpers import ROOT, one_line
from support.helpers import kernel_file as kernel
from support.kernels import backend

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.cases.catalogue import CATALOGUE
from compressor_ref.testing import assert_conforms, cases

RIGHT = "support.kernels:backend"


def test_a_right_backend_passes(cli):
    assert cli("run", RIGHT, "--tag", "smoke").stdout.endswith(
        f"{len(cases(tags='smoke'))} passed, 0 failed, 0 skipped\n"
    )
    cli("run", RIGHT, "--case", "serve_r*", "--set", "entry=projected_io", "--set", "exit=rope")
    assert not list(Path().iterdir())


def test_a_failure_prints_a_command_that_reproduces_it(cli):
    target = kernel("if i['coff'] == 1: out['cmp_kv'] *= 2")
    text = cli("run", target, "--case", "th_bf16_coff?_ring", "--set", "seed=3", "--only", "cmp_kv", status=1).stdout
    (line,) = (line for line in text.splitlines() if "reproduce: " in line)
    again = cli(*shlex.split(line)[2:], status=1).stdout
    assert text.endswith("1 passed, 1 failed, 0 skipped\n") and again.splitlines()[:-1] == text.splitlines()[1:-1]


def test_failures_are_grouped_by_cause_with_the_smallest_case_first(cli):
    target = kernel("if i['cache_mode'] == 2: 1 / 0\nout = right(**i | {'ape': None})")
    text = cli("run", target, "--case", "th_bf16_coff?_*,th_c4a_bf16,stored_only", status=1).stdout
    first, second = (group.splitlines() for group in text.split("\n\n"))
    assert first[1:3] == ["6 cases failed: ape_dropped", "FAIL  th_bf16_coff1_linear"]
    assert first[-1] == f"FAIL  th_c4a_bf16; reproduce: compressor-ref run '{target}' --case th_c4a_bf16"
    assert second[0].startswith("4 cases failed: ZeroDivisionError") and text.count("matches a known fault") == 1


@pytest.mark.parametrize("order", ["no_group_backward,two_groups", "masked_windows,two_groups"])
def test_a_set_that_is_left_out_in_one_case_fails_it(cli, order):
    forward_only = "out = {name: out[name] for name in ('cmp_kv', 'state_cache_out')}"
    cli("run", kernel(forward_only, "never.py"), "--case", order)
    text = cli("run", kernel(f"if i['x'].ndim == 3: {forward_only}"), "--case", order, status=1).stdout
    assert "it left out the backward results, which it gives in two_groups" in text
    cli(*shlex.split(text.splitlines()[-2])[2:], status=1)


def test_a_wrong_call_before_a_skip_still_counts(cli):
    skips = "if i['start_pos'].any(): raise NotImplementedError('no history yet')"
    assert (
        "1 skipped: not implemented: no history"
        in cli("run", kernel(skips), "--case", "serve_rollback", status=2).stdout
    )
    wrong = kernel(f"{skips}\nout['cmp_kv'] += 1", "wrong.py")
    assert "call 1: not implemented" in cli("run", wrong, "--case", "serve_aligned_chunks", status=1).stdout


def test_with_a_cache_in_io_cases_of_large_scores_are_skipped(cli):
    target = kernel("out = Kernel(rounds=('cache',))(**i)", head="from support.kernels import Kernel")
    text = cli("run", target, "--case", "large_scores,two_groups", "--allow", "cache").stdout
    assert text.endswith("the case leaves no useful bound\n1 passed, 0 failed, 1 skipped\n")


def test_an_exception_names_its_call(cli):
    assert (
        "call 1: ZeroDivisionError"
        in cli("run", kernel("1 / (len(seen) - 2)"), "--case", "serve_resume", status=1).stdout
    )


def test_skips_are_visible_and_alone_do_not_pass(cli):
    target = kernel("if i['cache_mode'] == 2: raise NotImplementedError('no ring yet')")
    text = cli("run", target, "--case", "th_bf16_coff2_ring,two_groups").stdout
    assert "SKIP  th_bf16_coff2_ring: not implemented: no ring yet" in text
    assert "nothing was checked" in cli("run", target, "--case", "th_bf16_coff2_ring", status=2).stderr
    assert "8 skipped: not implemented: no ring yet\n8 passed" in cli("run", target, "--case", "th_*_coff?_*").stdout


def test_a_plot_for_each_failed_case(cli):
    target = kernel("out['cmp_kv'] *= i['cu_seqlens'][1] - 2")
    cli("run", target, "--case", "packed_*", "--plot", "errors.png", status=1)
    assert [path.name for path in Path().glob("*.png")] == ["errors-packed_aligned.png"]


def test_repeat(cli):
    options = ("--case", "packed_aligned", "--repeat", "4")
    junk_padding = kernel("out['cmp_kv'][2:] = len(seen)", "padding.py")
    assert "4 repeats, bit-identical" in cli("run", junk_padding, *options).stdout
    wobbly = kernel("out['cmp_kv'] = out['cmp_kv'].astype('f4'); out['cmp_kv'][0] *= 1 + 1e-7 * len(seen)", "wobbly.py")
    assert "4 repeats, not bit-identical" in cli("run", wobbly, *options).stdout
    racy = kernel("if len(seen) == 3: out['cmp_kv'][0] = 0", "racy.py")
    assert "not bit-identical; failed: 3" in cli("run", racy, *options, status=1).stdout


def test_json_is_not_mixed_with_what_the_backend_prints(cli):
    lines = cli("run", kernel("print('launching')"), "--case", "packed_*", "--json").stdout.splitlines()
    assert [json.loads(line)["outputs"]["cmp_kv"]["status"] for line in lines] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("broken.py", "names no function"),
        ("absent.py:backend", "No such file"),
        ("absent:backend", "No module named 'absent'"),
        ("broken.py:backend", "SyntaxError"),
        ("support.kernels:backed", "did you mean 'backend'"),
    ],
)
def test_a_backend_that_cannot_be_loaded(cli, target, cause):
    Path("broken.py").write_text("def (")
    assert cause in one_line(cli("run", target, status=2))


def test_what_a_backend_is_given():
    golden, seen = cr.generate("serve_continuous", cache_gap=512), []

    def watched(**inputs):
        seen.append(inputs | {"state_cache": inputs["state_cache"].copy()})
        results = backend(**inputs)
        assert inputs["ring_policy"] == "needed" and "token_positions" not in inputs
        if len(seen) == 1:
            results["state_cache_out"][0] = 7
        return results if len(seen) != 2 else {"cmp_kv": results["cmp_kv"]}

    assert cr.check(golden, call_backend(watched, golden), only="cmp_kv").passed
    assert (seen[1]["state_cache"][0] == 7).all()
    np.testing.assert_array_equal(seen[2]["state_cache"], call_backend(backend, golden)["call1.state_cache_out"])
    third = seen[2]
    assert third["sequence_ids"].tolist() == [2, 0, 1] and third["state_cache_stride_dim0"] == 4 * 512 + 512
    assert (third["dtype"], third["grad_enabled"], third["seqused"], type(third["coff"])) == (
        "bfloat16",
        False,
        None,
        int,
    )


def test_the_inputs_of_engines():
    seen = []

    def engine(
        token_positions, token_sequences, token_state_slots, token_kv_slots, cos_sin_table, call_index, new_case, **i
    ):
        seen.append(locals())
        return FUSED["like_vllm"](**i)

    golden = cr.generate("serve_resume", calls="0:0+6,1:0+2/1:2+3,0:6+2", layout="BSH", block_size=4, exit="quantized")
    assert_conforms(engine, golden)
    first, second = seen
    assert [(each["call_index"], each["new_case"]) for each in seen] == [(0, True), (1, False)]
    assert second["token_positions"].tolist() == [2, 3, 4, 6, 7, -1]
    assert second["token_sequences"].tolist() == [0, 0, 0, 1, 1, -1]
    table, (one, other) = second["i"]["state_block_table"] * 4, second["i"]["kv_slots"][:, 0]
    expected = [table[0, 0] + 2, table[0, 0] + 3, table[0, 1], table[1, 1] + 2, table[1, 1] + 3, -1]
    assert second["token_state_slots"].tolist() == expected
    assert second["token_kv_slots"].tolist() == [-1, one, -1, -1, other, -1]
    assert np.flatnonzero(~np.isnan(first["cos_sin_table"]).all(axis=1)).tolist() == [0]
    cos, sin = (second["i"][name][1, 0, ::2] for name in ("rope_cos", "rope_sin"))
    np.testing.assert_array_equal(second["cos_sin_table"][4], [*cos, *sin])


@pytest.mark.parametrize("case", ["bsh_bf16_coff2_linear_grad", "rope_fp16", "bsh_empty_batch"])
def test_results_may_be_compact_rows_in_bsh_too(case):
    golden = cr.generate(case, data="normal")
    results, valid = call_backend(backend, golden), golden.calls[0].layout.valid_rows
    compact = {
        name: values.reshape(len(valid), *values.shape[2:])[valid]
        if name in ("cmp_kv", "kv", "softmax_score")
        else values
        for name, values in results.items()
    }
    assert cr.check(golden, compact).passed
    assert cr.check(golden, compact | {"cmp_kv": compact["cmp_kv"][::-1]}).passed == (not valid.any())


INVARIANT = "from support.fused import Fused\nfrom support.kernels import singly\nright = Fused(cut=singly)"
SMALL = ("--invariant", "--set", "hidden=16")


def test_a_kernel_that_always_adds_in_one_order_is_invariant(cli):
    chosen = "th_bf16_coff2_linear_grad,bsh_fp16_coff1_ring,unallocated_pages,idle_batch,serve_resume"
    chosen += ",fp8_584_decode,rope_c4a"
    assert cli("run", kernel("", head=INVARIANT), "--case", chosen, *SMALL).stdout.endswith(
        "7 passed, 0 failed, 0 skipped\n"
    )


@pytest.mark.parametrize(
    ("when", "case", "told"),
    [
        (
            "len(i['sequence_ids']) > 1",
            "packed_aligned",
            "alone than in the batch; they first differ in state_cache_out",
        ),
        (
            "len(i['x']) == 1",
            "two_groups",
            "in chunks of 1, 4, 3 tokens than alone; they first differ in state_cache_out",
        ),
    ],
)
def test_it_says_which_arrangements_differ_and_at_which_stage(cli, when, case, told):
    body = f"out = Fused(cut=backwards if {when} else singly)(**i)"
    target = kernel(body, head=INVARIANT + "\nfrom support.kernels import backwards")
    cli("run", target, "--case", case)
    assert told in cli("run", target, "--case", case, *SMALL, status=1).stdout


def test_a_difference_after_the_cache_is_put_down_to_pooling(cli):
    body = "out['cmp_kv'] = out['cmp_kv'].astype('f4') * np.float32(1 + 2e-7 * (len(i['sequence_ids']) > 1))"
    text = cli("run", kernel(body, head=INVARIANT), "--case", "packed_aligned", *SMALL, status=1).stdout
    assert "they first differ in cmp_kv" in text and "look at pooling" in text


@pytest.mark.parametrize("model", ["c4a", "c4li", "c128a", "v41"])
def test_a_model_has_many_scenarios_at_its_own_shape(cli, model):
    listed = json.loads(cli("list", "--model", model, "--json").stdout)
    default = [each for each in listed if each["default"]]
    shapes = {(each["cmp_ratio"], each["coff"], each["head_dim"], each["kv_format"]) for each in listed}
    assert shapes == {
        {"c4a": (4, 2, 512, "fp8_584"), "c4li": (4, 2, 128, "fp8_132"), "c128a": (128, 1, 512, "fp8_584")}.get(
            model, (2, 1, 512, "nvfp4_288")
        )
    }
    assert len(default) >= 60 and [each["name"] for each in default] == cases(model=model)
    for name in cases(tags="serving,history,ring_last", exclude="quantized", model=model):
        golden = cr.generate(name, hidden=8)
        assert any(call.layout.rows.size for call in golden.calls), name
        assert_conforms(FUSED["like_vllm"], golden)


def test_a_backend_with_its_own_cache_is_judged_on_cmp_kv_alone():
    caches = {}

    def own_layout(x, cu_seqlens, start_pos, sequence_ids, **inputs):
        rows = []
        for index, sequence in enumerate(sequence_ids):
            cache = caches.setdefault(sequence, np.zeros((2, 512, 2 * len(inputs["wkv"])), np.float32))
            out = cr.compressor(
                x[None, cu_seqlens[index] : cu_seqlens[index + 1]],
                inputs["wkv"],
                inputs["wgate"],
                cache,
                inputs["ape"],
                inputs["cmp_ratio"],
                state_block_table=[[1]],
                start_pos=[start_pos[index]],
                coff=inputs["coff"],
                inplace=True,
            )
            rows.append(out.cmp_kv[out.valid_rows])
        return {"cmp_kv": np.concatenate(rows)}

    for case in cases(tags="serving"):
        caches.clear()
        assert_conforms(own_layout, case, only="cmp_kv", layout="TH")


def test_the_assertion_raises_with_the_full_report():
    with pytest.raises(AssertionError, match=r"(?s)FAIL  two_groups.*ape_dropped.*gen --case two_groups --set seed=2"):
        assert_conforms(lambda **inputs: backend(**inputs | {"ape": None}), "two_groups", seed=2)

    def unwritten(**_):
        raise NotImplementedError

    with pytest.raises(SkipTest):
        assert_conforms(unwritten, "two_groups")


def test_fuzz_finds_and_shrinks_a_bug_that_the_catalogue_misses(cli):
    # A tile of 5 rows is handled by a branch that nothing else takes.
    target = kernel("if i['cmp_ratio'] == 5 and i['start_pos'] is not None: out['cmp_kv'][..., -1] = 0")
    assert not [name for name in cases() if CATALOGUE[name].case.cmp_ratio == 5]
    # What a seed draws changes with Hypothesis, so the search is long enough for any. It ends at the first failure.
    text = cli("fuzz", target, "--seed", "1", "--examples", "2000", status=1).stdout
    gen, run = (shlex.split(line)[1:] for line in text.splitlines()[-2:])
    golden = cr.load(cli(*gen).stdout.split()[1])
    assert golden.case.cmp_ratio == 5 and len(golden.case.lengths) == 1 and golden.case.lengths[0] <= 5
    cli(*run, status=1)
    assert not Path(".hypothesis").exists()


def test_fuzz_passes_a_right_backend_but_not_one_that_skips_everything(cli):
    assert (
        "20 batches passed, 0 skipped"
        in cli("fuzz", RIGHT, "--examples", "20", "--set", "entry=projected", "--seed", "0").stdout
    )
    assert "nothing was checked" in one_line(
        cli("fuzz", kernel("raise NotImplementedError"), "--examples", "5", status=2)
    )


def test_help_and_list_do_not_import_numpy():
    code = "import sys; from compressor_ref.cli import main; main(['list'], standalone_mode=False); print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(tmp_path):
    command = [sys.executable, ROOT / "cli.py", "gen", "--case", "packed_*"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr == b""
    reader, terminal = pty.openpty()
    subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"[2/2] packed_unaligned" in os.read(reader, 4096)
