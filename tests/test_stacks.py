"""PyTorch, JAX and C++, and the examples. Each test is skipped where its stack is not installed."""

import os
import re
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import SkipTest

import numpy as np
import pytest
from support.fused import FUSED
from support.helpers import ROOT, everything, one_line, right_results
from support.kernels import backend

import compressor_ref as cr
from compressor_ref.base.tensors import to_numpy
from compressor_ref.formats import pytorch
from compressor_ref.testing import assert_conforms, cases

CASE = "th_bf16_coff2_linear_grad"
EXAMPLES = ROOT / "examples"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensors(torch):
    from compressor_ref.torch import from_numpy

    def convert(arrays, device="cpu"):
        return {k: from_numpy(v.copy(), device) if isinstance(v, np.ndarray) else v for k, v in arrays.items()}

    return convert


def devices(torch):
    return ["cpu", *([torch.accelerator.current_accelerator()] if torch.accelerator.is_available() else [])]


@pytest.mark.parametrize("case", [CASE, "normal_fp16", "serve_resume"])
def test_pytorch_results_on_every_device(torch, tensors, case):
    def on(device):
        def kernel(**inputs):
            results = tensors(backend(**inputs), device)
            return results | {"cmp_kv": results["cmp_kv"].T.contiguous().T.requires_grad_()}

        return kernel

    for device in devices(torch):
        assert_conforms(on(device), case)


