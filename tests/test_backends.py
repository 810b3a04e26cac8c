"""`run`, `fuzz` and the pytest helpers."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent
from unittest import SkipTest

import numpy as np
import pytest
from support.helpers import ROOT, one_line
from support.helpers import kernel_file as kernel
from support.kernels import backend

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.testing import assert_conforms, cases

RIGHT = "support.kernels:backend"


def test_a_right_backend_passes(cli):
    assert cli("run", RIGHT, "--tag", "smoke").stdout.endswith(f"{len(cases(tags='smoke'))} passed, 0 failed, 0 skipped\n")
    cli("run", RIGHT, "--case", "serve_r*", "--set", "entry=projected_io", "--set", "exit=rope")
    assert not list(Path().iterdir())


def test_a_failure_prints_a_command_that_reproduces_it(cli):
    target = kernel("if i['coff'] == 1: out['cmp_kv'] *= 2")
    text = cli("run", target, "--case", "th_bf16_coff?_ring", "--set", "seed=3", "--only", "cmp_kv", status=1).stdout
    (line,) = (line for line in text.splitlines() if "reproduce: " in line)
    again = cli(*shlex.split(line)[2:], status=1).stdout
    assert text.endswith("1 passed, 1 failed, 0 skipped\n") and again.splitlines()[:-1] == text.splitlines()[:-2]


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("raise RuntimeError('launch\\nfailed')", "RuntimeError: launch failed ("),
        ("raise SystemExit(0)", "SystemExit"),
        ("out = None", "need a mapping by name"),
        ("out['output'] = 1", "unknown key 'output'"),
    ],
)
def test_an_exception_fails_the_case_and_the_run_goes_on(cli, body, note):
    text = cli("run", kernel(f"if len(seen) == 1: {body}"), "--case", "packed_*", status=1).stdout
    assert note in text and text.endswith("1 passed, 1 failed, 0 skipped\n")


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
    assert "nothing was checked" in cli("run", kernel("out = {}", "empty.py"), "--tag", "smoke", status=2).stderr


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

    def destructive(**inputs):
        seen.append(inputs | {"state_cache": inputs["state_cache"].copy()})
        results = backend(**inputs)
        inputs["wkv"][...] = inputs["x"][...] = 0
        if len(seen) == 1:
            results["state_cache_out"][0] = 7
        return results if len(seen) != 2 else {"cmp_kv": results["cmp_kv"]}

    assert cr.check(golden, call_backend(destructive, golden), only="cmp_kv").passed
    assert (seen[1]["state_cache"][0] == 7).all()
    np.testing.assert_array_equal(seen[2]["state_cache"], golden.expected[1].values["state_cache_out"])
    third = seen[2]
    assert third["sequence_ids"].tolist() == [2, 0, 1] and third["state_cache_stride_dim0"] == 4 * 512 + 512
    assert (third["dtype"], third["grad_enabled"], third["seqused"], type(third["coff"])) == (
        "bfloat16",
        False,
        None,
        int,
    )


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
    cli("run", target)
    text = cli("fuzz", target, "--seed", "1", status=1).stdout
    gen, run = (shlex.split(line)[1:] for line in text.splitlines()[-2:])
    golden = cr.load(cli(*gen).stdout.split()[1])
    assert golden.case.cmp_ratio == 5 and len(golden.case.lengths) == 1 and golden.case.lengths[0] <= 5
    cli(*run, status=1)
    assert not Path(".hypothesis").exists()


def test_fuzz_passes_a_right_backend_but_not_one_that_skips_everything(cli):
    assert (
        "batches passed, 0 skipped"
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
