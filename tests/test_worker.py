"""Kernels under development crash, hang, print, keep state and write where they must not."""

import io
import json
import os
import pty
import shlex
import signal
import subprocess
import time
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.helpers import command, kernel_file, one_line

from compressor_ref.runner.pipe import receive, send
from compressor_ref.testing import assert_conforms

THREE = ("--case", "idle_middle,far_and_near,two_groups")  # in the order in which they run
IN_SECOND = "if len(i['x']) == 15:"


def statuses(cli, *words, status=1):
    rows = map(json.loads, cli("run", *words, "--json", status=status).stdout.splitlines())
    return {row["case"]: row for row in rows}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("import ctypes; ctypes.CDLL(None).exit(0)", "ended its process, with exit status 0"),
        ("import os; os.abort()", "crashed with SIGABRT"),
        ("import ctypes; ctypes.PyDLL(None).sleep(60)", "no answer within 1.5 s"),
        ("raise SystemExit(0)", "SystemExit"),
        ("raise RuntimeError('launch\\nfailed')", "RuntimeError: launch failed ("),
        ("import pytest; pytest.importorskip('no_such_module')", "Skipped"),
        ("out = None", "it returned no results"),
        ("out = dict.fromkeys(out)", "it returned no results"),
        ("out = [1]", "need a mapping by name"),
        ("out['output'] = 1", "unknown key 'output'"),
        ("out = {'d_x': i['x']}", "the results hold none"),
        ("i['x'][3, 5] += 1", "it changed its input x: 1 values, first [3, 5]"),
        ("i['state_block_table'][...] = 0", "it changed its input state_block_table"),
    ],
)
def test_trouble_fails_that_case_with_its_cause_and_the_rest_go_on(cli, body, cause):
    target = kernel_file(
        f"{IN_SECOND} {body}", head="import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    )
    rows = statuses(cli, target, *THREE, *(["--timeout", 1.5] if "sleep" in body else []))
    assert [row["status"] for row in rows.values()] == ["pass", "fail", "pass"]
    assert cause in rows["far_and_near"]["note"]


@pytest.mark.parametrize(
    "damage", ["raise RuntimeError('device-side assert')", "raise ValueError('bad state')", "out['cmp_kv'] += 1"]
)
@pytest.mark.parametrize("culprit", ["idle_middle", "far_and_near"])
def test_no_case_is_blamed_for_an_earlier_ones_damage(cli, damage, culprit):
    rows = {"idle_middle": 12, "far_and_near": 15}[culprit]
    target = kernel_file(f"if len(i['x']) == {rows}: broken.append(1)\nif broken: {damage}", head="broken = []")
    chosen = statuses(cli, target, "--case", "idle_middle,far_and_near,packed_*,h*_short,two_groups")
    assert [name for name, row in chosen.items() if row["status"] != "pass"] == [culprit]


def test_a_stale_launch_plan_prints_a_reproducer_with_the_case_that_it_needs(cli):
    body = "if plans.setdefault(i['x'].shape, i['dtype']) != i['dtype']: out['cmp_kv'] += 1"
    target = kernel_file(body, head="plans = {}")
    rows = statuses(cli, target, "--case", "packed_aligned,same_shapes*")
    assert [name for name, row in rows.items() if row["status"] != "pass"] == ["same_shapes_fp16"]
    failure = rows["same_shapes_fp16"]
    assert failure["note"] == "it passes alone, and fails after same_shapes"
    assert failure["reproduce"].endswith("--case same_shapes --case same_shapes_fp16")
    cli(*shlex.split(failure["reproduce"])[1:], status=1)
    cli("run", target, "--case", "same_shapes_fp16")


def test_a_failure_that_does_not_repeat_stays_a_failure(cli):
    body = f"{IN_SECOND}\n    if not Path('once').exists(): out['cmp_kv'] += 1\n    Path('once').touch()"
    rows = statuses(cli, kernel_file(body, head="from pathlib import Path"), *THREE)
    assert rows["far_and_near"]["status"] == "fail" and "--repeat" in rows["far_and_near"]["note"]


def test_a_healthy_backend_is_imported_once_and_its_output_goes_to_stderr(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = kernel_file(
        "print('python'); ctypes.CDLL(None).printf(b'native\\n')", head="import ctypes; print('imported')"
    )
    done = subprocess.run(command("run", target, *THREE, "--json"), capture_output=True, text=True, check=True)
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["pass"] * 3
    assert [done.stderr.count(word) for word in ("imported", "python", "native")] == [1, 3, 3]


def test_in_process_there_is_no_worker(cli):
    target = kernel_file(f"import os; assert os.getpid() == {os.getpid()}")
    cli("run", target, *THREE, "--in-process")
    cli("run", target, *THREE, status=1)


@pytest.mark.parametrize(
    ("head", "cause"), [("import os; os._exit(3)", "exit status 3"), ("import time; time.sleep(60)", "1.5 s")]
)
def test_a_backend_that_dies_or_hangs_on_import(cli, head, cause):
    assert cause in one_line(cli("run", kernel_file("", head=head), *THREE, "--timeout", 1.5, status=2))


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_run_leaves_no_process_behind(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    body = "child = subprocess.Popen(['sleep', '60'])"
    body += "; Path('pids').write_text(f'{os.getpid()} {child.pid} '); time.sleep(60)"
    target = kernel_file(body, head="import os, subprocess, time; from pathlib import Path")
    run = subprocess.Popen(
        command("run", target, *THREE), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_until(lambda: Path("pids").exists() and Path("pids").read_text().endswith(" "))
    run.send_signal(number)
    assert run.wait(30) == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not any(map(alive, Path("pids").read_text().split())))


def test_a_run_shows_progress_on_a_terminal(tmp_path):
    reader, terminal = pty.openpty()
    subprocess.run(
        command("run", "support.kernels:backend", *THREE), stdout=subprocess.DEVNULL, stderr=terminal, check=True
    )
    assert b"[3/3] two_groups" in os.read(reader, 4096)


def test_pytest_users_get_the_same_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = str(tmp_path / kernel_file(f"{IN_SECOND} import os; os._exit(0)"))
    with pytest.raises(AssertionError, match=r"(?s)FAIL  far_and_near.*exit status 0"):
        assert_conforms(target, "far_and_near")
    assert_conforms(target, "two_groups")


def test_fuzz_survives_a_crash_and_shrinks_it(cli):
    target = kernel_file("if i['cache_mode'] == 2: import os; os._exit(0)")
    fixed = [
        word
        for each in ("lengths=4", "hidden=1024", "head_dim=128", "data=exact", "dtype=fp16")
        for word in ("--set", each)
    ]
    text = cli("fuzz", target, "--seed", 0, *fixed, status=1).stdout
    assert "exit status 0" in text and "--set cache_mode=2" in text


def test_arrays_cross_the_pipe_whole_or_not_at_all():
    strided = np.arange(24, dtype=np.float32).reshape(2, 3, 4).astype(ml_dtypes.bfloat16).T[::2]
    message = {"strided": strided, "empty": np.zeros((0, 3)), "scalar": np.array(7), "word": "fp8_584"}
    send(message, pipe := io.BytesIO())
    received = receive(io.BytesIO(pipe.getvalue()))
    assert received.pop("word") == "fp8_584" and len(received) == 3
    for name, values in received.items():
        np.testing.assert_array_equal(values, message[name], strict=True)
    with pytest.raises(EOFError):
        receive(io.BytesIO(pipe.getvalue()[:-1]))


def test_the_pipe_keeps_no_array_alive():
    sent = np.zeros(3)
    send(sent, pipe := io.BytesIO())
    references = [weakref.ref(sent), weakref.ref(receive(io.BytesIO(pipe.getvalue())))]
    del sent
    assert [reference() is None for reference in references] == [True, True]