def test_jax_results_on_a_second_device_and_sharded():
    pytest.importorskip("jax")
    code = f"""
import jax
from support.kernels import backend
from compressor_ref.testing import assert_conforms
everywhere = jax.sharding.NamedSharding(jax.make_mesh((2,), ("x",)), jax.sharding.PartitionSpec(None, "x"))
for place in (jax.devices()[1], everywhere):
    for case in ("{CASE}", "serve_resume"):
        assert_conforms(lambda **inputs: jax.device_put(backend(**inputs), place), case)
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", env=os.environ | flags, check=True)


@pytest.mark.parametrize(("name", "zipped"), [("out.pt", True), ("out.npz", True), ("old.pt", False)])
def test_pt_files(cli, torch, tensors, name, zipped):
    cli("gen", "--case", CASE)
    results = tensors(right_results(cr.generate(CASE)))
    torch.save(results, name, _use_new_zipfile_serialization=zipped)
    cli("check", name)
    torch.save(results | tensors(cr.generate(CASE).inputs) | {"cmp_kv": -results["cmp_kv"]}, name)
    cli("check", name, status=1)
    torch.save(results["cmp_kv"], name)
    assert "torch.save({'cmp_kv'" in one_line(cli("check", name, status=2))
    torch.save({"cmp_kv": Path("an object")}, name)
    assert "never unpickled" in one_line(cli("check", name, status=2))


def test_a_pt_file_without_pytorch(cli, monkeypatch):
    with zipfile.ZipFile("out.pt", "w") as archive:
        archive.writestr("out/data.pkl", "")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch is not installed" in one_line(cli("check", "out.pt", status=2))


@pytest.mark.parametrize("case", [CASE, "bsh_fp16_coff1_ring_grad"])
def test_the_stand_in(torch, tensors, case):
    from compressor_ref.torch import compressor

    golden = cr.generate(case)
    for device in devices(torch):
        inputs, expected = tensors(golden.inputs, device), tensors(everything(golden.inputs), device)
        d_cmp_kv, cache = inputs.pop("d_cmp_kv"), inputs["state_cache"]
        inputs["state_cache"] = torch.stack([cache, cache], dim=1)[:, 1]
        leaves = {name: inputs[name].requires_grad_() for name in ("x", "wkv", "wgate", "ape")}
        cmp_kv = compressor(**inputs)
        inputs["start_pos"] += 5  # as an engine does between the two passes
        cmp_kv.backward(d_cmp_kv)
        got = {"cmp_kv": cmp_kv, "state_cache_out": inputs["state_cache"]} | {
            f"d_{k}": v.grad for k, v in leaves.items()
        }
        torch.testing.assert_close(got, {name: expected[name] for name in got}, rtol=0, atol=0)


def stand_in_arguments(torch, tensors, case=CASE):
    inputs = tensors(cr.generate(case, hidden=8, head_dim=4).inputs)
    del inputs["d_cmp_kv"]
    return inputs | {
        name: inputs[name].requires_grad_() for name in ("x", "wkv", "wgate", "ape") if inputs[name] is not None
    }


@pytest.mark.parametrize("case", [CASE, "bsh_fp16_coff1_ring_grad", "no_ape"])
def test_the_stand_ins_operators_pass_opcheck(torch, tensors, case):
    import compressor_ref.torch  # noqa: F401

    i, operators = stand_in_arguments(torch, tensors, case), torch.ops.compressor_ref
    batch = (i["cu_seqlens"], i["seqused"], i["start_pos"], i["cmp_ratio"], i["coff"])
    arguments = (
        *map(i.get, ("x", "wkv", "wgate", "state_cache", "ape", "state_block_table")),
        *batch,
        i["cache_mode"],
        "needed",
    )
    torch.library.opcheck(operators.compressor_forward, arguments)
    cmp_kv, softmax_score, kv, rows, slots = (each.detach() for each in operators.compressor_forward(*arguments))
    torch.library.opcheck(operators.store_rows, (i["state_cache"], rows, slots))
    leaves = (each.detach() for each in arguments[:3])
    torch.library.opcheck(operators.compressor_backward, (*leaves, cmp_kv, softmax_score, kv, *batch))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_stand_in_compiles_whole_and_runs_on_meta_tensors(torch, tensors, dynamic):
    from compressor_ref.torch import compressor

    def results(function):
        inputs = stand_in_arguments(torch, tensors)
        cmp_kv = function(**inputs)
        cmp_kv.sum().backward()
        return cmp_kv, inputs["state_cache"], inputs["x"].grad, inputs["ape"].grad

    compiled = torch.compile(compressor, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    torch.testing.assert_close(results(compiled), eager := results(compressor), rtol=0, atol=0)
    inputs = {
        key: each.to("meta") if torch.is_tensor(each) else each
        for key, each in stand_in_arguments(torch, tensors).items()
    }
    assert compressor(**inputs).shape == eager[0].shape


def test_compressor_v2_and_cache_mode(torch, tensors):
    from compressor_ref.torch import CacheMode, compressor, compressor_v2

    assert compressor.CacheMode is compressor_v2.CacheMode is CacheMode and CacheMode.LINEAR_BUFFER == 1
    golden = cr.generate("v2_prefill", hidden=8)
    i = tensors(golden.inputs)
    indices = {name: i[name] for name in ("state_block_table", "cu_seqlens", "start_pos")}
    cmp_kv = compressor_v2(
        i["x"], i["wkv"], i["wgate"], i["state_cache"], 2, **indices, cache_mode=CacheMode.RING_BUFFER
    )
    assert cr.check(golden, {"cmp_kv": cmp_kv, "state_cache_out": i["state_cache"]}).passed


@pytest.fixture
def on_cpu(torch):
    """Makes a backend of a right kernel, and of what it does besides."""
    from compressor_ref.torch import backend as decorator

    def make(besides):
        @decorator(device="cpu")
        def kernel(**inputs):
            arrays = {name: to_numpy(each) if torch.is_tensor(each) else each for name, each in inputs.items()}
            out = FUSED["like_vllm"](**arrays)  # on the CPU, it updates the very buffers
            out = {name: values for name, values in out.items() if "cache" not in name}
            return besides(out, **inputs) or out

        return kernel

    return make


@pytest.mark.parametrize(
    "case",
    ["strided_cache", "page_past_2g_elements", "serve_resume", "fp8_584_calls", "bsh_empty_batch", "hifloat8_r128"],
)
def test_buffers_are_real(torch, on_cpu, case):
    def look(out, state_cache, state_cache_stride_dim0, dtype, **inputs):
        assert state_cache.stride(0) == state_cache_stride_dim0
        assert inputs["x"].dtype == (torch.uint8 if "hifloat8" in case else getattr(torch, dtype))
        assert all(each.storage_offset() > 0 for each in (state_cache, *inputs.values()) if torch.is_tensor(each))

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert_conforms(on_cpu(look), case)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # KiB


def poke(tensor, offset):
    tensor.as_strided((1,), (1,), tensor.storage_offset() + offset).fill_(1)


@pytest.mark.parametrize(
    ("case", "damage", "told"),
    [
        ("no_ape", lambda i: poke(i["x"], -1), "it wrote outside x: 2 bytes, the first 2 bytes before its start"),
        ("no_ape", lambda i: poke(i["wkv"], i["wkv"].numel()), "outside wkv: 2 bytes, the first 0 bytes past its end"),
        ("no_ape", lambda i: poke(i["x"], 1025), r"it changed its input x: 1 values, first \[1, 1\]"),
        ("strided_cache", lambda i: poke(i["state_cache"], 2 * 5632 + 4100), "16 bytes into the gap after page 2"),
        ("page_past_4gib", lambda i: poke(i["state_cache"], 4096), "0 bytes into the gap after page 0"),
        ("page_past_4gib", lambda i: poke(i["state_cache"], 2**27 - 1), "outside state_cache: 4 bytes"),
        ("fp8_584_decode", lambda i: poke(i["kv_cache"], -584), "outside kv_cache"),
    ],
)
def test_a_stray_write_is_located(on_cpu, case, damage, told):
    with pytest.raises(AssertionError, match=told):
        assert_conforms(on_cpu(lambda out, **inputs: damage(inputs)), case)


@pytest.mark.parametrize("case", ["strided_cache", "page_past_4gib", "same_shapes_strided"])
def test_a_kernel_that_ignores_the_stride_fails(torch, case):
    from compressor_ref.torch import backend as decorator
    from compressor_ref.torch import compressor

    @decorator(device="cpu")
    def kernel(x, wkv, wgate, state_cache, ape, coff, **i):
        compact = state_cache.as_strided(state_cache.shape, torch.empty(state_cache.shape).stride())
        indices = {name: i[name] for name in ("state_block_table", "cu_seqlens", "start_pos")}
        return {"cmp_kv": compressor(x, wkv, wgate, compact, ape, coff=coff, **indices)}

    assert_conforms(kernel, case, cache_gap=0)
    with pytest.raises(AssertionError, match="FAIL"):
        assert_conforms(kernel, case)


def test_an_output_that_was_never_written_fails_every_time(torch, on_cpu):
    kernel = on_cpu(lambda out, x, **_: out | {"d_x": torch.empty_like(x)})  # zeros would be right
    for _ in range(3):
        with pytest.raises(AssertionError, match="got nan, expected 0"):
            assert_conforms(kernel, "no_group_backward")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_device_that_cannot_hold_the_cache_skips_the_case(torch, on_cpu, monkeypatch):
    def small_device(size, **options):
        if size > 2**30:
            raise torch.OutOfMemoryError
        return torch.zeros(size, **options)

    monkeypatch.setattr(torch, "empty", small_device)
    with pytest.raises(SkipTest, match="cpu cannot hold a cache whose pages span over 2 GiB"):
        assert_conforms(on_cpu(lambda out, **_: None), "page_past_2g_elements")


def test_bfloat16_through_dlpack_alone(torch, tensors):
    class Foreign:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    golden = cr.generate(CASE)
    assert cr.check(golden, {name: Foreign(each) for name, each in tensors(right_results(golden)).items()}).passed


@pytest.mark.parametrize("name", ["linear_th_bf16", "ring_bsh_fp16"])
@pytest.mark.parametrize("core", [b"numpy._core.multiarray", b"numpy.core.multiarray"])
def test_canns_batch_files(cli, torch, name, core):
    source = ROOT / "tests/vectors/ascend" / f"{name}.pt"
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(f"{name}.pt", "w") as archive:
        for member in original.namelist():
            archive.writestr(member, original.read(member).replace(b"numpy._core.multiarray", core))
    cli("gen", "--inputs", f"{name}.pt")
    content = pytorch.load(source)
    cache = torch.cat([content["cpu_kv_state"], content["cpu_score_state"]], dim=-1)
    torch.save({"cmp_kv": content["cpu_result"], "state_cache_out": cache}, "out.pt")
    assert cli("check", "out.pt").stdout.startswith(f"PASS  {name}")
    assert "holds no output" in one_line(cli("check", f"{name}.pt", status=2))


def test_a_pt_file_that_is_hostile_cut_or_empty(cli, torch):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    torch.save({"kv_state": np.array([Trap()])}, "trap.pt")
    assert "never unpickled" in one_line(cli("gen", "--inputs", "trap.pt", status=2)) and not Path("unpickled").exists()
    torch.save({"cmp_kv": torch.zeros(5, 128)}, "old.pt", _use_new_zipfile_serialization=False)
    Path("cut.pt").write_bytes(Path("old.pt").read_bytes()[:18])
    assert "truncated" in one_line(cli("check", "cut.pt", "--case", "no_ape", status=2))
    torch.save({"cmp_kv": torch.empty(5, 128, device="meta")}, "meta.pt")
    assert "cannot be read as an array" in one_line(cli("check", "meta.pt", "--case", "no_ape", status=2))


def test_the_triton_example(cli, torch, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    chosen = "fp8_584_prefill,fp8_584_decode,fp8_584_calls,fp8_584_zero_rows,fp8_584_slot_0"
    chosen += ",strided_cache,nan_unused_th,normal_fp16,no_tokens"
    settings = ("--model", "c4a", "--set", "entry=projected", "--set", "exit=quantized", "--case", chosen)
    text = cli("run", f"{EXAMPLES}/triton_kernel.py:backend", *settings).stdout
    assert text.endswith("9 passed, 0 failed, 0 skipped\n") and "it rounds to bfloat16 after RoPE" in text
    source = (EXAMPLES / "triton_kernel.py").read_text()
    assert len(source[source.index("@compressor_ref") :].splitlines()) <= 25


def test_the_stand_in_passes_gradcheck_without_a_cache(torch):
    from compressor_ref.torch import compressor

    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 7, 3), (4, 3), (4, 3), (3, 4)]
    ]
    assert torch.autograd.gradcheck(lambda x, wkv, wgate, ape: compressor(x, wkv, wgate, None, ape, 3, coff=2), leaves)


def test_the_pytorch_example(cli, torch):
    text = cli("run", f"{EXAMPLES}/torch_kernel.py:backend").stdout
    assert text.endswith(f"{len(cases())} passed, 0 failed, 0 skipped\n") and "not checked" not in text


def test_the_cpp_example(cli):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    subprocess.run(
        ["g++", "-O2", "-std=c++17", "-Wall", "-Werror", "-o", "harness", EXAMPLES / "harness.cpp"], check=True
    )
    cli("gen", "--tag", "smoke", "--format", "bin")
    for name in cases(tags="smoke"):
        subprocess.run(["./harness", f"goldens/{name}", f"results/{name}"], check=True)
    assert "not checked" not in cli("check", *Path("results").iterdir()).stdout


@pytest.mark.parametrize("name", ["numpy_kernel.py", "torch_kernel.py", "triton_kernel.py"])
def test_the_examples_do_not_use_the_reference(name):
    uses = set(re.findall(r"compressor_ref[\w.]*", (EXAMPLES / name).read_text()))
    assert uses <= {"compressor_ref.torch", "compressor_ref.torch.backend"}
